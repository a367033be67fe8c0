"""The elementary recipes against Arb's ball arithmetic."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from flint import arb, ctx
from numpy_machine import DTYPES, number

from presk.numerics import elementary
from presk.numerics.elementary.trigonometric import MAX_ANGLE

EXACT = {
    "exp": arb.exp,
    "log": arb.log,
    "sin": arb.sin,
    "cos": arb.cos,
    "tanh": arb.tanh,
    "erf": arb.erf,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "gelu": lambda x: x * (-x / arb(2).sqrt()).erfc() / 2,
    "normal_cdf": lambda x: (-x / arb(2).sqrt()).erfc() / 2,
    "normal_pdf": lambda x: (-x * x / 2).exp() / (2 * arb.pi()).sqrt(),
}
FORMATS = ("f32", "f64")
INF, NAN = math.inf, math.nan


def documented_bound(name, format):
    page = (Path(__file__).parents[2] / "docs/numerics.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| `{name}` \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    return float(row[1 + FORMATS.index(format)])


def evaluate(name, format, x):
    return getattr(elementary, name)(number(x, format)).handle


def arguments(name, format, count):
    """Every binade, the range where the function bends, and the edges of under- and overflow."""
    random, info = np.random.default_rng(0), np.finfo(DTYPES[format])
    least = math.log(info.smallest_subnormal)
    patterns = np.frombuffer(random.bytes(count * info.bits // 8), DTYPES[format])
    patterns = patterns[np.isfinite(patterns)]
    parts = [patterns, info.smallest_subnormal * random.integers(-999, 999, count // 8)]
    parts += [random.uniform(-reach, reach, count) for reach in (0.5, 2, 8, 40)]
    if name in ("exp", "sigmoid"):
        parts += [random.uniform(least - 40, -least + 2, count), least + random.random(count) * 40]
    if name in ("gelu", "normal_cdf", "normal_pdf"):
        parts.append(-np.sqrt(-2 * (least + random.uniform(-40, 40, count))))
    if name in ("sin", "cos"):
        far = 2 ** random.uniform(0, 48, count)
        parts += [far, np.rint(far / math.pi * 2) * (math.pi / 2)]
    x = np.concatenate(parts).astype(DTYPES[format])
    if name == "log":
        return np.abs(x[x != 0])
    return x[np.abs(x) <= (MAX_ANGLE if name in ("sin", "cos") else 1e4)]


def ulps(name, format, x, y):
    info, exact = np.finfo(DTYPES[format]), EXACT[name](arb(x))
    if abs(exact) > float(info.max):
        return 0 if y == INF else INF
    exponent = math.frexp(max(abs(float(exact)), float(info.smallest_normal)))[1]
    return abs(float((arb(y) - exact) * arb(2) ** (info.nmant + 1 - exponent)))


def worst_error(name, format, count):
    x = arguments(name, format, count)
    y = evaluate(name, format, x)
    with ctx.workprec(160):
        errors = [ulps(name, format, a, b) for a, b in zip(x.tolist(), y.tolist())]
    return np.max(errors), x[np.argmax(errors)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", EXACT)
def test_the_error_is_within_the_documented_bound(name, format):
    error, where = worst_error(name, format, 1500)
    assert error <= documented_bound(name, format), where


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [0, 0, 1, INF, INF]),
        ("log", [NAN, NAN, -INF, None, INF]),
        ("sin", [NAN, NAN, 0, NAN, NAN]),
        ("cos", [NAN, NAN, 1, NAN, NAN]),
        ("tanh", [-1, -1, 0, 1, 1]),
        ("erf", [-1, -1, 0, 1, 1]),
        ("sigmoid", [0, 0, 0.5, 1, 1]),
        ("gelu", [0, 0, 0, 2.0**127, INF]),
    ],
)
def test_special_values_are_exact(name, format, expected):
    cases = [(NAN, NAN), (-NAN, NAN), *zip([-INF, -(2.0**127), 0, 2.0**127, INF], expected)]
    x, y = zip(*[case for case in cases if case[1] is not None])
    np.testing.assert_array_equal(evaluate(name, format, x), y)


@pytest.mark.parametrize("format", FORMATS)
def test_ranges_and_symmetries_hold_exactly(format):
    x = np.linspace(0, 45, 2001)
    for name in ("sin", "tanh", "erf"):
        assert np.array_equal(evaluate(name, format, -x), -evaluate(name, format, x))
    for name in ("sin", "cos", "tanh", "erf", "sigmoid"):
        assert np.abs(evaluate(name, format, x)).max() <= 1
    assert evaluate("log", format, 1) == 0
