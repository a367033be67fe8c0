"""The command works, or says why not, whatever its streams, locale and home are."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "samples"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "mes modèles"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def shell(line, stdout=subprocess.PIPE, **environment):
    command = "sh", "-c", f'exec "$0" -m presk {line}', sys.executable
    options = {"stderr": subprocess.PIPE, "encoding": "utf-8", "env": os.environ | environment}
    done = subprocess.run(command, stdout=stdout, **options)
    return done.returncode, done.stdout, done.stderr


def test_closed_streams_act_as_the_null_device():
    assert shell("cache info >&- <&-") == (0, "", "")
    assert shell("data info absent 2>&-") == (1, "", "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_stream_is_reported_once_and_keeps_the_status():
    assert shell("--version >/dev/full") == (2, "", "presk: No space left on device\n")
    assert shell("absent 2>/dev/full") == (2, "", "")


@pytest.mark.parametrize("line", ["--version", "data chars net.psk -o /dev/stdout"])
def test_a_closed_pipe_ends_quietly(line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert shell(line, pipe) == (141, None, "")


def test_an_ascii_locale_names_files_with_accents():
    wrote = shell("data chars net.psk -o 'ça va.json'", **ASCII)
    assert wrote[0] == 0 and "ça va.json" in wrote[2]
    assert '"ℝ"' in Path("ça va.json").read_text("utf-8")
    Path("net.psk").rename("réseau.psk")
    Path("main.psk").write_text('import "réseau.psk" as net\n', "utf-8")
    assert shell("check main.psk", **ASCII) == (0, "", "")


def test_damaged_codes_in_the_cache_are_solved_again(cli, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", "ma mémoire")
    monkeypatch.setenv("PRESK_VERIFY", "0")
    line = "run net.psk --entry net --dim B=2 --backend native --budget 0.3 --minimize bytes"
    clean = cli(*line.split())
    codes = max(Path("ma mémoire").glob("*.solved"), key=lambda entry: entry.stat().st_size)
    data = codes.read_bytes()
    codes.unlink()  # this process may have mapped it
    codes.write_bytes(data[:-1] + bytes([data[-1] ^ 4]))
    again = cli(*line.split())
    assert (again.code, again.out) == (0, clean.out) and "solving" in again.err
    assert again.err.splitlines()[-1] == clean.err.splitlines()[-1]


NATIVE = "run net.psk --entry net --dim B=64 --backend native --json --codes"


def started(line, *before, **environment):
    command = *before, sys.executable, "-m", "presk", *line.split()
    environment = os.environ | {"PRESK_VERIFY": "0"} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_read_only_home_and_one_core_change_nothing(cli, tmp_path):
    before = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    if os.getuid() == 0:
        before += ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not all(map(shutil.which, before[::3])) or subprocess.call([*before, "true"]):
        pytest.skip("this process cannot give up cores and rights")
    (home := tmp_path / "home").mkdir(0o555)
    homely = {"HOME": str(home), "PRESK_CACHE": "", "XDG_CACHE_HOME": "", "PRESK_THREADS": "3"}
    with started(NATIVE, *before, **homely) as process:
        assert process.stdout.read() == cli(*NATIVE.split()).out
    assert process.returncode == 0 and not list(home.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        NATIVE,
        pytest.param("solve net.psk --entry net --dim B=2 --budget 0.3", marks=pytest.mark.slow),
    ],
)
def test_two_processes_fill_one_cache_at_once(cli, line, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", "shared")
    with started(line) as first, started(line) as second:
        outputs = first.stdout.read(), second.stdout.read()
    monkeypatch.delattr("presk.driver.build.Builder._compilation")
    assert outputs == (cli(*line.split()).out,) * 2 and outputs[0]
    assert not list(Path("shared").glob("*.tmp"))
