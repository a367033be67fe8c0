"""Races a training step of presk against torch.compile with fused AdamW.

Each engine lives in a process of its own, and they take turns, so that a change in the machine's
load touches both alike. A ratio is the median over the rounds of the peer's time over presk's in
the same round. Both start from the same weights, and their losses are compared before any timing.
The first step is timed from before the engine is imported, and memory is the process's peak.

torch.compile needs a C++ compiler. Its cache is kept between runs, unless --cold is given.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from race import SETTLE_SECONDS, new_process

SOURCE = Path(__file__).with_suffix(".psk")
VOCAB, RATE, DECAY = 65, 1e-3, 0.01
AGREEMENT = 1e-4


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    tokens: int
    batch: int
    dropout: float
    steps: int
    """In a round."""


MODELS = {"small": Shape(4, 128, 4, 64, 12, 0.0, 12), "wide": Shape(6, 384, 6, 256, 4, 0.2, 2)}

Batch = tuple[np.ndarray, np.ndarray]
Engine = tuple[Callable[[Batch], float], Callable[[Batch], float]]
"""Takes a step and gives its loss; gives the loss without dropout."""


def weights(shape: Shape) -> dict[str, np.ndarray]:
    """By presk's names, with the layers stacked."""
    draw, d, layers = np.random.default_rng(0), shape.width, shape.layers

    def normal(*lengths: int) -> np.ndarray:
        return 0.02 * draw.standard_normal(lengths, np.float32)

    made = {"tokens": normal(VOCAB, d), "positions": normal(shape.tokens, d)}
    for name, stack in (("norm", ()), ("blocks.norm1", (layers,)), ("blocks.norm2", (layers,))):
        made |= {f"{name}.g": 1 + normal(*stack, d), f"{name}.b": normal(*stack, d)}
    sizes = dict.fromkeys(("query", "key", "value", "out"), (d, d))
    for name, size in (sizes | {"up": (d, 4 * d), "down": (4 * d, d)}).items():
        made[f"blocks.{name}.w"] = normal(layers, *size)
        made[f"blocks.{name}.b"] = normal(layers, size[1])
    return made


