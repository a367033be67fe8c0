"""What a new user is likely to type gets a result, or words that say what to do."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import presk

SAMPLES = Path(__file__).parents[1] / "samples"
NET = "net.psk --entry net --dim B=1"
TUNING = "train gpt2 --data text.txt --tokenizer vocab.json --seq 4 --batch 2 --ckpt"


@pytest.fixture(scope="module")
def _copy(tmp_path_factory):
    copy = shutil.copytree(SAMPLES, tmp_path_factory.mktemp("mistakes") / "samples")
    return shutil.copytree(SAMPLES / "tuning", copy, dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def _among_the_samples(_copy, monkeypatch):
    monkeypatch.chdir(_copy)
    monkeypatch.setenv("PRESK_VERIFY", "0")


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("serve gpt2/model.safetensors --ids 1", 2, "or a model's folder"),
        ("check gpt2/config.json", 2, "or a model's folder"),
        ("serve gpt2 --ids 1 --weights gpt2/model.safetensors", 1, "give the model's folder"),
        ("serve gpt2-tuned --ids 1", 2, "`presk train --resume` finishes the run"),
        ("conform gpt2 --const VOCAB=1000000 --const HD=100000", 1, "--const and --dim can"),
        ("conform gpt2 --realize f32", 0, "passed  forward"),
        ("solve net.psk --step --precision e --minimize time", 2, "--minimize does not go with"),
        (f"export {NET} --target llvm --triple nvptx64-nvidia-cuda -o x", 2, "cannot compile"),
        ("dump gpt2 --stage source --const ABSENT=1", 1, "ABSENT"),
        ("dump net.psk --stage ast --entry f --const N=1", 0, "depend on --entry, --const"),
        (f"dump {NET} --stage core --chip avx2", 0, "does not depend on --chip"),
        (f"run {NET} --backend kernel --bits 20", 0, "--bits is not used"),
        ("serve gpt2 --ids 1 --tokens 0 --backend interp --realize bf16", 0, "ignores"),
        ("data export rows.psk.d -o rows.npz", 0, "rows.npz is no .npz file"),
        ("train net.psk --steps 1 --schedule linear --backend interp --ckpt a", 0, "nothing"),
        (f"{TUNING} one --steps 1 --backend interp", 0, "train: 1 step of GPT2"),
        ("dump gpt2 --stage core --unroll-stack --const LAYERS=1000000000", 1, "500,000"),
    ],
)
def test_the_message_says_what_happened(cli, line, code, words):
    done = cli(*line.split())
    assert done.code == code and words in done.err + done.out, done.err


def test_a_chip_that_opt_asks_is_not_called_unused(cli):
    done = cli(*f"dump {NET} --stage core-opt --chip engine".split())
    assert done.code == 0 and "does not depend" not in done.err, done.err


@pytest.mark.parametrize(
    "line",
    [
        f"solve {NET} --budget 0.1 -o locked/r.json",
        "bench --calibrate locked/p.json",
        "bench --sample -o locked/run.json",
        "autotune mix.psk --entry mix -o locked",
    ],
)
def test_a_folder_that_cannot_be_written_is_named_before_the_work(cli, line, monkeypatch):
    os.makedirs("locked", exist_ok=True)
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "locked")
    done = cli(*line.split())
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1) and "writable" in done.err


def test_a_tuned_model_replaces_no_file_of_the_users(cli):
    before = Path("vocab.json").read_bytes()
    done = cli(*TUNING.split(), ".")
    assert done.code == 2 and "would replace or remove vocab.json;" in done.err
    shutil.copy("vocab.json", shutil.copytree("gpt2", "earlier"))
    done = cli(*TUNING.split(), "earlier", "--tokenizer", "earlier/vocab.json")
    assert done.code == 2 and "would replace or remove earlier/vocab.json;" in done.err
    assert "keeps its own tokenizer" in done.err
    assert Path("vocab.json").read_bytes() == Path("earlier/vocab.json").read_bytes() == before


def test_a_copy_of_a_model_is_served_on_a_file_of_weights(cli):
    forward = presk.compile("lm.psk", "forward", dims={"B": 1, "T": 2}, backend="interp")
    np.savez("lm.npz", **(theta := forward.inputs(seed=0)[0]))
    token = forward(theta, np.array([[3, 7]]))[0, -1].argmax()
    flags = "--weights lm.npz --ids 3,7 --tokens 1 --temperature 0 --backend interp"
    assert cli("serve", "lm.psk", *flags.split()).out == f"{token}\n"
    flags = "--weights lm.npz --tokenizer vocab.json --budget-kl 1 --calibration text.txt"
    assert "too short to calibrate on" in cli("solve", "lm.psk", *flags.split()).err
    assert len(presk.load("lm.psk", weights="lm.npz", chip="portable").sequence()) == 0


@pytest.mark.slow
def test_an_export_takes_no_time_for_the_length_of_its_context(cli):
    Path("long.psk").write_text(Path("lm.psk").read_text("utf-8").replace("<= 8", "<= 999999999"))
    cli("run", "long.psk", "--entry", "LM.init", "-o", "long.npz")
    done = cli(
        *["export", "long.psk", "--weights", "long.npz", "--target", "c", "--serve", "-o", "long"]
    )
    assert done.code == 0 and "999999999" in Path("long/model.c").read_text()


@pytest.mark.parametrize(("body", "samples"), [("tanh(x)", 12), ("x - mean(axis batch, x)", 3)])
def test_the_batchs_size_groups_samples_only_if_rows_mix(cli, body, samples):
    Path("rows.psk").write_text(f"dim B\ndim C\nfn f(x : Real[batch: B, C]) = {body}")
    np.save("rows.npy", np.arange(36.0).reshape(12, 3) / 7)
    flags = "--entry f --dim B=4 --realize bf16 --budget 1 --data rows.npy --json"
    assert json.loads(cli("verify", "rows.psk", *flags.split()).out)["samples"] == samples


def test_a_function_of_numbers_alone_runs_natively():
    Path("numbers.psk").write_text("fn f(n : nat) = n + 1")
    assert presk.compile("numbers.psk", "f")(3) == 4


def test_a_name_that_is_not_utf_8_is_written_and_read_back(cli):
    shutil.copy("net.psk", program := os.fsdecode(b"caf\xe9.psk"))
    assert cli("calibrate", program, *NET.split()[1:], "--precision", "-o", "latin.json").code == 0
    assert json.loads(Path("latin.json").read_text("utf-8"))["program"] == program
    assert cli("explain", program, *NET.split()[1:], "--no-exact", "-o", "latin").code == 0
    assert json.loads(cli("check", program, "--json").out)["file"] == program


def test_a_benchmark_needs_no_cache(cli, monkeypatch, tmp_path):
    def checksum(cache):
        monkeypatch.setenv("PRESK_CACHE", str(cache))
        return cli("bench", "--case", "mul_baseline_dense_16", "--checksums")

    clean = checksum(tmp_path)
    assert clean.code == 0 and checksum("net.psk") == clean
    (fixture,) = tmp_path.glob("bench-*/*")
    fixture.write_text("{")
    assert fixture.name in checksum(tmp_path).err


@pytest.mark.parametrize(
    "call",
    [
        lambda: presk.load(None),
        lambda: presk.load(b"gpt2"),
        lambda: presk.load("gpt2", weights={}),
        lambda: presk.load("gpt2", tokenizer=3),
        lambda: presk.load("gpt2", chip=3),
        lambda: presk.compile("a\0.psk", "f"),
        lambda: presk.compile("net.psk", print),
        lambda: presk.compile("net.psk", "net", backend=np.zeros(2)),
        lambda: presk.conform(3),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call):
    with pytest.raises(presk.PreskError, match=r"^\w+ must be a (path or a )?name; got "):
        call()
