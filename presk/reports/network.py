"""The program as nested boxes: its calls, and in each the operations that run together.

A box is a run of consecutive ops, so arrows between boxes form no cycle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.structure import FoldOp, only_function, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of, site_of
from presk.numerics.layouts import STORAGE_BYTES
from presk.reports.calls import OPTIMIZER, UNWRITTEN, Path, is_adjoint, source_of
from presk.reports.costs import count, turns
from presk.reports.equations import op_name
from presk.reports.lowering import Lowering
from presk.reports.trace import mark_of
from presk.reports.words import clipped, scaled, type_name
from presk.support.training import FIRST_MOMENTS, SECOND_MOMENTS
from presk.tune.precision.values import CONSTANTS

BOXES = ("root", "call", "stack")
_WIDEST_TEXT = 52
_FEW_LEAVES = 3
_MOMENTS = {FIRST_MOMENTS: ": first moments", SECOND_MOMENTS: ": second moments"}


@dataclass(eq=False)
class Node:
    """Amounts are totals over all of its `runs`, and a box's are those of its children."""

    id: str
    kind: str
    parent: Node | None
    label: str
    element: str = ""
    path: Path = ()
    function: str = ""
    callee: str = ""
    instance: str = ""
    stack: int | None = None
    runs: int = 1
    phase: str = "forward"
    """Or `backward`; or `again`, for what a backward loop computes once more."""
    is_key: bool = False
    text: str = ""
    tex: str = ""
    dtype: str = ""
    params: int = 0
    work: int = 0
    bytes: int = 0
    hoisted: tuple[int, int] = (0, 0)
    """The part of `work` and of `bytes` that is the same in each run, and so is done before."""
    share: int = 0
    """What it made of the bytes that are live at the peak."""
    types: dict[str, None] = field(default_factory=dict)
    ops: list[TensorOp] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)

    @property
    def chain(self) -> list[Node]:
        return [*(self.parent.chain if self.parent else ()), self]

    @property
    def title(self) -> str:
        mark = {"backward": "∂ ", "again": "↻ "}.get(self.phase, "") * (self.kind != "input")
        instance = f" : {self.instance}" * (self.instance not in ("", self.label.partition(".")[0]))
        times = f" ×{self.repeats}" * (self.repeats is not None)
        return clipped(mark + self.label + instance, 60) + times

    @property
    def repeats(self) -> int | None:
        """A stack's layers, or the turns of the scans and loops that only a leaf shows."""
        around = self.parent.runs if self.parent else 0
        if self.ops and any(self.hoisted) and self.hoisted == (self.work, self.bytes):
            return None
        return self.runs // around if self.ops and 0 < around < self.runs else self.stack

    @property
    def numbers(self) -> str:
        runs, parts = max(self.runs, 1), []
        if self.params:
            parts.append(f"{scaled(self.params / runs, '')} params {'/'.join(self.types)}")
        work, bytes = self.work - self.hoisted[0], self.bytes - self.hoisted[1]
        parts += [f"W {scaled(work / runs, 'FLOP')}"] * bool(work)
        parts += [f"Q {scaled(bytes / runs, 'B')}"] * bool(bytes)
        texts = [" · ".join(parts) + " each" * bool(self.repeats)] * bool(parts)
        if any(self.hoisted):
            work, bytes = scaled(self.hoisted[0], "FLOP"), scaled(self.hoisted[1], "B")
            texts.append(f"W {work} · Q {bytes} before the loop")
        return "; ".join(texts) if self.kind != "param" else ""

    @property
    def lines(self) -> list[str]:
        return [self.title, self.text, self.numbers]

    def to_json(self) -> dict[str, Any]:
        names = "id kind element function callee label title numbers instance stack runs tex text"
        names += " params work bytes hoisted members phase share dtype"
        return {name: getattr(self, name) for name in names.split()} | {
            "parent": self.parent and self.parent.id,
            "path": "/".join(self.path),
            "children": [child.id for child in self.children],
            "depth": len(self.chain) - 1,
            "key": self.is_key,
        }


@dataclass(frozen=True)
class Edge:
    """Between two children of one box."""

    id: str
    source: Node
    target: Node
    facts: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        parent = self.source.parent and self.source.parent.id
        return {
            "id": self.id,
            "from": self.source.id,
            "to": self.target.id,
            "parent": parent,
            **self.facts,
        }


