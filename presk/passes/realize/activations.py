"""Quantizes the factors that a chip reads in an integer format, once for all their readers.

A quantizer is two nests: the largest magnitude of each block, and each code times its scale.
"""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from xdsl.ir import Block, Operation, SSAValue

from presk.analysis.nests import Nest, lane_axis, read_behind
from presk.analysis.nodes import QUANTIZES, is_activation
from presk.chips import Activations, Graph, Group, Native, Rule, Shim, allows
from presk.chips.contract import LEAST_MAGNITUDE, TOP_CODE
from presk.chips.shim import checked
from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.index_form import Call, Read
from presk.dialects.core.reductions import MaximumOp
from presk.dialects.core.structure import YieldOp
from presk.dialects.core.types import Axis, tensor_of
from presk.dialects.core.views import ReshapeOp
from presk.dialects.realize import NestOp, Schedule
from presk.dialects.syntax import TextAttr, origin_of, span_of
from presk.numerics.formats import NAMED
from presk.numerics.pipeline import Pipeline
from presk.passes.realize.rules import QUANTIZING
from presk.support.diagnostics import PreskError, error
from presk.support.dims import Dim

_SIGNIFICAND = {"f32": 24, "f64": 53}


class _Quantizer:
    def __init__(self, source: SSAValue, axis: int, format: Activations, reader: NestOp) -> None:
        self._source, self._axis, self._format = source, axis, format
        self._arith = reader.pipeline.data.carrier
        self._origin = origin_of(reader.root)
        self._whole = labels_of(tensor_of(source))
        fresh = fresh_labels(self._whole)
        self._block, self._within = next(fresh), next(fresh)
        self._blocks = self._whole.replace(self._whole[axis], self._block + self._within)
        self._rows = self._blocks.replace(self._within, "")
        largest = self._largest()
        self.nests = [largest, self._values(largest.result)]

    def _nest(self, build: Builder, result: SSAValue) -> NestOp:
        build.insert(YieldOp(result))
        nest = NestOp(Pipeline.of(NAMED[self._arith]), Schedule(), build.block)
        nest.root.attributes[QUANTIZES] = TextAttr(self._format.format)
        return nest

    def _split(self, build: Builder) -> SSAValue:
        length, block = tensor_of(self._source).lengths[self._axis].constant, self._format.block
        assert length is not None
        lengths = {self._block: length // block, self._within: block}
        new = {label: Axis(None, Dim.of(n)) for label, n in lengths.items()}
        return build.op(ReshapeOp, [self._source], f"{self._whole}->{self._blocks}", new=new)

    def _largest(self) -> NestOp:
        build = Builder(Block(), self._origin)
        sizes = build.map("abs", self._split(build))
        return self._nest(build, build.op(MaximumOp, [sizes], f"{self._blocks}->{self._rows}"))

    def _scale(self, build: Builder, largest: SSAValue) -> SSAValue:
        largest = build.map("max", largest, build.constant(LEAST_MAGNITUDE))
        scale = build.map("div", largest, build.constant(TOP_CODE))
        if (bits := self._format.scale_bits) is not None:
            near = self._shortened(build, scale, bits)
            # Between a half and one and a half steps above, so it rounds to the next.
            above = build.map("mul", near, build.constant(1 + Fraction(5, 4) / 2**bits))
            too_small = build.map("lt", near, scale)
            scale = build.map("where", too_small, self._shortened(build, above, bits), near)
        return build.map("div", scale, build.constant(256 ** (self._format.words - 1)))

    def _shortened(self, build: Builder, x: SSAValue, bits: int) -> SSAValue:
        """The nearest number of `bits` bits, by Veltkamp's splitting."""
        wide = build.map("mul", x, build.constant(2 ** (_SIGNIFICAND[self._arith] - bits) + 1))
        return build.map("sub", wide, build.map("sub", wide, x))

    def _values(self, largest: SSAValue) -> NestOp:
        build = Builder(Block(), self._origin)
        scale = self._scale(build, largest)
        by_block = Subscripts((self._blocks, self._rows), self._blocks)
        steps = build.map("div", self._split(build), scale, subscripts=by_block)
        # A sum of this size has no bits for a fraction, so it rounds to the even integer.
        shift = build.constant(3 * 2 ** (_SIGNIFICAND[self._arith] - 2))
        codes = build.map("sub", build.map("add", steps, shift), shift)
        values = build.map("mul", codes, scale, subscripts=by_block)
        merge = f"{self._blocks}->{self._whole}"
        return self._nest(build, build.op(ReshapeOp, [values], merge, tensor_of(self._source)))


def _asked(graph: Graph, shim: Shim) -> Iterator[tuple[Nest, int, Read, Activations]]:
    for nest in (nest for group in graph.groups() for nest in group.nests):
        product = nest.pieces[0].value
        if nest.kind == "contract" and isinstance(product, Call) and not nest.grouped_weights:
            for operand, factor in enumerate(map(read_behind, product.arguments)):
                if factor is None or not is_activation(factor.source):
                    continue
                format = shim.activation(nest, operand, graph)
                checked(shim, "activation", format, Activations | None, "Activations or None")
                if format is not None:
                    yield nest, operand, factor, format


def _blocked_axis(shim: Shim, nest: Nest, factor: Read, format: Activations) -> int:
    """Blocks lie along the innermost axis that the contraction sums over."""

    def failure(code: str, why: str) -> PreskError:
        message = f"the chip `{shim.name()}` reads this factor as {format.format}, but {why}"
        return error(code, message, span_of(nest.op.root), "refused")

    contract = shim.numerics()
    if contract is not None and contract.activations != format:
        raise failure("E7008", "its contract does not declare that")
    summed = list(nest.reduction.over) if nest.reduction else []
    axis = lane_axis(factor.indices, summed[-1]) if summed else None
    length = None if axis is None else tensor_of(factor.source).lengths[axis].constant
    if axis is None or length is None or length % format.block:
        raise failure("E7005", f"the summed axis is no fixed number of blocks of {format.block}")
    return axis


def _redirect(nest: NestOp, operand: int, old: SSAValue, new: SSAValue) -> None:
    """Copies the views between `old` and one factor, since the other factor may share them."""

    def moved(value: SSAValue) -> SSAValue:
        view = value.owner
        if not isinstance(view, TensorOp) or view.parent is not nest.block:
            return new if value is old else value
        copy = view.rebuilt([moved(each) for each in view.operands])
        return Builder.replacing(nest.root).insert(copy).result

    nest.root.operands[operand] = moved(nest.root.operands[operand])
    for op in reversed(list(nest.block.ops)):
        if op.results and not op.results[0].first_use:
            nest.block.erase_op(op)


def quantize_activations(graph: Graph, shim: Shim) -> tuple[Graph, Rule]:
    """The graph with its quantizers, and the rule that joins each to its producer."""
    block, made = graph.block, dict[tuple[SSAValue, int, Activations], list[NestOp]]()
    inner: dict[Group | None, list[NestOp]] = {}
    for nest, operand, factor, format in list(_asked(graph, shim)):
        key = source, axis, _ = factor.source, _blocked_axis(shim, nest, factor, format), format
        if key not in made:
            made[key] = _Quantizer(source, axis, format, nest.op).nests
            if isinstance(maker := source.owner, Operation) and maker.parent is block:
                block.insert_ops_after(made[key], maker)
            else:
                block.insert_ops_before(made[key], next(iter(block.ops)))
        if (home := graph.group_of(source)) is graph.group_of(nest.op.result):
            inner.setdefault(home, []).extend(made[key])
        _redirect(nest.op, operand, source, made[key][-1].result)
    if made:
        graph = _regrouped(graph, shim, inner)
    quantizers = {nests[0].result: (source, nests) for (source, *_), nests in made.items()}

    def find(graph: Graph, group: Group) -> Iterator[Group]:
        if not group.parts and (found := quantizers.get(group.nests[0].op.result)):
            source, nests = found
            pair = [graph.group_of(value) for value in (source, *(n.result for n in nests))]
            if pair[0] is not None:
                yield graph.join(QUANTIZING, filter(None, pair))

    return graph, Rule(QUANTIZING, (QUANTIZING,), find)


def _regrouped(old: Graph, shim: Shim, inner: dict[Group | None, list[NestOp]]) -> Graph:
    """The old groups, each with the quantizers that stand between its own nests."""
    graph = Graph(old.block)
    for group in old.groups():
        members = [*(nest.op for nest in group.nests), *inner.get(group, ())]
        whole = graph.join(group.kind, filter(None, (graph.group_of(n.result) for n in members)))
        if group.parts and graph.is_legal(whole) and allows(shim, whole, graph) == Native():
            graph.commit(whole)
    return graph
