"""Makes the kernels that store results notice an `inf` or a `nan` among them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.kernel_formats import argument_of
from presk.dialects.kernel.instructions import POINTER, ArithOp, ConstantOp, ShuffleOp, StoreOp
from presk.dialects.kernel.program import (
    BufferOp,
    ForOp,
    FunctionOp,
    LaunchAttr,
    LaunchOp,
    YieldOp,
    only_host,
)
from presk.dialects.kernel.types import Value, type_of, value_type
from presk.numerics.buffers import SUSPECT, Buffer
from presk.numerics.cpus import CPUS
from presk.passes.kernel.lifetimes import buffers_behind

_FULL = 12
"""Vectors that a loop carries."""

Totals = dict[Value, SSAValue]
"""For each type, the sum of what has been stored."""


class _Writer:
    """Puts ops after one op of a block."""

    def __init__(self, last: Operation) -> None:
        self._last = last

    def put(self, op: Operation) -> None:
        assert self._last.parent is not None
        self._last.parent.insert_op_after(op, self._last)
        self._last = op

    def add(self, op: Operation) -> SSAValue:
        self.put(op)
        return op.results[0]

    def zero(self, kind: Value) -> SSAValue:
        return self.add(ConstantOp.make(("0.0" if kind.format[0] == "f" else 0,), (), kind))

    def arith(self, name: str, *operands: SSAValue, result: Value | None = None) -> SSAValue:
        return self.add(ArithOp.make((name,), operands, result or type_of(operands[-1])))

    def folded(self, vector: SSAValue, lanes: int) -> SSAValue:
        while (kind := type_of(vector)).lanes > lanes:
            half = Value(kind.format, kind.lanes // 2)
            picks = (tuple(range(n, n + half.lanes)) for n in (0, half.lanes))
            vector = self.arith(
                "add", *(self.add(ShuffleOp.make(p, [vector], half)) for p in picks)
            )
        return vector


class _Watcher:
    def __init__(self, kernel: FunctionOp, arguments: frozenset[int], vector_bytes: int) -> None:
        self._kernel, self._kinds = kernel, dict[Operation, Value]()
        self._vector_bytes = vector_bytes
        for op in kernel.walk():
            if isinstance(op, StoreOp) and argument_of(op.operands[0]).index in arguments:
                format, lanes = type_of(op.operands[1])
                self._kinds[op] = Value(format, min(lanes, 8 * vector_bytes // Value(format).bits))

    def watch(self) -> None:
        """The kernel gains a last argument, the flag."""
        block = self._kernel.block
        flag = block.insert_arg(value_type(*POINTER), len(block.args))
        self._apart(block, flag)

    def _is_full(self, op: Operation) -> bool:
        """Whether it has a loop that stores no result and needs nearly all registers."""
        loops = (each for each in op.walk() if isinstance(each, ForOp))
        return any(
            sum(type_of(x).bits for x in loop.results) >= _FULL * 8 * self._vector_bytes
            and not any(each in self._kinds for each in loop.walk())
            for loop in loops
        )

    def _apart(self, block: Block, flag: SSAValue) -> None:
        """No total lives through a full loop, where it would push a running sum into memory."""
        ops = [op for op in block.ops if not isinstance(op, YieldOp)]
        for is_full, run in [(key, list(own)) for key, own in groupby(ops, self._is_full)]:
            if not is_full:
                self._check(block, run, flag)
                continue
            for loop in (op for op in run if isinstance(op, ForOp)):
                self._apart(loop.block, flag)

    def _check(self, block: Block, run: list[Operation], flag: SSAValue) -> None:
        """Raises the flag after these ops, unless all that they store is finite."""
        stores = (each for op in run for each in op.walk() if each in self._kinds)
        if not (kinds := dict.fromkeys(self._kinds[each] for each in stores)):
            return
        zeros, end = [ConstantOp.make(("0.0",), (), kind) for kind in kinds], run[-1].next_op
        block.insert_ops_before(zeros, run[0])
        totals = self._ops(run, {kind: op.results[0] for kind, op in zip(kinds, zeros)})
        last = block.last_op if end is None else end.prev_op
        assert last is not None
        write = _Writer(last)
        for total in totals.values():
            total = write.folded(total, 1)
            gap = write.arith("sub", total, total)
            is_finite = write.arith("eq", gap, gap, result=Value("i1"))
            one, yes = (write.add(ConstantOp.make((1,), (), Value(f))) for f in ("i64", "i8"))
            count = write.arith("select", is_finite, write.zero(Value("i64")), one)
            body = Block(arg_types=[count.type])
            body.add_ops([StoreOp.make((0,), [flag, yes], None), YieldOp.create()])
            write.put(ForOp.make(count, [], body))

    def _ops(self, run: list[Operation], totals: Totals) -> Totals:
        """The stores of one turn of a loop are added up apart, so that turns can overlap."""
        own, block, end = Totals(), run[0].parent, run[-1].next_op
        for op in run:
            if isinstance(op, ForOp):
                totals |= self._loop(op, totals)
            elif kind := self._kinds.get(op):
                write, (_, value, *masks) = _Writer(op), op.operands
                for mask in masks:
                    value = write.arith("select", mask, value, write.zero(type_of(value)))
                value = write.folded(value, kind.lanes)
                own[kind] = write.arith("add", own[kind], value) if kind in own else value
        last = end.prev_op if end else block.last_op if block else None
        assert last is not None
        write = _Writer(last)
        for kind, value in own.items():
            totals[kind] = write.arith("add", totals[kind], value)
        return totals

    def _loop(self, loop: ForOp, totals: Totals) -> Totals:
        kinds = list(dict.fromkeys(self._kinds[op] for op in loop.walk() if op in self._kinds))
        if not kinds:
            return {}
        body, parent = loop.body.detach_block(0), loop.parent
        inner = self._ops(
            list(body.ops)[:-1], {k: body.insert_arg(value_type(*k), len(body.args)) for k in kinds}
        )
        end = body.last_op
        assert parent is not None and end is not None
        end.operands = [*end.operands, *(inner[kind] for kind in kinds)]
        count, *initial = loop.operands
        wider = ForOp.make(count, [*initial, *(totals[kind] for kind in kinds)], body)
        parent.insert_op_before(wider, loop)
        for old, new in zip(loop.results, wider.results):
            old.replace_all_uses_with(new)
        parent.erase_op(loop)
        return dict(zip(kinds, wider.results[len(initial) :]))


@dataclass(frozen=True)
class WatchPass(ModulePass):
    """Kernel to Kernel: lets a run notice `inf` and `nan` in its results. Changes no bit.

    Each task adds up the reals that it stores in results, and sets the check `SUSPECT` unless that
    sum is finite. So while the check is clear, all results are finite.
    """

    name = "kernel-watch"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        host = only_host(op)
        kernels = {each.kernel.data: each for each in op.ops if isinstance(each, FunctionOp)}
        behind, uses = buffers_behind(host), dict[tuple[str, frozenset[int]], list[LaunchOp]]()
        results = {b.result for b in host.buffers if _is_real_result(b.buffer.data)}
        for launch in host.launches:
            watched = (n for n, v in enumerate(launch.operands, 1) if results & behind[v])
            uses.setdefault((launch.launch.data.kernel, frozenset(watched)), []).append(launch)
        flag = BufferOp.make(Buffer(SUSPECT, "check", "mask", "i8", ()))
        if declared := [*host.dims, *host.buffers]:
            host.block.insert_op_after(flag, declared[-1])
        forms = Counter(name for name, _ in uses)
        for (name, arguments), launches in sorted(uses.items(), key=lambda use: not use[0][1]):
            if not arguments:
                break
            kernel, forms[name] = kernels[name], forms[name] - 1
            if forms[name]:  # other launches share it
                name = f"{name}.{forms[name]}"
                kernel = FunctionOp.make(name, kernel.body.clone().detach_block(0))
                op.body.block.insert_op_before(kernel, host)
            _Watcher(kernel, arguments, CPUS[host.cpu.data].vector_bytes).watch()
            for launch in launches:
                launch.operands = [*launch.operands, flag.result]
                launch.launch = LaunchAttr(replace(launch.launch.data, kernel=name))


def _is_real_result(buffer: Buffer) -> bool:
    return (buffer.role, buffer.kind) == ("result", "real")
