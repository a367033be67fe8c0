"""Cases of the derived cache: a step, fed in any way, must give the bits of the whole function."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import random_sequences
from agreement import check_same_bits, runnable_cpus
from float_reference import run_in_binary64
from fuzz_cases import (
    Case,
    Trial,
    as_written,
    compiler_of,
    executor_of,
    quick_artifact,
    with_realization,
)
from guard_pages import SIDES, GuardedExecutable

from presk.dialects.core.structure import FunctionOp, only_function
from presk.dialects.core.types import tensor_of
from presk.driver.compilation import Compilation
from presk.driver.parameters import packed_for_one_run
from presk.numerics.cpus import CPUS
from presk.runtime import sequence
from presk.runtime.artifact import Artifact
from presk.runtime.executable import Executable, Plan
from presk.runtime.slots import Slots
from presk.support import step
from presk.support.diagnostics import NotCausalError, PreskError
from presk.support.dims import Dim
from presk.support.signature import TensorSpec, leaves

_EXECUTORS = ("native", "kernel", "native", "c", "native", *["reference"] * 10)
"""The reference tries the proof and the rewriting alone, in a tenth of the time."""
_MARKS = (16, 128, 256, 640, 768, 896, 1280)
"""Lanes, chains, and the lengths of rings. Pieces get short around these."""
_PIECES = (1, 1, 1, 1, 2, 2, 3, 5, 7, 15, 16, 17, 33, 64, 127, 128, 129, 300, step.PIECE)
_INTERPRETED_ROWS, _INTERPRETED_RUNS = 4, 12

Arrays = dict[str, Any]


def draw(seed: int) -> Case:
    rng, executor = random.Random(f"step {seed}"), executor_of(seed, _EXECUTORS)
    if executor == "reference":
        program, dims = random_sequences.generate(seed, None, 0.8), [{"T": rng.randint(3, 20)}]
        flags = {"executor": executor, "opt": rng.random() < 0.1, "types": program.types}
        return Case(program.source, dims, seed, causal=program.is_causal, **flags)
    runnable = [*runnable_cpus(), "unfused"]
    chips = runnable if executor == "native" or rng.random() < 0.7 else list(CPUS)
    chip = rng.choices(chips, [1 + 3 * (chip == "avx2") for chip in chips])[0]
    length = rng.randint(*rng.choice(((17, 40), (129, 200), (257, 300), (650, 800), (769, 1400))))
    if executor == "kernel" and chip not in runnable:
        length = rng.randint(17, 24)
    program = random_sequences.generate(seed, length if rng.random() < 0.1 else None)
    case = Case(
        program.source,
        [{"T": length}],
        seed,
        values=rng.choice(["ordinary"] * 8 + ["nan", "mixed", "zeros", "tiny"]),
        causal=program.is_causal,
        executor=executor,
        chip=chip,
        compiler=compiler_of(seed, rng, _EXECUTORS),
        threads=rng.choice((1, 1, 1, 1, 2, 3)) if executor != "c" else 1,
        exact=False,
        opt=rng.random() < 0.1,
        packed=rng.random() < 0.7,
        types=program.types,
    )
    case = replace(with_realization(rng, replace(case, executor="native")), executor=executor)
    record = case.realize
    if rng.random() < 0.25:
        if isinstance(record, str):
            record = {"default": record, "order": {"kind": "standard"}, "fma": True}
        case = replace(case, realize=record | {"cache": rng.choice(("f16", "bf16"))}, band=None)
    if isinstance(case.realize, dict):  # what differs by position is not kept at rest
        timed = {s.name for s in as_written(case).signature.arguments if _time_axis(s) is not None}
        kept = {
            key: {name: how for name, how in case.realize[key].items() if name not in timed}
            for key in ("quant", "params")
            if key in case.realize
        }
        case = replace(case, realize=case.realize | kept)
    is_plain = case.realize in ("f32", "f64") or case.realize["order"] == {"kind": "standard"}
    return replace(case, causal=case.causal and is_plain)


def _time_axis(spec: TensorSpec) -> int | None:
    return next((n for n, (_, length) in enumerate(spec.axes) if length.terms), None)


class _Relay(GuardedExecutable):
    """The interpreter takes some short runs, and machine code on the same state the rest."""

    def __init__(self, artifact: Artifact, interpreter: Executable) -> None:
        super().__init__(artifact, interpreter.threads)
        self._interpreter, self.interprets = interpreter, False

    def execute(self, plan: Plan, table: np.ndarray) -> None:
        (self._interpreter.execute if self.interprets else super().execute)(plan, table)


@dataclass
class _Stream:
    """One sequence. Its inputs have time first, and its results the whole function's axes."""

    inputs: Arrays
    length: int
    results: list[np.ndarray] = field(default_factory=list)
    fed: int = 0


