"""Exports random programs to C, and compares each build's bytes with the native run's.

    python tools/fuzz_export.py FIRST COUNT [BUILD…]

The seed also picks the level of CPU and the realization. Without names, the builds take turns.
"""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import random_realizations
from random_programs import ENTRY, generate

from presk.cli.main import presk, run
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.support.diagnostics import PreskError

_SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"
BUILDS = {
    "gcc-O3": "gcc -O3 -march=native -fopenmp",
    "gcc-O0": "gcc -O0",
    "clang-O3": "clang -O3 -march=native",
    "clang-O0": "clang -O0 -fopenmp",
    "plain": "gcc -O0 -DPRESK_PLAIN -fopenmp -pedantic",
    "sanitized": f"clang -O0 -march=native {_SANITIZE}",
    "aarch64": "aarch64-linux-gnu-gcc -O1 -static",
    "gcc-O3-alone": "gcc -O3",
    "gcc-sanitized": f"gcc -O1 -fopenmp {_SANITIZE}",
    "clang-O3-threads": "clang -O3 -fopenmp",
}
_ALWAYS = "-std=c11 -ffp-contract=off -Wall -Wextra -Werror"
_CHIPS = ("avx2", "portable", "avx512-vnni")


class Builds:
    """Compiles the runtime, which is the same in every folder, once for each build."""

    def __init__(self, objects: Path) -> None:
        self._objects = objects

    def program(self, folder: Path, build: str, own: tuple[str, ...] = ()) -> list[str]:
        """The command that runs it. `own` sources replace the folder's `main`."""
        command = shlex.split(f"{BUILDS[build]} {_ALWAYS}")
        sources = {path.name for path in folder.glob("*.c")}
        inputs = [*own, *sources - {"main.c", "generate.c"}] if own else list(sources)
        for n, name in enumerate(inputs):
            if name.startswith("presk_"):
                inputs[n] = str(made := self._objects / f"{build}-{name}.o")
                if not made.exists():
                    _succeed([*command, "-c", name, "-o", str(made)], folder)
        inputs += [path.name for path in folder.glob("*.o") if path.stem + ".c" not in sources]
        program = folder / (build + "-own" * bool(own))
        if not program.exists():
            _succeed([*command, *inputs, "-o", str(program), "-lm"], folder)
        return ["qemu-aarch64"] * (build == "aarch64") + [str(program)]

    def check(self, folder: Path, build: str) -> None:
        computed, native = folder / f"{build}.psk.d", folder / "conformance/native.psk.d"
        command = [*self.program(folder, build), str(computed)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == (not native.exists()), done.stderr
        assert "Sanitizer" not in done.stderr, done.stderr
        if native.exists():
            assert computed.read_bytes() == native.read_bytes(), f"{build} differs in {folder}"


def _succeed(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr[:3000]


def export_seed(seed: int, folder: Path) -> Path | None:
    """None if the program is undefined at its dimensions."""
    program, path = generate(seed), folder / f"seed{seed}.psk"
    path.write_text(program.source, "utf-8")
    compilation, dims = Compilation(path, Options(ENTRY)), program.large_dims
    try:
        compilation.signature.check_dims(dims)
    except PreskError:
        return None
    realize = ("f32", "f64", None, None)[seed % 4]
    if realize is None:
        record = random_realizations.generate(seed, compilation, native=True)
        (folder / "realization.json").write_text(json.dumps(record))
        realize = f"@{folder / 'realization.json'}"
    flags = [f"--dim={d.name}={dims[d.name]}" for d in compilation.signature.dims if d.name in dims]
    flags += ["--entry", ENTRY, "--realize", realize, "--chip", _CHIPS[seed % 3], "--threads", "2"]
    out = folder / f"seed{seed}"
    with redirect_stderr(said := StringIO()):
        arguments = ["export", str(path), "--target", "c", "--no-exact", "-o", str(out), *flags]
        status = run(presk, "presk", arguments)
    assert status == 0, said.getvalue()
    return out


def main() -> None:
    first, count, *names = sys.argv[1:]
    faults = 0
    with TemporaryDirectory() as temporary:
        builds = Builds(Path(temporary))
        for seed in range(int(first), int(first) + int(count)):
            chosen = names or [list(BUILDS)[seed % len(BUILDS)]]
            try:
                folder = export_seed(seed, Path(temporary))
                for build in chosen if folder else ():
                    builds.check(folder, build)
                print(seed, *(chosen if folder else ["is undefined"]), flush=True)
            except AssertionError as fault:
                faults += 1
                print(seed, *chosen, "FAILS:", fault, flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
