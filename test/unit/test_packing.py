import itertools
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from presk.numerics.buffers import Buffer
from presk.numerics.layouts import Layout
from presk.runtime import weights as packing
from presk.runtime.artifact import Artifact
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError
from presk.support.dims import ZERO, Dim

ORDERS = list(itertools.permutations(range(3)))
LAYOUTS = [Layout(), *(Layout(o) for o in ORDERS)]
LAYOUTS += [Layout(order, axis, 4) for order in [(), *ORDERS] for axis in range(3)]


def artifact(shape, layout, format="f32"):
    buffer = Buffer("w", "parameter", "real", format, tuple(map(Dim.of, shape)), layout, ZERO)
    return Artifact(b"", "portable", "entry", (), (buffer,), (), 0)


def bf16(values):
    return np.array(values, ml_dtypes.bfloat16).view(np.uint16)


def placed_one_by_one(array, layout):
    stored = np.zeros(layout.stored_shape(array.shape), array.dtype)
    for index in np.ndindex(array.shape):
        place, lane = list(index), ()
        if layout.panel:
            place[layout.blocked] //= layout.panel
            lane = (index[layout.blocked] % layout.panel,)
        stored[(*(place[axis] for axis in layout.axes(array.ndim)), *lane)] = array[index]
    return stored


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("as_layers", [False, True])
def test_each_element_lands_where_the_layout_says(layout, as_layers, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_ELEMENTS", 20)
    array = np.arange(1, 271, dtype=np.float32).reshape(9, 10, 3).T
    weights = Weights({"w": list(array) if as_layers else array}, "on disk" if as_layers else None)
    for format in ("f16", "f32", "f64"):
        packed = weights.packed(artifact(array.shape, layout, format))["w"]
        assert packed.dtype == f"float{format[1:]}"
        assert np.array_equal(packed, placed_one_by_one(array, layout))


@pytest.mark.parametrize("array", [np.array(2.5), np.zeros((0, 3))])
def test_a_scalar_and_an_empty_tensor_are_packed(array):
    packed = Weights({"w": array}).packed(artifact(array.shape, Layout()))["w"]
    assert np.array_equal(packed, array)


@pytest.mark.parametrize(
    ("leaf", "realize", "format"),
    [
        (np.array([1.5, 2.0**100], np.float32), "f32", "bf16"),
        (np.array([1.5, 1 + 2.0**-10], np.float32), "f32", "f16"),
        (np.array([2.0**100, 1 + 2.0**-10], np.float32), "f32", "f32"),
        (np.array([1 + 2.0**-10], np.float16), "f64", "f16"),
        (bf16([2.0**100]), "f64", "bf16"),
        (np.array([0.1], np.float32), "f64", "f32"),
        (np.array([0.1]), "f64", "f64"),
        (np.array([0.1]), "f32", "f32"),
        (np.append(np.ones(100000, np.float32), np.float32(0.1)), "f32", "f32"),
        ([bf16([2.0**100]), np.array([0.1], np.float16)], "f32", "f32"),
    ],
)
def test_weights_stay_in_the_narrowest_float_that_is_exact(leaf, realize, format):
    assert Weights({"w": leaf}).formats(realize) == (("w", format),)


def test_what_was_packed_once_is_not_read_again():
    ones, reads = np.ones((2, 3), np.float32), []
    for _ in range(2):
        weights = Weights({"w": ones}, "the same", files := Mock())
        weights.formats("f32")
        assert np.array_equal(weights.packed(artifact((2, 3), Layout()))["w"], ones)
        reads.append(bool(files.mock_calls))
    assert reads == [True, False]


def test_weights_larger_than_the_cache_are_packed_in_memory(monkeypatch):
    monkeypatch.setenv("PRESK_CACHE_LIMIT", "1K")
    array = np.arange(600, dtype=np.float32).reshape(2, 300)
    packed = Weights({"w": array}, "large").packed(artifact(array.shape, Layout((1, 0))))["w"]
    assert np.array_equal(packed, array.T)


def test_a_wrong_shape_is_refused():
    with pytest.raises(PreskError, match=r"`w` has the shape \[3, 2\], not \[2, 3\]"):
        Weights({"w": np.ones((3, 2))}).packed(artifact((2, 3), Layout()))


def test_bf16_is_widened_and_narrowed_exactly():
    values = np.array([[1.5, -(2.0**100)], [-0.0, 2.0**-130]], np.float32)
    assert Weights({"w": list(bf16(values))}).arrays()["w"].tobytes() == values.tobytes()
    for wide in (values, values.astype(np.float64)):
        packed = Weights({"w": wide}).packed(artifact((2, 2), Layout(), "bf16"))["w"]
        assert packed.tobytes() == bf16(values).tobytes()
