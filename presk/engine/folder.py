"""A program's folder, read and checked as a host must before it touches the card."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from presk.engine.build import Build, load_build
from presk.engine.layout import MAX_HEAD_WIDTH, block_lines
from presk.engine.program import (
    EngineProgram,
    parse_program,
    require_build,
    require_room,
    require_streaming,
)
from presk.engine.tables import ENTRY_TABLES, LINE, OFFSETS, Block, Job, Table, decode
from presk.io.text import read_text
from presk.support.diagnostics import UsageError
from presk.support.files import PathName

STORED_TABLES = (Table.JOBS, Table.SLOTS, Table.TENSORS, Table.VECTORS, Table.BLOCKS)
BUILD_FILE = "build.toml"


@dataclass(frozen=True)
class Folder:
    program: EngineProgram
    build: Build
    tables: dict[Table, bytes]
    images: Sequence[np.ndarray]
    """Each channel's lines, as bytes [line, 64]."""
    embedding: np.ndarray


def read_program(path: PathName, build: str | None = None) -> tuple[EngineProgram, Build]:
    """The build is the folder's own unless one is named."""
    file = Path(path, "engine.txt")
    program = parse_program(read_text(file), str(file))
    if build is None and not Path(path, BUILD_FILE).is_file():
        raise UsageError(f"{Path(path, BUILD_FILE)} is missing; name a build with --build")
    return program, load_build(Path(path, BUILD_FILE) if build is None else build)


def open_folder(
    path: PathName, build: str | None = None, prompts: Sequence[Sequence[int]] = (), count: int = 0
) -> Folder:
    """Refuses what could not generate `count` tokens after each of `prompts`."""
    program, found = read_program(path, build)
    require_streaming(program, found)
    if (longest := max(map(len, prompts), default=0)) + count > program.ctx:
        asked = f"a prompt of {longest} and {count} more tokens need {longest + count} positions"
        raise UsageError(f"{asked}, and the program has {program.ctx}")
    if len(prompts) > program.sequences:
        asked = f"{len(prompts)} prompts need {len(prompts)} sequences"
        raise UsageError(f"{asked}, and the program has {program.sequences}")
    require_build(program, found)
    embedding = _mapped(Path(path, "embed.bin"), 4 * program.tokens * program.hidden)
    tables = read_tables(path, program)
    for table, data in tables.items():
        require_room(f"entries of table {table.value}", len(data) // LINE, found.table_entries)
    images = [
        _mapped(Path(path, f"channel{channel}.bin"), LINE * lines).reshape(-1, LINE)
        for channel, lines in enumerate(program.channel_lines)
    ]
    _require_regions(program, decode(Block, tables[Table.BLOCKS]))
    for prompt in prompts:
        for token in prompt:
            require_token(token, program)
    return Folder(program, found, tables, images, embedding.view("<f4").reshape(program.tokens, -1))


def _require_regions(program: EngineProgram, blocks: Sequence[Block]) -> None:
    """No fault would show that sequences share a cache, or that a region's line wrapped around."""
    if (last := program.regions + (program.sequences - 1) * program.region) >= 1 << 32:
        raise UsageError(f"the last region starts at line {last}, and lines are below 2^32")
    for number, block in enumerate(blocks):
        end = block.offset + block_lines(block, program.ring_rows)
        if block.width <= MAX_HEAD_WIDTH and end > program.region:
            raise UsageError(f"block {number} ends at line {end}, and `region` is {program.region}")


def require_token(token: int, program: EngineProgram) -> None:
    if not 0 <= token < program.tokens:
        raise UsageError(f"the token {token} is not among the program's {program.tokens}")


def read_tables(path: PathName, program: EngineProgram) -> dict[Table, bytes]:
    """A table ends with the last entry that a job names, so a cut one is always noticed."""
    jobs = _mapped(Path(path, "table0.bin"), LINE * program.job_words).tobytes()
    sizes: dict[Table, int] = dict.fromkeys(STORED_TABLES[1:], 0)
    for job in decode(Job, jobs):
        sizes[Table.SLOTS] = max(sizes[Table.SLOTS], max(job.operands) // OFFSETS + 1)
        if (table := ENTRY_TABLES.get(job.op)) is not None:
            sizes[table] = max(sizes[table], job.entry + 1)
    return {Table.JOBS: jobs} | {
        table: _mapped(Path(path, f"table{table.value}.bin"), LINE * size).tobytes()
        for table, size in sizes.items()
    }


def _mapped(file: Path, size: int) -> np.ndarray:
    try:
        if (found := os.path.getsize(file)) != size:
            raise UsageError(f"{file} has {found} bytes, and the program needs {size}")
        return np.asarray(np.memmap(file, np.uint8, "r")) if size else np.zeros(0, np.uint8)
    except OSError as failure:
        raise UsageError(f"cannot read {file}: {failure.strerror}") from None
