"""Chat templates. A template is code from the hub, so it runs in jinja2's sandbox."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from presk.support.diagnostics import UsageError

# Marks the assistant's text for training; it prints nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def render_chat(
    template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]
) -> str:
    """The prompt that asks for the answer to `messages`, each a `role` and its `content`."""
    try:
        return _compiled(template).render(
            {**special_tokens, "tools": None, "documents": None},
            messages=messages,
            add_generation_prompt=True,
            raise_exception=_raise,
            strftime_now=lambda format: time.strftime(format),
        )
    except Exception as failure:
        raise UsageError(f"the chat template fails: {failure}") from None


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    source = _GENERATION_TAG.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if 1'}{m[3]}", template)
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike jinja2's own, it escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
