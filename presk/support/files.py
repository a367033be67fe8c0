"""Opening data files, and writing so that a reader sees the old contents or the new."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from presk.support.diagnostics import UsageError, error

PathName = str | os.PathLike[str]


@contextmanager
def open_data(path: PathName) -> Iterator[io.BufferedReader]:
    """A data file to read by offset. Failing to open it is E9002, and to read it E9003."""
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise error("E9002", f"cannot open {os.fspath(path)}: it is not a regular file")
        file = open(path, "rb")  # noqa: SIM115
    except OSError as failure:
        raise error("E9002", f"cannot open {os.fspath(path)}: {failure.strerror}") from None
    try:
        with file:
            yield file
    except OSError as failure:
        reason = failure.strerror or failure
        raise error("E9003", f"cannot read {os.fspath(path)}: {reason}") from None


def require_destinations(*paths: str | None) -> None:
    """Refuses a file that cannot be made, before the work whose result it is for."""
    for path in filter(None, paths):
        if os.path.isdir(path):
            raise UsageError(f"cannot write {path}: it is a folder")
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise UsageError(f"cannot write {path}: there is no folder {folder}")
        is_replaced = os.path.isfile(path) or not os.path.exists(path)
        if is_replaced and not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
            raise UsageError(f"cannot write {path}: its folder is not writable")


@contextmanager
def atomic_file(path: PathName, durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that becomes `path` if the block ends normally, and vanishes otherwise.

    The folder must exist. An `OSError` is reported as a `UsageError` that names `path`.
    Unless it is `durable`, a power cut may leave the file damaged.
    """
    try:
        mode = os.stat(path).st_mode if os.path.exists(path) else None
        # A pipe or a device such as /dev/stdout must be written to, not replaced.
        in_place = mode is not None and not stat.S_ISREG(mode)
        target = os.path.realpath(path)
        with open(path, "wb") if in_place else _replacing(target, mode, durable) as file:
            yield file
    except OSError as failure:
        reason = failure.strerror or failure
        raise UsageError(f"cannot write {os.fspath(path)}: {reason}") from failure


def write_atomically(path: PathName, data: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(encoded(data) if isinstance(data, str) else data)


def encoded(text: str) -> bytes:
    """A byte of a path that is not UTF-8 becomes an escape, which JSON reads back as it was."""
    return text.encode(errors="backslashreplace")


@contextmanager
def _replacing(target: str, mode: int | None, durable: bool) -> Iterator[BinaryIO]:
    temporary = os.path.join(os.path.dirname(target), f".presk-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if mode is not None:
            os.chmod(temporary, stat.S_IMODE(mode))
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
