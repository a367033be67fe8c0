"""The engine's circuit under Verilator, behind the simulator's five calls."""

from __future__ import annotations

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np

from presk.engine.build import Build
from presk.engine.kit import rtl_files
from presk.engine.layout import Config
from presk.engine.simulator import Cause, Fault
from presk.engine.tables import LINE


def make(build: Build, folder: Path, *targets: str) -> None:
    """Writes the build's files, keeping those that are as they should be, and makes `targets`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in rtl_files(build).items():
        if not (folder / name).is_file() or (folder / name).read_text("utf-8") != text:
            (folder / name).write_text(text, "utf-8")
    environment = {key: value for key, value in os.environ.items() if key != "MAKEFLAGS"}
    command = ["make", "-C", str(folder), *targets]
    made = subprocess.run(command, capture_output=True, text=True, env=environment)
    if made.returncode:
        raise RuntimeError(made.stdout[-2000:] + made.stderr[-4000:])


class _Outcome(ctypes.Structure):
    _fields_ = (("cycles", ctypes.c_uint64), ("fault", ctypes.c_uint32), ("word", ctypes.c_uint32))


class Circuit:
    def __init__(self, build: Build, folder: Path) -> None:
        self.build, self.folder = build, folder
        self.library = ctypes.CDLL(str(folder / "device.so"))
        self.library.testbench_memory.restype = ctypes.POINTER(ctypes.c_uint8)

    def stall(self, percent: int, seed: int = 1) -> None:
        self.library.testbench_stall(percent, seed)

    def configure(self, config: Config) -> None:
        settings = [config.knobs, config.space, config.base, config.granule_log2, config.ring_rows]
        if self.library.device_configure((ctypes.c_uint32 * 21)(*settings, *config.channel_lines)):
            raise MemoryError("the testbench has no room for the channels")
        self.memory = [
            np.ctypeslib.as_array(self.library.testbench_memory(channel), (lines, LINE))
            for channel, lines in enumerate(config.channel_lines)
        ]

    def write_table(self, table: int, first: int, data: bytes, context: int = 0) -> None:
        self.library.device_write_table(int(table), context, first, len(data) // LINE, data)

    def write_memory(self, channel: int, line: int, data: bytes | np.ndarray) -> None:
        lines = bytes(data)
        self.library.device_write_memory(channel, line, len(lines) // LINE, lines)

    def run(self, first: int, count: int, rows: int = 1, context: int = 0) -> int:
        outcome = _Outcome()
        self.library.device_run(context, first, count, rows, ctypes.byref(outcome))
        if outcome.fault:
            fault = Fault(Cause(outcome.fault), Cause(outcome.fault).name.lower())
            fault.word = outcome.word
            raise fault
        return outcome.cycles

    def read_store(self, first: int, count: int, context: int = 0) -> bytes:
        data = ctypes.create_string_buffer(count * LINE)
        self.library.device_read_store(context, first, count, data)
        return data.raw
