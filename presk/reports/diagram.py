"""Where the boxes and arrows of a network lie.

Each box is cut into layers once, with its children folded. A view only adds up sizes, so opening a
box shifts its neighbours and never reorders them. An arrow runs straight down through a layer, in
a slot of its own, and turns only between layers. `assets/network.js` composes views likewise.
"""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from presk.reports.network import BOXES, Edge, Network, Node
from presk.support.diagnostics import UsageError

METRICS = {"letter": 7, "line": 15, "pad": 8, "margin": 14, "across": 16, "down": 32, "slot": 6}
LETTER, LINE, PAD, MARGIN, ACROSS, DOWN, SLOT = METRICS.values()

Rect = tuple[float, float, float, float]
Point = tuple[float, float]


def text_width(text: str) -> int:
    return LETTER * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def shown_lines(node: Node, is_open: bool) -> list[tuple[str, str]]:
    """Each with its role. An open box has no formula: its children show it."""
    roles = zip(("title", "" if is_open else "text", "numbers"), node.lines)
    return [(role, line) for role, line in roles if role and line]


def text_size(node: Node, is_open: bool = False) -> tuple[int, int]:
    lines = shown_lines(node, is_open)
    widest = max((text_width(line) for _, line in lines), default=0)
    return widest + 2 * PAD + 2 * LETTER * (node.kind in BOXES), LINE * len(lines) + PAD + 2


@dataclass
class View:
    name: str
    open: list[str]
    width: float = 0
    height: float = 0
    rects: dict[str, Rect] = field(default_factory=dict)
    """x, y, width and height, a box before its children."""
    routes: dict[str, list[Point]] = field(default_factory=dict)
    labelled: list[str] = field(default_factory=list)
    """The arrows beside whose start there is room for their type."""


@dataclass
class _Arranged:
    width: float
    height: float
    rects: dict[str, Rect]
    routes: dict[str, list[Point]]
    labelled: list[str]


