"""The work and traffic of each nest, from its index form, and its share of its launch's time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from presk.analysis.costs import predict
from presk.analysis.nests import Nest
from presk.dialects.core.index_form import Call, variables, walk
from presk.dialects.core.structure import FoldOp, FunctionOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp, argument_behind, format_of, quantizer_of
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.profiles import Profile
from presk.support.dims import Dim

_SLOWER = 5
"""Than an operation of a product, another counts so many times when a launch's time is shared."""


@dataclass(frozen=True)
class Cost:
    """Of a nest, over all the turns of the loops around it."""

    nest: Nest
    work: int
    traffic: int
    """The bytes that it reads from outside its group, unless an earlier nest has, and stores."""
    terms: Mapping[str, float]

    @property
    def microseconds(self) -> float:
        return sum(self.terms.values())


def count(lengths: Mapping[str, Dim] | tuple[Dim, ...]) -> int:
    each = lengths.values() if isinstance(lengths, Mapping) else lengths
    return math.prod(int(length.evaluate({})) for length in each)


def turns(op: Operation) -> int:
    if (outer := op.parent_op()) is None:
        return 1
    return turns(outer) * (count((outer.length,)) if isinstance(outer, FoldOp) else 1)


def argument_name(value: SSAValue) -> str | None:
    if (behind := argument_behind(value)) is None:
        return None
    function = behind[0].owner.parent_op()
    return function.arguments[behind[0]].name if isinstance(function, FunctionOp) else None


def _bytes(value: SSAValue, arguments: Mapping[str, int]) -> int:
    elements = count(tensor_of(value).lengths)
    if (behind := argument_behind(value)) and (name := argument_name(value) or "") in arguments:
        return arguments[name] * elements // max(count(tensor_of(behind[0]).lengths), 1)
    if quantizer := quantizer_of(value):
        return elements * quantizer.bits // 8
    return elements * STORAGE_BYTES[format_of(value)]


def _work(nest: Nest) -> int:
    if nest.kind == "contract":
        return 2 * count(nest.pieces[0].extents)
    return sum(
        count(piece.extents)
        * (sum(isinstance(node, Call) for node in walk(piece.value)) + bool(piece.reduction))
        for piece in nest.pieces
    )


def costs_of(group: GroupOp, arguments: Mapping[str, int], profile: Profile) -> list[Cost]:
    """`arguments` has the bytes in which each is stored."""
    nests, runs, amounts = list(map(Nest, group.nests)), turns(group), list[tuple[int, int]]()
    seen: set[SSAValue] = {nest.op.result for nest in nests}
    for nest in nests:
        touched = defaultdict[SSAValue, int](int)
        for piece in nest.pieces:
            for read in (read for read in piece.reads() if read.source not in seen):
                used = variables(read)
                touched[read.source] += count({v: n for v, n in piece.extents.items() if v in used})
        seen.update(touched)
        traffic = _bytes(nest.op.result, arguments) * (nest.op.result in yielded(group.block))
        for value, points in touched.items():
            elements = max(count(tensor_of(value).lengths), 1)
            traffic += _bytes(value, arguments) * min(points, elements) // elements
        amounts.append((_work(nest) * runs, traffic * runs))
    weights = [
        profile.roofline(work * (1 if nest.is_product else _SLOWER), traffic) - profile.latency
        for nest, (work, traffic) in zip(nests, amounts)
    ]
    shares = [x / sum(weights) if sum(weights) else 1 / len(nests) for x in weights]
    whole = {name: 1e6 * runs * seconds for name, seconds in predict(group, profile).items()}
    return [
        Cost(nest, work, traffic, {name: term * share for name, term in whole.items() if term})
        for nest, (work, traffic), share in zip(nests, amounts, shares)
    ]
