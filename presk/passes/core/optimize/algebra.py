"""Takes one block of Core through the e-graph and back."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import cast

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import labels_of
from presk.dialects.core.elementwise import ConstantOp, MapOp
from presk.dialects.core.reductions import CheckOp, ContractOp, MeanOp, SumOp
from presk.dialects.core.structure import FoldOp, FunctionOp
from presk.dialects.core.types import SCALAR, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp, ReshapeOp, SliceOp
from presk.passes.core.optimize import costs
from presk.passes.core.optimize.egraph import EGraph, Node
from presk.passes.core.optimize.extraction import Extraction
from presk.passes.core.optimize.rules import REDUCTIONS, Rule
from presk.passes.core.rewriting import captured, note_rule
from presk.support.dims import Dim

_HEADS: dict[type, tuple[str, int]] = {
    SumOp: ("sum", 1),
    MeanOp: ("mean", 1),
    ContractOp: ("dot", 2),
}
"""Each with its number of operands when it has no support."""
_VIEWS = (BroadcastOp, ReshapeOp, SliceOp)


def _is_weight(value: SSAValue) -> bool:
    while isinstance(view := value.owner, _VIEWS):
        value = view.operands[0]
    if not isinstance(value, BlockArgument):
        return False
    owner = value.block.parent_op()
    if isinstance(owner, FoldOp):
        return value in owner.layers
    return isinstance(owner, FunctionOp) and owner.arguments[value].role == "parameter"


def _compared(block: Block) -> set[Operation]:
    """The arithmetic under an `==`. It stays as it is: `x − x == 0` asks whether x is finite."""
    found = set[Operation]()
    for op in reversed(list(block.ops)):
        if isinstance(op, MapOp) and (op.function.data == "eq" or op in found):
            owners = (value.owner for value in op.operands)
            arithmetic = ("add", "sub", "mul")
            found.update(
                o for o in owners if isinstance(o, MapOp) and o.function.data in arithmetic
            )
    return found


class Algebra:
    """Ops with regions, checks and the terminator are *pinned*: they stay, with new operands."""

    def __init__(self, block: Block) -> None:
        self._block, self.graph = block, EGraph()
        self._classes: dict[SSAValue, int] = {}
        self._shapes: dict[tuple[Dim, ...], int] = {(): 0}
        self._tensors: list[Tensor] = [SCALAR]
        self._forms: dict[Hashable, int] = {}
        self._templates: list[TensorOp] = []
        self._written: list[tuple[Node, TensorOp]] = []
        self._ops, self._compared = list(block.ops), _compared(block)
        self._pinned: dict[Operation, list[SSAValue]] = {}
        for op in self._ops:
            if isinstance(op, TensorOp) and not isinstance(op, CheckOp):
                self._classes[op.result] = self._added(op)
            else:
                self._pinned[op] = captured(op)
        self._roots = [self._class(value) for read in self._pinned.values() for value in read]

    def _shape(self, tensor: Tensor) -> int:
        if (shape := self._shapes.setdefault(tensor.lengths, len(self._shapes))) == len(
            self._tensors
        ):
            self._tensors.append(Tensor("real", tensor.axes))
            self.graph.sizes.append(costs.elements(tensor.lengths))
        return shape

    def _class(self, value: SSAValue) -> int:
        if value not in self._classes:
            shape, owner = self._shape(tensor_of(value)), value.owner
            if isinstance(owner, ConstantOp):
                self._classes[value] = self.graph.constant(owner.value.data, shape, owner)
            else:
                self._classes[value] = self.graph.add(Node("leaf", value), shape, None)
        if _is_weight(value):
            self.graph.weights.add(self._classes[value])
        return self._classes[value]

    def _added(self, op: TensorOp) -> int:
        graph, shape, labels = self.graph, self._shape(op.tensor), op.labels
        operands = tuple(map(self._class, op.operands))
        if isinstance(op, ConstantOp):
            return graph.constant(op.value.data, shape, op)
        if isinstance(op, BroadcastOp) and (value := graph.value(operands[0])) is not None:
            return graph.constant(value, shape, op)
        if isinstance(op, SumOp | MeanOp) and labels.operands == (labels.result,):
            return operands[0]
        is_plain = labels.result in labels.operands and set(labels.operands) <= {"", labels.result}
        is_real = all(tensor_of(value).kind == "real" for value in (*op.operands, op.result))
        if isinstance(op, MapOp) and is_plain and is_real and op not in self._compared:
            node = Node(op.function.data, None, operands)
        else:
            head, count = _HEADS.get(type(op), ("opaque", 0))
            key = op.name, tuple(sorted(op.properties.items())), op.tensor
            key += tuple(tensor_of(value).lengths for value in op.operands)
            if (form := self._forms.setdefault(key, len(self._forms))) == len(self._templates):
                self._templates.append(op)
            node = Node(head if count == len(operands) else "opaque", form, operands)
        self._written.append((node, op))
        return graph.add(node, shape, op)

    def _cost(self, each: int, node: Node) -> float:
        if node.head in ("leaf", "constant", "fill"):
            return costs.STRUCTURE * (1 + (node.head == "fill"))
        if node.head == "opaque" or node.head in REDUCTIONS:
            op = self._templates[cast(int, node.form)]
            if isinstance(op, _VIEWS):
                return costs.STRUCTURE
            return costs.elements(op.extents.values()) * (1 + isinstance(op, ContractOp))
        return self.graph.size(each) * costs.per_element(node.head)

    def rewrite(self, rules: Sequence[Rule]) -> tuple[float, float, str | None]:
        """Returns the cost before and after, and the limit that was reached, if any."""
        graph = self.graph
        before = Extraction(graph, self._roots, self._cost).cost
        limit = graph.saturate(rules)
        best = Extraction(graph, [graph.find(root) for root in self._roots], self._cost)
        if best.cost >= before or not self._is_in_order(order := self._order(best), best):
            return before, before, limit
        self._emit(order, best)
        return before, best.cost, limit

    def _order(self, best: Extraction) -> list[int | Operation]:
        """The chosen classes and the pinned ops, as nearly as can be in the order of the source."""
        order, placed = list[int | Operation](), set[int]()
        for op in self._ops:
            wanted = (self.graph.find(self._classes[v]) for v in self._pinned.get(op, op.results))
            pending = [each for each in wanted if best.readers[each]][::-1]
            while pending:
                missing = [x for x in best.chosen[pending[-1]].operands if x not in placed]
                pending += missing[::-1]
                if not missing and (each := pending.pop()) not in placed:
                    placed.add(each)
                    order.append(each)
            if op in self._pinned:
                order.append(op)
        return order

    def _is_in_order(self, order: list[int | Operation], best: Extraction) -> bool:
        """Whether nothing reads the result of a pinned op before it exists."""
        to_come = set[object](self._pinned)
        for each in order:
            if not isinstance(each, int):
                to_come.remove(each)
            elif isinstance(leaf := best.chosen[each].form, SSAValue) and leaf.owner in to_come:
                return False
        return True

    def _emit(self, order: list[int | Operation], best: Extraction) -> None:
        graph, values = self.graph, dict[int, SSAValue]()
        written = {graph.canonical(node): op for node, op in reversed(self._written)}
        made = {graph.canonical(node): rule for node, rule in reversed(graph.made)}
        pinned = iter(self._pinned)
        following = next(pinned)
        for each in order:
            if not isinstance(each, int):
                new = {v: values[graph.find(self._classes[v])] for v in self._pinned[each]}
                for inner in each.walk():
                    inner.operands = [new.get(value, value) for value in inner.operands]
                following = next(pinned, following)
            elif (node := best.chosen[each]).head == "leaf":
                values[each] = cast(SSAValue, node.form)
            else:
                operands, source = [values[x] for x in node.operands], graph.sources[each]
                if node in written:
                    op = (source := written[node]).rebuilt(operands)
                else:
                    op = self._made(node, operands, self._tensors[graph.shapes[each]])
                    op.attributes = dict(source.attributes) if source else {}
                    note_rule(op, str(made.get(node, "")))
                if source and graph.find(self._classes[source.result]) == each:
                    op.result.name_hint = source.result.name_hint
                self._block.insert_op_before(op, following)
                values[each] = op.result
        for op in reversed(self._ops):
            if op not in self._pinned:
                note_rule(op, str(graph.joined.get(self._classes[op.results[0]], "")))
                self._block.erase_op(op)

    def _made(self, node: Node, operands: list[SSAValue], tensor: Tensor) -> TensorOp:
        if node.head in REDUCTIONS:
            return self._templates[cast(int, node.form)].rebuilt(operands)
        labels = Subscripts(tuple(labels_of(tensor_of(x)) for x in operands), labels_of(tensor))
        if node.head == "constant":
            return ConstantOp([], labels, tensor, value=cast(tuple[Fraction, int], node.form)[0])
        if node.head == "fill":
            return BroadcastOp(operands, labels, tensor)
        return MapOp(operands, labels, tensor, function=node.head)
