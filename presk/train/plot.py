"""The loss curve, as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from presk.train.checkpoints import History

_WIDTH, _HEIGHT, _LEFT, _TOP = 620, 300, 70, 50
_POINTS = 1000
"""A longer run is drawn by the means of equal stretches."""
_WIDE_RANGE = 50
"""Losses that span a larger ratio are drawn on a logarithmic axis."""

Point = tuple[float, float]


def loss_curve(title: str, history: History, steps: int) -> str:
    series = {
        ("training", "#0072b2"): _thinned(history.losses),
        ("validation", "#d55e00"): [p for p in history.validation.items() if math.isfinite(p[1])],
    }
    series = {label: points for label, points in series.items() if points}
    losses = [loss for points in series.values() for _, loss in points] or [0.0]
    is_log = min(losses) > 0 and max(losses) > _WIDE_RANGE * min(losses)
    scale = math.log10 if is_log else float
    rows = _ticks(scale(min(losses)), scale(max(losses)), least=float(is_log))
    columns = _ticks(0, steps, least=1)

    def x(step: float) -> str:
        return f"{_WIDTH * step / columns[-1]:.1f}"

    def y(height: float) -> str:
        return f"{_HEIGHT * (rows[-1] / 2 - height / 2) / (rows[-1] / 2 - rows[0] / 2):.1f}"

    legend = "".join(f' <tspan dx="12" fill="{color}">● {name}</tspan>' for name, color in series)
    width, height = _LEFT + _WIDTH + 30, _TOP + _HEIGHT + 50
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="28" font-size="15">The loss of {escape(title)}{legend}</text>',
        f'<g transform="translate({_LEFT} {_TOP})" text-anchor="middle">',
        f'<text x="{_WIDTH // 2}" y="{_HEIGHT + 38}">step</text>',
    ]
    for step in columns:
        lines.append(f'<path d="M{x(step)} 0V{_HEIGHT}" stroke="#ddd"/>')
        lines.append(f'<text x="{x(step)}" y="{_HEIGHT + 18}">{step:,.0f}</text>')
    for row in rows:
        shown = f"1e{row:.0f}" if is_log else f"{row:g}"
        lines.append(f'<path d="M0 {y(row)}H{_WIDTH}" stroke="#ddd"/>')
        lines.append(f'<text x="-8" y="{y(row)}" dy="4" text-anchor="end">{shown}</text>')
    for (name, color), points in series.items():
        corners = [(x(step), y(scale(loss))) for step, loss in points]
        joined = " ".join(map(",".join, corners))
        lines.append(f'<polyline class="{name}" points="{joined}" fill="none" stroke="{color}"/>')
        if name == "validation" or len(points) == 1:
            lines += (f'<circle cx="{a}" cy="{b}" r="3" fill="{color}"/>' for a, b in corners)
    return "\n".join([*lines, "</g>", "</svg>"]) + "\n"


def _thinned(losses: Sequence[float]) -> list[Point]:
    size = -(-len(losses) // _POINTS) or 1
    stretches = ((at, losses[at : at + size]) for at in range(0, len(losses), size))
    return [(at + (len(each) + 1) / 2, _mean(each)) for at, each in stretches]


def _mean(values: Sequence[float]) -> float:
    return sum(value / len(values) for value in values)


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Round numbers, at least `least` apart, from at most `low` to at least `high`."""
    wanted = max(high / 6 - low / 6, abs(high) * 1e-6, least) or 1
    power = 10.0 ** math.floor(math.log10(max(wanted, 1e-300)))
    step = next(n * power for n in (1, 2, 5, 10, 20) if n * power >= wanted)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