class Diagram:
    def __init__(self, network: Network) -> None:
        self.network, self.nodes = network, {node.id: node for node in network.nodes}
        self._edges = defaultdict[Node | None, list[Edge]](list)
        for edge in network.edges:
            self._edges[edge.source.parent].append(edge)
        self.layers = {box: self._layers(box) for box in network.boxes()}

    def _layers(self, box: Node) -> list[list[str]]:
        """Of ids. `~ID` is the slot in which the arrows from that node pass the layer."""
        sources, targets = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Node]](list)
        for edge in self._edges[box]:
            sources[edge.target].append(edge.source)
            targets[edge.source].append(edge.target)
        depth = {node: 0 for node in box.children if not sources[node]}
        for node in box.children:
            depth[node] = max((depth[source] + 1 for source in sources[node]), default=0)
        for node in reversed(box.children):
            if targets[node] and not sources[node]:
                depth[node] = min(depth[target] for target in targets[node]) - 1
        layers: list[list[str]] = [[] for _ in range(max(depth.values(), default=-1) + 1)]
        steps: list[tuple[int, str, str]] = []
        for node in box.children:
            layers[depth[node]].append(node.id)
        for node in box.children:
            first, last = depth[node], max((depth[x] for x in targets[node]), default=0)
            for n in range(first + 1, last):
                layers[n].append(f"~{node.id}")
                steps.append((n, "~" * (n > first + 1) + node.id, f"~{node.id}"))
            steps += [
                (depth[x], "~" * (depth[x] > first + 1) + node.id, x.id) for x in targets[node]
            ]
        _untangle(layers, steps)
        return layers

    def opening(self, level: int | None) -> list[str]:
        """The boxes down to `level`, where the entry's is 0. None opens all."""
        return [x.id for x in self.network.boxes() if level is None or len(x.chain) <= level + 1]

    def usual(self) -> list[str]:
        """The entry and its first box."""
        root = self.network.root
        return [root.id, *[node.id for node in root.children if node.kind in BOXES][:1]]

    def find(self, name: str) -> Node:
        boxes = list(self.network.boxes())
        for box in boxes:
            path = "/" + "/".join(box.path)
            if name in (box.id, box.label, box.callee, box.instance) or path.endswith(f"/{name}"):
                return box
        names = list(dict.fromkeys(box.label for box in boxes))
        raise UsageError(f"there is no box `{name}`; the boxes are {', '.join(names[:40])}")

    def view(
        self,
        name: str,
        opened: Collection[str],
        top: Node | None = None,
        keys: bool = False,
        backward: bool = True,
    ) -> View:
        def is_shown(node: Node) -> bool:
            return (keys or not node.is_key) and (backward or node.phase == "forward")

        arranged: dict[Node, _Arranged] = {}

        def size(node: Node) -> tuple[float, float]:
            if node.id not in opened or node.kind not in BOXES:
                return text_size(node)
            children = {x.id: size(x) for x in node.children if is_shown(x)}
            arranged[node] = self._arrange(node, children)
            return arranged[node].width, arranged[node].height

        def put(node: Node, rect: Rect) -> None:
            view.rects[node.id], (x, y, _, _) = rect, rect
            if (inner := arranged.get(node)) is not None:
                view.labelled += inner.labelled
                for id, route in inner.routes.items():
                    view.routes[id] = [(x + dx, y + dy) for dx, dy in route]
                for id, (dx, dy, width, height) in inner.rects.items():
                    put(self.nodes[id], (x + dx, y + dy, width, height))

        top = top or self.network.root
        view = View(name, [id for id in self.nodes if id in opened], *size(top))
        put(top, (0, 0, view.width, view.height))
        return view

    def _arrange(self, box: Node, sizes: dict[str, tuple[float, float]]) -> _Arranged:
        depth = {id: n for n, layer in enumerate(self.layers[box]) for id in layer}
        edges = [x for x in self._edges[box] if x.source.id in sizes and x.target.id in sizes]
        reach = defaultdict[str, int](int)
        for edge in edges:
            reach[f"~{edge.source.id}"] = max(reach[f"~{edge.source.id}"], depth[edge.target.id])
        rows = {
            n: [id for id in layer if id in sizes or reach[id] > n]
            for n, layer in enumerate(self.layers[box])
            if any(id in sizes for id in layer)
        }

        def width_of(row: list[str]) -> float:
            return sum(sizes.get(id, (SLOT, 0))[0] + ACROSS for id in row) - ACROSS

        head, y = text_size(box, True)
        width = max([head, *(width_of(row) + 2 * MARGIN for row in rows.values())])
        rects: dict[str, Rect] = {}
        centres: dict[int, dict[str, float]] = {}
        bands: dict[int, tuple[float, float]] = {}
        y += PAD
        for n, row in rows.items():
            x, centres[n] = (width - width_of(row)) / 2, {}
            for id in row:
                own = sizes.get(id, (SLOT, 0))
                centres[n][id] = x + own[0] / 2
                rects |= {id: (x, y, *own)} if id in sizes else {}
                x += own[0] + ACROSS
            bands[n] = y, y + max(sizes[id][1] for id in row if id in sizes)
            y = bands[n][1] + DOWN
        routes, labelled, started = {}, [], set[str]()
        for edge in edges:
            source, target = edge.source.id, edge.target.id
            first, last, x = depth[source], depth[target], centres[depth[source]][source]
            route = [(x, rects[source][1] + rects[source][3]), (x, bands[first][1])]
            for n in (n for n in rows if first < n < last):
                route += [(centres[n][f"~{source}"], edge_y) for edge_y in bands[n]]
            routes[edge.id] = [*route, (centres[last][target], bands[last][0])]
            room = min([width, *(other for other in centres[first].values() if other > x)]) - x
            is_made = edge.source.kind not in ("param", "input", "host")
            if is_made and source not in started and room > text_width(edge.facts["at"]) + PAD:
                labelled.append(edge.id)
            started.add(source)
        return _Arranged(width, y - (DOWN - MARGIN) * bool(rows), rects, routes, labelled)

    def to_json(self, views: dict[str, View] | None = None) -> dict[str, Any]:
        network, root = self.network, self.network.root
        views = views or {}
        usual = {"default": self.usual(), "all": self.opening(None)}
        views |= {
            name: self.view(name, opened, backward=name == "all") for name, opened in usual.items()
        }
        frames = []
        for box, layers in self.layers.items():
            own = self.view("", [box.id], box, keys=True)
            del own.rects[box.id]
            sizes = {"box": box.id, "w": own.width, "h": own.height}
            frames.append(sizes | {"layers": layers, "rects": own.rects, "routes": own.routes})
        is_differentiated = any(node.phase == "backward" for node in network.nodes)
        return {
            "entry": network.entry,
            "stage": "ad" if is_differentiated else "core",
            "default": self.usual(),
            **{name: getattr(root, name) for name in ("params", "work", "bytes")},
            "metrics": METRICS,
            "nodes": [
                node.to_json() | {"size": text_size(node), "head": text_size(node, True)}
                for node in network.nodes
            ],
            "edges": [x.to_json() | {"room": text_width(x.facts["at"])} for x in network.edges],
            "frames": frames,
            "views": {name: vars(view) for name, view in views.items()},
        }


def _untangle(layers: list[list[str]], steps: list[tuple[int, str, str]]) -> None:
    """Sorts each layer by where its neighbours are. A step is a layer, and an arrow into it."""
    above, below = (defaultdict[tuple[int, str], list[str]](list) for _ in range(2))
    for n, source, target in steps:
        above[n, target].append(source)
        below[n - 1, source].append(target)
    down, up = (above, -1, range(1, len(layers))), (below, 1, range(len(layers) - 2, -1, -1))
    for neighbours, side, order in (down, up, down):
        for n in order:
            other, own = (
                {id: (place + 0.5) / len(row) for place, id in enumerate(row)}
                for row in (layers[n + side], layers[n])
            )
            wanted = {id: fmean([other[x] for x in neighbours[n, id]] or [own[id]]) for id in own}
            layers[n].sort(key=wanted.__getitem__)
