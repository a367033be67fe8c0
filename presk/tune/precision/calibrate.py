"""Measures an envelope: the entry runs once, with every value as a result."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from presk.analysis.formats import is_real
from presk.dialects.core.base import Subscripts, TensorOp, distinct, without
from presk.dialects.core.builder import Builder
from presk.dialects.core.indexing import ScatterOp
from presk.dialects.core.reductions import ContractOp, MeanOp, SumOp
from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.interp.evaluate import name_of
from presk.numerics.conversions import round_to
from presk.numerics.formats import BF16, F32, F64, Float
from presk.support.diagnostics import UsageError
from presk.tune.precision.envelope import HUGE, Envelope, Measured, Terms
from presk.tune.precision.subject import COMPILED_BITS, Evaluator, Real, Subject, largest
from presk.tune.precision.values import (
    executed,
    is_site,
    names_of,
    set_results,
    surfaced,
    terms_of,
)

SUMS = (SumOp, MeanOp, ContractOp, ScatterOp)
_PIECE = 1 << 15
"""Elements, few enough to stay in the cache."""


def calibrate(subject: Subject, formats: Sequence[Float] = (), ranges: bool = False) -> Envelope:
    formats = list(dict.fromkeys([F64, F32, BF16, *formats]))
    module = subject.compilation.core.clone()
    function = only_function(module)
    names, calls = names_of(function), defaultdict[str, list[Measured]](list)
    for value in filter(is_real, function.block.args):
        each = _measure(Real(np.asarray(subject.values[names[value]])), formats)
        calls[names[value]].append(replace(each, per_sample=subject.per_sample(value)))
    ops = [
        (op, times) for op, times in executed(function.block, subject.dims) if is_real(op.result)
    ]
    taps = [[op.result, *_term_taps(op)] for op, _ in ops]
    facts = [
        (names[op.result], name_of(op), times * subject.per_sample(op.result)) for op, times in ops
    ]
    shares = [terms_of(op, subject.dims) if isinstance(op, MeanOp) else 1 for op, _ in ops]
    set_results(function.block, surfaced(function.block, [tap for own in taps for tap in own]))
    results = iter(Evaluator(subject, module, subject.bits)(subject.values) if taps else ())
    for (name, op, per_sample), own, share in zip(facts, taps, shares):
        each = _measure(next(results), formats)
        sums = [min(largest(next(results).nearest), HUGE) for _ in own[1:]]
        terms = Terms(sums[0], math.sqrt(sums[1] / share), tuple(sums[2:])) if sums else None
        calls[name].append(replace(each, per_sample=per_sample, op=op, terms=terms))
    joined = {name: _join(found, ranges) for name, found in calls.items()}
    inputs = replace(
        subject.inputs,
        entry=subject.compilation.options.entry,
        dims=(*subject.inputs.dims, *subject.fixed_by_weights.items()),
    )
    return Envelope(
        subject.program,
        inputs,
        subject.samples,
        datetime.now(UTC).date().isoformat(),
        subject.bits or COMPILED_BITS,
        {name: each for name, each in joined.items() if is_site(name)},
        {name: each for name, each in joined.items() if not is_site(name)},
    )


def fitted(envelope: Envelope, subject: Subject) -> Envelope:
    """Refuses the envelope of another program or other inputs. What it lacks is measured now."""
    names = names_of(subject.function)
    computed = (v for v in names if isinstance(v.owner, TensorOp) and v.owner.operands)
    if missing := [n for v in computed if is_site(n := names[v]) and n not in envelope.sites]:
        raise of_another_program(f"has no site `{missing[0]}`")
    if envelope.others:  # so presk wrote it, with its own names of ops
        ops = defaultdict[str, set[str]](set)
        for op, _ in executed(subject.function.block, None):
            ops[names.get(op.result, "")].add(name_of(op))
        for site, seen in envelope.sites.items():
            if seen.op and site in ops and seen.op not in ops[site]:
                raise of_another_program(f"has `{seen.op}` at `{site}`, not `{min(ops[site])}`")
        require_arguments(envelope, subject.values)
    known = {**envelope.sites, **envelope.others}
    if all(
        name in known and (known[name].terms or not isinstance(value.owner, SUMS))
        for value, name in names.items()
    ):
        return envelope
    fresh = calibrate(subject)
    sites = {
        site: replace(own := known.get(site, each), terms=own.terms or each.terms)
        for site, each in fresh.sites.items()
    }
    return replace(envelope, sites=sites, others=fresh.others)


def of_another_program(sign: str, flags: str = "") -> UsageError:
    cause = "it is of another program, or this one has changed"
    return UsageError(f"the envelope {sign}: {cause}; run presk calibrate{flags} again")


def outline(array: np.ndarray) -> Measured:
    """Enough to tell one model's weights from another's."""
    return Measured(min(largest(array), HUGE), elems=array.size)


def require_arguments(envelope: Envelope, values: Mapping[str, Any], flags: str = "") -> None:
    """Two models of one family have the same sites, and a file can change under its name."""
    for name in (name for name in envelope.others if name in values):
        then, now = envelope.others[name], outline(np.asarray(values[name]))
        if then.elems not in (None, now.elems) or not math.isclose(then.largest, now.largest):
            message = f"the envelope was measured on other weights or data: `{name}` differs"
            raise UsageError(f"{message}; run presk calibrate{flags} again")


def _term_taps(op: TensorOp) -> Iterator[SSAValue]:
    """Σ|term|, Σ term², and then the norms."""
    if not isinstance(op, SUMS):
        return
    build = Builder.replacing(op)
    reals = list(filter(is_real, op.operands))

    def on(operands: Sequence[SSAValue]) -> SSAValue:
        return build.insert(op.rebuilt([*operands, *op.operands[len(reals) :]])).result

    sizes = [build.map("abs", value) for value in reals]
    yield on(sizes)
    yield on([build.map("mul", value, value) for value in reals])
    if len(reals) == 1:
        yield on([build.constant(1, tensor_of(reals[0]))])
        return
    for other in (1, 0):
        labels = op.labels.operands[other]
        kept = without(distinct(labels), op.labels.consumed)
        yield build.op(SumOp, [sizes[other]], Subscripts((labels,), kept))


def _measure(value: Real, formats: Sequence[Float]) -> Measured:
    flat = value.nearest.reshape(-1)
    pieces = [
        _piece(flat[start : start + _PIECE].astype(np.float64, copy=False), formats)
        for start in range(0, flat.size or 1, _PIECE)
    ]
    whole = _join(pieces, True)
    # Compiled code cannot see its own rounding, which is at most half a unit in the last place.
    own = math.ulp(whole.largest) / 2 if value.rest is None else min(largest(value.rest), HUGE)
    return replace(whole, rounding={**whole.rounding, "f64": own})


def _piece(x: np.ndarray, formats: Sequence[Float]) -> Measured:
    top, sizes = min(largest(x), HUGE), np.abs(x)
    least = float(sizes.min(initial=math.inf, where=sizes > 0))
    ends = (-HUGE, HUGE) if top == HUGE else (float(x.min()), float(x.max())) if x.size else None
    rounding = {str(format): _rounding(x, format) for format in formats if format != F64}
    return Measured(top, least if least < math.inf else None, ends, rounding, x.size)


def _rounding(x: np.ndarray, format: Float) -> float:
    with np.errstate(all="ignore"):
        result, _ = round_to(format, [x.astype(np.float32) if format == BF16 else x])
        return min(largest(result - x), HUGE)


def _join(all_of: Sequence[Measured], ranges: bool) -> Measured:
    ends = [end for each in all_of for end in each.range or ()]
    sums = [each.terms for each in all_of if each.terms]
    norms = tuple(map(max, zip_longest(*(terms.norms for terms in sums), fillvalue=0.0)))
    return Measured(
        max(each.largest for each in all_of),
        min((each.least for each in all_of if each.least), default=None),
        (min(ends), max(ends)) if ends and ranges else None,
        {name: max(each.rounding[name] for each in all_of) for name in all_of[0].rounding},
        sum(each.elems or 0 for each in all_of),
        sum(each.per_sample or 0 for each in all_of),
        all_of[0].op,
        Terms(max(t.abs for t in sums), max(t.rss for t in sums), norms) if sums else None,
    )
