"""Random models of each family against transformers, and their bits against each other."""

import hashlib
import json

import numpy as np
import pytest
import torch
import transformers
from hub_models import (
    CONTEXT,
    gap,
    oracle,
    oracle_greedy,
    oracle_logits,
    python,
    random_model,
    some_ids,
)

import presk
from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.models import resolve
from presk.runtime.cache import DiskCache
from presk.support.step import CAPACITY

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 40,
}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2, untied, f16": (
        "gpt2",
        {"tie_word_embeddings": False, "dtype": torch.float16, "activation_function": "gelu"},
    ),
    "gpt2, one head, unscaled": (
        "gpt2",
        {"n_head": 1, "n_layer": 1, "scale_attn_weights": False, "activation_function": "relu"},
    ),
    "llama": ("llama", {}),
    "llama 3, tied, bf16 shards": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": LLAMA3,
            "dtype": torch.bfloat16,
            "shard_size": "40KB",
            "num_key_value_heads": 1,
        },
    ),
    "llama, biases, linear rope": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9, "max_position_embeddings": 2048}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: random_model(tmp_path_factory.mktemp("model"), family, **fields)
        for name, (family, fields) in VARIANTS.items()
    }


@pytest.fixture(params=["gpt2", "llama 3, tied, bf16 shards"])
def folder(request, folders):
    return folders[request.param]


RARER = ("gpt2, untied, f16", "gpt2, one head, unscaled", "llama, biases, linear rope")


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARER)) for name in VARIANTS]
)
def test_logits_and_greedy_tokens_are_those_of_transformers(folders, variant):
    model, network, ids = (
        presk.load(folders[variant]),
        oracle(folders[variant]),
        some_ids(2, CONTEXT),
    )
    assert gap(model(ids), oracle_logits(network, ids)) < 1e-4
    prompt = ids[0, :5].tolist()
    assert model.generate(prompt, tokens=20, temperature=0) == oracle_greedy(network, prompt, 20)


def test_a_sliding_window_decodes_from_a_ring_with_the_bits_of_the_whole_run(folders):
    model, ids = presk.load(folders["mistral"], threads=1), some_ids(900)
    sequence, expected = model.sequence(), model([ids])[0]
    for start in range(0, len(ids), 23):
        logits = sequence.feed(ids[start : start + 23])
        assert logits.tobytes() == expected[len(sequence) - 1].tobytes()
    target = resolve(str(folders["mistral"]))
    options = Options(target.entry, (("B", 1),), consts=target.consts, cached=True)
    step = only_function(Compilation(target.path, options).realize)
    states = [tensor_of(value) for value, each in step.arguments.items() if each.role == "state"]
    assert states
    assert all(CAPACITY not in map(str, state.lengths) for state in states)


@pytest.mark.parametrize(
    ("family", "fields", "window"),
    [
        ("mistral", {"max_position_embeddings": 8192}, 4096),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0}, None),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 32}, None),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 0}, 9),
    ],
)
def test_a_config_has_a_window_where_transformers_sees_one(family, fields, window, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **fields}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    slides = family == "mistral" or "sliding_attention" in theirs.layer_types
    assert (theirs.sliding_window if slides else None) == window
    assert dict(resolve(str(tmp_path)).consts).get("WINDOW") == window


def test_f64_is_within_rounding_of_transformers_in_f64(folders):
    ids, expected = some_ids(1, 9), oracle(folders["gpt2"]).double()
    actual = presk.load(folders["gpt2"], realize="f64")(ids)
    assert actual.dtype == np.float64
    assert gap(actual, oracle_logits(expected, ids)) < 1e-12


def test_threads_batches_pieces_and_the_cache_change_no_bit(folder):
    ids = some_ids(3, 70)
    expected = presk.load(folder, threads=1)(ids)
    for threads in (1, 2, 3):
        model = presk.load(folder, threads=threads)
        assert model(ids).tobytes() == expected.tobytes()
        assert model(ids[1:2, :33]).tobytes() == expected[1:2, :33].tobytes()
        for piece in (1, 7, 64):
            sequence = model.sequence()
            for start in range(0, 70, piece):
                logits = sequence.feed(ids[2, start : start + piece])
                assert logits.tobytes() == expected[2, len(sequence) - 1].tobytes()


@pytest.mark.parametrize(
    ("folder", "cpu"),
    [
        ("gpt2", "portable"),
        ("gpt2", "avx2"),
        ("llama 3, tied, bf16 shards", "avx2"),
        ("llama 3, tied, bf16 shards", "avx512-shaped"),
        pytest.param("gpt2", "avx512-shaped", marks=pytest.mark.slow),
        pytest.param("llama 3, tied, bf16 shards", "portable", marks=pytest.mark.slow),
    ],
    indirect=["folder"],
)
def test_the_cpu_path_changes_no_bit(folder, cpu):
    if cpu != "portable" and not np._core._multiarray_umath.__cpu_features__.get("AVX2"):
        pytest.skip("this machine has no AVX2")
    script = """
import hashlib, json, sys, presk
model, ids = presk.load(sys.argv[1]), json.loads(sys.argv[2])
sequence = model.sequence()
steps = [sequence.feed(ids[:19]), sequence.feed(ids[19:])]
print(hashlib.sha256(b"".join(a.tobytes() for a in [model([ids]), *steps])).hexdigest())
"""
    ids = some_ids(20).tolist()
    logits = presk.load(folder)([ids])
    expected = hashlib.sha256(logits.tobytes() + logits[0, 18:].tobytes()).hexdigest()
    assert python(script, folder, json.dumps(ids), PRESK_CPU=cpu).strip() == expected


def test_a_new_prompt_length_compiles_nothing_and_a_warm_start_imports_no_compiler(folder):
    presk.load(folder).generate([1, 2], tokens=1)
    script = """
import sys
from presk.cli.main import presk, run
for length in (1, 7, 64, 65):
    ids = " ".join(["3"] * length)
    assert run(presk, "presk", ["serve", sys.argv[1], "--ids", ids, "--tokens", "2"]) == 0
heavy = {"xdsl", "islpy", "flint", "rich", "torch", "transformers", "huggingface_hub", "jinja2"}
heavy.add("ml_dtypes")
print("imported:", *heavy.intersection(sys.modules))
"""
    assert python(script, folder).splitlines()[-1] == "imported:"


@pytest.mark.parametrize("family", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_the_code_does_not_grow_with_the_layers(family, tmp_path, monkeypatch):
    sizes = []
    for layers in (2, 24):
        monkeypatch.setenv("PRESK_CACHE", str(tmp_path / f"cache{layers}"))
        field = "n_layer" if family == "gpt2" else "num_hidden_layers"
        presk.load(random_model(tmp_path / str(layers), family, **{field: layers})).sequence()
        sizes += [entry.size for entry in DiskCache().entries() if entry.kind == "code"]
    shallow, deep = sizes
    assert deep < 1.02 * shallow


def test_a_narrow_checkpoint_is_packed_narrow_and_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path / "cache"))
    folder = random_model(tmp_path, "llama", torch.bfloat16, vocab_size=20011, hidden_size=126)
    model = presk.load(folder)
    model.sequence()
    model([[1]])
    packed = sum(entry.size for entry in DiskCache().entries() if entry.kind == "weights")
    assert packed < 1.1 * (folder / "model.safetensors").stat().st_size
