"""Text files, as editors on any system save them."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from presk.support.diagnostics import UsageError, error
from presk.support.files import PathName
from presk.support.memory import require_memory

BOM = "\ufeff"

_WIDE_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32-le"), (codecs.BOM_UTF32_BE, "utf-32-be")),
    *((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")),
)
_MEMORY_PER_BYTE = 16


def read_text(path: PathName, keep_bom: bool = False) -> str:
    """UTF-8, or the UTF-16 or UTF-32 that a byte-order mark announces. Line ends are kept."""
    try:
        require_memory(_MEMORY_PER_BYTE * os.path.getsize(path), f"reading {os.fspath(path)}")
        data = Path(path).read_bytes()
    except OSError as failure:
        raise UsageError(f"cannot read {os.fspath(path)}: {failure.strerror}") from None
    encoding = next((name for mark, name in _WIDE_MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as failure:
        line = data[: failure.start].decode(encoding).count("\n") + 1
        message = f"{os.fspath(path)}:{line}: byte {data[failure.start]:#04x} is not valid"
        raise error("E9004", f"{message} {encoding.upper()}; save the file as UTF-8") from None
    return text if keep_bom else text.removeprefix(BOM)


def lines_of(text: str) -> list[str]:
    """Lines end at LF, CRLF or CR."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
