"""What fusion, layout and lowering need to know about a nest, read from its index form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import SSAValue

from presk.analysis.forms import compose, support_bounds, unwrapped
from presk.dialects.core.index_form import (
    Call,
    Expr,
    Index,
    Piece,
    Position,
    Read,
    Reduction,
    variables,
    walk,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import ROUND, NestOp, quantizer_of
from presk.numerics.pipeline import Pipeline
from presk.support.dims import ONE, Dim

SHORT_ROW = 64
"""Terms of a reduction that can each be written out."""
FEW_ROWS = 4
"""So few do not repay a copy of the matrix that they meet."""


class Nest:
    """A nest's composed form. It reads only values from outside the nest."""

    def __init__(self, op: NestOp) -> None:
        self.op = op
        self.pieces = compose(op.root, lambda producer: producer.parent is op.block)
        self.reduction = self.pieces[0].reduction
        self.kind = "map" if self.reduction is None else self.reduction.kind

    @cached_property
    def domain(self) -> dict[str, Dim]:
        """The variables that all pieces loop over, each point of which writes its own elements."""
        first, *others = (piece.domain for piece in self.pieces)
        return {v: extent for v, extent in first.items() if all(v in other for other in others)}

    @cached_property
    def reads(self) -> list[Read]:
        return [read for piece in self.pieces for read in piece.reads()]

    def reads_of(self, value: SSAValue) -> list[Read]:
        return [read for read in self.reads if read.source is value]

    @cached_property
    def written(self) -> tuple[str | None, ...]:
        """For each axis of the result, the variable of `domain` that is its index, if any is."""
        indices = (index.variable for index in self.pieces[0].write)
        return tuple(variable if variable in self.domain else None for variable in indices)

    @cached_property
    def is_product(self) -> bool:
        """Whether it is a product with a matrix. Rows that meet only each other make none."""
        piece = self.pieces[0]
        return self.kind == "contract" and any(Product.along(piece, v) for v in self.domain)

    @cached_property
    def sums_columns(self) -> bool:
        return sums_columns(self.pieces[0], self.op.pipeline.data)

    @cached_property
    def dots_rows(self) -> bool:
        return dots_rows(self.pieces[0], self.op.pipeline.data)

    @cached_property
    def grouped_weights(self) -> Read | None:
        """If it is an integer product: the factor beside the quantized activations."""
        value = self.pieces[0].value
        if self.kind != "contract" or not isinstance(value, Call):
            return None
        reads = [factor for factor in value.arguments if isinstance(factor, Read)]
        plain = [read for read in reads if quantizer_of(read.source) is None]
        return plain[0] if len(plain) < len(reads) else None

    @property
    def writes_at_indices(self) -> bool:
        return any(not isinstance(t, str) for i in self.pieces[0].write for t, _ in i.terms)


def lane_axis(indices: Sequence[Index], variable: str, alignment: int = 1) -> int | None:
    """The one axis that `variable` steps along, from a multiple of `alignment`, if it has one.

    A ring is a multiple of any alignment long, so it wraps around between vectors.
    """
    indices = list(map(unwrapped, indices))
    moved = [n for n, index in enumerate(indices) if variable in variables(Position(index))]
    if len(moved) != 1:
        return None
    start = indices[moved[0]] + Index.of(variable) * -ONE
    if variable in variables(Position(start)):
        return None
    steps = (start.offset, *(coefficient for _, coefficient in start.terms))
    aligned = alignment == 1 or all(
        d.constant is not None and not d.constant % alignment for d in steps
    )
    return moved[0] if aligned else None


def read_behind(factor: Expr) -> Read | None:
    """The read that a factor is, but for roundings."""
    while isinstance(factor, Call) and factor.function.startswith(ROUND):
        (factor,) = factor.arguments
    return factor if isinstance(factor, Read) else None


def runs_along(factor: Expr, variable: str) -> bool:
    """Whether `variable` steps along the last axis of what `factor` reads."""
    read = read_behind(factor)
    return read is not None and lane_axis(read.indices, variable) == len(read.indices) - 1


def sums_columns(piece: Piece, pipeline: Pipeline) -> bool:
    """Whether it is a long sum or maximum whose results, not its terms, are neighbours."""
    reduction, last = piece.reduction, piece.write[-1].variable if piece.write else None
    if not reduction or reduction.kind not in ("sum", "max", "greatest") or reduction.support:
        return False
    terms = math.prod(length.constant or SHORT_ROW + 1 for length in reduction.over.values())
    if last is None or terms <= SHORT_ROW or reduction.in_blocks or not pipeline.is_plain:
        return False
    reads = [read for read in piece.reads() if variables(read) > {last}]
    return bool(reads) and all(runs_along(read, last) for read in reads)


