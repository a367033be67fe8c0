"""Functions and their derivatives as equations. Axes go by name, and no index is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, cast

from xdsl.ir import Block, Data, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import ConstantOp, LengthOp, MapOp
from presk.dialects.core.reductions import ContractOp, SumOp
from presk.dialects.core.structure import FoldOp, FunctionOp, YieldOp
from presk.dialects.core.terms import Pullback
from presk.dialects.core.types import tensor_of
from presk.dialects.presk import expressions as presk
from presk.dialects.presk.declarations import FunctionDefinitionOp
from presk.dialects.presk.types import TreeType
from presk.dialects.syntax import origin_of, span_of
from presk.frontend.program import Program
from presk.reports import notation
from presk.reports.calls import is_adjoint
from presk.reports.notation import Formula, infix, joined, listed
from presk.support.spans import Span

Line = tuple[int, Formula]
"""How deep in loops, and the equation."""

_LONGEST_INLINED = 56
_LAYER = Formula(r"\ell", "ℓ")
_INFIX = {
    "add": ("+", "+", notation.SUM),
    "sub": ("-", "−", notation.SUM),
    "mul": (r"\odot", "⊙", notation.PRODUCT),
    "le": (r"\le", "≤", notation.RELATION),
    "lt": ("<", "<", notation.RELATION),
    "eq": ("=", "=", notation.RELATION),
    "and": (r"\land", "∧", notation.LOGIC),
    "or": (r"\lor", "∨", notation.LOGIC),
}


def op_name(op: Operation) -> str:
    return op.function.data if isinstance(op, MapOp) else op.name.partition(".")[2]


def let_names(program: Program) -> dict[Span, str]:
    return {value.at.span: name for f in program.functions for name, value in f.bindings}


def literal(value: Any) -> Formula:
    if isinstance(value, Fraction) and value.denominator < 1000 and abs(value) < 10**9:
        text = str(value)
    else:
        text = f"{float(value):.6g}" if isinstance(value, float | Fraction) else str(value)
    digits, _, exponent = text.partition("e") if text[-1].isdigit() else (text, "", "")
    tex = rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits
    is_plain = text.replace(".", "").isalnum() and not exponent
    return Formula(tex, text, notation.ATOM if is_plain else notation.SUM + (text[0] != "-"))


def scalar(function: str, x: Sequence[Formula], is_scaling: bool = False) -> Formula:
    if function == "mul" and x[0] == x[1]:
        base = x[0].tight(notation.ATOM)
        return Formula(f"{{{base.tex}}}^2", f"{base.text}²", notation.POWER)
    if function == "mul" and is_scaling:
        return infix(x[0], r"\cdot", "·", x[1], notation.PRODUCT)
    if function in _INFIX:
        tex, text, binding = _INFIX[function]
        return infix(x[0], tex, text, x[1], binding)
    if function == "div":
        text = infix(x[0], "", "/", x[1], notation.PRODUCT).text
        return Formula(rf"\frac{{{x[0].tex}}}{{{x[1].tex}}}", text, notation.PRODUCT)
    if function == "neg":
        inner = x[0].tight(notation.PRODUCT)
        return Formula(f"-{inner.tex}", f"−{inner.text}", notation.SUM)
    if function == "sqrt":
        return Formula(rf"\sqrt{{{x[0].tex}}}", "√" + x[0].tight(notation.ATOM).text)
    return Formula.word(function).of(*x)


def _axes(op: TensorOp, labels: str) -> list[Formula]:
    """An axis without a name goes by its length."""
    names: dict[str, str] = {}
    for own, value in zip((*op.labels.operands, op.labels.result), (*op.operands, op.result)):
        for label, axis in zip(own, tensor_of(value).axes):
            names |= {label: axis.name} if axis.name and label not in names else {}
    return [Formula.word(names.get(label) or str(op.extents.get(label, "…"))) for label in labels]


def _summed(op: TensorOp, term: Formula, masks: Sequence[Formula]) -> Formula:
    over, term = joined(_axes(op, op.labels.consumed)), term.tight(notation.PRODUCT)
    for mask in masks:
        over = Formula(rf"{over.tex} \mid {mask.tex}", f"{over.text} | {mask.text}")
    return Formula(rf"\sum_{{{over.tex}}} {term.tex}", f"Σ[{over.text}] {term.text}", notation.SUM)


def _tensor_op(op: TensorOp, x: Sequence[Formula]) -> Formula:
    labels = op.labels
    if isinstance(op, ConstantOp):
        return literal(op.value.data)
    if isinstance(op, LengthOp):
        return Formula.name(str(op.of.data)) if op.of.data.terms else literal(op.of.data.offset)
    if isinstance(op, MapOp):
        return scalar(op.function.data, x, "" in labels.operands)
    if isinstance(op, ContractOp):
        (first, second, *_), summed = labels.operands, labels.consumed
        is_plain = len(x) == 2 and summed == first[-1:] == second[:1] and len(second) <= 2
        if (is_plain and {*first} & {*second} == {*summed}) or not summed:
            return infix(x[0], r"\cdot", "·", x[1], notation.PRODUCT)
        return _summed(op, scalar("mul", x[:2]), x[2:])
    if isinstance(op, SumOp):
        return _summed(op, x[0], x[1:]) if labels.consumed else x[0]
    head = Formula.word(op_name(op))
    consumed, produced = (joined(_axes(op, each)) for each in (labels.consumed, labels.produced))
    if consumed.text and produced.text and consumed != produced:
        head = head.under(infix(_atom(consumed), r"\to", "→", _atom(produced), notation.LOGIC))
    elif consumed.text or produced.text:
        head = head.under(consumed if consumed.text else produced)
    given = ((n, cast(Data, op.properties[n])) for n in op.PARAMETERS if n in op.properties)
    settings = [Formula.word(f"{name}={p.data}") for name, p in given if str(p.data)]
    return head.of(*x, *settings) if x or settings else head


def _atom(formula: Formula) -> Formula:
    return Formula(formula.tex, formula.text)


def _equation(left: Formula, right: Formula) -> Formula:
    return Formula(f"{left.tex} = {right.tex}", f"{left.text} = {right.text}", notation.LOGIC)


def _sentence(*parts: str | Formula) -> Formula:
    own = [Formula.word(part) if isinstance(part, str) else part for part in parts]
    return Formula(r"\;".join(x.tex for x in own), " ".join(x.text for x in own))


class Equations:
    """A value keeps the name that it was given. Others are t₁, t₂, …, and adjoints g₁, g₂, …"""

    def __init__(self, lets: Mapping[Span, str] | None = None) -> None:
        self._lets, self._taken = lets or {}, Counter[str]()
        self.known: dict[SSAValue, Formula] = {}

    def _given_name(self, value: SSAValue) -> str | None:
        op = value.owner
        if not isinstance(op, Operation) or is_adjoint(origin_of(op)) or value.name_hint:
            return value.name_hint
        is_last = op.next_op is None or span_of(op.next_op) != span_of(op)
        return self._lets.get(span) if is_last and (span := span_of(op)) else None

    def name(self, value: SSAValue, wanted: str | None = None) -> Formula:
        if value not in self.known:
            given, op = wanted or self._given_name(value), value.owner
            name = given or (
                "g" if isinstance(op, Operation) and is_adjoint(origin_of(op)) else "t"
            )
            self._taken[name] += 1
            is_numbered = given is None or self._taken[name] > 1
            self.known[value] = Formula.name(name, self._taken[name] * is_numbered)
        return self.known[value]

    def successor(self) -> Equations:
        """For the same function after a pass. Its numbers go on from these."""
        following = Equations(self._lets)
        following._taken.update({name: self._taken[name] for name in "tg"})
        return following

    def declare(
        self, function: FunctionOp | FunctionDefinitionOp, is_brief: bool = False
    ) -> list[Formula]:
        """Briefly, a parameter goes by the end of its path: `query.w`."""
        if isinstance(function, FunctionOp):
            for value, argument in function.arguments.items():
                tree, *fields = argument.name.split(".")
                is_cut = is_brief and argument.role == "parameter" and fields and "$" not in tree
                self.known[value] = Formula.name(".".join(fields[-2:]) if is_cut else argument.name)
                self._taken[argument.name] += 1
            return [self.known[value] for value in function.arguments]
        return [self.name(v, name) for v, (name, _) in zip(function.block.args, function.formals)]

    def _operand(self, value: SSAValue) -> Formula:
        op = value.owner
        if value not in self.known and isinstance(op, Operation) and _is_a_name(op):
            self.known[value] = self.expression(op)
        elif value not in self.known and isinstance(op, Block):
            self._name_argument(op, value)
        return self.name(value)

    def _name_argument(self, block: Block, value: SSAValue) -> None:
        """A layer of a stack goes by the stack's name, as does the point of a gradient."""
        owner, index = block.parent_op(), block.args.index(value)
        is_carried = isinstance(owner, FoldOp) and index < len(owner.initial)
        if owner is not None and index < len(owner.operands) and not is_carried:
            outer = self._operand(owner.operands[index])
            is_layer = isinstance(owner, FoldOp)
            self.known[value] = outer.under(_LAYER) if is_layer else outer

    def expression(self, op: Operation) -> Formula:
        x = list(map(self._operand, op.operands))
        match op:
            case TensorOp():
                return _tensor_op(op, x)
            case presk.FieldOp():
                is_own = x[0].text == "θ"
                return Formula.name(f"{x[0].text}." * (not is_own) + op.field.data)
            case presk.CallingOp():
                name = op.callee.data.symbol.partition("#")[0]
                is_field = op.operands and isinstance(op.operands[0].owner, presk.FieldOp)
                if is_field and isinstance(op.operands[0].type, TreeType):
                    member = name.rpartition(".")[2]
                    name = x.pop(0).text + f".{member}" * (member != "apply")
                return Formula.word(name).of(*x)
            case presk.LiteralOp():
                return literal(op.value.data)
            case presk.ArithmeticOp():
                return scalar(op.operation.data, x, True)
            case presk.InjectOp():
                return x[0]
            case presk.TupleOp():
                return listed(x)
            case presk.ProjectOp() if isinstance(items := op.operands[0].owner, presk.TupleOp):
                return self._operand(items.operands[cast(int, op.index.data)])
            case presk.ProjectOp():
                return x[0].tight(notation.ATOM).under(literal(op.index.data))
            case presk.GradOp():
                return Formula(rf"\nabla {x[0].tex}", f"∇{x[0].text}")
            case presk.ApplyOp():
                return x[0].of(*x[1:])
        return Formula.word(op_name(op)).of(*x)

    def binding(self, op: Operation) -> Formula:
        """One op, with each of its operands by name."""
        right = self.expression(op)
        return _equation(joined(list(map(self.name, op.results))), right)

    def lines(self, block: Block, result: Formula, depth: int = 0) -> list[Line]:
        lines: list[Line] = []
        for op in block.ops:
            if isinstance(op, YieldOp):
                values = list(map(self._operand, op.operands))
                lines.append(
                    (depth, _equation(result, values[0] if len(values) == 1 else listed(values)))
                )
            elif isinstance(op, FoldOp):
                lines += self._fold(op, depth)
            elif isinstance(op, presk.LambdaOp):
                head = self.name(op.result, op.result.name_hint or "f")
                formals = map(self.name, op.body.block.args)
                lines += self.lines(op.body.block, head.of(*formals), depth + 1)
            elif _is_taken_apart(op):
                continue
            elif not _is_a_name(op) and any(result.first_use for result in op.results):
                value, right = op.results[0], self.expression(op)
                is_once = len({use.operation for use in value.uses}) == 1 and len(op.results) == 1
                reader = value.first_use and value.first_use.operation
                is_here = reader is not None and reader.parent is block
                is_short = len(right.text) <= _LONGEST_INLINED
                is_short = len(reader.operands) <= 2 if isinstance(reader, YieldOp) else is_short
                if is_once and is_here and is_short and self._given_name(value) is None:
                    self.known[value] = right
                else:
                    lines.append(
                        (depth, _equation(joined(list(map(self.name, op.results))), right))
                    )
        return lines

    def _fold(self, fold: FoldOp, depth: int) -> list[Line]:
        starts = list(map(self._operand, fold.initial))
        carries = [self.name(value) for value in fold.carries]
        lines = [(depth, _equation(name, start)) for name, start in zip(carries, starts)]
        order = "from the last" if fold.reverse else "in order"
        lines.append((depth, _sentence("for", _LAYER, f"below {fold.length}, {order}:")))
        self.known.update(zip(fold.results, carries))
        stacks = [self.name(value).under(_LAYER) for value in fold.results[len(carries) :]]
        results = carries + stacks
        return lines + self.lines(
            fold.block, results[0] if len(results) == 1 else listed(results), depth + 1
        )

    def function(self, function: FunctionOp | FunctionDefinitionOp) -> list[Line]:
        formals = self.declare(function)
        if isinstance(function, FunctionOp):
            name = function.entry.data
            trees = (x.name.partition(".")[0] for x in function.arguments.values())
            formals = list(map(Formula.name, dict.fromkeys(trees)))
        else:
            name = function.header.data.name
        return self.lines(function.block, Formula.word(name).of(*formals))


