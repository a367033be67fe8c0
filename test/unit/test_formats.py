"""Formats and their roundings, against ml_dtypes and against exact fractions."""

import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from presk.io.realizations import read_realization
from presk.numerics.conversions import round_to, rounded, rounded_exactly
from presk.numerics.formats import NAMED, container, holds, parse_format
from presk.numerics.quantizers import quantize
from presk.support.diagnostics import PreskError, UsageError

PEERS = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def events(format, *operands, operation=None):
    result, found = round_to(parse_format(format), list(map(np.array, operands)), operation)
    return result.tolist(), {name: int(at.sum()) for name, at in found.items() if at.any()}


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_named_floats_round_as_ml_dtypes_does(name, dtype):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([ties[::3], ties[::7] + 1, ties[::7] - 1]).view(np.float32)
    x = x[~np.isnan(x)]
    with np.errstate(all="ignore"):
        expected = x.astype(PEERS[name]).astype(dtype)
    found = rounded(x.astype(dtype), NAMED[name])
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()


def test_only_bf16_is_reached_through_f32():
    above_a_tie = {name: 1 + 2.0 ** -NAMED[name].precision + 2.0**-40 for name in NAMED}
    assert rounded(np.array([above_a_tie["bf16"]]), NAMED["bf16"]) == 1
    for name in ("f16", "e8m15", "e4m3fn"):
        step = 2.0 ** (1 - NAMED[name].precision)
        assert rounded(np.array([above_a_tie[name]]), NAMED[name]) == 1 + step
    assert rounded_exactly(1 + Fraction(1, 2**11) + Fraction(1, 2**90), NAMED["f16"]) == 1 + 2**-10


def test_what_happens_past_the_largest_and_below_the_least():
    custom = "float(p=4,emin=-6,emax=8,specials=none,underflow=+0)"
    assert events(custom, [1e9, -math.inf, 470.0]) == ([480, -480, 480], {"saturations": 2})
    assert not np.signbit(rounded(np.array([-1e-9]), parse_format(custom)))
    assert events("e5m2", [1e9, math.inf]) == ([math.inf, math.inf], {"infinities": 1})
    assert events("e4m3fn", [465.0, 464.0, math.nan])[1] == {"nans": 1}
    quiet = parse_format("float(p=3,emin=-14,emax=15,nans=default)")
    assert not np.signbit(rounded(np.array([-math.nan]), quiet))


def test_integers_wrap_or_saturate_exactly():
    assert events("i8", [127.5, -128.5, 2.5]) == ([-128, -128, 2], {"wraps": 1})
    assert events("u8/sat", [300.0, -1.0, math.nan]) == ([255, 0, 0], {"saturations": 2, "nans": 1})
    assert events("fixed(i64,frac=18)", [1.5]) == ([3 << 17], {})
    top = 2**63 - 1
    assert events("i64", [top, top], [1, -1], operation="add") == (
        [-top - 1, top - 1],
        {"wraps": 1},
    )
    big = [2**40, -(2**62), 3]
    assert events("i64/sat", big, [2**40, 4, 5], operation="mul")[0] == [top, -top - 1, 15]
    assert events("i32", [2**40 + 3], [2**40 + 1], operation="mul") == ([3], {"wraps": 1})


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ("", [3, 5, 3, 255, 3]),
        (",tie=away", [4, 5, 2, 255, 3]),
        (",rounds=x/s+zero", [4, 4, 2, 255, 3]),
        (",rounds=x/s+zero,tie=away", [4, 5, 3, 255, 3]),
    ],
)
def test_affine_codes(options, codes):
    x = [0.125, 0.375, -0.125, 1e9, math.nan]
    assert events(f"affine(u8/sat,scale=2^-2,zero=3{options})", x)[0] == codes


def test_an_affine_quotient_in_f32_can_land_on_a_tie():
    x = [0.5 + 2.0**-30]
    assert events("affine(i8/sat,scale=1)", x)[0] == [1]
    assert events("affine(i8/sat,scale=1,quotient=f32)", x)[0] == [0]


