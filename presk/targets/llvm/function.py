"""Prints one function of Kernel as LLVM IR, op for op."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.kernel import instructions as ops
from presk.dialects.kernel.program import BufferOp, DimOp, ForOp, FunctionOp, HostOp, LaunchOp
from presk.dialects.kernel.types import Value, type_of
from presk.numerics.cpus import Cpu
from presk.numerics.rounding import nearest
from presk.targets.llvm.dots import DotWriter
from presk.targets.rounding import expansion

_SCALARS = {"f16": "half", "f32": "float", "f64": "double"}
_FLOAT_OPS = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"fcmp o{name}" for name in ("lt", "le", "eq")},
}
_INTEGER_OPS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"div": "udiv", "shr": "lshr", "sar": "ashr"},
    **{"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fma", "min": "smin", "max": "smax"}
_HIGH_HALVES = f"splat (i32 {-0x10000})"
"""LLVM selects a blend for this mask, which on Zen 2 takes turns from the multiply-adds."""
_LANE_DEPTH = 3


def kernel_symbol(name: str) -> str:
    escaped = "".join(
        chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in name.encode()
    )
    return f'@"kernel.{escaped}"'


def _type(value: Value) -> str:
    scalar = _SCALARS.get(value.format, value.format)
    return scalar if value.lanes == 1 else f"<{value.lanes} x {scalar}>"


def _suffix(value: Value) -> str:
    return value.format if value.lanes == 1 else f"v{value.lanes}{value.format}"


def _alignment(value: Value) -> int:
    return max(Value(value.format).bits // 8, 1)


def _literal(numbers: Sequence[int | str], value: Value) -> str:
    def scalar(number: int | str) -> str:
        if value.format[0] == "f":
            return "0x" + struct.pack(">d", nearest(float(number), value.format)).hex().upper()
        return str(number)

    element = _type(Value(value.format))
    if value.lanes == 1:
        return scalar(numbers[0])
    if len(numbers) == 1:
        return f"splat ({element} {scalar(numbers[0])})"
    return f"<{', '.join(f'{element} {scalar(number)}' for number in numbers)}>"


def _conversion(source: Value, target: Value) -> str:
    wider, kinds = target.bits > source.bits, source.format[0] + target.format[0]
    if kinds == "ff":
        return "fpext" if wider else "fptrunc"
    if kinds == "ii":
        return "trunc" if not wider else "zext" if source.format == "i1" else "sext"
    return "fptosi" if kinds == "fi" else "uitofp" if source.format == "i1" else "sitofp"


def _may_keep(store: ops.Instruction) -> bool:
    """Whether it stores a choice between reals, of which one was loaded from the same place."""
    pointer, value = store.operands
    if not isinstance(choice := value.owner, ops.ArithOp) or type_of(value).format[0] != "f":
        return False
    loads = (each.owner for each in choice.operands if choice.immediates.data == ("select",))
    return any(isinstance(load, ops.LoadOp) and load.operands[0] is pointer for load in loads)


def _has_cheap_lanes(vector: SSAValue, reader: Operation, depth: int) -> bool:
    """Whether a few integer instructions at `reader` give any one of its lanes."""
    op = vector.owner
    if type_of(vector).format not in ("i32", "i64"):
        return False
    if isinstance(op, ops.ShuffleOp):
        return type_of(op.operands[0]).lanes == 1
    if isinstance(op, ops.LoadOp):
        between = op.next_op
        while between and between is not reader and not isinstance(between, ops.StoreOp | ForOp):
            between = between.next_op
        return between is reader and len(op.operands) == 1
    if isinstance(op, ops.ArithOp) and depth and op.immediates.data[0] in ("add", "mul", "convert"):
        return all(_has_cheap_lanes(operand, reader, depth - 1) for operand in op.operands)
    return isinstance(op, ops.ConstantOp)


class FunctionWriter:
    def __init__(self, declarations: set[str], cpu: Cpu) -> None:
        self._declarations, self._cpu = declarations, cpu
        self._lines: list[str] = []
        self._names: dict[SSAValue, str] = {}
        self._count, self._label, self._launches = 0, "entry", 0

    def kernel(self, head: str, kernel: FunctionOp) -> str:
        task, worker, *others = kernel.block.args
        self._names.update({task: "%task", worker: "%worker"})
        if any(isinstance(op, ops.DotOp) for op in kernel.walk()):
            # Unpacked weights wait on the stack, whose slots would else straddle cache lines.
            head += " alignstack(64)"
        return self._function(head, others, kernel.block)

    def host(self, head: str, host: HostOp) -> str:
        slots = max((len(launch.operands) for launch in host.launches), default=1)
        self._lines.append(f"  %arguments = alloca [{slots} x i64], align 64")
        return self._function(
            head, [op.results[0] for op in (*host.dims, *host.buffers)], host.block
        )

    def _function(self, head: str, table: Sequence[SSAValue], body: Block) -> str:
        for slot, value in enumerate(table):
            self._names[value] = self._new(
                f"load {_type(type_of(value))}, ptr {self._at('%table', 8 * slot)}"
            )
        self._block(body)
        return "\n".join([f"define {head} #0 {{", "entry:", *self._lines, "  ret void", "}", ""])

    def _fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def _new(self, text: str) -> str:
        name = self._fresh()
        self._lines.append(f"  {name} = {text}")
        return name

    def _typed(self, value: SSAValue) -> str:
        return f"{_type(type_of(value))} {self._names[value]}"

    def _at(self, pointer: str, displacement: int | str) -> str:
        return (
            self._new(f"getelementptr i8, ptr {pointer}, i64 {displacement}")
            if displacement
            else pointer
        )

    def _call(self, result: str, name: str, arguments: Sequence[tuple[str, str]]) -> str:
        self._declarations.add(
            f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)})"
        )
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def _pair(self, value: SSAValue) -> tuple[str, str]:
        return _type(type_of(value)), self._names[value]

    def _block(self, block: Block) -> None:
        for op in block.ops:
            self._op(op)

    def _op(self, op: Operation) -> None:
        if isinstance(op, ForOp):
            self._loop(op)
        elif isinstance(op, LaunchOp):
            self._launch(op)
        elif isinstance(op, ops.StoreOp | ops.PrefetchOp):
            self._lines.append(f"  {self._effect(op)}")
        elif op.results and not isinstance(op, DimOp | BufferOp):
            self._names[op.results[0]] = self._value(op, type_of(op.results[0]))

    def _value(self, op: Operation, result: Value) -> str:
        assert isinstance(op, ops.Instruction)
        given, inputs = op.immediates.data, op.operands
        if isinstance(op, ops.ConstantOp):
            return _literal(given, result)
        if isinstance(op, ops.ArithOp):
            value = self._new(self._arithmetic(str(given[0]), inputs, result))
            # Unless it is frozen, strength reduction computes it again inside inner loops.
            opaque = result == ops.INDEX and given[0] in ("min", "max", "div")
            return self._new(f"freeze i64 {value}") if opaque else value
        if isinstance(op, ops.RoundOp):
            return self._round(op)
        if isinstance(op, ops.DotOp):
            writer = DotWriter(self._new, self._call, self._cpu)
            return writer.dot(str(given[0]), result.bits // 8, [self._names[x] for x in inputs])
        if isinstance(op, ops.ShuffleOp):
            return self._shuffle(given, inputs, result)
        if isinstance(op, ops.OffsetOp):
            return self._at(self._names[inputs[0]], self._names[inputs[1]])
        return self._read(op, result)

    def _read(self, op: ops.Instruction, result: Value) -> str:
        inputs, kind = op.operands, _type(result)
        pointer = self._at(self._names[inputs[0]], op.immediates.data[0])
        if len(inputs) == 1:
            return self._new(f"load {kind}, ptr {pointer}, align {_alignment(result)}")
        if isinstance(op, ops.GatherOp) and self._takes_apart(op):
            return self._by_lanes(pointer, inputs[1], result)
        if isinstance(op, ops.LoadOp):
            name = f"load.{_suffix(result)}.p0"
            source, mask = ("ptr", pointer), self._pair(inputs[1])
        else:
            pointers = self._new(f"getelementptr i8, ptr {pointer}, {self._typed(inputs[1])}")
            name = f"gather.{_suffix(result)}.v{result.lanes}p0"
            source = f"<{result.lanes} x ptr>", pointers
            mask = f"<{result.lanes} x i1>", "splat (i1 true)"
        arguments = [source, ("i32", str(_alignment(result))), mask, (kind, "zeroinitializer")]
        return self._new(self._call(kind, f"llvm.masked.{name}", arguments))

    def _hidden(self, mask: str, value: Value) -> str:
        """A volatile load hides a constant from LLVM, and takes no register."""
        name, kind = f"@high.halves.{value.lanes}", _type(value)
        self._declarations.add(f"{name} = private constant {kind} {mask}, align 64")
        return self._new(f"load volatile {kind}, ptr {name}, align 64")

    def _takes_apart(self, gather: ops.GatherOp) -> bool:
        offsets, has_gathers = gather.operands[1], "avx512f" in self._cpu.features
        is_known = isinstance(offsets.owner, ops.ConstantOp)
        return is_known or (not has_gathers and _has_cheap_lanes(offsets, gather, _LANE_DEPTH))

    def _lane(self, vector: SSAValue, lane: int) -> str:
        """Of a vector that `_has_cheap_lanes`."""
        op, kind = vector.owner, type_of(vector).format
        assert isinstance(op, ops.Instruction)
        given = op.immediates.data
        if isinstance(op, ops.ConstantOp):
            return str(given[lane % len(given)])
        if isinstance(op, ops.ShuffleOp):
            return self._names[op.operands[0]]
        if isinstance(op, ops.LoadOp):
            size = _alignment(type_of(vector))
            address = self._at(self._names[op.operands[0]], int(given[0]) + lane * size)
            return self._new(f"load {kind}, ptr {address}, align {size}")
        source, lanes = type_of(op.operands[0]), [self._lane(each, lane) for each in op.operands]
        if given == ("convert",):
            cast = _conversion(source, type_of(vector))
            return self._new(f"{cast} {source.format} {lanes[0]} to {kind}")
        return self._new(f"{given[0]} {kind} {', '.join(lanes)}")

    def _by_lanes(self, pointer: str, offsets: SSAValue, result: Value) -> str:
        """LLVM's own gather would make the addresses as a vector, then take that apart."""
        vector, element = "poison", _type(Value(result.format))
        for lane in range(result.lanes):
            address = self._at(pointer, self._lane(offsets, lane))
            loaded = self._new(f"load {element}, ptr {address}, align {_alignment(result)}")
            vector = self._new(
                f"insertelement {_type(result)} {vector}, {element} {loaded}, i32 {lane}"
            )
        return vector

    def _round(self, op: ops.RoundOp) -> str:
        (operand,) = Block(arg_types=op.operand_types[:1]).args
        self._names[operand] = self._names[op.operands[0]]
        parts, result = expansion(op, operand, self._cpu)
        for part in parts:
            self._names[part.results[0]] = self._value(part, type_of(part.results[0]))
        return self._names[result]

    def _arithmetic(self, name: str, inputs: Sequence[SSAValue], result: Value) -> str:
        first = type_of(inputs[0])
        if name == "select":
            return f"select {', '.join(map(self._typed, inputs))}"
        if name in _INTRINSICS:
            intrinsic = f"llvm.{_INTRINSICS[name]}.{_suffix(result)}"
            return self._call(_type(result), intrinsic, list(map(self._pair, inputs)))
        if name in ("convert", "bitcast", "widen"):
            cast = {"bitcast": "bitcast", "widen": "zext"}.get(name) or _conversion(first, result)
            return f"{cast} {self._typed(inputs[0])} to {_type(result)}"
        opcode = (_FLOAT_OPS if first.format[0] == "f" else _INTEGER_OPS)[name]
        operands = [self._names[value] for value in inputs]
        if name == "and":
            operands = [self._hidden(x, first) if x == _HIGH_HALVES else x for x in operands]
        return f"{opcode} {_type(first)} {', '.join(operands)}"

    def _shuffle(
        self, lanes: Sequence[int | str], inputs: Sequence[SSAValue], result: Value
    ) -> str:
        source, first = type_of(inputs[0]), self._names[inputs[0]]
        kind = f"<{source.lanes} x {_type(Value(source.format))}>"
        if source.lanes == 1:
            first = self._new(f"insertelement {kind} poison, {self._typed(inputs[0])}, i32 0")
        if result.lanes == 1:
            return self._new(f"extractelement {kind} {first}, i32 {lanes[0]}")
        second = self._names[inputs[1]] if len(inputs) == 2 else "poison"
        order = Value("i32", result.lanes)
        picked = f"{_type(order)} {_literal(lanes, order)}"
        return self._new(f"shufflevector {kind} {first}, {kind} {second}, {picked}")

    def _effect(self, op: ops.Instruction) -> str:
        pointer = self._at(self._names[op.operands[0]], op.immediates.data[0])
        if isinstance(op, ops.PrefetchOp):
            read_into_second_level = [("ptr", pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")]
            return self._call("void", "llvm.prefetch.p0", read_into_second_level)
        value, stored = op.operands[1], type_of(op.operands[1])
        if len(op.operands) == 2:
            kind, name = self._pair(value)
            if _may_keep(op):  # LLVM would make it a masked store, which is slow on AMD's CPUs
                name = self._new(
                    self._call(kind, f"llvm.arithmetic.fence.{_suffix(stored)}", [(kind, name)])
                )
            return f"store {kind} {name}, ptr {pointer}, align {_alignment(stored)}"
        arguments = [
            self._pair(value),
            ("ptr", pointer),
            ("i32", str(_alignment(stored))),
            self._pair(op.operands[2]),
        ]
        return self._call("void", f"llvm.masked.store.{_suffix(stored)}.p0", arguments)

    def _loop(self, loop: ForOp) -> None:
        """Tested at its end, behind a guard: the form that LLVM's code generator expects."""
        name = f"loop{self._fresh()[2:]}"
        count, before = self._names[loop.operands[0]], self._label
        runs = self._new(f"icmp sgt i64 {count}, 0")
        self._lines += [f"  br i1 {runs}, label %{name}, label %{name}.end", f"{name}:"]
        self._label, head = name, len(self._lines)
        self._names.update({argument: self._fresh() for argument in loop.block.args})
        self._block(loop.block)
        assert loop.block.last_op is not None
        following = self._new(f"add nuw nsw i64 {self._names[loop.block.args[0]]}, 1")
        more = self._new(f"icmp ne i64 {following}, {count}")
        self._lines += [f"  br i1 {more}, label %{name}, label %{name}.end", f"{name}.end:"]
        firsts = ["0", *(self._names[value] for value in loop.operands[1:])]
        nexts = [following, *(self._names[value] for value in loop.block.last_op.operands)]
        phis = [
            f"phi {_type(type_of(argument))} [{first}, %{before}], [{then}, %{self._label}]"
            for argument, first, then in zip(loop.block.args, firsts, nexts)
        ]
        self._lines[head:head] = [
            f"  {self._names[a]} = {phi}" for a, phi in zip(loop.block.args, phis)
        ]
        self._names.update({result: self._new(phi) for result, phi in zip(loop.results, phis[1:])})
        self._label = f"{name}.end"

    def _launch(self, launch: LaunchOp) -> None:
        tasks, *arguments = launch.operands
        for slot, value in enumerate(arguments):
            self._lines.append(
                f"  store {self._typed(value)}, ptr {self._at('%arguments', 8 * slot)}"
            )
        kernel = kernel_symbol(launch.launch.data.kernel)
        self._lines.append(
            f"  call void @presk_launch(ptr %pool, ptr {kernel}, "
            f"ptr %arguments, {self._typed(tasks)}, i64 {self._launches})"
        )
        self._launches += 1
