"""Tiny decoders for the engine's tests, and their exact logits."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

import presk.models
from presk.driver.compilation import Compilation
from presk.driver.engine import EngineOptions, compile_engine
from presk.driver.options import Options
from presk.engine.decoding import Host
from presk.engine.simulator import Simulator
from presk.interp import run_function
from presk.models import llama
from presk.models.config import Config
from presk.runtime.weights import Weights
from presk.support.signature import leaves
from presk.targets.engine import make_folder

FAMILIES = Path(presk.models.__file__).parent
VOCAB = 45


@cache
def _checked(path, consts):
    return Compilation(path, Options("forward", consts=consts))


@dataclass(frozen=True)
class Decoder:
    path: Path
    consts: dict = field(default_factory=dict)

    @property
    def flags(self):
        return [self.path, *(f"--const={name}={value}" for name, value in self.consts.items())]

    def compilation(self, **options):
        return _checked(self.path, (*self.consts.items(),)).with_options(**options)

    def weights(self, seed=0):
        """By argument name. Every gain and bias matters."""
        random, found = np.random.default_rng(seed), {}
        for leaf in leaves(self.compilation().signature.formals[0].spec):
            mean = float(leaf.initializer.kind == "ones")
            found[leaf.name] = random.normal(mean, 0.2, leaf.shape({})).astype(np.float32)
        return found

    def folder(self, weights, context, chip="engine", realize="f32", **own):
        compilation = self.compilation(dims=(("T", context),), chip=chip, realize=realize)
        return make_folder(compile_engine(compilation, EngineOptions(**own)), Weights(weights))

    def exact(self, weights, ids):
        """The reference interpreter's logits, [position, token]."""
        (function,) = self.compilation().core.ops
        arguments = weights | {"ids": np.array([ids])}
        return run_function(function, arguments, {"B": 1, "T": len(ids)}, 64)[0][0].astype(float)


def simulated(folder, ids):
    """The simulator's results for one sequence, [position, value]."""
    host = Host(folder, Simulator(folder.build))
    return np.stack([host.step([token], position)[0][0] for position, token in enumerate(ids)])


_SHARED = {"VOCAB": VOCAB, "CONTEXT": 64, "LAYERS": 2}
GPT2 = Decoder(FAMILIES / "gpt2.psk", _SHARED | {"H": 2, "HD": 16, "HIDDEN": 72})
LLAMA = Decoder(
    FAMILIES / "llama.psk", _SHARED | {"D": 32, "H": 4, "KV": 2, "HD": 16, "HIDDEN": 64}
)
HYBRID = Decoder(Path(__file__).parents[1] / "examples" / "engine" / "hybrid.psk")


def mistral(window=5):
    """The family's source is written to the disk cache, so this is no constant."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": VOCAB, "num_hidden_layers": 2, "intermediate_size": 64}
    found = llama.mistral(Config("mistral", sizes | {"sliding_window": window}))
    return Decoder(Path(found.path()), dict(found.constants))
