"""Reads a model's `config.json` so that no field goes unnoticed."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from presk.support.diagnostics import UsageError

MAX_SIZE = 2**31 - 1

# Fields about provenance, training, other tasks and generation: none changes the logits.
_HARMLESS = frozenset(
    """
    architectures model_type transformers_version transformers.js_config torch_dtype dtype
    name_or_path tokenizer_class prefix id2label label2id num_labels problem_type
    finetuning_task task_specific_params initializer_range gradient_checkpointing use_cache
    torchscript use_bfloat16 tf_legacy_loss return_dict output_attentions output_hidden_states
    output_past output_scores return_dict_in_generate chunk_size_feed_forward is_decoder
    attn_implementation tie_encoder_decoder cross_attention_hidden_size unsloth_version
    unsloth_fixed bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id
    decoder_start_token_id forced_bos_token_id forced_eos_token_id do_sample temperature top_k
    top_p typical_p max_length min_length num_beams num_beam_groups num_return_sequences
    early_stopping diversity_penalty length_penalty repetition_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids remove_invalid_values suppress_tokens
    begin_suppress_tokens exponential_decay_length_penalty
    """.split()  # noqa: SIM905
)


class Config:
    """Remembers the fields that a family reads; `finish` refuses the rest. Null is absent."""

    def __init__(self, model: str, fields: Mapping[str, Any], path: str = "") -> None:
        self._model, self._path = model, path
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._nulls = fields.keys() - self._fields.keys()
        self._read: set[str] = set()

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    def is_null(self, field: str) -> bool:
        """For the few fields where that differs from being absent."""
        return field in self._nulls

    @property
    def is_empty(self) -> bool:
        return not self._fields

    def size(self, field: str, default: int | None = None) -> int:
        value = self._get(field, default)
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            self.refuse(field, f"must be an integer from 1 to {MAX_SIZE}")
        return value

    def heads(self, field: str, default: int, width: int) -> dict[str, int]:
        """The constants `H` and `HD`, of heads that share `width` equally."""
        if width % (count := self.size(field, default)):
            self.refuse(field, f"does not divide the width of {width}")
        return {"H": count, "HD": width // count}

    def number(self, field: str, default: float | None = None, zero: bool = False) -> float:
        """A positive number, or with `zero` one that is not negative."""
        value = self._get(field, default)
        if type(value) not in (int, float) or not (0 < value < 1e38 or (zero and value == 0)):
            self.refuse(field, "must be a positive number")
        return float(value)

    def sizes(self, field: str, default: tuple[int, ...]) -> list[int]:
        """As many as `default` has."""
        values = self._get(field, list(default))
        fits = isinstance(values, list) and len(values) == len(default)
        if not fits or any(type(n) is not int or not 0 < n <= MAX_SIZE for n in values):
            self.refuse(field, f"must be a list of {len(default)} integers from 1 to {MAX_SIZE}")
        return values

    def among(self, field: str, choices: range, default: int) -> int:
        if type(value := self._get(field, default)) is not int or value not in choices:
            self.refuse(field, f"must be an integer from {choices[0]} to {choices[-1]}")
        return value

    def colours(self, field: str, default: float) -> list[float]:
        """A number for each of red, green and blue, or one for all."""
        values = self._get(field, default)
        values = values if isinstance(values, list) else [values] * 3
        if len(values) != 3 or any(
            type(x) not in (int, float) or not abs(x) < 1e38 for x in values
        ):
            self.refuse(field, "must be a number, or a list of three")
        return values

    def labels(self) -> list[str]:
        """The name of each class."""
        if "id2label" not in self:
            return [f"LABEL_{n}" for n in range(self.among("num_labels", range(1, 1 << 20), 2))]
        names = self._get("id2label", None)
        if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names) or 1))):
            self.refuse("id2label", "must name each class from 0 on")
        return [str(names[str(n)]) for n in range(len(names))]

    def flag(self, field: str, default: bool) -> bool:
        value = self._get(field, default)
        if type(value) is not bool:
            self.refuse(field, "must be true or false")
        return value

    def choice(self, field: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(field, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(field, f"is not implemented; presk has {', '.join(choices)}")
        return value

    def section(self, field: str) -> Config:
        value = self._get(field, {})
        if not isinstance(value, dict):
            self.refuse(field, "must be an object")
        return Config(self._model, value, f"{self._path}{field}.")

    def require(self, **values: Any) -> None:
        """Each field, if it is there, must have the one value that is implemented."""
        for field, value in values.items():
            if self._get(field, value) != value:
                self.refuse(field, f"is not implemented; only {json.dumps(value)} is")

    def require_all(self, field: str, value: str) -> None:
        """Likewise, each item of a list."""
        items = self._get(field, [])
        if not isinstance(items, list) or any(item != value for item in items):
            self.refuse(field, f"is not implemented; here each must be {json.dumps(value)}")

    def finish(self, *harmless: str) -> None:
        for field in self._fields:
            if field not in {*self._read, *_HARMLESS, *harmless} and not field.startswith("_"):
                self.refuse(field, "is unknown to presk, and may change what the model computes")

    def refuse(self, field: str, reason: str) -> NoReturn:
        value = json.dumps(self._fields.get(field), ensure_ascii=False)
        shown = f" = {value if len(value) <= 60 else value[:60] + '…'}" if field in self else ""
        raise UsageError(f"{self._model}: the config field `{self._path}{field}`{shown} {reason}")

    def _get(self, field: str, default: Any) -> Any:
        self._read.add(field)
        if field not in self and default is None:
            self.refuse(field, "is missing")
        return self._fields.get(field, default)
