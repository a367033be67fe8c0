"""Propagates a first-order bound on a realization's error, on the magnitudes of an envelope."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction

from xdsl.ir import Block, SSAValue

from presk.analysis.formats import VIEWS, is_real
from presk.dialects.core.base import TensorOp
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.elementwise import MapOp, RealOp
from presk.dialects.core.indexing import GatherOp, ScatterOp
from presk.dialects.core.reductions import (
    ContractOp,
    CrossEntropyOp,
    ExtremeOp,
    MeanOp,
    SoftmaxOp,
    SumOp,
)
from presk.dialects.core.structure import Argument, FoldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import ConcatOp
from presk.dialects.core.windows import PadOp
from presk.dialects.syntax import site_of, within_of
from presk.interp.evaluate import name_of
from presk.numerics.conversions import rounded_exactly
from presk.numerics.formats import F32, F64, Affine, Float, Format, Integer, holds, join
from presk.numerics.pipeline import CHAIN, Order
from presk.numerics.realization import Quantizer, Realization
from presk.numerics.scalars import SCALARS
from presk.passes.core.round import attends
from presk.support.diagnostics import UsageError
from presk.tune.precision.calibrate import SUMS
from presk.tune.precision.envelope import HUGE, Envelope, Measured, Terms
from presk.tune.precision.subject import Subject
from presk.tune.precision.values import CONSTANTS, names_of, nest_of, terms_of

MODELS = ("k", "normwise", "cond", "rss")
"""How the errors of a sum's terms add up. The last is an estimate and no bound."""

_EXP, _LOG = SCALARS["exp"].roundings, SCALARS["log"].roundings
_LANES = 16
_COVERED = (
    *("default", "order", "fma", "storage", "functions", "arith", "product", "accum"),
    *("params", "quant", "scaled", "cache", "layout"),
)


@dataclass(frozen=True)
class Value:
    seen: Measured
    error: float = 0.0
    format: Format | None = None
    """Holds the value as computed; None if none is known to."""
    code: int = 0
    """If it is an integer times a scale, the largest such integer."""
    is_constant: bool = False

    @property
    def size(self) -> float:
        return self.seen.largest

    @property
    def relative(self) -> float:
        return _over(self.error, self.size)


_IN_DOUBT = Value(Measured(1), 1)
"""Of an index or a mask that a comparison of inexact reals has made."""


@dataclass(frozen=True)
class Bound:
    error: float
    sites: dict[str, float]
    """The largest error at each site, in the order of the run."""


def _times(*factors: float) -> float:
    """0 · ∞ is 0: an exact zero has no error, whatever it is multiplied by."""
    return math.prod(factors) if all(factors) else 0.0


def _over(error: float, size: float | None) -> float:
    return error and (error / size if size else math.inf)


def rounding_error(format: Format, seen: Measured) -> float:
    """The most that one rounding to `format` moves a value of this size."""
    size = seen.largest
    if size >= HUGE:
        return math.inf
    if isinstance(format, Float):
        if size > format.largest and format.overflow != "saturate":
            return math.inf
        error = max(math.ldexp(size, -format.precision), min(size, format.least / 2))
        return max(error, size - format.largest)
    codes, zero = (format.codes, format.zero) if isinstance(format, Affine) else (format, 0)
    step = _least(format)
    slack = math.ldexp(size, -22) * (isinstance(format, Affine) and format.quotient == "f32")
    low, high = seen.range or (-size, size)
    beyond = max((codes.low - zero) * step - low, high - (codes.high - zero) * step)
    if beyond > step / 2 and not codes.saturates:
        return math.inf
    return max(min(size, step / 2) + slack, beyond)


def _least(format: Format) -> float:
    if isinstance(format, Integer):
        return math.ldexp(1, -format.fraction)
    return format.least if isinstance(format, Float) else format.scale


def _rounded(value: Value, format: Format) -> Value:
    if value.format is not None and holds(format, value.format):
        return value
    code = 0
    if isinstance(format, Affine):
        code = max(format.codes.high - format.zero, format.zero - format.codes.low)
    return Value(value.seen, value.error + rounding_error(format, value.seen), format, code)


def _quotient(z: Measured, x: Value, y: Value) -> float:
    if not (floor := y.seen.least):
        return math.inf
    absolute = _over(x.error + _times(z.largest, y.error), floor)
    return min(absolute, _times(z.largest or math.inf, x.relative + y.relative))


