"""The cases as a user of NumPy or PyTorch would write them. `xp` is either library."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

_POWER_STEPS = 80


def libraries(threads: int) -> dict[str, ModuleType]:
    found: dict[str, ModuleType] = {"numpy": np}
    with suppress(ImportError):
        import torch

        torch.set_num_threads(threads)
        found["pytorch"] = torch
    return found


def _echelon(xp: Any, a: Any) -> Any:
    least, m, row = 1e-10 * abs(a).max(), a * 1, 0
    for column in range(a.shape[1]):
        if row == len(m):
            break
        pivot = row + int(abs(m[row:, column]).argmax())
        if abs(m[pivot, column]) <= least:
            m[row:, column] = 0
            continue
        m[[row, pivot]] = m[[pivot, row]]
        unit = m[row] / m[row, column]
        m -= xp.outer(m[:, column], unit)
        m[row] = unit
        row += 1
    return m


def _power_method(xp: Any, a: Any) -> Any:
    v = 2 + xp.sin(xp.arange(len(a), dtype=a.dtype))
    for _ in range(_POWER_STEPS):
        v = a @ v
        v = v / xp.linalg.norm(v)
    value = v @ (a @ v)
    return value if xp.linalg.norm(a @ v - value * v) <= 1e-8 * abs(a).max() else None


def _or_none(xp: Any, name: str, a: Any) -> Any:
    try:
        return getattr(xp.linalg, name)(a)
    except xp.linalg.LinAlgError:
        return None


def _inverse(xp: Any, a: Any) -> Any:
    """LAPACK reports only a pivot that is exactly 0."""
    found = _or_none(xp, "inv", a)
    return found if found is not None and abs(found).max() * abs(a).max() < 1e12 else None


PEERS: dict[str, Callable[..., Any]] = {
    "mul": lambda xp, a, b: a @ b,
    "mul_vec": lambda xp, a, x: a @ x,
    "determinant": lambda xp, a: xp.linalg.det(a),
    "inverse": _inverse,
    "cholesky_decomposition": lambda xp, a: _or_none(xp, "cholesky", a),
    "rank": lambda xp, a: xp.linalg.matrix_rank(a),
    "reduce_row_elimination": _echelon,
    "power_method": _power_method,
    "eigen": lambda xp, a: xp.linalg.eigh(a)[0],
    "product": lambda xp, a, b: a @ b,
    "chain": lambda xp, a, b, c, x: ((a @ b) @ c) @ x,
    "linear_attention": lambda xp, q, k, v: (q @ k.mT) @ v,
    "row_norms": lambda xp, x: xp.linalg.norm(x, axis=1),
    "column_sums": lambda xp, x: x.sum(0),
    "lookup": lambda xp, table, ids: table[ids],
    "mlp": lambda xp, x, up, down: (x @ up).clip(min=0) @ down,
}
"""By entry. Each gives the entry's first result, or None where that has none."""