def dots_rows(piece: Piece, pipeline: Pipeline) -> bool:
    """Whether it is a plain contraction along one long last axis of both its factors."""
    reduction, value = piece.reduction, piece.value
    if not reduction or reduction.kind != "contract" or reduction.support:
        return False
    if len(reduction.over) != 1 or not pipeline.is_plain or not isinstance(value, Call):
        return False
    ((summed, length),) = reduction.over.items()
    is_shared = len({frozenset(variables(factor)) for factor in value.arguments}) > 1
    least = SHORT_ROW // 2 if is_shared else SHORT_ROW + 1
    return (length.constant or least * is_shared) >= least and all(
        runs_along(factor, summed) for factor in value.arguments
    )


@dataclass(frozen=True)
class Product:
    """A contraction as a batch of matrix products: rows of `left` by panels of `right`."""

    piece: Piece
    reduction: Reduction
    left: Expr
    right: Expr
    lanes: str
    rows: tuple[str, ...]
    """The variables along which `right` stays the same."""
    runs: str | None
    """One of `rows` on which `right` depends, though only through the indices `keys`."""
    keys: tuple[Expr, ...]

    @property
    def batch(self) -> list[str]:
        return [v for v in self.piece.domain if v != self.lanes and v not in self.rows]

    @property
    def is_routed(self) -> bool:
        """Whether its one key depends on further rows than `runs`."""
        return any(len(variables(key)) > 1 for key in self.keys)

    @property
    def matrices(self) -> Dim | None:
        """How many matrices the rows choose among, if one stored index does."""
        match self.keys:
            case (Read(source=source),):
                return tensor_of(source).bound
        return None

    @property
    def has_columns_for_rows(self) -> bool:
        """Whether the left factor is transposed, as in the gradient of weights."""
        return len(self.rows) == 1 and runs_along(self.left, self.rows[0])

    def can_be_copied(self, nest: Nest) -> bool:
        """Whether tiles of its factors can be copied into plain matrices."""
        is_plain = nest.op.pipeline.data.is_plain and not nest.grouped_weights
        if not is_plain or self.runs or self.reduction.support is not None:
            return False
        if any(extent.constant == 0 for extent in self.piece.extents.values()):
            return False
        tiled = nest.op.schedule.data.tiled
        is_cut = all(v in tiled or extent.constant for v, extent in nest.domain.items())
        return is_cut and all(v or not i.terms for v, i in zip(nest.written, self.piece.write))

    def streams(self, pipeline: Pipeline) -> bool:
        """Whether a few rows can meet `right` as it lies, in long rows."""
        over, read = self.reduction.over, read_behind(self.right)
        if len(over) != 1 or self.reduction.support is not None or not pipeline.is_plain:
            return False
        is_long = (self.piece.domain[self.lanes].constant or SHORT_ROW) >= SHORT_ROW
        return is_long and read is not None and runs_along(read, self.lanes)

    def may_have_few_rows(self) -> bool:
        lengths = (self.piece.domain[variable].constant or 1 for variable in self.rows)
        return bool(self.runs) or math.prod(lengths) <= FEW_ROWS

    def takes_chains(self, pipeline: Pipeline) -> bool:
        """Whether it can run a chain at a time, with the running sums in its result."""
        over, support = self.reduction.over, self.reduction.support
        if self.runs or not self.rows or not pipeline.is_plain:
            return False
        if support is None:
            return len(over) == 1 or (bool(over) and self.has_columns_for_rows)
        if len(over) != 1 or len(self.rows) != 1:
            return False
        start, end, is_exact = support_bounds(support, *over)
        if not is_exact or (start and end) or not (bound := start or end):
            return False
        # Then the first and the last of some rows have the least and the greatest bound.
        return all(isinstance(term, str) for term, _ in bound.terms)

    @staticmethod
    def along(piece: Piece, lanes: str) -> Product | None:
        """None unless exactly one factor depends on `lanes`, and the support does not."""
        assert isinstance(piece.value, Call) and piece.reduction is not None
        left, right = sorted(piece.value.arguments, key=lambda factor: lanes in variables(factor))
        support = piece.reduction.support
        if lanes in variables(left) or (support is not None and lanes in variables(support)):
            return None
        if lanes not in (used := variables(right)) or lanes not in piece.domain:
            return None
        read = read_behind(right)
        terms = [t for i in read.indices for t, _ in unwrapped(i).terms] if read else []
        runs, keys = None, ()
        for variable in piece.domain:
            own = tuple(t for t in terms if not isinstance(t, str) and variable in variables(t))
            looked_up = variable != lanes and own and variable not in terms
            if looked_up and all(variables(key) == {variable} for key in own):
                runs, keys = variable, own
                break
        rows = [*filter(None, [runs]), *(v for v in piece.domain if v not in used)]
        lookups = tuple({t for t in terms if not isinstance(t, str)})
        routed = variables(lookups[0]) if len(lookups) == 1 else set[str]()
        if len(routed) > 1 and routed <= set(piece.domain) - {lanes, *terms}:
            rows = [v for v in piece.domain if v in routed or v not in used]
            runs, keys = next(v for v in rows if v in routed), lookups
        return Product(piece, piece.reduction, left, right, lanes, tuple(rows), runs, keys)


def factor_sources(nest: Nest) -> set[SSAValue]:
    return {node.source for node in walk(nest.pieces[0].value) if isinstance(node, Read)}
