"""How an encoder turns a text into one vector, as the files of sentence-transformers say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from presk.io.hub import Repository, read_json, read_json_list
from presk.models.config import MAX_SIZE, Config
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

Note = Callable[[str], None]

_MODULES = ("Transformer", "Pooling", "Normalize")
_NORMALIZE_WITHOUT_FILES = "sentence_transformers.models.Normalize"
_POOLED = "sentence_embedding"
_MODE_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_OTHER_MODES = ("max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


class Sentences:
    """A file that the hub cannot be asked about is an error: it may change every vector."""

    def __init__(self, files: Repository, context: int) -> None:
        self._files, self._context = files, context

    def entry(self, note: Note) -> str:
        """The function of the family's source that pools as the model's files say."""
        name, modules = self._files.name, self._modules
        if modules is None:
            note(f"{name} has no modules.json, so its tokens are averaged and not normalized")
            return "mean_pooled"
        kinds = [kind.rpartition(".")[2] for kind, _ in modules]
        for place, (kind, _) in enumerate(modules):
            is_known = kind.startswith("sentence_transformers.")
            if not is_known or _MODULES[place : place + 1] != (kinds[place],):
                raise UsageError(
                    f"{name}: module {place} of modules.json, `{kind}`, is not implemented;"
                    " presk has Transformer, then Pooling, then perhaps Normalize"
                )
        if "Pooling" not in kinds:
            raise UsageError(f"{name}: modules.json has no Pooling module")
        if folder := modules[0][1]:
            raise UsageError(f"{name}: a Transformer module in `{folder}` is not implemented")
        config = self._config("config_sentence_transformers.json")
        for field in ("default_prompt_name", "truncate_dim"):
            if field in config:
                config.refuse(field, "is not implemented")
        mode = self._pooling(modules[1][1])
        if "Normalize" not in kinds:
            return f"{mode}_pooled"
        kind, folder = modules[2]
        if kind != _NORMALIZE_WITHOUT_FILES:
            config = self._config(f"{folder}/config.json")
            config.require(module_input_name=_POOLED, module_output_name=_POOLED)
            config.finish()
        return f"{mode}_normalized"

    def tokenize(self, texts: Sequence[str], tokenizer: Tokenizer, note: Note) -> list[list[int]]:
        """Each text's ids, with its special tokens, cut to the model's limit."""
        limit, is_lower, side = self._text_settings
        rows, cut = [], []
        for number, text in enumerate(texts, 1):
            ids, length = tokenizer.encode_within(text.lower() if is_lower else text, limit, side)
            rows.append(ids)
            cut += [f"text {number} has {length} tokens"] * (length > limit)
        if cut:
            others = f"; so were {len(cut) - 1} more" * (len(cut) > 1)
            note(f"{cut[0]}, and was cut to the model's limit of {limit}{others}")
        return rows

    @cached_property
    def _modules(self) -> list[tuple[str, str]] | None:
        """The type and folder of each."""
        if (path := self._files.fetch("modules.json")) is None:
            return None
        modules = []
        for module in read_json_list(path):
            match module:
                case {"type": str(kind), "path": str(folder)} if _is_folder_name(folder):
                    modules.append((kind, folder))
                case _:
                    raise UsageError(f"{path}: each module needs a `type`, and a folder as `path`")
        return modules

    def _pooling(self, folder: str) -> str:
        file = f"{folder}/config.json"
        config = Config(f"{self._files.name}/{file}", read_json(self._files.require(file)))
        config.require(**{f"pooling_mode_{mode}": False for mode in _OTHER_MODES})
        flags = [flag for flag in _MODE_FLAGS if config.flag(flag, False)]
        if len(flags) > 1:
            config.refuse(flags[1], f"is not implemented together with `{flags[0]}`")
        default = _MODE_FLAGS[flags[0]] if flags else None
        mode = config.choice("pooling_mode", _MODE_FLAGS.values(), default)
        config.finish("word_embedding_dimension", "embedding_dimension", "include_prompt")
        return mode

    @cached_property
    def _text_settings(self) -> tuple[int, bool, str]:
        """The most tokens, whether to lower the case, and the side on which to cut."""
        tokenizer = self._config("tokenizer_config.json")
        side = tokenizer.choice("truncation_side", ("right", "left"), "right")
        # A tokenizer with no limit has 1e30 for one.
        limit = max(int(min(tokenizer.number("model_max_length", MAX_SIZE), MAX_SIZE)), 1)
        if self._modules is None:
            return min(limit, self._context), False, side
        config = self._config("sentence_bert_config.json")
        limit, is_lower = config.size("max_seq_length", limit), config.flag("do_lower_case", False)
        config.require(transformer_task="feature-extraction", modality_config=_PLAIN_TEXT)
        config.require(module_output_name="token_embeddings", processing_kwargs={})
        config.finish("unpad_inputs")
        return min(limit, self._context), is_lower, side

    def _config(self, file: str) -> Config:
        fields: dict[str, Any] = read_json(path) if (path := self._files.fetch(file)) else {}
        return Config(f"{self._files.name}/{file}", fields)


def _is_folder_name(name: str) -> bool:
    return name.isprintable() and name not in (".", "..") and not {"/", "\\"} & set(name)
