"""A solve through the disk cache. A hit imports neither the solver nor the compiler."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from presk.driver.build import compiler_digest
from presk.runtime.cache import DiskCache, key_of
from presk.runtime.codes import digest_of
from presk.support.diagnostics import PreskError, UsageError
from presk.support.files import PathName, atomic_file, write_atomically
from presk.tune.budget import Budget
from presk.tune.calibration import file_digest
from presk.tune.certificate import Certificate
from presk.tune.memo import Memo
from presk.tune.subject import Progress, Subject

if TYPE_CHECKING:
    from presk.tune.solver import Solver

_KIND = "solved"
_DAY = 86400
_LARGE = 4 << 20
"""With so many weights, what one solve learns is worth keeping for the next."""


@dataclass(frozen=True)
class Solution:
    record: dict[str, Any]

    @property
    def realize(self) -> str:
        return json.dumps(self.record)

    @property
    def certificate(self) -> Certificate:
        return self.record["certificate"]

    def save(self, path: PathName) -> None:
        """The codes go first, under a name of their own, so an older record stays whole."""
        record, path = self.record, Path(path)
        if (codes := record.get("codes")) is not None:
            beside = path.with_name(f"{path.stem}.{codes['sha256'][:8]}.safetensors")
            with atomic_file(beside) as file, open(codes["file"], "rb") as source:
                shutil.copyfileobj(source, file)
            record = record | {"codes": codes | {"file": beside.name}}
        text = json.dumps(record, indent=2, ensure_ascii=False)
        text = re.sub(r"\[[\s\d,\[\]]+\]", lambda found: _on_one_line(found[0]), text)
        write_atomically(path, text + "\n")


def _on_one_line(text: str) -> str:
    return json.dumps(json.loads(text)) if "\n" in text else text


def solve(
    subject: Subject,
    budget: Budget,
    progress: Progress,
    then: Callable[[Solver], None] | None = None,
) -> Solution:
    """`then` is given the solver, even if the result is known."""
    path, cache = budget.calibration, DiskCache()
    data = path and (os.path.basename(path), file_digest(path))
    identity = compiler_digest(), subject.identity()
    key = key_of(_KIND, identity, subject.machine(), replace(budget, calibration=None), data)
    if (record := _recalled(cache, key)) is not None and then is None:
        return Solution(record)
    shapes = subject.weights.shapes() if subject.weights else {}
    if sum(map(math.prod, shapes.values())) >= _LARGE:
        subject.memo = Memo(identity)
    with _scratch_files(cache) as scratch:
        progress(f"solving for {budget}; the result is cached")
        solver = subject.solver(budget, scratch, progress)
        if record is None:
            record = solver.solve()
            if (codes := record.get("codes")) is not None:
                kept = cache.adopt(Path(codes["file"]), _KIND, codes["sha256"][:40])
                record["codes"] = codes | {"file": str(kept)}
            text = json.dumps(record).encode()
            cache.write(_KIND, key, len(text), [text])
        if then is not None:
            then(solver)
    return Solution(record)


def _recalled(cache: DiskCache, key: str) -> dict[str, Any] | None:
    if (stored := cache.read(_KIND, key)) is None:
        return None
    record = json.loads(bytes(stored))
    if (codes := record.get("codes")) is None:
        return record
    # The cache may have been moved.
    path = codes["file"] = os.path.abspath(cache.folder / os.path.basename(codes["file"]))
    # A file that has been touched is hashed again, so its use is noted only now and then.
    with suppress(OSError):
        if os.path.getmtime(path) < time.time() - _DAY:
            os.utime(path)
    try:
        return record if digest_of(path) == codes["sha256"] else None
    except PreskError:
        return None


@contextmanager
def _scratch_files(cache: DiskCache) -> Iterator[Callable[[], Path]]:
    paths: list[Path] = []

    def another() -> Path:
        paths.append(cache.scratch_file())
        return paths[-1]

    try:
        yield another
    except UsageError as failure:
        if not any(str(path) in str(failure) for path in paths):
            raise
        advice = "a solve keeps its candidates there, and PRESK_CACHE names another folder"
        raise UsageError(f"{failure}; {advice}") from None
    finally:
        for path in paths:
            path.unlink(missing_ok=True)