def _is_a_name(op: Operation) -> bool:
    """Such an op is written out wherever it is read."""
    kinds = (ConstantOp, LengthOp, presk.FieldOp, presk.LiteralOp, presk.InjectOp)
    return isinstance(op, kinds)


def _is_taken_apart(op: Operation) -> bool:
    readers = (use.operation for result in op.results for use in result.uses)
    return isinstance(op, presk.TupleOp) and all(isinstance(x, presk.ProjectOp) for x in readers)


def as_unicode(lines: Sequence[Line]) -> str:
    return "\n".join("  " * depth + formula.text for depth, formula in lines)


def as_latex(lines: Sequence[Line], environment: str = "align*") -> str:
    rows = ("& " + r"\quad " * depth + formula.tex for depth, formula in lines)
    return f"\\begin{{{environment}}}\n" + " \\\\\n".join(rows) + f"\n\\end{{{environment}}}"


def adjoint_rule(op: TensorOp) -> Formula:
    """What the op's own `adjoint` makes, on operands named x, u and v."""
    block = Block(arg_types=[*op.operand_types, op.result.type])
    *operands, cotangent = block.args
    block.add_op(copy := op.rebuilt(operands))
    copy.attributes.clear()
    writer, back = Equations(), Pullback(copy, cotangent, Builder(block))
    names = [writer.name(value, name) for value, name in zip(operands, "xuvwabcdefgh" * 99)]
    parts = [_equation(Formula.name("y"), writer.expression(copy))]
    writer.known |= {copy.result: Formula.name("y"), cotangent: _barred(Formula.name("y"))}
    reals = [n for n, value in enumerate(operands) if tensor_of(value).kind == "real"]
    found = {n: back.cotangent(n) for n in reals}
    for made in list(block.ops)[1:]:
        writer.known[made.results[0]] = writer.expression(made)
    parts += [_equation(_barred(names[n]), writer.known[x]) for n, x in found.items() if x]
    return Formula(r",\quad ".join(x.tex for x in parts), ";  ".join(x.text for x in parts))


def _barred(name: Formula) -> Formula:
    return Formula(rf"\bar{{{name.tex}}}", f"{name.text}\N{COMBINING MACRON}")
