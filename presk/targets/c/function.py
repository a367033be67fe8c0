"""Prints the body of one function of Kernel as C."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.kernel import instructions as ops
from presk.dialects.kernel.program import BufferOp, DimOp, ForOp, LaunchOp, YieldOp
from presk.dialects.kernel.types import type_of
from presk.numerics.cpus import Cpu
from presk.support.diagnostics import UsageError
from presk.targets.c.instructions import EFFECTS, PURE, READS, Use
from presk.targets.c.lines import COLUMNS, with_late_loads, without_unused, words, wrapped
from presk.targets.c.names import comment
from presk.targets.c.vectors import Parts, Vectors, bare, call
from presk.targets.rounding import expansion

_LONGEST_INLINED = 44
_LARGEST_INDEX = 1 << 40
_IS_PLAIN = re.compile(r"[-\w.+]+").fullmatch


class FunctionWriter:
    def __init__(self, vectors: Vectors, cpu: Cpu, kernels: Mapping[str, str]) -> None:
        self._vectors, self._cpu, self._kernels = vectors, cpu, kernels
        self._lines: list[str] = []
        self._values: dict[SSAValue, Parts] = {}
        self._data: set[SSAValue] = set()
        """The integers that may be anything, so that their arithmetic must wrap."""
        self._count, self._depth = 0, 1

    def body(self, block: Block, own: Sequence[str], table: Mapping[SSAValue, str]) -> str:
        """`own` are the C function's parameters, and `table` names the words of the first."""
        for value, name in zip(block.args, own[1:]):
            self._values[value] = Parts("i64", 1, (name,))
        for slot, (value, name) in enumerate(table.items()):
            format = type_of(value).format
            self._line(f"const {format} {name} = {own[0]}[{slot}].{'np'[format == 'ptr']};")
            self._values[value] = Parts(format, 1, (name,))
        self._block(block)
        lines, used = without_unused(self._lines)
        lines[:0] = [f"  (void){name};" for name in own if not used[name]]
        return "".join(f"{wrapped(line)}\n" for line in with_late_loads(lines))

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _fresh(self, letter: str) -> str:
        self._count += 1
        return f"{letter}{self._count}"

    def _named(self, value: Parts, qualifier: str = "const ") -> Parts:
        letter = {"ptr": "p", "i64": "n"}.get(value.type, "v") if qualifier else "s"
        name, names = self._fresh(letter), dict[str | int, str]()
        for n, text in enumerate(value.texts):
            if (key := text if qualifier else n) not in names:
                names[key] = f"{name}_{n}" if value.texts[1:] else name
                self._line(f"{qualifier}{value.type} {names[key]} = {bare(text)};")
        keys = value.texts if qualifier else range(len(value.texts))
        return replace(value, texts=tuple(names[key] for key in keys))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ForOp):
                self._loop(op)
            elif isinstance(op, LaunchOp):
                self._launch(op)
            elif isinstance(op, ops.RoundOp):
                self._round(op)
            elif not isinstance(op, DimOp | BufferOp | YieldOp):
                self._instruction(op)

    def _instruction(self, op: Operation) -> None:
        kind = type(op)
        if not isinstance(op, ops.Instruction) or kind not in (*PURE, *READS, *EFFECTS):
            raise UsageError(f"{op.name} has no form in C")
        inputs = [self._values[value] for value in op.operands]
        use = Use(op, inputs, self._vectors, self._is_index(op))
        if kind in EFFECTS:
            for statement in EFFECTS[kind](use):
                self._line(f"{statement};")
            return
        result, value = op.results[0], (PURE.get(kind) or READS[kind])(use)
        if not use.is_index:
            self._data.add(result)
        user = result.get_user_of_unique_use()
        is_short = all(len(text) <= _LONGEST_INLINED for text in value.texts)
        # Arithmetic on vectors stays in Kernel's order, which suits the registers.
        is_free = value.width == 1 or value.texts[0].startswith(("splat", "bitcast"))
        is_inlined = is_short and is_free and user is not None and user.parent is op.parent
        if kind in READS or not (is_inlined or all(map(_IS_PLAIN, value.texts))):
            value = self._named(value)
        self._values[result] = value

    def _is_index(self, op: ops.Instruction) -> bool:
        if not op.results or type_of(op.results[0]) != ops.INDEX:
            return False
        first, *_ = (*op.immediates.data, None)
        if isinstance(op, ops.ConstantOp):
            return abs(int(first or 0)) < _LARGEST_INDEX
        if first == "convert":
            return type_of(op.operands[0]).format[0] == "i"
        # C would add or multiply two small literals as `int`.
        is_literal = all(isinstance(value.owner, ops.ConstantOp) for value in op.operands)
        is_bounded = first in ("add", "sub", "mul", "div", "min", "max", "sar") and not is_literal
        return is_bounded and self._data.isdisjoint(op.operands)

    def _round(self, op: ops.RoundOp) -> None:
        (operand,) = Block(arg_types=op.operand_types[:1]).args
        self._values[operand] = self._named(self._values[op.operands[0]])
        parts, result = expansion(op, operand, self._cpu)
        for part in parts:
            self._instruction(part)
        self._values[op.results[0]] = self._named(self._values[result])

    def _loop(self, loop: ForOp) -> None:
        (count, *initial), (counter, *arguments) = loop.operands, loop.block.args
        carried = [self._named(self._usual(value), "") for value in initial]
        self._values.update(zip((*arguments, *loop.results), carried * 2))
        self._data.update(arguments, loop.results)
        if (condition := _at_most_once(count)) is not None and counter.first_use is None:
            self._line(f"if ({self._values[condition].text} > 0) {{")
        else:
            limit, name = self._values[count], self._fresh("k")
            limit = limit if _IS_PLAIN(limit.text) else self._named(limit)
            self._line(f"for (i64 {name} = 0; {name} < {limit.text}; {name}++) {{")
            self._values[counter] = Parts("i64", 1, (name,))
        self._depth += 1
        self._block(loop.block)
        assert loop.block.last_op is not None
        self._assign(carried, [self._usual(value) for value in loop.block.last_op.operands])
        self._depth -= 1
        self._line("}")

    def _usual(self, value: SSAValue) -> Parts:
        return self._vectors.like(self._values[value], self._vectors.usual(type_of(value)))

    def _assign(self, targets: Sequence[Parts], values: Sequence[Parts]) -> None:
        """All at once: a value that reads an earlier target is computed before any changes."""
        changed, statements = set[str](), []
        for target, value in zip(targets, values):
            for name, text in zip(target.texts, value.texts):
                if changed.intersection(words(text)):
                    text = self._named(replace(value, texts=(text,))).text
                if text != name:
                    statements.append(f"{name} = {bare(text)};")
                    changed.add(name)
        for statement in statements:
            self._line(statement)

    def _launch(self, op: LaunchOp) -> None:
        (tasks, *arguments), launch = [self._values[value] for value in op.operands], op.launch.data
        table = [
            call("PSK_P" if each.format == "ptr" else "PSK_N", each.text) for each in arguments
        ]
        if sites := list(dict.fromkeys(origin.site for origin in launch.origins)):
            self._line(comment(textwrap.shorten(", ".join(sites), COLUMNS - 16, placeholder=" …")))
        kernel = self._kernels[launch.kernel]
        self._line(call("PSK_LAUNCH", "team", kernel, tasks.text, *table or ["PSK_N(0)"]) + ";")


def _at_most_once(count: SSAValue) -> SSAValue | None:
    """`x`, if the count is min(x, 1)."""
    if isinstance(op := count.owner, ops.ArithOp) and op.immediates.data == ("min",):
        limit = op.operands[1].owner
        if isinstance(limit, ops.ConstantOp) and limit.immediates.data == (1,):
            return op.operands[0]
    return None
