"""Models for the tests, and transformers as their judge. No size fits a vector width."""

import json
import os
import subprocess
import sys

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCAB, CONTEXT = 259, 83

_SHARED = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None}
_GPT2 = {"n_positions": CONTEXT, "n_embd": 39, "n_head": 3, "n_layer": 2, "n_inner": 141}
_LLAMA = {
    "max_position_embeddings": CONTEXT,
    "hidden_size": 42,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "num_hidden_layers": 3,
    "intermediate_size": 133,
}

_BERT = {
    "max_position_embeddings": 150,
    "hidden_size": 39,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 141,
    "type_vocab_size": 3,
}

transformers.logging.disable_progress_bar()
# PyTorch's threads spin, which makes it many times slower beside other tests.
torch.set_num_threads(1)


def random_model(folder, family, dtype=torch.float32, shard_size="1GB", **fields):
    """Saves a model whose every gain and bias matters."""
    sizes = {"gpt2": _GPT2, "bert": _BERT}.get(family, _LLAMA)
    config = transformers.AutoConfig.for_model(family, **(_SHARED | sizes | fields))
    torch.manual_seed(0)
    maker = "AutoModelForPreTraining" if family == "bert" else "AutoModelForCausalLM"
    network = getattr(transformers, maker).from_config(config)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.25)
    network.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def add_byte_tokenizer(folder, **settings):
    """One token for each byte, then `<end>` (256), `<user>` and `<bot>`."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = {character: n for n, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<user>", "<bot>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, changes):
    """A tensor that is None is removed."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, path)


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def oracle_logits(network, ids):
    with torch.inference_mode():
        return network(torch.as_tensor(ids)).logits.numpy()


def oracle_greedy(network, ids, tokens):
    prompt = torch.tensor([ids])
    output = network.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(ids) :].tolist()


def gap(actual, expected):
    """Relative to the largest logit."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def some_ids(*shape, vocab=VOCAB):
    return np.random.default_rng(shape).integers(0, vocab, shape)


def python(code, *arguments, **environment):
    """The output of `code` in a new process."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
