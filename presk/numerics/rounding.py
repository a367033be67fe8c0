"""Rounds constants to a machine's floats, and computes with them as the machine would."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction

_FOLDS: dict[str, Callable] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sqrt": math.sqrt,
    "convert": float,
}


def nearest(value: float | int | Fraction, format: str) -> float:
    """The `f32` or `f64` nearest to `value`; ties go to the even one, and overflow to infinity."""
    try:
        if format == "f64":
            return float(value)
        return struct.unpack("<f", struct.pack("<f", to_odd(value)))[0]
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def to_odd(value: float | int | Fraction) -> float:
    """A binary64 that rounds to a narrower float as `value` does: it is no tie unless that is."""
    wide = float(value)
    if wide != value and not math.isnan(wide) and struct.pack("<d", wide)[0] % 2 == 0:
        return math.nextafter(wide, math.inf if value > wide else -math.inf)
    return wide


def folded(name: str, operands: Sequence[float | None]) -> float | None:
    """An instruction on known operands, in binary64, from which `f32` rounds correctly too."""
    if name not in _FOLDS or None in operands:
        return None
    try:
        return _FOLDS[name](*operands)
    except (ArithmeticError, ValueError):
        return None