class Network:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._trace, self._elements = lowering, lowering.trace, lowering.elements
        self._function = only_function(self._trace.core)
        self.nodes: list[Node] = []
        self._edges: dict[tuple[Node, Node], Edge] = {}
        self._makers: dict[SSAValue, Node] = {}
        self._ports: dict[tuple[Node, object], Node] = {}
        self._by_mark: dict[str, Node] = {}
        self._parameters = {row["name"]: row for row in lowering.memory.parameter_rows}
        self._stored = {buffer.name: buffer.format for buffer in lowering.memory.given}
        self.entry = self._function.entry.data
        self.root = self._node("root", None, self.entry, element=self._trace.entry)
        self._open, self._group = [self.root], None
        self._describe_box(self.root, self._trace.entry)
        self._visit(self._function.block, None)
        leaves = [node for node in self.nodes if node.ops]
        for leaf in leaves:
            self._describe_leaf(leaf)
        self._add_arguments(leaves)
        for leaf in leaves:
            for op in leaf.ops:
                for value in op.operands:
                    self._connect(value, leaf)
        self._result = self._add_result()
        self._add_amounts()

    @property
    def edges(self) -> list[Edge]:
        return list(self._edges.values())

    def _node(self, kind: str, parent: Node | None, label: str, **fields: Any) -> Node:
        if parent is not None:
            inherited = ("element", "path", "runs", "phase")
            fields = {name: getattr(parent, name) for name in inherited} | fields
        self.nodes.append(node := Node(f"n{len(self.nodes)}", kind, parent, label, **fields))
        if parent is not None:
            parent.children.append(node)
        return node

    # Boxes and operations

    def _visit(self, block: Block, backward_depth: int | None) -> None:
        """In a backward loop, `backward_depth` is the number of calls around that loop."""
        for op in block.ops:
            origin = origin_of(op)
            path = self._trace.calls.path(origin)
            if isinstance(op, FoldOp):
                self._visit(op.block, len(path) if is_adjoint(origin) else backward_depth)
            elif isinstance(op, TensorOp) and not isinstance(op, CONSTANTS):
                phase = "forward" if backward_depth is None else "again"
                phase = "backward" if is_adjoint(origin) else phase
                phases = [
                    "backward" if n < (backward_depth or 0) else phase for n in range(len(path))
                ]
                self._add_op(op, self._enter(path, phases), phase)

    def _enter(self, path: Path, phases: list[str]) -> Node:
        for depth, phase in enumerate(phases, 1):
            own = path[:depth]
            if depth >= len(self._open) or (self._open[depth].path, self._open[depth].phase) != (
                own,
                phase,
            ):
                del self._open[depth:]
                self._open.append(self._box(self._open[-1], own, phase))
        del self._open[len(path) + 1 :]
        return self._open[-1]

    def _box(self, parent: Node, path: Path, phase: str) -> Node:
        if (call := self._trace.calls.by_path.get(path)) is None:
            text = "updates θ, m and v from the gradient"
            return self._node("call", parent, OPTIMIZER, path=path, phase=phase, text=text)
        box = self._node(
            *("call" if call.layers is None else "stack", parent, call.label),
            element=self._trace.elaborated(call.origin),
            path=path,
            function=call.origin.site.rpartition("/")[0],
            callee=call.callee,
            instance=call.instance,
            stack=call.layers,
            runs=self._trace.calls.runs(path),
            phase=phase,
        )
        self._describe_box(box, f"elab:fn {call.callee}")
        return box

    def _describe_box(self, box: Node, header: str) -> None:
        if (element := self._elements.by_id.get(header)) and "equation" in element.facts:
            last = element.facts["equation"].splitlines()[-1].partition(" = ")[2]
            box.tex, box.text = (
                element.facts["tex"],
                clipped(last, _WIDEST_TEXT) * (box.phase != "backward"),
            )

    def _add_op(self, op: TensorOp, box: Node, phase: str) -> None:
        homes = self._lowering.homes.get(mark_of(op))
        group, is_key = homes[0][1] if homes else None, op.tensor.kind == "key"
        leaf = box.children[-1] if box.children and box.children[-1].ops else None
        joins = leaf and (leaf.phase, leaf.is_key, leaf.runs) == (phase, is_key, turns(op))
        if (
            leaf is None
            or not joins
            or (None not in (group, self._group) and group is not self._group)
        ):
            leaf = self._node("op", box, "", phase=phase, is_key=is_key, runs=turns(op))
            self._group = None
        self._group = self._group or group
        leaf.ops.append(op)
        self._makers[op.result] = self._by_mark[mark_of(op)] = leaf

    def _describe_leaf(self, leaf: Node) -> None:
        last, names = leaf.ops[-1], dict.fromkeys(map(op_name, leaf.ops))
        leaf.members = [mark for op in leaf.ops if (mark := mark_of(op)) in self._elements.by_id]
        leaf.element = leaf.members[-1] if leaf.members else leaf.element
        leaf.kind, leaf.dtype = "group" if len(leaf.ops) > 1 else "op", self._type_of(last.result)
        leaf.label = clipped(", ".join(names).replace("contract", "product"), 36)
        leaf.function = site_of(last).rpartition("/")[0]
        if (origin := origin_of(last)) and leaf.path != (OPTIMIZER,):
            unwritten = UNWRITTEN.get(leaf.function.removesuffix(".vjp"))
            leaf.text = unwritten or clipped(self._trace.text_of(origin.span), _WIDEST_TEXT)
        if leaf.parent and leaf.parent.element == self.root.element and leaf.path:
            leaf.parent.element = list(self._elements.lineage(leaf.element))[-1].id
        formulas = (
            next((x.facts["tex"] for x in self._elements.lineage(mark) if "tex" in x.facts), "")
            for mark in leaf.members[-12:]
        )
        leaf.tex = r"\begin{aligned}" + r" \\ ".join(f"& {x}" for x in formulas) + r"\end{aligned}"

    def _type_of(self, value: SSAValue) -> str:
        if (kind := tensor_of(value).kind) != "real":
            return kind
        if (argument := self._function.arguments.get(value)) is not None:
            row = self._parameters.get(argument.name)
            return row["type"] if row else self._stored.get(argument.name, "f32")
        homes = isinstance(value.owner, Operation) and self._lowering.homes.get(
            mark_of(value.owner)
        )
        return str(homes[-1][0].pipeline.data.storage) if homes else ""

    # Arguments, arrows and the result

    def _add_arguments(self, leaves: list[Node]) -> None:
        readers: dict[SSAValue, list[Node]] = {}
        for leaf in (x for x in leaves if x.phase == "forward" and x.path != (OPTIMIZER,)):
            for value in (source_of(value) for op in leaf.ops for value in op.operands):
                readers.setdefault(value, []).append(leaf)
        arguments, trees = self._function.arguments, dict[str, Node]()
        sizes = Counter(argument.name.partition(".")[0] for argument in arguments.values())
        for value, argument in arguments.items():
            name, tensor, type = argument.name, tensor_of(value), self._type_of(value)
            if (row := self._parameters.get(name)) is not None:
                chains = [leaf.chain[:-1] for leaf in readers.get(value, ())] or [[self.root]]
                box = [nodes[0] for nodes in zip(*chains) if len(set(nodes)) == 1][-1]
                shape = tensor.with_axes(tensor.axes[sum(x.stack is not None for x in box.chain) :])
                node = self._node("param", box, name.rpartition(".")[2], params=row["count"])
                node.text, node.types = f"{type_name(shape, False)} {type}", {type: None}
                if f"precision:{name}" in self._elements.by_id:
                    node.element = f"precision:{name}"
            elif sizes[tree := name.partition(".")[0]] > _FEW_LEAVES:
                text = f"{sizes[tree]} tensors" + _MOMENTS.get(tree, "")
                node = trees[tree] = trees.get(tree) or self._node(
                    "input", self.root, tree, text=text
                )
            else:
                kind = "host" if argument.role == "number" else "input"
                node = self._node(kind, self.root, name, is_key=tensor.kind == "key")
                node.text = "computed by the host" if kind == "host" else type_name(tensor)
            node.dtype, self._makers[value] = type, node

    def _add_result(self) -> Node:
        values = yielded(self._function.block)
        text = type_name(tensor_of(values[0])) if len(values) == 1 else f"{len(values)} tensors"
        node = self._node("output", self.root, "result", text=text)
        for value in values:
            self._connect(value, node)
        return node

    def _connect(self, read: SSAValue, reader: Node) -> None:
        for value in (source_of(read), *_later_states(read)):
            self._add_arrow(value, read, reader)

    def _add_arrow(self, value: SSAValue, read: SSAValue, reader: Node) -> None:
        if (maker := self._makers.get(value)) is None or maker is reader:
            return
        is_own = reader.phase == "forward" and reader.path != (OPTIMIZER,)
        if maker.kind == "param" and not is_own:
            return
        above, below = maker.chain, reader.chain
        depth = next(n for n, (x, y) in enumerate(zip(above, below)) if x is not y)
        source, tensor, type = above[depth], tensor_of(read), self._type_of(value)
        elements = count(tensor.lengths)
        facts = {
            "arg": read.name_hint or value.name_hint or maker.label,
            "site": site_of(value.owner) if isinstance(value.owner, Operation) else None,
            "ty": type_name(tensor),
            "at": type_name(tensor, False),
            "dtype": type,
            "elems": elements,
            "bytes": elements * STORAGE_BYTES.get(type, 1 if type == "mask" else 4),
            "key": tensor.kind == "key",
        }
        for target in below[depth:]:
            edge = Edge(f"e{len(self._edges)}", source, target, facts)
            self._edges.setdefault((source, target), edge)
            if target is not reader:
                source = self._port(target, value, maker, facts)

    def _port(self, box: Node, value: SSAValue, maker: Node, facts: Mapping[str, Any]) -> Node:
        """Where a value enters an open box."""
        if box.path == (OPTIMIZER,):
            key = label = maker.label if maker.kind in ("input", "host") else "gradient"
            text = ""
        elif box.phase != "forward" and maker.phase != "backward":
            key, label, text = "kept", "kept values", ""
        else:
            call = self._trace.calls.by_path.get(box.path)
            formals: Any = call.formals.items() if call and box.phase == "forward" else ()
            known: Mapping[Any, SSAValue] = self._trace.core_values
            names = (name for given, name in formals if given in known and _is(known[given], value))
            usual = (
                "cotangent" if maker.phase == "backward" else maker.label * (not maker.ops) or "x"
            )
            key, label, text = value, next(names, usual), facts["at"]
        if (box, key) not in self._ports:
            self._ports[box, key] = self._node("input", box, label, text=text, is_key=facts["key"])
        return self._ports[box, key]

    def _owner(self, mark: str) -> Node:
        marks = (element.id for element in self._elements.lineage(mark))
        return next((self._by_mark[each] for each in marks if each in self._by_mark), self._result)

    def _add_amounts(self) -> None:
        for cost in (cost for each in self._lowering.launched for cost in each.costs):
            node = self._owner(mark_of(cost.nest.op.root))
            node.work, node.bytes = node.work + cost.work, node.bytes + cost.traffic
            for each in (x for x in node.chain if turns(cost.nest.op) < x.runs):
                each.hoisted = each.hoisted[0] + cost.work, each.hoisted[1] + cost.traffic
        boxes = {node.path: node for node in reversed(self.nodes) if node.kind in BOXES}
        for held, size in self._lowering.memory.at_peak:
            node = self._owner(held.buffer.maker.mark if held.buffer.maker else "")
            (boxes.get(held.path, node) if node is self._result else node).share += size
        for node in reversed(self.nodes):
            if (box := node.parent) is not None:
                box.params, box.share = box.params + node.params, box.share + node.share
                box.work, box.bytes = box.work + node.work, box.bytes + node.bytes
                box.types |= node.types

    def boxes(self) -> Iterator[Node]:
        return (node for node in self.nodes if node.kind in BOXES)


def _later_states(value: SSAValue) -> Iterator[SSAValue]:
    """A fold that outputs the state before each turn also outputs what its turns made."""
    while isinstance(fold := value.owner, FoldOp):
        results = yielded(fold.block)
        value = results[fold.results.index(value)]
        if isinstance(value, BlockArgument) and value in fold.carries:
            yield source_of(results[value.index])


def _is(given: SSAValue, value: SSAValue) -> bool:
    """A pass may have taken `given` out of the function."""
    owner = given.owner
    return (owner.parent is not None and source_of(given) is value) or given is value
