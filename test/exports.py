"""Exporting and building in the tests."""

import io
import shutil
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import fuzz_export
import pytest

from presk.cli.main import presk, run


def need(*programs):
    if missing := [name for name in programs if shutil.which(name) is None]:
        pytest.skip(f"{missing[0]} is not installed")


class Builds(fuzz_export.Builds):
    def program(self, folder, build, own=()):
        need(fuzz_export.BUILDS[build].split()[0], *["qemu-aarch64"] * (build == "aarch64"))
        return super().program(folder, build, own)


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
    need(*{"gcc", "make"} & {words[0]})
    done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert done.returncode == status, done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    return done


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
