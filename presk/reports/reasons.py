"""Why each parameter and value has its type."""

from __future__ import annotations

from typing import Any

from presk.numerics.realization import GroupedQuantizer, Quantizer, parse_realization
from presk.reports.words import number, scaled, share
from presk.support.signature import Signature
from presk.tune.certificate import stored_in
from presk.tune.precision.choices import Choices
from presk.tune.precision.solver import Solver
from presk.tune.subject import matrices_of


def _widths(how: Quantizer) -> str:
    if not isinstance(how, GroupedQuantizer):
        return f"{how.bits} bits with a scale for each run along one axis"
    runs = how.runs or ((1, how.bits),)
    least, mean = min(b for _, b in runs), sum(n * b for n, b in runs) / sum(n for n, _ in runs)
    bits = (
        f"{least} bits"
        if least == how.bits
        else f"{least} to {how.bits} bits ({mean:.1f} in the mean)"
    )
    return f"{bits} in groups of {how.group}, against {how.activations}-bit activations"


class Reasons:
    """Under a realization that was given, or that a budget's solve found.

    Such a solve narrows only matrices, and a language model's keys and values.
    """

    def __init__(
        self, realize: str, signature: Signature, estimate: float | None, metric: str
    ) -> None:
        self._matrices = {name for formal in signature.formals for name in matrices_of(formal.spec)}
        self._realization, self._certificate = parse_realization(realize), stored_in(realize)
        self._estimate, self._metric = estimate, metric
        self._default = str(self._realization.default)

    def of_a_value(self, site: str) -> str:
        if self._realization.scaled.get(site) or self._realization.named_storage(site):
            return "named by the realization"
        if self._certificate is None:
            return f"the realization's default, {self._default}"
        return (
            f"kept in {self._default}: a CPU computes narrower floats in f32, so they would only"
            " add roundings; --menu offers them"
        )

    def of_the_cache(self) -> str:
        cache = self._realization.cache
        return f". As keys or values it is rounded to {cache}, which halves the cache"

    def of_a_parameter(self, name: str, stored: dict[str, Any] | None, term: float | None) -> str:
        named = self._realization.at_rest(name)
        if stored is None:
            return "no kernel reads it"
        if named is None and stored["type"] != self._default:
            return f"stored in {stored['type']}, which holds these weights exactly"
        if named is None:
            return self._kept(name, stored)
        saved = stored["count"] * self._realization.default.width - stored["bytes"]
        trade = f"saving {scaled(saved, 'B')}" if saved > 0 else "saving nothing"
        if term is not None:
            part = share(term, self._estimate or 0)
            trade += f" and adding {number(term)}" + f" ({part} of the estimate)" * bool(part)
        type = _widths(named) if isinstance(named, Quantizer) else named
        if self._certificate is None:
            return f"named by the realization: {type}, {trade}"
        return f"narrowed to {type}, {trade}; kept: {self._no_further(named, stored, term)}"

    def _kept(self, name: str, stored: dict[str, Any]) -> str:
        if self._certificate is None:
            return f"the realization's default, {self._default}"
        if name not in self._matrices:
            size = scaled(stored["bytes"], "B")
            return f"kept in {self._default}: only matrices are offered less, and it takes {size}"
        if self._realization.quant or self._realization.params:
            return f"kept in {self._default}: it has no groups, and no narrower float is offered"
        return f"kept in {self._default}: no narrower format for the matrices met the budget"

    def _no_further(self, named: object, stored: dict[str, Any], term: float | None) -> str:
        if not isinstance(named, GroupedQuantizer) or self._realization.codes is None:
            if self._realization.codes is not None:
                return "groups of integers are for the matrices of products, in whole groups"
            return "all matrices share one format, and this is the smallest that met the budget"
        if named.bits <= 2:
            return "nothing narrower is offered"
        assert self._certificate is not None
        budget, upper = self._certificate["budget"], self._certificate["upper95"]
        left = max(budget - (upper or self._certificate["measured"]), 0)
        less = f"a bit less would save {scaled(stored['count'] / 8, 'B')}"
        if term is None or self._metric != "kl" or self._certificate["metric"] != "kl":
            return f"{less} and double its error, with {share(left, budget)} of the budget left"
        # Half the step is a quarter of the KL.
        less += f" and add about {number(3 * term)}"
        if 3 * term > left:
            return f"{less}, which would pass the budget: {number(left)} of it is left"
        return f"{less}, out of the {number(left)} that the solve leaves for other data"


def of_a_move(name: str, choices: Choices, solver: Solver) -> str:
    """Under the solver of sites, which keeps its moves."""
    decision, now = choices.decisions[name], solver.state[name]
    widest = decision.options[0]
    moves = [(n, move) for n, move in enumerate(solver.moves, 1) if move.name == name]
    if moves and "was over" in moves[-1][1].reason:
        return f"widened to {now.choice} at move {moves[-1][0]}: {moves[-1][1].reason}"
    story = ""
    if moves:
        gain = f"saving {widest.bytes - now.bytes:,.0f} bytes"
        gain += f" and adding {number(now.term - widest.term)}"
        story = f"narrowed to {now.choice} at move {moves[-1][0]}, {gain}; "
    if decision.fixed:
        return f"{story}kept: {decision.fixed}"
    if (following := next(choices.steps(name, solver.state, wider=False), None)) is not None:
        added = number(following.term - now.term)
        return f"{story}kept: {following.choice} would add {added}, and pass the budget"
    withheld = "; ".join(
        f"{format} is not offered, as {why}" for format, why in decision.withheld.items()
    )
    return f"{story}kept: {withheld or 'nothing narrower is offered'}"
