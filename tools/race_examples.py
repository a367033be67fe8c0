"""Times scans, selection and the programs of examples/ against PyTorch, in `f32`.

    python tools/race_examples.py [--threads 2] [--only cumsum top_k]

Each figure is the least of several runs, taken in turns. Results must agree to get one.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import presk

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = """
dim B
dim T
dim C
type Rows = ℝ[batch: B, seq: T]
type Steps = ℝ[seq: T, mode: 16, c: C]
fn sums(x : Rows) = cumsum(axis seq, x)
fn best(x : Rows) =
  let (top, _) = top_k(axis seq, k: 8, x)
  top
fn turn(h : ℝ[mode: 16, c: C], rate : ℝ[mode: 16, c: C], step : ℝ[c: C], u : ℝ[mode: 16]) =
  let new = exp(rate * step) * h + ein[mode, c](u * step)
  (new, ein[c](u * new))
fn selective(rate : ℝ[mode: 16, c: C], steps : ℝ[seq: T, c: C], u : ℝ[seq: T, mode: 16]) =
  let start = zeros(mode: 16, c: C)
  let (_, y) = scan(axis seq, start, (steps, u), λ (h, step, v). turn(h, rate, step, v))
  y
"""

Race = tuple[str, Callable[[], Any], Callable[[], Any]]


def selective(rate: torch.Tensor, steps: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    h, outputs = torch.zeros_like(rate), []
    for step, v in zip(steps, u):
        h = torch.addcmul(torch.outer(v, step), torch.exp(rate * step), h)
        outputs.append(v @ h)
    return torch.stack(outputs)


def mixture(θ: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Each expert takes the tokens that chose it, as in transformers' Mixtral."""
    tokens = x[0]
    scores, chosen = (tokens @ θ["router"]).topk(2)
    shares, total = scores.softmax(-1), torch.zeros_like(tokens)
    for expert in chosen.unique():
        rows, ranks = torch.where(chosen == expert)
        own = tokens[rows]
        hidden = torch.nn.functional.silu(own @ θ["gate"][expert]) * (own @ θ["up"][expert])
        total.index_add_(0, rows, hidden @ θ["down"][expert] * shares[rows, ranks, None])
    return total[None]


def races(small: Path, threads: int, wanted: Callable[[str], bool]) -> Iterator[Race]:
    rng = np.random.default_rng(0)

    def race(name: str, path: Path, entry: str, peer: Callable, *arrays: np.ndarray) -> Race:
        tensors = [torch.from_numpy(each.astype(np.float32)) for each in arrays]
        f = presk.compile(path, entry, threads=threads)
        shapes = " ".join("×".join(map(str, each.shape)) for each in arrays)
        return (
            f"{name} {shapes}",
            partial(f, *(t.numpy() for t in tensors)),
            partial(peer, *tensors),
        )

    for shape in ((1, 100_000), (256, 1024)):
        if wanted("cumsum"):
            yield race("cumsum", small, "sums", lambda x: x.cumsum(1), rng.random(shape))
    for shape in ((1, 50_000), (1024, 64)):
        if wanted("top_k"):
            yield race("top_k", small, "best", lambda x: x.topk(8)[0], rng.random(shape))
    if wanted("scan"):
        arrays = -rng.random((16, 1536)), rng.random((512, 1536)), rng.random((512, 16))
        yield race("selective scan", small, "selective", selective, *arrays)
    for tokens in (1, 128) if wanted("experts") else ():
        consts = {"D": 512, "HIDDEN": 1024}
        f = presk.compile(EXAMPLES / "experts.psk", "Mixture.apply", consts=consts, threads=threads)
        θ, x = f.inputs(dims={"B": 1, "T": tokens})
        weights = {name: torch.tensor(each) for name, each in θ.items()}
        yield (
            f"experts, {tokens} tokens",
            partial(f, θ, x),
            partial(mixture, weights, torch.tensor(x)),
        )
    a, algebra = rng.normal(size=(64, 64)), EXAMPLES / "linear_algebra.psk"
    for entry, peer in {
        "inverse": torch.linalg.inv,
        "cholesky_decomposition": torch.linalg.cholesky,
        "eigen": lambda m: torch.linalg.eigh(m)[0],
    }.items():
        if wanted(entry):
            yield race(entry, algebra, entry, peer, a @ a.T / 64 + np.eye(64))


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        (small := Path(folder) / "small.psk").write_text(SMALL, "utf-8")
        for name, *runs in races(small, options.threads, lambda n: n in (options.only or [n])):
            found, wanted = (run() for run in runs)
            found = found[0] if isinstance(found, tuple) else found
            np.testing.assert_allclose(found, wanted, atol=1e-3 * float(wanted.abs().max()))
            times = [[min(seconds(run) for _ in range(4)) for run in runs] for _ in range(3)]
            ours, theirs = np.min(times, axis=0) * 1000
            print(f"{name:44} {ours:9.3f} ms  PyTorch {theirs:9.3f} ms  {theirs / ours:5.2f}×")


if __name__ == "__main__":
    main()
