"""Plots speed and size against error, as SVG."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from presk.numerics.certificates import NAMES
from presk.support.files import write_atomically
from presk.tune.budget import Budget
from presk.tune.certificate import size
from presk.tune.solver import Solver
from presk.tune.subject import Subject

_WIDTH, _HEIGHT, _LEFT, _TOP, _GAP = 340, 240, 60, 70, 80
_COLORS = ("#0072b2", "#d55e00", "#009e73")
_DECADES = 6
"""Errors further below the largest are drawn at the axis."""


@dataclass(frozen=True)
class Point:
    name: str
    error: float
    speed: float
    weight_bytes: int


def save_frontier(path: str, subject: Subject, budget: Budget, solver: Solver) -> None:
    (metric, limit), points = budget.limits[0], []
    for candidate, measured in solver.frontier():
        solver.progress(f"timing {candidate.name}")
        speed = subject.speed(json.dumps(candidate.record), measured.samples[0])
        error = measured.losses.measured(metric)
        points.append(Point(candidate.name, error, speed, measured.weight_bytes))
    svg = plot(subject.name, NAMES[metric], subject.speed_unit, {"presk": points}, limit)
    write_atomically(path, svg)


def plot(
    title: str,
    metric: str,
    unit: str,
    series: Mapping[str, Sequence[Point]],
    limit: float = 0,
    labelled: bool = False,
) -> str:
    """The budget `limit` is a dashed line. If `labelled`, the points show their names."""
    series = {
        name: sorted((p for p in points if math.isfinite(p.error)), key=lambda p: p.error)
        for name, points in series.items()
    }
    points = [point for each in series.values() for point in each]
    powers = [math.log10(error) for error in (limit, *(p.error for p in points)) if error > 0]
    high = math.floor(max(powers)) + 1
    decades = range(max(math.floor(min(powers)), high - _DECADES), high + 1)
    scale, suffix = (1e6, "MB") if any(p.weight_bytes > 1e6 for p in points) else (1e3, "kB")
    speeds = {name: [(p, p.speed) for p in each] for name, each in series.items()}
    sizes = {name: [(p, p.weight_bytes / scale) for p in each] for name, each in series.items()}
    width, height = _LEFT + 2 * _WIDTH + _GAP + 25, _TOP + _HEIGHT + 50
    legend = "".join(
        f' <tspan dx="12" fill="{color}">● {escape(name)}</tspan>'
        for name, color in zip(series, _COLORS)
    )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="25" font-size="15">{escape(title)}{legend}</text>',
        *_panel(_LEFT, unit, metric, speeds, decades, limit, labelled),
        *_panel(
            _LEFT + _WIDTH + _GAP, f"weights, {suffix}", metric, sizes, decades, limit, labelled
        ),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def _panel(
    left: int,
    label: str,
    metric: str,
    series: Mapping[str, Sequence[tuple[Point, float]]],
    decades: range,
    limit: float,
    labelled: bool,
) -> Iterator[str]:
    largest = max((value for each in series.values() for _, value in each), default=0) or 1
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(n * power for n in (1, 2, 5, 10, 20) if 5 * n * power >= largest)
    ticks = math.ceil(largest / step)

    def x(error: float) -> str:
        above = max(math.log10(error) - decades[0], 0) if error else 0
        return f"{_WIDTH * above / (len(decades) - 1):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT * (1 - value / (ticks * step)):.1f}"

    yield f'<g transform="translate({left} {_TOP})" text-anchor="middle">'
    yield f'<text y="-14" text-anchor="start">{escape(label)}</text>'
    yield f'<text x="{_WIDTH // 2}" y="{_HEIGHT + 38}">{escape(metric)}</text>'
    for decade in decades:
        at, shown = x(10.0**decade), "≤" * (decade == decades[0]) + f"{10.0**decade:g}"
        yield f'<path d="M{at} 0V{_HEIGHT}" stroke="#ddd"/>'
        yield f'<text x="{at}" y="{_HEIGHT + 18}">{shown}</text>'
    for value in (n * step for n in range(ticks + 1)):
        yield f'<path d="M0 {y(value)}H{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-8" y="{y(value)}" dy="4" text-anchor="end">{value:g}</text>'
    if limit:
        yield f'<path d="M{x(limit)} 0V{_HEIGHT}" stroke="#555" stroke-dasharray="4"/>'
        yield f'<text x="{x(limit)}" y="-3" fill="#555">budget</text>'
    for pairs, color in zip(series.values(), _COLORS):
        corners = " ".join(f"{x(point.error)},{y(value)}" for point, value in pairs)
        yield f'<polyline points="{corners}" fill="none" stroke="{color}"/>'
        for point, value in pairs:
            if labelled and point.name:
                place = f'x="{x(point.error)}" y="{y(value)}" dy="-9"'
                yield f'<text {place} fill="{color}">{escape(point.name)}</text>'
            hint = f"{point.name}: {metric} {point.error:.3g}, {size(point.weight_bytes)}"
            yield (
                f'<circle cx="{x(point.error)}" cy="{y(value)}" r="4" fill="{color}">'
                f"<title>{escape(hint)}</title></circle>"
            )
    yield "</g>"
