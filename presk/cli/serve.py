"""`presk serve`: generates from one prompt, or answers over HTTP."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli import serve_http as http
from presk.cli.budgets import require_machine_numbers, solved
from presk.cli.output import note, noter, print_json, warn
from presk.runtime.counts import described, total
from presk.support.decimals import token_ids
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.serve.server import Generation, Server
    from presk.serve.source import Settings, Source


@click.command("serve")
@click.argument("program", metavar="MODEL|FILE.psk")
@click.option("--prompt", metavar="TEXT", help="Text, or token ids if there is no tokenizer.")
@click.option("--ids", metavar='"1 2 3"', help="The prompt as token ids; ids are printed too.")
@click.option(
    "--chat", is_flag=True, help="Make the prompt a message in the model's chat template."
)
@click.option(
    "--tokens",
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    help="How many to generate (default: to the end token or the context's end; 16 for ids).",
)
@click.option("--temperature", type=float, metavar="X", help="0 is greedy (default 1).")
@click.option("--top-k", type=int, metavar="K", help="Sample among the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Sample among the likeliest that sum to P.")
@options.seed
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeats.")
@click.option("--no-stop", is_flag=True, help="Ignore the end token.")
@click.option("--no-cache", is_flag=True, help="Recompute the whole context for each token.")
@click.option("--tokenizer", metavar="F", help="A tokenizer.json, in place of the model's.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document at the end.")
@options.weights
@options.entry
@options.dims
@options.consts
@options.backend
@options.realize
@options.chip
@options.bits
@options.threads
@options.load
@options.insert_pass
@options.budgets
@options.planning
@http.options
def command(program: str, **flags: Any) -> None:
    """Generate text or token ids from a model, or from a program's `inference serve` block.

    A model is a Hugging Face id, or a folder with config.json and safetensors. With --port, answer
    requests in OpenAI's protocol instead of one prompt.
    """
    if flags["port"] is not None:
        return http.serve(program, flags, _settings(flags))
    from presk.models import resolve
    from presk.serve.sampling import Sampling
    from presk.serve.server import Server, Stopping, as_served
    from presk.tune.certificate import past_context, stored_in
    from presk.tune.subjects import serving_budget, subject_of

    _check_flags(flags)
    sampling = Sampling(flags["temperature"], flags["seed"], flags["top_k"], flags["top_p"])
    stopping = Stopping(flags["tokens"], not flags["no_stop"], flags["stop"])
    settings = _settings(flags)
    target = as_served(resolve(program, flags["weights"], flags["consts"]), settings.entry)
    budget = serving_budget(target, settings, flags)
    server = Server(target, settings, flags["tokenizer"])
    is_text = flags["ids"] is None and (flags["chat"] or server.tokenizer is not None)
    prompt = server.encode(flags["prompt"], flags["chat"]) if is_text else _parse_ids(flags)
    if budget is not None:
        require_machine_numbers(settings.backend)
        server.check(prompt, stopping)
        subject = subject_of(target, settings, flags["tokenizer"], serving=True)
        realize = solved(subject, budget).realize
        del subject
        settings = replace(settings, realize=realize, warn=lambda _: None)
        server = Server(target, settings, flags["tokenizer"])
    certificate = stored_in(settings.realize)
    generation = server.generate(prompt, sampling, stopping)
    if flags["as_json"]:
        document = _document(server, generation)
        document |= {"certificate": certificate} if certificate else {}
        print_json(document)
    else:
        ids = (f"{' ' if n else ''}{token}" for n, token in enumerate(generation.ids()))
        _stream(generation.text() if is_text else ids)
        note(_summary(server.source, generation))
    seen = len(prompt) + len(generation.generated) - 1
    if warning := past_context(certificate, min(seen, server.source.window or seen)):
        note(f"warning: {warning}")
    if flags["backend"] == "kernel":
        note(described(total(server.source.counts)))


def _settings(flags: dict[str, Any]) -> Settings:
    from presk.serve.source import Settings

    if flags["bits"] is not None and flags["backend"] != "interp":
        note("--bits is not used: it is the precision of --backend interp")
    if flags["realize"] is not None and flags["backend"] == "interp":
        note("the reference ignores a realization's floats; use --backend native or kernel")
    names = "entry", "dims", "backend", "realize", "chip", "bits", "threads", "inserted"
    return Settings(
        **{name: flags[name] for name in names},
        many_prompts=flags["port"] is not None,
        cache=not flags["no_cache"],
        note=cache(noter()),
        warn=warn,
    )


def _check_flags(flags: dict[str, Any]) -> None:
    http.refuse_given(http.SERVER_FLAGS, "needs --port")
    if (flags["prompt"] is None) == (flags["ids"] is None):
        raise UsageError("give either --prompt or --ids")
    if flags["chat"] and flags["ids"] is not None:
        raise UsageError("--chat needs the text of a --prompt, not --ids")


def _parse_ids(flags: dict[str, Any]) -> list[int]:
    is_prompt = flags["ids"] is None
    try:
        return token_ids(flags["prompt" if is_prompt else "ids"])
    except ValueError as word:
        flag = "there is no tokenizer, so --prompt" if is_prompt else "--ids"
        raise UsageError(f'{flag} takes token ids such as "1 2 3"; got `{word}`') from None


def _stream(pieces: Iterable[str]) -> None:
    started = False
    try:
        for piece in pieces:
            started = True
            sys.stdout.write(piece)
            sys.stdout.flush()
        started = True
    finally:
        if started:
            print(flush=True)


def _document(server: Server, generation: Generation) -> dict[str, Any]:
    source = server.source
    text = None if server.tokenizer is None else "".join(generation.text())
    if text is None:
        list(generation.ids())
    compiled = [built for built in source.builds.values() if built.compiled]
    return {
        "model": source.name,
        "weights": source.weights,
        "vocab": source.vocab,
        "window": source.window,
        "greedy": source.greedy,
        "cached": source.cached,
        "prompt": generation.prompt,
        "generated": generation.generated,
        "text": text,
        "compilations": len(compiled),
        "compiled_kernels": sum(built.artifact.kernels for built in compiled),
        "compile_s": sum(built.seconds for built in source.builds.values()),
        "prefill_s": generation.prefill_seconds,
        "decode_s": generation.decode_seconds,
        "compute_s": generation.prefill_seconds + generation.decode_seconds,
    }


def _summary(source: Source, generation: Generation) -> str:
    origin = (
        source.name if source.weights == source.name else f"{source.name} from {source.weights}"
    )
    context = "whole context" if source.window is None else f"context window {source.window}"
    builds, count = source.builds.values(), len(generation.generated)
    how = "compiled" if any(built.compiled for built in builds) else "loaded"
    lengths = f"{len(builds)} length{'s' * (len(builds) != 1)}"
    kernels = f"{sum(built.artifact.kernels for built in builds)} kernels"
    rate = f" ({(count - 1) / generation.decode_seconds:.0f} tokens/s)" if count > 1 else ""
    return (
        f"{origin}, prompt of {len(generation.prompt)} tokens, {count} generated,"
        f" {'greedy' if source.greedy else 'sampled'}, {context};"
        f" {how} in {sum(built.seconds for built in builds):.3f} s ({lengths}, {kernels}),"
        f" computed in {generation.prefill_seconds + generation.decode_seconds:.3f} s{rate}"
    )
