"""CPU time and peak memory of commands at a usual size of their input, and at ten times that.

    python tools/growth.py [CASE ...]

Every run has an empty cache, and one thread.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import chdir
from pathlib import Path

import numpy as np
from large_model import measure, write_model

NET = Path(__file__).parents[1] / "test" / "samples" / "net.psk"
SENTENCE = "the cat sat on mat number {}.\n"


def write(name: str, lines: Iterable[str]) -> None:
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(lines)


def functions(count: int) -> str:
    lines = (f"fn f{n + 1}(x : ℝ[3]) -> ℝ[3] = tanh(f{n}(x) * x)\n" for n in range(count))
    write("a.psk", ["fn f0(x : ℝ[3]) -> ℝ[3] = x\n", *lines])
    return "check a.psk"


def lambdas(count: int) -> str:
    made = (f"let f{n} = λ y. y * x\nlet x{n} = same(x)\n" for n in range(count))
    applied = (f"let x = f{n}(x)\n" for n in range(count))
    write("a.psk", ["fn same(x : ℝ[3]) -> ℝ[3] = x\nfn f(x : ℝ[3]) =\n", *made, *applied, "x"])
    return "check a.psk"


def products(count: int) -> str:
    lines = ["let x = tanh(x · w) + x\n"] * count
    write("a.psk", ["fn f(x : ℝ[8, 32], w : ℝ[32, 32]) =\n", *lines, "sum(x)"])
    return "run a.psk --entry f --backend native"


def model(layers: int = 2) -> None:
    write_model(Path("model"), (128, 256, layers, 1, 4096))
    write("characters.json", json.dumps(sorted({*SENTENCE, *"0123456789"})))


def layers(count: int) -> str:
    model(count)
    return "serve model --ids 1 --tokens 16"


def prompt(tokens: int) -> str:
    model()
    return f"serve model --ids '{'1 ' * tokens}' --tokens 2"


def recomputed(tokens: int) -> str:
    return f"{prompt(tokens)} --no-cache"


def rows_as_text(count: int) -> str:
    write("rows.txt", (f"{n % 97 / 8} 0.5 -1 2 {n % 3}\n" for n in range(count)))
    return "data pack rows.txt --type '(ℝ[4], idx[3][])' -o rows.psk.d"


def rows_as_data(count: int) -> str:
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (count, 32))
    return f"train {NET} --data x.npy --ckpt out --steps 10"


def corpus(lines: int) -> str:
    model()
    write("text.txt", map(SENTENCE.format, range(lines)))
    return "train model --data text.txt --tokenizer characters.json --steps 1 --seq 32 --batch 1"


def calibration(lines: int) -> str:
    corpus(lines)
    return "verify model --realize f32 --data text.txt --tokenizer characters.json --budget-kl 1"


CASES: dict[Callable[[int], str], int] = {
    functions: 1000,
    lambdas: 1000,
    products: 10,
    layers: 30,
    prompt: 800,
    recomputed: 800,
    rows_as_text: 50_000,
    rows_as_data: 100_000,
    corpus: 10_000,
    calibration: 10_000,
}


def cost(case: Callable[[int], str], size: int) -> str:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds, peak, _ = measure(shlex.split(case(size)), Path(folder))
    return f"{size:>9,}: {seconds:5.1f} s {peak / 1e6:5.0f} MB"


if __name__ == "__main__":
    os.environ["PRESK_THREADS"] = "1"
    for case, size in CASES.items():
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"{case.__name__:<14}{cost(case, size)}  {cost(case, 10 * size)}", flush=True)
