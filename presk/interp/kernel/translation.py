"""Writes a Kernel program as Python, op for op, so that it is decoded only once.

The text calls NumPy, `arithmetic` and `memory`. A pointer is two variables: a region and an offset.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.kernel import instructions as ops
from presk.dialects.kernel.program import (
    BufferOp,
    DimOp,
    ForOp,
    FunctionOp,
    HostOp,
    LaunchOp,
    YieldOp,
    only_host,
)
from presk.dialects.kernel.types import Value, type_of
from presk.support.diagnostics import UsageError

_FORMS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"},
    **{"shl": "{} << {}", "sar": "{} >> {}", "shr": "shift_right({}, {})"},
    **{"div": "quotient({}, {})", "min": "np.minimum({}, {})", "max": "np.maximum({}, {})"},
    **{"neg": "-{}", "abs": "abs({})", "sqrt": "np.sqrt({})", "select": "np.where({}, {}, {})"},
}
_SCALAR_FORMS = {"min": "min({}, {})", "max": "max({}, {})", "select": "{1} if {0} else {2}"}
_FMA = {"f16": "fma", "f32": "fma32", "f64": "tally.fma64"}
_MAY_OVERFLOW = ("add", "sub", "mul", "div", "sqrt", "fma", "convert")
_NESTED_LOOPS = 16
"""Python allows 20 in one function."""


def translate(module: ModuleOp) -> str:
    """It defines `host(launch, tally, dims, regions)`."""
    writer = _Writer()
    for op in module.ops:
        if isinstance(op, FunctionOp):
            writer.kernel(op)
    writer.host(only_host(module))
    return writer.text()


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._kernels: dict[str, str] = {}
        self._names: dict[SSAValue, str] = {}
        self._regions: dict[SSAValue, str] = {}
        self._splats: set[SSAValue] = set()
        """Vectors that are held as the scalar in all their lanes."""
        self._live: dict[SSAValue, str] = {}
        """For what comes of a masked load, the mask. Nothing is counted in its other lanes."""
        self._depth = self._launches = 0

    def text(self) -> str:
        constants = (f"{name} = {value}" for value, name in self._constants.items())
        return "\n".join([*constants, *self._lines, ""])

    def kernel(self, kernel: FunctionOp) -> None:
        name = self._kernels[kernel.kernel.data] = f"kernel{len(self._kernels)}"
        with self._suite(f"def {name}(tally, {self._declared(kernel.block.args)})"):
            self._block(kernel.block)

    def host(self, host: HostOp) -> None:
        with self._suite("def host(launch, tally, dims, regions)"):
            for n, dim in enumerate(host.dims):
                self._line(f"{self._declared(dim.results)} = dims[{n}],")
            for n, buffer in enumerate(host.buffers):
                self._line(f"{self._declared(buffer.results)} = regions[{n}], 0")
            self._block(host.block)

    # Text

    def _line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)

    @contextmanager
    def _suite(self, head: str) -> Iterator[None]:
        self._line(f"{head}:")
        self._depth += 1
        yield
        self._line("pass")
        self._depth -= 1

    def _declared(self, values: Sequence[SSAValue]) -> str:
        for value in values:
            self._names[value] = f"v{len(self._names)}"
            if type_of(value) == ops.POINTER:
                self._regions[value] = f"m{self._names[value]}"
        return self._listed(values)

    def _listed(self, values: Iterable[SSAValue]) -> str:
        """Each with a comma after it."""
        return "".join(
            f"{self._regions[v]}, {self._names[v]}, "
            if v in self._regions
            else f"{self._whole(v)}, "
            for v in values
        )

    def _whole(self, value: SSAValue) -> str:
        name = self._names[value]
        return f"{name}.repeat({type_of(value).lanes})" if value in self._splats else name

    def _constant(self, text: str) -> str:
        return self._constants.setdefault(text, f"c{len(self._constants)}")

    def _define(self, result: SSAValue, text: str) -> None:
        self._names[result] = f"v{len(self._names)}"
        self._line(f"{self._names[result]} = {text}")

    # Ops

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ForOp):
                self._loop(op)
            elif isinstance(op, LaunchOp):
                kernel, operands = self._kernels[op.launch.data.kernel], self._listed(op.operands)
                self._line(f"launch({self._launches}, {kernel}, {operands})")
                self._launches += 1
            elif not isinstance(op, DimOp | BufferOp | YieldOp | ops.PrefetchOp):
                self._instruction(op)

    def _loop(self, loop: ForOp) -> None:
        if self._depth % _NESTED_LOOPS:
            self._turns(loop)
            return
        with self._suite("def deeper()"):
            self._turns(loop)
            self._line(f"return [{self._listed(loop.results)}]")
        self._line(f"[{self._listed(loop.results)}] = deeper()")

    def _turns(self, loop: ForOp) -> None:
        (count, *initial), (counter, *carries) = loop.operands, loop.block.args
        carried, end = self._declared(carries), loop.block.last_op
        assert end is not None
        if carries:
            self._line(f"{carried} = {self._listed(initial)}")
        self._declared([counter])
        with self._suite(f"for {self._names[counter]} in np.arange({self._names[count]})"):
            self._block(loop.block)
            if carries:
                self._line(f"{carried} = {self._listed(end.operands)}")
        if carries:
            self._line(f"{self._declared(loop.results)} = {carried}")

    def _instruction(self, op: Operation) -> None:
        if isinstance(op, ops.ConstantOp):
            format, lanes = type_of(op.results[0])
            text = f"constant({op.immediates.data!r}, {format!r}, {lanes})"
            self._names[op.results[0]] = self._constant(text)
        elif isinstance(op, ops.OffsetOp):
            pointer, distance = op.operands
            self._define(op.results[0], f"{self._names[pointer]} + int({self._names[distance]})")
            self._regions[op.results[0]] = self._regions[pointer]
        elif isinstance(op, ops.ShuffleOp):
            self._shuffle(op)
        elif isinstance(op, ops.ArithOp):
            self._arithmetic(op)
        elif isinstance(op, ops.DotOp):
            form, operands = op.immediates.data[0], self._listed(op.operands)
            self._define(op.results[0], f"dot({form!r}, {operands})")
        elif isinstance(op, ops.RoundOp):
            self._round(op)
        elif isinstance(op, ops.LoadOp | ops.GatherOp | ops.StoreOp):
            self._access(op)
        else:
            raise UsageError(f"--backend kernel does not know the op {op.name}")

    def _shuffle(self, op: ops.ShuffleOp) -> None:
        result, picks, first = op.results[0], op.immediates.data, op.operands[0]
        if type_of(first).lanes == 1:
            self._define(result, self._names[first])
            self._splats.update([result] * (len(picks) > 1))
            return
        source = f"np.concatenate(({self._listed(op.operands)}))"
        source = source if len(op.operands) == 2 else self._whole(first)
        index = picks[0] if len(picks) == 1 else self._constant(f"np.array({list(picks)})")
        self._define(result, f"{source}[{index}]")

    def _access(self, op: ops.Instruction) -> None:
        pointer, *others = op.operands
        format, lanes = type_of(op.results[0] if op.results else others[0])
        if format in ("i1", "ptr"):
            raise UsageError(f"--backend kernel keeps no {format} in memory")
        region = self._regions[pointer]
        where = f"{self._names[pointer]} + {op.immediates.data[0]}, {format!r}"
        if isinstance(op, ops.StoreOp):
            self._line(f"{region}.store({where}, {self._listed(others)})")
        elif isinstance(op, ops.GatherOp):
            self._define(op.results[0], f"{region}.gather({where}, {self._listed(others)})")
        elif others:
            self._define(op.results[0], f"{region}.load_some({where}, {self._listed(others)})")
            self._live[op.results[0]] = self._whole(others[0])
        elif lanes == 1:
            self._define(op.results[0], f"{region}.element({where})")
        else:
            self._define(op.results[0], f"{region}.load({where}, {lanes})")

    def _round(self, op: ops.RoundOp) -> None:
        operands = op.operands if op.mask is None else op.operands[:-1]
        self._inherit_mask(op)
        live = self._live.get(op.results[0], True) if op.mask is None else self._whole(op.mask)
        how = f"{op.immediates.data[0]!r}, {op.operation!r}, {live}"
        self._define(op.results[0], f"tally.round({how}, {self._listed(operands)})")

    def _inherit_mask(self, op: ops.Instruction) -> None:
        lanes = type_of(op.results[0]).lanes
        for value in op.operands:
            if value in self._live and type_of(value).lanes == lanes:
                self._live[op.results[0]] = self._live[value]

    def _arithmetic(self, op: ops.ArithOp) -> None:
        name, result, inputs = str(op.immediates.data[0]), op.results[0], list(op.operands)
        first, made = type_of(inputs[0]), type_of(result)
        # NumPy spreads a scalar that stands beside a vector.
        operands = [self._names[value] for value in inputs]
        if self._splats.issuperset(inputs):
            operands[0] = self._whole(inputs[0])
        self._define(result, _expression(name, operands, first, made))
        self._inherit_mask(op)
        note = f"tally.note({self._names[result]}, {self._live.get(result, True)}, "
        if made.format[0] == "f" and name in _MAY_OVERFLOW:
            self._line(f"if tally.raised: {note}{', '.join(operands)})")
        elif name == "select" and (compared := _compared_for_a_special(op)):
            # `log` answers 0 and negative numbers with constants, which raises no flag.
            self._line(f"{note}{self._listed(compared)})")


def _compared_for_a_special(select: ops.ArithOp) -> Sequence[SSAValue]:
    """If comparing floats picks a constant `inf` or `nan`: those floats, and the other choice."""
    condition, picked, other = select.operands
    test, constant = condition.owner, picked.owner
    if not isinstance(test, ops.ArithOp) or not isinstance(constant, ops.ConstantOp):
        return ()
    if type_of(test.operands[0]).format[0] != "f" or type_of(picked).format[0] != "f":
        return ()
    return () if math.isfinite(float(constant.immediates.data[0])) else (*test.operands, other)


def _expression(name: str, operands: Sequence[str], first: Value, made: Value) -> str:
    if name == "bitcast" and first.lanes == made.lanes:
        return f"{operands[0]}.view(DTYPES[{made.format!r}])"
    if name == "bitcast":
        return f"reinterpret({operands[0]}, {made.format!r}, {made.lanes})"
    if name in ("convert", "widen"):
        source = operands[0] if name == "convert" else f"unsigned({operands[0]})"
        return f"convert({source}, {made.format!r})"
    if name == "fma":
        return f"{_FMA[made.format]}({', '.join(operands)})"
    if name == "div" and made.format[0] == "f":
        return " / ".join(operands)
    form = (_FORMS | _SCALAR_FORMS if made.lanes == 1 else _FORMS)[name]
    if first.format == "i1" and name not in ("and", "or", "xor", "eq", "select"):
        # As a signed integer, true is −1.
        signed = (f"(-convert({operand}, 'i8'))" for operand in operands)
        return f"convert({form.format(*signed)}, 'i1')"
    return form.format(*operands)
