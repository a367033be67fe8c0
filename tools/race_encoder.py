"""Races presk against ONNX Runtime on a sentence encoder: BERT, mean pooling and the L2 norm.

ONNX Runtime runs the graph as PyTorch exports it, and as its transformer optimizer fuses it. Each
engine lives in a process of its own, and they take turns, so that a change in the machine's load
touches all alike. A ratio is the median over the rounds of the peer's time over presk's in the same
round. Before any timing, the embeddings of a padded batch are compared.

With `--budget`, presk solves for that relative error, and ONNX Runtime's graphs get its dynamic
int8 with a scale for each channel. Each one's cosine to `f32` is measured on passages of Python's
manual that presk was not calibrated on.

Needs the `bench` extra.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from race import SETTLE_SECONDS, new_process

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHAPES = {"8 × 128": (8, 128, 3), "1 × 32": (1, 32, 25)}
"""Sentences, tokens in each, and calls in a round."""
GRAPHS = {"onnx": "plain.onnx", "onnx-fused": "fused.onnx"}
AGREEMENT = 1e-5

Embed = Callable[[Any, Any], Any]
"""From token ids and their mask to one vector of length 1 for each sentence."""
Times = dict[str, list[dict[str, float]]]
"""Each engine's milliseconds for each shape, round by round."""


def presk_engine(options: argparse.Namespace, realize: Path | None = None) -> Embed:
    import presk

    model = presk.load(options.model, threads=options.threads, realize=realize)
    return lambda ids, mask: model.embed(ids, mask, entry="mean_normalized")


def onnx_engine(graph: Path, options: argparse.Namespace) -> Embed:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if 1 < options.threads <= len(cores):
        # It pins its workers only if it chose their number. It counts cores from 1.
        pinned = ";".join(str(core + 1) for core in cores[1 : options.threads])
        settings.add_session_config_entry("session.intra_op_thread_affinities", pinned)
    runtime = onnxruntime.InferenceSession(graph, settings, ["CPUExecutionProvider"])
    return lambda ids, mask: runtime.run(None, {"ids": ids, "mask": mask})[0]


def export(model: str, folder: Path) -> None:
    import warnings

    import torch
    import transformers
    from onnxruntime.transformers.optimizer import optimize_model

    class Embedder(torch.nn.Module):
        """Attention is written as older versions of transformers had it, or it would not fuse."""

        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.AutoModel.from_pretrained(model)

        def attend(self, own: Any, x: Any, bias: Any) -> Any:
            heads = (own.num_attention_heads, own.attention_head_size)
            q, k, v = (
                y.view(y.size()[:-1] + heads).permute(0, 2, 1, 3)
                for y in (own.query(x), own.key(x), own.value(x))
            )
            scores = q @ k.transpose(-1, -2) / heads[1] ** 0.5 + bias
            mixed = (scores.softmax(-1) @ v).permute(0, 2, 1, 3).contiguous()
            return mixed.view((*mixed.size()[:-2], own.all_head_size))

        def forward(self, ids: Any, mask: Any) -> Any:
            states, bias = self.bert.embeddings(ids), (1.0 - mask[:, None, None].float()) * -1e4
            for layer in self.bert.encoder.layer:
                mixed = self.attend(layer.attention.self, states, bias)
                states = layer.feed_forward_chunk(layer.attention.output(mixed, states))
            kept = mask[..., None].float()
            return torch.nn.functional.normalize((states * kept).sum(1) / kept.sum(1), dim=-1)

    network, (plain, fused) = Embedder().eval(), (folder / name for name in GRAPHS.values())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, _batch(2, 16, padded=True))),
            plain,
            input_names=["ids", "mask"],
            dynamic_axes={name: {0: "batch", 1: "seq"} for name in ("ids", "mask")},
            opset_version=17,
            dynamo=False,
        )
    config = network.bert.config
    graph = optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size)
    counts = graph.get_fused_operator_statistics()
    print("fused:", ", ".join(f"{n} {name}" for name, n in counts.items() if n), flush=True)
    graph.save_model_to_file(str(fused))


