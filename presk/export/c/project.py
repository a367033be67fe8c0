"""What every C folder has: the runtime, the Makefile, the README and the check."""

from __future__ import annotations

import re
from collections.abc import Mapping
from string import Template

from presk.export.folder import Content
from presk.numerics.realization import parse_realization
from presk.targets.c import runtime_file

_RUNTIME = ("presk_rt.h", "presk_rt.c", "presk_libm.c", "presk_team.h")


def realization_name(realize: str) -> str:
    is_record = realize.startswith("{")
    return f"a realization on {parse_realization(realize).default}" if is_record else realize


def project(
    program: str, own: Mapping[str, Content], check: str, facts: Mapping[str, object], **names: str
) -> dict[str, Content]:
    """`check` is the lines of `check.sh` that run the program, and `names` fill in the README."""
    files: dict[str, Content] = {**own, **{name: runtime_file(name) for name in _RUNTIME}}
    variables = {
        "PROGRAM": program,
        "SOURCES": " ".join(name for name in files if name.endswith(".c")),
        "COMPILED": " ".join(name for name in files if name.endswith(".o")),
    }
    head = "".join(f"{name} = {value}".rstrip() + "\n" for name, value in variables.items())
    table = "".join(f"| {name} | {_as_text(str(value))} |\n" for name, value in facts.items())
    readme = Template(runtime_file(f"{program}.md")).substitute(facts=table, **names)
    return files | {
        "Makefile": f"{head}\n{runtime_file('Makefile.mk')}",
        "README.md": readme,
        "conformance/check.sh": runtime_file("check.sh") + check,
    }


def _as_text(text: str) -> str:
    shown = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"[\\`*\[\]<>|&]|\b_|_\b", r"\\\g<0>", shown)
