"""Races presk under a budget against llama.cpp's quantized files, at equal error.

Each file's KL from the `f32` model is measured on texts that neither side was calibrated on, in
contexts at least as long as the prompt. presk solves for that KL, and for a fraction of it with
`--minimize bytes`; its KL is measured on the same texts. Then all take turns as in race.py. Files,
realizations and errors are kept in `--folder`.

Needs the `bench` extra. The first run takes about half an hour.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from race import PHASES, SETTLE_SECONDS, convert, new_process, start, timed_lap

import presk
from presk.models import resolve
from presk.tune.frontier import Point, plot
from presk.tune.metrics import compare

FILES = {
    "openai-community/gpt2": {"Q8_0+f16": 1 / 2, "Q4_0+f16": 1 / 4},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"Q8_0": 1 / 4, "Q4_K_M": 1 / 4},
}
"""With the share of each file's KL that the smallest realization gets."""
WINDOW, POSITIONS = 256, 1024
"""The least length of a context, and the least number of positions from each text."""
LICENCE = Path("/usr/share/common-licenses/GPL-3")

Logits = Callable[[np.ndarray], np.ndarray]


@dataclass
class Contestant:
    name: str
    engine: str
    path: Path
    kl: float
    weight_bytes: int
    rival: Contestant | None = None
    budget: float | None = None


class Errors:
    """On Python's reference manual and, where Debian has it, the GPL."""

    def __init__(self, model: str, threads: int, prompt: int) -> None:
        self._model, self._threads, self._window = model, threads, max(prompt, WINDOW)

    @cached_property
    def _windows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        texts = [topics["execmodel"] + topics["objects"]]
        texts += [LICENCE.read_text("utf-8")] if LICENCE.exists() else []
        opened = resolve(self._model).model
        assert opened is not None
        encode, exact = opened.require_tokenizer().encode, self._presk(None)
        length = max(POSITIONS // self._window, 1) * self._window
        ids = [encode(" ".join(text.split()))[:length] for text in texts]
        return [(row, exact(row)) for row in np.reshape(ids, (-1, self._window))]

    def of(self, engine: str, path: Path) -> float:
        kept = path.with_name(f"{path.name}.{self._window}.kl")
        if not kept.exists() or kept.stat().st_mtime < path.stat().st_mtime:
            logits = self._presk(path) if engine == "presk" else self._llama(path)
            losses = [compare([exact], [logits(ids)], True) for ids, exact in self._windows]
            kept.write_text(json.dumps([float(loss.kl.mean()) for loss in losses]))
        return float(np.mean(json.loads(kept.read_text())))

    def _presk(self, realize: Path | None) -> Logits:
        loaded = presk.load(self._model, realize=realize, threads=self._threads)
        return lambda ids: loaded(ids[None])[0]

    def _llama(self, path: Path) -> Logits:
        from llama_cpp import Llama

        threads = {"n_threads": self._threads, "n_threads_batch": self._threads}
        settings = {"n_ctx": self._window, "logits_all": True, "flash_attn": True}
        llama = Llama(str(path), verbose=False, **settings, **threads)

        def logits(ids: np.ndarray) -> np.ndarray:
            llama.reset()
            llama.eval(ids.tolist())
            return llama.scores[: len(ids)]

        return logits


def contestants(model: str, options: argparse.Namespace) -> list[Contestant]:
    errors, found = Errors(model, options.threads, options.prompt), []
    for preset, share in FILES[model].items():
        with new_process() as process:
            file = Path(process.submit(convert, model, preset, options.folder).result())
        kl = errors.of("llama.cpp", file)
        found.append(rival := Contestant(preset, "llama.cpp", file, kl, file.stat().st_size))
        for objective in options.minimize:
            budget = float(f"{kl * (share if objective == 'bytes' else 1):.2g}")
            path = file.with_name(f"{file.stem}-{objective}.json")
            if not path.exists():
                flags = ["--budget-kl", str(budget), "--minimize", objective, "--out", str(path)]
                subprocess.run([sys.executable, "-m", "presk", "solve", model, *flags], check=True)
            certificate = json.loads(path.read_text("utf-8"))["certificate"]
            own = errors.of("presk", path), certificate["weight_bytes"], rival
            found.append(Contestant(objective, "presk", path, *own, certificate["budget"]))
    return found


def race(model: str, field: list[Contestant], options: argparse.Namespace) -> list[list[dict]]:
    """Each one's speeds, round by round."""
    with ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in field]
        for each, process in zip(field, processes):
            own = {"realize": each.path, "gguf": {model: str(each.path)}}
            settings = argparse.Namespace(**vars(options), **own)
            process.submit(start, each.engine, model, settings).result()
        speeds = [[] for _ in field]
        for number in range(1 + options.rounds):
            for turn in np.roll(range(len(field)), number):
                time.sleep(SETTLE_SECONDS)
                lap = processes[turn].submit(timed_lap, options.prompt, options.steps)
                speeds[turn].append(lap.result()[0])
    return [laps[1:] for laps in speeds]


def report(model: str, field: list[Contestant], speeds: list[list[dict]]) -> None:
    print(f"\n{model}: median tokens/s, and the ratio to the file above: median (least to most)")
    print(f"{'':20}{'budget':>9}{'KL':>9}{'MB':>7}" + "".join(f"{p:>9}{'':22}" for p in PHASES))
    for each, laps in zip(field, speeds):
        line = f"{each.engine + ' ' + each.name:20}{each.budget or '':>9}{each.kl:9.2g}"
        line += f"{each.weight_bytes / 1e6:7.1f}"
        for phase in PHASES if laps else ():
            line += f"{median(lap[phase] for lap in laps):9.1f}"
            theirs = speeds[field.index(each.rival)] if each.rival else []
            ratios = [lap[phase] / other[phase] for lap, other in zip(laps, theirs)]
            shown = ratios and f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"  {shown or '':20}"
        print(line.rstrip(), flush=True)


def draw(model: str, field: list[Contestant], speeds: list[list[dict]], path: Path) -> None:
    series = {"presk": [], "llama.cpp": []}
    for each, laps in zip(field, speeds):
        speed, name = median(lap["decode"] for lap in laps), "" if each.rival else each.name
        series[each.engine].append(Point(name, each.kl, speed, each.weight_bytes))
    unit, title = "tokens a second, generating", model.rpartition("/")[2]
    path.write_text(plot(title, "KL on unseen text", unit, series, labelled=True), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("models", nargs="*", default=list(FILES), help=" or ".join(FILES))
    parser.add_argument("--minimize", nargs="*", default=["time", "bytes"], help="what to solve")
    parser.add_argument("--rounds", type=int, default=7, help="0 measures only errors and sizes")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prefill")
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded after it")
    parser.add_argument("--no-flash", action="store_true", help="llama.cpp's plain attention")
    parser.add_argument("--folder", type=Path, default=caches / "presk-gguf")
    parser.add_argument("--plots", type=Path, help="a folder for an SVG file of each model")
    options = parser.parse_args()
    if unknown := set(options.models) - set(FILES):
        parser.error(f"no files are listed for {min(unknown)}")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for model in options.models:
        field = contestants(model, options)
        speeds = race(model, field, options) if options.rounds else [[] for _ in field]
        report(model, field, speeds)
        if options.plots and options.rounds:
            draw(model, field, speeds, options.plots / f"{model.rpartition('/')[2].lower()}.svg")


if __name__ == "__main__":
    main()
