"""Lists of `NAME=N`, as the options of a pass spell them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

from presk.support.decimals import natural
from presk.support.diagnostics import UsageError

_DECIMAL = re.compile(r"[-+]?[0-9]{1,400}(\.[0-9]*)?([eE][-+]?[0-9]+)?")


def parse_settings(
    option: str, texts: Iterable[str], fractions: bool = False
) -> tuple[tuple[str, Any], ...]:
    """Each text holds one setting or several, separated by commas."""
    settings: dict[str, int | float] = {}
    for item in filter(str.strip, ",".join(texts).split(",")):
        name, _, value = (part.strip() for part in item.replace(":", "=").partition("="))
        if name and (whole := natural(value)) is not None:
            settings[name] = whole
        elif name and fractions and _DECIMAL.fullmatch(value) and math.isfinite(float(value)):
            settings[name] = float(value)
        else:
            kind = "a number" if fractions else "a natural number"
            raise UsageError(f"{option}= takes NAME=N, where N is {kind}; got `{item}`")
    return tuple(settings.items())
