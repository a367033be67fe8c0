"""Sections 1 to 5 of an explanation: from the source to rewritten Core."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from presk.dialects.core.structure import only_function
from presk.frontend import listing, syntax
from presk.frontend.program import File
from presk.reports.document import Block, Section, code, note, prose, section, table
from presk.reports.elements import Element
from presk.reports.equations import Equations, as_unicode
from presk.reports.words import clipped, shown_path
from presk.reports.writer import COMPILED, ENTRY, Writer, tabs


def _place(element: Element) -> str:
    span = element.facts.get("span")
    return f"{span['file']}:{span['line']}" if span else ""


def _decided(assertion: syntax.Assertion, file: File) -> str:
    if names := [x for x in file.dims if x in re.findall(r"\w+", assertion.condition.at.text)]:
        return f"proved for every {', '.join(names)} within the bounds"
    return "computed from constants"


class CoreSections(Writer):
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
            (f"{shown_path(file.path)}:{x.at.span.line}", clipped(x.at.text, 90), _decided(x, file))
            for file in program.files
            for x in file.declarations
            if isinstance(x, syntax.Assertion)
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
        text = tabs(table("element|site|line|call|groups|ends", index))
        blocks += self.listed(
            "site-index.tsv", text, "the line of each site, and its groups", False
        )
        return section(
            "3",
            "Core",
            "One flat function over the reals.",
            blocks,
            [self.command("dump", ENTRY, "--stage", "core")],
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
            "dump", f"{ENTRY} --remat", "--stage", "core-after-ad", "--format", "unicode"
        )
        return section(
            "4", "Derivatives", "Reverse mode: a bar marks a cotangent.", blocks, [command]
        )

    def _rewrites(self) -> Section:
        made: dict[tuple[str, str, str], list[str]] = {}
        for element in self.elements.of("opt"):
            if link := self.elements.links.get(element.id):
                how = link.parents[0], link.details["pass"], link.details["rule"]
                made.setdefault(how, []).append(element.label)
        made |= {(mark, *how): ["nothing"] for mark, how in self.trace.removals.items()}
        rows = []
        for (parent, *how), labels in made.items():
            before = next(x for x in self.elements.lineage(parent) if x.stage != "precision")
            rows.append((before.facts.get("site", ""), *how, before.label, "; ".join(labels)))
        blocks = (
            list(self.tabled("rewrites.tsv", "Site|Pass|Rule|Before|After", rows, "rewrites"))
            if rows
            else [prose("Nothing was rewritten.")]
        )
        blocks += [note(f"--opt: {self.trace.summary}.")] * bool(self.trace.summary)
        rewrites = self.explained.realization.rewrites
        folded = ((", ".join(x.weights), ", ".join(x.rules)) for x in rewrites)
        blocks.append(table("Weights|Rewritten to round better by", folded))
        return section(
            "5",
            "Rewrites",
            "What Core's passes made of each binding.",
            blocks,
            [self.command("dump", COMPILED, "--stage", "realize")],
        )
