"""Places the rounding points of a realization, before any pass can move or share an op."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.formats import (
    SUMS,
    VIEWS,
    behind_views,
    drop_exact_rounds,
    is_real,
    moves,
    reduction_kind,
)
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.elementwise import ConstantOp, LengthOp, MapOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import Argument, FoldOp, FunctionOp, functions
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import RoundOp, set_pipeline
from presk.dialects.syntax import origin_of, site_of, span_of, within_of
from presk.io.realizations import read_realization
from presk.numerics.conversions import rounded_exactly
from presk.numerics.formats import BF16, F32, F64, GUARDED, Affine, Float, Format, Integer, holds
from presk.numerics.pipeline import Pipeline
from presk.numerics.realization import Quantizer, Realization, parse_realization
from presk.support.diagnostics import error


def given_format(realization: Realization, argument: Argument) -> Float:
    """What holds a real argument as the host gives it, if it is not packed for `default`."""
    if (at_rest := realization.at_rest(argument.name)) is not None:
        return F32 if isinstance(at_rest, Quantizer) else at_rest
    if argument.role == "number" and not realization.is_uniform:
        return F64
    return F32 if realization.default in (F32, BF16) else F64


def _rounded(build: Builder, value: SSAValue, format: Format, place: str = "") -> SSAValue:
    """A rounding on storing names its `place`, for the failure that an overflow may be."""
    labels, guard = labels_of(tensor_of(value)), place * (format in GUARDED)
    return build.op(RoundOp, [value], Subscripts((labels,), labels), to=str(format), guard=guard)


def _exact(build: Builder, function: str, *operands: SSAValue) -> SSAValue:
    result = build.map(function, *operands)
    set_pipeline(result, Pipeline.of(F64))
    return result


def _literal(value: SSAValue) -> Fraction | None:
    if isinstance(op := behind_views(value).owner, ConstantOp):
        return op.value.data
    is_fixed = isinstance(op, LengthOp) and op.of.data.constant is not None
    return Fraction(op.of.data.offset) if isinstance(op, LengthOp) and is_fixed else None


def attends(op: TensorOp) -> bool:
    """Whether it is a product of two computed matrices, as both of attention's are."""
    if not isinstance(op, ContractOp) or not op.labels.consumed or ".vjp/" in site_of(op):
        return False
    for factor in op.operands[:2]:
        while isinstance((factor := behind_views(factor)).owner, RoundOp):
            factor = factor.owner.operands[0]
        if isinstance(factor.owner.parent_op(), FunctionOp) and isinstance(factor, BlockArgument):
            return False
    first, second = map(set, op.labels.operands[:2])
    return bool(first - second and second - first)


