"""Grouped integer weights: their format, and where each bit of them lies in memory.

A packed parameter starts with a directory: for each panel of columns, two `i32`s that give the
distance from that entry to the panel, in entries, and its bits. A panel is its groups in order.
A group is an `f16` scale for each column, and then its blocks of 32 codes. A block of codes of
b bits is b words of 32 bits for each column, in which each code is raised by 2^(b−1).
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from presk.support.diagnostics import error

WIDTHS = (8, 7, 6, 5, 4, 3, 2)
GROUPS = (32, 64)
ACTIVATIONS = (8, 16)
ARITHMETIC = {2: 1.0, 3: 1.0, 4: 1.0, 5: 1.0, 6: 1.1, 7: 1.4, 8: 1.9}
"""By the weights' bits, the time of a term with 8-bit activations. A term in `f32` takes 2."""

BLOCK = 32
ROW_STEP = 32
"""Columns that share a panel on some level of CPU, and so a width."""
ENTRY_BYTES = 8
HEADER_BYTES = 8
"""Before each group of quantized activations: its `f32` scale, and minus the sum of its codes."""
LEAST_MAGNITUDE = 2.0**-100
"""Activations get their codes as if the largest in their group were at least this."""

_SPELLING = re.compile(r"int([\dx+]+)/g(\d+)/a(\d+)/over(\d+)")

Runs = tuple[tuple[int, int], ...]
"""Counts of indices along the first axis, each with its bits."""


def streams_of(panels: int) -> int:
    """Neighbouring panels of a matrix lie apart, in this many long runs.

    Memory is read fastest so. A task takes from each run, and two threads should get equal shares.
    """
    return min((4, 3, 2), key=lambda streams: -(-panels // (2 * streams)) * (streams + 0.25))


@dataclass(frozen=True)
class Grouping:
    """Of one parameter. Its *columns* lie along the last axis that is not `over`."""

    bits: int | Runs
    group: int
    activations: int
    over: int

    def __str__(self) -> str:
        bits = self.bits
        widths = bits if isinstance(bits, int) else "+".join(f"{n}x{b}" for n, b in bits)
        return f"int{widths}/g{self.group}/a{self.activations}/over{self.over}"

    @staticmethod
    @cache
    def parse(values: str) -> Grouping | None:
        """None for the `values` of any other parameter."""
        if (match := _SPELLING.fullmatch(values)) is None:
            return None
        widths, group, activations, over = match.groups()
        runs = tuple((int(n), int(b)) for n, b in re.findall(r"(\d+)x(\d+)", widths))
        return Grouping(runs or int(widths), int(group), int(activations), int(over))

    @property
    def widths(self) -> list[int]:
        return [self.bits] if isinstance(self.bits, int) else sorted({b for _, b in self.bits})

    def runs(self, shape: Sequence[int]) -> Runs:
        return ((shape[0], self.bits),) if isinstance(self.bits, int) else self.bits

    def mean(self, of_width: Callable[[int], float]) -> float:
        """Over all weights."""
        runs = self.runs([1])
        return sum(n * of_width(bits) for n, bits in runs) / sum(n for n, _ in runs)

    @property
    def arithmetic(self) -> float:
        """The float operations that take as long as one term of a product."""
        return self.mean(ARITHMETIC.__getitem__) if self.activations == 8 else ARITHMETIC[8]

    def columns(self, rank: int) -> int:
        return rank - 1 - (self.over == rank - 1)

    def check(self, name: str, shape: Sequence[int]) -> None:
        counts = [count for count, _ in self.runs(shape)]
        if len(shape) < 2 or 0 in shape:
            why = "it is no matrix"
        elif shape[self.over] % self.group:
            why = f"its axis {self.over} has the length {shape[self.over]}"
        elif sum(counts) != shape[0]:
            why = f"its `bits` cover {sum(counts)} indices of a first axis of {shape[0]}"
        elif counts[1:] and self.over == 0:
            why = "its `bits` change along the axis of its groups"
        elif self.columns(len(shape)) == 0 and any(count % ROW_STEP for count in counts[:-1]):
            why = f"its `bits` change at a row that is no multiple of {ROW_STEP}"
        else:
            return
        raise error("E7001", f"`{name}` cannot be quantized in groups of {self.group}: {why}")

    def group_bytes(self, bits: int) -> int:
        """Of one column."""
        return 2 + self.group * bits // 8

    def panels(self, shape: Sequence[int], panel: int) -> Runs:
        """How many panels have each width, in the order of the directory."""
        columns = self.columns(len(shape))

        def count(first: int) -> int:
            lengths = [first, *shape[1:]]
            lengths[self.over], lengths[columns] = 1, -(-lengths[columns] // panel)
            return math.prod(lengths)

        return tuple((count(first), bits) for first, bits in self.runs(shape))

    def directory_bytes(self, shape: Sequence[int], panel: int) -> int:
        size = ENTRY_BYTES * sum(count for count, _ in self.panels(shape, panel))
        return size + -size % 64

    def size(self, shape: Sequence[int], panel: int = ROW_STEP) -> int:
        """In bytes, with scales, padding and directory."""
        groups = shape[self.over] // self.group * panel
        panels = sum(n * groups * self.group_bytes(bits) for n, bits in self.panels(shape, panel))
        return self.directory_bytes(shape, panel) + panels


@dataclass(frozen=True)
class Quantized:
    """The bytes of a group of activations: its header, its codes, and perhaps some *starts*.

    Without VNNI, pairs of products are added in chains of 16 bits. A chain whose start takes back
    what raising the weights added may wrap on the way, and so be twice as long. Of n chains, chain
    c has the steps c, c + n, …, and its start is one word.
    """

    bits: int
    group: int
    sums_quads: bool

    @property
    def steps(self) -> int:
        return self.group * self.bits // 32

    @property
    def chains(self) -> dict[int, int]:
        """By the weights' bits, where starts save a chain."""
        if self.bits != 8 or self.sums_quads:
            return {}
        return {bits: count for bits in (7, 6, 5, 4) if (count := self.steps >> 8 - bits)}

    def starts(self, bits: int) -> int:
        before = sum(count for other, count in self.chains.items() if other > bits)
        return HEADER_BYTES + 4 * (self.steps + before)

    @property
    def size(self) -> int:
        return self.starts(0)


class Field(NamedTuple):
    """`width` bits of a code from its bit `position`, at `shift` in each unit of a word."""

    word: int
    shift: int
    width: int
    position: int


@cache
def fields(bits: int, unit: int) -> tuple[tuple[Field, ...], ...]:
    """For each step through a block, where its codes lie.

    A word is cut into units as wide as an activation, and a step takes one code from each: the
    next four or two. Most codes lie whole; the last ones share the bits that those leave.
    """
    whole, spare = divmod(unit, bits)
    steps = [[Field(word, n * bits, bits, 0)] for word in range(bits) for n in range(whole)]
    taken = 0
    while taken < spare * bits:
        (word, used), position = divmod(taken, spare), taken % bits
        width = min(spare - used, bits - position)
        steps += [[]] * (position == 0)
        steps[-1].append(Field(word, whole * bits + used, width, position))
        taken += width
    return tuple(map(tuple, steps))
