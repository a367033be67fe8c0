"""A model's tokenizer, special tokens and chat template, from the files that transformers saves."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from presk.io import vocabularies
from presk.io.hub import HubError, Repository, read_text
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

_END = "<|endoftext|>"
_DEFAULTS = {
    "gpt2": {"bos": _END, "eos": _END, "unk": _END},
    "qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "bert": {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
}
"""The special tokens that each of transformers' classes has unless the files name others."""
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_ENDS = ("bos", "eos")
_TEMPLATE = "chat_template.jinja"


class TokenizerFiles:
    def __init__(self, files: Repository, model_type: str) -> None:
        self._files, self._model_type = files, model_type

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._files.settings("tokenizer_config.json")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """A config that does not list its added tokens is older, and has a second file."""
        is_whole = "added_tokens_decoder" in self._config
        return self._config | ({} if is_whole else self._files.settings("special_tokens_map.json"))

    @property
    def _class(self) -> str:
        named = self._config.get("tokenizer_class") or self._model_type.replace("mistral", "llama")
        return str(named).removesuffix("Fast").removesuffix("Tokenizer").lower()

    @property
    def special_tokens(self) -> dict[str, str]:
        """By the names that a chat template knows them by, such as `eos_token`."""
        return self._named(self._settings)

    def _named(self, settings: dict[str, Any]) -> dict[str, str]:
        found = {f"{role}_token": text for role, text in _DEFAULTS.get(self._class, {}).items()}
        found |= {name: token for name, token in settings.items() if name.endswith("_token")}
        found |= extra if isinstance(extra := settings.get(_LISTS[1]), dict) else {}
        return {name: text for name, token in found.items() if (text := _content(token))}

    def tokenizer(self, is_encoder: bool) -> Tokenizer | None:
        from presk.io.tokenizer import Tokenizer

        fetch = self._files.fetch
        if path := fetch("tokenizer.json"):
            return self._completed(Tokenizer.from_file(path), self._config)
        if (words := fetch("vocab.json")) and (merges := fetch("merges.txt")):
            adds_space = bool(self._config.get("add_prefix_space"))
            described = vocabularies.of_merges(words, merges, adds_space, self._class == "qwen2")
            around = [[role] * bool(self._config.get(f"add_{role}_token")) for role in _ENDS]
        elif is_encoder and (words := fetch("vocab.txt")):
            unknown = self.special_tokens.get("unk_token", "[UNK]")
            described = vocabularies.of_word_pieces(words, self._config, unknown)
            around = [["cls"], ["sep"]]
        else:
            return None
        bare = Tokenizer(json.dumps(described), str(words))
        tokenizer = self._completed(bare, self._settings | self._older_added_tokens())
        before, after = ({t: self._id(tokenizer, t) for t in self._texts(r)} for r in around)
        if not before and not after:
            return tokenizer
        described = tokenizer.description() | {
            "post_processor": vocabularies.template(before, after)
        }
        return Tokenizer(json.dumps(described), str(words))

    def _texts(self, roles: list[str]) -> list[str]:
        named = {f"{role}_token": text for role, text in _DEFAULTS["bert"].items()}
        return list(filter(None, ((named | self.special_tokens).get(f"{r}_token") for r in roles)))

    def _id(self, tokenizer: Tokenizer, token: str) -> int:
        if (number := tokenizer.id_of(token)) is None:
            raise UsageError(f"the vocabulary of {self._files.name} has no token `{token}`")
        return number

    def _older_added_tokens(self) -> dict[str, Any]:
        if "added_tokens_decoder" in self._config:
            return {}
        special, listed = self._special(self._settings), self._files.settings("added_tokens.json")
        tokens = {str(n): {"content": t, "special": t in special} for t, n in listed.items()}
        return {"added_tokens_decoder": tokens}

    def _special(self, settings: dict[str, Any]) -> list[str]:
        lists = (each for name in _LISTS if isinstance(each := settings.get(name), list))
        listed = filter(None, (_content(token) for each in lists for token in each))
        return [*self._named(settings).values(), *listed]

    def _completed(self, tokenizer: Tokenizer, settings: dict[str, Any]) -> Tokenizer:
        """With the added and special tokens that only the settings have."""
        listed = settings.get("added_tokens_decoder", {})
        if not isinstance(listed, dict) or not all(
            number.isdecimal() and isinstance(token, dict) and _content(token)
            for number, token in listed.items()
        ):
            message = "`added_tokens_decoder` must map each id to a token with a `content`"
            raise UsageError(f"{self._files.name}: {message}")
        added = [listed[number] for number in sorted(listed, key=lambda text: (len(text), text))]
        # A class's default that the vocabulary lacks would get an id that the model has no row for.
        absent = {text for text in self._named({}).values() if tokenizer.id_of(text) is None}
        special = (text for text in self._special(settings) if text not in absent)
        return tokenizer.with_added([*added, *({"content": t, "special": True} for t in special)])

    @cached_property
    def chat_template(self) -> str:
        template = self._config.get("chat_template")
        if isinstance(template, list):
            named = (each for each in template if isinstance(each, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        elif isinstance(template, dict):
            template = template.get("default")
        # The file comes first, but a machine that is offline can do with the config's.
        with suppress(*[HubError] * isinstance(template, str)):
            if path := self._files.fetch(_TEMPLATE):
                template = read_text(path)
        if not isinstance(template, str):
            raise UsageError(f"{self._files.name} has no chat template; it only continues text")
        if not template.strip():
            raise UsageError(f"the chat template of {self._files.name} is empty")
        return template


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
