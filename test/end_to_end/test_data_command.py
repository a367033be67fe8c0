import json
import struct
from pathlib import Path

import numpy as np
import pytest

from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import Leaf
from presk.numerics.formats import NAMED

PAIR = "(ℝ[2], idx[300][1])"


@pytest.fixture
def data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("data", *arguments)


@pytest.fixture
def pack(data):
    def run(text, sample=PAIR, out="d.psk.d", *flags):
        Path("in.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return data("pack", "--type", sample, "in.txt", "-o", out, *flags)

    return run


def samples_in(data, path):
    assert data("export", path, "-o", "d.json").code == 0
    return json.loads(Path("d.json").read_bytes())["samples"]


def save_params(path, *leaves, name="f64"):
    layout, batch = [Leaf("real", (len(x),)) for x in leaves], [np.array([x]) for x in leaves]
    write_samples(path, "params M", layout, 1, [batch], [NAMED[name]] * len(leaves))


def test_a_text_is_encoded_and_decoded(data):
    Path("t.txt").write_bytes("b😀a\r\nb é".encode())
    done = data("chars", "t.txt", "-o", "v.json")
    assert done.err == "presk data: wrote v.json (7 characters over 8 of text)\n"
    assert Path("v.json").read_text("utf-8") == '["\\n","\\r"," ","a","b","é","😀"]'
    done = data("encode", "t.txt", "--vocab", "v.json", "--out", "ids.txt")
    assert done.err == "presk data: wrote ids.txt (8 tokens over a vocabulary of 7)\n"
    assert Path("ids.txt").read_text() == "4 6 3 1 0 4 2 5"
    assert data("decode", "ids.txt", "--vocab", "v.json", "-o", "back.txt").code == 0
    assert Path("back.txt").read_bytes() == Path("t.txt").read_bytes()


def test_a_mark_and_crlf_are_no_characters_unless_the_vocabulary_has_them(data):
    Path("v.json").write_bytes(b'\xef\xbb\xbf["\\n",\r\n "a"]')
    Path("t.txt").write_bytes(b"\xef\xbb\xbfa\r\na")
    assert data("encode", "t.txt", "--vocab", "v.json", "-o", "ids.txt").code == 0
    assert Path("ids.txt").read_text() == "1 0 1"


@pytest.mark.parametrize(
    ("vocabulary", "said"),
    [
        ('["a", "\\n"]', "t.txt:2: the character 'é' (U+00E9)"),
        ('["a", "ab"]', "entry 1"),
        ('["a", "\\ud800"]', "entry 1"),
        ('["a", "a"]', "entries 0 and 1"),
        ('{"a": 0}', "JSON array"),
        ('["a"', "not valid JSON"),
    ],
)
def test_encoding_names_what_is_wrong(data, vocabulary, said):
    Path("v.json").write_text(vocabulary)
    Path("t.txt").write_bytes("a\né".encode())
    done = data("encode", "t.txt", "--vocab", "v.json", "-o", "ids.txt")
    assert done.code == 1 and "[E9004]" in done.err and said in done.err
    assert not Path("ids.txt").exists()


CLEAN = "-- two samples\n1.0 -0.5 258\n\n  1e-7 +.25 0\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" ", "\t").encode("utf-16"),
        CLEAN.replace(" -0", "\xa0−0").strip().encode(),
    ],
)
def test_pack_reads_text_however_it_was_saved(data, pack, saved):
    assert pack(saved).err == f"presk data: wrote d.psk.d (2 samples of type {PAIR})\n"
    assert (
        Path("d.psk.d").read_bytes().endswith(struct.pack("<ddHddH", 1, -0.5, 258, 1e-7, 0.25, 0))
    )
    assert data("info", "d.psk.d").out.splitlines() == [
        *(f"type    {PAIR}", "count   2", "version 1", "sample  18 bytes, 2 leaves"),
        *("[0] ([1, -0.5], [258])", "[1] ([0.0000001, 0.25], [0])"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        *("1 2", "1 2 3 4", "1,2,3", "1,5 2 3", "1 x 3", "1_0 2 3", "1e999 2 3", "nan 2 3"),
        *("1 2 300", "1 2 -1", "1 2 1.5", "1 2 ٣", b"1 2 \xff"),
    ],
)
def test_pack_names_the_bad_line(pack, line):
    done = pack(b"0 0 0\n\n" + (line if isinstance(line, bytes) else line.encode()))
    assert done.code == 1 and "[E9004]" in done.err and "in.txt:3" in done.err
    assert not Path("d.psk.d").exists()


