"""Process start to first token, presk against transformers, and presk's peak memory.

"Cold" has an empty presk cache and "warm" a full one. The model's files are on disk and in the
page cache for all, and transformers is kept from asking the hub. The contenders take turns.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import median

PROMPT = "The capital of France is"

TRANSFORMERS = """
import sys, torch, transformers
model, prompt, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
ids = network.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    """To the first byte of output."""
    peak_bytes: int
    output: str


def run(command: list[str], **environment: str) -> Run:
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment
        )
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - started
        output = first + process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read().decode())
    return Run(
        seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.decode()
    )


def measure(model: str, rounds: int, threads: int, tokens: int) -> dict[str, list[Run]]:
    serve = [sys.executable, "-m", "presk", "serve", model, "--prompt", PROMPT, "--no-stop"]
    serve += ["--temperature", "0", "--tokens", str(tokens), "--threads", str(threads)]
    peer = [sys.executable, "-c", TRANSFORMERS, model, PROMPT, str(threads)]
    run(peer)  # downloads the model and fills the page cache
    runs: dict[str, list[Run]] = {"transformers": [], "presk, cold": [], "presk, warm": []}
    for _ in range(rounds):
        runs["transformers"].append(run(peer, HF_HUB_OFFLINE="1"))
        with tempfile.TemporaryDirectory() as cache:
            runs["presk, cold"].append(run(serve, PRESK_CACHE=cache))
            runs["presk, warm"].append(run(serve, PRESK_CACHE=cache))
        token = runs["transformers"][-1].output.removesuffix("\n")
        if not all(some[-1].output.startswith(token) for some in runs.values()):
            raise SystemExit(f"the first tokens differ: {[r[-1].output for r in runs.values()]}")
    return runs


def weight_bytes(model: str) -> int:
    """Of the model's parameters as its checkpoint stores them."""
    script = (
        "import sys, transformers;"
        "m = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='auto');"
        "print(sum(p.nbytes for p in m.parameters()))"
    )
    return int(run([sys.executable, "-c", script, model], HF_HUB_OFFLINE="1").output)


def report(model: str, runs: dict[str, list[Run]], weights: int) -> None:
    print(f"\n{model}: {weights / 1e6:.0f} MB of weights; medians")
    print(
        f"{'':14}{'first token':>12}{'speed-up':>10}{'peak memory':>13}{'less 1.2 × weights':>20}"
    )
    for name, own in runs.items():
        ratio = median(peer.seconds / run.seconds for peer, run in zip(runs["transformers"], own))
        peak = median(run.peak_bytes for run in own)
        print(
            f"{name:14}{median(run.seconds for run in own):10.2f} s{ratio:9.2f}×"
            f"{peak / 1e6:10.0f} MB{(peak - 1.2 * weights) / 1e6:17.0f} MB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="generated while memory is watched")
    parser.add_argument("--json", type=Path, help="also write every round to this file")
    options = parser.parse_args()
    compileall.compile_dir(str(files("presk")), quiet=1)  # as pip does when it installs
    results = {}
    for model in options.models:
        runs = measure(model, options.rounds, options.threads, options.tokens)
        report(model, runs, weight_bytes(model))
        results[model] = {name: [vars(run) for run in own] for name, own in runs.items()}
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "runs": results}, indent=2))


if __name__ == "__main__":
    main()
