"""A family of kernels, and the pipeline that it declares for a node."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from presk.chips.families.tables import Declared, Entry, Key, Table, base_of, filled

ANY = "*"
"""Stands for every kernel in `kernels`, and for every value of a point's parameter."""


class Unresolved(Exception):
    """The family declares no pipeline for a node; the message says why."""


@dataclass(frozen=True)
class Point:
    values: Mapping[str, str]
    table: Table

    def __str__(self) -> str:
        return spelled(self.values)

    def agrees(self, values: Mapping[str, str]) -> bool:
        return all(self.values.get(name) in (value, ANY) for name, value in values.items())


def spelled(values: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {value}" for name, value in values.items()) + "}"


@dataclass(frozen=True)
class Family:
    id: str
    kernels: tuple[str, ...]
    ops: tuple[str, ...]
    """`linear` stands for all its roles."""
    table: Table
    kernel_tables: Mapping[str, Table]
    points: tuple[Point, ...]

    @property
    def parameters(self) -> set[str]:
        return {name for point in self.points for name in point.values}

    def has_kernel(self, kernel: str) -> bool:
        return kernel in self.kernels or ANY in self.kernels

    def implements(self, name: str) -> bool:
        return name in self.ops or base_of(name) in self.ops

    def resolve(
        self,
        node: Key,
        kernels: Sequence[str],
        values: Mapping[str, str],
        wanted: Collection[str] | None = None,
    ) -> Declared:
        """The node's pipeline at the point `values`, or only the `wanted` fields of it."""
        points = [point for point in self.points if point.agrees(values)]
        if not points:
            raise Unresolved(f"the point {spelled(values)} is not instantiated")
        tables = (self.kernel_tables[name] for name in kernels if name in self.kernel_tables)
        found = (
            _agreed([own for table in tables if (own := table.lookup(node))], "kernels", node)
            or _agreed([point.table.lookup(node) for point in points], "points", node)
            or self.table.lookup(node)
        )
        if not found:
            raise Unresolved(f"no pipeline is declared for `{node}`")
        if (entry := found[0]) is None:
            raise Unresolved(f"nothing implements `{node}`: it is uninstantiated")
        try:
            return filled(entry, values, entry if wanted is None else wanted)
        except ValueError as fault:
            raise Unresolved(f"`{node}` at {spelled(values)}: {fault}") from None


def _agreed(answers: list[list[Entry]], who: str, node: Key) -> list[Entry]:
    if any(answer != answers[0] for answer in answers):
        raise Unresolved(f"the {who} disagree on `{node}`")
    return answers[0] if answers else []
