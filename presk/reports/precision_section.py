"""Section 6 of an explanation: magnitudes, sensitivities, types and bounds."""

from __future__ import annotations

import math
from typing import Any

from presk.reports.document import Block, Section, code, note, prose, section, table
from presk.reports.errors import Errors
from presk.reports.words import number, share
from presk.reports.writer import Writer

_MEASURED = "--entry --dim --const --weights --seed --bits --remat --load"
_BOUNDS = {
    "the result": "--exact gives bounds and an envelope.",
    "the gradient": "presk calibrate --step measures the whole update, on the run's own data.",
}
_TERMS = "A term is a value's sensitivity times its rounding. The terms sum to the estimate."
_SAMPLED_TERMS = (
    "A float's term is estimated from its sensitivity and its roundings. That of integer weights is"
    " measured with all else in f32, and shared by sensitivity among those measured together."
    " The terms sum to the estimate."
)


def _greatest(errors: Errors, fact: str) -> list[tuple[str, dict[str, Any]]]:
    return sorted(errors.sites.items(), key=lambda pair: -(pair[1][fact] or 0))


def _bounds(errors: Errors, realize: str) -> list[Block]:
    gap, blocks = errors.gap, [note(text) for text in errors.notes]
    figures = [
        (f"{model} model", "estimate" if model == "rss" else "bound", x.error)
        for model, x in errors.bounds.items()
    ]
    figures += [
        ("sum of the terms", "estimate", errors.estimate),
        ("budget", "parameter", errors.budget),
    ]
    if gap:
        figures.append(
            (
                f"gap to {errors.subject.reference_name} {gap.failure}".strip(),
                "measurement",
                gap.size,
            )
        )
    size = gap and gap.size
    if sampled := errors.sampled:
        size = sampled.measured
        figures.append((f"against compiled {sampled.reference}", "measurement", size))
        blocks.append(
            prose(f"Each is the {sampled.name}, on {sampled.data}. {_BOUNDS[sampled.of]}")
        )
    size = size if size and size < math.inf else None
    rows = (
        (name, kind, number(x), f"{x / size:.3g}" if size else "")
        for name, kind, x in figures
        if x is not None
    )
    blocks.append(table("Figure|Kind|Error>|Times the gap>", rows))
    if certified := errors.certified(realize):
        blocks.append(
            prose("The certificate is evidence about data like the calibration data, and no proof:")
        )
        blocks.append(code(certified))
    return blocks


def precision_section(sections: Writer) -> Section:
    errors, realize = sections.explained.errors, sections.explained.options.realize
    why = errors.skipped or "it needs the reference, and a result that is one real tensor"
    absent, sampled = [prose(f"Not measured: {why}.")], errors.sampled
    moves = "How much the result moves with each value."
    if sampled:
        absent = [prose(f"Not measured. {_BOUNDS[sampled.of]}")]
        moves = f"The {sampled.name}, to first order, for random noise as large as each value."
    envelope = sensitive = absent
    if errors.envelope is not None:
        rows = (
            (site, number(x["magnitude"]), x["elements"] or "", number(x["condition"]))
            for site, x in _greatest(errors, "magnitude")
            if x["magnitude"] is not None
        )
        envelope = list(
            sections.tabled("envelope.tsv", "Value|Largest>|Elements>|Condition>", rows, "values")
        )
    if errors.found or sampled:
        rows = (
            (site, number(x["sensitivity"]))
            for site, x in _greatest(errors, "sensitivity")
            if x["sensitivity"] is not None
        )
        sensitive = list(sections.tabled("sensitivities.tsv", "Value|Sensitivity>", rows, "values"))
    rows = (
        (
            site,
            x["role"],
            x["type"],
            number(x["term"]),
            share(x["term"], errors.estimate or 0) if x["term"] else "",
            x["why"],
        )
        for site, x in _greatest(errors, "term")
    )
    types = sections.tabled("types.tsv", "Value|Role|Type|Term>|Share>|Reason", rows, "values")
    parts = [
        section(
            "6.1",
            "Envelope",
            "How large each value gets, and how far a sum's terms cancel.",
            envelope,
        ),
        section("6.2", "Sensitivities", moves, sensitive),
        section(
            "6.3",
            "Types",
            _SAMPLED_TERMS if sampled else _TERMS,
            types,
        ),
        section(
            "6.4",
            "Bounds",
            "The estimate beside a measurement." if sampled else "Absolute errors of the result.",
            _bounds(errors, realize) if errors.to_json(realize) else absent,
        ),
    ]
    commands = [
        sections.command("calibrate", _MEASURED, "--precision", "-o", "envelope.json"),
        sections.command(
            "check", "--realize", "--precision", "envelope.json", "--model", "all", "--measure"
        ),
    ]
    return section(
        "6",
        "Precision",
        "The type of each value, and what it costs in error.",
        (),
        commands * bool(errors.envelope),
        parts,
    )