class _Rounding:
    def __init__(self, function: FunctionOp, realization: Realization) -> None:
        self._function, self._realization = function, realization
        self._arguments = function.arguments
        self._interior: dict[SSAValue, str] = {}
        self._masked: dict[str, Float] = {}

    def run(self) -> None:
        ops = list(self._function.body.walk())
        for value, argument in self._arguments.items():
            named = self._realization.at_rest(argument.name) is not None
            if is_real(value) and argument.role != "number" and not named:
                self._enter(value, argument.name)
        for op in ops:
            if isinstance(op, TensorOp):
                self._op(op)
            else:
                self._store_constants(op)
        given = {v: given_format(self._realization, a) for v, a in self._arguments.items()}
        arith = self._realization.arith_of("", self._realization.default)
        drop_exact_rounds(self._function.block, given, arith)

    def _enter(self, value: SSAValue, name: str) -> None:
        """A stack is rounded a layer at a time, so that it stays an operand of its fold."""
        assert isinstance(value, BlockArgument) and value.block.first_op is not None
        uses = list(value.uses)
        build = Builder.replacing(value.block.first_op).at(origin_of(self._function))
        stored = _rounded(build, value, self._realization.default, name)
        for use in uses:
            if isinstance(fold := use.operation, FoldOp) and use.index >= len(fold.initial):
                self._enter(fold.block.args[use.index], name)
            else:
                use.operation.operands[use.index] = stored

    def _storage(self, site: str) -> Float:
        named = self._masked.get(site) or self._realization.named_storage(site)
        return named or self._realization.default

    def _follow_masked(self, mask: DropoutMaskOp) -> None:
        """A dropout's mask and product, unless they are named, are stored as what they mask."""
        product = mask.next_op
        if product is None or mask.result not in product.operands or ".vjp/" in site_of(product):
            return  # a sweep's copy of the mask, whose site is known by now
        maker = behind_views(product.operands[0]).owner
        format = maker.format if isinstance(maker, RoundOp) else None
        for site in {site_of(mask), site_of(product)} - self._realization.storage.keys():
            self._masked.pop(site, None)
            if isinstance(format, Float):
                self._masked[site] = format

    def _is_constant(self, value: SSAValue) -> bool:
        """A literal, a length or a hyperparameter: exact until something reads it."""
        source = behind_views(value)
        if source in self._arguments:
            return self._arguments[source].role == "number"
        return isinstance(source.owner, ConstantOp | LengthOp)

    def _store_constants(self, op: Operation) -> None:
        """Those that are results, or that a fold starts from."""
        for n, value in enumerate(op.operands):
            if is_real(value) and self._is_constant(value):
                maker = value.owner if isinstance(value.owner, Operation) else self._function
                site, build = site_of(maker), Builder.replacing(op)
                op.operands[n] = self._stored(build.at(origin_of(maker)), value, site)

    def _stored(self, build: Builder, value: SSAValue, site: str) -> SSAValue:
        format = self._storage(site)
        return _rounded(build, self._converted(build, value, format, site), format, site)

    def _converted(self, build: Builder, value: SSAValue, to: Format, place: str = "") -> SSAValue:
        literal = _literal(value)
        if literal is None or (number := rounded_exactly(literal, to)) is None:
            return _rounded(build, value, to, place)
        constant = build.constant(number, tensor_of(value))
        set_pipeline(constant, Pipeline.of(F32 if holds(F32, to) else F64))
        return constant

    def _op(self, op: TensorOp) -> None:
        within = within_of(op)
        site, build = within or site_of(op), Builder.replacing(op)
        if within:
            self._interior[op.result] = site
        if isinstance(op, ConstantOp | LengthOp):
            set_pipeline(op.result, Pipeline.of(F64))
            return
        if isinstance(op, DropoutMaskOp):
            self._follow_masked(op)
        reals = [n for n, value in enumerate(op.operands) if is_real(value)]
        if not reals and not is_real(op.result):
            return
        roundings: list[tuple[Format, str]] = []
        if isinstance(op, VIEWS):
            named = site in self._realization.storage or site in self._realization.scaled
            if not named and not self._is_inside(op.operands[0], site):
                return
        elif moves(op):
            # Moving commutes with rounding, so a lookup never rounds its whole table.
            for n in reals:
                if within or self._is_constant(op.operands[n]):
                    op.operands[n] = self._operand(build, op, op.operands[n], site)
        else:
            pipeline = self._pipeline(op, site)
            set_pipeline(op.result, pipeline)
            if (cache := self._realization.cache) and not pipeline.codes and attends(op):
                op.operands[1] = _rounded(build, op.operands[1], cache, site)
            if not pipeline.codes and not self._reads_a_rate(op):
                for n in reals:
                    value = self._operand(build, op, op.operands[n], site)
                    op.operands[n] = self._converted(build, value, pipeline.arith)
            if reduction_kind(op) not in SUMS:
                roundings.append((pipeline.arith, ""))
        if not within:
            roundings.append((self._realization.scaled.get(site) or self._storage(site), site))
        if is_real(op.result):
            self._round_result(op, roundings)

    def _reads_a_rate(self, op: TensorOp) -> bool:
        """A dropout's rate is compared and inverted as it was given."""
        is_test = not is_real(op.result) and all(map(self._is_constant, op.operands))
        return is_test or isinstance(op, DropoutMaskOp)

    def _round_result(self, op: TensorOp, roundings: list[tuple[Format, str]]) -> None:
        assert op.next_op is not None
        build = Builder.replacing(op.next_op).at(origin_of(op))
        uses, value = list(op.result.uses), op.result
        for format, place in roundings:
            value = _rounded(build, value, format, place)
        for use in uses:
            use.operation.operands[use.index] = value
        if op.result in self._interior:
            self._interior[value] = self._interior[op.result]
        elif value is not op.result:
            value.name_hint, op.result.name_hint = op.result.name_hint, None

    def _is_inside(self, value: SSAValue, site: str) -> bool:
        while isinstance(op := value.owner, VIEWS):
            value = op.operands[0]
        return self._interior.get(value) == site

    def _operand(self, build: Builder, op: TensorOp, value: SSAValue, site: str) -> SSAValue:
        """In the nest's storage type, unless the nest itself has made it."""
        if self._is_inside(value, site):
            return value
        storage = self._storage(site)
        if not self._is_constant(value) or not isinstance(op, MapOp):
            return self._converted(build, value, storage, site)
        if holds(storage, self._realization.arith_of(site, storage)):
            return self._converted(build, value, storage, site)
        # A constant that the storage type would turn into 0 or ∞ stays as it is.
        low = Fraction(storage.least) / 2
        high = Fraction(storage.largest) + Fraction(2) ** (storage.emax - storage.precision)
        if storage.overflow == "saturate" or high > F64.largest:
            high = Fraction(F64.largest)
        if (literal := _literal(value)) is not None:
            fits = low < abs(literal) < high
            return self._converted(build, value, storage, site) if fits else value
        size, zero = _exact(build, "abs", value), build.constant(0)
        too_small = _exact(build, "le", size, build.constant(low))
        size = _exact(build, "where", too_small, build.constant(high), size)
        fits = _exact(build, "lt", size, build.constant(high))
        narrow = _rounded(build, _exact(build, "where", fits, value, zero), storage)
        return _exact(build, "where", fits, narrow, value)

    def _pipeline(self, op: TensorOp, site: str) -> Pipeline:
        realization, kind = self._realization, reduction_kind(op)
        arith = realization.arith_of(site, self._storage(site))
        if kind not in SUMS:
            return Pipeline.of(arith)
        product = realization.product.get(site) if kind == "contract" else None
        codes = ()
        if isinstance(product, Integer) and not product.fraction:
            codes = self._codes(op, site)
        return Pipeline(arith, arith, product, realization.accum.get(site, arith), codes=codes)

    def _codes(self, op: TensorOp, site: str) -> tuple[Affine | None, ...]:
        """Factors that are plain floats have none, and their product is rounded to an integer."""
        codes: list[Affine | None] = []
        for source in map(behind_views, op.operands[:2]):
            if isinstance(maker := source.owner, RoundOp) and isinstance(maker.format, Affine):
                codes.append(maker.format)
            elif source in self._arguments:
                at_rest = self._realization.at_rest(self._arguments[source].name)
                codes += [None] * isinstance(at_rest, Quantizer)
        if len(codes) == 1:
            message = f"`{site}` has an integer product, but only one of its factors has codes"
            advice = "name the other's site under `scaled`, or its parameter under `quant`"
            raise error("E7001", message, span_of(op), help=advice)
        return tuple(codes)


@dataclass(frozen=True)
class RoundPass(ModulePass):
    """Decomposed Core to the same with `realize.round` ops, and a pipeline on each that computes.

    A nest converts its operands to its storage type, computes in `arith`, and rounds on storing.
    Plain `f32` and `f64` need none of that. `realize` is a float, `@FILE` or a record's text.
    """

    name = "core-round"
    realize: str = "f32"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        realization = parse_realization(read_realization(self.realize))
        realization.require_scales()
        for function in () if realization.is_uniform else functions(op):
            _Rounding(function, realization).run()
            set_pipeline(function, Pipeline.of(realization.default))
