"""Chat templates. A template is code from the hub, so it runs in jinja2's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from presk.support.diagnostics import UsageError


def render_chat(
    template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]
) -> str:
    """The prompt that asks for the answer to `messages`, each a `role` and its `content`."""
    try:
        return _compiled(template).render(
            {**special_tokens, "tools": None, "documents": None},
            messages=[{k: v for k, v in each.items() if v is not None} for each in messages],
            add_generation_prompt=True,
        )
    except Exception as failure:
        raise UsageError(f"the chat template fails: {failure}") from None


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    """In the surroundings that transformers gives it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    given: dict[str, Any] = {
        "raise_exception": _raise,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "namespace": _Namespace,
        "dict": _Dict(),
    }
    environment.globals.update(given)
    return environment.from_string(template)


class _Generation(Extension):
    """Marks the assistant's text for training. The mark prints nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Dict:
    """Not the class itself, whose methods would change a value in spite of the sandbox."""

    __call__, fromkeys = staticmethod(dict), staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """Python would find a name with underscores where it looks for a special method."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _raise(f"the name {name!r} is unsafe in a namespace")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja2's own, it escapes nothing for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