class StepTrial(Trial):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._signature, self._rng = as_written(case).signature, random.Random(case.seed)
        timed = [s for s in self._signature.arguments if _time_axis(s) is not None]
        self._inputs = [spec for spec in timed if not spec.initializer]
        self._learned = [spec for spec in timed if spec.initializer]
        self._interpreted = 0

    def compilation(self, chip: str, **options: Any) -> Compilation | None:
        return super().compilation(chip, **{"cached": True} | options)

    def check(self) -> str:
        case = self.case
        if (compilation := self.compilation(case.chip)) is None:
            return "undefined at its dimensions"
        self.seen |= set() if case.causal else {"may be refused"}
        try:
            _ = compilation.core if case.executor == "reference" else compilation.kernel
        except NotCausalError as refusal:
            assert not case.causal or case.opt, refusal
            return "refused"
        return self._check_derived(compilation)

    def _check_derived(self, compilation: Compilation) -> str:
        case = self.case
        self.executable = self.executable or self._loaded(case.executor, compilation)
        if case.executor == "kernel" and case.chip in (*runnable_cpus(), "unfused"):
            self.executable = _Relay(quick_artifact(compilation.kernel), self.executable)
        try:
            return self._check_step()
        except PreskError as failure:
            if failure.diagnostics[0].code != "E7007" and "inf or nan" not in str(failure):
                raise
            assert case.band is None or case.values != "ordinary", failure
            return "overflows"

    def _check_step(self) -> str:
        first = self._stream(self._longest)
        if not all(np.isfinite(x).all() for x in first.results):
            self.seen.add("a result holds inf or nan")
        if self._rng.random() < 0.25:
            self._feed_alone(first)
        else:
            self._feed_in_slots(first)
        if self.case.values != "ordinary":
            return "agrees"
        arguments, dims = self._prefix(first, min(max(self._least, 18), first.length))
        return self._judged(arguments, dims, self._run_whole(arguments, dims), False)

    # The whole function

    @cached_property
    def _offset(self) -> int:
        spec = self._inputs[0]
        return int(spec.axes[_time_axis(spec)][1].offset)

    @property
    def _longest(self) -> int:
        return self._dims[0]["T"] + self._offset

    @cached_property
    def _least(self) -> int:
        """The fewest positions that have a result."""
        for length in range(max(self._offset, 1), self._longest):
            dims = {"T": length - self._offset}
            try:
                self._signature.check_dims(dims)
            except PreskError:
                continue
            timed = (s for s in leaves(self._signature.result) if _time_axis(s) is not None)
            if all(spec.shape(dims)[_time_axis(spec)] > 0 for spec in timed):
                return length
        return self._longest

    @cached_property
    def _whole(self) -> Executable:
        kernel = self.compilation("cpu", cached=False).kernel
        return Executable(quick_artifact(kernel), 1)

    @cached_property
    def _fixed(self) -> Arrays:
        timed = {spec.name for spec in self._inputs}
        return {n: x for n, x in self._arguments(self._dims[0]).items() if n not in timed}

    def _prefix(self, stream: _Stream, length: int) -> tuple[Arrays, dict[str, int]]:
        dims, arguments = {"T": length - self._offset}, dict(self._fixed)
        for spec in self._inputs:
            arguments[spec.name] = np.moveaxis(
                stream.inputs[spec.name][:length], 0, _time_axis(spec)
            )
        for spec in self._learned:
            arguments[spec.name] = arguments[spec.name][tuple(map(slice, spec.shape(dims)))]
        return arguments, dims

    def _run_whole(self, arguments: Arrays, dims: dict[str, int]) -> list[np.ndarray]:
        return self._whole.run(packed_for_one_run(self._whole.artifact, arguments, dims), dims)

    def _stream(self, length: int, source: _Stream | None = None, shared: int = 0) -> _Stream:
        drawn = self._arguments({"T": length - self._offset}, self._rng.randrange(1 << 30))
        inputs = {s.name: np.moveaxis(drawn[s.name], _time_axis(s), 0) for s in self._inputs}
        for name, array in inputs.items() if source else ():
            array[:shared] = source.inputs[name][:shared]
        stream = _Stream(inputs, length, fed=shared)
        stream.results = self._run_whole(*self._prefix(stream, length))
        return stream

    def _compare(self, stream: _Stream, position: int, found: list[np.ndarray]) -> None:
        """A result without a time axis needs a run of its own, which only some positions get."""
        results, length = stream.results, stream.length
        if position + 1 < length and self._rng.random() < (4 / (position + 4)) ** 1.5:
            results, length = self._run_whole(*self._prefix(stream, position + 1)), position + 1
        pairs = []
        for spec, whole, row in zip(leaves(self._signature.result), results, found, strict=True):
            if (axis := _time_axis(spec)) is not None:
                pairs.append((whole.take(position - length, axis), row))
            elif position + 1 == length:
                pairs.append((whole, row))
        names = f"{length} positions at once", f"the step at {position}"
        self._check_equal({name: [pair[n] for pair in pairs] for n, name in enumerate(names)})

    def _check_equal(self, runs: dict[str, list[np.ndarray]]) -> None:
        """A value that `f32` holds may come in either float."""
        check_same_bits({name: [np.float64(x) for x in run] for name, run in runs.items()})

    # The step

    def _piece(self, stream: _Stream, room: int) -> int:
        mark = next((mark for mark in _MARKS if mark + 2 > stream.fed), stream.length)
        count = self._rng.choice(_PIECES)
        if mark - stream.fed <= 3:
            count = self._rng.choice((1, 1, 2, 3, count))
        elif self._rng.random() < 0.5:
            count = mark - stream.fed - self._rng.randint(0, 3)
        if self.case.executor == "kernel" and not isinstance(self.executable, _Relay):
            count = min(count, 8)
        return min(count, room, stream.length - stream.fed)

    def _prepare(self, positions: list[int]) -> None:
        self.executable.side = self._rng.choice(SIDES)
        is_near = any(abs(position - mark) < 2 for position in positions for mark in (0, *_MARKS))
        is_short = len(positions) <= _INTERPRETED_ROWS and self._interpreted < _INTERPRETED_RUNS
        interprets = is_short and (is_near or not self._interpreted)
        if isinstance(self.executable, _Relay):
            self.executable.interprets = interprets
            self._interpreted += interprets
            if interprets and max(positions) >= 128:
                self.seen.add("interpreted past 128")
        for buffer in self.executable.artifact.with_role("state"):
            at = [length.variables for length in buffer.shape].index((step.SEQUENCES,)) + 1
            size = buffer.shape[at].constant
            is_wrapped = size and size > step.PIECE and max(positions) >= size
            self.seen.add(
                "state by position" if size is None else "a scan" if size == 2 else "a ring"
            )
            self.seen |= {"a ring wraps"} if is_wrapped else set()

    def _given(self) -> tuple[Arrays, dict[str, int]]:
        dims = self._dims[0] if self._learned else {}
        return packed_for_one_run(self.executable.artifact, self._fixed, dims), dims

    def _feed_alone(self, stream: _Stream) -> None:
        fixed, dims = self._given()
        fed = sequence.Sequence(self.executable, fixed, stream.length, dims)
        while (start := stream.fed) < stream.length:
            count = max(self._piece(stream, stream.length), self._least - start)
            every = start + 1 >= self._least and self._rng.random() < 0.5
            self._prepare(positions := list(range(start, start + count)))
            piece = {name: array[start : start + count] for name, array in stream.inputs.items()}
            results, stream.fed = fed.feed(piece, every), start + count
            for row, position in enumerate(positions if every else positions[-1:]):
                self._compare(stream, position, [result[row] for result in results])

    def _feed_in_slots(self, first: _Stream) -> None:
        rng, count = self._rng, self._rng.choice((1, 2, 3, 4))
        slots = self._slots(count)
        streams, waiting = {rng.randrange(count): first}, count
        while (busy := [n for n, s in streams.items() if s.fed < s.length]) or waiting:
            free = [n for n in range(count) if n not in busy]
            if waiting and free and (not busy or rng.random() < 0.2):
                self._join(slots, streams, rng.choice(free))
                waiting -= 1
                continue
            rows = list(self._rows(streams, rng.sample(busy, rng.randint(1, len(busy)))))
            ready = [n for n, (_, position) in enumerate(rows) if position + 1 >= self._least]
            picks = rng.sample(ready, min(len(ready), rng.choice((0, 1, 2, 5, 5, 40))))
            ends = [n for n in ready if rows[n][1] + 1 == streams[rows[n][0]].length]
            picks = list(dict.fromkeys(picks + ends))
            inputs = {
                name: np.stack([streams[slot].inputs[name][position] for slot, position in rows])
                for name in first.inputs
            }
            numbers, positions = map(list, zip(*rows))
            self._prepare(positions)
            self.seen |= {"several slots in a run"} if len(set(numbers)) > 1 else set()
            results = slots.run(inputs, numbers, positions, picks)
            for n, pick in enumerate(picks):
                self._compare(streams[numbers[pick]], positions[pick], [x[n] for x in results])

    def _slots(self, count: int) -> Slots:
        """Full of NaN, as an earlier sequence may have left them."""
        slots = Slots(self.executable, *self._given(), count, self._longest)
        for buffer in self.executable.artifact.with_role("state"):
            if buffer.kind == "real":
                slots._state[buffer.name][:] = 0xFF
        return slots

    def _join(self, slots: Slots, streams: dict[int, _Stream], slot: int) -> None:
        """A new sequence, which often begins as one that some slot holds."""
        rng, number = self._rng, self._rng.choice(list(streams))
        source, shared = streams[number], 0
        if rng.random() < 0.7:
            shared = rng.randint(0, source.fed) if slots.can_rewind else source.fed
            shared *= shared < self._longest
        if shared and number != slot:
            slots.copy(number, slot, shared)
        self.seen |= {"a prefix is reused"} if shared else set()
        length = min(max(shared + rng.choice((1, 3, 20, 140)), self._least), self._longest)
        streams[slot] = self._stream(length, source, shared)

    def _rows(self, streams: dict[int, _Stream], chosen: list[int]) -> Iterator[tuple[int, int]]:
        """Slots and positions. The rows of different slots may alternate."""
        order: list[int] = []
        for slot in chosen:
            order += [slot] * self._piece(streams[slot], step.PIECE - len(order))
        if self._rng.random() < 0.3:
            self._rng.shuffle(order)
        for slot in order:
            yield slot, streams[slot].fed
            streams[slot].fed += 1