def _root(z: Measured, x: Value) -> float:
    absolute = _over(x.error, 2 * math.sqrt(x.seen.least or 0))
    return min(absolute, _times(z.largest or math.inf, x.relative / 2))


_CARRIED: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("add", "sub"), lambda z, x, y: x.error + y.error),
    "mul": lambda z, x, y: _times(x.size, y.error) + _times(y.size, x.error),
    "div": _quotient,
    "sqrt": _root,
    "exp": lambda z, x: _times(z.largest, x.error),
    "log": lambda z, x: x.relative,
}
"""The error carried into the result, for each row of the scalar table that has no `steepest`."""


def additions(order: Order, terms: int, contraction: bool, one_axis: bool = True) -> int:
    """The most rounded additions that one term of a sum goes through."""
    size, count = order.size, terms - 1
    if not contraction:
        count = -(-terms // _LANES) + 3 if order.kind == "standard" else count
    elif order.kind in ("standard", "chunked"):
        size = size or CHAIN
        count = (size - 1) + (-(-terms // size) - 1)
    elif order.kind == "interleaved" and one_axis and terms % size == 0:
        count = terms // size + size - 2
    return max(min(count, terms - 1), 0)


def _unbounded(what: str) -> UsageError:
    return UsageError(f"no bound is derived for {what}; presk verify measures the error")


def require_covered(realization: Realization) -> None:
    """Refuses the keys that the bound does not model."""
    realization.require_scales()
    plain = Realization(realization.default)
    for name in (each.name for each in fields(realization) if each.name not in _COVERED):
        if getattr(realization, name) != getattr(plain, name):
            raise _unbounded(f"a realization's `{name}`")
    for path, how in realization.quant.items():
        if type(how) is not Quantizer:
            raise _unbounded(f"the grouped weights of `{path}`")


def propagate(subject: Subject, envelope: Envelope, realization: Realization, model: str) -> Bound:
    """Each call and each layer has errors of its own; only the magnitudes are by site."""
    require_covered(realization)
    return _Propagation(subject, envelope, realization, model).run()


class _Propagation:
    def __init__(
        self, subject: Subject, envelope: Envelope, realization: Realization, model: str
    ) -> None:
        self._function, self._dims = subject.function, subject.dims
        self._envelope, self._realization, self._model = envelope, realization, model
        self._names = names_of(subject.function)
        self._values: dict[SSAValue, Value] = {}
        self._sites: dict[str, float] = {}
        reals = (a.name for v, a in self._function.arguments.items() if is_real(v))
        realization.require_parameters(subject.signature.entry, reals)

    def run(self) -> Bound:
        given = self._function.arguments.items()
        self._values = {v: self._argument(argument) for v, argument in given if is_real(v)}
        found = zip(self._block(self._function.block), yielded(self._function.block))
        results = [value.error for value, result in found if value and is_real(result)]
        if not results:
            raise UsageError(f"the result of `{self._function.entry.data}` holds no real number")
        return Bound(max(results), self._sites)

    def _argument(self, argument: Argument) -> Value:
        seen, how = self._envelope[argument.name], self._realization.at_rest(argument.name)
        if argument.role == "number":
            return Value(seen, format=F64, is_constant=True)
        if not isinstance(how, Quantizer):
            return _rounded(Value(seen, format=F64), how or self._realization.default)
        top = 2 ** (how.bits - 1) - 1
        step = seen.largest / top * (2 if how.scheme == "pow2" else 1)
        return Value(seen, step / 2 + 2 * rounding_error(F32, seen), F32, top)

    def _block(self, block: Block) -> list[Value | None]:
        for op in block.ops:
            if isinstance(op, FoldOp):
                self._fold(op)
            elif isinstance(op, TensorOp) and is_real(op.result):
                value = self._op(op)
                if jump := self._jump(op):
                    value = replace(value, error=value.error + jump)
                self._values[op.result] = value
                if not value.is_constant:
                    self._sites[site_of(op)] = max(self._sites.get(site_of(op), 0), value.error)
            elif self._model != "rss" and any(
                x and x.error for x in map(self._values.get, op.operands)
            ):
                self._values.update(dict.fromkeys(op.results, _IN_DOUBT))
        found = map(self._values.get, yielded(block))
        return [value and self._as_result(value) for value in found]

    def _jump(self, op: TensorOp) -> float:
        """How far the result moves if an index or a mask that was chosen by reals is another."""
        if not any(not is_real(x) and x in self._values for x in op.operands):
            return 0
        sizes = [self._values[x].size for x in op.operands if is_real(x)]
        if isinstance(op, RealOp):
            return max(float(tensor_of(op.operands[0]).bound.evaluate(self._dims)), 1)
        if isinstance(op, MapOp | GatherOp):
            return sizes[0] + sizes[-1]
        # A sum's support only repeats the mask of its terms, which have jumped already.
        return 0 if isinstance(op, SumOp | ContractOp) else math.inf

    def _as_result(self, value: Value) -> Value:
        """A constant is stored by its own site, which is at worst the narrowest."""
        if not value.is_constant:
            return value
        realization = self._realization
        named = (*realization.storage.values(), *realization.functions.values())
        error = max(rounding_error(format, value.seen) for format in (realization.default, *named))
        return Value(value.seen, error)

    def _fold(self, fold: FoldOp) -> None:
        operands = [
            value and self._as_result(value) for value in map(self._values.get, fold.operands)
        ]
        count, stacks = len(fold.initial), [None] * (len(fold.results) - len(fold.initial))
        for _ in range(int(fold.length.evaluate(self._dims))):
            self._values.update((a, value) for a, value in zip(fold.block.args, operands) if value)
            results = self._block(fold.block)
            operands[:count] = results[:count]
            stacks = [_worse(old, new) for old, new in zip(stacks, results[count:])]
        for result, value in zip(fold.results, [*operands[:count], *stacks]):
            if value or is_real(result):
                self._values[result] = value or Value(Measured(0))

    def _op(self, op: TensorOp) -> Value:
        realization, nest = self._realization, nest_of(op)
        seen = self._envelope[self._names[op.result]]
        if isinstance(op, CONSTANTS):
            return Value(seen, is_constant=True)
        storage = realization.named_storage(nest) or realization.default
        sources = list(filter(is_real, op.operands))
        if isinstance(op, VIEWS) and not (
            nest in realization.storage or nest in realization.scaled
        ):
            # Errors keep their size in a slice, so the whole's magnitude must stay with them.
            return self._values[sources[0]]
        if isinstance(op, (*VIEWS, GatherOp, ConcatOp, PadOp)):
            given = [self._values[source] for source in sources]
            given = [_rounded(x, storage) if x.is_constant or within_of(op) else x for x in given]
            value = replace(_worse(given[0], given[-1]) or given[0], seen=seen)
        else:
            arith = realization.arith_of(nest, storage)
            given = [self._operand(op, source, storage, arith) for source in sources]
            if realization.cache and attends(op) and not self._multiplies_codes(op):
                kept = _rounded(self._values[sources[1]], realization.cache)
                given[1] = _rounded(_rounded(kept, storage), arith)
            value = self._computed(op, seen, given, arith)
        return value if within_of(op) else _rounded(value, realization.scaled.get(nest) or storage)

    def _operand(self, op: TensorOp, source: SSAValue, storage: Float, arith: Format) -> Value:
        value, maker = self._values[source], source.owner
        if self._multiplies_codes(op):
            return value
        is_inside = isinstance(maker, TensorOp) and within_of(maker) == nest_of(op)
        is_lost = not storage.least / 2 < value.size <= storage.largest
        if value.is_constant and isinstance(op, MapOp) and is_lost:
            return _rounded(value, arith)
        return _rounded(
            value if is_inside and not value.is_constant else _rounded(value, storage), arith
        )

    def _multiplies_codes(self, op: TensorOp) -> bool:
        product = self._realization.product.get(nest_of(op))
        if not (isinstance(op, ContractOp) and isinstance(product, Integer)) or product.fraction:
            return False
        return all(self._values[factor].code for factor in op.operands[:2])

    def _computed(self, op: TensorOp, seen: Measured, given: list[Value], arith: Format) -> Value:
        once = rounding_error(arith, seen)
        if isinstance(op, SUMS):
            return self._sum(op, seen, given, arith)
        if isinstance(op, SoftmaxOp | CrossEntropyOp):
            return Value(seen, self._exponentials(op, seen, given[0], arith), arith)
        if isinstance(op, RealOp | DropoutMaskOp):
            return Value(seen, once, arith)
        row = SCALARS.get("max" if isinstance(op, ExtremeOp) else name_of(op))
        if row is not None and row.steepest is not None:
            carried = row.steepest * max(x.error for x in given)
        elif row is not None and row.name in _CARRIED:
            carried = _CARRIED[row.name](seen, *given)
        else:
            raise _unbounded(f"`{name_of(op)}`, at {site_of(op)}")
        return Value(seen, carried + _times(row.roundings, once), arith)

    def _accumulator(self, op: TensorOp, arith: Format) -> tuple[Format, float]:
        """Its format, and how many of its roundings count."""
        count = additions(
            self._realization.order,
            terms_of(op, self._dims),
            isinstance(op, ContractOp),
            len(op.labels.consumed) == 1,
        )
        accum = self._realization.accum.get(nest_of(op), arith)
        if isinstance(accum, Integer) or isinstance(op, ScatterOp):
            count = terms_of(op, self._dims)
        elif not holds(accum, arith):
            count += 1
        return accum, math.sqrt(count) if self._model == "rss" else count

    def _exponentials(self, op: TensorOp, seen: Measured, x: Value, arith: Format) -> float:
        accum, count = self._accumulator(op, arith)
        terms, one = terms_of(op, self._dims), Measured(1)
        shifted = rounding_error(arith, Measured(2 * x.size))
        # The sum lies between 1 and the number of terms, and must fit at either end.
        total = max(
            rounding_error(accum, one), rounding_error(accum, Measured(terms)) / max(terms, 1)
        )
        relative = _times(count, total) + (2 * _EXP + 2) * rounding_error(arith, one)
        if isinstance(op, SoftmaxOp):
            return 2 * x.error + _times(seen.largest, relative + 2 * shifted)
        logarithm = _LOG * rounding_error(arith, Measured(math.log(max(terms, 1))))
        return 2 * (x.error + shifted) + relative + logarithm + rounding_error(arith, seen)

    def _sum(self, op: TensorOp, seen: Measured, given: list[Value], arith: Format) -> Value:
        terms, count = seen.terms, terms_of(op, self._dims)
        assert terms is not None
        share = max(count, 1) if isinstance(op, MeanOp) else 1
        carried = self._carried(terms, given, count / share)
        accum, roundings = self._accumulator(op, arith)
        product = self._realization.product.get(nest_of(op))
        if self._multiplies_codes(op):
            code = given[0].code * given[1].code
            assert isinstance(product, Integer)
            room = accum.high >> accum.fraction if isinstance(accum, Integer) else 0
            fits = product.signed and code <= product.high and code * count <= room
            return Value(seen, carried + 4 * rounding_error(F64, seen) if fits else math.inf)
        size = terms.rss if self._model == "rss" else terms.abs
        partial = Measured(max(size, seen.largest) * share)
        own = _times(roundings, rounding_error(accum, partial)) / share
        if isinstance(op, ContractOp):
            format = product or arith
            own += rounding_error(format, Measured(size)) + count * _least(format) / 2
        elif isinstance(op, MeanOp):
            # The count is a constant, and so is rounded to the storage format.
            storage = self._realization.named_storage(nest_of(op)) or self._realization.default
            inexact = rounded_exactly(Fraction(count), storage) != count
            own += rounding_error(arith, partial) / share + rounding_error(arith, seen)
            own += _times(inexact, len(op.labels.consumed), rounding_error(storage, seen))
        return Value(seen, carried + own, join(accum, arith))

    def _carried(self, terms: Terms, given: Sequence[Value], count: float) -> float:
        if self._model == "k":
            others = [x.size for x in reversed(given)] if len(given) == 2 else [1]
            return sum(_times(count, x.error, other) for x, other in zip(given, others))
        norms = (*terms.norms, max(terms.norms))
        size = terms.rss if self._model == "rss" else terms.abs
        return sum(
            _times(x.relative, size)
            if self._model != "normwise" and x.size
            else _times(x.error, norm)
            for x, norm in zip(given, norms)
        )


def _worse(first: Value | None, second: Value | None) -> Value | None:
    """Of a tensor that holds both."""
    if first is None or second is None or first is second:
        return first or second
    format = first.format and second.format and join(first.format, second.format)
    return Value(
        max(first.seen, second.seen, key=lambda x: x.largest),
        max(first.error, second.error),
        format,
    )
