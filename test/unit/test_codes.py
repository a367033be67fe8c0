"""The table of codes: its examples hold, and it is complete."""

import re
import shlex
from pathlib import Path

import pytest

import presk
from presk.support.codes import all_codes

CODES = all_codes()
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("code", [c for c in CODES.values() if c.wrong], ids=lambda c: c.code)
def test_the_wrong_example_gives_the_code_and_the_right_one_nothing(
    code, cli, tmp_path, monkeypatch
):
    def run(example):
        for name, text in example.files.items():
            Path(name).write_text(text + "\n", "utf-8")
        for command in code.before:
            assert cli(*shlex.split(command)).code == 0
        return cli(*shlex.split(example.command))

    monkeypatch.chdir(tmp_path)
    wrong, right = run(code.wrong), run(code.right)
    assert f"[{code.code}]" in wrong.err
    assert wrong.code == (1 if code.code.startswith("E") else 0)
    assert right.code == 0 and not re.search(r"\[[EW]\d{4}\]", right.err)


def test_a_code_has_examples_exactly_if_a_program_can_give_it():
    sources = (path.read_text("utf-8") for path in Path(presk.__file__).parent.rglob("*.py"))
    raised = {code for text in sources for code in re.findall(r'"([EW]\d{4})"', text)}
    assert raised - {"E6002"} == {code.code for code in CODES.values() if code.wrong}


def test_help_shows_both_examples(cli):
    shown = cli("help", "e2002")
    assert shown.code == 0 and shown.out.startswith("E2002: ")
    assert re.search(r"Wrong:.*x \* 2\n.*Right:.*x \* real\(2\)\n", shown.out, re.DOTALL)
    assert "$ presk data info rows.txt" in cli("help", "E9002").out


@pytest.mark.parametrize(
    ("topic", "text"),
    [("", "serve"), ("check", "--summary"), ("data pack", "presk data pack"), ("codes", "W0001  ")],
)
def test_help_on_commands(cli, topic, text):
    shown = cli("help", *topic.split())
    assert shown.code == 0 and text in shown.out


@pytest.mark.parametrize("topic", ["E7004", "chekc", "check more"])
def test_help_refuses_what_it_does_not_know(cli, topic):
    shown = cli("help", *topic.split())
    assert shown.code == 2 and f"`{topic}`" in shown.err
