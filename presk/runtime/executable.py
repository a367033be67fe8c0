"""Runs an artifact. Everything that machine code would trust is checked here first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from presk.numerics.buffers import Buffer
from presk.runtime import arena
from presk.runtime.artifact import Artifact
from presk.runtime.counts import Counts
from presk.runtime.cpu import require_cpu
from presk.runtime.jit import Library
from presk.runtime.threads import MAX_THREADS, default_threads, pool_of
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.memory import require_memory

MAX_LENGTH = 2**31 - 1
"""Indices are `i32`."""

_DTYPES = {"f64": np.float64, "f32": np.float32, "i32": np.int32, "i8": np.bool_}
_WIDER = "give it a format with more range, such as bf16 or f32"
Arrays = Mapping[str, Any]
_NONE: Arrays = {}


class CheckFailed(PreskError):
    """A check in the program failed. `failed` has all that did, in the program's order."""

    def __init__(self, failed: list[Buffer]) -> None:
        first = failed[0]
        code, advice = ("E7007", _WIDER) if first.values else ("E7001", None)
        span = first.origin and first.origin.span
        super().__init__(error(code, first.name, span, help=advice).diagnostics)
        self.failed = failed


@dataclass(frozen=True)
class Plan:
    """What follows from one binding of the dimensions."""

    dims: dict[str, int]
    shapes: list[tuple[int, ...]]
    sizes: list[int]
    offsets: np.ndarray
    arena_size: int


class Executable:
    """May be shared by Python threads; their runs take turns."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self.artifact = artifact
        self.threads = default_threads() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise UsageError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}")
        self.counters: np.ndarray | None = None
        """If set, `int64[launches, 2]`: runs add each launch's cycles and calls."""
        self.spare: dict[str, dict[str, np.ndarray]] = {}
        """The state of the last sequence that ended."""
        self.counts = Counts()
        """Of all runs so far. Only the interpreter counts."""
        self._load()
        self._own, self._results, self._checks = (
            self._with_role(*roles) for roles in (("temporary", "scratch"), ("result",), ("check",))
        )
        self._own_slots = np.array(self._own, np.intp) + len(artifact.dims)
        self._arena, self._arena_address = arena.aligned_zeros(0), 0
        self._plan = lru_cache(maxsize=64)(self._make_plan)

    def _load(self) -> None:
        require_cpu(self.artifact.cpu)
        self._library = Library(self.artifact.code)

    def _with_role(self, *roles: str) -> list[int]:
        return [n for n, buffer in enumerate(self.artifact.buffers) if buffer.role in roles]

    def run(self, arguments: Arrays, dims: Mapping[str, int]) -> list[np.ndarray]:
        """`arguments` go by the names of the buffers. Parameters and state are already packed."""
        return Bound(self, {}).run(arguments, dims)

    def bind(self, arguments: Arrays) -> Bound:
        """For many runs in which these arguments stay the same."""
        return Bound(self, arguments)

    def _make_plan(self, values: tuple[int, ...]) -> Plan:
        dims, buffers = (
            dict(zip((name for name, _ in self.artifact.dims), values)),
            self.artifact.buffers,
        )
        for name, bound in self.artifact.dims:
            if bound is not None and dims[name] > bound.evaluate(dims):
                raise error("E7001", f"{name} = {dims[name]} violates the bound {name} <= {bound}")
        for dim in {dim for buffer in buffers for dim in (*buffer.shape, buffer.bound)}:
            if not isinstance(size := dim.evaluate(dims), int) or size < 0:
                raise error("E7001", f"the length {dim} is {size}, which is not a natural number")
            if size > MAX_LENGTH:
                raise error("E7001", f"the length {size:,} is over the limit of {MAX_LENGTH:,}")
        sizes = [buffer.size(dims) for buffer in buffers]
        own = [
            arena.padded(sizes[n]) * (self.threads if buffers[n].role == "scratch" else 1)
            for n in self._own
        ]
        offsets, total = arena.place(own, [buffers[n].lifetime for n in self._own])
        counted = self._with_role("parameter", "input", "result")
        require_memory(total + sum(sizes[n] for n in counted), f"`{self.artifact.entry}`")
        shapes = [buffer.stored_shape(dims) for buffer in buffers]
        return Plan(dims, shapes, sizes, np.array(offsets, np.int64), total)

    def plan(self, dims: Mapping[str, int]) -> Plan:
        try:
            return self._plan(tuple(int(dims[name]) for name, _ in self.artifact.dims))
        except KeyError as missing:
            raise error("E7001", f"the dimension `{missing.args[0]}` is not bound") from None

    def launch(self, plan: Plan, table: np.ndarray, into: Arrays = _NONE) -> list[np.ndarray]:
        """`table` already has the arguments' addresses."""
        buffers, first = self.artifact.buffers, len(plan.dims)
        table[:first] = list(plan.dims.values())
        results = [_result(buffers[n], plan.shapes[n], into) for n in self._results]
        for n, result in zip(self._results, results):
            table[first + n] = result.ctypes.data
        flags = np.zeros(len(self._checks), np.bool_)
        for place, n in enumerate(self._checks):
            table[first + n] = flags.ctypes.data + place
        self._execute(plan, table)
        if self._checks and flags.any():
            raise CheckFailed([buffers[n] for n, flag in zip(self._checks, flags) if flag])
        return results

    def converted(self, array: np.ndarray, dtype: type) -> np.ndarray:
        """An input in its buffer's type."""
        with np.errstate(over="ignore"):
            return array.astype(dtype, order="C")

    def _execute(self, plan: Plan, table: np.ndarray) -> None:
        pool = pool_of(self.threads, self._library)
        with pool.lock:
            if len(self._arena) < plan.arena_size:
                self._arena = arena.aligned_zeros(plan.arena_size)
                self._arena_address = self._arena.ctypes.data
            table[self._own_slots] = plan.offsets + self._arena_address
            counters = 0 if self.counters is None else self.counters.ctypes.data
            pool.run(self._library, table.ctypes.data, counters)


