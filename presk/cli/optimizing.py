"""What the flag `--opt` does to a command."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from presk.driver.options import opt_for
from presk.io.plans import read_profile


def inserting_opt(flags: dict[str, Any]) -> dict[str, Any]:
    profile = None if flags.get("profile") is None else read_profile(flags["profile"])
    return flags | {"inserted": (*flags["inserted"], opt_for(profile))}


class _Once(logging.Handler):
    """A command may compile one function several times."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            print(f"--opt: {text}", file=sys.stderr)


@contextmanager
def summaries_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("presk.opt"), _Once()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
