"""`presk export --target engine`, `presk-translate --to engine` and `presk engine info`."""

import errno
import json
from dataclasses import replace

import numpy as np
import pytest
from engine_models import LLAMA, simulated
from safetensors.numpy import save_file

from presk.cli.opt import main as optimize
from presk.cli.translate import main as translate
from presk.engine.build import load_build
from presk.engine.folder import open_folder
from presk.export.folder import write_folder
from presk.support.diagnostics import UsageError

TINY = replace(LLAMA, consts=LLAMA.consts | {"LAYERS": 1, "CONTEXT": 8})
SERVED = """
dim B
dim T
module M {
  param e : ℝ[vocab: 20, d: 16]  init = zeros
  param at : ℝ[seq: T, d: 16]  init = zeros
  fn apply(ids : idx[20][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 20] =
    ein[batch, seq, vocab]((embed(e, ids) + at) * e)
}
fn next(θ : params M, key : key, ids : idx[20][batch: B, seq: T], temperature : f64 = 0.5)
    -> idx[20][batch: B] uses Rand = sample(key, M.apply(θ, ids)[seq: -1] / real(temperature))
inference serve {
  model = M
  weights = "weights.npz"
}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRESK_VERIFY", "0")
    save_file(TINY.weights(), "w.safetensors")


def export(cli, *flags):
    return cli("export", *TINY.flags, "--target=engine", "--weights=w.safetensors", *flags)


def test_the_tools_write_what_export_does(cli, tmp_path):
    flags = "--build=card", "--knobs=8", "--quantize=int4", "--sequences=3", "--greedy"
    assert export(cli, *flags, "--dim=T=6", "-o", "a").code == 0
    consts = ",".join(f'"{name}={value}"' for name, value in TINY.consts.items())
    options = 'chip="engine:card:one_word" quantize=int4 sequences=3 greedy=true dims="T=6"'
    lower = f"presk-lower{{to=engine consts={consts} {options}}}"
    for tool, arguments in (
        (optimize, [str(TINY.path), "-p", lower, "-o", "lm.mlir"]),
        (translate, ["lm.mlir", "--to=engine", "--weights=w.safetensors", "-o", "b"]),
    ):
        with pytest.raises(SystemExit) as stop:
            tool(arguments)
        assert not stop.value.code
    a, b = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in "ab")
    assert a == b and len(a) == 14
    listing = a["jobs.txt"].decode().splitlines()
    assert listing[0] == "job 0 word 0 Embed" and listing[1].startswith("job 1 word 0 Reduce dot")

    ran = json.loads(cli("engine", "run", "a", 2, 1, 2, "--", 3, "--", 4).out)
    report = json.loads(cli("engine", "info", "a", "--json", "--positions=3").out)
    assert report["modelled"]["cycles"] == ran["cycles"][2]
    assert report["modelled"]["jobs"] == len(listing) - 1
    assert sum(kind["cycles"] for kind in report["kinds"].values()) == ran["cycles"][2]
    assert report["needs"]["rows a context"] == {"program": 3, "build": 4}
    other = cli("engine", "info", "a", "--build=small")
    assert other.code == 2 and "Matvec int4" in other.out and "`presk1/4`" in other.err


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"store_beats": 9}, "the program needs 32 store beats, and the build has 9"),
        ({"rows": 1}, "the program needs 2 rows a context, and the build has 1"),
        ({"max_ring_rows": 4}, "the program needs 8 ring rows, and the build has 4"),
        ({"table_entries": 9}, "the program needs 46 entries of table 0, and the build has 9"),
        ({"channel_lines": 99}, "the program needs 1558 lines a channel, and the build has 99"),
        ({"contexts": 3}, "the build's 3 contexts cannot share 2 sequences"),
    ],
)
def test_a_model_too_large_for_the_build(cli, tmp_path, sizes, message):
    (tmp_path / "B.toml").write_text(replace(load_build("small"), **sizes).to_toml())
    refused = export(cli, "--build=B.toml", "--sequences=2", "--dim=T=8", "-o", "out")
    assert (refused.code, refused.err) == (2, f"presk export: {message}\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--knobs=4"], "'4' is not one of '12', '8'"),
        (["--build=huge"], "no build `huge`"),
        (["--build="], "no build ``"),
        (["--dim=T=9"], "E7001"),
        (["--dim=B=2"], "so `B` is 1"),
        (["--entry=frequencies"], "is no decoder"),
        (["--realize=f64"], "the engine only in f32"),
        (["--quantize=int8", "--budget-kl=1"], "give it or --quantize"),
    ],
)
def test_refusals(cli, flags, message):
    refused = export(cli, *flags, "-o", "out")
    assert refused.code and message in refused.err


def test_an_export_that_fails_leaves_the_earlier_one_whole(tmp_path):
    def fills_the_disk(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_folder("out", earlier := {"channel0.bin": b"old", "embed.bin": b"old"})
    with pytest.raises(UsageError, match=r"cannot write out/embed\.bin: No space left"):
        write_folder("out", {"channel0.bin": b"new", "embed.bin": fills_the_disk})
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == earlier


def test_no_kernel_is_made_for_the_engine(cli):
    refused = cli("run", *TINY.flags, "--entry=frequencies", "--backend=native", "--chip=engine")
    assert refused.code == 2 and "runs jobs, not kernels" in refused.err


def test_a_served_program_has_its_context_from_its_weights(cli, tmp_path):
    (tmp_path / "lm.psk").write_text(SERVED, "utf-8")
    e, at = np.split(np.random.default_rng(0).normal(size=(26, 16)).astype(np.float32), [20])
    np.savez("weights.npz", e=e, at=at)
    assert cli("export", "lm.psk", "--target=engine", "-o", "out").code == 0
    folder, ids = open_folder("out"), [7, 19, 0]
    assert folder.program.ctx == 6
    np.testing.assert_allclose(simulated(folder, ids), (e[ids] + at[:3]) @ e.T, atol=1e-5)