def presk_step(shape: Shape, threads: int, **options: Any) -> Any:
    from presk.driver.options import Options, StepOptions
    from presk.train.step import Step

    consts = {"T": shape.tokens, "LAYERS": shape.layers, "H": shape.heads}
    consts |= {"HD": shape.width // shape.heads, "RATE": shape.dropout}
    adamw = StepOptions("loss", optimizer=(("lr", RATE), ("weight_decay", DECAY)))
    given = Options(dims=(("B", shape.batch),), consts=tuple(consts.items()), step=adamw, **options)
    step = Step(SOURCE, given, threads)
    step.load({f"θ.{name}": leaf for name, leaf in weights(shape).items()})
    return step


def presk_engine(shape: Shape, threads: int) -> Engine:
    from presk.support.keys import child, key

    step, times, seed = presk_step(shape, threads), itertools.count(1), key(0)

    def train(batch: Batch) -> float:
        t = next(times)
        return step.run(batch, child(seed, t), t, 10**6).loss

    return train, step.evaluate


def torch_engine(shape: Shape, threads: int) -> Engine:
    import torch
    from torch import nn
    from torch.nn import functional

    d, rate = shape.width, shape.dropout

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(d), nn.LayerNorm(d)
            self.qkv, self.out = nn.Linear(d, 3 * d), nn.Linear(d, d)
            self.up, self.down, self.drop = (
                nn.Linear(d, 4 * d),
                nn.Linear(4 * d, d),
                nn.Dropout(rate),
            )

        def forward(self, x: Any) -> Any:
            parts = self.qkv(self.norm1(x)).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (shape.heads, -1)).transpose(1, 2) for part in parts)
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, dropout_p=rate * self.training
            )
            x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
            return x + self.drop(self.down(functional.gelu(self.up(self.norm2(x)))))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Parameter(torch.empty(VOCAB, d))
            self.positions = nn.Parameter(torch.empty(shape.tokens, d))
            self.blocks = nn.Sequential(*(Block() for _ in range(shape.layers)))
            self.norm, self.drop = nn.LayerNorm(d), nn.Dropout(rate)

        def forward(self, ids: Any, targets: Any) -> Any:
            x = self.drop(functional.embedding(ids, self.tokens) + self.positions)
            logits = self.norm(self.blocks(x)) @ self.tokens.T
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    torch.set_num_threads(threads)
    model = GPT()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in _state_dict(weights(shape)).items()})
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    compiled: Any = torch.compile(model)

    def train(batch: Batch) -> float:
        optimizer.zero_grad()
        loss = compiled(*map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        return loss.item()

    def evaluate(batch: Batch) -> float:
        with torch.no_grad():
            loss = model.eval()(*map(torch.from_numpy, batch)).item()
        model.train()
        return loss

    return train, evaluate


def _state_dict(leaves: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for part in "wb":
        three = [leaves.pop(f"blocks.{name}.{part}") for name in ("query", "key", "value")]
        leaves[f"blocks.qkv.{part}"] = np.concatenate(three, -1)
    state = {}
    for path, leaf in leaves.items():
        module, _, part = path.rpartition(".")
        name = f"{module}.{'bias' if part == 'b' else 'weight'}" if module else path
        if name.startswith("blocks."):
            state |= {name.replace(".", f".{n}.", 1): layer.T for n, layer in enumerate(leaf)}
        else:
            state[name] = leaf
    return state


ENGINES = {"presk": presk_engine, "torch.compile": torch_engine}

_engine: Engine
_draw = np.random.default_rng(1)


def draw_batch(shape: Shape) -> Batch:
    ids, targets = (_draw.integers(VOCAB, size=(shape.batch, shape.tokens)) for _ in range(2))
    return ids, targets


def _first_step(engine: str, shape: Shape, threads: int, environment: dict[str, str]) -> float:
    global _engine
    os.environ.update(environment)
    started = time.perf_counter()
    _engine = ENGINES[engine](shape, threads)
    _engine[0](draw_batch(shape))
    return time.perf_counter() - started


def _evaluated(shape: Shape) -> float:
    return _engine[1](draw_batch(shape))


def _lap(shape: Shape) -> float:
    """The median milliseconds of a step."""
    seconds = []
    for batch in [draw_batch(shape) for _ in range(shape.steps)]:
        started = time.perf_counter()
        _engine[0](batch)
        seconds.append(time.perf_counter() - started)
    return 1e3 * median(seconds)


def _peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def race(shape: Shape, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {engine: {"ms": []} for engine in options.engines}
    with ExitStack() as stack:
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(options.torch_cache)}
        if options.cold:
            empty = stack.enter_context(tempfile.TemporaryDirectory())
            environment = {"TORCHINDUCTOR_CACHE_DIR": empty, "PRESK_CACHE": empty, "TMPDIR": empty}
        processes = {engine: stack.enter_context(new_process()) for engine in results}
        for engine, process in processes.items():
            first = process.submit(_first_step, engine, shape, options.threads, environment)
            results[engine]["first_s"] = first.result()
            results[engine]["loss"] = process.submit(_evaluated, shape).result()
        losses = [result["loss"] for result in results.values()]
        # With dropout the first updates differ, since each engine draws its own masks.
        if not np.ptp(losses) <= (0.05 if shape.dropout else AGREEMENT):
            raise SystemExit(f"the losses after one step differ: {losses}")
        for number in range(options.rounds):
            for engine in list(results)[:: -1 if number % 2 else 1]:
                time.sleep(SETTLE_SECONDS)
                results[engine]["ms"].append(processes[engine].submit(_lap, shape).result())
        for engine, process in processes.items():
            results[engine]["peak_mib"] = process.submit(_peak_mebibytes).result()
    return results


def report(name: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{name:15}{'ms, median (best)':>20}{'first step, s':>15}{'peak MiB':>10}")
    for engine, own in results.items():
        times = f"{median(own['ms']):.1f} ({min(own['ms']):.1f})"
        print(f"{engine:15}{times:>20}{own['first_s']:15.1f}{own['peak_mib']:10.0f}")
    if len(results) == len(ENGINES):
        ours, theirs = (results[engine]["ms"] for engine in ENGINES)
        ratios = [b / a for a, b in zip(ours, theirs)]
        print(f"presk's speed: {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})")


def profile(name: str, threads: int) -> None:
    """presk's step by kernel, against the machine's peaks."""
    from profile_kernels import report, timed

    from presk.support.training import STEP
    from presk.tune.machine import peaks

    shape = MODELS[name]
    step, batch = presk_step(shape, threads), draw_batch(shape)
    executable = step.form(STEP).executable
    run = partial(step.run, batch, bytes(32), 1, 1)
    rounds = [timed(executable, run) for _ in range(3 * shape.steps)]
    limits = peaks.flops_per_second(threads), math.inf, peaks.cycles_per_second()
    report(f"{name}, at a peak of {limits[0] / 1e9:.0f} GFLOP/s", executable, rounds, {}, limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cold", action="store_true", help="start both from an empty cache")
    parser.add_argument("--torch-cache", type=Path, default=caches / "presk-torch-compile")
    parser.add_argument("--json", type=Path, help="also write every round to this file")
    parser.add_argument("--profile", action="store_true", help="time presk's kernels instead")
    options = parser.parse_args()
    results = {}
    for name in options.models:
        if options.profile:
            profile(name, options.threads)
            continue
        results[name] = race(MODELS[name], options)
        report(name, results[name])
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "models": results}, indent=2))


if __name__ == "__main__":
    main()
