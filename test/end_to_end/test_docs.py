"""Runs the examples of the README and of docs/, each page in an empty folder of its own.

| Fence | What happens |
|---|---|
| `presk` | it must pass `presk check` |
| `presk file=NAME` | the same, and it stays as NAME for later blocks |
| `presk error=CODE` | `presk check` must report CODE |
| any language with `file=NAME` | it is saved as NAME |
| `console` | each `$ ` command must print what follows it, where `...` stands for any text |
| `python` | it is run, sharing its names with the page's earlier blocks |
| `fragment` among the words, or another language | nothing |

A command must succeed, unless its output shows an error.
"""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import reference

from presk.cli.main import main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
SHOWS_ERROR = re.compile(r"^(\[E\d{4}\]|presk[\w -]*: )|\"severity\": \"error\"", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    settings: dict[str, str]
    text: str

    @property
    def is_run(self):
        return self.language in ("presk", "console", "python") and "fragment" not in self.settings


def blocks_of(page):
    text = page.read_text("utf-8")
    for fence in FENCE.finditer(text):
        language, *words = fence[2].split() or [""]
        line = text.count("\n", 0, fence.start()) + 1
        body = re.sub(f"(?m)^{fence[1]}", "", fence[3])
        settings = dict(word.partition("=")[::2] for word in words)
        yield Block(f"{page.name}:{line}", language, settings, body)


def run_presk(arguments):
    """In this process, which saves starting Python for each example."""
    shown = io.StringIO()
    with redirect_stdout(shown), redirect_stderr(shown), pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code or 0, shown.getvalue()


def run_command(command):
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    if words[0] == "presk" and not any(re.fullmatch(r"[|&;<>()]+|.*\$.*", w) for w in words):
        return run_presk(words[1:])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", command],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return done.returncode, done.stdout


def matches(expected, shown):
    expected, shown = (re.sub(r"(?m) +$", "", text).strip("\n") for text in (expected, shown))
    return re.fullmatch(".*".join(map(re.escape, expected.split("..."))), shown, re.DOTALL)


def run_console(block):
    steps = re.split(r"(?m)^\$ ((?:.*\\\n)*.*)\n", block.text)
    assert len(steps) > 1 and not steps[0].strip(), f"{block.place} must start with `$ `"
    for command, expected in zip(steps[1::2], steps[2::2]):
        status, shown = run_command(command.replace("\\\n", " "))
        report = f"{block.place}: $ {command}\n{shown}"
        assert matches(expected, shown), report
        assert status == 0 or SHOWS_ERROR.search(expected), report


def check_program(block, name):
    _, shown = run_presk(["check", name, "--json"])
    diagnostics = json.loads(shown)["diagnostics"]
    wanted = block.settings.get("error")
    found = {d["code"] for d in diagnostics if d["severity"] == "error" or d["code"] == wanted}
    assert wanted in found if wanted else not found, f"{block.place}: {shown}"


def run_page(page):
    names = {"__name__": "example"}
    for block in blocks_of(page):
        file = Path(block.settings.get("file", "example.psk"))
        if "file" in block.settings or block.language == "presk":
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block.text, "utf-8")
        if not block.is_run:
            continue
        if block.language == "presk":
            check_program(block, str(file))
        elif block.language == "console":
            run_console(block)
        elif "file" not in block.settings:
            exec(compile(block.text, block.place, "exec"), names)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(b.is_run for b in blocks_of(p))], ids=lambda page: page.name
)
def test_the_examples_of_a_page_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize(
    "example",
    [
        "```presk\nfn f(x : ℝ[2]) -> ℝ[3] = x\n```",
        "```presk error=E2001\nfn f(x : ℝ[2]) -> ℝ[2] = x\n```",
        "```console\n$ echo one\ntwo\n```",
        "```console\n$ false\n```",
        "```python\nassert 1 == 2\n```",
    ],
)
def test_a_wrong_example_is_caught(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.md").write_text(example, "utf-8")
    with pytest.raises(AssertionError):
        run_page(Path("page.md"))


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text("utf-8")))
    return {re.sub(r"\]\(.*?\)|[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links_of(page):
    """Each as its file and its anchor."""
    text = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    found = re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_links_lead_to_files_and_their_headings():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_every_page_is_in_the_index(index):
    linked = {path for path, _ in links_of(ROOT / index)}
    assert [p.name for p in PAGES if p.resolve() not in linked and p.name != "README.md"] == []


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_current(name):
    text, written = reference.PAGES[name](), (ROOT / "docs" / name).read_text("utf-8")
    assert written == text, "run python tools/reference.py"
    assert "|  |" not in text, "a flag, an op or a name has no help or docstring"
