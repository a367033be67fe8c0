"""How many windows fit an axis. That is a rounded quotient, which is not always a linear form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from presk.support.dims import Dim


@dataclass(frozen=True)
class Windows:
    """`count` windows of `size` elements, in an axis of `length`."""

    count: Dim
    length: Dim
    size: Dim
    stride: Dim
    dilation: Dim

    def __iter__(self) -> Iterator[Dim]:
        return iter((self.count, self.length, self.size, self.stride, self.dilation))

    def mapped(self, rewrite: Callable[[Dim], Dim]) -> Windows:
        return Windows(*map(rewrite, self))

    @property
    def room(self) -> Dim | None:
        """The last position at which a window can start, if that is linear."""
        if self.size.terms and self.dilation.terms:
            return None
        return self.length - (self.size - 1) * self.dilation - 1

    @property
    def fitting(self) -> Dim | None:
        """What `count` must be, if that is linear."""
        room, stride = self.room, self.stride.constant
        if room is None or not stride or stride < 0 or any(c % stride for _, c in room.terms):
            return None
        slope = (room - room.offset) * Fraction(1, stride)
        return slope + (math.floor(Fraction(room.offset, stride)) + 1)

    def fault(self, show: Callable[[Dim], str] = str) -> str | None:
        """What is wrong with those of the numbers that are known."""
        for name in ("size", "stride", "dilation"):
            if not (value := getattr(self, name)).terms and not (value.constant or 0) >= 1:
                return f"the {name} of a window must be a whole number from 1, and it is {value}"
        if (fitting := self.fitting) is not None and (fitting.constant or 0) < 0:
            size, length = show(self.size), show(self.length)
            return f"a window of {size} is too wide for an axis of length {length}"
        return None
