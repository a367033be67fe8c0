"""What a chip tells the compiler: which fused ops it runs whole, and with what numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from presk.analysis.nests import Nest
from presk.analysis.nodes import integer_sum_bits, op_name
from presk.chips.contract import Activations, Contract
from presk.chips.graph import Graph, Group
from presk.dialects.realize import ALONE
from presk.support.diagnostics import UsageError


@dataclass(frozen=True)
class Native:
    """One kernel computes the op whole."""

    def __str__(self) -> str:
        return "native"


@dataclass(frozen=True)
class Decompose:
    """The op runs as its parts."""

    def __str__(self) -> str:
        return "runs as its parts"


@dataclass(frozen=True)
class Refuse:
    """The chip cannot run the op, for the reason `why`."""

    why: str

    def __str__(self) -> str:
        return f"refused: {self.why}"


Answer = Native | Decompose | Refuse


@dataclass(frozen=True)
class Before:
    """Just before this shared rule."""

    rule: str


@dataclass(frozen=True)
class After:
    """Just after this shared rule."""

    rule: str


@dataclass(frozen=True)
class End:
    """After every shared rule."""


@dataclass(frozen=True)
class Rule:
    """Proposes fused ops of `classes` around a group, each made by `Graph.join`.

    The pass commits the first that dataflow and the chip allow.
    """

    name: str
    classes: tuple[str, ...]
    find: Callable[[Graph, Group], Iterable[Group]]
    position: Before | After | End = End()
    """Of a chip's own rule, among the shared ones."""


class Shim(ABC):
    """A chip's answers: which fused ops it runs whole, and in which formats."""

    ANSWERS: ClassVar[dict[str, Answer]] = {}
    """For every class by name, so that a new class breaks each chip until it answers."""
    FAMILIES: ClassVar[Path | None] = None
    """Its KERNEL_FAMILIES.toml."""
    level: str = "cpu"
    """The level of CPU that its kernels are made for; by default this machine's."""

    @abstractmethod
    def name(self) -> str:
        """The chip and its configuration."""

    def supports(self, kind: str) -> Answer:
        return self.ANSWERS[kind]

    @abstractmethod
    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        """Why the chip cannot build this nest or this op of a native class, if it cannot."""

    def activation(self, consumer: Nest, operand: int, graph: Graph) -> Activations | None:
        """The format in which a contraction reads its factor 0 or 1; None reads its values."""
        return None

    def rules(self) -> Sequence[Rule]:
        return ()

    def numerics(self) -> Contract | None:
        return None


class Linking(Shim):
    """What `base` would be if it also ran `classes` whole, at any shape."""

    def __init__(self, base: Shim, classes: Iterable[str]) -> None:
        self._base, self._classes = base, tuple(classes)

    def name(self) -> str:
        return f"{self._base.name()} linking [{', '.join(self._classes)}]"

    def supports(self, kind: str) -> Answer:
        return Native() if kind in self._classes else self._base.supports(kind)

    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        return None if op.kind in self._classes else self._base.fits(op, graph)

    def activation(self, consumer: Nest, operand: int, graph: Graph) -> Activations | None:
        return self._base.activation(consumer, operand, graph)

    def rules(self) -> Sequence[Rule]:
        return self._base.rules()

    def numerics(self) -> Contract | None:
        return self._base.numerics()


def checked(shim: Shim, method: str, answer: object, kind: Any, wanted: str) -> None:
    """Otherwise a wrong answer would count by its truth: `False` from `fits` as "it fits"."""
    if not isinstance(answer, kind):
        raise UsageError(
            f"`{method}` of the chip `{shim.name()}` must give {wanted}; it gave {answer!r}"
        )


def allows(shim: Shim, op: Group, graph: Graph) -> Answer:
    """How the chip runs this op, or why it does not."""
    answer = Native() if op.kind == ALONE else shim.supports(op.kind)
    if isinstance(answer, Refuse):
        return Refuse(f"{op.kind}: {answer.why}")
    if isinstance(answer, Native):
        refusal = shim.fits(op, graph)
        checked(shim, "fits", refusal, Refuse | None, "Refuse(why), or None if the op fits")
        return refusal or _too_wide(shim, op) or answer
    for part in op.parts:
        if isinstance(found := allows(shim, part, graph), Refuse):
            kind = op_name(part.nests[0]) if part.kind == ALONE else part.kind
            return Refuse(f"{op.kind} runs as its parts, and its {kind} is refused: {found.why}")
    return answer


def _too_wide(shim: Shim, op: Group) -> Refuse | None:
    contract = shim.numerics()
    if contract is None or (width := contract.accumulator_bits) >= 64:
        return None
    for bits in map(integer_sum_bits, op.nests):
        if bits is None or bits > width:
            need = "has no proven range" if bits is None else f"needs {bits} bits"
            return Refuse(f"its integer sum {need}, and the accumulators have {width}")
    return None