class Bound:
    """An executable with some of its arguments. Those of a fixed shape are checked once."""

    def __init__(self, executable: Executable, arguments: Arrays) -> None:
        self._executable, self._arguments = executable, dict(arguments)
        artifact = executable.artifact
        self._first = len(artifact.dims)
        self._table = np.zeros(self._first + len(artifact.buffers), np.int64)
        self._open: list[tuple[int, Buffer]] = []
        for n, buffer in enumerate(artifact.buffers):
            fixed = not any(dim.terms for dim in (*buffer.shape, buffer.bound))
            if buffer.role in ("parameter", "input", "state"):
                if fixed and buffer.name in arguments:
                    array = _checked(
                        self._executable,
                        buffer,
                        arguments[buffer.name],
                        buffer.stored_shape({}),
                        {},
                    )
                    self._arguments[buffer.name], self._table[self._first + n] = (
                        array,
                        array.ctypes.data,
                    )
                else:
                    self._open.append((n, buffer))

    def run(
        self, arguments: Arrays, dims: Mapping[str, int], into: Arrays = _NONE
    ) -> list[np.ndarray]:
        """A result is written to the array that `into` has under its name, if that one fits."""
        plan, table, alive = self._executable.plan(dims), self._table.copy(), []
        for n, buffer in self._open:
            given = arguments.get(buffer.name, self._arguments.get(buffer.name))
            if given is None:
                raise error("E7001", f"the argument `{buffer.name}` is missing")
            alive.append(_checked(self._executable, buffer, given, plan.shapes[n], plan.dims))
            table[self._first + n] = alive[-1].ctypes.data
        return self._executable.launch(plan, table, into)


def _result(buffer: Buffer, shape: tuple[int, ...], into: Arrays) -> np.ndarray:
    given, dtype = into.get(buffer.name), _DTYPES[buffer.format]
    fits = given is not None and (given.shape, given.dtype) == (shape, dtype) and given.flags.carray
    return given if given is not None and fits else np.empty(shape, dtype)


def _checked(
    executable: Executable, buffer: Buffer, given: Any, shape: tuple[int, ...], dims: dict[str, int]
) -> np.ndarray:
    """The argument as machine code expects it."""
    if buffer.role != "input":
        if given.nbytes != buffer.size(dims) or not given.flags.c_contiguous:
            raise error("E7001", f"`{buffer.name}` is not packed for this program")
        return given
    array = np.frombuffer(given, "<i4") if isinstance(given, bytes) else np.asarray(given)
    if buffer.kind == "key" and array.dtype.itemsize == 1:
        array = np.ascontiguousarray(array).view("<i4")
    if array.shape != shape:
        raise error(
            "E7001", f"`{buffer.name}` has the shape {list(array.shape)}, not {list(shape)}"
        )
    if buffer.kind == "idx" and array.size:
        bound = buffer.bound.evaluate(dims)
        if array.dtype.kind not in "iu":
            raise error("E7001", f"`{buffer.name}` must hold integers, not {array.dtype}")
        low, high = (array.item(),) * 2 if array.size == 1 else (array.min(), array.max())
        if low < 0 or high >= bound:
            stray = low if low < 0 else high
            raise error(
                "E7001",
                f"`{buffer.name}` holds the index {stray}, which is out of range for {bound}",
            )
    if array.dtype != _DTYPES[buffer.format]:
        array = executable.converted(array, _DTYPES[buffer.format])
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")
