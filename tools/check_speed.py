"""The time of `presk check`: against importing xDSL, and as programs grow.

The contenders take turns, and each figure is the best of the rounds. Processes are timed by the
wall clock; growth is the processor time of the checker alone, without start-up.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import presk
from presk.frontend import check_program

GPT2 = Path(presk.__file__).parent / "models" / "gpt2.psk"


def models(count: int) -> str:
    """GPT-2's source, with that many renamed copies of its modules and functions."""
    head, keyword, rest = GPT2.read_text("utf-8").partition("\nfn ")
    names = re.compile(r"\b(heads|Attention|MLP|Block|GPT2|forward|dropping)\b")
    return head + "".join(names.sub(rf"\1_{n}", keyword + rest) for n in range(count))


PROGRAMS: dict[str, tuple[Callable[[int], str], int]] = {
    "copies of GPT-2": (models, 10),
    "lets": (lambda n: "fn f(x : ℝ[4]) =\n" + "let x = tanh(x) + x\n" * n + "x", 3000),
    "terms of a sum": (lambda n: "fn f(x : ℝ[4]) = x" + " + x" * n, 3000),
}


def best_times(
    rounds: int, clock: Callable[[], float], *contenders: Callable[[], object]
) -> list[float]:
    def timed(contender: Callable[[], object]) -> float:
        start = clock()
        contender()
        return clock() - start

    turns = [[timed(contender) for contender in contenders] for _ in range(rounds)]
    return [min(times) for times in zip(*turns)]


def python(*arguments: str) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    check = python("-m", "presk", "check", str(GPT2))
    ours, peer = best_times(
        rounds, time.perf_counter, check, python("-c", "import xdsl.dialects.builtin")
    )
    print(f"presk check gpt2.psk {ours:.3f} s, importing xDSL {peer:.3f} s: {ours / peer:.2f}×")
    for name, (make, size) in PROGRAMS.items():
        checks = (partial(check_program, "a.psk", text=make(n)) for n in (size, 10 * size))
        small, large = best_times(rounds, time.process_time, *checks)
        growth = f"{10 * size} take {large:.3f} s: {large / small:.1f}×"
        print(f"{size} {name} take {small:.3f} s, {growth}")


if __name__ == "__main__":
    main()
