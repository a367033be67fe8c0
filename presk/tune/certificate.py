"""What a realization was measured to lose, as a record and as one line."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.numerics.certificates import NAMES, VERSION
from presk.support.wording import counted
from presk.tune.budget import Limits
from presk.tune.confidence import FEWEST

if TYPE_CHECKING:
    from presk.tune.metrics import Losses

Certificate = dict[str, Any]


def certify(losses: Losses, limits: Limits, **facts: Any) -> Certificate:
    """Of several limits the tightest comes first, and the rest under `others`."""
    has_limit = len(losses.samples) >= FEWEST
    claims: list[dict[str, Any]] = [
        {
            "metric": metric,
            "budget": limit,
            "measured": losses.measured(metric),
            "upper95": losses.upper95(metric) if has_limit else None,
        }
        for metric, limit in limits
    ]
    first, *others = sorted(claims, key=lambda c: -(c["upper95"] or c["measured"]) / c["budget"])
    certificate = {"version": VERSION, **first, "samples": len(losses.samples), **facts}
    if len(kl := losses.by_position("kl")):
        certificate["top1_changed"] = losses.measured("top1")
        certificate["p99"] = float(np.quantile(kl, 0.99, method="higher"))
        certificate["worst"] = float(kl.max())
    return certificate | ({"others": others} if others else {})


def summary(certificate: Certificate) -> str:
    claims = "; ".join(map(claim, [certificate, *certificate.get("others", ())]))
    count, context = certificate["samples"], certificate["context"]
    samples = counted(count, "sequence" if context else "sample")
    samples += f" of up to {context} tokens" if context else ""
    parts = [f"{claims} on {samples} of {certificate['data']['what']}"]
    if "top1_changed" in certificate:
        parts.append(
            f"top-1 changes at {certificate['top1_changed']:.1%} of positions,"
            f" KL is {certificate['p99']:.2g} at the 99th percentile"
            f" and {certificate['worst']:.2g} at worst"
        )
    return "; ".join([*parts, f"{size(certificate['weight_bytes'])} of weights"])


def claim(of: dict[str, Any]) -> str:
    upper = "" if of["upper95"] is None else f"95% limit {of['upper95']:.3g}, "
    return f"{NAMES[of['metric']]} {of['measured']:.3g} ({upper}budget {of['budget']:g})"


def size(count: int) -> str:
    if count < 10**4:
        return f"{count} bytes"
    return f"{count / 1e3:.1f} kB" if count < 10**6 else f"{count / 1e6:.1f} MB"


def stored_in(realize: str | None) -> Certificate | None:
    """The certificate of a realization that has been read."""
    is_record = realize is not None and realize.startswith("{") and '"certificate"' in realize
    return json.loads(realize or "").get("certificate") if is_record else None


def stored_limits(certificate: Certificate) -> Limits:
    claims = [certificate, *certificate.get("others", ())] if certificate else []
    return tuple((each["metric"], float(each["budget"])) for each in claims)


def past_context(certificate: Certificate | None, length: int) -> str | None:
    """A warning, if `length` tokens are more than the certificate speaks of."""
    context = certificate and certificate.get("context")
    if not isinstance(context, int) or length <= context:
        return None
    return f"the budget was measured on up to {context} tokens, and this context has more"
