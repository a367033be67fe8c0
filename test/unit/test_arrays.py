import io
import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

from presk.io.arrays import UNNAMED, map_arrays, write_arrays, write_safetensors
from presk.io.checkpoint import Checkpoint
from presk.io.hub import Repository
from presk.support.diagnostics import PreskError

MATRIX = np.arange(6.0).reshape(2, 3)


def read_arrays(path):
    return map_arrays(path)[0]


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def npy_claiming(shape):
    file = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)


def npz(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)
    return file.getvalue()


def safetensors_claiming(dtype, shape, size):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


def code_of(path):
    with pytest.raises(PreskError) as failure:
        read_arrays(str(path))
    (diagnostic,) = failure.value.diagnostics
    assert path.name in diagnostic.message
    return diagnostic.code


@pytest.mark.parametrize(
    "array",
    [MATRIX, MATRIX.T, MATRIX.astype(">f4"), MATRIX > 2, np.int8(3), np.zeros((0, 3), np.float16)],
)
def test_what_numpy_saves_is_read(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", **{"θ.w": array})
    np.savez(tmp_path / "b.npz", first=np.arange(3), **{"θ.w": array})
    for name, key in (("a.npy", UNNAMED), ("a.npz", "θ.w"), ("b.npz", "θ.w")):
        read = read_arrays(str(tmp_path / name))[key]
        np.testing.assert_array_equal(read, array, strict=True)


def test_a_mapped_member_is_checked_against_its_checksum(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.full(5000, 7, "u1"))
    path.write_bytes(path.read_bytes().replace(bytes([7] * 4999), bytes([7] * 4998 + [8])))
    assert code_of(path) == "E9003"


def test_compressed_members_must_fit_the_memory_together(tmp_path, monkeypatch):
    monkeypatch.setattr("presk.support.memory.machine_memory", lambda: 10_000)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(1000), y=np.zeros(1000))
    assert code_of(tmp_path / "a.npz") == "E7001"


def test_safetensors_of_bfloat16_are_read(tmp_path):
    save_file({"w": MATRIX.astype(ml_dtypes.bfloat16)}, tmp_path / "a.safetensors")
    assert read_arrays(str(tmp_path / "a.safetensors"))["w"].tolist() == MATRIX.tolist()


@pytest.mark.parametrize(("name", "load"), [("a.npz", np.load), ("a.safetensors", load_file)])
def test_what_is_written_is_read_by_the_formats_own_library(tmp_path, name, load):
    write_arrays(str(tmp_path / name), {"file": MATRIX.T, "scalar": np.asarray(2.5)})
    loaded = load(tmp_path / name)
    assert loaded["file"].tolist() == MATRIX.T.tolist() and loaded["scalar"].tolist() == 2.5


BAD_FILES = {
    "pickle.npy": (npy(np.array([{}]), allow_pickle=True), "E9002"),
    "pickle.npz": (npz(x=npy(np.array([{}]), allow_pickle=True)), "E9002"),
    "complex.npy": (npy(MATRIX * 1j), "E9002"),
    "text.npy": (b"1 2 3\n", "E9002"),
    "text.npz": (b"1 2 3\n", "E9002"),
    "text.safetensors": (b"version https://git-lfs", "E9002"),
    "header.npy": (npy(MATRIX).replace(b"'shape'", b"'shape "), "E9002"),
    "negative.npy": (npy_claiming((-1, 2)), "E9002"),
    "truth.npy": (npy_claiming((True,)), "E9002"),
    "empty and huge.npy": (npy_claiming((0, 2**62, 2**62)), "E9002"),
    "huge.npy": (npy_claiming((10**6, 10**6)), "E9003"),
    "huge.npz": (npz(x=npy_claiming((10**6, 10**6))), "E9003"),
    "huge header.safetensors": (struct.pack("<Q", 2**40) + b"{}", "E9003"),
    "huge.safetensors": (safetensors_claiming("F32", [10**6, 10**6], 4 * 10**12), "E9003"),
    "misshapen.safetensors": (safetensors_claiming("F32", [3], 8), "E9002"),
    "narrow.safetensors": (safetensors_claiming("F8_E4M3", [8], 8), "E9002"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_its_code(tmp_path, name):
    data, code = BAD_FILES[name]
    (tmp_path / name).write_bytes(data)
    assert code_of(tmp_path / name) == code


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_a_file_cut_anywhere_is_truncated(tmp_path, name):
    whole = {
        "a.npy": npy(MATRIX),
        "a.npz": npz(x=npy(MATRIX)),
        "a.safetensors": save({"x": MATRIX}),
    }
    for length in range(2, len(whole[name])):
        (tmp_path / name).write_bytes(whole[name][:length])
        assert code_of(tmp_path / name) == "E9003", length


def test_a_missing_file_or_a_folder_cannot_be_opened(tmp_path):
    assert code_of(tmp_path / "a.npy") == code_of(tmp_path) == "E9002"


def test_the_library_reads_what_is_written_without_it(tmp_path):
    kinds = "f8", "f4", "f2", ml_dtypes.bfloat16, "u1", "i8", "?"
    arrays = {f"é{n}": np.arange(6).reshape(2, 3).T.astype(kind) for n, kind in enumerate(kinds)}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2), "f4")}
    write_safetensors(path := str(tmp_path / "a.safetensors"), arrays, {"format": "pt"})
    for name, found in read_arrays(path).items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays


def test_headers_that_the_library_accepts(tmp_path):
    def write(header):
        path.write_bytes(struct.pack("<Q", len(header)) + header + bytes([0, 0, 0x80, 0x3F]))

    path = tmp_path / "model.safetensors"
    write(b' {"__metadata__":null,"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}')
    assert read_arrays(str(path))["a"] == Checkpoint(Repository(str(tmp_path))).tensor("a") == 1
    write(b'{"a":["F32",[],[0,4]]}')
    assert Checkpoint(Repository(str(tmp_path))).tensor("a") == 1
