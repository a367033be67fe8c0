"""Measures this machine's limits with two small kernels: multiply-adds, and reading memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from presk.dialects.kernel.instructions import LoadOp, StoreOp
from presk.dialects.kernel.program import BufferOp, FunctionOp, HostOp, LaunchOp
from presk.dialects.kernel.types import Value, value_type
from presk.numerics.buffers import Buffer, Launch
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter
from presk.passes.realize_to_kernel.integers import Int
from presk.runtime.arena import aligned_zeros
from presk.runtime.cpu import resolve_cpu
from presk.runtime.executable import Executable
from presk.support.dims import Dim
from presk.targets.llvm import compile_artifact

Body = Callable[[Emitter, SSAValue, int], Sequence[Number]]
"""Of a task's own memory and the lanes of a vector; gives the sums to keep."""

_SUMS, _ROUNDS = 12, 1 << 21
_MEMORY, _STREAMS = 512 << 20, 4


def _no_dims(name: str) -> SSAValue:
    raise KeyError(name)


def _fastest(body: Body, threads: int, bytes_per_task: int) -> tuple[float, int]:
    """The seconds of the fastest run, and the cycles that its launch counted."""
    cpu = resolve_cpu()
    block = Block(arg_types=[value_type(format) for format in ("i64", "i64", "ptr")])
    emit = Emitter(block, _no_dims)
    own = emit.moved(block.args[2], Int.of(block.args[0]) * bytes_per_task)
    first, *others = body(emit, own, cpu.vector_bytes // 4)
    emit.effect(StoreOp.make((0,), [own, sum(others, first).handle], None))

    memory = aligned_zeros(threads * bytes_per_task)
    memory[::4096] = 1
    buffer = BufferOp.make(Buffer("memory", "parameter", "mask", "i8", (Dim.of(len(memory)),)))
    host = Emitter(launches := Block([buffer]), _no_dims)
    tasks = host.constant(threads, "i64")
    host.effect(LaunchOp.make(Launch("peak", (), (), ()), [tasks, buffer.result]))
    module = ModuleOp([FunctionOp.make("peak", block), HostOp.make("peak", cpu.name, launches)])
    executable, runs = Executable(compile_artifact(module), threads), []
    for _ in range(15):
        executable.counters = np.zeros((1, 2), np.int64)
        started = time.perf_counter()
        executable.run({"memory": memory}, {})
        runs.append((time.perf_counter() - started, int(executable.counters[0, 0])))
    return min(runs)


def _load(emit: Emitter, pointer: SSAValue, offset: Int, format: str, lanes: int) -> Number:
    base, displacement = emit.address(pointer, offset)
    return emit.number(emit.pure(LoadOp, (displacement,), [base], Value(format, lanes), True))


def _multiply_adds(rounds: int) -> Body:
    def body(emit: Emitter, memory: SSAValue, lanes: int) -> Sequence[Number]:
        x, *sums = (_load(emit, memory, Int.of(64 * n), "f32", lanes) for n in range(1, _SUMS + 2))
        return emit.loop(Int.of(rounds), lambda _, *s: [x.fma(x, each) for each in s], sums)

    return body


def flops_per_second(threads: int) -> float:
    flops = 2 * threads * _ROUNDS * _SUMS * resolve_cpu().vector_bytes // 4
    return flops / _fastest(_multiply_adds(_ROUNDS), threads, 4096)[0]


def cycles_per_second() -> float:
    """Of the counter that times launches."""
    seconds, cycles = _fastest(_multiply_adds(_ROUNDS), 1, 4096)
    return cycles / seconds


def bytes_per_second(threads: int, memory: int = _MEMORY) -> float:
    stream = memory // threads // _STREAMS // 4096 * 4096 - 64 * 17

    def body(emit: Emitter, memory: SSAValue, _: int) -> Sequence[Number]:
        def line(n: Int, *sums: Number) -> list[Number]:
            offsets = (n * 64 + stream * each for each in range(_STREAMS))
            return [s ^ _load(emit, memory, at, "i32", 16) for s, at in zip(sums, offsets)]

        return emit.loop(Int.of(stream // 64), line, [emit.literal(0, "i32", 16)] * _STREAMS)

    return threads * stream * _STREAMS / _fastest(body, threads, stream * _STREAMS)[0]
