"""Where a realization's error comes from, and why each value has its type."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from presk.analysis.formats import VIEWS
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import only_function
from presk.driver.executors import load
from presk.driver.parameters import dequantized_values
from presk.numerics.formats import Float, Format
from presk.numerics.realization import Quantizer, Realization, parse_realization
from presk.reports.elements import Element, Elements
from presk.reports.lowering import Lowering
from presk.reports.reasons import Reasons, of_a_move
from presk.reports.sampled import Sampled, Sampler
from presk.reports.subject import Reported, aside
from presk.reports.trace import PARAMETERS
from presk.reports.words import number, reason
from presk.support.diagnostics import PreskError, UsageError
from presk.support.signature import TensorSpec
from presk.tune.budget import OverBudget
from presk.tune.certificate import Certificate, claim, stored_in, summary
from presk.tune.precision.bound import MODELS, Bound, propagate, rounding_error
from presk.tune.precision.calibrate import calibrate, fitted
from presk.tune.precision.choices import Choices
from presk.tune.precision.envelope import HUGE, Envelope
from presk.tune.precision.inputs import Inputs
from presk.tune.precision.machine import parse_menu
from presk.tune.precision.offers import Offers, Pricing
from presk.tune.precision.sensitivity import Sensitivities, sensitivities
from presk.tune.precision.solver import Solver, Strategy
from presk.tune.precision.subject import Gap, Subject, largest
from presk.tune.precision.values import executed, size, terms_of

if TYPE_CHECKING:
    from presk.reports.explanation import Request

MOST_NUMBERS, MOST_OPERATIONS = 20_000_000, 2_000_000_000
"""Past these, bounds are found only when asked for: that keeps every value, in `f64`."""
MOST_SAMPLED_NUMBERS, MOST_SAMPLED_OPERATIONS = 400_000_000, 100_000_000_000
"""Past these, nothing runs unless it is to be timed as well. A step's weights count thrice."""
USUAL_MENU = "f64,f32,bf16"

_VIEWS = {op.name.partition(".")[2] for op in VIEWS}


