"""Races presk against PyTorch eager on classifying one image, without the preprocessing.

PyTorch runs as transformers loads it, and with its channels last, which is often faster. Each
engine lives in a process of its own, and they take turns. A ratio is the median over the rounds of
the peer's time over presk's in the same round. Before any timing, the logits are compared.
"""

from __future__ import annotations

import argparse
import os
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np
from race import SETTLE_SECONDS, new_process

MODELS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
PEERS = ("torch", "torch, channels last")
AGREEMENT = 1e-4
"""Of the largest logit."""
CALLS = 3

_classify: Callable[[], Any]


def _start(engine: str, model: str, options: argparse.Namespace) -> Any:
    global _classify
    pixels = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    if engine == "presk":
        import presk

        loaded = presk.load(model, threads=options.threads, realize=options.realize)
        _classify = lambda: loaded(pixels)  # noqa: E731
        return _classify()
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    layout = torch.contiguous_format if engine == "torch" else torch.channels_last
    network = transformers.AutoModelForImageClassification.from_pretrained(model).eval()
    network, tensor = network.to(memory_format=layout), torch.from_numpy(pixels)
    tensor = tensor.contiguous(memory_format=layout)
    _classify = torch.inference_mode()(lambda: network(tensor).logits.numpy())
    return _classify()


def _lap() -> float:
    """The median milliseconds of a call. The first is not counted."""
    return 1e3 * median(timeit.repeat(_classify, number=1, repeat=1 + CALLS)[1:])


def race(model: str, options: argparse.Namespace) -> dict[str, list[float]]:
    engines = ["presk", *PEERS]
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in engines}
        jobs = [process.submit(_start, name, model, options) for name, process in processes.items()]
        ours, theirs, _ = (job.result() for job in jobs)
        gap = abs(ours - theirs).max() / abs(theirs).max()
        print(f"\n{model}: the logits differ by {gap:.1e} of the largest", flush=True)
        if options.realize == "f32" and not gap <= AGREEMENT:
            raise SystemExit("that is too much")
        times: dict[str, list[float]] = {engine: [] for engine in engines}
        for number in range(options.rounds):
            turn = number % len(engines)
            for engine in engines[turn:] + engines[:turn]:
                time.sleep(SETTLE_SECONDS)
                times[engine].append(processes[engine].submit(_lap).result())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub ids or folders")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--realize", default="f32", help="presk's: a float, or @FILE")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for model in options.models:
        times = race(model, options)
        for engine, own in times.items():
            ratios = [theirs / ours for theirs, ours in zip(own, times["presk"])]
            ratio = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            line = f"{engine:22}{median(own):7.1f} ms, at best {min(own):6.1f}"
            print(line + f"  {ratio}" * (engine != "presk"))


if __name__ == "__main__":
    main()
