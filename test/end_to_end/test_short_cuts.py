"""Kernels for special cases give the bits of the general ones, at sizes that reach them."""

import numpy as np
import pytest

import presk

PROGRAM = """
dim M
dim N
dim K
type Matrix = ℝ[row: M, col: N]

fn swaps(a : Matrix, p : idx[M][row: M]) -> Matrix =
  loop(j: M, a, λ (m, j). update(axis row, update(axis row, m, j, m[row: p[j]]), p[j], m[row: j]))
fn as_row(x : ℝ[N]) -> ℝ[col: N] = x
fn crosses(a : ℝ[row: N, col: N]) -> ℝ[row: N, col: N] =
  loop(j: N, a, λ (m, j). update(axis row, m, j, as_row(m[col: j]) + real(1)))
fn turn(m : Matrix, old : Matrix, j : idx[N]) -> (Matrix, Matrix) =
  let new = update(axis col, m, j, m[col: j] * real(2))
  (where(m[col: j] > real(0), old - new, old), new)
fn trades(a : Matrix) -> (Matrix, Matrix) = loop(j: N, (a, -a), λ (m, old, j). turn(m, old, j))
fn marked(m : Matrix, j : idx[M], k : idx[M]) -> Matrix =
  let others = where(positions(row: M) == k, m + real(1), where(positions(col: N) == k, -m, m))
  where(positions(row: M) == j, m * real(2), others)
fn overlaps(a : Matrix, p : idx[M][row: M]) -> Matrix = loop(j: M, a, λ (m, j). marked(m, j, p[j]))
fn decays(a : Matrix) -> Matrix =
  loop(j: 9, a, λ (m, j). where(m > real(1), m / real(2), m))

fn product(x : ℝ[M, K], w : ℝ[K, N]) -> ℝ[M, N] = x · w
fn by_vector(a : ℝ[M, K], x : ℝ[K]) -> ℝ[M] = a · x
fn columns(x : Matrix) -> ℝ[col: N] = sum(axis row, x)
fn rows(x : Matrix) -> ℝ[row: M] = sum(axis col, x)
fn running(x : Matrix) -> Matrix = cumsum(axis col, x)
fn best(x : Matrix) -> idx[N][row: M] = argmax(x)
fn shuffled(x : Matrix, at : idx[N][col: N]) -> Matrix = x[col: at]
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    (path := tmp_path_factory.mktemp("short_cuts") / "p.psk").write_text(PROGRAM, "utf-8")
    return lambda entry, **options: presk.compile(path, entry, **{"threads": 2} | options)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def swaps(a, p):
    for j, other in enumerate(p):
        a[[j, other]] = a[[other, j]]
    return a


def crosses(a):
    for j in range(len(a)):
        a[j] = a[:, j] + 1
    return a


def trades(m):
    old = -m
    for j in range(m.shape[1]):
        new = m.copy()
        new[:, j] *= 2
        m, old = np.where(m[:, [j]] > 0, old - new, old), new
    return m, old


def overlaps(a, p):
    for j, k in enumerate(p):
        old = a.copy()
        a[:, k] = -old[:, k]
        a[k] = old[k] + 1
        a[j] = old[j] * 2
    return a


def decays(a):
    for _ in range(9):
        a = np.where(a > 1, a / 2, a)
    return a


@pytest.mark.parametrize("peer", [swaps, crosses, trades, overlaps, decays])
def test_loops_that_work_in_place_keep_their_meaning_and_their_arguments(compiled, peer):
    function = compiled(peer.__name__)
    for size in (1, 37, 150):
        arguments = [normal(size, size) * 50, np.arange(size) * 7 % size]
        arguments = arguments[: peer.__code__.co_argcount]
        kept = [each.copy() for each in arguments]
        found = function(*arguments)
        np.testing.assert_array_equal(arguments[0], kept[0])
        np.testing.assert_array_equal(found, peer(*kept))


@pytest.mark.parametrize("dims", [{}, {"M": 2, "K": 262, "N": 141}])
def test_a_few_rows_have_the_bits_that_they_have_among_many(compiled, dims):
    x, w, function = normal(9, 262), normal(262, 141), compiled("product", dims=dims)
    many = compiled("product")(x, w)
    np.testing.assert_allclose(many, x @ w, atol=1e-4)
    for rows in [2] if dims else range(6):
        np.testing.assert_array_equal(function(x[:rows], w), many[:rows])


@pytest.mark.parametrize("realize", ["f32", "f64"])
def test_a_matrix_by_a_vector_has_the_bits_of_a_general_product(compiled, realize):
    by_vector, product = (compiled(entry, realize=realize) for entry in ("by_vector", "product"))
    for rows, terms in ((1, 0), (8, 128), (21, 403)):
        a, x = normal(rows, terms), normal(terms, 1) + 1
        np.testing.assert_array_equal(by_vector(a, x[:, 0]), product(a, x)[:, 0])


def test_columns_are_summed_as_rows_are(compiled):
    columns, rows = compiled("columns"), compiled("rows")
    for shape in ((63, 5), (64, 17), (203, 1030)):
        np.testing.assert_array_equal(columns(normal(*shape)), rows(normal(*shape).T))


def test_rows_that_take_turns_are_each_summed_in_order(compiled):
    x = normal(11, 50)
    np.testing.assert_array_equal(compiled("running")(x), x.cumsum(1))


@pytest.mark.parametrize("realize", ["f32", "f64"])
def test_the_last_maximum_wins_in_any_lane(compiled, realize):
    x = np.random.default_rng(0).integers(-9, 9, (200, 43)).astype("f4")
    x[0], x[1, 1:] = -np.inf, -np.inf
    assert (compiled("best", realize=realize)(x) == 42 - x[:, ::-1].argmax(1)).all()


def test_columns_are_looked_up_lane_by_lane(compiled):
    x, at = normal(3, 37), np.arange(37) * 5 % 37
    np.testing.assert_array_equal(compiled("shuffled")(x, at), x[:, at])


@pytest.mark.parametrize("hold", [np.asarray, np.transpose, memoryview, np.from_dlpack])
def test_a_result_is_used_again_only_when_nothing_holds_it(compiled, hold):
    running, ones = compiled("running"), np.ones((80, 80), "f4")
    held = hold(running(ones))
    addresses = {running(-ones).ctypes.data for _ in range(4)}
    assert len(addresses) == 1
    assert np.asarray(held).min() == 1
