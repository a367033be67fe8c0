"""A file of weights is mapped, not copied, and packed layouts are let go."""

import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from test_packing import artifact

from presk.driver.build import describe
from presk.driver.options import Options
from presk.io.arrays import write_arrays
from presk.io.dataset import Dataset
from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import Leaf
from presk.models.weights_file import open_weights
from presk.numerics.formats import NAMED
from presk.numerics.layouts import Layout
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError

VALUES = np.arange(1 << 18).reshape(-1, 64) % 199 / 4


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    (path := tmp_path_factory.mktemp("weights") / "f.psk").write_text(
        "dim N\nfn f(w : ℝ[N, 64]) -> ℝ = sum(w)", "utf-8"
    )
    return describe(path, Options("f")).signature.formals[0].spec


@pytest.mark.parametrize(
    ("suffix", "format"),
    [
        *(
            (suffix, name)
            for suffix in (".safetensors", ".psk.d")
            for name in ("bf16", "f16", "f64")
        ),
        (".npy", "f32"),
        (".npz", "f16"),
    ],
)
def test_a_file_is_not_copied(tmp_path, monkeypatch, spec, suffix, format):
    monkeypatch.setattr("presk.models.weights_file.HELD_BYTES", VALUES.size)
    path = str(tmp_path / f"w{suffix}")
    if suffix == ".psk.d":
        leaves = [Leaf("real", VALUES.shape)]
        write_samples(path, "ℝ[4096, 64]", leaves, 1, [[VALUES[None]]], [NAMED[format]])
    else:
        dtype = ml_dtypes.bfloat16 if format == "bf16" else f"float{format[1:]}"
        write_arrays(path, {"w": VALUES.astype(dtype)})
    open_weights(path, spec, {})  # for its imports
    tracemalloc.start()
    weights, dims = open_weights(path, spec, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dims == {"N": 4096} and peak < VALUES.size and not weights.leaf("w").flags.writeable
    assert np.array_equal(weights.arrays()["w"], VALUES)
    assert np.array_equal(weights.packed(artifact(VALUES.shape, Layout((1, 0))))["w"], VALUES.T)


def test_a_small_archive_may_be_overwritten_once_it_is_opened(tmp_path, spec):
    np.savez(path := str(tmp_path / "w.npz"), w=VALUES)
    weights, _ = open_weights(path, spec, {})
    np.savez(path, w=-VALUES)
    assert np.array_equal(weights.packed(artifact(VALUES.shape, Layout()))["w"], VALUES)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_mapped_weights_may_be_replaced_but_not_overwritten(tmp_path, monkeypatch, spec, suffix):
    monkeypatch.setattr("presk.models.weights_file.HELD_BYTES", 0)
    rows, columns = (artifact(VALUES.shape, each) for each in (Layout(), Layout((1, 0))))
    write_arrays(path := str(tmp_path / f"w{suffix}"), {"w": -VALUES})
    replaced, _ = open_weights(path, spec, {})
    write_arrays(path, {"w": VALUES})
    assert np.array_equal(replaced.packed(rows)["w"], -VALUES)
    weights, _ = open_weights(path, spec, {})
    weights.packed(rows)
    with open(path, "ab") as file:  # shortening it would end a failing test with a signal
        file.write(b"more")
    assert np.array_equal(weights.packed(rows)["w"], VALUES)
    for use in (lambda: weights.packed(columns), lambda: weights.formats("f32"), weights.arrays):
        with pytest.raises(PreskError, match=r"E9003.*was overwritten"):
            use()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_only_the_selected_samples_need_memory(tmp_path, monkeypatch, suffix):
    (source := tmp_path / "f.psk").write_text("dim N\nfn f(x : ℝ[batch: N, 64]) -> ℝ = sum(x)")
    signature = describe(source, Options("f")).signature
    write_arrays(path := str(tmp_path / f"x{suffix}"), {"x": VALUES.astype("f2")})
    monkeypatch.setattr("presk.support.memory.machine_memory", lambda: 3 * VALUES.size)
    x = Dataset(path, 5, 2).read(signature, {})[0]["x"]
    assert np.array_equal(x, VALUES[5:7]) and x.flags.writeable and x.flags.aligned
    with pytest.raises(PreskError, match="needs 1,048,576 bytes"):
        Dataset(path).read(signature, {})


def test_integers_are_not_taken_for_bf16(tmp_path, spec):
    for path in (str(tmp_path / "w.npy"), str(tmp_path / "w.safetensors")):
        write_arrays(path, {"w": VALUES.astype(np.uint16)})
        with pytest.raises(PreskError, match="holds uint16"):
            open_weights(path, spec, {})


def test_a_layout_is_kept_while_it_is_used_or_the_latest():
    weights = Weights({"w": VALUES})
    rows, columns = (artifact(VALUES.shape, each) for each in (Layout(), Layout((1, 0))))
    used = weights.packed(rows)["w"]
    latest = weakref.ref(weights.packed(columns)["w"].base)
    assert latest() is not None
    assert weights.packed(rows)["w"].base is used.base
    weights.packed(columns)
    kept = weakref.ref(used.base)
    del used
    assert kept() is None
