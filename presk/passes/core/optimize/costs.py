"""What an op is taken to cost, in floating-point operations."""

from __future__ import annotations

import math
from collections.abc import Iterable

from presk.numerics.profiles import DEFAULT
from presk.support.dims import Dim

USUAL_LENGTH = 512
"""Stands for a length that is known only at run time."""
USUAL_BALANCE = DEFAULT.pi / DEFAULT.beta
"""Operations in the time that one byte takes to move, without a profile."""
ELEMENT_BYTES = 4

STRUCTURE = 0.01
_TRANSCENDENTAL = 8.0
_ARITHMETIC = {"add": 1.0, "sub": 1.0, "mul": 1.0, "neg": 1.0, "abs": 1.0, "div": 3.0, "sqrt": 3.0}


def elements(lengths: Iterable[Dim], unknown: int = USUAL_LENGTH) -> int:
    """At least 1, so that no length makes different terms equally cheap."""
    values = (each.evaluate(dict.fromkeys(each.variables, unknown)) for each in lengths)
    return math.prod(max(int(value), 1) for value in values)


def per_element(function: str) -> float:
    return _ARITHMETIC.get(function, _TRANSCENDENTAL)
