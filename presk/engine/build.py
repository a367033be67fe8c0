"""A build: the sizes of one circuit. It drives the compiler, the simulator and the RTL."""

from __future__ import annotations

import json
import os
import tomllib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from presk.io.text import read_text
from presk.support.diagnostics import UsageError
from presk.support.files import PathName
from presk.support.records import record_of, require_version

NAMED_BUILDS = ("small", "card")
VERSION = 1

_RANGES = {
    "channels": (1, 16),
    "channel_lines": (1, 1 << 28),
    "store_beats": (1, 1 << 20),
    "rows": (1, 256),
    "contexts": (1, 16),
    "table_entries": (1, 1 << 16),
    "max_ring_rows": (1, 1 << 20),
    "attend_lanes": (16, 1024),
    "slow": (1, 16),
    "latency": (1, 1 << 16),
}
_POWERS_OF_TWO = ("channels", "attend_lanes", "slow")


@dataclass(frozen=True)
class Build:
    channels: int
    channel_lines: int
    """The capacity of each channel."""
    store_beats: int
    """Of each context."""
    rows: int
    """The sequences that one context can run in a step."""
    contexts: int
    table_entries: int
    max_ring_rows: int
    fp: str
    """The multiplier: `soft` or `hard`."""
    attend_lanes: int
    """This and the next two change cycles, never bits."""
    slow: int
    """Cycles a beat for div, sqrt and exp."""
    latency: int
    """Cycles until a memory job's first line."""
    name: str = field(default="", compare=False)

    @property
    def streaming(self) -> str:
        """The signature of the weights' packing."""
        return f"presk{VERSION}/{self.channels}"

    @property
    def hard(self) -> bool:
        return self.fp == "hard"

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "name"}

    def to_toml(self) -> str:
        settings = {"version": VERSION} | self.settings()
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def load_build(name: PathName) -> Build:
    """`small`, `card`, or the path of a TOML file."""
    name = os.fspath(name)
    if name in NAMED_BUILDS:
        return parse_build(read_text(Path(__file__).parent / "builds" / f"{name}.toml"), name)
    if not os.path.isfile(name):
        raise UsageError(f"no build `{name}`; use {', '.join(NAMED_BUILDS)} or a TOML file")
    return parse_build(read_text(name), name)


def roomiest(build: Build) -> Build:
    """The same bits, on one channel and with every capacity at its most."""
    capacities = "channel_lines", "store_beats", "table_entries", "max_ring_rows"
    return replace(build, channels=1, contexts=1, **{key: _RANGES[key][1] for key in capacities})


def parse_build(text: str, name: str) -> Build:
    try:
        given = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        require_version(given, VERSION)
        settings = record_of(given, (*_RANGES, "fp"), ("version",))
        settings.pop("version", None)
        _check(settings)
    except RecursionError:
        raise UsageError(f"{name}: it is nested too deeply") from None
    except ValueError as fault:
        raise UsageError(f"{name}: {fault}") from None
    return Build(**settings, name=name)


def _check(settings: dict[str, Any]) -> None:
    for key, (least, most) in _RANGES.items():
        value = settings[key]
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"`{key}` is a whole number from {least} to {most}, not {value!r}")
        if key in _POWERS_OF_TWO and value & (value - 1):
            raise ValueError(f"`{key}` is a power of two, not {value}")
    if settings["fp"] not in ("soft", "hard"):
        raise ValueError(f'`fp` is "soft" or "hard", not {settings["fp"]!r}')
