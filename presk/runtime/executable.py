"""Runs an artifact. Everything that machine code would trust is checked here first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from ctypes import addressof, c_char
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeGuard

import numpy as np

from presk.numerics.buffers import MAX_LENGTH, SUSPECT, Buffer
from presk.runtime import arena
from presk.runtime.artifact import Artifact
from presk.runtime.counts import Counts
from presk.runtime.cpu import require_cpu
from presk.runtime.jit import Library
from presk.runtime.threads import MAX_THREADS, default_threads, pool_of
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.memory import require_memory

DTYPES = {"f64": np.float64, "f32": np.float32, "i32": np.int32, "i8": np.bool_}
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


@dataclass
class Plan:
    """What follows from one binding of the dimensions."""

    dims: dict[str, int]
    shapes: list[tuple[int, ...]]
    sizes: list[int]
    offsets: np.ndarray
    arena_size: int
    is_shared: bool = True
    """Whether any launch has tasks for a second worker. A brief run shows it."""
    is_brief: bool = False
    """Whether a run has been so quick that Ctrl-C can wait for the next."""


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
        self.fill: Callable[[int, int, int], int] | None = None
        """`presk_fill`, where there is machine code."""
        self._load()
        self._own, self._results, self._checks = (
            self._with_role(*roles) for roles in (("temporary", "scratch"), ("result",), ("check",))
        )
        self._own_slots = np.array(self._own, np.intp) + len(artifact.dims)
        self._arena = arena.aligned_zeros(0)
        self._placed: tuple[np.ndarray | None, int] = None, 0
        self._plan = lru_cache(maxsize=64)(self._make_plan)

    def _load(self) -> None:
        require_cpu(self.artifact.cpu)
        self._library = Library(self.artifact.code)
        self.fill = self._library.fill

    def _with_role(self, *roles: str) -> list[int]:
        return [n for n, buffer in enumerate(self.artifact.buffers) if buffer.role in roles]

    def run(self, arguments: Arrays, dims: Mapping[str, int]) -> list[np.ndarray]:
        """`arguments` go by the names of the buffers. Parameters and state are already packed."""
        return Bound(self, {}).run(arguments, dims)

    def bind(self, arguments: Arrays, into: Arrays = _NONE) -> Bound:
        """For many runs in which these arguments stay the same.

        A result of a fixed shape goes to the array that `into` has under its name, if that fits.
        """
        return Bound(self, arguments, into)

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
        offsets, total = arena.place_for_run([buffers[n] for n in self._own], dims, self.threads)
        counted = self._with_role("parameter", "input", "result")
        require_memory(total + sum(sizes[n] for n in counted), f"`{self.artifact.entry}`")
        shapes = [buffer.stored_shape(dims) for buffer in buffers]
        return Plan(dims, shapes, sizes, np.array(offsets, np.int64), total)

    def plan(self, dims: Mapping[str, int]) -> Plan:
        try:
            return self._plan(tuple(int(dims[name]) for name, _ in self.artifact.dims))
        except KeyError as missing:
            raise error("E7001", f"the dimension `{missing.args[0]}` is not bound") from None

    def launch(self, plan: Plan, table: np.ndarray, into: Mapping[int, Any]) -> list[np.ndarray]:
        """`table` already has the addresses of the arguments, and of the results in `into`."""
        buffers, first = self.artifact.buffers, len(plan.dims)
        table[:first] = list(plan.dims.values())
        results = []
        for n in self._results:
            if (result := into.get(n)) is None:
                result = np.empty(plan.shapes[n], DTYPES[buffers[n].format])
                table[first + n] = result.ctypes.data
            results.append(result)
        flags = np.zeros(len(self._checks), np.bool_)
        for place, n in enumerate(self._checks):
            table[first + n] = flags.ctypes.data + place
        self.execute(plan, table)
        if self._checks and flags.any():
            raised = (buffers[n] for n, flag in zip(self._checks, flags) if flag)
            if failed := [check for check in raised if check.name != SUSPECT]:
                raise CheckFailed(failed)
        return results

    def converted(self, array: np.ndarray, dtype: type) -> np.ndarray:
        """An input in its buffer's type."""
        if array.dtype.kind in "iu":
            return array.astype(dtype, order="C")
        with np.errstate(over="ignore"):
            return array.astype(dtype, order="C")

    def execute(self, plan: Plan, table: np.ndarray) -> None:
        pool = pool_of(self.threads, self._library)
        with pool.lock:
            if self._placed[0] is not table:
                self._placed = None, 0
                if len(self._arena) < plan.arena_size:
                    self._arena = arena.aligned_zeros(plan.arena_size)
                table[self._own_slots] = plan.offsets + self._arena.ctypes.data
                self._placed = table, addressof(c_char.from_buffer(table.data)) if table.size else 0
            counters = 0 if self.counters is None else self.counters.ctypes.data
            if plan.is_brief:
                plan.is_shared = pool.run(self._library, self._placed[1], counters, plan.is_shared)
            else:
                plan.is_brief = pool.watch(
                    partial(pool.run, self._library, self._placed[1], counters)
                )


