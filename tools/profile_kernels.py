"""Profiles a model's prefill and decoding by kernel and source line, against this machine's peaks.

A kernel's share of the peak is the larger of two: its contractions' arithmetic over the FMA peak,
and its weights over the memory's bandwidth. Each kernel's time is the median over the rounds.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import peaks

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.models import resolve
from presk.numerics.buffers import Launch, amount
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support import step


def _place(launch: Launch) -> str:
    """The lines of the kernel's first operation, which is its contraction if it has one."""
    spans = dict.fromkeys(f"{Path(o.span.file).name}:{o.span.line}" for o in launch.origins)
    return " ".join(list(spans)[:3])


def report(title: str, executable: Executable, rounds: list, dims: dict, limits: tuple) -> None:
    """`rounds` holds each round's seconds, and its cycles and calls for each launch."""
    seconds = float(np.median([each[0] for each in rounds]))
    cycles, calls = np.median([each[1] for each in rounds], axis=0).T
    times = cycles / limits[2]
    outside = seconds - times.sum()
    print(f"\n{title}: {seconds * 1e3:.2f} ms, {outside * 1e3:.2f} of them outside kernels")
    print(
        f"{'kernel':12}{'calls':>6}{'ms':>9}{'time':>7}{'GFLOP/s':>9}{'GB/s':>7}{'peak':>6}  source"
    )
    totals = np.zeros(2)
    for launch, spent, count in zip(executable.artifact.launches, times, calls):
        done = np.array([amount(launch.work, dims), amount(launch.weight_bytes, dims)]) * count
        totals += done
        print(_row(launch.kernel, count, spent, seconds, done, limits), _place(launch))
    print(_row("all", calls.sum(), seconds, seconds, totals, limits))


def _row(
    name: str, calls: float, spent: float, whole: float, done: np.ndarray, limits: tuple
) -> str:
    flops, traffic = done / max(spent, 1e-12)
    share = max(flops / limits[0], traffic / limits[1])
    rates = f"{flops / 1e9:9.1f}{traffic / 1e9:7.1f}{share:6.0%}" if share else " " * 22
    return f"{name:12}{calls:6.0f}{spent * 1e3:9.3f}{spent / whole:7.1%}{rates} "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prefill, to 576")
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded after it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chip", default="cpu", help="a level of CPU, or `unfused`")
    options = parser.parse_args()

    target = resolve(options.model)
    if target.model is None:
        raise SystemExit(f"{options.model} is no model")
    settings = Options(
        target.entry, (("B", 1),), consts=target.consts, cached=True, chip=options.chip
    )
    compilation = Compilation(target.path, settings)
    weights = target.model.weights(compilation.signature.formals[0])
    artifact = compilation.with_options(weights=weights.formats("f32")).artifact
    executable, packed = Executable(artifact, options.threads), weights.packed(artifact)

    def timed(sequence: Sequence, count: int) -> tuple[float, np.ndarray]:
        executable.counters = np.zeros((len(artifact.launches), 2), np.int64)
        ids = (np.arange(count)[:, None] + sequence.length) * 131 % 100
        started = time.perf_counter()
        sequence.feed({compilation.signature.formals[1].name: ids})
        return time.perf_counter() - started, executable.counters

    prefills, steps = [], []
    for _ in range(options.rounds):
        sequence = Sequence(executable, packed)
        prefills.append(timed(sequence, options.prompt))
        steps += [timed(sequence, 1) for _ in range(options.steps)]

    limits = (
        peaks.flops_per_second(options.threads),
        peaks.bytes_per_second(options.threads),
        peaks.cycles_per_second(),
    )
    print(f"Peaks: {limits[0] / 1e9:.0f} GFLOP/s, {limits[1] / 1e9:.1f} GB/s")
    dims = {
        step.PICKED: 1,
        step.SEQUENCES: 1,
        step.ROWS: options.prompt,
        step.PAST: options.prompt // 2,
    }
    report(f"Prefill of {options.prompt} tokens", executable, prefills, dims, limits)
    dims |= {step.ROWS: 1, step.PAST: options.prompt + options.steps // 2}
    report("Decoding a token", executable, steps, dims, limits)


if __name__ == "__main__":
    main()
