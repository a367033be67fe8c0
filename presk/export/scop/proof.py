"""Reads a nest's C back, and proves with isl that it is static control. It sees only the text.

Between the pragmas there may be `for` loops with affine bounds, declarations and assignments.
Each subscript must be piecewise affine in the counters, and is proved to stay within its array.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import islpy as isl
from pycparser import c_ast, c_generator, c_parser

_UNPARSED = re.compile(r"/\*.*?\*/|^#include[^\n]*", re.DOTALL | re.MULTILINE)
_RELATIONS = {"<": "lt_set", "<=": "le_set", ">": "gt_set", ">=": "ge_set", "==": "eq_set"}
_text = c_generator.CGenerator().visit


class NotStaticError(Exception):
    """Says what is not static control."""


@dataclass
class Scop:
    """`statements` has the domain, reads and writes of each, in isl's notation."""

    depth: int = 0
    loops: list[dict[str, Any]] = field(default_factory=list)
    statements: list[dict[str, Any]] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why it is not static control; empty if it is."""


def read_scop(source: str, constant_functions: Collection[str]) -> Scop:
    """`source` defines one function. An access that can leave its array raises `IndexError`."""
    (function,) = c_parser.CParser().parse(_UNPARSED.sub("", source)).ext
    items = function.body.block_items
    marks = {item.string: n for n, item in enumerate(items) if isinstance(item, c_ast.Pragma)}
    reader = _Reader(constant_functions)
    for declaration in (*function.decl.type.args.params, *items[: marks["scop"]]):
        reader.declare(declaration)
    reader.block(items[marks["scop"] + 1 : marks["endscop"]], _Loops((), isl.Set("{ [] }")))
    return reader.scop


@dataclass(frozen=True)
class _Loops:
    """The counters around a statement, and the set of their values."""

    counters: tuple[str, ...]
    domain: Any

    def affine(self, node: Any) -> Any:
        match node:
            case c_ast.Constant(type="int"):
                return self._of(node.value)
            case c_ast.ID() if node.name in self.counters:
                return self._of(node.name)
            case c_ast.UnaryOp(op="-"):
                return self.affine(node.expr).neg()
            case c_ast.BinaryOp(op="+" | "-" | "*"):
                left, right = self.affine(node.left), self.affine(node.right)
                if node.op != "*" or left.is_cst() or right.is_cst():
                    return getattr(left, {"+": "add", "-": "sub", "*": "mul"}[node.op])(right)
            case c_ast.TernaryOp(cond=c_ast.BinaryOp() as test) if test.op in _RELATIONS:
                holds = getattr(self.affine(test.left), _RELATIONS[test.op])(
                    self.affine(test.right)
                )
                yes, no = self.affine(node.iftrue), self.affine(node.iffalse)
                return yes.intersect_domain(holds).union_add(no.subtract_domain(holds))
        what = "is data" if isinstance(node, c_ast.ArrayRef | c_ast.ID) else "is not affine"
        raise NotStaticError(f"`{_text(node)}` {what}")

    def _of(self, text: str) -> Any:
        return isl.PwAff(f"{{ [{', '.join(self.counters)}] -> [({text})] }}")

    def inside(self, loop: Any) -> _Loops:
        match loop:
            case c_ast.For(
                init=c_ast.DeclList(decls=[c_ast.Decl(name=name, init=first)]),
                cond=c_ast.BinaryOp(op="<", left=c_ast.ID(name=tested), right=end),
                next=c_ast.UnaryOp(op="p++" | "++", expr=c_ast.ID(name=stepped)),
            ) if name == tested == stepped and name not in self.counters and first:
                place = len(self.counters)
                wider = self.domain.add_dims(isl.dim_type.set, 1)
                inner = _Loops(
                    (*self.counters, name), wider.set_dim_name(isl.dim_type.set, place, name)
                )
                low, high = (self.affine(x).add_dims(isl.dim_type.in_, 1) for x in (first, end))
                counter = inner._of(name)
                return _Loops(
                    inner.counters, inner.domain & counter.ge_set(low) & counter.lt_set(high)
                )
        raise NotStaticError("a loop does not count up by one from a start to a bound")


class _Reader:
    def __init__(self, constant_functions: Collection[str]) -> None:
        self.scop, self._functions = Scop(), constant_functions
        self._shapes: dict[str, list[int]] = {}

    def declare(self, declaration: Any) -> None:
        lengths, type = self._shapes.setdefault(declaration.name, []), declaration.type
        lengths.clear()
        while isinstance(type, c_ast.ArrayDecl):
            if not isinstance(type.dim, c_ast.Constant):
                self._refuse(f"a length of `{declaration.name}` is no literal")
                return
            lengths.append(int(type.dim.value))
            type = type.type

    def _refuse(self, reason: str) -> None:
        if reason not in self.scop.reasons:
            self.scop.reasons.append(reason)

    def block(self, items: list[Any], loops: _Loops) -> None:
        for item in items:
            try:
                self._item(item, loops)
            except NotStaticError as reason:
                self._refuse(str(reason))

    def _item(self, item: Any, loops: _Loops) -> None:
        match item:
            case c_ast.Compound():
                self.block(item.block_items or [], loops)
            case c_ast.For():
                inner = loops.inside(item)
                depth = len(inner.counters)
                self.scop.depth = max(self.scop.depth, depth)
                facts = {"counter": inner.counters[-1], "depth": depth}
                self.scop.loops.append(facts | {"below": _text(item.cond.right)})
                self.block([item.stmt], inner)
            case c_ast.Decl() if item.name not in loops.counters:
                self.declare(item)
                if item.init is not None:
                    self._statement(c_ast.ID(item.name), item.init, loops)
            case c_ast.Assignment(op="=") if _text(item.lvalue) not in loops.counters:
                self._statement(item.lvalue, item.rvalue, loops)
            case _:
                shown = " ".join(_text(item).split())[:40]
                raise NotStaticError(f"`{shown}` is neither a loop nor an assignment to data")

    def _statement(self, target: Any, value: Any, loops: _Loops) -> None:
        writes, reads = (list(dict.fromkeys(self._accesses(x, loops))) for x in (target, value))
        self.scop.statements.append({"domain": str(loops.domain), "writes": writes, "reads": reads})

    def _accesses(self, node: Any, loops: _Loops) -> Iterator[str]:
        match node:
            case c_ast.ArrayRef() | c_ast.ID():
                subscripts = []
                while isinstance(node, c_ast.ArrayRef):
                    subscripts.insert(0, node.subscript)
                    node = node.name
                if _text(node) in self._shapes:
                    yield self._access(node.name, subscripts, loops)
            case c_ast.FuncCall() if _text(node.name) not in self._functions:
                raise NotStaticError(f"`{_text(node.name)}` is not declared const")
            case c_ast.FuncCall():
                yield from self._accesses(node.args, loops) if node.args else ()
            case c_ast.UnaryOp() if node.op not in "-!~":
                raise NotStaticError(f"`{_text(node)}` takes an address or has an effect")
            case c_ast.Assignment():
                raise NotStaticError(f"`{_text(node)}` has an effect")
            case _:
                for _, child in node.children():
                    yield from self._accesses(child, loops)

    def _access(self, name: str, subscripts: list[Any], loops: _Loops) -> str:
        relation = isl.Map.from_domain(loops.domain)
        for subscript in subscripts:
            try:
                relation = relation.flat_range_product(isl.Map.from_pw_aff(loops.affine(subscript)))
            except NotStaticError as reason:
                raise NotStaticError(f"in a subscript of `{name}`, {reason}") from None
        lengths = self._shapes[name]
        box = isl.Set(f"{{ [{', '.join(f'0:{length - 1}' for length in lengths)}] }}")
        if len(subscripts) != len(lengths) or not relation.range().is_subset(box):
            raise IndexError(f"an access leaves the array `{name}`")
        return str(relation.gist_domain(loops.domain).set_tuple_name(isl.dim_type.out, name))
