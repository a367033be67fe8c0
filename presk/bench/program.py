"""Times one entry of any program, on one backend and realization."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from presk.api.entry import Native, Program
from presk.bench.timing import Work
from presk.io.values import atoms, is_tree
from presk.models import Target
from presk.models.supplied import supply
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.support.seeded import draw_inputs


@dataclass(frozen=True)
class Share:
    kernel: str
    calls: int
    share: float
    place: str


class Timed:
    """The entry on seeded inputs. A tree of parameters is packed before anything is timed."""

    def __init__(self, program: Program, target: Target, seed: int) -> None:
        self.entry = entry = program.entry(None)
        signature = entry.signature
        if signature.kind == "initializer":
            raise UsageError(f"`{signature.entry}` only draws numbers, and has nothing to time")
        first = next(iter(signature.formals), None)
        tree = {atom.name for atom in atoms(first.spec)} if first and is_tree(first.spec) else set()
        supplied = supply(target, signature, {}, packs=True)
        signature.check_dims(dims := supplied.dims)
        weights = supplied.weights
        values = supplied.values | draw_inputs(signature, seed, dims, supplied.names)
        if weights is None and tree:
            weights = Weights({name: values.pop(name) for name in list(values) if name in tree})
        entry.prepare(weights, dims)
        entry.admit(dims)
        self._work = Work(lambda: entry.run(values, dims))

    def median(self, repeat: int, warmup: int) -> float:
        return statistics.median([self._work.seconds() for _ in range(warmup + repeat)][warmup:])

    def shares(self, repeat: int) -> Iterator[Share]:
        """Of the time in kernels, the largest first."""
        assert isinstance(self.entry, Native)
        executable = self.entry.executable
        launches = executable.artifact.launches
        executable.counters = counters = np.zeros((len(launches), 2), np.int64)
        self.median(repeat, 0)
        executable.counters, total = None, max(int(counters[:, 0].sum()), 1)
        for (cycles, calls), launch in sorted(
            zip(counters.tolist(), launches), key=lambda x: -x[0][0]
        ):
            place = str(launch.origins[0].span) if launch.origins else ""
            yield Share(launch.kernel, calls // repeat, cycles / total, place)
