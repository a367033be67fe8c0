"""`presk check`: reports, JSON, exit statuses, and sources as editors save them."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import presk
from presk.frontend import check_program
from presk.frontend.emit import emit_module
from presk.support.render import render
from presk.support.source import BOM, MAX_SOURCE_BYTES

GPT2 = Path(presk.__file__).parent / "models" / "gpt2.psk"
WRONG = "dim T\nfn pool(θ : ℝ[seq: T]) -> ℝ =\n  sum(θ) + mean(axis sec, θ)  -- ∑\n"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(data, name="a.psk"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def test_a_correct_program_prints_nothing(cli):
    done = cli("check", GPT2)
    assert (done.code, done.out, done.err) == (0, "", "")


def test_the_report(cli):
    done = cli("check", saved(WRONG))
    assert (done.code, done.out) == (1, "")
    assert done.err.splitlines() == [
        "[E2008] Error: there is no axis `sec`",
        "   ,-[ a.psk:3:22 ]",
        "   |",
        " 3 |   sum(θ) + mean(axis sec, θ)  -- ∑",
        "   |                      ^|^",
        "   |                       `--- the shape is `[seq: T]`",
        "   |",
        "   | Help: did you mean `seq`?",
        "---'",
    ]


def test_a_span_of_several_lines_is_marked_in_the_margin(cli):
    report = cli("check", saved("\n" * 8 + "fn f(x : ℝ) -> nat = x\n  + x\n")).err
    assert "\n  9 | ,-> fn f(x : ℝ) -> nat = x\n 10 | |->   + x\n    | `---- expected" in report


def test_labels_in_two_files_show_both(cli):
    saved("fn g(x : ℝ) = x", "lib.psk")
    report = cli("check", saved('import "lib.psk" as lib\nfn f() = lib.g()')).err
    assert re.search(r"a.psk:2:10 .*lib.g\(\).*lib.psk:1:4 .*takes `x`", report, re.DOTALL)


def test_a_very_long_line_is_cut_around_the_span(cli):
    terms = " + x" * 1000
    report = cli("check", saved(f"fn f(x : ℝ) = x{terms} + oops{terms}")).err.splitlines()
    assert max(map(len, report)) < 200 and report[3].index("oops") == report[4].index("^")


def test_colour_is_for_terminals_only(cli):
    with pytest.raises(presk.PreskError) as failure:
        check_program(saved(WRONG))
    assert "\x1b[" in (fancy := render(failure.value.diagnostics, fancy=True)) and "╭─[" in fancy
    assert "\x1b" not in cli("check", saved("const A = \x1b[31m")).err


def test_json(cli):
    done = cli("check", saved(WRONG), "--json", "--summary")
    start = WRONG.encode().index(b"sec")
    place = {"file": "a.psk", "line": 3, "col": 22, "start": start, "end": start + 3}
    diagnostic = {
        **{"code": "E2008", "severity": "error", "message": "there is no axis `sec`", "notes": []},
        "labels": [place | {"text": "the shape is `[seq: T]`"}],
        "help": "did you mean `seq`?",
    }
    assert (done.code, done.err) == (1, "")
    assert json.loads(done.out) == {"file": "a.psk", "ok": False, "diagnostics": [diagnostic]}


def test_a_warning_is_no_failure(cli):
    done = cli("check", saved("fn f(x : ℝ[N]) = x"), "--json")
    report = json.loads(done.out)
    assert done.code == 0 and report["ok"] and report["diagnostics"][0]["severity"] == "warning"


def test_an_unreadable_file_is_a_usage_error(cli):
    done = cli("check", "absent.psk", "--json")
    assert done.code == 2 and done.err.startswith("presk check: cannot read `absent.psk`")
    assert json.loads(done.out) == {"file": "absent.psk", "ok": False, "diagnostics": []}


def test_flags(cli):
    assert (
        "GPT2.apply : ℝ[batch: B, seq: T, vocab: 7]"
        in cli("check", GPT2, "--summary", "--const", "VOCAB=7").out
    )
    assert cli("check", GPT2, "--const", "VOCAB").code == 2
    assert "cannot read e.json" in cli("check", GPT2, "--precision", "e.json").err


SAVINGS = {
    "BOM": lambda data: BOM + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "no last line end": bytes.rstrip,
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_how_a_source_is_saved_changes_nothing(cli, save):
    clean = cli("check", saved(GPT2.read_bytes()), "--summary")
    assert cli("check", saved(save(GPT2.read_bytes())), "--summary") == clean
    for text, line, col in (WRONG, 3, 22), ("const A = sec\n", 1, 11):
        data = save(text.encode())
        (label,) = json.loads(cli("check", saved(data), "--json").out)["diagnostics"][0]["labels"]
        assert (label["line"], label["col"], data[label["start"] : label["end"]]) == (
            line,
            col,
            b"sec",
        )
        rows = cli("check", "a.psk").err.split("\n")
        assert rows[3].index("sec") == rows[4].index("^")


@pytest.mark.parametrize(
    ("data", "report"),
    [
        ("-- café\nconst é = 1".encode() + b"\xe9", r"\[E0002\].*0xE9.*a.psk:2:12"),
        ("const A = 1".encode("utf-16"), r"\[E0002\].*save the file as UTF-8"),
        (b" " * (MAX_SOURCE_BYTES + 1), r"\[E0010\].*4 MiB"),
    ],
    ids=["Latin-1", "UTF-16", "too large"],
)
def test_what_is_no_source_gets_a_code(cli, data, report):
    done = cli("check", saved(data))
    assert done.code == 1 and re.match(report, done.err, re.DOTALL)
    assert cli("check", saved('import "a.psk" as a', "b.psk")).err.startswith("[E1002]")


def test_lines_that_end_with_cr_alone_are_not_taken_for_one_comment(cli):
    done = cli("check", saved(GPT2.read_bytes().replace(b"\n", b"\r")))
    assert done.code == 1 and "CR alone" in done.err
    assert "CR alone" in cli("check", saved(b"dim B\rdim T\r")).err


def test_check_imports_no_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "presk", "check", GPT2]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "presk.frontend" in imported and not re.search(
        r"\| +(xdsl|numpy|rich|importlib.metadata)\b", imported
    )


def test_a_damaged_program_is_refused_or_valid():
    draw, tokens = random.Random(0), re.findall(r"\w+|\n|--.*|\S| +", GPT2.read_text("utf-8"))
    words = [n for n, token in enumerate(tokens) if token[0].isalnum()]
    outcomes = set()
    for _ in range(120):
        damaged, places = list(tokens), draw.choice([words, words, range(len(tokens))])
        damaged[draw.choice(places)] = tokens[draw.choice(places)]
        try:
            emit_module(check_program("a.psk", text="".join(damaged))).verify()
        except presk.PreskError as failure:
            outcomes.add(failure.diagnostics[-1].code[:2])
    assert {"E0", "E1", "E2"} <= outcomes


def test_a_waiting_lambda_costs_nothing_until_it_is_applied(cli, monkeypatch):
    from presk.frontend.types import Rewrite

    def resolutions(count):
        made = [f"let f{n} = λ y. y * x{n}\nlet x{n + 1} = same(x{n})" for n in range(count)]
        applied = [f"let x0 = f{n}(x0)" for n in range(count)]
        body = "\n".join([*made, *applied, "x0"])
        calls.clear()
        done = cli("check", saved(f"fn same(x : ℝ[3]) -> ℝ[3] = x\nfn f(x0 : ℝ[3]) =\n{body}"))
        assert (done.code, done.err) == (0, "")
        return len(calls)

    calls, resolve = [], Rewrite.__call__
    monkeypatch.setattr(Rewrite, "__call__", lambda *given: calls.append(1) or resolve(*given))
    assert resolutions(300) < 11 * resolutions(30)
