"""Fusion: an ordered table of rules, each legal by dataflow alone, and a chip that may say no."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.analysis.nests import Nest
from presk.analysis.nodes import op_name
from presk.chips import Decompose, Graph, Group, Linking, Native, Refuse, Rule, Shim, allows
from presk.chips.registry import find_chip
from presk.dialects.core.structure import FoldOp, FunctionOp, functions
from presk.dialects.realize import GroupOp, storage_of
from presk.dialects.syntax import origin_of, span_of
from presk.passes.realize.activations import quantize_activations
from presk.passes.realize.interior import tidy
from presk.passes.realize.rules import QUANTIZING, rules_of
from presk.support.diagnostics import UsageError, error
from presk.support.spans import Origin


@dataclass(frozen=True)
class Candidate:
    """A fused op that a rule found."""

    entry: str
    rule: str
    kind: str
    ops: tuple[tuple[str, Origin | None], ...]
    outcome: str
    """`fired`, `refused: WHY` or `held`."""

    def __str__(self) -> str:
        ops = ", ".join(
            f"{name} {Path(at.span.file).name}:{at.span.line}:{at.span.col}" if at else name
            for name, at in self.ops
        )
        return f"{self.entry}: rule {self.rule} makes {self.kind} of [{ops}]: {self.outcome}"


Outcomes = dict[tuple[str, frozenset[Nest]], tuple[Group, str]]


def _run(rule: Rule, graph: Graph, shim: Shim) -> list[tuple[Group, str]]:
    """Runs a rule to its fixed point. An op that it goes on to enlarge is not listed."""
    outcomes: Outcomes = {}

    def once(group: Group) -> Group | None:
        for whole in rule.find(graph, group):
            if whole.kind not in rule.classes:
                raise UsageError(
                    f"the rule `{rule.name}` made a `{whole.kind}`, which it must list"
                )
            renames = len(whole.parts) == 1 and whole.parts[0].kind in rule.classes
            if renames or not graph.is_legal(whole):
                continue
            key = whole.kind, frozenset(whole.nests)
            if (answer := allows(shim, whole, graph)) != Native():
                outcomes[key] = whole, _refusal(whole, answer)
                continue
            for part in whole.parts:
                outcomes.pop((part.kind, frozenset(part.nests)), None)
            outcomes[key] = whole, "fired"
            graph.commit(whole)
            return whole
        return None

    fired = True
    while fired:
        fired = False
        for group in graph.groups():
            while graph.is_current(group) and (larger := once(group)):
                group, fired = larger, True
    return list(outcomes.values())


def _refusal(whole: Group, answer: object) -> str:
    return str(answer) if isinstance(answer, Refuse) else f"refused: {whole.kind} {answer}"


def _apply(
    rule: Rule, graph: Graph, shim: Shim, held: bool, reports: bool
) -> list[tuple[Group, str]]:
    lacking = [kind for kind in rule.classes if shim.supports(kind) != Native()]
    if not held and len(lacking) < len(rule.classes):
        return _run(rule, graph, shim)
    if not reports:
        return []
    tried = _run(rule, graph.copy(), Linking(shim, lacking))
    return [
        (whole, "held" if held else _refusal(whole, allows(shim, whole, graph)))
        for whole, _ in tried
    ]


def _admit(graph: Graph, shim: Shim, groups: Sequence[Group]) -> None:
    """Takes apart what the chip runs as its parts, and fails on what it refuses."""
    for group in groups:
        answer = allows(shim, group, graph)
        if isinstance(answer, Decompose):
            graph.substitute(group, group.parts)
            _admit(graph, shim, group.parts)
        elif isinstance(answer, Refuse):
            name = group.kind if group.parts else op_name(group.nests[0])
            message = f"the chip `{shim.name()}` cannot run this {name}: {answer.why}"
            raise error("E7005", message, span_of(group.nests[-1].op.root), "refused")


def fuse(
    module: ModuleOp, shim: Shim, hold: Collection[str] = (), reports: bool = True
) -> list[Candidate]:
    """Fuses in place. Without `reports`, rules that cannot fire are not tried for the list."""
    rules, candidates = rules_of(shim), list[Candidate]()
    names = [*(rule.name for rule in rules), QUANTIZING]
    if unknown := set(hold) - set(names):
        raise UsageError(f"there is no rule `{min(unknown)}` to hold; they are {', '.join(names)}")

    def apply(entry: str, graph: Graph, rule: Rule) -> None:
        for whole, outcome in _apply(rule, graph, shim, rule.name in hold, reports):
            ops = tuple((op_name(nest), origin_of(nest.op.root)) for nest in whole.nests)
            candidates.append(Candidate(entry, rule.name, whole.kind, ops, outcome))

    for function in functions(module):
        storage_of(function)
        for owner in [each for each in function.walk() if isinstance(each, FunctionOp | FoldOp)]:
            graph = Graph(owner.block)
            _admit(graph, shim, [group for group in graph.groups() if group.parts])
            for rule in rules:
                apply(function.entry.data, graph, rule)
            graph, quantizing = quantize_activations(graph, shim)
            apply(function.entry.data, graph, quantizing)
            _admit(graph, shim, graph.groups())
            graph.rebuild()
            for group in owner.block.ops:
                if isinstance(group, GroupOp):
                    tidy(group)
    return candidates


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Realize to Realize: joins nests into groups that the chip runs whole.

    Changes no bit, unless the chip reads activations quantized. The rules in `hold` do not fire.
    `report` prints each candidate, as a comment.
    """

    name = "realize-fuse"
    chip: str = "cpu"
    hold: tuple[str, ...] = ()
    report: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        candidates = fuse(op, find_chip(self.chip), self.hold, self.report)
        for candidate in candidates if self.report else ():
            print(f"// {candidate}")
