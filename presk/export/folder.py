"""Writing an export's folder. Each file appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from presk.support.diagnostics import UsageError
from presk.support.files import atomic_file, encoded

Content = str | bytes | Path | Callable[[BinaryIO], object]
"""Text, bytes, a file to copy, or a function that writes."""
Files = Mapping[str, Content]
"""By path inside the folder, such as `conformance/check.sh`."""

_OPEN_FILES = 64


def check_folder(folder: str) -> None:
    """Refuses a place that cannot become a folder, before any work is done."""
    existing = next(p for p in (Path(folder), *Path(folder).absolute().parents) if p.exists())
    if not folder or not existing.is_dir():
        raise UsageError(f"cannot write the folder `{folder}`: {existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write the folder `{folder}`: {existing} is not writable")


def write_folder(folder: str, files: Files) -> None:
    paths = [(Path(folder, name), content) for name, content in files.items()]
    for first in range(0, len(paths), _OPEN_FILES):
        _write_together(paths[first : first + _OPEN_FILES])
    for path, _ in paths:
        if path.suffix == ".sh":
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)


def _write_together(files: list[tuple[Path, Content]]) -> None:
    """They appear in order once all are written, so a full disk mixes no two exports."""
    with ExitStack() as unfinished:
        written: list[ExitStack] = []
        for path, content in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            written.append(own := unfinished.enter_context(ExitStack()))
            _write(file := own.enter_context(atomic_file(path, durable=False)), content)
            file.flush()
        for own in written:
            own.close()


def _write(file: BinaryIO, content: Content) -> None:
    if isinstance(content, str):
        file.write(encoded(content))
    elif isinstance(content, bytes):
        file.write(content)
    elif isinstance(content, Path):
        with content.open("rb") as source:
            shutil.copyfileobj(source, file)
    else:
        content(file)
