"""Turns what the user named, a file or a model, into something to compile."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from presk.io.text import lines_of
from presk.support.diagnostics import UsageError
from presk.support.source import check_size, read_source

if TYPE_CHECKING:
    from presk.models.model import Model
    from presk.runtime.weights import Weights
    from presk.support.signature import Formal

Constants = tuple[tuple[str, int | float], ...]

FORWARD = "forward"
"""The function of every family that maps parameters and token ids to logits or hidden states."""
DROPPING = "dropping"
"""A language model's `forward` with dropout, which takes a key before the ids."""

_FILE_SUFFIXES = (".psk", ".psk.d", ".safetensors", ".npy", ".npz", ".mlir")
_NO_SOURCES = (
    *(".psk.d", ".safetensors", ".npy", ".npz", ".json"),
    *(".gguf", ".onnx", ".bin", ".pt", ".pth", ".state"),
)


@dataclass(frozen=True)
class Target:
    path: str
    """The source file to compile."""
    consts: Constants = ()
    entry: str | None = None
    """The default entry."""
    model: Model | None = None
    """Supplies the weights."""
    weights_file: str | None = None
    family: Model | None = None
    """The model whose family's source `path` is; None if the source is the user's."""

    @property
    def is_family(self) -> bool:
        return self.family is not None

    @property
    def names_weights(self) -> bool:
        """Whether weights were named apart from the program."""
        return self.weights_file is not None or self.model not in (None, self.family)

    @property
    def encoder(self) -> Model | None:
        """The model, if it is an encoder: that of the weights, else that of the source."""
        model = self.model or self.family
        return model if model is not None and model.architecture.is_encoder else None

    @property
    def vision(self) -> Model | None:
        """Likewise, if it takes pixels."""
        model = self.model or self.family
        return model if model is not None and model.architecture.is_vision else None

    def weights(self, formal: Formal) -> Weights:
        """The parameter tree `formal`, from the model or from the file."""
        if self.model is not None:
            return self.model.weights(formal)
        from presk.models.weights_file import open_weights

        assert self.weights_file is not None
        return open_weights(self.weights_file, formal.spec, {})[0]

    def source(self) -> str:
        """The text of `path`; a family's has the model's constants written in."""
        try:
            data = read_source(self.path)
        except OSError as failure:
            raise UsageError(f"cannot read {self.path}: {failure.strerror}") from None
        check_size(self.path, data)
        text = "\n".join(lines_of(data.decode("utf-8-sig", "replace")))
        if not self.is_family:
            return text
        from presk.models.family import with_constants

        return with_constants(text, dict(self.consts))


def resolve(program: str, weights: str | None = None, consts: Constants = ()) -> Target:
    """`program` is a source file or a model; `weights` is a data file or a model."""
    model = _open(weights) if weights is not None and _names_model(weights) else None
    weights_file = weights if model is None else None
    if not _names_model(program):
        if program.lower().endswith(_NO_SOURCES):
            advice = "name a .psk file, or a model's folder with config.json and safetensors"
            raise UsageError(f"{program} is no program; {advice}")
        return Target(program, consts, FORWARD if model else None, model, weights_file)
    family = _open(program)
    bound = tuple({**family.architecture.constants, **dict(consts)}.items())
    if weights is None:
        model = family
    return Target(family.architecture.path(), bound, FORWARD, model, weights_file, family)


def _names_model(name: str) -> bool:
    if os.path.exists(name):
        return os.path.isdir(name) and not name.endswith(_FILE_SUFFIXES)
    if name.endswith(_FILE_SUFFIXES):
        return False
    from presk.io.hub import is_hub_id

    if not is_hub_id(name):
        raise UsageError(
            f"cannot read {name}: no such file or folder (a Hugging Face id is OWNER/NAME)"
        )
    return True


def _open(name: str) -> Model:
    from presk.models.model import Model

    files = os.listdir(name) if os.path.isdir(name) else []
    if "run.json" in files and "config.json" not in files:
        final = os.path.join(name, "final.psk.d")
        advice = f"give the program --weights {final}"
        advice = advice if os.path.exists(final) else "`presk train --resume` finishes the run"
        raise UsageError(f"{name} holds checkpoints, and no model; {advice}")
    return Model(name)
