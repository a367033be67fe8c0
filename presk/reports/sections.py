"""The document of an explanation, with its summary, its traced sites and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from presk.reports import memory_report
from presk.reports.core_sections import CoreSections
from presk.reports.document import Section, code, note, prose, section, table
from presk.reports.elements import STAGES
from presk.reports.machine_sections import MachineSections
from presk.reports.precision_section import precision_section
from presk.reports.words import bound_dims, clipped, duration, number, scaled, share
from presk.reports.writer import ARTIFACTS, COMPILED
from presk.support.wording import counted

_LOOSE = 1000


class Sections(CoreSections, MachineSections):
    def document(self) -> dict[str, Any]:
        explained, request = self.explained, self.explained.request
        sections = [
            *(self._summary(), self._source(), self._elaboration(), self._core()),
            *(self._derivatives(), self._rewrites(), precision_section(self), self._fusion()),
            *(self._plan(), self._kernels(), self._targets(), *self._measurements()),
            *(self._traced(), self._memory()),
        ]
        commands = (
            f"# {x['number']} {x['title']}\n" + "\n".join(x["commands"])
            for x in sections
            if x["commands"]
        )
        purpose = "What reproduces each section, in the folder where it was explained."
        if ARTIFACTS in (text := "\n".join(commands)):
            purpose += " DOC is the folder of this document."
        sections.append(section("Appendix", "Commands", purpose, [code(text, "sh")]))
        dims = bound_dims(dict(explained.options.dims))
        bound = dims and f" for {dims}"
        threads = request.threads if explained.timing else request.profile.workers
        parameters = [
            ("entry", explained.options.entry),
            ("dimensions", dims or "none"),
            ("constants", bound_dims(dict(explained.options.consts)) or "as in the source"),
            ("realization", explained.realization_name),
            ("chip", self._chip),
            ("remat", explained.options.remat),
            ("seed", str(request.seed)),
            ("threads", request.threads),
            ("compiler", explained.compiler),
        ]
        return {
            "title": f"{request.program}: {explained.options.entry}",
            "subtitle": f"What the compiler did{bound}, in {explained.realization_name}."
            f" Times are for {counted(threads, 'thread')}.",
            "header": [
                table("Parameter|Value", parameters),
                table("File|SHA-256", request.files.items()),
            ],
            "sections": sections,
        }

    def _summary(self) -> Section:
        explained, errors, memory = self.explained, self.explained.errors, self.memory
        root, params, timing = explained.diagram.network.root, memory["params"], explained.timing
        types = Counter(x["type"] for x in errors.sites.values() if x["role"] == "decision")
        launches = sum(each.runs for each in self.launched)
        nests = sum(each.runs * len(each.nests) for each in self.launched)
        cache, sampled = memory["cache"], errors.sampled
        error = sampled.name if sampled else "error"
        terms = Counter({site: x["term"] for site, x in errors.sites.items() if x["term"]})
        largest = (f"{site} {share(x, terms.total())}".strip() for site, x in terms.most_common(3))
        figures: list[tuple[str, str, str]] = [
            ("parameters", f"{params['count']:,}, in {scaled(params['bytes'], 'B')}", "fact"),
            ("work and traffic", f"{scaled(root.work, 'FLOP')}, {scaled(root.bytes, 'B')}", "fact"),
            ("types", ", ".join(f"{n} in {type}" for type, n in types.most_common()), "decision"),
            ("budget", number(errors.budget), "parameter"),
            (f"{error}, by its terms", number(errors.estimate), "estimate"),
            (
                f"{error}, on {sampled and sampled.data}",
                number(sampled and sampled.measured),
                "measurement",
            ),
            ("its largest terms", ", ".join(largest), "estimate"),
            (
                "error, at most",
                number(errors.bounds["cond"].error) if errors.bounds else "",
                "bound",
            ),
            ("gap to the reference", number(errors.gap and errors.gap.size), "measurement"),
            ("certificate", errors.certified(explained.options.realize), "measurement"),
            ("launches", f"{launches:,}, of {nests:,} without fusion", "decision"),
            ("time of a call", duration(explained.predicted), "estimate"),
            ("time of a call", duration(timing.call) if timing else "", "measurement"),
            ("peak of live bytes", f"{memory['peak']:,}", "fact"),
            ("memory needed", f"{memory['needs']:,} bytes", "fact"),
            (
                "KV cache",
                f"{cache['per_position']:,} bytes a position"
                if cache and cache.get("states")
                else "",
                "fact",
            ),
        ]
        blocks = [table("Figure|Value|Kind", (row for row in figures if row[1]))]
        blocks += [note(f"Errors were not followed: {errors.skipped}.")] * bool(errors.skipped)
        if errors.gap and (errors.estimate or 0) > _LOOSE * errors.gap.size > 0:
            blocks.append(note("These terms are worst cases, and far above the measured gap."))
        if errors.gap and errors.gap.failure:
            blocks.append(note(f"The gap is infinite, because {errors.gap.failure}."))
        blocks += [note(sampled.warning)] if sampled and sampled.warning else []
        blocks.append(
            prose("Each line below bears what it computes and what it calls, so the lines overlap.")
        )
        blocks += self.tabled(
            "lines.tsv", "Line|Time>|Memory>|Error>|Source", self._lines(), "lines"
        )
        return section("0", "Summary", "Where the error, the time and the memory went.", blocks)

    def _lines(self) -> Iterator[tuple[str, ...]]:
        explained = self.explained
        texts = {each["path"]: each["text"].split("\n") for each in explained.sources}
        whole = sum(row["own_time"] for row in explained.lines)
        for row in sorted(explained.lines, key=lambda row: (-row["time"], -row["memory"])):
            if row["time"] or row["memory"] or row["error"]:
                yield (
                    f"{row['file']}:{row['line']}",
                    share(row["time"], whole) if row["time"] else "",
                    scaled(row["memory"], "B") if row["memory"] else "",
                    number(row["error"] or None),
                    clipped(texts[row["file"]][row["line"] - 1], 90)
                    + f" (also {' and '.join(row['also'])})" * bool(row["also"]),
                )

    def _traced(self) -> Section:
        sections = (
            section(
                f"12.{n}",
                each["title"],
                "",
                [
                    table(
                        "Stage|What became of it",
                        ((STAGES[x["stage"]][0], x["caption"]) for x in each["steps"]),
                    )
                ],
            )
            for n, each in enumerate(self.explained.lessons, 1)
        )
        purpose = (
            "The largest error terms and the slowest nests, or each --site, through every stage."
        )
        return section("12", "Traced sites", purpose, sections=sections)

    def _memory(self) -> Section:
        memory, flags = self.memory, f"{COMPILED} --threads"
        blocks, commands = (
            [code(memory_report.entry_lines(memory))],
            [self.command("memory", flags)],
        )
        if (cache := memory["cache"]) and cache.get("states"):
            blocks.append(
                prose(f"It is proved causal along {cache['time']}. Its derived cache keeps:")
            )
            rows = (
                (
                    x["call"],
                    x["line"],
                    " × ".join(x["shape"]),
                    x["type"],
                    x["per_position"],
                    x["fixed"],
                )
                for x in cache["states"]
            )
            blocks += self.tabled(
                "cache.tsv",
                "Call|Line|Shape|Type|Bytes a position>|Bytes a sequence>",
                rows,
                "states",
            )
        if memory["symbolic"] and memory["symbolic"]["names"]:
            blocks += [
                prose("In bytes, for run-time dimensions:"),
                code(memory_report.symbolic_lines(memory["symbolic"])),
            ]
            commands.append(self.command("memory", flags, "--symbolic"))
        if memory["step"]:
            blocks += [prose("A training step:"), code(memory_report.step_lines(memory["step"]))]
            commands.append(self.command("memory", flags.removeprefix("--entry"), "--step"))
        return section(
            "13", "Memory", "Counted from the launches; nothing is run.", blocks, commands
        )
