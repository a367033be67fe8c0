"""`presk cache`: looks after the disk cache."""

from __future__ import annotations

import click

from presk.runtime.cache import KINDS, DiskCache, Entry


@click.group("cache")
def command() -> None:
    """Show or empty the cache of machine code and packed weights.

    It lives in PRESK_CACHE, and holds at most PRESK_CACHE_LIMIT (default 20G).
    """


@command.command()
def info() -> None:
    """Show where the cache is and what it holds."""
    cache = DiskCache()
    entries = cache.entries()
    print(f"folder: {cache.folder}")
    for kind, description in KINDS.items():
        print(f"{description}: {_amount([entry for entry in entries if entry.kind == kind])}")
    print(f"total: {_amount(entries)} of at most {_size(cache.limit)}")


@command.command()
def clear() -> None:
    """Remove every entry. A running presk is not disturbed."""
    cache = DiskCache()
    print(f"removed {_amount(cache.clear())} from {cache.folder}")


def _amount(entries: list[Entry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun}, {_size(sum(entry.size for entry in entries))}"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
