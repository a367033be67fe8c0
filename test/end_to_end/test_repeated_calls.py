"""From the second call with the same shapes on, a function takes a short cut."""

import warnings

import numpy as np
import pytest

import presk

PROGRAM = """
dim M
dim N
module Scale {
  param w : ℝ[3]  init = ones
  fn apply(x : ℝ[3]) -> ℝ[3] = x * w
}
fn product(a : ℝ[M, 5], b : ℝ[5, N]) -> ℝ[M, N] = a · b
fn ratio(x : ℝ[N], y : ℝ[N]) -> ℝ[N] = x / y
fn sums(x : ℝ[row: M, col: N]) -> (ℝ[col: N], ℝ[row: M]) = (sum(axis row, x), sum(axis col, x))
fn look_up(x : ℝ[row: 4], at : idx[4][n: N]) -> ℝ[n: N] = x[row: at]
fn scaled(θ : params Scale, pair : (ℝ[3], ℝ[3]), by : f64 = 2.0) -> ℝ[3] =
  let (x, y) = pair
  Scale.apply(θ, x) * real(by) + y
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    (path := tmp_path_factory.mktemp("calls") / "p.psk").write_text(PROGRAM, "utf-8")
    return lambda entry, **dims: presk.compile(path, entry, dims=dims, threads=2)


@pytest.fixture(scope="module")
def ratio(compiled):
    return compiled("ratio")


@pytest.fixture(autouse=True)
def no_blame(monkeypatch):
    monkeypatch.setattr("presk.driver.blame.Blame.__init__", lambda *_: None)
    monkeypatch.setattr("presk.driver.blame.Blame.culprit", lambda *_: None)


@pytest.mark.parametrize(
    ("entry", "dims"), [("product", {"M": 131, "N": 77}), ("ratio", {}), ("sums", {"N": 37})]
)
def test_one_stray_element_is_noticed_wherever_it_is(compiled, entry, dims):
    function = compiled(entry, **dims)
    arguments = function.inputs(0, {"M": 131, "N": dims.get("N", 8203)} if dims else {"N": 8203})
    function(*arguments)
    flat = arguments[0].reshape(-1)
    for place in (0, 17, flat.size // 2, flat.size - 1):
        for stray in (np.inf, -np.inf, np.nan):
            flat[place], kept = stray, flat[place]
            with pytest.warns(RuntimeWarning, match="already holds one"):
                function(*arguments)
            flat[place] = kept


def test_finite_results_are_neither_searched_nor_warned_of(ratio, monkeypatch):
    ones, huge = np.ones(21, "f4"), np.full(21, 3e38, "f4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert (ratio(huge, ones) == huge).all()
        # The lanes past the end hold 0/0.
        monkeypatch.delattr("presk.api.entry.all_finite")
        assert (ratio(ones, ones) == 1).all()


def test_memory_is_used_again_only_when_nothing_refers_to_it(ratio):
    ones = np.ones(8192, "f4")
    views = [ratio(ones * n, ones)[5:].view("i4").view("f4") for n in range(5)]
    assert [view[0] for view in views] == [0, 1, 2, 3, 4]
    address = views[-1].ctypes.data - 20
    del views
    assert ratio(ones, ones).ctypes.data == address and address % 64 == 0


def test_arrays_of_the_same_shape_may_lie_differently(ratio):
    x, ones = np.arange(12, dtype="f4"), np.ones(6, "f4")
    fixed, askew = x[:6].copy(), np.frombuffer(bytearray(25), "f4", 6, 1)
    fixed.flags.writeable, askew[:] = False, 7
    for given in (x[:6], x[6:], x[::2], x[:5:-1], fixed, askew, x[:6].astype(">f4"), x[:6]):
        assert ratio(given, ones).tolist() == given.tolist()


def test_other_kinds_of_the_same_shape_are_converted_or_refused(ratio):
    ones = np.ones(2, "f4")
    for given in (ones * 3, np.array([3, 3]), np.ma.array(ones * 3), memoryview(ones * 3)):
        assert ratio(given, ones).tolist() == [3, 3]
    for given in (ones.astype("c8"), ones.astype(bool), np.array(["a", "b"])):
        with pytest.raises(presk.PreskError, match="the entry takes reals"):
            ratio(given, ones)


def test_indices_are_checked_in_every_call(compiled):
    function, x = compiled("look_up"), np.arange(4, dtype="f4")
    for at in ([0, 3], [2, 1]):
        assert function(x, np.array(at)).tolist() == at
    for at in ([0, 4], [-1, 0], [1, 1 << 32]):
        with pytest.raises(presk.PreskError, match="out of range"):
            function(x, np.array(at))


def test_trees_tuples_and_defaults_are_read_in_every_call(compiled):
    function, x = compiled("scaled"), np.ones(3, "f4")
    for n in range(3):
        assert function({"w": x * n}, (x, x))[0] == 2 * n + 1
        assert function({"w": x}, (x, x), n)[0] == function({"w": x}, (x, x), by=n)[0] == n + 1
    for arguments in (({"w": x, "v": x}, (x, x)), ({"w": x}, (x, x, x)), ({"w": x}, x, x)):
        with pytest.raises(presk.PreskError):
            function(*arguments)
