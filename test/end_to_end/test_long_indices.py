"""Numbers near the width of an index give the right value or a refusal, stored or not."""

import numpy as np
import pytest

import presk

PROGRAM = """
const W = 1
dim T
fn fixed() = causal_mask(s: 3, window: W)
fn open(x : ℝ[s: T]) = causal_mask(s: T, window: W)
fn padded(x : ℝ[s: 2]) = pad(axis s, before: W, x)[s: 0]
fn scaled(x : ℝ[s: T]) -> ℝ = real(4000000 * T)
fn strided(x : ℝ[s: 3]) = window(axis s, k: 1, stride: W, dilation: W, x)
"""
CAUSAL = np.tri(3, dtype=bool)


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    (path := tmp_path_factory.mktemp("long") / "long.psk").write_text(PROGRAM, "utf-8")
    return lambda name, width=1, **options: presk.compile(
        path, name, consts={"W": width}, **options
    )


def test_the_widest_window_hides_nothing(entry):
    assert (entry("fixed", 2**31 - 4)() == CAUSAL).all()
    assert (entry("open", 2**30 - 1)(np.ones(3)) == CAUSAL).all()
    assert (entry("fixed", 2**63 - 3, backend="interp")() == CAUSAL).all()


@pytest.mark.parametrize(
    ("name", "width", "backend"),
    [
        ("fixed", 2**31 - 1, "native"),
        ("fixed", 2**32, "kernel"),
        ("open", 2**31 - 2, "native"),
        ("padded", 2**32, "native"),
        ("fixed", 2**63 - 1, "interp"),
        ("fixed", 2**64 - 1, "interp"),
    ],
)
def test_an_index_that_would_wrap_is_refused(entry, name, width, backend):
    arguments = {"fixed": [], "open": [np.ones(3)], "padded": [np.ones(2)]}[name]
    with pytest.raises(presk.PreskError, match=r"E7001.* the limit .*long\.psk:"):
        entry(name, width, backend=backend)(*arguments)


@pytest.mark.parametrize("backend", ["kernel", "native"])
def test_a_dimension_as_a_real_need_not_fit_an_index(entry, backend):
    assert entry("scaled", backend=backend)(np.ones(1000)) == 4e9


@pytest.mark.parametrize("backend", ["interp", "native"])
def test_a_step_that_is_never_taken_may_be_any_natural(entry, backend):
    assert entry("strided", 2**64 - 1, backend=backend)(np.array([5.0, 6, 7])).tolist() == [[5]]