@pytest.mark.parametrize(
    "text",
    [
        *NAMED,
        "float(p=4,emin=-6,emax=8,specials=none,underflow=+0,nans=default)",
        "i16/sat",
        "fixed(i64,frac=18)",
        "affine(u8/sat,scale=0.0094,zero=64,tie=away,rounds=x/s+zero,quotient=f32)",
    ],
)
def test_a_format_prints_as_it_is_spelled(text):
    assert str(parse_format(text)) == str(parse_format(text.replace(",", ", "))) == text


def test_memory_holds_a_format_in_the_narrowest_float():
    assert [container(f) for f in NAMED.values()] == ["f64", "f32", "bf16", "f16", "f32"] + [
        "bf16"
    ] * 3
    assert not holds(NAMED["f16"], NAMED["bf16"]) and holds(NAMED["e8m15"], NAMED["f16"])


@pytest.mark.parametrize("scheme", ["absmax", "pow2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_weights(bits, scheme):
    top = 2 ** (bits - 1) - 1
    weights = np.random.default_rng(0).normal(size=(5, 4))
    weights[:, 0], weights[:, 1] = 0, [top / 4, 0.125, 0.375, -0.625, 0]
    codes, scales = quantize(weights, bits, scheme, 0)
    for column, own, scale in zip(weights.T, codes.T, scales[0]):
        largest = Fraction(np.abs(column).max())
        wanted = np.float32(largest / top)
        if scheme == "pow2" and largest:
            wanted = min(2.0**e for e in range(-20, 20) if largest <= top * Fraction(2.0**e))
        assert scale == wanted
        assert own.tolist() == [round(Fraction(w) / Fraction(float(scale or 1))) for w in column]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"default": None}, "the key `default` is missing"),
        ({"default": "i32"}, "in `default`: i32 is no float"),
        ({"default": "fp16"}, "`fp16` is no format"),
        ({"default": "float(p=4,emin=-6,emax=6)"}, "no power of two"),
        ({"order": "sequential"}, "in `order`: expected an object"),
        ({"order": {"kind": "chunked"}}, "the key `size` is missing"),
        ({"order": {"kind": "chunked", "size": 0}}, "`size` must be an integer from 1"),
        ({"order": {"kind": "standard", "size": 4}}, "unknown key `size`"),
        ({"order": {"kind": []}}, "`kind` must be standard, "),
        ({"storge": {}}, "unknown key `storge`"),
        ({"fma": 1}, "`fma` must be true or false"),
        ({"version": 2}, "its version is 2"),
        ({"storage": {"f": "f32"}}, "`f` is no site"),
        ({"accum": {"f/%1": "affine(i8,scale=1)"}}, "belongs under `scaled`"),
        ({"params": {"w": "f64"}}, "narrower than f64"),
        ({"quant": {"w": {"bits": 3, "over": 0}}}, "in `quant`: in `w`: `bits` must be 8 or 4"),
        ({"scaled": {"f/%1": "affine(u8,scale=0)"}}, "must be a positive number"),
        ({"scaled": {"f/%1": {"int": "u8", "scheme": "best"}}}, "`scheme` must be"),
    ],
)
def test_a_bad_file_names_itself_and_the_key(tmp_path, changes, message):
    path = tmp_path / "r.json"
    path.write_text(json.dumps({"default": "f32", "order": {"kind": "sequential"}} | changes))
    with pytest.raises(UsageError, match=r"r\.json") as failure:
        read_realization(f"@{path}")
    assert message in str(failure.value)


def test_files_as_editors_save_them(tmp_path):
    text, path = (
        '{\r\n "default": "f16",\r\n "order": {"kind": "sequential"}\r\n}\r\n',
        tmp_path / "r",
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert json.loads(read_realization(f"@{path}")) == json.loads(text)
    for broken in ("", "f32", text[:-5], text.replace("order", "default"), '{"a":' * 100_000):
        path.write_text(broken)
        with pytest.raises(PreskError) as failure:
            read_realization(f"@{path}")
        assert failure.value.exit_code == 2
