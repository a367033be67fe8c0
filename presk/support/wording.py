"""Phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The help line that offers the known name closest to a misspelled one."""
    from difflib import get_close_matches

    by_case = {other.casefold(): other for other in known if other != name}
    wanted = name.casefold()
    swapped = [other for other in by_case if sorted(other) == sorted(wanted)]
    close = get_close_matches(wanted[:100], by_case, n=1) or swapped
    return f"did you mean `{by_case[close[0]]}`?" if close else None


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
