"""Tables of pipelines: their keys, their entries and the order of lookup.

A fault is a `ValueError`, to which the loader adds the place.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from presk.chips.families.steps import EDGES, ROLES, STEPS, format_of, parse_value

UNINSTANTIATED = "uninstantiated"

Declared = dict[str, tuple[str, ...]]
"""The formats that `in` and `out` admit, and the one value of each step."""
Entry = Declared | None
"""As written. None is listed but not implemented."""


def base_of(name: str) -> str:
    return name.partition(":")[0]


def check_name(name: str, is_head: bool = True) -> str:
    """An op, `linear:ROLE`, or as a key's head `act_quant:FORMAT`."""
    op, qualified, qualifier = name.partition(":")
    if op not in STEPS:
        raise ValueError(
            f"unknown {'op' if is_head else 'neighbour'} `{op}`; use {', '.join(STEPS)}"
        )
    if not qualified:
        return name
    if op == "act_quant" and is_head:
        return f"{op}:{format_of(qualifier)}"
    if op != "linear":
        raise ValueError(f"`{op}` takes no qualifier here")
    if qualifier not in ROLES:
        raise ValueError(f"unknown role `{qualifier}`; use {', '.join(ROLES)}")
    return name


class Key(NamedTuple):
    head: str
    after: str | None = None
    feeds: str | None = None

    @staticmethod
    def parse(text: str) -> Key:
        parts = re.fullmatch(r"(\S+)(?: after (\S+))?(?: feeds (\S+))?", " ".join(text.split()))
        if parts is None:
            raise ValueError("a key is `OP`, then perhaps `after OP`, then perhaps `feeds OP`")
        head, *neighbours = parts.groups()
        return Key(check_name(head), *(name and check_name(name, False) for name in neighbours))

    def __str__(self) -> str:
        after, feeds = f" after {self.after}", f" feeds {self.feeds}"
        return self.head + after * bool(self.after) + feeds * bool(self.feeds)

    def generalizations(self) -> Iterator[Key]:
        """The keys that would serve this node, in the order of lookup."""

        def names(name: str | None) -> list[str]:
            return [] if name is None else list(dict.fromkeys((name, base_of(name))))

        producers, readers = names(self.after), names(self.feeds)
        for head in names(self.head):
            yield from (Key(head, after, feeds) for after in producers for feeds in readers)
            yield from (Key(head, None, feeds) for feeds in readers)
            yield from (Key(head, after) for after in producers)
            yield Key(head)


def parse_entry(op: str, entry: Any) -> Entry:
    if entry == UNINSTANTIATED:
        return None
    if not isinstance(entry, dict):
        raise ValueError(f'an entry is a table or "{UNINSTANTIATED}"')
    for edge in EDGES:
        if edge not in entry:
            raise ValueError(f"`{edge}` is missing")
        if not isinstance(entry[edge], list):
            raise ValueError(f"`{edge}` must be a list")
        if not all(isinstance(format, str) for format in entry[edge]):
            raise ValueError(f"`{edge}` must hold only strings")
    if unknown := set(entry) - {*EDGES, *STEPS[op]}:
        raise ValueError(
            f"`{min(unknown)}` is no step of {op}; its steps are {', '.join(STEPS[op])}"
        )
    for step in STEPS[op]:
        if not isinstance(entry.get(step), str):
            raise ValueError(
                f"the step `{step}` {'must be a string' if step in entry else 'is missing'}"
            )
    return {name: tuple(value) if name in EDGES else (value,) for name, value in entry.items()}


def filled(entry: Declared, values: Mapping[str, str], wanted: Collection[str]) -> Declared:
    """The `wanted` fields, with each `{name}` replaced and then parsed."""

    def value(found: re.Match[str]) -> str:
        if not found[2]:
            raise ValueError("a `{` is not closed")
        if found[1] not in values:
            raise ValueError(f"the point has no parameter `{found[1]}`")
        return values[found[1]]

    def parsed(name: str, text: str) -> str:
        try:
            return parse_value(name, re.sub(r"\{([^{}]*)(\}?)", value, text))
        except ValueError as fault:
            raise ValueError(f"`{name}`: {fault}") from None

    return {
        name: tuple(parsed(name, text) for text in texts)
        for name, texts in entry.items()
        if name in wanted
    }


@dataclass(frozen=True)
class Table:
    entries: Mapping[Key, Entry]

    def lookup(self, node: Key) -> list[Entry]:
        """The first entry that serves the node, or nothing."""
        return [self.entries[key] for key in node.generalizations() if key in self.entries][:1]
