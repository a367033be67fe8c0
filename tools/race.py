"""Races presk against PyTorch eager and llama.cpp: a prefill of 128 tokens, then decoding.

Each engine lives in a process of its own, and they take turns, so that a change in the machine's
load touches all alike. A ratio is the median over the rounds of presk's speed over the peer's in
the same round. Before any timing, the engines' logits are compared.

Needs the `bench` extra. pip compiles llama-cpp-python for this CPU, which makes it a fair peer.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

MODELS = {"openai-community/gpt2": "F32", "HuggingFaceTB/SmolLM2-135M-Instruct": "F16"}
"""With the GGUF precision that has the bytes that presk reads."""
PHASES = ("prefill", "decode")
SETTLE_SECONDS = 0.15
"""Long enough for the last engine's threads to stop spinning."""
AGREEMENT = 2e-2
"""Of the largest logit. llama.cpp's KV cache is f16."""

Feed = Callable[[list[int]], Any]
"""Appends tokens to a context and returns the logits of the last."""


def presk_engine(model: str, options: argparse.Namespace) -> Callable[[], Feed]:
    import presk

    loaded = presk.load(model, threads=options.threads, realize=options.realize)
    return lambda: loaded.sequence().feed


def torch_engine(model: str, options: argparse.Namespace) -> Callable[[], Feed]:
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def context() -> Feed:
        cache = transformers.DynamicCache(config=network.config)

        @torch.inference_mode()
        def feed(ids: list[int]) -> Any:
            output = network(torch.tensor([ids]), cache=cache, logits_to_keep=1)
            return output.logits[0, -1].numpy()

        return feed

    return context


def llama_engine(model: str, options: argparse.Namespace) -> Callable[[], Feed]:
    import llama_cpp
    import numpy as np

    features = llama_cpp.llama_print_system_info().decode()
    if os.uname().machine == "x86_64" and "AVX2 = 1" not in features:
        raise SystemExit(f"this llama.cpp has no AVX2, and is no fair peer: {features}")
    llama = llama_cpp.Llama(
        options.gguf[model],
        n_ctx=max(512, options.prompt + options.steps),
        n_batch=max(512, options.prompt),
        n_threads=options.threads,
        n_threads_batch=options.threads,
        flash_attn=not options.no_flash,
        verbose=False,
    )
    shape = (llama.n_vocab(),)

    def feed(ids: list[int]) -> Any:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(llama.ctx, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp failed to decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), shape)

    def context() -> Feed:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), False)
        return feed

    return context


ENGINES = {"presk": presk_engine, "pytorch": torch_engine, "llama.cpp": llama_engine}

_new_context: Callable[[], Feed]


def start(engine: str, model: str, options: argparse.Namespace) -> None:
    global _new_context
    if engine != "presk":
        os.environ.setdefault("OMP_PROC_BIND", "true")
    _new_context = ENGINES[engine](model, options)


def timed_lap(prompt: int, steps: int) -> tuple[dict[str, float], Any]:
    """Tokens a second in each phase, and the last logits."""
    ids = [(7 + 131 * n) % 32000 for n in range(prompt + steps)]
    feed, seconds, logits = _new_context(), [], None
    for piece in (ids[:prompt], *([token] for token in ids[prompt:])):
        started = time.perf_counter()
        logits = feed(piece)
        seconds.append(time.perf_counter() - started)
    return {"prefill": prompt / seconds[0], "decode": 1 / median(seconds[1:])}, logits


def _precision(model: str) -> str:
    return MODELS.get(model, "F32")


def convert(model: str, precision: str, folder: Path) -> str:
    from gguf_files import gguf_file

    return str(gguf_file(model, precision, folder))


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def race(model: str, options: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """Each engine's speeds, round by round."""
    if "llama.cpp" in options.engines:
        with new_process() as process:
            job = process.submit(convert, model, _precision(model), options.gguf_folder)
            options.gguf = {model: job.result()}
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(new_process()) for engine in options.engines}

        def lap(engine: str) -> tuple[dict[str, float], Any]:
            time.sleep(SETTLE_SECONDS)
            return processes[engine].submit(timed_lap, options.prompt, options.steps).result()

        for engine, process in processes.items():
            process.submit(start, engine, model, options).result()
        logits = {engine: lap(engine)[1] for engine in processes}
        _require_agreement(logits)
        speeds: dict[str, list[dict[str, float]]] = {engine: [] for engine in processes}
        for number in range(options.rounds):
            turn = number % len(processes)
            for engine in options.engines[turn:] + options.engines[:turn]:
                speeds[engine].append(lap(engine)[0])
    return speeds


def _require_agreement(logits: dict[str, Any]) -> None:
    (first, expected), *others = logits.items()
    for engine, actual in others:
        gap = abs(actual - expected).max() / abs(expected).max()
        if not gap <= AGREEMENT:
            raise SystemExit(f"{engine} and {first} differ by {gap:.1e} of the largest logit")


def report(model: str, precision: str, speeds: dict[str, list[dict[str, float]]]) -> None:
    print(f"\n{model}: tokens/s as median (best); presk's ratio as median (least to most)")
    print(f"{'':16}" + "".join(f"{phase:>16}{'':24}" for phase in PHASES).rstrip())
    for engine, rounds in speeds.items():
        name = f"{engine} {precision}" if engine == "llama.cpp" else engine
        line = f"{name:16}"
        for phase in PHASES:
            own = [lap[phase] for lap in rounds]
            line += f"{median(own):.1f} ({max(own):.1f})".rjust(16)
            ratios = [lap[phase] / theirs for lap, theirs in zip(speeds.get("presk", []), own)]
            if ratios and engine != "presk":
                line += f"  {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})".ljust(
                    24
                )
            else:
                line += " " * 24
        print(line.rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("models", nargs="*", default=list(MODELS), help="hub ids or folders")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prefill")
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded after it")
    parser.add_argument("--no-flash", action="store_true", help="llama.cpp's plain attention")
    parser.add_argument("--gguf-folder", type=Path, default=caches / "presk-gguf")
    parser.add_argument("--json", type=Path, help="also write every round to this file")
    parser.set_defaults(realize=None)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = {}
    for model in options.models:
        results[model] = race(model, options)
        report(model, _precision(model), results[model])
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "tokens_per_second": results}, indent=2))


if __name__ == "__main__":
    main()
