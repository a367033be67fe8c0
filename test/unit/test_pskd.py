import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from presk.io.pskd import codes
from presk.io.pskd.formats import from_descriptor
from presk.io.pskd.header import read_header
from presk.io.pskd.samples import read_samples, write_samples
from presk.io.pskd.types import Leaf, Params, leaves_of, parse_type
from presk.numerics.formats import F64, NAMED, Float
from presk.support.diagnostics import PreskError


def by_hand(text, count, data, version=1, encodings=()):
    spelled = text.encode() if isinstance(text, str) else text
    listed = struct.pack("<I", len(encodings)) + b"".join(encodings) if version > 1 else b""
    head = b"PSKD" + struct.pack("<HI", version, len(spelled))
    return head + spelled + struct.pack("<Q", count) + listed + data


def described(precision, emin, emax, flags):
    return b"\x03" + struct.pack("<BhhB", precision, emin, emax, flags)


def read_all(path):
    header = read_header(path)
    return read_samples(header, 0, header.count)


def code_of(action, *arguments):
    with pytest.raises(PreskError) as failure:
        action(*arguments)
    return failure.value.diagnostics[0].code


@pytest.fixture
def file(tmp_path):
    return tmp_path / "f.psk.d"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ℝ", Leaf("real")),
        ("Real[ rows : 2, 3, ]", Leaf("real", (2, 3))),
        ("idx[7]", Leaf("idx", (), 7)),
        ("(bool[2],\n ( idx[3][] ))  -- a comment", (Leaf("mask", (2,), 2), (Leaf("idx", (), 3),))),
        ("params Net", Params("Net")),
    ],
)
def test_sample_types(text, expected):
    assert parse_type(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "ℝ[T]", "ℝ[..., 2]", "idx[0][2]", "Tokens", "ℝ[2*3]", "bool", "(params M)", "key"),
        *("ℝ[2", "ℝ[2] ℝ[2]", "ℝ[²]", "params M{2}", "ℝ[99999999999, 99999999999]"),
        pytest.param("(" * 100_000, id="deep"),
        pytest.param(f"ℝ[{'9' * 5000}]", id="long"),
    ],
)
def test_what_is_no_sample_type(text):
    assert code_of(parse_type, text) == "E9001"


@pytest.mark.parametrize(
    ("name", "version", "encoding", "stored"),
    [
        ("f64", 1, b"", struct.pack("<2d", 1.5, -0.5)),
        ("f32", 2, b"\x01", struct.pack("<2f", 1.5, -0.5)),
        ("bf16", 2, b"\x02", b"\xc0\x3f\x00\xbf"),
        ("f16", 3, described(11, -14, 15, 1), struct.pack("<2e", 1.5, -0.5)),
        ("e8m15", 3, described(16, -126, 127, 1), b"\x00\xc0\x3f\x00\x00\xbf"),
        ("e2m1", 3, described(2, 0, 2, 0b10101), b"\x03\x09"),
    ],
)
def test_the_lowest_version_is_written_byte_for_byte(file, name, version, encoding, stored):
    text = "(ℝ[2], idx[300][1])"
    batch = [np.array([[1.5, -0.5]]), np.array([[258]])]
    write_samples(file, text, leaves_of(parse_type(text)), 1, [batch], [NAMED[name]] * 2)
    assert file.read_bytes() == by_hand(text, 1, stored + b"\x02\x01", version, [encoding, b"\0"])
    assert [array.tolist() for array in read_all(file)] == [[[1.5, -0.5]], [[258]]]


@pytest.mark.parametrize(
    ("bound", "width"),
    [(1, 1), (256, 1), (257, 2), (2**16, 2), (2**16 + 1, 4), (2**32, 4), (2**64 - 1, 8)],
)
def test_an_index_takes_the_fewest_bytes(file, bound, width):
    file.write_bytes(by_hand(f"idx[{bound}]", 1, (bound - 1).to_bytes(width, "little")))
    assert read_all(file)[0].tolist() == [bound - 1]


@pytest.mark.parametrize(
    ("stored_as", "dtype"),
    [
        (NAMED["bf16"], ml_dtypes.bfloat16),
        (Float(11, -14, 15, overflow="saturate"), np.float16),
        (NAMED["e5m2"], ml_dtypes.float8_e5m2),
        (NAMED["e4m3fn"], ml_dtypes.float8_e4m3fn),
        (NAMED["e2m1"], ml_dtypes.float4_e2m1fn),
        (Float(4, 0, 2, specials="none", overflow="saturate"), ml_dtypes.float6_e2m3fn),
    ],
)
def test_every_code_has_the_value_that_ml_dtypes_gives_it(stored_as, dtype):
    patterns = np.arange(2**stored_as.bits).astype(f"<u{stored_as.width}")[None]
    with np.errstate(invalid="ignore"):
        expected = patterns.view(dtype).astype(np.float64)
    np.testing.assert_array_equal(codes.decode(patterns.view(np.uint8), stored_as), expected)
    data, lost = codes.encode(expected, stored_as)
    numbers = ~np.isnan(expected)
    assert not lost.any()
    np.testing.assert_array_equal(data.view(patterns.dtype)[numbers], patterns[numbers])


def test_a_described_format_may_be_as_wide_as_binary64():
    wide = Float(53, -1022, 1023, overflow="saturate")
    values = np.array([[5e-324, -2.5e-310, 0.1, -1.7976931348623157e308, np.inf, -0.0]])
    data, lost = codes.encode(values, wide)
    assert data.tobytes() == values.tobytes() and not lost.any()


