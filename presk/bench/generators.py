"""The inputs that a case's seed gives. A change here needs a new `dataset_version`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from presk.bench.cases import Case


class SplitMix64:
    def __init__(self, seed: int) -> None:
        self._seed, self._drawn = np.uint64(seed), 0

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        count = int(np.prod(shape))
        steps = np.arange(self._drawn + 1, self._drawn + count + 1, dtype=np.uint64)
        self._drawn += count
        z = self._seed + steps * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
        return (low + (high - low) * (((z ^ z >> 31) >> 11) / 2.0**53)).reshape(shape)


def _gram(b: np.ndarray) -> np.ndarray:
    """BᵀB, row by row: the order of a BLAS's sums depends on the machine."""
    return sum((np.outer(row, row) for row in b), np.zeros((b.shape[1],) * 2))


_STRUCTURES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dense": lambda a: a,
    "dense_shifted": lambda a: a + 1.25 * np.eye(*a.shape),
    "positive": np.abs,
    "symmetric": lambda a: (a + a.T) / 2,
    "spd": lambda a: _gram(a) + len(a) * np.eye(len(a)),
    "rank_deficient": lambda a: a[np.arange(len(a)) % (len(a) // 2)],
}


def matrices(case: Case) -> dict[str, np.ndarray]:
    """`data_a` and `data_b`, flat."""
    draws, shape = SplitMix64(case.seed), case.shape
    a = _STRUCTURES[case.structure](draws.uniform(-1, 1, shape["rows"], shape["cols"]))
    return {"data_a": a.ravel(), "data_b": draws.uniform(-1, 1, shape["cols"] * shape["rhs_cols"])}


def tensors(case: Case) -> dict[str, np.ndarray]:
    """The arguments of a program by name, less the weights that a model supplies."""
    from presk.driver.build import describe
    from presk.driver.options import Options
    from presk.models import resolve

    target = resolve(case.weights.get("model") or case.path, None, tuple(case.consts.items()))
    options = Options(case.entry, tuple(case.dims.items()), consts=target.consts)
    draws, found = SplitMix64(case.seed), dict[str, np.ndarray]()
    weights = SplitMix64(case.weights.get("seed", 0))
    for spec in describe(target.path, options).signature.arguments:
        shape, is_weight = spec.shape({}), spec.name.startswith("θ.")
        if spec.kind == "idx":
            found[spec.name] = draws.uniform(0, int(spec.bound.offset), *shape).astype(np.int32)
        elif spec.kind == "mask":
            found[spec.name] = np.ones(shape, bool)
        elif is_weight and target.model is None:
            is_gain = spec.initializer is not None and spec.initializer.kind == "ones"
            found[spec.name] = (is_gain + weights.uniform(-0.1, 0.1, *shape)).astype(np.float32)
        elif shape and not is_weight:
            found[spec.name] = draws.uniform(-1, 1, *shape).astype(np.float32)
    return found
