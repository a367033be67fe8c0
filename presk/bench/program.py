"""Times one entry of any program, on one backend and realization."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from presk.api.entry import Native, Program
from presk.bench.timing import Work
from presk.io.values import atoms, is_tree
from presk.io.weights import read_weights
from presk.models import Target
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.support.seeded import draw_inputs
from presk.support.shapes import bind_shapes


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
        signature, dims, values = entry.signature, dict[str, int](), {}
        if signature.kind == "initializer":
            raise UsageError(f"`{signature.entry}` only draws numbers, and has nothing to time")
        first = next(iter(signature.formals), None)
        tree = {atom.name for atom in atoms(first.spec)} if first and is_tree(first.spec) else set()
        weights = target.model.weights(first) if first and tree and target.model else None
        if weights is not None:
            shapes = weights.shapes()
            pairs = [(s, shapes[s.name]) for s in signature.arguments if s.name in shapes]
            dims = bind_shapes(pairs, dims, "E9005")
        elif target.weights_file is not None:
            if first is None:
                raise UsageError(f"`{signature.entry}` takes no argument for --weights to fill")
            values, dims = read_weights(target.weights_file, first.spec, dims)
        signature.check_dims(dims)
        values |= draw_inputs(signature, seed, dims, tree if weights else values)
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
