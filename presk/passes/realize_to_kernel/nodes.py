"""Records with each launch what the realization states of its nests."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cache

from xdsl.ir import SSAValue

from presk.analysis.flow import Flow
from presk.analysis.kernel_formats import argument_of, is_narrow
from presk.analysis.nests import Nest, read_behind
from presk.analysis.nodes import is_weights, op_name
from presk.dialects.core.index_form import Call, Expr, Read
from presk.dialects.core.types import tensor_of
from presk.dialects.kernel.nodes import Node, Operand
from presk.dialects.realize import (
    ROUND,
    GroupOp,
    RoundOp,
    Storage,
    format_of,
    maker_of,
    quantizer_of,
)
from presk.dialects.syntax import origin_of
from presk.numerics.formats import holds, parse_format
from presk.numerics.scalars import SCALARS
from presk.passes.realize_to_kernel.grouped import GroupedPlace
from presk.passes.realize_to_kernel.places import Place


def _stored_factor(nest: Nest) -> SSAValue | None:
    """The weights; else the second factor, as keys and values are."""
    product = nest.pieces[0].value
    if nest.kind != "contract" or not isinstance(product, Call):
        return None
    sources = [read.source for read in map(read_behind, reversed(product.arguments)) if read]
    return max(sources, key=is_weights, default=None)


def _format(value: SSAValue, place: Place) -> str:
    if (kind := tensor_of(value).kind) != "real":
        return "i32" if kind == "idx" else "none"
    if isinstance(place, GroupedPlace):
        return f"int{max(place.how.widths)}/g{place.how.group}"
    if quantizer := quantizer_of(value):
        return quantizer.format
    if isinstance(maker := maker_of(value), Storage):
        is_integer = maker.over is not None
        return f"{maker.values.partition('/')[0]}/channel" if is_integer else maker.format
    # A result, or what a loop carries, lies in a buffer that may be wider than it needs.
    is_enough = holds(parse_format(place.format), maker.pipeline.data.storage)
    return place.format if is_enough else format_of(value)


def _ways(nest: Nest) -> set[tuple[SSAValue, int]]:
    """Each tensor whose values reach the result, with the narrow roundings on one way there."""

    @cache
    def behind(value: Expr) -> set[tuple[SSAValue, int]]:
        if isinstance(value, Read):
            return {(value.source, 0)} if tensor_of(value.source).kind == "real" else set()
        if not isinstance(value, Call):
            return set()
        if (row := SCALARS.get(value.function)) and row.result == "mask":
            return set()
        to = value.function.removeprefix(ROUND).partition(":")[0]
        own = value.function.startswith(ROUND) and is_narrow(parse_format(to))
        return {(source, n + own) for each in value.arguments for source, n in behind(each)}

    return {way for piece in nest.pieces for way in behind(piece.value)}


def describe(flow: Flow, nest: Nest, first: int, places: Mapping[Hashable, Place]) -> Node | None:
    """None for a nest that neither reads nor makes reals."""

    def operand(value: SSAValue) -> Operand:
        return argument_of(places[value].pointer).index, _format(value, places[value])

    sources = dict.fromkeys(read.source for read in nest.reads)
    reals = [value for value in sources if tensor_of(value).kind == "real"]
    if not reals and tensor_of(nest.op.result).kind != "real":
        return None
    group, factor = nest.op.parent_op(), _stored_factor(nest)
    assert isinstance(group, GroupOp)
    is_scores = group.kind.data == "attention" and flow.attention(group)[:1] == [nest]
    ways = {(operand(source)[0], n) for source, n in _ways(nest) if source in places}
    return Node(
        group.kind.data,
        flow.key(nest),
        "scores" if is_scores else "linear" if nest.kind == "contract" else op_name(nest),
        nest.op.pipeline.data,
        first,
        operand(nest.op.result),
        tuple(operand(value) for value in reals if value in places and value is not factor),
        (operand(factor),) if factor in places and factor else (),
        tuple({op.to.data: None for op in nest.op.block.ops if isinstance(op, RoundOp)}),
        origin_of(nest.op.root),
        tuple(sorted(ways)) if any(count for _, count in ways) else (),
    )
