"""`presk serve` and `presk.load` on a small model with a tokenizer of bytes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy as shallow_copy
from copy import deepcopy

import numpy as np
import pytest
import torch
from hub_models import (
    CONTEXT,
    VOCAB,
    add_byte_tokenizer,
    edit_json,
    oracle,
    oracle_logits,
    random_model,
)
from tokenizers import Tokenizer

import presk
from presk.runtime.cache import DiskCache
from presk.support import keys

TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}<bot>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = random_model(tmp_path_factory.mktemp("gpt2"), "gpt2")
    add_byte_tokenizer(folder, chat_template=TEMPLATE, eos_token={"content": "<end>"})
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def serve(cli, folder):
    def document(*flags, model=folder):
        outcome = cli("serve", model, *flags, "--json")
        assert (outcome.code, outcome.err) == (0, "")
        return json.loads(outcome.out)

    return document


def test_sampling_follows_the_seeds_keys(serve, folder, tokenizer):
    context, network = tokenizer.encode("héllo").ids, oracle(folder)
    document = serve("--prompt", "héllo", "--tokens", 12, "--temperature", 0.7, "--seed", 9)
    assert document["prompt"] == context
    for number in range(1, 13):
        logits = torch.tensor(oracle_logits(network, [context])[0, -1]).double()
        uniform = keys.uniforms(keys.child(keys.key(9), number), 1)[0]
        context.append(int(((logits / 0.7).softmax(0).cumsum(0) <= uniform).sum()))
    assert document["generated"] == context[-12:]
    assert document["text"] == tokenizer.decode(context[-12:], skip_special_tokens=False)


def test_the_document_has_every_key(serve, folder):
    document = serve("--ids", "1 2", "--tokens", 3, "--temperature", 0)
    assert set(document) == {
        *("compilations", "compile_s", "compiled_kernels", "compute_s", "generated", "greedy"),
        *("model", "prompt", "vocab", "weights", "window", "text", "prefill_s", "decode_s"),
        "cached",
    }
    expected = {"greedy": True, "vocab": VOCAB, "window": None, "cached": True, "prompt": [1, 2]}
    assert document.items() >= expected.items()
    assert document["weights"] == str(folder)


def test_text_and_ids_stream_what_the_document_holds(cli, serve, folder):
    document = serve("--prompt", "ab", "--tokens", 30)
    streamed = cli("serve", folder, "--prompt", "ab", "--tokens", 30)
    assert streamed.out == document["text"] + "\n"
    assert "prompt of 2 tokens, 30 generated, sampled, whole context" in streamed.err
    ids = cli("serve", folder, "--ids", json.dumps(document["prompt"]), "--tokens", 30)
    assert ids.out == " ".join(map(str, document["generated"])) + "\n"


def test_each_way_to_compute_gives_the_same_tokens(serve):
    flags = ("--prompt", "ab", "--tokens", 3)
    expected = serve(*flags)["generated"]
    assert serve(*flags, "--threads", 1)["generated"] == expected
    assert serve(*flags, "--seed", 1)["generated"] != expected
    for other in (["--no-cache"], ["--backend", "interp", "--bits", 64]):
        document = serve(*flags, *other)
        assert (document["cached"], document["generated"]) == (False, expected)


def test_a_narrow_filter_is_greedy(serve):
    flags = ("--prompt", "ab", "--tokens", 20)
    greedy = serve(*flags, "--temperature", 0)["generated"]
    assert serve(*flags)["generated"] != greedy
    assert serve(*flags, "--top-k", 1)["generated"] == greedy
    assert serve(*flags, "--top-p", 1e-6)["generated"] == greedy


def test_where_generation_ends(serve, copy, tokenizer):
    whole = serve("--prompt", "ab")
    assert len(whole["generated"]) == CONTEXT - 2
    assert serve("--prompt", "ab", "--tokens", 0)["generated"] == []
    assert len(serve("--prompt", "a" * CONTEXT)["generated"]) == 1

    stop = next(c for c in whole["text"][10:] if c.isalnum())
    assert serve("--prompt", "ab", "--stop", stop)["text"] == whole["text"].partition(stop)[0]

    end = whole["generated"][10]
    before = whole["generated"][: whole["generated"].index(end)]
    edit_json(copy / "generation_config.json", eos_token_id=[end])
    ended = serve("--prompt", "ab", model=copy)
    assert ended["generated"] == [*before, end]
    assert ended["text"] == tokenizer.decode(before, skip_special_tokens=False)
    assert serve("--prompt", "ab", "--no-stop", model=copy)["text"] == whole["text"]


def test_a_chat_uses_the_template_file_before_the_config(serve, copy, tokenizer):
    a = tokenizer.token_to_id("a")
    assert serve("--chat", "--prompt", "a", "--tokens", 1)["prompt"] == [257, a, 256, 258]
    (copy / "chat_template.jinja").write_text("<bot>{{ messages[0].content }}")
    assert serve("--chat", "--prompt", "a", "--tokens", 1, model=copy)["prompt"] == [258, a]


def test_without_a_tokenizer_the_prompt_is_ids(cli, serve, copy, tokenizer, tmp_path):
    moved = (copy / "tokenizer.json").rename(tmp_path / "words.json")
    document = serve("--prompt", "1 2", model=copy)
    assert (document["prompt"], len(document["generated"]), document["text"]) == ([1, 2], 16, None)
    assert "there is no tokenizer" in cli("serve", copy, "--prompt", "hello").err
    assert "needs a tokenizer" in cli("serve", copy, "--prompt", "1", "--stop", "x").err
    expected = tokenizer.encode("1 2").ids
    assert serve("--prompt", "1 2", "--tokenizer", moved, model=copy)["prompt"] == expected
    tokenizer.model.save(str(copy))
    assert serve("--prompt", "1 2<end>", model=copy)["prompt"] == [*expected, 256]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--prompt", ""], 1, "the prompt is empty"),
        (["--prompt", "", "--chat"], 1, "the prompt is empty"),
        (["--ids", " "], 1, "the prompt is empty"),
        (["--ids", f"1 {VOCAB}"], 1, f"the token {VOCAB} at position 1 is out of range"),
        (["--prompt", "a" * 84], 1, "the prompt has 84 tokens, but the context holds 83"),
        (["--prompt", "ab", "--tokens", 83], 1, "pass the context of 83"),
        (["--prompt", "a", "--temperature", "nan"], 1, "temperature"),
        (["--prompt", "a\udcff"], 2, "not valid UTF-8"),
        (["--ids", "1 -2"], 2, "got `-2`"),
        ([], 2, "either --prompt or --ids"),
        (["--prompt", "a", "--ids", "1"], 2, "either --prompt or --ids"),
        (["--ids", "1", "--chat"], 2, "--chat needs"),
        (["--prompt", "a", "--stop", ""], 2, "cannot be empty"),
        (["--prompt", "a", "--tokenizer", "absent.json"], 2, "cannot read absent.json"),
        (["--prompt", "a", "--entry", "heads"], 2, "cannot serve `heads`"),
        (["--prompt", "a", "--dim", "T=4"], 2, "no --dim for B or T"),
        (["--host", "localhost"], 2, "--host needs --port"),
        (["--prompt", "a", "--budget-kl", "-1"], 2, "a budget must be a finite number above 0"),
        (["--prompt", "a", "--plan", "@p.json"], 2, "cannot read p.json"),
    ],
)
def test_a_bad_request_gives_one_message(cli, folder, flags, code, words):
    outcome = cli("serve", folder, *flags)
    assert (outcome.code, outcome.out) == (code, "")
    assert words in outcome.err
    assert outcome.err.count("E7001" if code == 1 else "\n") == 1


@pytest.mark.slow
def test_two_processes_fill_one_cache_and_damage_is_mended(serve, folder, tmp_path, monkeypatch):
    expected = serve("--ids", "1 2", "--tokens", 5)["generated"]
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path))
    command = [sys.executable, "-m", "presk", "serve", folder, "--ids", "1 2", "--tokens", "5"]
    for process in [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]:
        assert [int(word) for word in process.communicate()[0].split()] == expected
    assert serve("--ids", "1 2", "--tokens", 5)["compilations"] == 0

    assert {entry.kind for entry in DiskCache().entries()} == {"code", "weights", "facts"}
    for entry in DiskCache().entries():
        with open(entry.path, "r+b") as file:
            file.seek(entry.size // 3)
            file.write(b"damage")
    for compilations in (1, 0):
        document = serve("--ids", "1 2", "--tokens", 5)
        assert (document["generated"], document["compilations"]) == (expected, compilations)


def test_python_gives_what_the_command_line_does(serve, folder):
    document, model = serve("--prompt", "ab", "--tokens", 30, "--seed", 4), presk.load(folder)
    options = {"tokens": 30, "seed": 4}
    assert model.generate("ab", **options) == document["text"]
    assert "".join(model.stream("ab", **options)) == document["text"]
    for kind in (list, np.array, torch.tensor):
        assert model.generate(kind(document["prompt"]), **options) == document["generated"]
    assert model(torch.tensor([[1, 2], [3, 4]]).T).tobytes() == model([[1, 3], [2, 4]]).tobytes()
    assert model.certificate is None


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m([1, 2]), r"integers \[batch, seq\]"),
        (lambda m: m([[1.5]]), "got float64"),
        (lambda m: m([[1, 2], [3]]), "must be an array"),
        (lambda m: m([[1], [-1]]), "the token -1"),
        (lambda m: m([[2**32 + 1]]), "out of range"),
        (lambda m: m([[0] * 84]), "84 tokens pass the context of 83"),
        (lambda m: m.sequence().feed([]), "empty"),
        (lambda m: m.stream("a", tokens=-1), "tokens must be from 0"),
        (lambda m: m.stream("a", tokens=2.5), "tokens must be an integer"),
        (lambda m: m.stream("a", stop=3), "stop must be"),
        (lambda m: m.stream([1], chat=True), "needs a prompt of text"),
    ],
)
def test_a_bad_call_raises_a_presk_error(folder, call, words):
    with pytest.raises(presk.PreskError, match=words):
        call(presk.load(folder))


@pytest.mark.parametrize("option", [{"budget_kl": "0.01"}, {"realize": 3}, {"threads": 0}])
def test_load_refuses_an_option_by_name(folder, option):
    with pytest.raises(presk.PreskError, match=next(iter(option))):
        presk.load(folder, **option)


def test_a_refused_feed_leaves_the_sequence_as_it_was(folder):
    model = presk.load(folder)
    sequence = model.sequence()
    first = sequence.feed([1] * 82)
    for bad in ([2, 2], [VOCAB]):
        with pytest.raises(presk.PreskError):
            sequence.feed(bad)
    logits = np.stack([first, sequence.feed([2])])
    assert logits.tobytes() == model([[1] * 82 + [2]])[0, -2:].tobytes()


def test_threads_share_one_model(folder):
    def work(model, seed):
        return model.generate("ab", tokens=40, seed=seed), model([[seed] * (seed + 1)]).tobytes()

    shared, alone = presk.load(folder, threads=2), presk.load(folder, threads=2)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(work, [shared] * 18, range(18)))
    assert together == [work(alone, seed) for seed in range(18)]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_interrupts_and_leaves_the_model_usable(folder):
    script = """
