"""Seeded random contractions, with permuted axes of odd and skinny lengths."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_FLOPS = 1e7, 4e8
_MAX_ELEMENTS = 1 << 22
_LENGTHS = 2, 1200


@dataclass(frozen=True)
class Einsum:
    subscripts: str
    lengths: dict[str, int]

    @property
    def tensors(self) -> list[str]:
        """The labels of the two operands and of the result."""
        return self.subscripts.replace("->", ",").split(",")

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.lengths.values())

    def shape(self, labels: str) -> list[int]:
        return [self.lengths[label] for label in labels]

    def source(self, name: str, open: str = "") -> str:
        """The lengths of the axes `open` are the dimensions of their names in capitals."""
        lengths = self.lengths | {v: v.upper() for v in open}
        x, y, result = (
            f"ℝ[{', '.join(f'{v}: {lengths[v]}' for v in labels)}]" for labels in self.tensors
        )
        axes, dims = ", ".join(self.tensors[2]), "".join(f"dim {v.upper()}\n" for v in open)
        return f"{dims}fn {name}(x : {x}, y : {y}) -> {result} = ein[{axes}](x * y)\n"

    def operands(self) -> list[np.ndarray]:
        draw = np.random.default_rng(0)
        return [draw.random(self.shape(labels), np.float32) - 0.5 for labels in self.tensors[:2]]

    def rounded(self) -> Einsum:
        """With lengths that are powers of two, whose strides crowd a cache's sets."""
        lengths = {v: 1 << round(math.log2(n)) for v, n in self.lengths.items()}
        return Einsum(self.subscripts, lengths)

    def __str__(self) -> str:
        return f"{self.subscripts} {' '.join(f'{v}={n}' for v, n in self.lengths.items())}"


def random_einsum(draw: random.Random, several_sums: bool, longest: int = _LENGTHS[1]) -> Einsum:
    """Of 3 to 6 axes. Each operand has one of its own, and lengths are log-uniform."""
    roles = ["left", "right", "sum", *["sum"] * several_sums]
    further = ["left", "right", "batch", *["sum"] * several_sums]
    roles += draw.choices(further, k=draw.randint(len(roles), 6) - len(roles))
    labels = dict(zip("abcdef", roles))

    def tensor(without: str) -> str:
        own = [label for label, role in labels.items() if role != without]
        return "".join(draw.sample(own, len(own)))

    low, high = math.log(_LENGTHS[0]), math.log(longest)
    lengths = {label: round(math.exp(draw.uniform(low, high))) for label in labels}
    return Einsum(f"{tensor('right')},{tensor('left')}->{tensor('sum')}", lengths)


def random_einsums(seed: int, count: int) -> Iterator[Einsum]:
    """Of 10 to 400 MFLOP, in tensors of at most 16 MiB. Every third sums several axes."""
    draw = random.Random(seed)
    for n in range(count):
        while True:
            case = random_einsum(draw, n % 3 == 2)
            largest = max(math.prod(case.shape(labels)) for labels in case.tensors)
            if _FLOPS[0] <= case.flops <= _FLOPS[1] and largest <= _MAX_ELEMENTS:
                yield case
                break
