"""`conformance/native.bin`: what machine code makes of each nest, on the driver's inputs."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from presk.dialects.core.structure import Argument, FunctionOp, Interface, YieldOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import ALONE, GroupOp, NestOp, RoundOp, Storage, set_storage
from presk.dialects.syntax import TextAttr
from presk.driver.executors import load, make_artifact
from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.export.scop.points import Array
from presk.numerics.formats import NAMED
from presk.numerics.storage import FLOATS, convert
from presk.support.memory import require_memory

MAGIC, VERSION = b"PSKN", 1
_GOLDEN = 0x9E3779B97F4A7C15
_STORED = {**FLOATS, "i8": np.dtype("i1"), "i32": np.dtype("<i4")}


@dataclass
class Exported:
    """One of each set of equal nests."""

    name: str
    op: NestOp
    inputs: Mapping[SSAValue, Array]
    result: Array
    is_positive: bool
    """Whether its inputs are drawn positive, since a root or a logarithm would leave only NaNs."""
    source: str
    launches: int = 0
    sites: list[str] = field(default_factory=list)


def _mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, which `driver.c` has too."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def drawn(array: Array, seed: int, stream: int, is_positive: bool) -> np.ndarray:
    """As `fill` in `driver.c`. A real has a full significand, and a size from 1/4 to below 2."""
    start = _mixed(np.array([(seed + stream * _GOLDEN) % 2**64], np.uint64))
    counters = np.arange(1, math.prod(array.shape) + 1, dtype=np.uint64)
    words = _mixed(start + counters * np.uint64(_GOLDEN)).reshape(array.shape)
    if array.kind == "mask":
        return np.asarray(words % 4 != 0)
    if array.kind != "real":
        return np.asarray(words % (array.bound or 2**32)).astype(np.uint32).view(np.int32)
    size, trailing = _STORED[array.format].itemsize, NAMED[array.format].precision - 1
    exponent = NAMED[array.format].emax - (words >> 52 & 0x7FF) % 3
    sign = (words >> 63) * (not is_positive)
    bits = sign << 8 * size - 1 | exponent << trailing | words & (1 << trailing) - 1
    reals = np.asarray(bits).astype(f"<u{size}").view(_STORED[array.format])
    return convert(reals, FLOATS[_given_as(array)])


def _given_as(array: Array) -> str:
    """An input of machine code is never narrow, and reading a narrow one is exact."""
    return "f32" if array.format in ("bf16", "f16") else array.format


def native_results(nests: Sequence[Exported], seed: int) -> list[bytes]:
    """The file, in pieces. All nests run as one function, each on arguments of its own."""
    arrays = [array for nest in nests for array in (*nest.inputs.values(), nest.result)]
    counts = [math.prod(array.shape) for array in arrays]
    require_memory(8 * sum(counts) + 32 * max(counts, default=0), "running every nest")
    block, storage, values, results = Block(), list[Storage](), dict[str, np.ndarray](), []
    for number, nest in enumerate(nests):
        arguments: dict[SSAValue, SSAValue] = {}
        for place, (source, array) in enumerate(nest.inputs.items()):
            arguments[source] = block.insert_arg(tensor_of(source).type, len(block.args))
            storage.append(Storage(_given_as(array)))
            values[str(len(values))] = drawn(array, seed, number << 32 | place, nest.is_positive)
        copy = nest.op.clone(arguments)
        for op in copy.walk():
            if isinstance(op, RoundOp):
                op.guard = TextAttr("")  # an overflow is then a result like any other
        block.add_op(group := GroupOp(ALONE, (), Block([copy, YieldOp(copy.result)])))
        results.append(group.results[0])
    block.add_op(YieldOp(*results))
    function = FunctionOp("nests", Interface(tuple(map(Argument, values))), block)
    set_storage(function, storage)
    pieces = [MAGIC + struct.pack("<IQQ", VERSION, seed, len(nests))]
    for nest, result in zip(nests, _run(function, values) if nests else ()):
        stored = _STORED[nest.result.format]
        data = convert(result, stored) if nest.result.kind == "real" else result.astype(stored)
        pieces += [struct.pack("<Q", data.nbytes), data.tobytes()]
    return pieces


def _run(function: FunctionOp, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    module, options = ModuleOp([function]), Options()
    layout = [each for each in stage_passes("realize", options) if each.name == "realize-layout"]
    for each in (*layout, *stage_passes("kernel", options)):
        each.apply(Context(), module)
    return load(make_artifact(module)).run(values, {})
