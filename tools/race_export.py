"""Races an exported `generate` against `presk serve`, and its first token against llama.cpp's.

`presk serve` runs in this process and is warm. `generate` is a new process in each round, and its
time to the first token starts before it does. That of llama.cpp starts only once Python has
imported it. Sampled tokens must be equal in every round.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from startup import run

from presk.io.realizations import read_realization
from presk.models import resolve
from presk.serve.sampling import Sampling
from presk.serve.server import Server, Stopping
from presk.serve.source import Settings

LLAMA = """
import sys, time, llama_cpp, numpy
path, threads, *ids = sys.argv[1], *map(int, sys.argv[2:])
started = time.perf_counter()
llama = llama_cpp.Llama(path, n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)
tokens = (llama_cpp.llama_token * len(ids))(*ids)
assert not llama_cpp.llama_decode(llama.ctx, llama_cpp.llama_batch_get_one(tokens, len(ids)))
logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
numpy.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax()
print(time.perf_counter() - started)
"""
SHORT_PROMPT = 8


def report(name: str, own: list[float], peer: list[float], peer_name: str) -> None:
    ratios = [theirs / ours for ours, theirs in zip(own, peer)]
    times = f"{median(own) * 1e3:.1f} ms against {median(peer) * 1e3:.1f} ms for {peer_name}"
    print(f"{name}: {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}); {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("folder", type=Path, help="is exported and built, unless it exists")
    parser.add_argument("--realize", default="f32", help="such as @R.json from presk solve")
    parser.add_argument("--gguf", help="the same model for llama.cpp; tools/race.py writes them")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prefill")
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded after it")
    options = parser.parse_args()
    if not options.folder.exists():
        export = [sys.executable, "-m", "presk", "export", options.model, "--target=c", "--serve"]
        subprocess.run([*export, "--realize", options.realize, "-o", options.folder], check=True)
        subprocess.run(["make", "-s", "-C", options.folder], check=True)

    settings = Settings(realize=read_realization(options.realize), threads=options.threads)
    server = Server(resolve(options.model), settings)
    ids = [(7 + 131 * n) % 32000 for n in range(options.prompt)]
    program = [str(options.folder.absolute() / "generate"), "--threads", str(options.threads)]
    seconds: dict[str, list[float]] = {}
    for seed in range(options.rounds + 1):
        served = server.generate(ids, Sampling(1.0, seed), Stopping(options.steps + 1, False))
        tokens = list(served.ids())
        time.sleep(0.05)
        flags = [f"--seed={seed}", f"--tokens={options.steps + 1}", "--json"]
        own = json.loads(run([*program, "--prompt", str(ids), *flags]).output)
        if own["generated"] != tokens:
            raise SystemExit(f"seed {seed} gives {own['generated']}, and presk serve {tokens}")
        lap = {"prefill": own["prefill_s"], "decode": own["decode_s"] / options.steps}
        lap["served prefill"] = served.prefill_seconds
        lap["served decode"] = served.decode_seconds / options.steps
        if options.gguf:
            short = list(map(str, ids[:SHORT_PROMPT]))
            lap["first"] = run([*program, "--prompt", " ".join(short), "--tokens=1"]).seconds
            peer = [sys.executable, "-c", LLAMA, options.gguf, str(options.threads), *short]
            lap["llama"] = float(run(peer).output)
        for name, value in lap.items() if seed else ():
            seconds.setdefault(name, []).append(value)
    print(f"the same {options.steps + 1} sampled tokens in each of {options.rounds + 1} runs")
    for phase in ("prefill", "decode"):
        report(phase, seconds[phase], seconds[f"served {phase}"], "presk serve")
    if options.gguf:
        report("first token", seconds["first"], seconds["llama"], "llama.cpp")


if __name__ == "__main__":
    main()
