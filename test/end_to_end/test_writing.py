"""Every command that writes takes any path, and on a full disk says so and harms nothing."""

import resource
import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import Outcome
from programs import write_served

from presk.cli import opt, translate
from presk.engine import kit

SAMPLES = Path(__file__).parents[1] / "samples"
NET = "'mon réseau.psk' --entry net --dim B=2"
OUT = "l'été & co"
TOOLS = {"presk-opt": opt, "presk-translate": translate}
INPUTS = {
    "kernel.mlir": ("net.psk", "-p", "presk-lower{entry=net}"),
    "engine.mlir": ("lm.psk", "-p", "presk-lower{entry=forward to=engine}"),
}


def slow(line):
    return pytest.param(line, marks=pytest.mark.slow)


LINES = [
    *(f"run {NET} --out OUT{suffix}" for suffix in (".npy", ".npz", ".safetensors", ".psk.d")),
    "train 'mon réseau.psk' --backend interp --ckpt OUT",
    "train 'mon réseau.psk' --backend interp --checkpoint-every 0 --plot OUT.svg",
    f"solve {NET} --budget 0.3 --minimize bytes --out OUT.json",
    slow(f"solve {NET} --budget 0.3 --frontier OUT.svg"),
    "solve 'mon réseau.psk' --precision envelope.json --budget 0.1 --no-verify --out OUT.json",
    f"calibrate {NET} --precision --out OUT.json",
    "scales --realize @scaled.json --precision envelope.json --out OUT.json",
    f"export {NET} --target c --out OUT",
    slow(f"export {NET} --target llvm --out OUT"),
    f"export {NET} --target c --mode scop --out OUT",
    "export 'mon réseau.psk' --target pytorch --out OUT",
    slow("export lm.psk --entry forward --target engine --out OUT"),
    "engine rtl --out OUT",
    "presk-opt 'mon réseau.psk' -o OUT",
    *(f"presk-translate kernel.mlir --to {target} -o OUT" for target in ("llvm", "c")),
    slow("presk-translate engine.mlir --to engine --weights lm.npz -o OUT"),
    slow(f"explain {NET} --out OUT"),
    "plan mix.psk --entry mix --out OUT.json",
    slow("autotune mix.psk --entry mix --out OUT"),
    "data chars 'à lire.txt' -o OUT",
    "data encode 'à lire.txt' --vocab 'clés.json' -o OUT",
    "data decode 'à lire.txt' --vocab 'clés.json' -o OUT",
    "data pack 'à lire.txt' --type ℝ[4] -o OUT.psk.d",
    "data lm-windows 'à lire.txt' --vocab 3 --seq 2 -o OUT.psk.d",
    "data export rows.psk.d -o OUT.json",
]


@pytest.fixture(scope="module")
def _folder(tmp_path_factory):
    folder = shutil.copytree(SAMPLES, tmp_path_factory.mktemp("writing") / "mes modèles")
    shutil.copy(folder / "net.psk", folder / "mon réseau.psk")
    (folder / "à lire.txt").write_text("0 1 2 1\n" * 20)
    (folder / "clés.json").write_text('["0", "1", "2", " ", "\\n"]')
    return folder


@pytest.fixture(autouse=True)
def _in_it(_folder, monkeypatch):
    monkeypatch.chdir(_folder)
    monkeypatch.setenv("PRESK_CACHE", str(_folder.parent / "ma mémoire"))
    monkeypatch.setenv("PRESK_VERIFY", "0")
    # Yosys takes seconds, and would meet the full disk before presk does.
    monkeypatch.setattr(kit, "rtl_files", kit.host_files)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for path in _folder.glob(f"{OUT}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def tools(cli, capsys):
    """As `cli`, but a line may start with another tool. What that reads is made first."""

    def run(name, *arguments):
        if name not in TOOLS:
            return cli(name, *arguments)
        if arguments[0] in INPUTS and not Path(arguments[0]).exists():
            write_served(cli)
            assert run("presk-opt", *INPUTS[arguments[0]], "-o", arguments[0]).code == 0
        with pytest.raises(SystemExit) as stop:
            TOOLS[name].main(arguments)
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("line", LINES)
def test_a_full_disk_is_named_and_keeps_the_earlier_result(tools, line):
    arguments = [word.replace("OUT", OUT) for word in shlex.split(line)]
    wrote = tools(*arguments)
    assert wrote.code == 0, wrote.err
    before = files()
    assert any(str(path).startswith(OUT) and data for path, data in before.items())
    with files_of_at_most(16):
        failed = tools(*arguments)
    assert failed.code == 2 and "cannot write " in failed.err and "File too large" in failed.err
    assert files() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("presk-opt net.psk -p presk-lower{entry=absent} -o OUT", "no entry `absent`"),
        ("presk-opt clés.json -o OUT", "clés.json"),
        ("presk-opt net.psk -o absent/OUT", "cannot write absent/"),
        ("presk-opt net.psk -o tuned", "cannot write tuned"),
        ("presk-translate clés.json --to c -o OUT", "clés.json"),
        ("presk-translate absent.mlir --to c -o OUT", "absent.mlir"),
        ("presk-translate kernel.mlir --to llvm -o absent/OUT", "cannot write absent/"),
        ("presk-translate kernel.mlir --to engine --weights lm.npz -o OUT", "is not a folder"),
        ("engine rtl --out OUT", "is not a folder"),
        ("engine rtl --build clés.json --out engine", "clés.json"),
    ],
)
def test_a_tool_that_fails_leaves_its_output_as_it_was(tools, line, cause):
    assert tools("presk-translate", "kernel.mlir", "--help").code == 0
    Path(OUT).write_text("earlier")
    before, failed = files(), tools(*(word.replace("OUT", OUT) for word in line.split()))
    assert failed.code in (1, 2) and cause in failed.err and files() == before


@pytest.mark.parametrize(
    "line",
    [
        f"run {NET} --backend native",
        "serve served.psk --ids 1 --tokens 3",
    ],
)
def test_a_full_cache_changes_nothing(cli, line, tmp_path, monkeypatch):
    write_served(cli)
    expected = cli(*shlex.split(line))
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path))
    with files_of_at_most(16):
        found = cli(*shlex.split(line))
    assert (found.code, found.out) == (0, expected.out) and not list(tmp_path.iterdir())


def test_a_solve_with_no_room_for_its_candidates_says_where(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path))
    with files_of_at_most(16):
        failed = cli(*shlex.split(f"solve {NET} --budget 0.3"))
    assert failed.code == 2 and "PRESK_CACHE" in failed.err and not list(tmp_path.iterdir())
