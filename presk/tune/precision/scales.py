"""Turns a scheme for quantized activations into numbers, by an envelope."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from presk.numerics.formats import AFFINE_OPTIONS, Affine, Integer, parse_format
from presk.numerics.rounding import nearest
from presk.support.diagnostics import UsageError, error
from presk.tune.precision.envelope import HUGE, Envelope, Measured


def resolved(site: str, scheme: Mapping[str, Any], seen: Measured) -> Affine:
    """`scheme` is an entry of `scaled`. A value that is 0 throughout gets the scale 1."""
    codes, kind, zero = parse_format(scheme["int"]), scheme["scheme"], 0
    assert isinstance(codes, Integer)
    if seen.largest >= HUGE:
        raise error("E7006", f"`{site}` has no scale: it was not finite when it was measured")
    if kind == "minmax":
        if seen.range is None:
            message = f"the scheme minmax needs the range of `{site}`, which the envelope lacks"
            raise error("E7006", message, help="calibrate with --range")
        low, high = min(seen.range[0], 0), max(seen.range[1], 0)
        scale = (high - low) / (codes.high - codes.low) or 1.0
        zero = min(codes.low - round(low / scale), codes.high)
    elif kind == "pow2":
        fraction, exponent = math.frexp(seen.largest / codes.high)
        scale = math.ldexp(1, exponent - (fraction == 0.5))
    else:
        scale = nearest(seen.largest / codes.high, "f32") or 1.0
    options = {key: scheme[key] for key in AFFINE_OPTIONS if scheme.get(key) is not None}
    try:
        format = parse_format(str(Affine(codes, scale, zero, **options)))
    except ValueError as fault:
        raise error("E7006", f"`{site}` has no scale: {fault}") from None
    assert isinstance(format, Affine)
    return format


def with_scales(realize: str, envelope: Envelope) -> dict[str, Any]:
    """The record of the realization, with a format in place of each scheme."""
    record = json.loads(realize) if realize.startswith("{") else {}
    if not (scaled := record.get("scaled")):
        raise UsageError("the realization has no `scaled` map, and so no scale to find")
    for site, scheme in scaled.items():
        if isinstance(scheme, dict):
            if site not in envelope.sites:
                raise error("E7006", f"`{site}` has no scale: the envelope has no such site")
            scaled[site] = str(resolved(site, scheme, envelope[site]))
    return record
