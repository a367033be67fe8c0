"""Fuzzes the readers of files with atheris. Each must accept a file, or refuse it with a message.

    python tools/fuzz_readers.py                        # every reader, for 30 CPU seconds each
    python tools/fuzz_readers.py source --seconds 600

A failure prints its place and keeps its shortest file in build/fuzz/.
"""

from __future__ import annotations

import argparse
import os
import pkgutil
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "build" / "fuzz"
MOST_SECONDS, MOST_MEMORY = 5, 4 << 30

_TOKEN = re.compile(rb'"[^"\n]*"|[\w.\x80-\xff]+|\s+|.', re.DOTALL)
_ODD = (
    *b"0 -1 1.5 1e999 nan NaN inf true null [] {} [[]] [{}] 4294967296 1979-05-27".split(),
    *(b'""', b'"\\u0000"', b'"\\ud800"', b'"{"', b"9" * 30, b"9" * 5000, b"(" * 2000, "²".encode()),
)


@dataclass(frozen=True)
class Reader:
    samples: tuple[str, ...]
    function: str
    """As `module:name`: it is imported only once atheris can instrument it."""
    use: Callable[[Any, Path], object] = lambda read, path: read(str(path))


def _show_data(read: Any, path: Path) -> None:
    from presk.io.pskd import views

    header = read(path)
    list(views.describe(header, 3))
    views.distance(header, header)


def _open_engine(read: Any, path: Path) -> None:
    for file in (ROOT / "test" / "samples" / "engine").iterdir():
        if not (path.parent / file.name).exists():
            (path.parent / file.name).write_bytes(file.read_bytes())
    read(path.parent, None, [[1]], 1)


def _compile_functions(compilation: Any, path: Path) -> None:
    for one in compilation(path).each_function():
        _ = one.core


def _compile_under(read: Any, path: Path, program: str, entry: str) -> None:
    """A record that is read must also be acted on, or refused."""
    from presk.driver.compilation import Compilation

    if program not in _programs:
        _programs[program] = Compilation(ROOT / "test" / "samples" / program)
    if (realize := read(f"@{path}")) not in _compiled:
        _compiled.add(realize)
        _ = _programs[program].with_options(entry=entry, realize=realize, backend="kernel").kernel


_programs: dict[str, Any] = {}
_compiled: set[str] = set()

_SOURCES = tuple(f"{folder}/**/*.psk" for folder in ("test", "examples", "presk", "tools"))
_SOURCES += ("build/fuzz/programs/*.psk",)

READERS = {
    "source": Reader(_SOURCES, "presk.frontend:check_program"),
    "program": Reader(_SOURCES, "presk.driver.compilation:Compilation", _compile_functions),
    "data": Reader(("test/samples/**/*.psk.d",), "presk.io.pskd.header:read_header", _show_data),
    "realization": Reader(
        ("test/samples/solved.json", "test/samples/strict.json", "test/samples/scaled.json"),
        "presk.io.realizations:read_realization",
        lambda read, path: read(f"@{path}"),
    ),
    "realized": Reader(
        ("test/samples/strict.json", "test/samples/scaled.json"),
        "presk.io.realizations:read_realization",
        partial(_compile_under, program="net.psk", entry="loss"),
    ),
    "planned": Reader(
        ("test/samples/tuned/plan.json",),
        "presk.io.plans:read_plan",
        partial(_compile_under, program="mix.psk", entry="mix"),
    ),
    "families": Reader(
        ("test/samples/KERNEL_FAMILIES.toml", "presk/chips/*/KERNEL_FAMILIES.toml"),
        "presk.chips.families:load_families",
    ),
    "engine": Reader(
        ("test/samples/engine/engine.txt",), "presk.engine.folder:open_folder", _open_engine
    ),
    "build": Reader(("presk/engine/builds/*.toml",), "presk.engine.build:load_build"),
    "envelope": Reader(
        ("test/samples/*envelope.json",), "presk.tune.precision.envelope:read_envelope"
    ),
    "plan": Reader(("test/samples/tuned/plan.json",), "presk.io.plans:read_plan"),
    "profile": Reader(("test/samples/profile.json",), "presk.io.plans:read_profile"),
    "target": Reader(("test/samples/target.json",), "presk.tune.precision.machine:read_target"),
}


def samples_of(reader: Reader) -> list[Path]:
    return [path for pattern in reader.samples for path in sorted(ROOT.glob(pattern))]


def _tokens_of_the_language() -> list[bytes]:
    """Also those that no sample has."""
    from presk.frontend.builtins import ADDED, BUILTINS
    from presk.frontend.lexer import RESERVED

    symbols = "... .. == != <= >= -> |> << >< @ \\ Real ⊗ ∘ · % ^ _ 20ms 0.0 1e-400 2147483648"
    return [word.encode() for word in (*RESERVED, *BUILTINS, *ADDED, *symbols.split())]


