"""`engine.txt`: what a host must know of a program, and whether a build can run it."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass

from presk.engine.build import Build
from presk.engine.layout import Config
from presk.engine.tables import KNOBS, LANES, Slot
from presk.io.text import lines_of
from presk.support.diagnostics import UsageError

_REQUIRED = (
    *("knobs", "space", "base", "granule_log2", "job_words", "residual", "logits", "tokens"),
    *("hidden", "vocab", "ring_rows", "regions", "region", "sequences", "ctx", "channels", "store"),
)
_OMITTED = {"streaming": "", "greedy": False, "contexts": 1, "fp": "soft"}
_KEYS = (*_REQUIRED, *_OMITTED)
_MOST_GRANULE_LOG2 = 16


@dataclass(frozen=True)
class EngineProgram:
    """The fields are in the order of the file's lines."""

    knobs: int
    space: int
    base: int
    granule_log2: int
    job_words: int
    residual: Slot
    logits: Slot
    tokens: int
    hidden: int
    vocab: int
    ring_rows: int
    regions: int
    region: int
    sequences: int
    ctx: int
    channel_lines: tuple[int, ...]
    store_beats: int
    streaming: str = ""
    greedy: bool = False
    contexts: int = 1
    fp_unit: str = "soft"

    @property
    def rows(self) -> int:
        """Of each context."""
        return self.sequences // self.contexts

    @property
    def config(self) -> Config:
        return Config(
            self.channel_lines, self.knobs, self.space, self.base, self.granule_log2, self.ring_rows
        )

    def to_text(self) -> str:
        lines = []
        for key, value in zip(_KEYS, astuple(self), strict=True):
            if key in _OMITTED and value == _OMITTED[key]:
                continue
            values = value if isinstance(value, tuple) else [int(value) if value is True else value]
            lines.append(" ".join(map(str, [key, *values])) + "\n")
        return "".join(lines)


def parse_program(text: str, source: str = "engine.txt") -> EngineProgram:
    found: dict = {}
    for number, line in enumerate(lines_of(text), 1):
        if not (words := line.split()):
            continue
        try:
            if words[0] in found:
                raise ValueError(f"`{words[0]}` is given twice")
            found[words[0]] = _value(words[0], words[1:])
        except ValueError as fault:
            raise UsageError(f"{source}:{number}: {fault}") from None
    if missing := [key for key in _REQUIRED if key not in found]:
        raise UsageError(f"{source}: `{missing[0]}` is missing")
    program = EngineProgram(*((_OMITTED | found)[key] for key in _KEYS))
    if why := _contradiction(program):
        raise UsageError(f"{source}: {why}")
    return program


def _value(key: str, words: list[str]) -> object:
    if key not in _KEYS:
        raise ValueError(f"unknown key `{key[:40]}`")
    wanted = 2 if key in ("residual", "logits") else max(len(words), 1) if key == "channels" else 1
    if len(words) != wanted:
        raise ValueError(f"`{key}` takes {wanted} value{'s' * (wanted > 1)}, not {len(words)}")
    if key == "fp" and words[0] != "hard":
        raise ValueError(f"`fp` can only be `hard`, not `{words[0][:40]}`")
    if key in ("fp", "streaming"):
        return words[0]
    for word in words:
        if not re.fullmatch(r"[0-9]{1,10}", word) or int(word) >= 1 << 32:
            raise ValueError(f"`{key}` takes whole numbers below 2^32, not `{word[:40]}`")
    numbers = tuple(map(int, words))
    if key == "greedy" and numbers[0] != 1:
        raise ValueError(f"`greedy` can only be 1, not {numbers[0]}")
    if key == "contexts" and numbers[0] < 2:
        raise ValueError(f"`contexts` is at least 2 when it is given, not {numbers[0]}")
    if key == "channels":
        return numbers
    return Slot(*numbers) if wanted == 2 else True if key == "greedy" else numbers[0]


def _contradiction(p: EngineProgram) -> str | None:
    for key in ("ring_rows", "tokens", "hidden", "vocab", "sequences", "ctx"):
        if getattr(p, key) == 0:
            return f"`{key}` is 0"
    if p.hidden > LANES * p.residual.beats:
        return f"`hidden` is {p.hidden}, and the residual slot holds {LANES * p.residual.beats}"
    if p.logits.beats == 0:
        return "the logits slot is empty"
    if not p.greedy and p.vocab > LANES * p.logits.beats:
        return f"`vocab` is {p.vocab}, and the logits slot holds {LANES * p.logits.beats}"
    if p.sequences % p.contexts:
        return f"{p.contexts} contexts do not divide {p.sequences} sequences"
    if p.granule_log2 > _MOST_GRANULE_LOG2:
        return f"`granule_log2` is {p.granule_log2}, and at most {_MOST_GRANULE_LOG2}"
    for name, slot in (("residual", p.residual), ("logits", p.logits)):
        if (end := slot.first + p.rows * slot.beats) > p.store_beats:
            return f"the {name} slot ends at beat {end}, and `store` is {p.store_beats}"
    return None


def require_streaming(program: EngineProgram, build: Build) -> None:
    if program.streaming != build.streaming:
        packed = f"`{program.streaming}`" if program.streaming else "no streaming unit"
        raise UsageError(
            f"the weights are packed for {packed}, and the build has `{build.streaming}`"
        )
    if len(program.channel_lines) != build.channels:
        raise _mismatch("channels", len(program.channel_lines), build.channels)
    if program.knobs not in KNOBS:
        raise UsageError(f"the program needs knobs {program.knobs}, and the build has 12 and 8")


def require_build(program: EngineProgram, build: Build) -> None:
    if program.contexts != build.contexts:
        raise _mismatch("contexts", program.contexts, build.contexts)
    if program.fp_unit != build.fp:
        needed = f"the {program.fp_unit} multiplier"
        raise UsageError(f"the program needs {needed}, and the build has the {build.fp} one")
    for what, need, capacity in needs(program, build):
        require_room(what, need, capacity)


def needs(program: EngineProgram, build: Build) -> list[tuple[str, int, int]]:
    """What, how much of it the program needs, and how much the build has."""
    return [
        ("rows a context", program.rows, build.rows),
        ("store beats", program.store_beats, build.store_beats),
        ("ring rows", program.ring_rows, build.max_ring_rows),
        ("lines a channel", max(program.channel_lines), build.channel_lines),
        ("entries of table 0", program.job_words, build.table_entries),
    ]


def require_room(what: str, need: int, capacity: int) -> None:
    if need > capacity:
        raise _mismatch(what, need, capacity)


def _mismatch(what: str, need: int, capacity: int) -> UsageError:
    return UsageError(f"the program needs {need} {what}, and the build has {capacity}")
