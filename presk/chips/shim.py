"""What a chip tells the fusion pass: which classes of fused op it runs whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from presk.analysis.nests import Nest
from presk.dialects.realize import CLASSES


@dataclass(frozen=True)
class Native:
    """One kernel computes the op whole."""


@dataclass(frozen=True)
class Decompose:
    """The op runs as its parts."""


@dataclass(frozen=True)
class Refuse:
    why: str


Answer = Native | Decompose | Refuse


@dataclass(frozen=True)
class Fused:
    """An op of the class `kind`. Its parts, in order, are its meaning."""

    kind: str
    parts: Sequence[Nest]


class Shim(ABC):
    ANSWERS: ClassVar[Mapping[str, Answer]]
    """For every class by name, so that a new class breaks each chip until it answers."""

    def __init_subclass__(cls) -> None:
        if differing := set(cls.ANSWERS) ^ set(CLASSES):
            name = min(differing)
            fault = "does not answer for the" if name in CLASSES else "answers for the unknown"
            raise TypeError(f"the chip {cls.__name__} {fault} class `{name}`")

    @abstractmethod
    def name(self) -> str: ...

    def supports(self, kind: str) -> Answer:
        return self.ANSWERS[kind]

    @abstractmethod
    def fits(self, op: Fused) -> Refuse | None:
        """Why the chip cannot build this op of a native class, if it cannot."""


def allows(shim: Shim, op: Fused) -> Answer:
    answer = shim.supports(op.kind)
    if isinstance(answer, Refuse):
        return Refuse(f"{op.kind}: {answer.why}")
    if isinstance(answer, Native):
        return shim.fits(op) or answer
    for part in op.parts:
        if refusal := shim.fits(Fused("nest", [part])):
            return Refuse(
                f"{op.kind} runs as its parts, and its {part.kind} is refused: {refusal.why}"
            )
    return answer
