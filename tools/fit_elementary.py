"""Fits the coefficients of the elementary functions.

python tools/fit_elementary.py > presk/numerics/elementary/coefficients.py
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from flint import arb, arb_mat, ctx

NODES = 160
FIRST_ROUNDS, LATER_ROUNDS = 30, 3
ROUNDING = {"f32": lambda c: float(np.float32(float(c))), "f64": float}


@dataclass(frozen=True)
class Fit:
    """P(v)/Q(v) with Q(0) = 1, which minimizes the largest `weight · |P/Q − value|`."""

    name: str
    meaning: str
    target: Callable[[arb], tuple[arb, arb, arb]]
    """From an argument to `(v, value, weight)`. The weight makes the error the result's own."""
    shapes: dict[str, tuple[float, float, int, int]]
    """By format: the argument's range, and how many coefficients of P and of Q are free."""
    at_zero: float | None = None


def expm1_target(r: arb) -> tuple[arb, arb, arb]:
    return r, (r.expm1() - r) / (r * r), abs(r * r / r.expm1())


def log_target(s: arb) -> tuple[arb, arb, arb]:
    return s * s, 2 * (s.atanh() - s) / s**3, s * s / 2


def sin_target(r: arb) -> tuple[arb, arb, arb]:
    return r * r, (r.sin() - r) / r**3, r**3 / r.sin()


def cos_target(r: arb) -> tuple[arb, arb, arb]:
    return r * r, (r.cos() - 1) / (r * r), r * r / r.cos()


def erf_target(a: arb) -> tuple[arb, arb, arb]:
    return a, -a.erfc().log() / a - 1, a * a.erfc() / a.erf()


def tail_target(root: arb) -> tuple[arb, arb, arb]:
    # Squaring the argument crowds the nodes near 0, where the function bends most.
    a = root * root
    value = (a / arb(2).sqrt()).erfc() / 2 * (a * a / 2).exp()
    return a, value, 1 / value


FITS = (
    Fit(
        "EXPM1",
        "exp(r) = 1 + r + r²·P(r), for |r| ≤ ln(2)/2",
        expm1_target,
        {"f32": (-0.3467, 0.3467, 5, 0), "f64": (-0.3467, 0.3467, 11, 0)},
    ),
    Fit(
        "LOG",
        "log((1 + s)/(1 − s)) = 2s + s³·P(s²), for |s| ≤ 3 − 2√2",
        log_target,
        {"f32": (0, 0.1716, 3, 0), "f64": (0, 0.1716, 7, 0)},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r³·P(r²), for |r| a little past π/4",
        sin_target,
        {"f32": (0, 0.81, 3, 0), "f64": (0, 0.81, 6, 0)},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r²·P(r²), for |r| a little past π/4",
        cos_target,
        {"f32": (0, 0.81, 4, 0), "f64": (0, 0.81, 7, 0)},
    ),
    Fit(
        "ERF",
        "erf(a) = 1 − exp(−a − a·P(a)), for a ≥ 0 until that rounds to 1",
        erf_target,
        {"f32": (0, 4, 9, 0), "f64": (0, 6, 24, 0)},
    ),
    Fit(
        "TAIL",
        "Φ(−a) = exp(−a²/2)·P(a)/Q(a), for a ≥ 0 until that underflows",
        tail_target,
        {"f32": (0, math.sqrt(14.5), 5, 5), "f64": (0, math.sqrt(38.7), 10, 10)},
        at_zero=0.5,
    ),
)


class Lawson:
    """Least squares, reweighted until the errors level out. Unknowns can be fixed one by one."""

    def __init__(self, fit: Fit, format: str) -> None:
        low, high, self.above, self.below = fit.shapes[format]
        places = ((1 - math.cos(math.pi * (i + 0.5) / NODES)) / 2 for i in range(NODES))
        self.nodes = [fit.target(arb(low + (high - low) * place)) for place in places]
        # P − value·(Q − 1) = value is linear in the coefficients.
        self.rows = [
            [v**k for k in range(self.above)] + [-value * v ** (k + 1) for k in range(self.below)]
            for v, value, _ in self.nodes
        ]
        self.emphasis = [1.0] * NODES
        self.denominators = [arb(1)] * NODES
        self.fixed: dict[int, float] = {} if fit.at_zero is None else {0: fit.at_zero}

    def solve(self) -> dict[int, arb]:
        free = [k for k in range(self.above + self.below) if k not in self.fixed]
        left, right = [], []
        for row, (_, value, weight), emphasis, denominator in zip(
            self.rows, self.nodes, self.emphasis, self.denominators
        ):
            scale = weight * math.sqrt(emphasis) / denominator
            left.append([row[k] * scale for k in free])
            right.append([(value - sum(row[k] * c for k, c in self.fixed.items())) * scale])
        across = arb_mat(left).transpose()
        solution = (across * arb_mat(left)).solve(across * arb_mat(right), algorithm="approx")
        found = dict(zip(free, solution.entries()))
        self.reweight(found)
        return found

    def reweight(self, found: dict[int, arb]) -> float:
        """Returns the largest weighted error."""
        known = [c for _, c in sorted({**self.fixed, **found}.items())]
        errors = []
        for i, (row, (_, value, weight)) in enumerate(zip(self.rows, self.nodes)):
            terms = [term * c for term, c in zip(row, known)]
            self.denominators[i] = (1 - sum(terms[self.above :]) / value).mid()
            errors.append(abs(float(weight * (sum(terms) - value) / self.denominators[i])))
        worst = max(errors)
        self.emphasis = [old * error / worst + 1e-12 for old, error in zip(self.emphasis, errors)]
        return worst


def coefficients(fit: Fit, format: str) -> tuple[list[float], list[float], float]:
    """P, Q and the error. Low powers are rounded first, and the rest refitted to make up for it."""
    lawson = Lawson(fit, format)
    # `sin` and `cos` are evaluated in f64 whatever the format.
    rounded = ROUNDING["f64" if fit.name in ("SIN", "COS") else format]
    count, rounds = lawson.above + lawson.below, FIRST_ROUNDS
    for k in sorted(range(count), key=lambda k: k if k < lawson.above else k - lawson.above + 1):
        if k not in lawson.fixed:
            found = [lawson.solve() for _ in range(rounds)][-1]
            lawson.fixed[k], rounds = rounded(found[k]), LATER_ROUNDS
    values = [lawson.fixed[k] for k in range(count)]
    return values[: lawson.above], [1.0, *values[lawson.above :]], lawson.reweight({})


def table(name: str, rows: dict[str, list[float]]) -> Iterator[str]:
    yield f"{name} = {{"
    for format, values in rows.items():
        yield from (f'    "{format}": (', *(f"        {value!r}," for value in values), "    ),")
    yield "}"


def main() -> None:
    ctx.prec = 512
    print('"""Written by tools/fit_elementary.py. The lowest power comes first."""')
    for fit in FITS:
        found = {format: coefficients(fit, format) for format in fit.shapes}
        errors = ", ".join(f"{error:.1e} in {format}" for format, (*_, error) in found.items())
        print(f"\n# {fit.meaning}.\n# Relative error of the fit: {errors}.")
        print(*table(fit.name, {format: p for format, (p, _, _) in found.items()}), sep="\n")
        if any(below for *_, below in fit.shapes.values()):
            divisors = {format: q for format, (_, q, _) in found.items()}
            print(*table(f"{fit.name}_DIVISOR", divisors), sep="\n")


if __name__ == "__main__":
    main()
