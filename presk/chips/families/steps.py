"""The ops that a pipeline is declared for, their steps, and the values that a step takes."""

from __future__ import annotations

import re
from collections.abc import Callable

from presk.numerics.formats import parse_format

ROLES = ("q", "k", "v", "o", "gate", "up", "down", "head")

_COMPUTING = (
    *("map", "sum", "maximum", "any", "scatter", "sample", "act_quant"),
    *("chain", "rotation", "softmax", "add_norm", "norm", "rows"),
)
STEPS = {
    "linear": ("act", "weight", "mma", "accumulate", "scale"),
    "attention": ("cache", "scores", "softmax", "accumulate"),
    "kv_write": ("cache",),
    "gather": ("gather",),
    "copy": ("move",),
    "argmax": ("compare",),
    **dict.fromkeys(_COMPUTING, ("compute",)),
}
EDGES = ("in", "out")

_INTEGERS = ("int4", "int8", "int16")
_COUNT = "[1-9][0-9]*"
_SCALED = re.compile(
    rf"nvfp4/g{_COUNT}|(fp8|int[2-8]|int16)/(tensor|token|channel|g{_COUNT}|block{_COUNT}x{_COUNT})"
)


def _machine(text: str, what: str) -> str:
    try:
        return str(parse_format("e4m3fn" if text == "e4m3" else text))
    except ValueError:
        raise ValueError(f"`{text[:120]}` is no {what}") from None


def format_of(text: str) -> str:
    what = "format, such as f32, bf16, i32, int8/channel or int4/g32"
    return text if _SCALED.fullmatch(text) else _machine(text, what)


def _precision(text: str) -> str:
    return text if text in _INTEGERS else _machine(text, "precision, such as f32, bf16 or int8")


def _pair(first: Callable[[str], str], sign: str, shape: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        left, found, right = text.partition(sign)
        if not found:
            raise ValueError(f"`{text[:120]}` is not {shape}")
        return f"{first(left.strip())}{sign}{_precision(right.strip())}"

    return parse


def _word(text: str) -> str:
    if re.fullmatch(r"\w+", text, re.ASCII):
        return "e4m3fn" if text == "e4m3" else text
    return _machine(text, "word of letters, digits and _")


_PARSERS: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("act", "gather", "move", "compare", *EDGES), format_of),
    "weight": _pair(format_of, "->", "FORMAT->PRECISION"),
    "mma": _pair(_precision, "*", "PRECISION*PRECISION"),
    "cache": _word,
    "scale": lambda text: text if text == "none" else _precision(text),
}


def parse_value(step: str, text: str) -> str:
    """The usual spelling of a step's value. Raises a `ValueError` that says what is wrong."""
    return _PARSERS.get(step, _precision)(text.strip())
