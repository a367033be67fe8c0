"""Kernel's values as C expressions. A vector wider than a register is several of them.

GCC keeps wider vectors in memory, and takes them apart lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from presk.dialects.kernel.types import Value

INTEGER_OF = {"f32": "i32", "f64": "i64", "i1": "i32"}
"""The lanes of a mask are as wide as those that were compared, with every bit set for true."""


@dataclass(frozen=True)
class Parts:
    format: str
    """An `f16` is its bits in an `i16`."""
    width: int
    """The lanes of each part."""
    texts: tuple[str, ...]

    @property
    def type(self) -> str:
        return self.format if self.width == 1 else f"{self.format}x{self.width}"

    @property
    def text(self) -> str:
        (only,) = self.texts
        return only


def bare(text: str) -> str:
    """Without the parentheses that enclose all of it."""
    depth = 0
    for place, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < place == len(text) - 1 else text
    return text


def call(function: str, *arguments: object) -> str:
    return f"{function}({', '.join(bare(str(each)) for each in arguments)})"


class Vectors:
    """Cuts and joins vectors, and lists the prelude's definitions that a file needs."""

    def __init__(self) -> None:
        self.register_bytes = 16
        self._needed: dict[str, None] = {}

    @property
    def definitions(self) -> list[str]:
        return list(self._needed)

    def parts(self, format: str, width: int, texts: Sequence[str] = ()) -> Parts:
        if width > 1 and format[0] == "f":
            self.parts(INTEGER_OF[format], width)
            self._needed[f"PSK_FLOATS({format}, {INTEGER_OF[format]}, {width})"] = None
        elif width > 1:
            self._needed[f"PSK_INTEGERS({format}, {width})"] = None
        return Parts(format, width, tuple(texts))

    def define(self, macro: str, *arguments: object) -> None:
        self._needed[call(macro, *arguments)] = None

    def widest(self, format: str, lanes: int) -> int:
        return math.gcd(lanes, max(self.register_bytes * 8 // Value(format).bits, 1))

    def usual(self, value: Value) -> Parts:
        """How a value is held unless its maker has a reason to differ."""
        format = "i16" if value.format == "f16" else value.format
        format = "i32" if format == "i1" and value.lanes % 2 == 0 else format
        return self.parts(format, self.widest(format, value.lanes))

    def lane(self, value: Parts, lane: int) -> str:
        part, place = divmod(lane, value.width)
        return value.texts[part] if value.width == 1 else call("LANE", value.texts[part], place)

    def cut(self, value: Parts, width: int) -> Parts:
        """The same lanes in parts of `width`."""
        if width > 2 * value.width > 2:
            return self.cut(self.cut(value, width // 2), width)
        return self.picked([value], range(value.width * len(value.texts)), width)

    def picked(self, values: Sequence[Parts], lanes: Sequence[int], width: int) -> Parts:
        """`values` are held alike, and `lanes` count through them all."""
        source = replace(values[0], texts=sum((each.texts for each in values), ()))
        result = self.parts(source.format, width)
        runs = (lanes[first : first + width] for first in range(0, len(lanes), width))
        return replace(result, texts=tuple(self._picked(source, run, result) for run in runs))

    def _picked(self, source: Parts, lanes: Sequence[int], result: Parts) -> str:
        if result.width == 1:
            return self.lane(source, lanes[0])
        if source.width == 1 and len(set(lanes)) == 1:
            return call(f"splat_{result.type}", source.texts[lanes[0]])
        used = list(dict.fromkeys(lane // source.width for lane in lanes))
        if source.width == 1 or len(used) > 2:
            return call("VECTOR", result.type, *(self.lane(source, lane) for lane in lanes))
        order = [used.index(n // source.width) * source.width + n % source.width for n in lanes]
        if order == list(range(source.width)):
            return source.texts[used[0]]
        self.define("PSK_SHUFFLES", result.type, source.type)
        pair = source.texts[used[0]], source.texts[used[-1]]
        return call("SHUFFLE", result.type, source.type, *pair, *order)

    def converted(self, value: Parts, format: str, how: str = "convert") -> Parts:
        """`how` is `convert`, `widen`, `from_half` or `to_half`."""
        if (value.format, how) == (format, "convert"):
            return value
        value = self.cut(value, self.widest(format, value.width))
        result = self.parts(format, value.width)
        if how.endswith("half"):
            name = f"{how}_{(value if how == 'to_half' else result).type}"
            macro, arguments = "PSK_HALVES", [value.width]
        else:
            name = f"{how}_{value.type}_{result.type}"
            macro, arguments = "PSK_CONVERSIONS", [value.format, format, value.width]
        if value.width > 1:
            self.define(macro, *arguments)
        elif how.endswith("half"):
            pass
        elif how == "widen":
            name = f"({format})(u{value.format[1:]})"
        else:
            name = f"({format})"
        return replace(result, texts=tuple(call(name, text) for text in value.texts))

    def like(self, value: Parts, other: Parts) -> Parts:
        """A value, or a mask of any lanes, held as `other` is."""
        return self.cut(self.converted(value, other.format), other.width)

    def mask_for(self, mask: Parts, value: Parts) -> Parts:
        if mask.format == "i1":
            return mask
        if value.width == 1:
            return self.cut(mask, 1)
        return self.like(mask, Parts(INTEGER_OF.get(value.format, value.format), value.width, ()))

    def reinterpreted(self, value: Parts, result: Value) -> Parts:
        usual, own = self.usual(result), Value(value.format).bits
        bits = min(Value(usual.format, usual.width).bits, own * value.width * len(value.texts))
        value = self.cut(value, max(bits // own, 1))
        made = self.parts(usual.format, own * value.width // Value(usual.format).bits)
        if made.type == value.type:
            return value
        if 1 in (made.width, value.width) and made.width != value.width:
            self.define("PSK_BITCAST_BY_MEMORY", value.type, made.type)
        elif made.width > 1:
            self.define("PSK_BITCAST", value.type, made.type)
        name = f"bitcast_{value.type}_{made.type}"
        return replace(made, texts=tuple(call(name, text) for text in value.texts))
