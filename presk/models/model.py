"""A model from the hub or a folder: its family, its weights and its tokenizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from presk.io.hub import Repository, read_json
from presk.io.tokenizer_files import TokenizerFiles
from presk.models import bert, gpt2, llama, resnet, vit
from presk.models.config import Config
from presk.models.family import Architecture
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    import numpy as np

    from presk.io.tokenizer import Tokenizer
    from presk.models.pictures import Label, Preprocessing
    from presk.models.sentences import Sentences
    from presk.runtime.weights import Weights
    from presk.support.signature import Formal, TensorSpec

FAMILIES = {
    "bert": bert.architecture,
    "gpt2": gpt2.architecture,
    "llama": llama.architecture,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "resnet": resnet.architecture,
    "vit": vit.architecture,
}


class Model:
    """Only `config.json` is read at once; other files are downloaded when they are needed."""

    def __init__(self, name: str) -> None:
        self.name, self._files = name, Repository(name)
        self._config = read_json(self._files.require("config.json"))
        config = Config(name, self._config)
        self.family = config.choice("model_type", FAMILIES)
        self._text_files = TokenizerFiles(self._files, self.family)
        self.architecture: Architecture = FAMILIES[self.family](config)
        constants = self.architecture.constants
        if self.architecture.is_vision and "SIZE" not in constants:
            with suppress(UsageError):  # pixels that are given need no preprocessing
                constants = {**constants, "SIZE": self._preprocessing.size}
            self.architecture = replace(self.architecture, constants=constants)

    def weights(self, formal: Formal) -> Weights:
        """The checkpoint as the parameter tree `formal`, whose leaves it must have."""
        from presk.io.checkpoint import Checkpoint
        from presk.models.loading import load_weights

        return load_weights(self.name, self.architecture, Checkpoint(self._files), formal)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._text_files.tokenizer(self.architecture.is_encoder)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"a text needs a tokenizer, and {self.name} has none")
        return self.tokenizer

    @cached_property
    def sentences(self) -> Sentences:
        from presk.models.sentences import Sentences

        return Sentences(self._files, int(self.architecture.constants["CONTEXT"]))

    @cached_property
    def picture_settings(self) -> dict[str, Any]:
        return self._files.settings("preprocessor_config.json")

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        from presk.models.pictures import FILE, Preprocessing

        if not self.picture_settings:
            raise UsageError(f"a photograph needs the model's {FILE}, and {self.name} has none")
        return Preprocessing(self.name, self.picture_settings)

    def pixels(self, images: Sequence[Any], formal: TensorSpec) -> np.ndarray:
        """Paths or images of Pillow, as the argument `formal`."""
        colours, height, width = (length.constant for _, length in formal.axes[1:])
        if colours != 3 or height != width:
            raise UsageError(f"photographs become squares in RGB, and {self.name} takes others")
        return self._preprocessing.pixels(images, height or self._preprocessing.size)

    def likeliest(self, logits: np.ndarray, count: int) -> list[list[Label]]:
        """For each row."""
        from presk.models.pictures import likeliest

        names = Config(self.name, self._config).labels()
        if logits.ndim != 2 or logits.shape[1] != len(names):
            raise UsageError(f"the result is not a logit for each of the {len(names)} labels")
        overlap = self._config.get("problem_type") == "multi_label_classification"
        return [likeliest(row, names, count, len(names) > 1 and not overlap) for row in logits]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends = self._files.settings("generation_config.json").get("eos_token_id")
        ends = self._config.get("eos_token_id") if ends is None else ends
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int for token in ends):
            raise UsageError(f"{self.name}: `eos_token_id` must be an id or a list of ids")
        return frozenset(ends)

    @property
    def has_chat_template(self) -> bool:
        try:
            return bool(self._text_files.chat_template)
        except UsageError:
            return False

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> str:
        from presk.io.chat import render_chat

        return render_chat(
            self._text_files.chat_template, messages, self._text_files.special_tokens
        )
