"""What `presk dump` draws or typesets: the network, and functions as equations."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from presk.cli import reports
from presk.cli.output import print_json
from presk.support.decimals import natural
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from xdsl.ir import Operation

    from presk.frontend.program import Program


def _standalone(body: str, kind: str, package: str) -> str:
    head = f"\\documentclass{kind}\n\\usepackage[T1]{{fontenc}}\n"
    head += f"\\usepackage{{amsmath,amssymb{package}}}\n"
    head += "\\geometry{margin=15mm}\n" * ("geometry" in package)
    # pdfLaTeX stops at a letter that it has no font for.
    for code in sorted({f"{ord(c):04X}" for c in body if ord(c) > 0xFF}):
        declared = f"\\DeclareUnicodeCharacter{{{code}}}{{\\textrm{{[U+{code}]}}}}"
        head += f"\\ifdefined\\DeclareUnicodeCharacter{declared}\\fi\n"
    return f"{head}\\allowdisplaybreaks\n\\begin{{document}}\n{body}\\end{{document}}\n"


def print_network(program: str, form: str, flags: Mapping[str, Any]) -> None:
    from presk.reports import drawing
    from presk.reports.diagram import Diagram
    from presk.reports.explanation import lowered
    from presk.reports.network import Network

    level, name = flags["level"], flags["box"]
    if level is not None and name is not None:
        raise UsageError("give either --level or --box")
    if level not in (None, "all") and natural(level) is None:
        raise UsageError(f"--level takes a natural number or all; got `{level}`")
    if flags["module"] is not None or flags["function"] is not None:
        raise UsageError("--stage network draws one --entry; --box names a part of it")
    diagram = Diagram(Network(lowered(reports.reported(program, flags).packed().compilation, 1)))
    top = None if name is None else diagram.find(name)
    opened = [top.id] if top else diagram.opening(None if level == "all" else int(level or 1))
    view = diagram.view("shown", opened, top)
    if form == "json":
        print_json(diagram.to_json({"shown": view}))
        return
    draw = {"text": drawing.outline, "svg": drawing.svg, "tikz": drawing.tikz}[form]
    text = draw(diagram, view, flags["memory"])
    sys.stdout.write(
        _standalone(text, "[border=4pt]{standalone}", ",tikz") if flags["standalone"] else text
    )


def equations(program: Program, functions: Iterable[Operation], form: str, standalone: bool) -> str:
    from presk.reports.equations import Equations, as_latex, as_unicode, let_names

    lets, spell = let_names(program), as_latex if form == "latex" else as_unicode
    own: Iterable[Any] = functions
    text = "\n\n".join(spell(Equations(lets).function(function)) for function in own) + "\n"
    return _standalone(text, "{article}", ",geometry") if standalone else text