class _CoreSlots:
    """`Slots` for the reference interpreter."""

    def __init__(self, function: FunctionOp, fixed: Arrays, dims: dict[str, int]) -> None:
        self._function, self._fixed, self._dims = function, fixed, dims
        states = {a.name: tensor_of(v) for v, a in function.arguments.items() if a.role == "state"}
        self._axes = {name: t.lengths.index(Dim.of(step.SEQUENCES)) for name, t in states.items()}
        self._state = {
            name: np.full([n.evaluate(dims) for n in t.lengths], 77 * (t.kind == "real"))
            for name, t in states.items()
        }
        self.can_rewind = all(Dim.of(step.CAPACITY) in t.lengths for t in states.values())

    def run(self, inputs: Arrays, *tables: list[int]) -> list[np.ndarray]:
        slots, positions, picks = tables
        dims = {step.ROWS: len(slots), step.PICKED: len(picks), step.PAST: max(positions) + 1}
        given = dict(zip((step.SLOTS, step.POSITIONS, step.PICKS), tables))
        given |= self._fixed | self._state | inputs
        results = run_in_binary64(self._function, given, self._dims | dims)
        count = len(results) - len(self._state)
        self._state = dict(zip(self._state, results[count:]))
        return results[:count]

    def copy(self, source: int, target: int, length: int) -> None:
        for name, axis in self._axes.items():
            by_slot = np.moveaxis(self._state[name], axis, 0)
            by_slot[target] = by_slot[source]


class _CoreTrial(StepTrial):
    """The step's Core against that of the whole function."""

    def _check_derived(self, compilation: Compilation) -> str:
        self._step = only_function(compilation.core)
        self._feed_in_slots(self._stream(self._longest))
        return "agrees"

    def _run_whole(self, arguments: Arrays, dims: dict[str, int]) -> list[np.ndarray]:
        return run_in_binary64(only_function(as_written(self.case).core), arguments, dims)

    def _check_equal(self, runs: dict[str, list[np.ndarray]]) -> None:
        for n, (x, y) in enumerate(zip(*runs.values())):
            is_close = np.allclose(
                np.float64(x), np.float64(y), rtol=1e-7, atol=1e-9, equal_nan=True
            )
            assert is_close, f"result {n} differs between {' and '.join(runs)}"

    def _prepare(self, positions: list[int]) -> None:
        pass

    def _slots(self, count: int) -> Any:
        dims = {**self._dims[0], step.SEQUENCES: count, step.CAPACITY: self._longest}
        return _CoreSlots(self._step, self._fixed, dims)


def trial_of(case: Case) -> StepTrial:
    return (_CoreTrial if case.executor == "reference" else StepTrial)(case)
