"""The sections of an explanation, and the listings that are too long to stand in them."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from presk.dialects.core.structure import only_function
from presk.frontend import listing, syntax
from presk.reports import costs, memory_report
from presk.reports.document import Block, Section, attach, code, note, prose, section, table
from presk.reports.elements import STAGES, Element
from presk.reports.equations import Equations, as_unicode
from presk.reports.explanation import REWRITES, Explanation
from presk.reports.precision_section import precision_section
from presk.reports.words import (
    bound_dims,
    clipped,
    duration,
    number,
    scaled,
    share,
    shown_path,
    without_paths,
)
from presk.tune.certificate import stored_in, stored_limits, summary

_INLINE_LINES, _ROWS = 120, 60
_ENTRY = "--entry --dim --const --weights --load"
_COMPILED = f"{_ENTRY} --realize --chip --remat --insert-pass --opt --plan --profile"


def _place(element: Element) -> str:
    span = element.facts.get("span")
    return f"{span['file']}:{span['line']}" if span else ""


class Sections:
    def __init__(self, explained: Explanation) -> None:
        self.explained, self.trace, self.elements = explained, explained.trace, explained.elements
        self.memory, self.launched = explained.memory, explained.lowering.launched
        self.listings: dict[str, str] = {}
        """By their paths in the folder."""

    def command(self, name: str, flags: str, *more: str) -> str:
        given = self.explained.request.flags
        words = [word for flag in flags.split() for word in given.get(flag, ())]
        return shlex.join(["presk", *name.split(), self.explained.request.program, *words, *more])

    def _plain(self, text: str) -> str:
        return without_paths(text, self.trace.program.sources)

    def listed(self, name: str, text: str, what: str, inline: bool = True) -> Iterator[Block]:
        """A short listing stands in the document too."""
        self.listings[f"listings/{name}"] = text.rstrip("\n") + "\n"
        if inline and text.count("\n") < _INLINE_LINES:
            yield code(text)
        yield attach(f"listings/{name}", what)

    def tabled(self, name: str, header: str, rows: Iterable[Any], what: str) -> Iterator[Block]:
        """A long table is cut, and stands whole in a listing."""
        whole = table(header, rows)
        yield whole | {"rows": whole["rows"][:_ROWS]}
        if len(whole["rows"]) > _ROWS:
            yield from self.listed(name, _tabs(whole), f"all {len(whole['rows'])} {what}", False)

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
        sections.append(
            section("Appendix", "Commands", "What reproduces each section.", [code(commands, "sh")])
        )
        dims = bound_dims(dict(explained.options.dims))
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
            "subtitle": f"What the compiler did{dims and f' with {dims}'}, in {explained.realization_name}.",
            "header": [
                table("Parameter|Value", parameters),
                table("File|SHA-256", request.files.items()),
            ],
            "sections": sections,
        }

    @property
    def _chip(self) -> str:
        name, level = self.explained.options.chip, self.explained.lowering.memory.host.cpu.data
        return name + f" ({level})" * (level != name)

    def _summary(self) -> Section:
        explained, errors, memory = self.explained, self.explained.errors, self.memory
        root, params, timing = explained.diagram.network.root, memory["params"], explained.timing
        types = Counter(x["type"] for x in errors.sites.values() if x["role"] == "decision")
        launches = sum(each.runs for each in self.launched)
        nests = sum(each.runs * len(each.nests) for each in self.launched)
        certificate, cache = stored_in(explained.options.realize), memory["cache"]
        figures: list[tuple[str, str, str]] = [
            ("parameters", f"{params['count']:,}, in {scaled(params['bytes'], 'B')}", "fact"),
            ("work and traffic", f"{scaled(root.work, 'FLOP')}, {scaled(root.bytes, 'B')}", "fact"),
            ("types", ", ".join(f"{n} in {type}" for type, n in types.most_common()), "decision"),
            ("budget", number(errors.budget), "parameter"),
            ("error, by its terms", number(errors.estimate), "estimate"),
            (
                "error, at most",
                number(errors.bounds["cond"].error) if errors.bounds else "",
                "bound",
            ),
            ("gap to the reference", number(errors.gap and errors.gap.size), "measurement"),
            (
                "certificate",
                summary(certificate) if certificate and stored_limits(certificate) else "",
                "measurement",
            ),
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
                    clipped(texts[row["file"]][row["line"] - 1], 90),
                )

    def _source(self) -> Section:
        blocks = list[Block]()
        for each in self.explained.sources:
            lines = each["text"].removesuffix("\n").split("\n")
            text = "\n".join(f"{n:4}  {line}".rstrip() for n, line in enumerate(lines, 1))
            shown = self.listed(f"source-{each['id']}.txt", text, each["path"], False)
            blocks += [*[code(text)] * (each["id"] == 0), *shown]
        warnings = [
            (
                x.code,
                f"{shown_path(x.labels[0].span.file)}:{x.labels[0].span.line}" if x.labels else "",
                self._plain(x.message),
            )
            for x in self.explained.reported.compilation.warnings
        ]
        blocks.append(
            table("Code|Place|Message", warnings)
            if warnings
            else prose("There are no diagnostics.")
        )
        return section(
            "1",
            "Source",
            "The program as it was read.",
            blocks,
            [self.command("dump", "--const", "--stage", "source")],
        )

    def _elaboration(self) -> Section:
        program = self.trace.program
        assertions = [
            (f"{shown_path(file.path)}:{at.span.line}", clipped(at.text, 90), how)
            for file in program.files
            for at in (x.condition.at for x in file.declarations if isinstance(x, syntax.Assertion))
            for names in [
                [
                    n
                    for n in file.dims
                    if n in "".join(c if c.isalnum() or c == "_" else " " for c in at.text).split()
                ]
            ]
            for how in [
                f"proved for every {', '.join(names)} within its bounds"
                if names
                else "computed from constants"
            ]
        ]
        headers = [x for x in self.elements.of("elab") if "equation" in x.facts]
        analyses = {
            x.name: listing.analysis(x).partition(" : ")[2] for x in program.functions if x.body
        }
        leaves = (
            (x["name"], x["count"], x["type"], x["bytes"]) for x in self.memory["params"]["leaves"]
        )
        blocks = [
            table("Place|Assertion|How it was decided", assertions)
            if assertions
            else prose("There are no static assertions."),
            table(
                "Function|Regularity and effects",
                ((x.label, analyses.get(x.group, "")) for x in headers),
            ),
            *self.listed(
                "equations.txt",
                "\n\n".join(x.facts["equation"] for x in headers),
                "each function as equations",
            ),
            *self.tabled("parameters.tsv", "Parameter|Numbers>|Type|Bytes>", leaves, "parameters"),
            *self.listed(
                "elab.txt", self._plain(listing.elaborated(program)), "every declaration", False
            ),
        ]
        commands = [
            self.command("dump", "--const", "--stage", "elab", *more)
            for more in ((), ("--format", "unicode"))
        ]
        return section(
            "2",
            "Elaboration",
            "The functions that the entry reaches, as checked.",
            blocks,
            commands,
        )

    def _core(self) -> Section:
        bindings = [x for x in self.elements.of("core") if "op" in x.facts]
        lines = (
            f"{x.key}  {x.label}" + (f" : {x.facts['shape']}" if "shape" in x.facts else "")
            for x in bindings
        )
        blocks = [prose(f"With every call inlined, the entry has {len(bindings):,} bindings.")]
        blocks += self.listed("core.txt", "\n".join(lines), "each binding, after its site")
        index = (
            (
                x.id,
                x.facts["site"],
                _place(x),
                x.facts.get("call", ""),
                " ".join(self._groups(x)),
                x.ends or "",
            )
            for stage in ("core", "ad")
            for x in self.elements.of(stage)
        )
        text = _tabs(table("element|site|line|call|groups|ends", index))
        blocks += self.listed(
            "site-index.tsv", text, "the line of each site, and its groups", False
        )
        return section(
            "3",
            "Core",
            "One flat function over the reals.",
            blocks,
            [self.command("dump", _ENTRY, "--stage", "core")],
        )

    def _groups(self, element: Element) -> Iterable[str]:
        return dict.fromkeys(
            group.key for _, group in self.explained.lowering.homes.get(element.id, ())
        )

    def _derivatives(self) -> Section:
        blocks = [prose("The entry takes no derivative.")]
        if adjoints := self.elements.of("ad"):
            used = Counter(self.elements.links[x.id].details["rule"] for x in adjoints)
            rules = (
                (name, rule.text, used[name]) for name, rule in self.trace.adjoint_rules.items()
            )
            text = as_unicode(Equations(self.trace.lets).function(only_function(self.trace.core)))
            blocks = [table("Operation|Rule|Bindings>", rules)]
            blocks += self.listed("derivatives.txt", text, "the entry with its derivatives")
        command = self.command(
            "dump", f"{_ENTRY} --remat", "--stage", "core-after-ad", "--format", "unicode"
        )
        return section(
            "4", "Derivatives", "Reverse mode: a bar marks a cotangent.", blocks, [command]
        )

    def _rewrites(self) -> Section:
        made: dict[tuple[str, str], list[Element]] = {}
        for element in self.elements.of("opt"):
            if link := self.elements.links.get(element.id):
                made.setdefault((link.parents[0], link.details["rule"]), []).append(element)
        rows = []
        for (parent, rule), elements in made.items():
            before = next(x for x in self.elements.lineage(parent) if x.stage != "precision")
            rows.append(
                (
                    elements[0].facts["site"],
                    rule,
                    before.label,
                    "; ".join(x.label for x in elements),
                )
            )
        blocks = (
            list(self.tabled("rewrites.tsv", "Site|Pass|Before|After", rows, "rewrites"))
            if rows
            else [prose("Nothing was rewritten.")]
        )
        folded = (
            (
                ", ".join(x.weights),
                ", ".join(
                    name
                    for name, used in zip(REWRITES, (x.balance, x.rotate > 1, x.centre))
                    if used
                ),
            )
            for x in self.explained.realization.rewrites
        )
        blocks.append(table("Weights|Rewritten to round better by", folded))
        return section(
            "5",
            "Rewrites",
            "What Core's passes made of each binding.",
            blocks,
            [self.command("dump", _COMPILED, "--stage", "realize")],
        )

    def _fusion(self) -> Section:
        rows = (
            (
                x.group.key,
                x.group.label,
                x.group.facts["call"],
                x.runs,
                x.runs * (len(x.nests) - 1),
                link.details["stop"] if link else "",
            )
            for x in self.launched
            for link in [self.elements.links.get(x.group.id)]
        )
        blocks = list(
            self.tabled(
                "groups.tsv", "Group|Members|Call|Runs>|Launches saved>|Why it ends", rows, "groups"
            )
        )
        report = "\n".join(map(str, self.trace.candidates))
        blocks += (
            self.listed("fusion.txt", report, "what each rule found, and its outcome")
            if report
            else [prose("No rule found anything to fuse.")]
        )
        return section(
            "7",
            "Fusion",
            "The nests that run together, tile by tile.",
            blocks,
            [self.command("dump", _COMPILED, "--stage", "realize")],
        )

    def _plan(self) -> Section:
        nests = sorted(self.elements.of("layout"), key=lambda x: -x.facts["predicted_us"])
        rows = (
            (
                x.key,
                x.facts["site"],
                x.facts["call"],
                x.facts["order"],
                duration(x.facts["predicted_us"]),
                *map(duration, x.facts["terms"].values()),
            )
            for x in nests
        )
        blocks = [
            prose(
                f"The chip is {self._chip}. Times are estimates for a nominal machine: {costs.MACHINE}. --measure gives this machine's."
            )
        ]
        blocks += self.tabled(
            "nests.tsv", "Nest|Site|Call|Layout|Time>|Arithmetic>|Traffic>|Launch>", rows, "nests"
        )
        reasons = (
            f"{x.key} {x.facts['site']}: {x.facts['order']}: {x.facts['why']}"
            for x in self.elements.of("layout")
        )
        blocks += self.listed(
            "plan-reasons.txt", "\n".join(reasons), "why each nest has its layout", False
        )
        return section(
            "8",
            "Machine and plan",
            "How each nest's loops run. No layout changes a bit.",
            blocks,
            [self.command("dump", _COMPILED, "--stage", "realize")],
        )

    def _kernels(self) -> Section:
        kernels, texts = self.elements.of("kernel"), []
        for kernel in kernels:
            nests = self.elements.links[kernel.id].parents
            sites = dict.fromkeys(self.elements[nest].facts["site"] for nest in nests)
            texts.append(f"// {kernel.key}: {', '.join(sites)}\n{kernel.facts['text']}\n")
        rows = (
            (
                x.launch.key,
                x.kernel.label,
                x.kernel.facts["dtype"],
                x.runs,
                ", ".join(dict.fromkeys(n.facts["site"] for n in x.nests)),
                x.launch.facts["live_bytes"],
            )
            for x in self.launched
        )
        blocks = [
            prose(
                f"The host function has {len(self.launched)} launches of {len(kernels)} kernels; equal kernels are shared."
            )
        ]
        blocks += self.tabled(
            "launches.tsv", "Launch|Kernel|Computes in|Runs>|Sites|Live bytes>", rows, "launches"
        )
        blocks += self.listed("kernels.txt", "\n".join(texts), "each kernel, under its sites")
        return section(
            "9",
            "Kernels",
            "Loops, loads, stores and vector arithmetic.",
            blocks,
            [self.command("dump", _COMPILED, "--stage", "kernel")],
        )

    def _targets(self) -> Section:
        explained, blocks, commands = self.explained, list[Block](), list[str]()
        for target in explained.request.targets:
            if target == "native":
                own = "explain.json and the page show its instructions against each kernel's lines"
                blocks.append(
                    prose(
                        f"native: {explained.not_native or f'machine code for {self._chip}; {own}'}."
                    )
                )
                commands.append(self.command("dump", _COMPILED, "--stage", "llvm"))
            else:
                blocks.append(
                    attach(f"artifacts/{target}/", f"what presk export --target {target} writes")
                )
                flags = (
                    f"{_COMPILED} --seed --threads"
                    if target == "c"
                    else "--dim --const --weights --seed --remat"
                )
                commands.append(self.command("export", flags, "--target", target, "-o", target))
        blocks.append(
            attach(
                "artifacts/SHA256SUMS",
                "the realization and the other artifacts, each with its hash",
            )
        )
        return section("10", "Targets", "What runs the kernels.", blocks, commands)

    def _measurements(self) -> Iterator[Section]:
        if (timing := self.explained.timing) is None:
            return
        gap, inside = self.explained.errors.gap, sum(timing.launches)
        figures = [
            ("gap to the reference", number(gap.size) if gap else "not measured"),
            ("a call: the median of 21, after 3", duration(timing.call)),
            (
                "the fastest and the slowest",
                f"{duration(timing.fastest)}, {duration(timing.slowest)}",
            ),
            ("outside the kernels", duration(max(timing.call - inside, 0))),
            *((name, duration(spent)) for name, spent in timing.phases.items()),
            ("threads", timing.threads),
            ("load average", f"{timing.load:.2f}"),
        ]
        rows = (
            (
                x.launch.key,
                x.kernel.label,
                x.group.facts["call"],
                duration(spent),
                share(spent, inside),
                duration(x.microseconds),
                f"{spent / (x.microseconds or 1):.2f}",
            )
            for x, spent in sorted(zip(self.launched, timing.launches), key=lambda pair: -pair[1])
        )
        blocks = [table("Figure|Value", figures)]
        blocks += self.tabled(
            "times.tsv", "Launch|Kernel|Call|Measured>|Share>|Predicted>|Ratio>", rows, "launches"
        )
        yield section("11", "Measurements", "On this machine, as it was loaded then.", blocks)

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
        purpose = "The largest error terms and the slowest nests, or those of --site, through every stage."
        return section("12", "Traced sites", purpose, sections=sections)

    def _memory(self) -> Section:
        memory, flags = self.memory, f"{_COMPILED} --threads"
        blocks, commands = (
            [code(memory_report.entry_lines(memory))],
            [self.command("memory", flags)],
        )
        if (cache := memory["cache"]) and cache.get("states"):
            blocks.append(
                prose(f"The entry is proved causal along {cache['time']}. Its derived cache keeps:")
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


def _tabs(whole: Block) -> str:
    return "\n".join(
        "\t".join(clipped(x, 2000) for x in row) for row in (whole["header"], *whole["rows"])
    )
