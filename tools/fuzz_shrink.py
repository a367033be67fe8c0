"""Makes a failing case smaller, one edit at a time, for as long as it fails in the same place."""

from __future__ import annotations

import faulthandler
import json
import os
import re
import resource
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fuzz_cases import Case, code_of
from fuzz_kinds import check
from random_programs import ENTRY

MOST_SECONDS = 60
"""Of CPU time for one case; then it counts as a hang."""

_LET = re.compile(r"(\s*let )(\w+) = (.*)")


def warm_up() -> None:
    """So that forked children inherit the imports."""
    source = "fn main(x : ℝ[3, 3]) = grad(λ u. sum(exp(u · x)))(x)"
    check(Case(source, [{}], opt=True, packed=True, twin=["kernel", "cpu"]))


def in_a_child(produce: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What `produce` yields in a forked process; last, if a signal ends that, the signal's name."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.close(reader)
            faulthandler.disable()  # a crash is an answer here
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for item in produce():
                os.write(writer, json.dumps(item).encode() + b"\n")
            status = 0
        finally:
            os._exit(status)
    os.close(writer)
    with open(reader) as lines:
        yield from map(json.loads, lines)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        yield signal.Signals(-code).name
    elif code:
        yield f"exit status {code}"


def fault_of(failure: Exception) -> str:
    """What two failures share if they have one cause."""
    frame = traceback.extract_tb(failure.__traceback__)[-1]
    kind = code_of(failure) or type(failure).__name__
    return f"{kind} in {Path(frame.filename).name}:{frame.lineno}"


def fault_in(case: Case, check: Callable[[Case], object] = check) -> str | None:
    def attempt() -> Iterator[str]:
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            check(case)
        except Exception as failure:
            yield fault_of(failure)

    return next(iter(list(in_a_child(attempt))), None)


def shrunk(case: Case, fails: Callable[[Case], object] = fault_in) -> Case | None:
    """None if it does not fail."""
    if not (fault := fails(case)):
        return None
    tried, before = {case.to_json()}, None
    while case != before:
        before = case
        for edits in (_fewer_results, _plainer_settings, _fewer_lets, _shorter_axes):
            candidates = edits(case)
            while candidate := next(candidates, None):
                if (text := candidate.to_json()) not in tried:
                    tried.add(text)
                    if fails(candidate) == fault:
                        case, candidates = candidate, edits(candidate)
    return replace(case, types={})


def _plainer_settings(case: Case) -> Iterator[Case]:
    plain = Case(case.source, case.dims, case.seed, case.kind, exact=case.exact, types=case.types)
    for dims in case.dims if len(case.dims) > 1 else ():
        yield replace(case, dims=[dims])
    for name in (field.name for field in fields(Case) if field.name != "band"):
        yield replace(case, **{name: getattr(plain, name)})
    for key, entries in case.realize.items() if isinstance(case.realize, dict) else ():
        if key not in ("default", "order"):
            yield replace(case, realize=_without(case.realize, key))
        for name in entries if isinstance(entries, dict) and key != "order" else ():
            yield replace(case, realize=case.realize | {key: _without(entries, name)})


def _without(record: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name != key}


def _fewer_results(case: Case) -> Iterator[Case]:
    *lines, results = case.source.splitlines()
    entry = next(n for n, line in enumerate(lines) if line.startswith(f"fn {ENTRY}("))
    names = [found[2] for line in lines[entry:] if (found := _LET.match(line))]
    for result in (*names, *re.findall(r"grad\(λ u\. \w+\([^()]*\)\)\(\w+\)", results)):
        yield _with_lines(case, [*lines, f"    ({result},)"])


def _fewer_lets(case: Case) -> Iterator[Case]:
    """A value becomes an argument of the entry, or one of its own operands."""
    lines = case.source.splitlines()
    entry = next(n for n, line in enumerate(lines) if line.startswith(f"fn {ENTRY}("))
    for n, line in reversed(list(enumerate(lines))):
        if not (found := _LET.match(line)):
            continue
        start, name, expression = found.groups()
        if n > entry and name in case.types:
            head = lines[entry].replace("(", f"({name} : {case.types[name]}, ", 1)
            head = head.replace(", ) uses", ") uses")
            yield _with_lines(case, [*lines[:entry], head, *lines[entry + 1 : n], *lines[n + 1 :]])
        for operand in dict.fromkeys(re.findall(r"\b[vx]_[a-z]{3}\b", expression)):
            yield _with_lines(case, [*lines[:n], f"{start}{name} = {operand}", *lines[n + 1 :]])


def _shorter_axes(case: Case) -> Iterator[Case]:
    for n, dims in enumerate(case.dims):
        for name, length in dims.items():
            for less in _smaller(length):
                yield replace(case, dims=[*case.dims[:n], dims | {name: less}, *case.dims[n + 1 :]])
    for axis, length in dict.fromkeys(re.findall(r"\b(a_[a-z]{3})2?: (\d+)(?=[],)])", case.source)):
        for less in _smaller(int(length)):
            pattern = re.compile(rf"\b({axis}2?): {length}(?=[],)])")
            types = {name: pattern.sub(rf"\1: {less}", kind) for name, kind in case.types.items()}
            yield replace(case, source=pattern.sub(rf"\1: {less}", case.source), types=types)


def _smaller(length: int) -> list[int]:
    return [less for less in dict.fromkeys((1, 2, length // 2)) if 0 < less < length]


def _with_lines(case: Case, lines: list[str]) -> Case:
    """Without the declarations, lets and formals of the entry that nothing uses any more."""
    source, before = "\n".join(lines) + "\n", None
    unused = (
        r"(?m)^ +(?:let|param|use) (?:\((\w+), (\w+)\)|(\w+)) .*\n",
        r"(?m)^(?:fn|module) (?!main)(\w+).*\n(?:[ }].*\n)*",
        r"(?<=[( ])(\w+) : (?:params \w+|key|\w+(?:\[[^]]*\])+)(?:, |(?=\) uses))"
        r"(?![\s\S]*fn main)",
    )

    def unless_used(found: re.Match[str]) -> str:
        names = filter(None, found.groups())
        return found[0] * any(len(re.findall(rf"\b{name}\b", source)) > 1 for name in names)

    while source != before:
        before = source
        for pattern in unused:
            source = re.sub(pattern, unless_used, source).replace(", ) uses", ") uses")
    return replace(case, source=source)