@dataclass
class Errors:
    """`exact` is None to bound the errors of a small entry, and to sample those of others."""

    program: str
    inputs: Inputs
    bits: int | None = None
    exact: bool | None = None
    given: Envelope | None = None
    remat: str = "store"
    skipped: str = ""
    """Why nothing was measured."""
    of_an_update: Certificate | None = None
    """From the solve of a step's budget, which its realization does not hold."""
    envelope: Envelope | None = None
    found: Sensitivities | None = None
    budget: float | None = None
    gap: Gap | None = None
    sampled: Sampled | None = None
    bounds: dict[str, Bound] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sites: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The facts of each site and parameter, over all its calls."""
    reads: dict[str, dict[str, float]] = field(default_factory=dict)
    """If it is known, a parameter's term by the elements that read it."""
    _solved: dict[str, tuple[float, str]] = field(default_factory=dict)

    @cached_property
    def subject(self) -> Subject:
        inputs = self.inputs if self.given is None else self.given.inputs
        return Subject(self.program, inputs, self.remat, self.bits)

    def _survey(self, formats: list[Float], sweeps: bool) -> None:
        subject = self.subject
        if self.envelope is None and self.given is not None:
            self.envelope = fitted(self.given, subject)
        elif self.envelope is None:
            self.envelope = replace(calibrate(subject, formats), measured="")
        result = subject.signature.result
        if (
            sweeps
            and self.found is None
            and isinstance(result, TensorSpec)
            and result.kind == "real"
        ):
            self.found = sensitivities(subject, subject.bits)

    def solve(
        self, budget: float, is_relative: bool, menu: str, progress: Callable[[str], None]
    ) -> str:
        """As `presk solve --precision` does. Returns the realization."""
        machine = parse_menu(menu)
        self._survey(list(machine.storage), sweeps=True)
        if self.found is None or self.envelope is None:
            raise UsageError(f"the result of `{self.subject.signature.entry}` is not a real tensor")
        choices = Choices(
            Offers(self.subject, self.envelope, self.found, machine, Pricing()), machine
        )
        strategy = Strategy(budget, is_relative, verify=self.exact is not False)
        solver = Solver(self.subject, choices, strategy, None, progress)
        if not solver.solve():
            raise OverBudget(f"no realization meets the budget of {number(solver.budget)}")
        self.budget = solver.budget
        self._solved = {
            n: (choices.term(n, solver.state), of_a_move(n, choices, solver)) for n in solver.state
        }
        return json.dumps(choices.record(solver.state))

    def follow(
        self, reported: Reported, lowering: Lowering, is_native: bool, request: Request
    ) -> None:
        """Measures what it may, and writes each value's facts into its elements."""
        realize = reported.options.realize
        try:
            self._find(reported, lowering, is_native, request)
        except PreskError as failure:
            if self.exact or self.given is not None:
                raise
            self.skipped, self.envelope, self.found = reason(failure), None, None
        elements = lowering.elements.of("precision")
        stored = {row["name"]: row for row in lowering.memory.parameter_rows}
        calls = Counter(x.facts["site"] for x in elements if _role(x) == "decision")
        for element in elements:
            site, role = element.facts["site"], _role(element)
            if site not in self.sites or role == "decision":
                self.sites[site] = self._facts(element, realize, stored.get(site))
            element.facts |= self.sites[site]
            if role != "decision":
                element.facts |= {"role": role, "term": None, "why": _carried(element)}
            elif element.facts["term"] is not None:
                element.facts["term"] /= calls[site]
            element.label += f" : {element.facts['type']}"
        if self.sampled is not None:
            self._take(self.sampled, lowering.elements)
        reasons = Reasons(realize, lowering.trace.signature, self.estimate, self.metric)
        self._give_reasons(reasons, elements, stored)

    def _find(
        self, reported: Reported, lowering: Lowering, is_native: bool, request: Request
    ) -> None:
        realize = reported.options.realize
        realization, function = parse_realization(realize), only_function(lowering.trace.core)
        operations = sum(
            times * size(op.result, {}) * (terms_of(op, {}) if isinstance(op, ContractOp) else 1)
            for op, times in executed(function.block, {})
        )
        numbers = sum(size(value, {}) for value in function.block.args)
        is_small = numbers <= MOST_NUMBERS and operations <= MOST_OPERATIONS
        is_huge = numbers > MOST_SAMPLED_NUMBERS or operations > MOST_SAMPLED_OPERATIONS
        if self.envelope is not None or self.given is not None or self.exact:
            self._measure(realize, realization, lowering, is_native)
        elif self.exact is False:
            self.skipped = "--no-exact leaves out the reference"
        elif is_small and not reported.is_step and realization.codes is None:
            self._measure(realize, realization, lowering, is_native)
        elif is_huge and not request.measures:
            self.skipped = "the entry is very large; --measure runs it all the same"
        else:
            how = request.seed, request.threads, request.progress
            with aside():
                self.sampled = Sampler(reported, lowering.trace, *how).sampled(is_native)

    def _take(self, sampled: Sampled, elements: Elements) -> None:
        """Each call has a term of its own here, and a site has their sum."""
        for tap, term in sampled.terms.items():
            element = elements.by_id.get(f"precision:{tap.parameter}") or elements[tap.mark]
            if element.group == PARAMETERS:
                self.reads.setdefault(tap.parameter, {})[tap.mark] = term
            for facts in (element.facts, self.sites[element.facts["site"]]):
                both = facts["sensitivity"] or 0, sampled.sensitivities[tap]
                facts["sensitivity"] = sum(both) if sampled.metric == "kl" else math.hypot(*both)
                facts["term"] = (facts["term"] or 0) + term

    def _give_reasons(
        self, reasons: Reasons, elements: list[Element], stored: dict[str, dict[str, Any]]
    ) -> None:
        cached = self.sampled.cached if self.sampled else ()
        for element in (each for each in elements if _role(each) == "decision"):
            site = self.sites[name := element.facts["site"]]
            if name in self._solved:
                site["why"] = self._solved[name][1]
            elif self.of_an_update is not None:
                chosen = self.of_an_update["realization"]
                site["why"] = f"the fastest realization whose update meets the budget is {chosen}"
            elif element.group == PARAMETERS:
                site["why"] = reasons.of_a_parameter(name, stored.get(name), site["term"])
            else:
                site["why"] = reasons.of_a_value(name)
            element.facts["why"] = site["why"] + reasons.of_the_cache() * (element.id in cached)

    def _measure(
        self, realize: str, realization: Realization, lowering: Lowering, is_native: bool
    ) -> None:
        floats = [realization.default, *realization.storage.values(), *realization.params.values()]
        self._survey([*floats, *realization.functions.values()], self.exact is not False)
        assert self.envelope is not None
        try:
            self.bounds = {
                m: propagate(self.subject, self.envelope, realization, m) for m in MODELS
            }
        except PreskError as failure:
            self.notes.append(f"There is no bound: {reason(failure)}.")
        if self.exact is not False:
            inputs = self.subject.inputs
            is_same = (
                is_native
                and (inputs.data, inputs.weights) == (None, self.inputs.weights)
                and {*inputs.dims} == {*lowering.trace.options.dims}
            )
            executable = (
                load(lowering.trace.artifact) if is_same else self.subject.realized(realize)
            )
            self.gap = self.subject.gap(executable)

    def _facts(
        self, element: Element, realize: str, stored: dict[str, Any] | None
    ) -> dict[str, Any]:
        realization, site = parse_realization(realize), element.facts["site"]
        root, role = element.facts.get("rounded_in") or site, _role(element)
        named = (
            realization.at_rest(site)
            if element.group == PARAMETERS
            else (realization.scaled.get(root) or realization.named_storage(root))
        )
        format = named or realization.default
        type = stored["type"] if stored else str(format)
        seen = self.envelope and (self.envelope.sites.get(site) or self.envelope.others.get(site))
        sensitivity = self.found.norms.get(site) if self.found else None
        term = self._solved[site][0] if site in self._solved else None
        if term is None and seen and self.found and role == "decision":
            term = sensitivity * self._rounding(site, format, realize) if sensitivity else 0.0
        bound = self.bounds["cond"].sites.get(site) if self.bounds else None
        return {
            "role": role,
            "type": type,
            "magnitude": seen.largest if seen else None,
            "elements": stored["count"] if stored else seen.elems if seen else None,
            "condition": seen.terms.abs / seen.largest
            if seen and seen.terms and seen.largest
            else None,
            "sensitivity": sensitivity,
            "term": term,
            "bound": bound,
            "why": "" if role == "decision" else _carried(element),
        }

    def _rounding(self, name: str, format: Format | Quantizer, realize: str) -> float:
        assert self.envelope is not None
        seen = self.envelope[name]
        if not isinstance(format, Quantizer):
            error = seen.rounding.get(str(format))
            error = rounding_error(format, seen) if error is None else error
            return math.inf if error >= HUGE else error
        with suppress(UsageError):
            given = {name: self.subject.values[name]}
            return largest(
                dequantized_values(realize, self.subject.signature, given)[name] - given[name]
            )
        return seen.largest / (2**format.bits - 2)  # half a step: the codes are in a file

    @property
    def estimate(self) -> float | None:
        terms = [facts["term"] for facts in self.sites.values() if facts["term"] is not None]
        return math.fsum(terms) if self.found or self.sampled else None

    @property
    def metric(self) -> str:
        """Of the terms."""
        return self.sampled.metric if self.sampled else "abs_error"

    def certified(self, realize: str) -> str:
        """The certificate in one line, if there is one."""
        if (own := self.of_an_update) is not None:
            return f"{claim(own)} of an update, on the run's batches at step {own['step']}"
        return summary(certificate) if (certificate := stored_in(realize)) else ""

    def to_json(self, realize: str) -> dict[str, Any] | None:
        """A certificate's figures go before those of one sample, which `sampled` has."""
        certificate, sampled = self.of_an_update or stored_in(realize), self.sampled
        if self.envelope is None and certificate is None and sampled is None:
            return None
        record = {
            "estimate": self.estimate,
            "budget": self.budget,
            "measured": sampled.measured if sampled else self.gap and self.gap.size,
            "bound": self.bounds["cond"].error if self.bounds else None,
            "metric": self.metric,
            "certificate": certificate,
            "sampled": sampled and sampled.to_json(),
        }
        if certificate and self.gap and certificate.get("metric") == "rel_error":
            record["budget"] = certificate["budget"] * self.subject.largest
        elif certificate and self.gap and certificate.get("metric") == "abs_error":
            record["budget"] = certificate["budget"]
        elif certificate and not self.gap:
            record |= {key: certificate.get(key) for key in ("budget", "measured", "metric")}
            record["estimate"] = self.estimate if record["metric"] == self.metric else None
        return record


def _role(element: Element) -> str:
    if element.facts.get("rounded_in"):
        return "follows"
    return "carried" if element.facts.get("op") in _VIEWS else "decision"


def _carried(element: Element) -> str:
    if root := element.facts.get("rounded_in"):
        return f"follows {root}: it is not stored, and is rounded with that value"
    return "carried: it is a view, which keeps its operand's numbers"
