"""Everything that `presk explain` finds out about one compilation."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from presk.driver.compilation import Compilation
from presk.numerics.profiles import DEFAULT, Profile
from presk.numerics.realization import parse_realization
from presk.reports.cache import derived_cache
from presk.reports.diagram import Diagram
from presk.reports.errors import Errors
from presk.reports.lines import charged_lines, lesson, traced_elements
from presk.reports.lowering import Lowering
from presk.reports.memory import Count
from presk.reports.memory_report import steps_of
from presk.reports.network import Network
from presk.reports.rules import formula_of
from presk.reports.subject import Reported
from presk.reports.symbolic import Symbolic
from presk.reports.timing import measure
from presk.reports.trace import Trace
from presk.reports.words import reason, shown_path
from presk.support.diagnostics import PreskError

FORMAT = 4


@dataclass(frozen=True)
class Request:
    program: str
    """As it is shown in commands."""
    flags: dict[str, list[str]]
    """The words of each flag that was given, for commands."""
    seed: int = 0
    threads: int = 1
    targets: Sequence[str] = ("native",)
    sites: Sequence[str] = ()
    measures: bool = False
    files: dict[str, str] = field(default_factory=dict)
    """Those that were supplied, each with its SHA-256."""
    profile: Profile = DEFAULT
    progress: Callable[[str], None] = lambda _: None


def lowered(compilation: Compilation, threads: int, profile: Profile = DEFAULT) -> Lowering:
    trace = Trace(compilation)
    return Lowering(trace, Count(trace, {}, threads), profile)


class Explanation:
    def __init__(self, reported: Reported, errors: Errors, request: Request) -> None:
        self.reported, self.errors, self.request = reported, errors, request
        self.options, self.realization = (
            reported.options,
            parse_realization(reported.options.realize),
        )
        self.not_native = ""
        try:
            self.realization.require_native()
        except PreskError as failure:
            if request.measures:
                raise
            self.not_native = reason(failure)
        request.progress("compiling")
        self.lowering = lowered(reported.compilation, request.threads, request.profile)
        self.choices = self.lowering.choices()
        self.trace, self.elements = self.lowering.trace, self.lowering.elements
        traced_elements(self.lowering, {}, request.sites)
        request.progress("following errors")
        errors.follow(reported, self.lowering, not self.not_native, request)
        self.lowering.add_texts()
        if "c" in request.targets:
            self.lowering.add_c()
        self.lowering.close()
        request.progress("counting memory")
        self.diagram = Diagram(Network(self.lowering))
        self.memory = self._memory()
        self.timing = None
        if request.measures:
            self.timing = measure(reported, self.trace, request.seed, request.threads)
            for launched, spent in zip(self.lowering.launched, self.timing.launches):
                launched.launch.facts["measured_us"] = round(spent, 3)
        self.lines = charged_lines(self.lowering, self.timing, errors.reads)
        traced = traced_elements(self.lowering, errors.sites, request.sites)
        self.lessons = [lesson(element, self.lowering) for element in traced]
        self.predicted = sum(each.microseconds for each in self.lowering.launched)

    def _memory(self) -> dict[str, Any]:
        reported, count = self.reported, self.lowering.memory
        record = count.to_json() | {
            "cache": derived_cache(reported),
            "step": None,
            "symbolic": None,
        }
        for call in record["calls"]:
            call["nodes"] = [
                x.id for x in self.diagram.network.boxes() if "/".join(x.path) == call["path"]
            ]
        with suppress(PreskError):
            if reported.is_step or self._is_objective():
                record["step"] = steps_of(
                    reported, self.request.threads, count if reported.is_step else None
                )
        with suppress(PreskError):
            record["symbolic"] = Symbolic(reported, count).to_json()
        return record

    def _is_objective(self) -> bool:
        runs = [config for config in self.trace.program.main.configs if config.kind == "training"]
        return bool(runs) and runs[0].fields["objective"].name == self.options.entry

    @property
    def compiler(self) -> str:
        return f"presk {version('presk')}"

    @property
    def realization_name(self) -> str:
        own = self.realization
        parts = {
            "integer weights": own.quant,
            "weights of their own types": own.params and not own.quant,
            "values of their own types": own.sites or own.functions,
            f"a cache in {own.cache}": own.cache,
        }
        others = " and ".join(name for name, is_used in parts.items() if is_used)
        return f"{own.default}" + f" with {others}" * bool(others)

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The main file first."""
        return [
            {"id": n, "path": shown_path(file.path), "text": file.source.text}
            for n, file in enumerate(reversed(self.trace.program.files))
        ]

    def _rewrite_rules(self) -> dict[str, str]:
        links = (link for link in self.elements.links.values() if link.how == "rewrite")
        names = [name for rewrite in self.realization.rewrites for name in rewrite.rules]
        names += [link.details["rule"] for link in links]
        names += [rule for _, rule in self.trace.removals.values()]
        return {name: tex for name in names if (tex := formula_of(name))}

    def to_json(self, document: dict[str, Any]) -> dict[str, Any]:
        if not self.not_native:
            self.request.progress("listing machine code")
            self.lowering.add_machine_code()
        options = self.options
        record = {
            "format": FORMAT,
            "compiler": self.compiler,
            "traced": [each["site"] for each in self.lessons],
            "sources": self.sources,
            "program": {
                "file": self.request.program,
                "entry": options.entry,
                "dims": dict(options.dims),
                "consts": dict(options.consts),
                "realization": self.realization_name,
                "opt": options.opt,
                "planned": not {"--plan", "--profile"}.isdisjoint(self.request.flags),
                "differentiated": bool(self.elements.of("ad")),
            },
            **self.elements.to_json(),
            "rules": {
                "adjoint": {name: rule.tex for name, rule in self.trace.adjoint_rules.items()},
                "rewrite": self._rewrite_rules(),
            },
            "precision": self.errors.to_json(options.realize),
            "time": {
                "predicted_us": self.predicted,
                "measured_us": self.timing and self.timing.call,
            },
            "lines": self.lines,
            "lessons": self.lessons,
            "network": self.diagram.to_json(),
            "memory": self.memory,
            "document": document,
        }
        return _finite(record)


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def dumps(record: Any) -> str:
    return json.dumps(record, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
