"""Profiles a model by kernel and source line, against this machine's peaks.

A kernel's share of the peak is the larger of two: its contractions' arithmetic over the FMA peak,
and its weights over the memory's bandwidth. Each kernel's time is the median over the rounds.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from presk.driver.build import Builder
from presk.driver.options import Options
from presk.io.realizations import read_realization
from presk.models import resolve
from presk.numerics.buffers import Launch, amount
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support import step
from presk.tune.machine import peaks

Phase = tuple[str, list, dict[str, int]]
"""A title, the timed rounds, and the dimensions at which work is counted."""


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


def timed(executable: Executable, run: Callable[[], object]) -> tuple[float, np.ndarray]:
    executable.counters = np.zeros((len(executable.artifact.launches), 2), np.int64)
    started = time.perf_counter()
    run()
    return time.perf_counter() - started, executable.counters


def _ids(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape)).reshape(shape) * 131 % 100


def _decoder(executable: Executable, packed: dict, options: argparse.Namespace) -> list[Phase]:
    prompt = {"ids": _ids(options.prompt, 1)}
    prefills, steps = [], []
    for _ in range(options.rounds):
        sequence = Sequence(executable, packed)
        prefills.append(timed(executable, partial(sequence.feed, prompt)))
        feed = partial(sequence.feed_index, "ids", 0)
        steps += [timed(executable, feed) for _ in range(options.steps)]
        del feed, sequence  # so that the next sequence takes over its memory

    def dims(rows: int, mean_past: int) -> dict[str, int]:
        return {step.PICKED: 1, step.SEQUENCES: 1, step.ROWS: rows, step.PAST: mean_past}

    return [
        (
            f"Prefill of {options.prompt} tokens",
            prefills,
            dims(options.prompt, options.prompt // 2),
        ),
        ("Decoding a token", steps, dims(1, options.prompt + options.steps // 2)),
    ]


def _encoder(executable: Executable, packed: dict, options: argparse.Namespace) -> list[Phase]:
    ids, dims = _ids(options.batch, options.prompt), {"B": options.batch, "T": options.prompt}
    run = partial(
        executable.bind(packed).run, {"ids": ids, "mask": ids >= 0, "types": 0 * ids}, dims
    )
    rounds = [timed(executable, run) for _ in range(options.rounds)]
    return [(f"Encoding {options.batch} × {options.prompt} tokens", rounds, dims)]


def _vision(executable: Executable, packed: dict, options: argparse.Namespace) -> list[Phase]:
    (pixels,), dims = executable.artifact.with_role("input"), {"B": 1}
    image = np.random.default_rng(0).normal(size=pixels.lengths(dims)).astype(np.float32)
    run = partial(executable.bind(packed).run, {pixels.name: image}, dims)
    return [("One image", [timed(executable, run) for _ in range(options.rounds)], dims)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prefill, to 576")
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded after it")
    parser.add_argument("--batch", type=int, default=8, help="sentences, for an encoder")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chip", default="cpu", help="one of `presk chips`")
    parser.add_argument("--realize", default="f32", help="a float, or @FILE")
    options = parser.parse_args()

    target = resolve(options.model)
    if target.model is None:
        raise SystemExit(f"{options.model} is no model")
    realize = read_realization(options.realize)
    settings = Options(target.entry, consts=target.consts, chip=options.chip, realize=realize)
    if not target.encoder and not target.vision:
        settings = replace(settings, dims=(("B", 1),), cached=True)
    builder = Builder(target.path)
    weights = target.model.weights(builder.describe(settings).signature.formals[0])
    artifact = builder.build(replace(settings, weights=weights.formats(realize))).artifact
    executable, measure = (
        Executable(artifact, options.threads),
        _encoder if target.encoder else _vision if target.vision else _decoder,
    )
    phases = measure(executable, weights.packed(artifact), options)

    flops, traffic = (
        peaks.flops_per_second(options.threads),
        peaks.bytes_per_second(options.threads),
    )
    print(f"Peaks: {flops / 1e9:.0f} GFLOP/s, {traffic / 1e9:.1f} GB/s")
    limits = flops, traffic, peaks.cycles_per_second()
    for title, rounds, dims in phases:
        report(title, executable, rounds, dims, limits)


if __name__ == "__main__":
    main()
