"""Training on a text: fine-tuned models, and the course."""

import codecs
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hub_models import add_byte_tokenizer, gap, oracle, oracle_logits, random_model, some_ids
from training_runs import trained

import presk
from presk.io.tokenizer import Tokenizer
from presk.support import keys
from presk.support.dims import Dim
from presk.support.signature import TensorSpec
from presk.train import data
from presk.train.model_folder import write_model

COURSE = Path(__file__).parents[2] / "examples" / "course"
TEXT = "the quick brown fox jumps over the lazy dog.\n" * 8
SMALL = {"gpt2": {"n_layer": 1}, "llama": {"num_hidden_layers": 1}}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)


def text_loss(network, ids, length):
    import torch

    count = (len(ids) - 1) // length
    rows = torch.tensor([ids[n * length : (n + 1) * length + 1] for n in range(count)])
    logits = torch.tensor(oracle_logits(network, rows[:, :-1]))
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows[:, 1:]).item()


def dropout_keys(family, key):
    """In the order in which transformers drops, for one layer."""
    if family == "llama":
        return [keys.split(key, 0)]
    found = []
    for _ in range(4):
        found.append(keys.split(key, 0))
        key = keys.split(key, 1)
    return found


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("gpt2", {"embd_pdrop": 0.1, "attn_pdrop": 0.3, "resid_pdrop": 0.2}),
        pytest.param("gpt2", {"scale_attn_weights": False}, marks=pytest.mark.slow),
        pytest.param("llama", {"attention_dropout": 0.3}, marks=pytest.mark.slow),
    ],
)
def test_a_model_drops_where_transformers_does(cli, monkeypatch, family, rates):
    import torch
    import transformers

    Path("text.txt").write_text(text := "abcdefgh" * 5)
    folder = random_model(Path("tiny"), family, **SMALL[family], **rates)
    ids = add_byte_tokenizer(folder).encode(text).ids
    flags = "--data", "text.txt", "--seq", 8, "--steps", 1, "--freeze", "embedding,blocks"
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    waiting = dropout_keys(family, keys.child(keys.key(0), 1))

    def dropout(x, p, *_, **__):
        kept = keys.uniforms(waiting.pop(0), x.numel()).reshape(x.shape) < 1 - p
        return x * torch.tensor(kept) / (1 - p)

    if family == "llama":
        (step,) = trained(cli, *flags, "--no-dropout", program="tiny")["log"]
        assert step["loss"] == pytest.approx(text_loss(network, ids, 8), rel=1e-5)
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    (step,) = trained(cli, *flags, program="tiny")["log"]
    assert step["loss"] == pytest.approx(text_loss(network.train(), ids, 8), rel=1e-5)
    assert not waiting


@pytest.mark.parametrize(
    ("family", "more", "share"),
    [
        ("gpt2", "--freeze embedding,position,blocks --lr 0.1 --no-dropout", 0.9),
        pytest.param("gpt2", "--lr 0.01", 0.7, marks=pytest.mark.slow),
        pytest.param("llama", "--lr 0.01", 0.7, marks=pytest.mark.slow),
    ],
)
def test_a_tuned_model_is_better_and_loads_in_transformers(cli, family, more, share):
    ids = add_byte_tokenizer(random_model(Path("tiny"), family, **SMALL[family])).encode(TEXT).ids
    flags = f"--data text.txt --validate text.txt --seq 16 --steps 12 --checkpoint-every 3 {more}"
    flags = flags.split()
    done = cli("train", "tiny", *flags, "--stop-after", 10, "--threads", 1)
    assert done.code == 0, done.err
    assert sorted(os.listdir("tiny-tuned")) == ["run.json", "step-10.state", "step-9.state"]
    document = trained(cli, *flags, "--resume", program="tiny")
    before, *_, after = (row["loss"] for row in document["validation"])
    assert document["final"] == "tiny-tuned" and after < share * before
    assert before == pytest.approx(text_loss(oracle("tiny"), ids, 16), rel=1e-5)
    assert after == pytest.approx(text_loss(oracle("tiny-tuned"), ids, 16), rel=1e-5)
    trained(cli, *flags, "--ckpt", "whole", program="tiny")
    assert len({Path(f, "model.safetensors").read_bytes() for f in ("whole", "tiny-tuned")}) == 1

    for flag, message in {
        "--ckpt tiny": "tiny is the model to start from",
        "--seq 84": "the model's context of 83",
        "--const LAYERS=1": "differ from its config.json",
        "--batch 9 --seq 80": "has 360 tokens, which make 4 samples of 80; one step takes 9",
    }.items():
        assert message in cli("train", "tiny", "--data", "text.txt", "--seq", 16, *flag.split()).err


