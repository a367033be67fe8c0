"""Orders and cycles of the graphs of calls and of `use`s."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

from presk.frontend.report import Fault
from presk.support.source import Place
from presk.support.wording import listed


class Named(Protocol):
    name: str


T = TypeVar("T", bound=Named)


def components(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> list[list[T]]:
    """The strongly connected components, each after all that it reaches (Tarjan's, in a loop)."""
    found: list[list[T]] = []
    lowest: dict[T, int] = {}
    done: set[T] = set()
    unplaced: list[T] = []
    path: list[tuple[T | None, int, Iterator[T]]] = [(None, 0, iter(roots))]
    while path:
        node, index, following = path[-1]
        if (other := next(following, None)) is None:
            path.pop()
            if node is not None and lowest[node] == index:
                found.append(unplaced[index:])
                done.update(found[-1])
                del unplaced[index:]
            node, other = path[-1][0] if path else None, node
        elif other not in lowest:
            lowest[other] = len(unplaced)
            path.append((other, len(unplaced), iter(successors(other))))
            unplaced.append(other)
            continue
        if node is not None and other is not None and other not in done:
            lowest[node] = min(lowest[node], lowest[other])
    return found


def cycles(
    groups: Iterable[list[T]], edges: Callable[[T], Mapping[T, Place]], verb: str
) -> Iterator[Fault]:
    """An E2016 for each component that is a cycle; `verb` is `call` or `use`."""
    for group in groups:
        members = set(group)
        labels = [
            (at, f"`{node.name}` {verb}s `{other.name}`")
            for node in group
            for other, at in edges(node).items()
            if other in members
        ]
        if labels:
            names = listed(node.name for node in group)
            fault = f"{verb}s itself" if len(group) == 1 else f"{verb} each other in a cycle"
            help = "Presk has no recursion; repeat a module with `stack{n}(M)`"
            yield Fault("E2016", f"{names} {fault}", *labels[0], also=labels[1:], help=help)
