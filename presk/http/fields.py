"""The fields of a request: each is honoured, passes as harmless, or is refused by name."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

_HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("parallel_tool_calls", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("include_obfuscation", "prompt_cache_breakpoint"),
)
"""These change no answer."""
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("tools", "functions", "tool_calls"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "annotations": ([],),
}
"""What is not implemented, with the values that ask for nothing."""


class Refusal(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def to_json(self) -> dict[str, Any]:
        kinds = {429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class Fields:
    """A JSON object. Null is the same as absent, and `finish` judges what was not taken."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise Refusal(f"{f'`{path}`' if path else 'the body'} must be an object", path or None)
        self._left = {name: each for name, each in value.items() if each is not None}
        self._prefix = path and f"{path}."

    @staticmethod
    def parse(body: bytes) -> Fields:
        def no_constant(name: str) -> NoReturn:
            raise ValueError(f"{name} is no number")

        try:
            return Fields(json.loads(body, parse_constant=no_constant))
        except RecursionError:
            raise Refusal("the body is nested too deeply") from None
        except ValueError as failure:
            raise Refusal(f"the body is not JSON: {failure}") from None

    def refuse(self, name: str, why: str) -> NoReturn:
        path = self._prefix + name[:80]
        raise Refusal(f"`{path}` {why}", path)

    def take(self, name: str, required: bool = False) -> Any:
        if required and name not in self._left:
            self.refuse(name, "is required")
        return self._left.pop(name, None)

    def text(self, name: str, required: bool = False) -> str | None:
        if not isinstance(value := self.take(name, required), str | None):
            self.refuse(name, "must be a string")
        return value

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.take(name), bool | None):
            self.refuse(name, "must be true or false")
        return bool(value)

    def integer(self, name: str, least: int, most: int) -> int | None:
        value = self.take(name)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value is not None and (type(value) is not int or not least <= value <= most):
            self.refuse(name, f"must be a whole number from {least} to {most}")
        return value

    def number(self, name: str, least: float, most: float = math.inf) -> float | None:
        if (value := self.take(name)) is None:
            return None
        if type(value) not in (int, float) or not least <= value <= min(most, 1e300):
            span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            self.refuse(name, f"must be a number, {span}")
        return float(value)

    def inputs(self, name: str, most: int) -> list[str | list[int]]:
        """A text, token ids, or a list of either."""
        value = self.take(name, required=True)
        if value in ("", []):
            self.refuse(name, "is empty")
        each = value if isinstance(value, list) and not _is_ids(value) else [value]
        if not all(item and (isinstance(item, str) or _is_ids(item)) for item in each):
            self.refuse(name, "must be a text, token ids, or a list of them, and none empty")
        if len(each) > most:
            self.refuse(name, f"has {len(each)} items, and the limit is {most}")
        return each

    def finish(self) -> None:
        for name, value in self._left.items():
            if name in _HARMLESS or value in _NEUTRAL.get(name, ()):
                continue
            if name in _NEUTRAL:
                self.refuse(name, f"is not supported, except as {json.dumps(_NEUTRAL[name][0])}")
            self.refuse(name, "is not supported")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