@pytest.mark.parametrize(
    ("family", "fields"),
    [("gpt2", {"tie_word_embeddings": False}), ("llama", {"attention_bias": True})],
)
def test_a_saved_model_has_the_tensors_that_were_loaded(family, fields):
    import torch

    from presk.driver.build import describe
    from presk.driver.options import Options
    from presk.models import resolve

    random_model(Path("source"), family, torch.bfloat16, shard_size="20KB", **fields)
    shutil.copytree("source", "saved")
    target = resolve("source")
    tree = describe(target.path, Options("forward", consts=target.consts)).signature.formals[0]
    arrays = target.weights(tree).arrays()
    write_model("saved", target.model, {name[2:]: 2 * leaf for name, leaf in arrays.items()})
    source, saved = oracle("source").state_dict(), oracle("saved").state_dict()
    assert all(torch.equal(2 * source[name], saved[name]) for name in source)
    assert json.loads(Path("saved/config.json").read_text())["dtype"] == "float32"
    again = resolve("saved").weights(tree).arrays()
    assert all(np.array_equal(2 * arrays[name], again[name]) for name in arrays)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(saved, monkeypatch):
    from tokenizers.implementations import ByteLevelBPETokenizer

    words = ByteLevelBPETokenizer()
    words.train_from_iterator([TEXT], 300, show_progress=False)
    words.save("tokenizer.json")
    Path("text.txt").write_bytes(saved)
    monkeypatch.setattr(data, "_TEXT_PIECE", 23)
    spec = TensorSpec("ids", "idx", (("batch", Dim.of("B")), ("seq", Dim.of("T"))), Dim.of(300))
    windows = data.Windows("text.txt", [spec, spec], Tokenizer.from_file("tokenizer.json"), 5)
    ids, (inputs, targets) = words.encode(TEXT).ids, windows.read(range(windows.count))
    assert windows.tokens == len(ids) and windows.dims == {"T": 5}
    assert inputs.ravel().tolist() == ids[: inputs.size]
    assert targets.ravel().tolist() == ids[1 : inputs.size + 1]


def test_a_list_of_characters_is_a_tokenizer(cli):
    cli("data", "chars", "text.txt", "-o", "vocab.json")
    characters, tokenizer = sorted(set(TEXT)), Tokenizer.from_file("vocab.json")
    assert tokenizer.encode(TEXT) == [characters.index(each) for each in TEXT]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    with pytest.raises(presk.PreskError, match="has '!', which is not in the vocabulary"):
        tokenizer.encode("the end!")


def test_the_lessons_check(cli):
    lessons = sorted(COURSE.glob("*.psk"))
    assert len(lessons) == 4 and [cli("check", each).code for each in lessons] == [0] * 4


@pytest.mark.slow
def test_each_lesson_trains_and_samples_and_sees_further_than_the_last():
    shutil.copytree(COURSE, "course", ignore=shutil.ignore_patterns("out"))
    python, reached = sys.executable, []
    for lesson in ("bigram", "mlp", "gpt", "llama"):
        make = ["make", "-sC", "course", lesson, f"PYTHON={python}", f"PRESK={python} -m presk"]
        done = subprocess.run(make, capture_output=True, text=True, check=True)
        assert len(done.stdout.partition("final.psk.d\n")[2]) > 100
        reached.append(float(re.findall(r"validation loss (\S+)", done.stderr)[-1]))
    assert reached[0] > reached[1] > max(reached[2:])


@pytest.mark.slow
def test_distilgpt2_learns_the_stories(cli):
    for name, seed in (("text.txt", 1), ("held.txt", 2)):
        stories = [sys.executable, COURSE / "stories.py", str(80 // seed**2), str(seed)]
        Path(name).write_bytes(subprocess.check_output(stories))
    flags = (
        "--data",
        "text.txt",
        "--validate",
        "held.txt",
        "--seq",
        64,
        "--batch",
        2,
        "--steps",
        15,
    )
    before, after = trained(cli, *flags, program="distilbert/distilgpt2")["validation"]
    assert after["loss"] < before["loss"] - 0.5
    ids = some_ids(2, 24, vocab=50257)
    found = gap(presk.load("distilgpt2-tuned")(ids), oracle_logits(oracle("distilgpt2-tuned"), ids))
    assert found < 1e-5
    assert cli("serve", "distilgpt2-tuned", "--prompt", "Mira took", "--tokens", 8).code == 0