class Bound:
    """An executable with some of its arguments. Those of a fixed shape are checked once."""

    def __init__(self, executable: Executable, arguments: Arrays, into: Arrays = _NONE) -> None:
        self.executable, self._arguments = executable, dict(arguments)
        artifact = executable.artifact
        self._first = len(artifact.dims)
        self._table = np.zeros(self._first + len(artifact.buffers), np.int64)
        self._open: list[tuple[int, Buffer]] = []
        self._into: dict[int, np.ndarray] = {}
        for n, buffer in enumerate(artifact.buffers):
            fixed = not any(dim.terms for dim in (*buffer.shape, buffer.bound))
            if buffer.role in ("parameter", "input", "state"):
                if fixed and buffer.name in arguments:
                    shape = buffer.stored_shape({})
                    array = checked(executable, buffer, arguments[buffer.name], shape, {})
                    self._arguments[buffer.name] = array
                    self._table[self._first + n] = array.ctypes.data
                else:
                    self._open.append((n, buffer))
            elif (
                buffer.role == "result" and fixed and _fits(array := into.get(buffer.name), buffer)
            ):
                self._into[n], self._table[self._first + n] = array, array.ctypes.data

    def run(self, arguments: Arrays, dims: Mapping[str, int]) -> list[np.ndarray]:
        plan = self.executable.plan(dims)
        table, _alive = self.filled(arguments, plan)
        return self.executable.launch(plan, table, self._into)

    def filled(
        self, arguments: Arrays, plan: Plan, but: Collection[str] = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The table, and the arrays whose addresses it has."""
        table, alive = self._table.copy(), []
        for n, buffer in self._open:
            if buffer.name in but:
                continue
            given = arguments.get(buffer.name, self._arguments.get(buffer.name))
            if given is None:
                raise error("E7001", f"the argument `{buffer.name}` is missing")
            alive.append(checked(self.executable, buffer, given, plan.shapes[n], plan.dims))
            table[self._first + n] = alive[-1].ctypes.data
        return table, alive


def _fits(array: Any, buffer: Buffer) -> TypeGuard[np.ndarray]:
    wanted = buffer.stored_shape({}), DTYPES[buffer.format]
    return array is not None and (array.shape, array.dtype) == wanted and array.flags.carray


def checked(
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
        flat = array.reshape(-1)
        low, high = flat.item(flat.argmin()), flat.item(flat.argmax())
        if low < 0 or high >= bound:
            stray = low if low < 0 else high
            raise error(
                "E7001",
                f"`{buffer.name}` holds the index {stray}, which is out of range for {bound}",
            )
    if array.dtype != DTYPES[buffer.format]:
        array = executable.converted(array, DTYPES[buffer.format])
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")
