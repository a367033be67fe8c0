"""A view of the network as an outline, as SVG and as TikZ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise

from presk.reports.diagram import LINE, PAD, Diagram, Point, View, shown_lines
from presk.reports.network import BOXES, Node
from presk.reports.notation import tex_text
from presk.reports.words import scaled, share

_FILLS = {"group": "e3f0ff", "op": "eef5ff", "param": "fff4d6", "output": "e1f5e6"}
_FILLS |= {"input": "e1f5e6", "host": "f1e8ff", "call": "f1f3f7", "stack": "e9e7fb"}
_INKS = {"title": "1c2330", "text": "344054", "numbers": "5d6779"}
_FORMATS = {"f64": "7c3aed", "f32": "2563eb", "bf16": "0d9488", "f16": "0d9488"}
_BORDER, _NARROW, _OTHER, _HOT = "aab3c2", "d97706", "7b8596", (0xF0, 0x6A, 0x4D)
_LONGEST_IN_TEX = 14_000
"""Points. TeX counts to 16,383, and a PDF's page ends at 14,400: a larger picture is shrunk."""


def _colour(dtype: str) -> str:
    return _FORMATS.get(dtype) or (_OTHER if dtype in ("", "idx", "mask", "key") else _NARROW)


def _thickness(size: int) -> float:
    return round(min(max(math.log10(size + 1) / 2 - 0.6, 1), 3.5), 1)


def _fill(diagram: Diagram, view: View, node: Node, memory: bool) -> str:
    if node.id in view.open:
        return "ffffff"
    if not memory:
        return _FILLS.get(node.kind, "ffffff")
    heat = 0.8 * node.share / max(diagram.network.root.share, 1)
    return "".join(f"{round(255 + (channel - 255) * heat):02x}" for channel in _HOT)


def _segments(route: Sequence[Point]) -> Iterator[list[Point]]:
    """The three further points of each cubic. It stays between the heights of its ends."""
    for (x, y), (to_x, to_y) in pairwise(route):
        if (x, y) != (to_x, to_y):
            yield [(x, (y + to_y) / 2), (to_x, (y + to_y) / 2), (to_x, to_y)]


def _n(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0")


def outline(diagram: Diagram, view: View, memory: bool = False) -> str:
    lines, peak = [], diagram.network.root.share
    top = diagram.nodes[next(iter(view.rects))]

    def in_order(box: Node) -> Iterator[Node]:
        yield box
        for child in sorted(box.children, key=lambda x: x.kind not in ("input", "host", "param")):
            yield from in_order(child) if child.id in view.rects else ()

    for node in in_order(top):
        if node.kind == "input" and node.parent is not diagram.network.root:
            continue
        mark = ("▾" if node.id in view.open else "▸") if node.kind in BOXES else node.kind
        parts = [line for _, line in shown_lines(node, node.id in view.open)]
        if memory and node.share:
            parts.append(f"{scaled(node.share, 'B')} at the peak ({share(node.share, peak)})")
        lines.append("  " * (len(node.chain) - len(top.chain)) + f"{mark} {'   '.join(parts)}")
    return "\n".join(lines) + "\n"


def svg(diagram: Diagram, view: View, memory: bool = False) -> str:
    width, height = _n(view.width + 2), _n(view.height + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="-1 -1 {width} {height}" width="{width}"'
        f' height="{height}" font-family="monospace" font-size="11.5">'
    ]
    for id, (x, y, w, h) in view.rects.items():
        node = diagram.nodes[id]
        parts.append(
            f'<rect id="{id}" x="{_n(x)}" y="{_n(y)}" width="{_n(w)}" height="{_n(h)}" rx="6"'
            f' fill="#{_fill(diagram, view, node, memory)}" stroke="#{_BORDER}"/>'
        )
        for n, (role, line) in enumerate(shown_lines(node, id in view.open), 1):
            weight = ' font-weight="bold"' * (role == "title")
            place = f'x="{_n(x + PAD)}" y="{_n(y + n * LINE + 1)}"'
            parts.append(f'<text {place} fill="#{_INKS[role]}"{weight}>{escape(line)}</text>')
    for edge in (edge for edge in diagram.network.edges if edge.id in view.routes):
        route, colour = view.routes[edge.id], _colour(edge.facts["dtype"])
        curves = (" ".join(f"{_n(x)},{_n(y)}" for x, y in each) for each in _segments(route))
        (x, y), (end_x, end_y) = route[0], route[-1]
        parts.append(
            f'<path d="M{_n(x)},{_n(y)} C{" C".join(curves)}" fill="none" stroke="#{colour}"'
            f' stroke-width="{_thickness(edge.facts["bytes"])}"/>'
            f'<path d="M{_n(end_x)},{_n(end_y)} l-4,-7 h8 z" fill="#{colour}"/>'
        )
        if edge.id in view.labelled:
            place = f'x="{_n(x + 6)}" y="{_n(route[1][1] + 12)}" font-size="10"'
            parts.append(f'<text {place} fill="#{colour}">{escape(edge.facts["at"])}</text>')
    return "\n".join([*parts, "</svg>\n"])


def tikz(diagram: Diagram, view: View, memory: bool = False) -> str:
    scale = min(_LONGEST_IN_TEX / max(view.width, view.height, 1), 1)

    def at(x: float, y: float) -> str:
        return f"({_n(x * scale)},{_n(y * scale)})"

    def colour(code: str) -> str:
        red, green, blue = bytes.fromhex(code)
        return f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"

    def text(x: float, y: float, ink: str, line: str) -> str:
        line = line.translate(_PLAIN)
        style = f"anchor=base west, inner sep=0, text={colour(ink)}"
        style += f", scale={scale:.3f}" * (scale < 1)
        return rf"\node[{style}] at {at(x, y)} {{{tex_text(line)}}};"

    font = r"\ttfamily\frenchspacing\fontsize{11}{15}\selectfont"
    parts = [rf"\begin{{tikzpicture}}[x=1pt, y=-1pt, font={font}]"]
    for id, (x, y, w, h) in view.rects.items():
        node = diagram.nodes[id]
        fill = colour(_fill(diagram, view, node, memory))
        style = f"rounded corners=6pt, draw={colour(_BORDER)}, fill={fill}"
        parts.append(rf"\path[{style}] {at(x, y)} rectangle {at(x + w, y + h)};")
        for n, (role, line) in enumerate(shown_lines(node, id in view.open), 1):
            parts.append(text(x + PAD, y + n * LINE + 1, _INKS[role], line))
    for edge in (edge for edge in diagram.network.edges if edge.id in view.routes):
        route, ink = view.routes[edge.id], _colour(edge.facts["dtype"])
        curves = "".join(
            f" .. controls {at(*a)} and {at(*b)} .. {at(*c)}" for a, b, c in _segments(route)
        )
        style = f"-stealth, draw={colour(ink)}, line width={_thickness(edge.facts['bytes'])}pt"
        parts.append(rf"\path[{style}] {at(*route[0])}{curves};")
        if edge.id in view.labelled:
            parts.append(text(route[0][0] + 6, route[1][1] + 12, ink, edge.facts["at"]))
    return "\n".join([*parts, "\\end{tikzpicture}\n"])


_PLAIN = str.maketrans("₀₁₂₃₄₅₆₇₈₉−", "0123456789-") | str.maketrans({"²": "^2", "↻": "again"})
"""What LaTeX's typewriter font lacks."""