def test_pack_writes_narrow_encodings_without_rounding(data, pack):
    assert pack("1.5 -6 7", PAIR, "d.psk.d", "--encoding", "e2m1").code == 0
    lines = data("info", "d.psk.d").out.splitlines()
    assert lines[2:4] == ["version 3", "leaves  1 × e2m1, 1 × idx"]
    assert lines[-1] == "[0] ([1.5, -6], [7])"
    assert "in.txt:1: f32 cannot hold 0.1" in pack("0.1 0 0", PAIR, "e", "--encoding", "f32").err


def test_export_nests_as_the_type_does(data, pack):
    pack("1 2 3 4 1 0 5", "(ℝ[2, 2], (bool[2], idx[6]))")
    assert samples_in(data, "d.psk.d") == [[[[1, 2], [3, 4]], [[1, 0], 5]]]
    text = Path("d.json").read_text("utf-8")
    assert text == json.dumps(json.loads(text), indent=2, ensure_ascii=False) + "\n"
    assert pack("").code == 0 and samples_in(data, "d.psk.d") == []


@pytest.mark.parametrize(
    ("length", "stride"), [(3, None), (3, 1), (2, 5), (9, 1), (10, 1), (4, 99)]
)
def test_windows_pair_tokens_with_their_successors(data, length, stride):
    tokens = list(range(250, 260))
    Path("ids.txt").write_text(
        " ".join(map(str, tokens[:4])) + "\n" + " ".join(map(str, tokens[4:]))
    )
    flags = ("--vocab", 260, "--seq", length, *(("--stride", stride) if stride else ()))
    done = data("lm-windows", *flags, "ids.txt", "-o", "w.psk.d")
    starts = [k for k in range(0, 10, stride or length) if k + length < 10]
    sample = f"(idx[260][seq: {length}], idx[260][seq: {length}])"
    assert f"({len(starts)} windows of type {sample} from 10 tokens)" in done.err
    expected = [[tokens[k : k + length], tokens[k + 1 : k + length + 1]] for k in starts]
    assert samples_in(data, "w.psk.d") == expected


@pytest.mark.parametrize(
    "flags", ["--vocab 3 --seq 0", "--vocab 3 --seq 1 --stride 0", "--vocab 2 --seq 1"]
)
def test_windows_refuse_empty_steps_and_large_tokens(data, flags):
    Path("ids.txt").write_text("0 1 2")
    done = data("lm-windows", *flags.split(), "ids.txt", "-o", "w.psk.d")
    assert done.code == 1 and "[E9004]" in done.err


def test_diff_measures_only_the_reals(data, pack):
    pack("3 4 1\n0 0 2", PAIR, "a.psk.d")
    pack("3 4 9\n0 0.25 9", PAIR, "b.psk.d", "--encoding", "bf16")
    shown = "‖a − b‖₂ 2.500000e-1   ‖a‖₂ 5.000000e0   relative 5.000000e-2   over 4 reals\n"
    assert data("diff", "a.psk.d", "b.psk.d").out == shown
    pack("3 4 9", PAIR, "b.psk.d")
    assert "[E9005]" in data("diff", "a.psk.d", "b.psk.d").err


def test_weights_have_no_layout_but_can_be_compared(data):
    save_params("a.psk.d", [3e200], [0.0, 4e200])
    save_params("b.psk.d", [0.0], [0.0, 0.0], name="f32")
    assert data("diff", "a.psk.d", "b.psk.d").out.startswith("‖a − b‖₂ 5.000000e200")
    assert "relative 0.000000e0   over 3" in data("diff", "b.psk.d", "b.psk.d").out
    done = data("info", "b.psk.d")
    assert done.code == 0 and "leaves  2 × f32\nsample  layout not derivable" in done.out
    assert "[E9001]" in data("export", "a.psk.d", "-o", "a.json").err


def test_exit_statuses(data, pack):
    assert data("info", "missing.psk.d").code == 1
    assert data("chars", "missing.txt", "-o", "v.json").code == 2
    assert pack("1 2 3", PAIR, "no/folder.psk.d").code == 2
    assert pack("1", "params M").code == pack("1", "ℝ[T]").code == 1
    assert data("chars", "in.txt").code == 2