def quantize(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    draft, types = path.with_suffix(".draft"), {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, draft, per_channel=True, extra_options=types)
    draft.replace(path)


def _passages(names: list[str], words: int) -> list[str]:
    text = " ".join(topics[name] for name in names).split()
    return [" ".join(text[at : at + words]) for at in range(0, len(text) - words, words)]


def solve(folder: Path, options: argparse.Namespace) -> Path:
    if not (path := folder / f"budget-{options.budget}.json").exists():
        text = folder / "calibration.txt"
        text.write_text("\n".join(_passages(["exceptions", "assignment", "function"], 24)), "utf-8")
        flags = ["--budget", str(options.budget), "--calibration", str(text), "--out", str(path)]
        subprocess.run([sys.executable, "-m", "presk", "solve", options.model, *flags], check=True)
    return path


def _mean_cosine(options: argparse.Namespace) -> float:
    import numpy as np

    from presk.models import resolve

    model = resolve(options.model).model
    assert model is not None
    encode, exact = model.require_tokenizer().encode, presk_engine(options)
    rows = [np.array([encode(text)]) for text in _passages(["execmodel", "objects"], 24)]
    return float(
        np.mean([np.vdot(_embed(ids, ids * 0 + 1), exact(ids, ids * 0 + 1)) for ids in rows])
    )


def _batch(sentences: int, tokens: int, padded: bool = False) -> tuple[Any, Any]:
    import numpy as np

    ids = (1000 + 131 * np.arange(sentences * tokens) % 20000).reshape(sentences, tokens)
    lengths = tokens - padded * (np.arange(sentences) * tokens // sentences)
    return ids, (np.arange(tokens) < lengths[:, None]).astype(np.int64)


_embed: Embed


def _start(engine: str, folder: Path, options: argparse.Namespace) -> None:
    global _embed
    if engine in GRAPHS:
        _embed = onnx_engine(folder / f"{'int8-' * bool(options.budget)}{GRAPHS[engine]}", options)
    else:
        _embed = presk_engine(options, options.budget and solve(folder, options))


def _padded_embeddings() -> Any:
    return _embed(*_batch(8, 128, padded=True))


def _lap() -> dict[str, float]:
    """The median milliseconds of a call, for each shape. The first call is not counted."""
    lap = {}
    for name, (sentences, tokens, calls) in SHAPES.items():
        batch, seconds = _batch(sentences, tokens), []
        for _ in range(1 + calls):
            started = time.perf_counter()
            _embed(*batch)
            seconds.append(time.perf_counter() - started)
        lap[name] = 1e3 * median(seconds[1:])
    return lap


def race(folder: Path, options: argparse.Namespace) -> Times:
    if not all((folder / graph).exists() for graph in GRAPHS.values()):
        folder.mkdir(parents=True, exist_ok=True)
        with new_process() as process, tempfile.TemporaryDirectory(dir=folder) as draft:
            process.submit(export, options.model, Path(draft)).result()
            for graph in GRAPHS.values():
                os.replace(Path(draft, graph), folder / graph)
    for graph in GRAPHS.values() if options.budget else ():
        if not (path := folder / f"int8-{graph}").exists():
            with new_process() as process:
                process.submit(quantize, folder / graph, path).result()
    engines = ["presk", *GRAPHS]
    with ExitStack() as stack:
        processes, embeddings = {name: stack.enter_context(new_process()) for name in engines}, {}
        for engine, process in processes.items():
            process.submit(_start, engine, folder, options).result()
            if options.budget:
                cosine = process.submit(_mean_cosine, options).result()
                print(f"{engine}: the mean cosine to f32 is {cosine:.4f}", flush=True)
                continue
            embeddings[engine] = process.submit(_padded_embeddings).result()
            if not (gap := abs(embeddings[engine] - embeddings["presk"]).max()) <= AGREEMENT:
                raise SystemExit(f"the embeddings of {engine} and presk differ by {gap:.1e}")
        times: Times = {engine: [] for engine in engines}
        for number in range(options.rounds):
            turn = number % len(engines)
            for engine in engines[turn:] + engines[:turn]:
                time.sleep(SETTLE_SECONDS)
                times[engine].append(processes[engine].submit(_lap).result())
    return times


def report(model: str, times: Times) -> None:
    print(f"\n{model}: ms as median (best); presk's ratio as median (least to most)")
    print(f"{'':16}" + "".join(f"{shape:>16}{'':24}" for shape in SHAPES).rstrip())
    for engine in [*times, "the faster peer"]:
        line = f"{engine:16}"
        for shape in SHAPES:
            columns = {name: [lap[shape] for lap in laps] for name, laps in times.items()}
            own = columns.get(engine) or min((columns[peer] for peer in GRAPHS), key=median)
            ratios = [theirs / ours for theirs, ours in zip(own, columns["presk"])]
            ratio = f"  {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"{median(own):.2f} ({min(own):.2f})".rjust(16)
            line += ("" if engine == "presk" else ratio).ljust(24)
        print(line.rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("model", nargs="?", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--budget", type=float, help="presk's relative error, against int8")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--onnx-folder", type=Path, default=caches / "presk-onnx")
    parser.add_argument("--json", type=Path, help="also write every round to this file")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    times = race(options.onnx_folder / options.model.strip("./").replace("/", "--"), options)
    if options.rounds:
        report(options.model, times)
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "milliseconds": times}, indent=2))


if __name__ == "__main__":
    main()
