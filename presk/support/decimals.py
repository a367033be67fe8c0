"""Machine numbers in decimal, read and written."""

from __future__ import annotations

import math
from decimal import Decimal

_EXACT_DIGITS = 767
"""No binary64 number has more significant digits."""


def natural(text: str) -> int | None:
    """None unless `text` is ASCII digits alone, at most as many as 2⁶⁴ has."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def token_ids(text: str) -> list[int]:
    """Of `1 2 3` or `[1, 2, 3]`. The `ValueError` holds the start of the first other word."""
    ids = []
    for word in text.strip().strip("[]").replace(",", " ").split():
        if (token := natural(word)) is None:
            raise ValueError(word[:40])
        ids.append(token)
    return ids


def format_float(value: float, digits: int) -> str:
    """Rounded to nearest at `digits` significant digits: `0.00001`, `1200`, `-2.5e20`, `nan`."""
    if value == 0 or not math.isfinite(value):
        return "0" if value == 0 else str(value)
    mantissa, _, power = f"{abs(value):.{min(digits, _EXACT_DIGITS) - 1}e}".partition("e")
    return "-" * (value < 0) + placed(mantissa.replace(".", "").rstrip("0"), int(power), digits)


def placed(figures: str, power: int, digits: int) -> str:
    """`figures`, the first of which counts 10^`power`, with a point or an exponent."""
    if not -5 <= power <= digits:
        return f"{figures[0]}.{figures[1:]}".rstrip(".") + f"e{power}"
    if power < 0:
        return "0." + "0" * (-power - 1) + figures
    return f"{figures[: power + 1].ljust(power + 1, '0')}.{figures[power + 1 :]}".rstrip(".")


def shortest(value: float) -> str:
    """The fewest digits that read back as `value`, with no exponent and no `.0`."""
    return f"{Decimal(repr(value)):f}".removesuffix(".0") if math.isfinite(value) else str(value)


def scientific(value: float, places: int) -> str:
    """With a bare exponent: `5.000e-2`."""
    mantissa, _, power = f"{value:.{places}e}".partition("e")
    return f"{mantissa}e{int(power)}" if power else mantissa
