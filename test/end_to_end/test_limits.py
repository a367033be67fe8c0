"""Input past a limit is refused in a process that has little memory and time."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from presk.runtime.threads import default_threads
from presk.support import cgroups
from presk.support.diagnostics import PreskError
from presk.support.memory import machine_memory, require_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

SAMPLES = Path(__file__).parents[1] / "samples"
MEMORY = 3 << 30
BOTH = f"bytes of memory, and this machine has {MEMORY:,}"
NET = "net.psk --entry net --dim B=2"

CAPPED = f"""
import contextlib, importlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)
for tool, *arguments in json.load(sys.stdin):
    main = importlib.import_module("presk.cli." + tool).main
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(err):
        try:
            main(arguments)
        except SystemExit as stop:
            code = stop.code
    print(json.dumps([code, err.getvalue()[:2000]]), flush=True)
"""

REFUSALS = {
    "check huge.psk": "larger than 4 MiB",
    "check endless.psk": "larger than 4 MiB",
    "serve huge.psk --ids 1": "larger than 4 MiB",
    "dump huge.psk --stage source": "larger than 4 MiB",
    "check nested.psk": "E0010",
    "check long.psk": "E1005",
    "chips --load huge.py": "limit of 4 MiB",
    "opt huge.mlir": "limit of 256 MiB",
    "translate huge.mlir --to c": "limit of 256 MiB",
    "run net.psk --entry net --dim B=2147483648 --backend native": "limit of 2,147,483,647",
    "run net.psk --entry net --dim B=2000000000 --backend native": BOTH,
    "run net.psk --entry net --dim B=2000000000 --backend kernel": BOTH,
    "run net.psk --entry net --dim B=2000000": BOTH,
    "bench net.psk --entry net --dim B=2000000000 --native-only": BOTH,
    "solve net.psk --entry net --dim B=2000000000 --budget 0.1": BOTH,
    "solve net.psk --entry net --dim B=1000000 --budget 0.1": BOTH,
    "calibrate net.psk --entry net --dim B=2000000000 --precision -o e.json": BOTH,
    "export net.psk --entry net --dim B=2000000000 --target c -o c": BOTH,
    "run wide.psk --entry Net.init": BOTH,
    "train wide.psk": BOTH,
    f"run {NET} --realize @endless.psk": "limit of 16 MiB",
    f"run {NET} --backend native --plan huge.json": "limit of 16 MiB",
    f"run {NET} --data header.npy": "bad header",
    f"run {NET} --data huge.npy": BOTH,
    f"run {NET} --data header.safetensors": "header too large",
    f"run {NET} --weights header.safetensors": "header too large",
    "data info header.psk.d": "limit",
    "data chars huge.txt -o v.json": BOTH,
    "data chars endless.psk -o v.json": BOTH,
    "engine rtl --build huge.toml -o rtl": BOTH,
    "serve model --ids 1": "config.json is over the limit of 64 MiB",
}


def sparse(path, start=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(50 << 30)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = shutil.copytree(SAMPLES, tmp_path_factory.mktemp("limits") / "samples")
    (folder / "model").mkdir()
    for suffix in ("psk", "py", "mlir", "json", "txt", "toml"):
        sparse(folder / f"huge.{suffix}")
    sparse(folder / "model" / "config.json")
    (folder / "endless.psk").symlink_to("/dev/zero")
    (folder / "nested.psk").write_text(f"fn f(x : R) = {'(' * 10**5}x{')' * 10**5}")
    (folder / "long.psk").write_text(f"const N = {'9' * 10**5}")
    net = (folder / "net.psk").read_text("utf-8")
    (folder / "wide.psk").write_text(net.replace("4]", "2000000000]"), "utf-8")
    sparse(folder / "header.npy", b"\x93NUMPY\x02\x00" + (2**32 - 1).to_bytes(4, "little"))
    sparse(folder / "header.safetensors", (200 << 20).to_bytes(8, "little") + b"{")
    os.truncate(folder / "header.safetensors", 201 << 20)
    sparse(folder / "header.psk.d", b"PSKD\x01\x00" + (2**32 - 1).to_bytes(4, "little"))
    np.lib.format.open_memmap(folder / "huge.npy", "w+", np.float32, (10**8, 32))
    lines = [shlex.split(line) for line in REFUSALS]
    lines = [line if line[0] in ("opt", "translate") else ["main", *line] for line in lines]
    environment = os.environ | {"PRESK_THREADS": "1", "PRESK_VERIFY": "0", "PRESK_TRACEBACK": ""}
    options = {"cwd": folder, "env": environment, "capture_output": True, "encoding": "utf-8"}
    done = subprocess.run([sys.executable, "-c", CAPPED], input=json.dumps(lines), **options)
    shutil.rmtree(folder)
    return dict(zip(REFUSALS, map(json.loads, done.stdout.splitlines())))


@pytest.mark.parametrize("line", REFUSALS)
def test_a_refusal_names_its_limit(outcomes, line):
    code, message = outcomes[line]
    assert code in (1, 2) and REFUSALS[line] in message, message


@pytest.fixture
def group(tmp_path, monkeypatch):
    """Makes the files of this process's cgroup."""

    def make(membership, files):
        for name, text in (files | {"self": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        machine_memory.cache_clear()

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    yield make
    machine_memory.cache_clear()


OLDER = {"cpu/cpu.cfs_period_us": 100, "cpu/job/cpu.cfs_period_us": 100}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "300 100", "a/b/cpu.max": "800 100", "c/cpu.max": "1 1"}, 3),
        ("0::/../a", {"cpu.max": "500 100"}, 5),
        ("2:cpu,cpuacct:/docker/1f", OLDER | {"cpu/cpu.cfs_quota_us": 400}, 4),
        ("2:cpu:/job", OLDER | {"cpu/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_quota_us": 600}, 6),
        ("nonsense", {"cpu.max": "1 0"}, 64),
    ],
)
def test_a_quota_of_time_limits_the_threads(group, membership, files, threads):
    group(membership, files)
    assert default_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/a/b", {"memory.max": "max", "a/memory.max": 1000, "a/b/memory.max": 2000}),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 1000}),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 1000}),
    ],
)
def test_a_groups_memory_is_the_machines(group, membership, files):
    group(membership, files)
    require_memory(1000, "this")
    with pytest.raises(PreskError, match="needs 1,001 bytes of memory, and this machine has 1,000"):
        require_memory(1001, "this")
