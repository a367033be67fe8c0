"""The metrics of a budget, their upper limits, and the knapsack."""

import itertools
import math

import numpy as np
import pytest

from presk.tune.confidence import limit_of_largest, limit_of_mean
from presk.tune.knapsack import Choice, cheapest, cost_of, loss_of
from presk.tune.metrics import Losses, compare
from presk.tune.solver import across_gap, aimed_loss


@pytest.mark.parametrize(("noise", "tolerance"), [(1e-5, 1e-3), (0.1, 1e-4), (300, 1e-4)])
def test_kl_is_that_of_the_softmaxes(noise, tolerance):
    random = np.random.default_rng(0)
    exact = np.float32(random.normal(-100, 4, (5, 50_000)))
    realized = np.float32(exact + 7 + random.normal(0, noise, exact.shape))
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in np.longdouble([exact, realized]))
    expected = (np.exp(p) * (p - q)).sum(1).mean()
    assert compare([exact], [realized], True).kl.mean() == pytest.approx(expected, tolerance, 0)


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("metric", ["kl", "rel_error", "abs_error"])
def test_one_value_that_is_not_finite_is_an_infinite_error(metric, broken):
    exact = np.ones((2, 3))
    bad = compare([exact], [np.where(np.arange(3) == 1, broken, exact)], True)
    losses = Losses([bad, *[compare([exact], [exact], True)] * 15])
    assert losses.measured(metric) == losses.upper95(metric, 32) == math.inf


def test_no_changed_arg_max_does_not_prove_that_none_changes():
    logits = np.eye(100)
    losses = Losses([compare([logits], [logits], True)] * 32)
    assert losses.measured("top1") == 0 and 3 / 3200 < losses.upper95("top1") < 5 / 3200


@pytest.mark.parametrize("spread", [0.4, 1.5])
def test_the_limits_hold_for_heavy_tails(spread):
    sets = np.random.default_rng(0).lognormal(0, spread, (2, 200, 32))
    means, largest = ([limit(x) for x in sets[0]] for limit in (limit_of_mean, limit_of_largest))
    assert np.mean(np.array(means) < math.exp(spread**2 / 2)) <= 0.07
    assert np.mean(means < sets[1].mean(1)) <= 0.1 >= np.mean(largest < sets[1].max(1))
    assert np.median(means / sets[0].mean(1)) < 1 + 2 * spread


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_fits_and_is_within_a_step_of_the_best(seed):
    random = np.random.default_rng(seed)
    items = [
        [Choice(size * bits, weight * 4.0**-bits) for bits in (2, 3, 4, 5)]
        for size, weight in zip(random.integers(1, 5, 6), random.lognormal(0, 1, 6))
    ]
    allowed = loss_of(items, [1] * 6) * 0.7
    every = itertools.product(range(4), repeat=6)
    best = min(cost_of(items, picks) for picks in every if loss_of(items, picks) <= allowed)
    picks = cheapest(items, allowed)
    assert loss_of(items, picks) <= allowed and cost_of(items, picks) <= best + 4
    assert cheapest(items, 0) == (3,) * 6 and cheapest(items, math.inf) == (0,) * 6


@pytest.mark.parametrize("power", [1, 2])
def test_the_search_aims_past_a_floor_of_error(power):
    def strain(loss):
        return (0.5 + loss) ** (1 / power)

    tried = [(loss, strain(loss)) for loss in (0.05, 0.9)]
    assert strain(aimed_loss(tried, power)) == pytest.approx(0.88)
    assert 0.05 < aimed_loss(tried[:1], power) < aimed_loss(tried, power)


def test_the_search_interpolates_only_across_a_wide_gap():
    assert across_gap([(0.08, 1.0), (8.08, 11.0), (50.0, 20.0)], 1) == pytest.approx(2.0)
    for points in ([(0.5, 1.0), (8.0, 11.0)], [(0.1, 1.0)], [(0.1, 1.0), (float("inf"), 2.0)]):
        assert across_gap(points, 1) is None
