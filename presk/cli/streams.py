"""Makes the standard streams usable, however the process was started."""

from __future__ import annotations

import io
import os
import sys

_STREAMS = {
    "stdin": ("r", "surrogateescape"),
    "stdout": ("w", "surrogateescape"),
    "stderr": ("w", "backslashreplace"),
}


def leave_ascii() -> None:
    """Starts again in Python's UTF-8 mode, if the locale can name no file with an accent."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, {**os.environ, "PYTHONUTF8": "1"})


def prepare() -> None:
    """A closed stream becomes the null device, so that no later file takes its descriptor."""
    for name, (mode, errors) in _STREAMS.items():
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors=errors))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper) and (mode == "w" or stream.encoding != "utf-8"):
            stream.reconfigure(encoding="utf-8", errors=errors)


def drop_unwritable() -> None:
    """Python flushes once more as it exits, and would report a failure in its own way."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
