"""Rounds a matrix to grouped integers, so that each weight makes up for the errors before it."""

from __future__ import annotations

import numpy as np

from presk.tune.triangles import Triangle

NOISE = {2: 0.115, 3: 0.028, 4: 0.0066, 5: 0.0016, 6: 0.00039, 7: 0.000097, 8: 0.000024}
"""By bits: about the mean squared error of rounding weights that are normal with variance 1."""

_TRIALS = (0, -1, 1, 2, 3, 4)
COLUMNS = 4096
"""Outputs that are rounded together: a group of them stays in the processor's cache."""
_HALF = np.finfo(np.float16)


def factor(covariance: np.ndarray) -> tuple[Triangle, np.ndarray]:
    """L and d with covariance = Lᵀ diag(d) L, where L is lower triangular with a diagonal of ones.

    An error e in an output's weights costs Σₖ dₖ (L e)ₖ², and (L e)ₖ depends on no later weight.
    """
    # LAPACK reads columns, and the transpose is the same matrix.
    upper = np.linalg.cholesky(covariance[::-1, ::-1].T)[::-1, ::-1]
    diagonal = upper.diagonal().copy()
    upper /= diagonal
    return Triangle.of(upper.T), diagonal**2


def round_matrix(
    weights: np.ndarray, bits: int, group: int, feedback: Triangle | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Of `weights[K, N]`: codes in [−2^(bits − 1), 2^(bits − 1)), and signed scales[K / group, N].

    `feedback` is the L of `factor`; without it each weight is rounded to nearest.
    """
    codes = np.empty(weights.shape, np.int8)
    scales = np.empty((len(weights) // group, weights.shape[1]), np.float16)
    for start in range(0, weights.shape[1], COLUMNS):
        run = slice(start, start + COLUMNS)
        errors = np.array(weights[:, run], np.float32, order="C")
        for number in range(len(scales)):
            rows = slice(number * group, (number + 1) * group)
            strip = feedback and feedback.rows(rows)
            codes[rows, run], scales[number, run] = _round_group(errors, rows, bits, strip)
    return codes, scales


def _round_group(
    errors: np.ndarray, rows: slice, bits: int, feedback: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """`errors` has what rounding lost before `rows`, and weights from there on. `feedback`
    has those rows of L.
    """
    own, low, high = errors[rows], -(1 << bits - 1), (1 << bits - 1) - 1
    wanted = own if feedback is None else own + feedback[:, : rows.start] @ errors[: rows.start]
    scale = _best_scale(wanted, low, high)
    codes = wanted / scale
    if feedback is None:
        return np.clip(np.rint(codes), low, high), scale
    own /= scale
    for k, (code, error, carried) in enumerate(zip(codes, own, feedback[:, rows])):
        code += carried[:k] @ own[:k]
        np.rint(code, out=code)
        np.minimum(np.maximum(code, low, out=code), high, out=code)
        error -= code
    own *= scale
    return codes, scale


def _best_scale(weights: np.ndarray, low: int, high: int) -> np.ndarray:
    """The weight of most magnitude gets about the lowest code, which has no positive twin."""
    top, bottom = weights.max(0), weights.min(0)
    plain = np.where(top > -bottom, top, bottom) / low
    step = 0.2 * 0.6 ** high.bit_length()
    best, least = plain, np.full(len(plain), np.inf, np.float32)
    for trial in _TRIALS:
        scale = np.clip(plain / (1 + trial * step), _HALF.min, _HALF.max).astype(np.float16)
        scale = np.where(scale == 0, _HALF.smallest_subnormal, scale).astype(np.float32)
        exact = weights / scale
        missed = np.rint(exact)
        np.clip(missed, low, high, out=missed)
        missed -= exact
        cost = np.einsum("kn,kn->n", missed, missed) * scale**2
        best, least = np.where(cost < least, scale, best), np.minimum(cost, least)
    return best
