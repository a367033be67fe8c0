"""The elements of each stage, and what each was made from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

STAGES = {
    "source": ("Source", "1"),
    "elab": ("Elaborated", "2"),
    "core": ("Core", "3"),
    "ad": ("Derivatives", "4"),
    "precision": ("Precision", "6"),
    "opt": ("Rewritten", "5"),
    "fusion": ("Fusion", "7"),
    "layout": ("Layout", "8"),
    "kernel": ("Kernels", "9"),
    "launch": ("Launches", "9"),
    "c": ("C", "10"),
}
"""Each one's title, and its section of the document."""


@dataclass(eq=False)
class Element:
    stage: str
    key: str
    label: str
    group: str
    facts: dict[str, Any]
    ends: str | None = None
    """Why nothing is made from it."""

    @property
    def id(self) -> str:
        return f"{self.stage}:{self.key}"


@dataclass(frozen=True)
class Link:
    child: str
    parents: tuple[str, ...]
    how: str
    details: dict[str, Any] = field(default_factory=dict)


class Elements:
    def __init__(self) -> None:
        self.by_id: dict[str, Element] = {}
        self.links: dict[str, Link] = {}
        self.children = defaultdict[str, list[str]](list)
        self._keys = Counter[tuple[str, str]]()

    def __getitem__(self, id: str) -> Element:
        return self.by_id[id]

    def of(self, stage: str) -> list[Element]:
        return [each for each in self.by_id.values() if each.stage == stage]

    def add(self, stage: str, key: str, label: str, group: str, **facts: Any) -> Element:
        """A key that is taken gets `#2`, `#3`, …"""
        self._keys[stage, key] += 1
        key += f"#{self._keys[stage, key]}" * (self._keys[stage, key] > 1)
        element = Element(stage, key, label, group, facts)
        self.by_id[element.id] = element
        return element

    def link(self, child: Element, parents: Iterable[str], how: str, **details: Any) -> None:
        """The first parent is what the child stands for; any others surround or feed it."""
        known = tuple(parent for parent in dict.fromkeys(parents) if parent in self.by_id)
        if known:
            self.links[child.id] = Link(child.id, known, how, details)
        for parent in known:
            self.children[parent].append(child.id)

    def lineage(self, id: str) -> Iterator[Element]:
        """The element, its first parent, and so on."""
        while id in self.by_id:
            yield self.by_id[id]
            id = self.links[id].parents[0] if id in self.links else ""

    def descendants(self, id: str) -> list[Element]:
        """Of a shared kernel's launches, only those of its own nests."""
        found, waiting = {id: None}, [id]
        for parent in waiting:
            for child in self.children.get(parent, ()):
                via = self.links[child].details.get("via")
                if child not in found and (via is None or not found.keys().isdisjoint(via)):
                    found[child] = None
                    waiting.append(child)
        return [self.by_id[each] for each in found]

    def to_json(self) -> dict[str, Any]:
        def record(x: Element) -> dict[str, Any]:
            return {name: getattr(x, name) for name in ("key", "label", "group", "facts", "ends")}

        stages = [
            {"stage": stage, "title": title, "section": section, "elements": elements}
            for stage, (title, section) in STAGES.items()
            if (elements := list(map(record, self.of(stage))))
        ]
        links = [
            {"child": link.child, "parents": list(link.parents), "how": link.how, **link.details}
            for link in self.links.values()
        ]
        return {"stages": stages, "links": links}
