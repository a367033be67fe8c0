"""Rounding with error feedback, moments, and the file of codes."""

import json

import numpy as np
import pytest

from presk.numerics.quantizers import Codes, round_to_nearest
from presk.numerics.realization import parse_realization
from presk.runtime.codes import Rounded, with_codes, write_codes
from presk.support.diagnostics import PreskError, UsageError
from presk.tune.rounding import NOISE, factor, round_matrix
from presk.tune.statistics import Moments
from presk.tune.triangles import Triangle

PLAIN = {"default": "f32", "order": {"kind": "standard"}}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def correlated(rows, depth):
    return normal(rows, 20) @ normal(20, depth) + 0.3 * normal(rows, depth)


def test_the_factors_multiply_to_the_covariance():
    covariance, lower = np.cov(correlated(900, 288).T), np.zeros((288, 288))
    half, costs = factor(covariance)
    for start in range(0, 288, 32):
        lower[start : start + 32, : start + 32] = half.rows(slice(start, start + 32))
    assert np.array_equal(np.triu(lower), np.eye(288)) and half.data.size < 0.75 * lower.size
    np.testing.assert_allclose(lower.T * costs @ lower, covariance, atol=1e-4)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_search_beats_nearest_and_feedback_beats_both_on_unseen_rows(bits):
    x, w = correlated(2000, 128), normal(128, 200)
    lower, _ = factor(np.cov(x[:1000].T))
    searched, fed = (Codes(*round_matrix(w, bits, 64, each)) for each in (None, lower))
    candidates = round_to_nearest(w, bits, 64, 0), searched, fed
    errors = [np.square(x[1000:] @ (each.values() - w)).mean() for each in candidates]
    assert errors[0] > errors[1] > 3 * errors[2]
    assert (fed.codes.min(), fed.codes.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert 0.7 < np.square(searched.values() - w).mean() / NOISE[bits] < 1.4


def test_zeros_and_tiny_weights_round_to_finite_values():
    w = np.stack([np.zeros(64), np.full(64, 1e-30), np.full(64, -0.5)], 1).astype(np.float32)
    values = Codes(*round_matrix(w, 4, 32, Triangle.of(np.eye(64)))).values()
    np.testing.assert_allclose(values, w, atol=1e-20)


def test_moments_survive_a_large_mean():
    rows, weights, moments = correlated(3000, 150) + 1e4, np.abs(normal(3000)), Moments(150)
    moments.add(rows[:5], np.zeros(5, np.float32))
    for some, their in zip(np.split(rows, 10), np.split(weights, 10)):
        moments.add(some, their)
    mean, covariance = moments.result()
    exact = rows.astype(np.float64)
    np.testing.assert_allclose(mean, np.average(exact, 0, weights), rtol=1e-7)
    np.testing.assert_allclose(covariance, np.cov(exact.T, aweights=weights, ddof=0), atol=1e-3)


@pytest.fixture
def saved(tmp_path):
    w, runs = normal(3, 32, 5), ((2, 3), (1, 8))
    layers = [round_to_nearest(layer, bits, 32, 0) for layer, bits in zip(w, (3, 3, 8))]
    codes = Codes(*map(np.stack, zip(*layers)))
    file = write_codes(tmp_path / "codes", {"w": Rounded(codes, runs)}, {"w": w})
    quant = {"w": {"bits": runs, "over": -2, "group": 32}}
    return w, codes, PLAIN | {"quant": quant, "codes": {"file": file.path, "sha256": file.sha256}}


def loaded(w, record):
    return with_codes({"w": w}, parse_realization(json.dumps(record)))["w"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("presk.runtime.codes._PIECE", 56)


def test_codes_come_back_from_as_many_bits_as_they_have(saved, tmp_path):
    from safetensors.numpy import load_file

    w, codes, record = saved
    assert all(map(np.array_equal, loaded(w, record).read(), codes))
    assert load_file(tmp_path / "codes")["w$codes"].nbytes == 160 * (3 + 3 + 8) // 8


def test_a_file_is_refused_with_other_weights_or_another_format(saved):
    w, _, record = saved
    with pytest.raises(PreskError, match="made from other weights: `w` differs"):
        loaded(w + 1, record)
    for change in ({"bits": 8}, {"group": 64}, {"over": -1}):
        with pytest.raises(PreskError, match="does not hold `w` as the realization states"):
            loaded(w, record | {"quant": {"w": record["quant"]["w"] | change}})
    with pytest.raises(PreskError, match="does not hold `w`"):
        loaded(w, record | {"quant": {}})


def test_a_damaged_or_missing_file_is_refused(saved, tmp_path):
    w, _, record = saved
    loaded(w, record)
    (tmp_path / "codes").write_bytes((tmp_path / "codes").read_bytes()[:-1])
    with pytest.raises(PreskError, match="is not the file that `codes` names"):
        loaded(w, record)
    (tmp_path / "codes").unlink()
    with pytest.raises(PreskError, match="cannot open"):
        loaded(w, record)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rewrites": {}}, "expected a list"),
        ({"rewrites": [{"weights": []}]}, "a list of parameters"),
        ({"rewrites": [{"weights": ["w"], "rotate": 3}]}, "`rotate` must be 1, 2, 4"),
        ({"rewrites": [{"weights": ["w"], "centre": 1}]}, "true or false"),
        ({"rewrites": [{"weights": ["w"]}, {"weights": ["w"]}]}, "rewritten twice"),
        ({"rewrites": [{"weights": ["w"]}]}, "the key `codes` is missing"),
        ({"codes": {"file": "f", "sha256": "0"}}, "64 hexadecimal digits"),
    ],
)
def test_a_bad_record_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        parse_realization(json.dumps(PLAIN | keys))
