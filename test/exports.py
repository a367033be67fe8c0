"""Exporting and building in the tests."""

import io
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import pytest

from presk.cli.main import presk, run


def presk_says(*arguments, status=0):
    """For fixtures, which cannot have `cli`. Returns stdout, and then stderr."""
    with redirect_stdout(out := io.StringIO()), redirect_stderr(err := io.StringIO()):
        assert run(presk, "presk", list(map(str, arguments))) == status, err.getvalue()
    return out.getvalue(), err.getvalue()


def export(program, folder, *flags, target="c"):
    presk_says("export", program, "--target", target, "-o", folder, *flags)
    return folder


def execute(*command, status=0, **options):
    """No sanitizer may speak, whatever the status."""
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert done.returncode == status, done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    return done


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
