"""Where a realization's error comes from, and why each value has its type."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from presk.analysis.formats import VIEWS
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import only_function
from presk.driver.executors import load
from presk.driver.parameters import dequantized_values
from presk.numerics.formats import Float, Format
from presk.numerics.realization import Quantizer, Realization, parse_realization
from presk.reports.elements import Element
from presk.reports.lowering import Lowering
from presk.reports.subject import Reported
from presk.reports.trace import PARAMETERS
from presk.reports.words import number, reason
from presk.support.diagnostics import PreskError, UsageError
from presk.support.signature import TensorSpec
from presk.tune.budget import OverBudget
from presk.tune.certificate import stored_in
from presk.tune.precision.bound import MODELS, Bound, propagate, rounding_error
from presk.tune.precision.calibrate import calibrate, fitted
from presk.tune.precision.choices import Choices
from presk.tune.precision.envelope import Envelope
from presk.tune.precision.inputs import Inputs
from presk.tune.precision.machine import parse_menu
from presk.tune.precision.offers import Offers, Pricing
from presk.tune.precision.sensitivity import Sensitivities, sensitivities
from presk.tune.precision.solver import Solver, Strategy
from presk.tune.precision.subject import Gap, Subject, largest
from presk.tune.precision.values import executed, size, terms_of

MOST_NUMBERS, MOST_OPERATIONS = 20_000_000, 2_000_000_000
"""Past these, errors are followed only when asked for: it takes several runs in `f64`."""
USUAL_MENU = "f64,f32,bf16"

_VIEWS = {op.name.partition(".")[2] for op in VIEWS}


@dataclass
class Errors:
    """`exact` is None to follow errors if the entry is small."""

    program: str
    inputs: Inputs
    bits: int | None = None
    exact: bool | None = None
    given: Envelope | None = None
    remat: str = "store"
    skipped: str = ""
    """Why nothing was measured."""
    envelope: Envelope | None = None
    found: Sensitivities | None = None
    budget: float | None = None
    gap: Gap | None = None
    bounds: dict[str, Bound] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sites: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The facts of each site and parameter, over all its calls."""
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
            n: (choices.term(n, solver.state), _why(n, choices, solver)) for n in solver.state
        }
        return json.dumps(choices.record(solver.state))

    def follow(self, reported: Reported, lowering: Lowering, is_native: bool) -> None:
        """Measures what it may, and writes each value's facts into its elements."""
        realize = reported.options.realize
        realization = parse_realization(realize)
        self.skipped = self._obstacle(reported, lowering)
        if not self.skipped:
            try:
                self._measure(realize, realization, lowering, is_native)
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

    def _obstacle(self, reported: Reported, lowering: Lowering) -> str:
        if reported.is_step:
            return "the error of a training step is for `presk calibrate --step` and `solve --step`"
        if self.envelope is not None or self.given is not None or self.exact:
            return ""
        if self.exact is False:
            return "--no-exact leaves out the reference"
        function = only_function(lowering.trace.core)
        operations = sum(
            times * size(op.result, {}) * (terms_of(op, {}) if isinstance(op, ContractOp) else 1)
            for op, times in executed(function.block, {})
        )
        numbers = sum(size(value, {}) for value in function.block.args)
        if numbers > MOST_NUMBERS or operations > MOST_OPERATIONS:
            return "the entry is large; --exact follows its errors, in several runs in f64"
        return ""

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
                and inputs.data is None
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
        term, why = self._solved.get(site) or (None, _given(realize, named, type))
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
            "why": why if role == "decision" else _carried(element),
        }

    def _rounding(self, name: str, format: Format | Quantizer, realize: str) -> float:
        assert self.envelope is not None
        seen = self.envelope[name]
        if not isinstance(format, Quantizer):
            error = seen.rounding.get(str(format))
            return rounding_error(format, seen) if error is None else error
        with suppress(UsageError):
            given = {name: self.subject.values[name]}
            return largest(
                dequantized_values(realize, self.subject.signature, given)[name] - given[name]
            )
        return seen.largest / (2**format.bits - 2)  # half a step: the codes are in a file

    @property
    def estimate(self) -> float | None:
        terms = [facts["term"] for facts in self.sites.values() if facts["term"] is not None]
        return math.fsum(terms) if self.found else None

    def to_json(self, realize: str) -> dict[str, Any] | None:
        """The figures are absolute errors, unless `metric` is that of a certificate."""
        certificate = stored_in(realize)
        if self.envelope is None and certificate is None:
            return None
        record = {
            "estimate": self.estimate,
            "budget": self.budget,
            "measured": self.gap and self.gap.size,
            "bound": self.bounds["cond"].error if self.bounds else None,
            "metric": "abs_error",
            "certificate": certificate,
        }
        if certificate and self.gap and certificate.get("metric") == "rel_error":
            record["budget"] = certificate["budget"] * self.subject.largest
        elif certificate and self.gap and certificate.get("metric") == "abs_error":
            record["budget"] = certificate["budget"]
        elif certificate and not self.gap:
            record |= {key: certificate.get(key) for key in ("budget", "measured", "metric")}
        return record


def _role(element: Element) -> str:
    if element.facts.get("rounded_in"):
        return "follows"
    return "carried" if element.facts.get("op") in _VIEWS else "decision"


def _carried(element: Element) -> str:
    if root := element.facts.get("rounded_in"):
        return f"follows {root}: it is not stored, and is rounded with that value"
    return "carried: it is a view, which keeps its operand's numbers"


def _given(realize: str, named: object, type: str) -> str:
    default, certificate = str(parse_realization(realize).default), stored_in(realize)
    if named is None and type != default:
        return f"stored in {type}, which holds these weights exactly"
    if certificate is None:
        return "named by the realization" if named else f"the realization's default, {default}"
    if named:
        return "narrowed by the solve, whose certificate holds with it"
    return f"kept in {default}: the solve found nothing narrower that is faster within the budget"


def _why(name: str, choices: Choices, solver: Solver) -> str:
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
