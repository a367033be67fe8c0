"""Runs a Core function op by op, asking each op for its meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.defined import check_defined, reached
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.structure import FoldOp, FunctionOp, YieldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of, span_of
from presk.interp.reals import Arithmetic, Floats, all_finite, precision
from presk.numerics.reals import Array
from presk.support import plugins
from presk.support.diagnostics import UsageError, error
from presk.support.memory import require_memory
from presk.support.spans import Origin

MAX_BITS = 2**20
_DTYPES = {"real": object, "key": object, "idx": np.int64, "mask": bool}

Arguments = Sequence[Array] | Mapping[str, Array]
Culprit = Callable[[str, Origin | None], None]
"""Is told an operation's name, as `div` or `softmax`, and its origin."""


def run_function(
    function: FunctionOp,
    arguments: Arguments,
    dims: Mapping[str, int],
    bits: int = 256,
    on_nonfinite: Culprit | None = None,
) -> list[np.ndarray]:
    """The results of `function`, which holds no `core.gradient`, in floats of `bits` bits.

    `arguments` are in order or by name; a key is 32 `bytes`. Real results are arrays of `arb`,
    and may be passed in again. If one holds `inf` or `nan`, `on_nonfinite` hears of the first
    operation that made such a value.
    """
    check_bits(bits)
    return Interpreter(function, dims, Floats(bits)).run(arguments, on_nonfinite)


def check_bits(bits: int) -> None:
    if not 2 <= bits <= MAX_BITS:
        raise UsageError(f"the precision must be from 2 to {MAX_BITS} bits, not {bits}")


def name_of(op: Operation) -> str:
    return op.function.data if isinstance(op, MapOp) else op.name.removeprefix("core.")


class Interpreter:
    """One run. Afterwards it knows the first op that made a non-finite value, or guessed."""

    def __init__(self, function: FunctionOp, dims: Mapping[str, int], reals: Arithmetic) -> None:
        check_defined(function, dims)
        self._function, self._dims, self._reals = function, dims, reals
        self._values: dict[SSAValue, np.ndarray] = {}
        self._dying = _last_reads(function.block)
        self.first_special: Operation | None = None
        self.first_undecided: Operation | None = None
        self._check_memory()

    @plugins.blamed()
    def run(self, arguments: Arguments, on_nonfinite: Culprit | None = None) -> list[np.ndarray]:
        block = self._function.block
        # flint raises the processor's floating-point flags, which NumPy would report.
        with precision(self._reals.working_bits), np.errstate(all="ignore"):
            results = self._run_block(block, self._convert_all(arguments))
        reals = (x for x, v in zip(results, yielded(block)) if tensor_of(v).kind == "real")
        if on_nonfinite and self.first_special is not None and not all(map(all_finite, reals)):
            on_nonfinite(name_of(self.first_special), origin_of(self.first_special))
        return [np.array(result) for result in results]

    def _shape(self, value: SSAValue) -> tuple[int, ...]:
        return tuple(int(length.evaluate(self._dims)) for length in tensor_of(value).lengths)

    def _check_memory(self) -> None:
        block, each = self._function.block, 96 + self._reals.bits // 8
        largest = max(
            (math.prod(self._shape(v)) for op in reached(block) for v in op.results), default=0
        )
        elements = largest + sum(math.prod(self._shape(value)) for value in block.args)
        require_memory(each * elements, "the reference interpreter")

    def _convert_all(self, arguments: Arguments) -> list[np.ndarray]:
        formals = self._function.arguments
        if isinstance(arguments, Mapping):
            arguments = [arguments[a.name] for a in formals.values() if a.name in arguments]
        if len(arguments) != len(formals):
            names = ", ".join(formal.name for formal in formals.values())
            raise error("E7001", f"expected the arguments ({names}), got {len(arguments)} of them")
        return [
            self._convert(value, formal.name, argument)
            for (value, formal), argument in zip(formals.items(), arguments)
        ]

    def _convert(self, value: SSAValue, name: str, argument: Array) -> np.ndarray:
        tensor = tensor_of(value)
        array = np.asarray(argument, None if tensor.kind == "real" else _DTYPES[tensor.kind])
        if array.shape != self._shape(value):
            message = f"`{name}` must have the shape {list(self._shape(value))}"
            raise error("E7001", f"{message}, not {list(array.shape)}", span_of(self._function))
        if tensor.kind == "idx":
            bound = tensor.bound.evaluate(self._dims)
            if (outside := array[(array < 0) | (array >= bound)]).size:
                readers = (op for op in reached(self._function.block) if value in op.operands)
                message = (
                    f"index {outside[0]} in `{name}` is out of range: it must be below {bound}"
                )
                raise error("E7001", message, span_of(next(readers, self._function)))
        return self._reals.numbers(array) if tensor.kind == "real" else array

    def _run_block(self, block: Block, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self._values
        values.update(zip(block.args, arguments))
        for op in block.ops:
            operands = [values[operand] for operand in op.operands]
            if isinstance(op, YieldOp):
                return operands
            if isinstance(op, TensorOp):
                values[op.result] = self._apply(op, operands)
            elif isinstance(op, FoldOp):
                values.update(zip(op.results, self._fold(op, operands)))
            else:
                raise UsageError(f"{op.name} cannot be interpreted: run core-differentiate first")
            for value in self._dying[op]:
                del values[value]
        raise AssertionError("a verified block ends with core.yield")

    def _apply(self, op: TensorOp, operands: Sequence[np.ndarray]) -> np.ndarray:
        result = op.meaning(Evaluation(op, operands, self._dims, self._reals))
        if self._reals.made_special and self.first_special is None:
            self.first_special = op
        if self._reals.undecided and self.first_undecided is None:
            self.first_undecided = op
        return np.broadcast_to(np.asarray(result, _DTYPES[op.tensor.kind]), self._shape(op.result))

    def _fold(self, op: FoldOp, operands: list[np.ndarray]) -> list[np.ndarray]:
        carried = op.carried.data
        carries, stacked = operands[:carried], operands[carried:]
        stacks = [
            np.empty(self._shape(v), _DTYPES[tensor_of(v).kind]) for v in op.results[carried:]
        ]
        for layer in range(int(op.length.evaluate(self._dims)))[:: 1 if op.reverse is None else -1]:
            results = self._run_block(op.block, carries + [stack[layer, ...] for stack in stacked])
            carries = results[:carried]
            for stack, result in zip(stacks, results[carried:]):
                stack[layer, ...] = result
        return carries + stacks


def _last_reads(block: Block) -> dict[Operation, list[SSAValue]]:
    """For each op, the values of its own block that nothing after it reads."""
    dying: dict[Operation, list[SSAValue]] = {}
    unread = {*block.args, *(result for op in block.ops for result in op.results)}
    for op in reversed(block.ops):
        dying[op] = list(unread.intersection(v for inner in op.walk() for v in inner.operands))
        unread.difference_update(dying[op])
        for region in op.regions:
            dying |= _last_reads(region.block)
    return dying
