"""Follows a compilation from the source to its last Core pass, and records what made what.

Each op is marked with its element. A pass hands an op's origin, and so its mark, to whatever it
makes of the op. No link rests on a site's number or on printed text.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from presk.chips.registry import find_chip
from presk.dialects.core.base import TensorOp
from presk.dialects.core.structure import FoldOp, only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.presk.declarations import FunctionDefinitionOp
from presk.dialects.syntax import OriginAttr, origin_of, within_of
from presk.driver.compilation import Compilation, after
from presk.driver.pipelines import check_insertions, stage_passes
from presk.frontend.listing import signatures
from presk.passes.realize.fuse import Candidate, fuse
from presk.reports.calls import Calls, is_adjoint, source_of
from presk.reports.elements import Element, Elements
from presk.reports.equations import (
    Equations,
    adjoint_rule,
    as_latex,
    as_unicode,
    let_names,
    op_name,
)
from presk.reports.notation import Formula
from presk.reports.rules import usual_rule
from presk.reports.words import clipped, shown_path, type_name
from presk.support import plugins
from presk.support.diagnostics import UsageError
from presk.support.signature import Spec, StackSpec, TensorSpec, TreeSpec, TupleSpec
from presk.support.spans import Origin, Span
from presk.tune.precision.values import CONSTANTS

MAX_OPS = 20_000
PARAMETERS = "parameters"
"""The group of their elements."""

_REMOVED = {
    "core-simplify": "it equals an earlier value, only renames one, or is never read",
    "core-optimize": "the cheapest form of the function does not need it",
    "core-carry-support": "its mask became the support of the sums that read it",
}


def mark_of(op: Operation) -> str:
    origin = origin_of(op)
    return origin.mark if origin else ""


def _rule_of(op: Operation) -> str:
    origin = origin_of(op)
    return origin.rule if origin else ""


def _mark(op: Operation, mark: str) -> None:
    if origin := origin_of(op):
        op.attributes["origin"] = OriginAttr(replace(origin, mark=mark, rule=""))


def function_of(site: str) -> str:
    return site.rpartition("/")[0] or site


def _bindings(module: ModuleOp) -> list[Operation]:
    """The ops that get elements. A constant is written where it is read."""
    body = only_function(module).body
    return [op for op in body.walk() if origin_of(op) and not isinstance(op, CONSTANTS)]


class Trace(Compilation):
    def __init__(self, plain: Compilation) -> None:
        super().__init__(plain.path, plain.options)
        self.program, self.presk = plain.program, plain.presk.clone()
        self.elements, self.lets = Elements(), let_names(self.program)
        self.candidates: list[Candidate] = []
        self.adjoint_rules: dict[str, Formula] = {}
        self.removals: dict[str, tuple[str, str]] = {}
        """The elements that a rule has done away with, each with the pass and the rule."""
        self.core_values: dict[SSAValue, SSAValue] = {}
        """What each value of `flat` is in `core`, unless a pass has replaced it."""
        self.spans: dict[str, list[Span]] = {}
        """Of an element of Core: its own text, then that of each call around it."""
        self.readers: dict[str, list[str]] = {}
        """Of each parameter, the elements that read it."""
        self.differentiated: ModuleOp
        """Core as a realization names it: each op is marked with its element of that stage."""
        self._kinds: dict[str, str] = {}
        self._names: dict[str, Formula] = {}
        self._writer = Equations(self.lets)
        self._written: dict[str, tuple[FunctionDefinitionOp, Operation]] = {}
        self._elaborated: dict[str, str] = {}
        self._writers: dict[FunctionDefinitionOp, tuple[str, Equations]] = {}
        self._spans: dict[Span, str] = {}
        self._headers = dict(signatures(self.program))
        for function in self.presk.ops:
            if isinstance(function, FunctionDefinitionOp):
                for op in function.walk():
                    _mark(op, mark := str(len(self._written)))
                    self._written[mark] = function, op
        if (count := sum(1 for _ in self.flat.walk())) > MAX_OPS:
            limit = f"a report shows at most {MAX_OPS:,}"
            raise UsageError(f"`{self.options.entry}` has {count:,} operations, and {limit}")
        self.calls = Calls(self.flat)
        self._inlined()

    def text_of(self, span: Span) -> str:
        return self.program.sources[span.file][span.start : span.end].decode(errors="replace")

    # The source, and the program as it was checked

    def source(self, span: Span, group: str) -> str:
        if span not in self._spans:
            file = shown_path(span.file)
            place = {"file": file, "line": span.line, "col": span.col}
            key, label = f"{file}:{span.start}-{span.end}", clipped(self.text_of(span), 80)
            self._spans[span] = self.elements.add("source", key, label, group, span=place).id
        return self._spans[span]

    def _header(self, function: FunctionDefinitionOp) -> tuple[str, Equations]:
        if function not in self._writers:
            name, origin = function.header.data.name, origin_of(function)
            lines, label = Equations(self.lets).function(function), self._headers.get(name, name)
            facts = {"tex": as_latex(lines, "aligned"), "equation": as_unicode(lines)}
            element = self.elements.add("elab", f"fn {name}", label, name, **facts)
            self.elements.link(element, [self.source(origin.span, name)] if origin else [], "check")
            (writer := Equations(self.lets)).declare(function)
            self._writers[function] = element.id, writer
        return self._writers[function]

    def elaborated(self, origin: Origin) -> str:
        """The element of the Presk op that has this origin; else that of its text."""
        if origin.mark not in self._written:
            return self.source(origin.span, function_of(origin.site))
        if origin.mark not in self._elaborated:
            function, op = self._written[origin.mark]
            (header, writer), own = self._header(function), origin_of(op) or origin
            if op is function:
                return header
            name = function.header.data.name
            element = self._binding("elab", op, writer, own, name)
            self.elements.link(element, [self.source(own.span, name), header], "check")
            self._elaborated[origin.mark] = element.id
        return self._elaborated[origin.mark]

    def _binding(
        self, stage: str, op: Operation, writer: Equations, origin: Origin, group: str
    ) -> Element:
        span = origin.span
        facts: dict[str, Any] = {
            "span": {"file": shown_path(span.file), "line": span.line, "col": span.col},
            "site": origin.site,
            "op": op_name(op),
        }
        if op.regions:
            label = f"a loop of {op.length} turns" if isinstance(op, FoldOp) else "a gradient"
        else:
            equation = writer.binding(op)
            label = equation.text
            facts |= {"name": writer.name(op.results[0]).text, "tex": equation.tex}
        if isinstance(op, TensorOp):
            facts["shape"] = type_name(op.tensor)
        if path := self.calls.path(origin) * (stage != "elab"):
            facts["call"] = "/".join(path)
        element = self.elements.add(stage, origin.site, label, group, **facts)
        self._kinds[element.id] = op_name(op)
        if not op.regions:
            self._names[element.id] = writer.name(op.results[0])
        return element

    # Core

    def _inlined(self) -> None:
        function, writer = only_function(self.flat), self._writer
        writer.declare(function, is_brief=True)
        entry = origin_of(function)
        self.entry = self.elaborated(entry) if entry else ""
        self._parameters()
        for op in _bindings(self.flat):
            origin = origin_of(op)
            assert origin is not None
            around = [call.origin for call in self.calls.chain(origin)]
            outer = [self.elaborated(each) for each in around]
            own = self.elaborated(origin)
            element = self._binding("core", op, writer, origin, function_of(origin.site))
            self.elements.link(element, [own, *reversed(outer)], "inline")
            self.spans[element.id] = [origin.span, *(each.span for each in reversed(around))]
            _mark(op, element.id)

    def _parameters(self) -> None:
        modules = {module.name: module for module in self.program.modules}

        def visit(spec: Spec, module: str, field: str) -> None:
            if isinstance(spec, TreeSpec):
                for name, member in spec.fields:
                    visit(member, spec.module, name)
            elif isinstance(spec, StackSpec | TupleSpec):
                for part in [spec.layer] if isinstance(spec, StackSpec) else spec.items:
                    visit(part, "", "")
            elif isinstance(spec, TensorSpec) and module in modules:
                shape = "ℝ[" + ", ".join(str(length) for _, length in spec.axes) + "]"
                label = f"{spec.name} : {shape}"
                element = self.elements.add("core", spec.name, label, PARAMETERS, shape=shape)
                element.facts |= {"name": spec.name, "site": spec.name}
                declared = modules[module].params.get(field)
                self.spans[element.id] = [declared.at.span] if declared else []
                sources = (self.source(span, PARAMETERS) for span in self.spans[element.id])
                self.elements.link(element, sources, "declare")

        for formal in self.signature.formals:
            visit(formal.spec, "", "")

    @plugins.blamed()
    def _stage(self, stage: str, previous: ModuleOp) -> ModuleOp:
        check_insertions(self.options, "kernel")
        module = previous.clone(self.core_values if stage == "core" else {})
        is_core = stage != "kernel"
        for each in stage_passes(stage, self.options):
            is_core = is_core and each.name != "core-to-realize"
            if each.name == "realize-fuse":
                self.candidates = fuse(
                    module.clone(), find_chip(self.options.chip), self.options.hold
                )
            before = {op: mark_of(op) for op in module.walk()} if is_core else {}
            after([each], module)
            if is_core:
                self._note(each, module, before)
        return module

    def _note(self, done: ModulePass, module: ModuleOp, before: dict[Operation, str]) -> None:
        ops = _bindings(module)
        holders = Counter(map(mark_of, ops))
        for op, mark in before.items():
            if mark not in holders and mark in self.elements.by_id:
                why = f"by the rule {rule}" if (rule := _rule_of(op)) else _REMOVED.get(done.name)
                self.elements[mark].ends = f"removed by {done.name}" + f": {why}" * bool(why)
                self.removals |= {mark: (done.name, rule)} if rule else {}
        writer = self._writer = self._writer.successor()
        writer.declare(only_function(module), is_brief=True)
        is_sweep = done.name == "core-differentiate"
        named = (op for op in ops if not (op.regions or (is_sweep and is_adjoint(origin_of(op)))))
        for mark, op in {mark_of(op): op for op in named}.items():
            writer.known |= {op.results[0]: self._names[mark]} if mark in self._names else {}
        if is_sweep:
            self._adjoints([op for op in ops if op not in before], ops, writer)
            self._sites(module, writer)
            self.differentiated = module.clone()
            return
        for op in ops:
            mark = mark_of(op)
            is_same = holders[mark] == 1 and self._kinds.get(mark) == op_name(op)
            if op not in before and (_rule_of(op) or not is_same) and not op.regions:
                rule = _rule_of(op) or usual_rule(done.name, self._kinds.get(mark, ""))
                self._derive("opt", op, writer, "rewrite", **{"rule": rule, "pass": done.name})

    def _derive(
        self, stage: str, op: Operation, writer: Equations, how: str, **details: Any
    ) -> Element:
        origin = origin_of(op)
        assert origin is not None
        element = self._binding(stage, op, writer, origin, function_of(origin.site))
        parent = origin.mark if origin.mark in self.elements.by_id else self.elaborated(origin)
        self.elements.link(element, [parent], how, **details)
        around = (call.origin.span for call in reversed(self.calls.chain(origin)))
        self.spans[element.id] = [origin.span, *around]
        _mark(op, element.id)
        return element

    def _adjoints(self, new: list[Operation], ops: list[Operation], writer: Equations) -> None:
        forward = {mark_of(op): op for op in ops if not is_adjoint(origin_of(op))}
        for op in (op for op in new if is_adjoint(origin_of(op))):
            rule, original = self._kinds.get(mark_of(op), ""), forward.get(mark_of(op))
            if isinstance(original, TensorOp) and rule not in self.adjoint_rules:
                self.adjoint_rules[rule] = adjoint_rule(original)
            self._derive("ad", op, writer, "adjoint", rule=rule)

    def _sites(self, module: ModuleOp, writer: Equations) -> None:
        """What a realization gives a type: each real that is computed, and each parameter."""
        arguments = only_function(module).arguments
        for parameter in (x for x in self.elements.of("core") if x.group == PARAMETERS):
            brief = ".".join(parameter.key.split(".")[1:][-2:])
            element = self.elements.add("precision", parameter.key, brief, PARAMETERS)
            element.facts |= {"site": parameter.key, "shape": parameter.facts["shape"]}
            self.elements.link(element, [parameter.id], "choose")
            self.spans[element.id], self.readers[parameter.key] = self.spans[parameter.id], []
        for op in _bindings(module):
            if not isinstance(op, TensorOp):
                continue
            if tensor_of(op.result).kind == "real":
                earlier = self.elements.by_id.get(mark_of(op))
                element = self._derive("precision", op, writer, "choose")
                element.facts.pop("tex")
                element.label = (earlier or element).facts.get("name", element.label)
                element.facts |= {"name": element.label, "rounded_in": within_of(op) or None}
            for argument in filter(None, map(arguments.get, map(source_of, op.operands))):
                self.readers.get(argument.name, []).append(mark_of(op))