def test_a_format_without_subnormals_reads_them_as_zero():
    flushing = Float(3, -14, 15, subnormals=False)
    assert codes.decode(np.array([[1, 4]], np.uint8), flushing).tolist() == [[0, 2.0**-14]]
    assert codes.encode(np.array([[2.0**-16]]), flushing)[1].all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("f32", 0.1), ("f32", 1e39), ("bf16", 257.0), ("f16", 65536.0), ("f16", 2.0**-25)),
        *(("e4m3fn", 480.0), ("e4m3fn", np.inf), ("e2m1", np.nan), ("e2m1", 8.0), ("e2m1", 0.25)),
    ],
)
def test_writing_never_rounds_and_leaves_the_old_file(file, name, value):
    file.write_bytes(b"old")
    batches = [[np.array([value])]]
    assert code_of(write_samples, file, "ℝ", [Leaf("real")], 1, batches, [NAMED[name]]) == "E9004"
    assert [each.read_bytes() for each in file.parent.iterdir()] == [b"old"]


def test_formats_print_by_name_or_by_their_fields():
    assert str(from_descriptor(described(4, -6, 8, 0b01011)[1:])) == "e4m3fn"
    odd = from_descriptor(described(4, -6, 8, 0b110101)[1:])
    assert str(odd) == "float(p=4,emin=-6,emax=8,specials=none,underflow=+0)"


BAD_FILES = {
    "magic": (b"PK\x03\x04" + bytes(40), "E9002"),
    "empty": (b"", "E9002"),
    "version": (by_hand("ℝ", 0, b"", 4), "E9002"),
    "type not UTF-8": (by_hand(b"\xff", 0, b""), "E9002"),
    "symbolic type": (by_hand("ℝ[T]", 0, b""), "E9001"),
    "huge type": (b"PSKD\x01\x00\xff\xff\xff\xff" + bytes(20), "E9003"),
    "huge count": (by_hand("ℝ[2]", 2**63, bytes(16)), "E9003"),
    "huge sample": (by_hand("ℝ[100000, 100000]", 1, bytes(16)), "E9003"),
    "huge and empty": (by_hand("ℝ[0]", 2**60, b""), "E9003"),
    "huge leaf count": (by_hand("ℝ", 0, b"\xff\xff\xff\xff").replace(b"D\x01", b"D\x02"), "E9003"),
    "unknown encoding": (by_hand("ℝ", 0, b"", 3, [b"\x04"]), "E9002"),
    "descriptor in version 2": (by_hand("ℝ", 0, b"", 2, [described(11, -14, 15, 1)]), "E9002"),
    "exponents": (by_hand("ℝ", 0, b"", 3, [described(11, -14, 14, 1)]), "E9002"),
    "precision": (by_hand("ℝ", 0, b"", 3, [described(54, -14, 15, 1)]), "E9002"),
    "no infinity": (by_hand("ℝ", 0, b"", 3, [described(4, -6, 8, 0b00011)]), "E9002"),
    "no nan": (by_hand("ℝ", 0, b"", 3, [described(2, 0, 2, 0b01101)]), "E9002"),
    "too few encodings": (by_hand("(ℝ, ℝ)", 0, b"", 2, [b"\x01"]), "E9005"),
    "encoded index": (by_hand("idx[2]", 0, b"", 2, [b"\x01"]), "E9005"),
    "index over its bound": (by_hand("idx[5][2]", 1, b"\x04\x05"), "E9004"),
    "mask of 2": (by_hand("bool[1]", 1, b"\x02"), "E9004"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_its_code(file, name):
    data, code = BAD_FILES[name]
    file.write_bytes(data)
    assert code_of(read_all, file) == code


GOOD = by_hand("(ℝ[2], idx[9])", 2, bytes(10), 3, [described(11, -14, 15, 1), b"\0"])


def test_a_file_cut_anywhere_is_truncated_and_extra_bytes_are_ignored(file):
    for length in range(1, len(GOOD)):
        file.write_bytes(GOOD[:length])
        assert code_of(read_header, file) == "E9003"
    file.write_bytes(GOOD + b"extra")
    assert read_all(file)[1].tolist() == [0, 0]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(GOOD) - 1), st.integers(0, 255), max_size=3))
def test_a_damaged_file_is_read_or_refused_with_a_code(tmp_path_factory, damage):
    file = tmp_path_factory.getbasetemp() / "damaged.psk.d"
    file.write_bytes(bytes(damage.get(at, byte) for at, byte in enumerate(GOOD)))
    try:
        assert all(len(array) == read_header(file).count for array in read_all(file))
    except PreskError as failure:
        assert failure.diagnostics[0].code.startswith("E900")


def test_samples_are_read_by_offset(file):
    leaves = [Leaf("idx", (), 100), Leaf("real", (2,))]
    pieces = [[np.arange(n, n + 5), np.full((5, 2), n / 2)] for n in (0, 5)]
    write_samples(file, "(idx[100], ℝ[2])", leaves, 10, pieces, [F64] * 2)
    ids, reals = read_samples(read_header(file), 4, 2)
    assert (ids.tolist(), reals.tolist()) == ([4, 5], [[0, 0], [2.5, 2.5]])
    assert code_of(read_samples, read_header(file), 9, 2) == "E9003"
