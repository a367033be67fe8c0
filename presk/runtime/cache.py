"""The disk cache: one file per entry, written whole and checked whenever it is read.

An entry is its contents, zeros up to a multiple of 8 bytes, and a trailer. The contents come first
so that they can be mapped on a page boundary. No lock is needed: a file is renamed into place, and
a process that has mapped an entry keeps it when another removes it.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from presk.support.diagnostics import UsageError
from presk.support.files import atomic_file, write_atomically

VERSION = 1
DEFAULT_LIMIT = 20 << 30
KINDS = {
    "code": "machine code",
    "weights": "packed weights",
    "facts": "descriptions",
    "solved": "solved budgets",
    "calibration": "calibration",
}

_MAGIC = b"presk\0%02d" % VERSION
_TRAILER = struct.Struct("<8sQ32s")
"""The magic, the length of the contents, and their checksum."""
_BLOCK = 16 << 20
"""Aligned writes of this size let the kernel hold the file in huge pages."""
_PAGE_WORDS = 512
_HUGE_PAGE = 2 << 20
_ABANDONED_SECONDS = 3600
_OURS = re.compile(rf"[0-9a-f]{{40}}\.({'|'.join(KINDS)})|\.presk-[0-9a-f]+\.(tmp)")

Bytes = bytes | memoryview | np.ndarray


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    """One of `KINDS`, or `tmp` for a file that is being written."""
    size: int
    used: float


def key_of(*parts: object) -> str:
    """The name of the entry that depends on `parts`, each with a `repr` that tells its value."""
    return hashlib.sha256(repr((VERSION, *parts)).encode(errors="replace")).hexdigest()[:40]


class DiskCache:
    """Lives in `PRESK_CACHE` and holds at most `PRESK_CACHE_LIMIT` bytes."""

    def __init__(self) -> None:
        self.folder = _folder()
        self.limit = _limit()

    def read(self, kind: str, key: str) -> memoryview | None:
        """The mapped contents of an entry; None if it is absent or damaged."""
        path = self.folder / f"{key}.{kind}"
        try:
            with open(path, "rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        prefer_huge_pages(mapping)
        if (contents := _checked(memoryview(mapping), key)) is not None:
            with suppress(OSError):
                os.utime(path)
        return contents

    def write(self, kind: str, key: str, size: int, pieces: Iterable[Bytes]) -> bool:
        """Stores `pieces`, `size` bytes in all. A cache that cannot take them is no error."""
        stored = size + -size % 8 + _TRAILER.size
        if stored > self.limit:
            return False
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(stored)
            with atomic_file(self.folder / f"{key}.{kind}", durable=False) as file:
                checksum = hashlib.sha256(key.encode())
                for block in _blocks(pieces, size):
                    checksum.update(_page_sums(block))
                    file.write(block.data)
                file.write(_TRAILER.pack(_MAGIC, size, checksum.digest()))
            # Another process may have written meanwhile.
            self._make_room(0)
        except (OSError, UsageError):
            return False
        return True

    def source_file(self, stem: str, text: bytes) -> Path:
        """A plain file with a variant of a model's source. There are few, and none is removed:
        a running process may yet compile it."""
        path = self.folder / "sources" / f"{stem}-{key_of(text)[:12]}.psk"
        with suppress(OSError):
            if path.read_bytes() == text:
                return path
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, text)
        except (OSError, UsageError):
            path = _temporary_folder() / path.name
            write_atomically(path, text)
        return path

    def scratch_file(self) -> Path:
        """The name for a new file. One that a killed process leaves is removed in time."""
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.folder if os.access(self.folder, os.W_OK | os.X_OK) else _temporary_folder()
        return folder.absolute() / f".presk-{os.urandom(8).hex()}.tmp"

    def adopt(self, scratch: Path, kind: str, key: str) -> Path:
        """Keeps a scratch file as it is, with no trailer: for this process only, if it is large."""
        import shutil

        is_large = scratch.stat().st_size > self.limit // 4
        folder = _temporary_folder() if is_large else scratch.parent
        return Path(shutil.move(scratch, folder / f"{key}.{kind}"))

    def entries(self) -> list[Entry]:
        """The least recently used first. A file that presk did not write is never listed."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in files:
                if name := _OURS.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        stat = file.stat()
                        kind = name[1] or name[2]
                        found.append(Entry(Path(file.path), kind, stat.st_size, stat.st_mtime))
        return sorted(found, key=lambda entry: entry.used)

    def clear(self) -> list[Entry]:
        entries = self.entries()
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        return entries

    def _make_room(self, needed: int) -> None:
        entries = self.entries()
        excess = sum(entry.size for entry in entries) + needed - self.limit
        for entry in entries:
            abandoned = entry.used < time.time() - _ABANDONED_SECONDS
            if abandoned if entry.kind == "tmp" else excess > 0:
                entry.path.unlink(missing_ok=True)
                excess -= entry.size


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    if len(mapping) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def _checked(entry: memoryview, key: str) -> memoryview | None:
    end = len(entry) - _TRAILER.size
    if end < 0:
        return None
    magic, size, expected = _TRAILER.unpack(entry[end:])
    if magic != _MAGIC or size + -size % 8 != end:
        return None
    checksum = hashlib.sha256(key.encode())
    checksum.update(_page_sums(np.frombuffer(entry[:end], np.uint8)))
    return entry[:size] if checksum.digest() == expected else None


def _page_sums(data: np.ndarray) -> bytes:
    """The sum of the words of each page. It runs at the speed of memory, which no hash does."""
    words = data.view("<u8")
    whole = len(words) - len(words) % _PAGE_WORDS
    return words[:whole].reshape(-1, _PAGE_WORDS).sum(axis=1).tobytes() + words[whole:].tobytes()


def _blocks(pieces: Iterable[Bytes], size: int) -> Iterator[np.ndarray]:
    """The same bytes, padded to whole words, in blocks that each overwrite the last."""
    block, filled = np.empty(min(_BLOCK, size + 8 - size % 8), np.uint8), 0
    for piece in chain(pieces, [bytes(-size % 8)]):
        rest = np.frombuffer(piece, np.uint8)
        while len(rest):
            taken = min(len(rest), len(block) - filled)
            block[filled : filled + taken] = rest[:taken]
            rest, filled = rest[taken:], filled + taken
            if filled == len(block):
                yield block
                filled = 0
    yield block[:filled]


@cache
def _temporary_folder() -> Path:
    import atexit
    import shutil
    import tempfile

    folder, owner = tempfile.mkdtemp(prefix="presk-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child ends before its parent is done with it
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _folder() -> Path:
    try:
        return Path(os.environ.get("PRESK_CACHE") or _default_folder()).expanduser()
    except RuntimeError:  # a user without a home, as in a container
        return _temporary_folder()


def _default_folder() -> str:
    if sys.platform == "darwin":
        return "~/Library/Caches/presk"
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return os.path.join(caches, "presk")


def _limit() -> int:
    text = os.environ.get("PRESK_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (size := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([KMGT])I?)?B?", text.upper())):
        raise UsageError(f"PRESK_CACHE_LIMIT must be a size such as 500M or 20G; got `{text}`")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))
