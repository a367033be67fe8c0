from itertools import islice

import numpy as np
import pytest
import torch
import transformers

from presk.serve.sampling import Sampling
from presk.serve.weighing import weigher_of
from presk.support import keys
from presk.support.diagnostics import PreskError

LOGITS = np.random.default_rng(0).normal(0, 3, 1001).astype(np.float32)


def choose(logits, uniform, **settings):
    return Sampling(**settings).choose(np.asarray(logits, np.float32), iter([uniform]))


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("top_k", [None, 1, 40, 5000])
@pytest.mark.parametrize("top_p", [None, 0.01, 0.9, 1.0])
def test_a_draw_inverts_the_distribution_that_transformers_has(temperature, top_k, top_p):
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    running = scores[0].softmax(0).cumsum(0).numpy()
    for uniform in np.random.default_rng(1).random(60):
        token = choose(LOGITS, uniform, temperature=temperature, top_k=top_k, top_p=top_p)
        assert token == np.searchsorted(running, uniform, side="right")


def test_ties_go_to_the_last_token():
    assert choose([2, 5, 5, 1], 0.0, temperature=0) == 2
    assert choose([2, 5, 5, 1], 0.0, top_k=1) == 2


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("temperature", [1.0, 1e-300, 5e-324])
def test_a_token_of_no_probability_is_never_drawn(uniform, temperature):
    assert choose([-1e30] * 300 + [7] + [-1e30] * 300, uniform, temperature=temperature) == 300


def test_token_i_draws_from_child_i_of_the_seeds_key():
    sampling, numbers = Sampling(seed=5), [1, 2, 256, 257, 300]
    children = [keys.child(keys.key(5), n) for n in numbers]
    made, draws = list(islice(sampling.keys(), 300)), list(islice(sampling.uniforms(), 300))
    assert [made[n - 1] for n in numbers] == children
    assert [draws[n - 1] for n in numbers] == [keys.uniforms(key, 1)[0] for key in children]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        *(({"temperature": value}, "temperature") for value in (-1, np.nan, np.inf)),
        *(({"top_p": value}, "top-p") for value in (0, 1.5, np.nan)),
        ({"top_k": 0}, "top-k"),
        ({"seed": -1}, "seed"),
    ],
)
def test_a_bad_setting_is_named(settings, name):
    with pytest.raises(PreskError, match=name):
        Sampling(**settings)


@pytest.mark.parametrize("vocab", [8192, 8273])
@pytest.mark.parametrize("temperature", [None, 0.3, 2.5, 1e-300, 1e300])
def test_weighing_in_compiled_code_draws_the_same_token(vocab, temperature):
    logits = np.random.default_rng(2).normal(0, 3, vocab).astype(np.float32)
    logits[-1], sampling = 9, Sampling(temperature)
    scores = torch.tensor(logits, dtype=torch.float64) / (temperature or 1)
    running = scores.softmax(0).cumsum(0).numpy()
    weighed = weigher_of(vocab, 1).weigh(logits, sampling)
    # The edges between tokens are where rounding the weights would show.
    edges = running[(running > 0) & (running < 1 - 1e-9)][::400]
    for uniform in [*np.random.default_rng(3).random(60), *(edges - 1e-11), *(edges + 1e-11)]:
        token = sampling.choose_weighed(logits, weighed, uniform)
        assert token == np.searchsorted(running, uniform, side="right")


@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 5000, -1])
def test_logits_that_are_not_finite_are_not_weighed(stray, place):
    logits = np.zeros(8273, np.float32)
    logits[place] = stray
    assert weigher_of(len(logits), 1).weigh(logits, Sampling()) is None
