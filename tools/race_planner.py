"""Races the planner's choice against the autotuner's best, on seeded random `ein`s.

    python tools/race_planner.py --seed 7 --count 30 [--space small] [--profile P.json]

It does for each what `presk autotune` and `presk rank` do. The least of many noisy times is too
low, so the ratio comes from timing the winner and the planner's choice again, in turns.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterable, Iterator

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.io.plans import read_profile
from presk.numerics.profiles import Profile
from presk.tune.machine.einsums import Einsum, random_einsums
from presk.tune.machine.planner import SPACES, plan
from presk.tune.machine.sweeps import Sweep, spearman

_CLOSE = 1.05


def compiled(
    cases: Iterable[Einsum], profile: Profile, space: str
) -> Iterator[tuple[Einsum, Sweep]]:
    for case in cases:
        compilation = Compilation("race.psk", Options("f"), case.source("f"))
        yield case, Sweep.of(compilation, plan(compilation, profile, space=space))


def race(sweeps: Iterable[tuple[Einsum, Sweep]], threads: int) -> None:
    ratios, correlations = list[float](), list[float]()
    print(f"{'':62}{'layouts':>8}{'Spearman':>9}{'choice/best':>12}")
    for case, sweep in sweeps:
        (points,) = sweep.run(dict(zip("xy", case.operands())), threads).values()
        if not all(point.same_bits for point in points):
            raise SystemExit(f"a layout changed the bits of {case}")
        finals = [point.retimed for point in points if point.retimed is not None]
        ratios.append(finals[0] / finals[-1])
        predicted, measured = zip(*((point.predicted, point.measured) for point in points))
        correlations.append(spearman(predicted, measured) or 0)
        print(f"{case!s:62}{len(points):8}{correlations[-1]:9.2f}{ratios[-1]:12.2f}", flush=True)
    print(
        f"choice/best: median {statistics.median(ratios):.3f}, geometric mean "
        f"{statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}; "
        f"{sum(ratio <= _CLOSE for ratio in ratios)} of {len(ratios)} within {_CLOSE}"
    )
    print(f"Spearman: median {statistics.median(correlations):.3f}, least {min(correlations):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--space", choices=list(SPACES), default="full")
    parser.add_argument("--profile", metavar="P.json")
    flags = parser.parse_args()
    profile = read_profile(flags.profile).on_threads(flags.threads)
    race(compiled(random_einsums(flags.seed, flags.count), profile, flags.space), flags.threads)


if __name__ == "__main__":
    main()
