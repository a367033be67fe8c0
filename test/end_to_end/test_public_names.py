"""No released name, argument, command or flag goes away."""

import click
import public_names

from presk.cli import options


def test_every_listed_name_is_still_offered():
    listed = public_names.listed()
    assert {"presk.load", "presk serve --budget-kl", "presk-translate --to"} <= listed
    assert sorted(listed - public_names.offered()) == []


def test_every_flag_and_name_is_listed():
    unlisted = public_names.promised() - public_names.listed()
    assert sorted(unlisted) == [], "tools/public_names.py lists them"


def test_a_flag_that_is_refused_is_not_offered():
    @click.command()
    @click.option("--kept", type=click.Choice(["a"]))
    @options.refusing(["--gone"], "is gone")
    def command(kept):
        pass

    assert list(public_names.of_command("c", command)) == ["c", "c --kept", "c --kept a"]