def mutated(data: bytes, words: list[bytes], draw: random.Random) -> bytes:
    """Changes whole tokens, which gets further into a reader of text than changing bytes does."""
    tokens = _TOKEN.findall(data) or [b""]
    values = [n for n, token in enumerate(tokens) if re.match(rb'["\w]', token)] or [0]
    at, word = draw.choice(values), draw.choice(_ODD if draw.random() < 0.4 else words)
    if (kind := draw.randrange(6)) == 0:
        tokens[at : at + draw.randrange(1, 12)] = []
    elif kind == 1:
        start = draw.choice(values)
        tokens[at:at] = tokens[start : start + draw.randrange(1, 12)]
    elif kind == 2 and (parts := list(re.finditer(rb'[^"\s,(/=*:\[]+', tokens[at]))):
        part = draw.choice(parts)
        tokens[at] = tokens[at][: part.start()] + word.strip(b'"') + tokens[at][part.end() :]
    else:
        tokens[at] = word
    return b"".join(tokens)


class TooSlow(BaseException):
    """No `OSError`, which a reader would report."""


def _too_slow(*_: object) -> NoReturn:
    raise TooSlow


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """Ends the process, as libFuzzer does."""
    import atheris

    reader, failures, counts = READERS[name], dict[str, int](), {"accepted": 0, "refused": 0}
    with atheris.instrument_imports(include=["presk"]):
        read = pkgutil.resolve_name(reader.function)
    from presk.support.diagnostics import PreskError
    from presk.support.render import render

    samples = samples_of(reader)
    texts = [path.read_bytes() for path in samples]
    words = sorted({word for text in texts for word in _TOKEN.findall(text)})
    tokens = sorted(_tokens_of_the_language()) if reader.samples == _SOURCES else []
    (dictionary := folder / "tokens.dict").write_text(
        "".join(
            '"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in tokens or [b"0"]
        )
    )
    path, end = folder / samples[0].name, time.process_time() + seconds

    def try_one(data: bytes) -> None:
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            try:
                reader.use(read, path)
                counts["accepted"] += 1
            except PreskError as refusal:
                render(refusal.diagnostics)
                counts["refused"] += 1
        except (Exception, TooSlow) as failure:
            frames = traceback.extract_tb(failure.__traceback__)
            ours = [f for f in frames if f.filename.startswith(str(ROOT / "presk"))] or frames
            place = f"{name}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}-{path.name}"
            if place not in failures:
                print(f"{KEPT / place}: {failure!r:.200}", flush=True)
            if len(data) < failures.setdefault(place, len(data) + 1):
                failures[place] = (KEPT / place).write_bytes(data)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if time.process_time() > end:
            tally = ", ".join(f"{count} {what}" for what, count in counts.items())
            print(f"{name}: {tally}, {len(failures)} kinds of failure", flush=True)
            os._exit(bool(failures))

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        draw = random.Random(seed)
        if draw.random() < 0.6:  # most of the corpus is refused early, and so are its mutants
            (data,) = draw.choices(texts, [1 / (len(text) + 200) for text in texts])
        if draw.random() < (0.8 if name == "data" else 0.2):
            return atheris.Mutate(data, most)
        own = _TOKEN.findall(data)  # its own names are the ones that it defines
        choices = [each for each in (own, own, words, tokens or words) if each]
        return mutated(data, draw.choice(choices), draw)[:most]

    signal.signal(signal.SIGVTALRM, _too_slow)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    flags = f"-seed_inputs={','.join(map(str, samples))}", "-max_len=16384", "-mutate_depth=2"
    flags += (f"-dict={dictionary}",)
    limits = "-timeout=60", "-verbosity=0", f"-artifact_prefix={KEPT}/{name}-"
    atheris.Setup([sys.argv[0], *flags, *limits], try_one, custom_mutator=mutate)
    atheris.Fuzz()


def _write_programs() -> None:
    """Random ones, and those of the manual: short, so that many of their mutants are well typed."""
    import random_programs
    import random_sequences

    sources = [random_programs.generate(random_programs.LAYERS_FROM + n).source for n in range(100)]
    sources += [random_sequences.generate(n).source for n in range(20)]
    for page in sorted(ROOT.glob("docs/*.md")):
        sources += re.findall(r"(?ms)^```presk\b.*?\n(.*?)^```", page.read_text("utf-8"))
    (KEPT / "programs").mkdir(exist_ok=True)
    for n, source in enumerate(sources):
        (KEPT / "programs" / f"{n}.psk").write_text(source, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("readers", nargs="*", help=", ".join(READERS))
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.readers) - READERS.keys():
        parser.error(f"no reader `{min(unknown)}`")
    if flags.folder:
        return fuzz(flags.readers[0], flags.seconds, flags.folder)
    KEPT.mkdir(parents=True, exist_ok=True)
    _write_programs()
    status = 0
    for name in flags.readers or READERS:
        with tempfile.TemporaryDirectory() as folder:
            command = sys.executable, __file__, name, f"--seconds={flags.seconds}"
            done = subprocess.run([*command, "--folder", folder], stderr=subprocess.PIPE)
        if done.returncode:
            status = 1
            log = done.stderr.decode(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(line for line in log if not line.startswith("INFO:"))
    sys.exit(status)


if __name__ == "__main__":
    main()
