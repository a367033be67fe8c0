"""The arithmetic of a sum, in the formats of its nest's pipeline."""

from __future__ import annotations

from presk.numerics.formats import Float, Format, Integer, carrier
from presk.numerics.machine import Number
from presk.numerics.pipeline import Pipeline, registers
from presk.passes.realize_to_kernel.conversions import Live, denoted, held, round_op
from presk.passes.realize_to_kernel.emitter import Emitter


class Sums:
    """A total is `held` in `accum`."""

    def __init__(self, emit: Emitter, pipeline: Pipeline, live: Live = ()) -> None:
        self._emit, self._live = emit, live
        self._product, self._accum = pipeline.product, pipeline.accum

    def zero(self, lanes: int = 1) -> Number:
        format = carrier(self._accum) if isinstance(self._accum, Float) else "i64"
        return self._emit.literal(0, format, lanes)

    def term(self, real: Number) -> Number:
        return held(real, self._accum, self._live)

    def real(self, total: Number) -> Number:
        return denoted(total, self._accum)

    def add(self, total: Number, term: Number) -> Number:
        if isinstance(self._accum, Integer):
            return round_op(self._accum, [total, term], self._live, "add")
        wide = registers(self._accum)
        return self.term(total.convert(wide) + term.convert(wide))

    def add_product(self, total: Number, left: Number, right: Number) -> Number:
        """The factors are reals, or else codes."""
        product, accum = self._product, self._accum
        if product is None and isinstance(accum, Float):
            wide = max(left.format, registers(accum))
            return self.term(left.convert(wide).fma(right.convert(wide), total.convert(wide)))
        product = product or accum
        if left.format == "i64":
            made = round_op(product, [left, right], self._live, "mul")
        else:
            wide = max(left.format, registers(product))
            made = held(left.convert(wide) * right.convert(wide), product, self._live)
        if not _share_codes(product, accum):
            made = self.term(denoted(made, product))
        return self.add(total, made)


def _share_codes(product: Format, accum: Format) -> bool:
    if isinstance(product, Integer) and isinstance(accum, Integer):
        return product.fraction == accum.fraction
    return product == accum
