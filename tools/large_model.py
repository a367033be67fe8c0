"""Loads, solves and serves a random Llama, and prints each step's CPU time and peak memory.

    python tools/large_model.py FOLDER [--size 1.1B] [--tokens 2048] [--steps load,solve,serve]

The model, its calibration data and an empty cache are made in FOLDER, which is left for the next
run. Each size is about ten times the one before, so the sizes show how costs grow.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

Size = tuple[int, int, int, int, int]
"""Width, hidden width, layers, heads of keys, vocabulary."""

SIZES = {
    "11M": (384, 1024, 5, 2, 4096),
    "110M": (896, 2432, 10, 2, 12288),
    "1.1B": (2048, 5632, 22, 4, 32000),
}
HEAD_WIDTH, SEQUENCE, LAYERS_PER_SHARD = 64, 32, 6


def shards_of(size: Size) -> list[dict[str, tuple[int, ...]]]:
    width, hidden, layers, shared, vocab = size
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared * HEAD_WIDTH, width),
        "self_attn.v_proj": (shared * HEAD_WIDTH, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    ends = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    parts = [range(layers)[n : n + LAYERS_PER_SHARD] for n in range(0, layers, LAYERS_PER_SHARD)]
    return [
        ends,
        *({f"model.layers.{n}.{k}": v for n in part for k, v in layer.items()} for part in parts),
    ]


def drawn(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    values = 0.02 * random.standard_normal(shape, np.float32) + (len(shape) == 1)
    return values.astype(ml_dtypes.bfloat16)


def write_model(folder: Path, size: Size) -> None:
    width, hidden, layers, shared, vocab = size
    shards, random, files = shards_of(size), np.random.default_rng(0), {}
    folder.mkdir(parents=True, exist_ok=True)
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": drawn(shape, random) for name, shape in shapes.items()}
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": width // HEAD_WIDTH,
        "num_key_value_heads": shared,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(arguments: list[str], folder: Path) -> tuple[float, int, str]:
    """The CPU seconds of `presk`, its peak bytes and its output."""
    environment = os.environ | {"PRESK_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "presk", *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"presk {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="1.1B")
    parser.add_argument("--tokens", type=int, default=2048, help="of random calibration data")
    parser.add_argument("--budget-kl", default="0.02")
    parser.add_argument("--steps", default="load,solve,serve")
    flags = parser.parse_args()
    folder = flags.folder / flags.size
    model, ids, solved = (str(folder / name) for name in ("model", "ids.npy", "solved.json"))
    if not os.path.exists(f"{model}/config.json"):
        # In a process of its own: a child's peak memory starts from its parent's.
        if (child := os.fork()) == 0:
            write_model(Path(model), SIZES[flags.size])
            os._exit(0)
        os.waitpid(child, 0)
    shape = flags.tokens // SEQUENCE, SEQUENCE
    np.save(ids, np.random.default_rng(1).integers(SIZES[flags.size][-1], size=shape))
    count = sum(
        math.prod(each) for shard in shards_of(SIZES[flags.size]) for each in shard.values()
    )
    print(f"{count:,} parameters", flush=True)

    serve = ["serve", model, "--ids", "1 2 3 4", "--tokens", "16", "--temperature", "0"]
    budget = ["--budget-kl", flags.budget_kl, "--calibration", ids]
    steps = {
        "load": [serve, serve],
        "solve": [["solve", model, *budget, "--out", solved]],
        "serve": [[*serve, "--realize", f"@{solved}"]] * 2,
    }
    for step in flags.steps.split(","):
        for again, arguments in enumerate(steps[step]):
            seconds, peak, output = measure(arguments, folder)
            cost = f"{seconds:.1f} CPU s, peak {peak / 1e9:.2f} GB"
            print(f"{step}{' again' * again}: {cost}\n  {output}", flush=True)


if __name__ == "__main__":
    main()
