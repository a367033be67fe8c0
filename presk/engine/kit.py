"""What `presk engine rtl` writes: the circuit of a build, its testbench, and the C host."""

from __future__ import annotations

from importlib import resources

from presk.engine.build import Build
from presk.engine.folder import BUILD_FILE
from presk.support.diagnostics import UsageError


def host_files(build: Build) -> dict[str, str]:
    return {name: _text("host", name) for name in ("host.c", "device.h")} | {
        "build.h": _header(build)
    }


def rtl_files(build: Build) -> dict[str, str]:
    try:
        from presk.engine.rtl.engine import engine_verilog
    except ModuleNotFoundError as missing:
        if missing.name != "amaranth":
            raise
        advice = "pip install 'presk[rtl]'"
        raise UsageError(f"writing Verilog needs the extra `rtl`: {advice}") from None
    return host_files(build) | {
        "engine.v": engine_verilog(build),
        "testbench.cpp": _text("rtl", "testbench.cpp"),
        "verilator.vlt": _text("rtl", "verilator.vlt"),
        "Makefile": _text("rtl", "rtl.mk"),
        BUILD_FILE: build.to_toml(),
    }


def _header(build: Build) -> str:
    macros = {key.upper(): value for key, value in build.settings().items() if key != "fp"} | {
        "HARD": int(build.hard),
        "STREAMING": f'"{build.streaming}"',
        "EACH_CHANNEL(F)": " ".join(f"F({channel})" for channel in range(build.channels)),
    }
    lines = [f"#define BUILD_{name} {value}\n" for name, value in macros.items()]
    return f"/* The settings of {BUILD_FILE}. */\n" + "".join(lines)


def _text(*path: str) -> str:
    return resources.files("presk.engine").joinpath(*path).read_text("utf-8")
