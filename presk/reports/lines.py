"""Charges error, time and memory to source lines, and traces sites through the stages."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from presk.dialects.core.structure import only_function
from presk.dialects.syntax import origin_of
from presk.reports.calls import UNWRITTEN
from presk.reports.elements import STAGES, Element
from presk.reports.lowering import Lowering
from presk.reports.timing import Timing
from presk.reports.trace import PARAMETERS
from presk.reports.words import duration, number, scaled, shown_path
from presk.support.diagnostics import UsageError
from presk.support.spans import Span

AMOUNTS = ("error", "time", "memory")
_TRACED = 3


def charged_lines(
    lowering: Lowering, timing: Timing | None, reads: Mapping[str, Mapping[str, float]]
) -> list[dict[str, Any]]:
    """A line bears what it computes, and what it calls. `own_…` leaves out what it calls.

    Its memory is the parameters that it reads first, and what it made that is live at the peak.
    `reads` has the terms of parameters by their readers; the others go to the first.
    """
    trace, lines = lowering.trace, defaultdict[tuple[str, int], Counter[str]](Counter)
    entry = origin_of(only_function(trace.flat))

    def charge(spans: Sequence[Span], amount: str, size: Any, also: Iterable[Span] = ()) -> None:
        # No line computes a result that is only an argument or a constant.
        spans = spans or ([entry.span] if entry else [])
        for place in dict.fromkeys((span.file, span.line) for span in (*spans, *also)):
            lines[place][amount] += size
        for span in spans[:1]:
            lines[span.file, span.line][f"own_{amount}"] += size

    def spans_of(mark: str) -> list[Span]:
        return trace.spans.get(mark, [])

    for n, launched in enumerate(lowering.launched):
        factor = timing.launches[n] / (launched.microseconds or 1) if timing else 1
        for cost in launched.costs:
            for mark, share in lowering.shares(cost):
                charge(spans_of(mark), "time", cost.microseconds * share * factor)
    for held, size in lowering.memory.at_peak:
        charge(spans_of(held.buffer.maker.mark) if held.buffer.maker else [], "memory", size)
    causes = defaultdict[tuple[str, int], dict[str, float]](lambda: defaultdict(float))
    stored = {row["name"]: row["bytes"] for row in lowering.memory.parameter_rows}
    for element in lowering.elements.of("precision"):
        own, declared = spans_of(element.id), []
        if element.group == PARAMETERS:
            readers = trace.readers[element.key]
            own, declared = (spans_of(readers[0]), own) if readers else (own, [])
            charge(own, "memory", stored.get(element.key, 0), declared)
        terms = [(spans_of(reader), term) for reader, term in reads.get(element.key, {}).items()]
        for spans, term in terms or [(own, element.facts["term"] or 0)]:
            charge(spans, "error", term, declared)
            for place in {(span.file, span.line) for span in (*spans, *declared) if term}:
                causes[place][element.facts["site"]] += term
    also = defaultdict[tuple[str, int], dict[str, None]](dict)
    for element in lowering.elements.of("core"):
        if what := UNWRITTEN.get(element.group):
            also[(span := spans_of(element.id)[0]).file, span.line][what] = None

    def largest(terms: dict[str, float]) -> str | None:
        return max(terms, key=terms.__getitem__, default=None)

    order = {file.path: n for n, file in enumerate(reversed(trace.program.files))}
    return [
        {"file": shown_path(file), "line": line, "also": list(also[file, line])}
        | {"error_from": largest(causes[file, line])}
        | {key: lines[file, line][key] for name in AMOUNTS for key in (name, f"own_{name}")}
        for file, line in sorted(lines, key=lambda place: (order[place[0]], place[1]))
    ]


def traced_elements(
    lowering: Lowering, errors: dict[str, Any], wanted: Sequence[str]
) -> list[Element]:
    """For each site its costliest call. Unless some are `wanted`: by error, and then by time."""
    elements, times = lowering.elements, defaultdict[str, float](float)
    for cost in (cost for each in lowering.launched for cost in each.costs):
        mark, _ = next(lowering.shares(cost))
        if own := next(
            (x for x in elements.lineage(mark) if x.stage in ("precision", "core")), None
        ):
            times[own.id] += cost.microseconds
    best: dict[str, Element] = {}
    candidates = [*elements.of("precision"), *elements.of("core")]
    for element in sorted(candidates, key=lambda x: -times[x.id]):
        best.setdefault(element.facts["site"], element)
    for site in (site for site in wanted if site not in best):
        near = "".join(f"; did you mean `{x}`?" for x in get_close_matches(site, best, 1))
        raise UsageError(f"`{lowering.trace.options.entry}` has no site `{site}`{near}")
    erring = sorted((x for x in errors if errors[x]["term"]), key=lambda x: -errors[x]["term"])
    slowest = [site for site, element in best.items() if times[element.id]]
    return [best[site] for site in dict.fromkeys(wanted or erring[:_TRACED] + slowest[:_TRACED])]


def _caption(element: Element, lowering: Lowering) -> str:
    facts, link = element.facts, lowering.elements.links.get(element.id)
    details, label = link.details if link else {}, element.label
    match element.stage:
        case "source":
            return f"It is written at {facts['span']['file']}:{facts['span']['line']}: {label}"
        case "elab":
            return f"The checker gives it a type: {label}, of {facts.get('shape', 'its callee')}."
        case "core":
            call = f" in {facts['call']}" if facts.get("call") else ""
            return f"With calls inlined{call} it is {label}" + f", of {facts.get('shape')}." * (
                "op" in facts and "shape" in facts
            )
        case "ad":
            return f"The derivative of {details['rule']} makes {label}."
        case "precision":
            term = f" It adds about {number(facts['term'])} to the error." if facts["term"] else ""
            return f"Its type is {facts['type']}: {facts['why']}.{term}"
        case "opt":
            return f"The rule “{details['rule']}” of {details['pass']} makes {label}."
        case "fusion":
            return f"It runs in {element.key} ({label}). That group ends: {details.get('stop')}."
        case "layout":
            cost = f"{scaled(facts['work'], 'FLOP')} and {scaled(facts['bytes'], 'B')}"
            return (
                f"Its loops take {facts['order']}: {cost}, about {duration(facts['predicted_us'])}."
            )
        case "kernel":
            return f"The group becomes the kernel {label}, which computes in {facts['dtype']}."
        case "launch":
            return f"The host launches {label}, with {scaled(facts['live_bytes'], 'B')} live."
    return f"In C it is the function {label}."


def lesson(element: Element, lowering: Lowering) -> dict[str, Any]:
    """One element of each stage, from the source down."""
    elements = lowering.elements
    chosen = {each.stage: each for each in reversed(list(elements.lineage(element.id)))}
    below, site = elements.descendants(element.id), element.facts["site"]
    for each in sorted(below, key=lambda x: x.stage == "layout" and x.facts["site"] != site):
        link = elements.links.get(each.id)
        if each.stage in ("ad", "precision", "opt") and each.facts["site"] != site:
            continue
        if each.stage in ("precision", "opt", "fusion") or (
            link and any(x.id in link.parents for x in chosen.values())
        ):
            chosen.setdefault(each.stage, each)
    steps = [
        {"stage": stage, "select": [chosen[stage].id], "caption": _caption(chosen[stage], lowering)}
        for stage in STAGES
        if stage in chosen
    ]
    if last := elements[steps[-1]["select"][0]].ends:
        steps[-1]["caption"] += f" It goes no further: {last}."
    call = element.facts.get("call")
    return {"title": site + (f" in {call}" if call else ""), "site": site, "steps": steps}