import signal, sys, presk
signal.signal(signal.SIGINT, signal.default_int_handler)
model = presk.load(sys.argv[1], threads=2)
expected = model.generate("ab")
for _ in range(10):
    try:
        print("busy", flush=True)
        while True:
            model.generate("ab")
    except KeyboardInterrupt:
        assert model.generate("ab") == expected
"""
    with subprocess.Popen([sys.executable, "-c", script, folder], stdout=subprocess.PIPE) as child:
        try:
            for number in range(10):
                assert child.stdout.readline() == b"busy\n"
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.01 + 0.003 * number)
                child.send_signal(signal.SIGINT)
            assert child.wait(60) == 0
        finally:
            child.kill()


def test_the_default_count_of_ids_stops_at_the_end_of_the_context(serve, copy):
    (copy / "tokenizer.json").unlink()
    assert len(serve("--ids", "1 " * (CONTEXT - 5), model=copy)["generated"]) == 5


def test_a_loaded_model_outlives_a_change_of_the_working_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = presk.load(folder.name)
    monkeypatch.chdir(tmp_path)
    request = {"prompt": "hi", "tokens": 4, "chat": True}
    assert model.generate(**request) == presk.load(folder).generate(**request)


@pytest.mark.parametrize("duplicate", [shallow_copy, deepcopy])
def test_a_copy_of_a_context_goes_its_own_way(folder, duplicate):
    model = presk.load(folder)
    first = model.sequence()
    first.feed(iter([1, 2]))
    second = duplicate(first)
    logits = np.stack([second.feed([3]), first.feed([4])])
    assert logits.tobytes() == model([[1, 2, 3], [1, 2, 4]])[:, -1].tobytes()


@pytest.mark.parametrize("consts", [[1], {1: 2}])
def test_constants_must_be_a_dict_by_name(folder, consts):
    with pytest.raises(presk.PreskError, match="consts must be a dict"):
        presk.load(folder, consts=consts)


def test_a_missing_weight_file_is_a_usage_error(cli, folder):
    outcome = cli("serve", folder, "--ids", "1", "--weights", "absent.safetensors")
    assert outcome.code == 2 and "absent.safetensors" in outcome.err
