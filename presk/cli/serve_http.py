"""`presk serve --port`: answers requests until it is told to stop."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from presk.cli.budgets import require_machine_numbers, solved
from presk.support.diagnostics import UsageError
from presk.support.step import MOST_BATCH

if TYPE_CHECKING:
    from presk.http.service import Service
    from presk.serve.source import Settings

SERVER_FLAGS = ("host", "max_batch", "max_queue", "context", "api_key")
_GENERATION_FLAGS = ("max_batch", "context", "no_cache", "backend", "dims")
_PROMPT_FLAGS = (
    *("prompt", "ids", "chat", "tokens", "temperature", "top_k", "top_p", "seed"),
    *("stop", "no_stop", "as_json"),
)
_OPTIONS = (
    click.option(
        "--port",
        type=click.IntRange(0, 65535),
        metavar="N",
        help="Serve HTTP; 0 takes a free port.",
    ),
    click.option(
        "--host", default="127.0.0.1", help="The address to listen on (default 127.0.0.1)."
    ),
    click.option(
        "--max-batch",
        type=click.IntRange(1, MOST_BATCH),
        metavar="N",
        help="The requests that run together (default 16).",
    ),
    click.option(
        "--max-queue",
        type=click.IntRange(0, 65536),
        default=64,
        metavar="N",
        help="The requests that may wait; more get 429 (default 64).",
    ),
    click.option(
        "--context",
        type=click.IntRange(1, 2**30),
        metavar="N",
        help="The most tokens of a request (default: the model's, up to 8192).",
    ),
    click.option("--api-key", metavar="KEY", help="Require this key (default: PRESK_API_KEY)."),
)


def options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def refuse_given(names: Collection[str], why: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in names and context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise UsageError(f"{parameter.opts[0]} {why}")


def serve(program: str, flags: Mapping[str, Any], settings: Settings) -> None:
    refuse_given(_PROMPT_FLAGS, "belongs to one prompt; with --port each request brings its own")
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UsageError("--port needs the extra `http`: pip install 'presk[http]'")
    key = os.environ.get("PRESK_API_KEY") if flags["api_key"] is None else flags["api_key"]
    if key is not None and not key.strip():
        raise UsageError("the API key is empty")
    from presk.http.listening import address_of, listen, run

    # Before the model, whose solve may take minutes.
    with listen(flags["host"], flags["port"]) as socket:
        service = _service(program, flags, settings)
        settings.note(f"serving {service.name} at http://{address_of(socket)}/v1{service.summary}")
        run(service, socket, key and key.strip())


def _service(program: str, flags: Mapping[str, Any], settings: Settings) -> Service:
    from presk.api.encoder import Encoder
    from presk.http.service import Embedder, Generator
    from presk.models import resolve
    from presk.serve.clauses import batching_of
    from presk.serve.scheduler import Scheduler
    from presk.serve.server import Server, as_served
    from presk.tune.certificate import past_context, stored_in
    from presk.tune.subjects import serving_budget, subject_of

    target = as_served(resolve(program, flags["weights"], flags["consts"]), settings.entry)
    if target.encoder is not None:
        refuse_given(_GENERATION_FLAGS, f"is for generating text, and {program} is an encoder")
    budget = serving_budget(target, settings, flags)
    if budget is not None:
        if target.encoder is None:
            Server(target, settings, flags["tokenizer"])  # refuses what cannot generate
            settings = replace(settings, warn=lambda _: None)
        require_machine_numbers(settings.backend)
        subject = subject_of(target, settings, flags["tokenizer"], serving=True)
        settings = replace(settings, realize=solved(subject, budget).realize)
        del subject
    certificate = stored_in(settings.realize)
    if target.encoder is not None:
        chosen = settings.options(target)
        encoder = Encoder(target, chosen, settings.threads, flags["tokenizer"])
        return Embedder(program, certificate, flags["max_queue"], encoder, settings.entry)
    server = Server(target, settings, flags["tokenizer"])
    batching = batching_of(server.source.serving, flags["max_batch"])
    scheduler = Scheduler(server.source, batching, flags["context"])
    if past_context(certificate, min(scheduler.context, server.source.window or scheduler.context)):
        assert certificate is not None
        measured = f"the budget was measured on up to {certificate['context']} tokens"
        settings.note(f"warning: {measured}, and a request may have more; --context limits that")
    return Generator(program, certificate, flags["max_queue"], server, scheduler)
