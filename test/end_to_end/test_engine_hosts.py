"""What the C host and `presk engine run` refuse, in the same words, before touching the card."""

import shutil
import subprocess

import pytest
from engine_models import GPT2

from presk.cli.main import main
from presk.engine.build import load_build
from presk.engine.kit import host_files

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

TOUCHED = 99
NO_CARD = f"""
#include <stdlib.h>
void device_configure(void) {{ _Exit({TOUCHED}); }}
void device_write_table(void) {{ abort(); }}
void device_write_memory(void) {{ abort(); }}
void device_run(void) {{ abort(); }}
void device_read_store(void) {{ abort(); }}
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    for name, text in (host_files(load_build("small")) | {"no_card.c": NO_CARD}).items():
        (folder / name).write_text(text)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined"]
    subprocess.run(["cc", *flags, "host.c", "no_card.c", "-o", "host"], cwd=folder, check=True)
    export = ["export", *GPT2.flags, "--target=engine", "--dim=T=8", "--sequences=2"]
    with pytest.raises(SystemExit):
        main([*map(str, export), "-o", str(folder / "program")])
    return folder


@pytest.fixture
def program(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(made / "program", tmp_path / "p")


@pytest.fixture
def run_c(made):
    def run(words="2 1"):
        command, environment = (
            [made / "host", "p", *words.split()],
            {"ASAN_OPTIONS": "detect_leaks=0"},
        )
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


@pytest.fixture
def refusal(cli, run_c):
    def of_both(words="2 1"):
        c, python = run_c(words), cli("engine", "run", "p", *words.split())
        assert (c.returncode, c.stdout, python.code, python.out) == (2, "", 2, "")
        assert c.stderr.removeprefix("host: ") == python.err.partition(": ")[2]
        return c.stderr.removeprefix("host: ").strip()

    return of_both


def edit(program, changes):
    """`key value` replaces or adds a line, and `-key` drops one."""
    lines = (program / "engine.txt").read_text().splitlines()
    for change in changes.split("; "):
        key = change.split()[0].removeprefix("-")
        lines = [line for line in lines if line.split()[0] != key]
        lines[:0] = [] if change.startswith("-") else [change]
    (program / "engine.txt").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("colour red", ":1: unknown key `colour`"),
        ("ctx 8\nctx 8", ":2: `ctx` is given twice"),
        ("ctx", ":1: `ctx` takes 1 value, not 0"),
        ("logits 0", ":1: `logits` takes 2 values, not 1"),
        ("ctx -8", ":1: `ctx` takes whole numbers below 2^32, not `-8`"),
        ("ctx 4294967296", ":1: `ctx` takes whole numbers below 2^32, not `4294967296`"),
        ("-store", ": `store` is missing"),
        ("-knobs", ": `knobs` is missing"),
        ("greedy 0", ":1: `greedy` can only be 1, not 0"),
        ("contexts 1", ":1: `contexts` is at least 2 when it is given, not 1"),
        ("fp soft", ":1: `fp` can only be `hard`, not `soft`"),
        ("ring_rows 0", ": `ring_rows` is 0"),
        ("residual 0 2; hidden 33", ": `hidden` is 33, and the residual slot holds 32"),
        ("logits 0 0; greedy 1", ": the logits slot is empty"),
        ("logits 0 3; vocab 49", ": `vocab` is 49, and the logits slot holds 48"),
        ("contexts 3", ": 3 contexts do not divide 2 sequences"),
        ("granule_log2 17", ": `granule_log2` is 17, and at most 16"),
        ("logits 99 3; store 100", ": the logits slot ends at beat 105, and `store` is 100"),
    ],
)
def test_a_damaged_description(program, refusal, changes, message):
    edit(program, changes)
    assert refusal() == "p/engine.txt" + message


# In the order of the checks: each case has its own fault and all the later ones.
MISMATCHES = [
    ("streaming other", "the weights are packed for `other`, and the build has `presk1/1`"),
    ("channels 1 1", "the program needs 2 channels, and the build has 1"),
    ("knobs 13", "the program needs knobs 13, and the build has 12 and 8"),
    ("ctx 2", "a prompt of 1 and 2 more tokens need 3 positions, and the program has 2"),
    ("contexts 2", "the program needs 2 contexts, and the build has 1"),
    ("fp hard", "the program needs the hard multiplier, and the build has the soft one"),
    ("sequences 10", "the program needs 10 rows a context, and the build has 4"),
    ("store 8193", "the program needs 8193 store beats, and the build has 8192"),
    ("ring_rows 1025", "the program needs 1025 ring rows, and the build has 1024"),
    (
        "channels 134217729",
        "the program needs 134217729 lines a channel, and the build has 134217728",
    ),
    ("job_words 4097", "the program needs 4097 entries of table 0, and the build has 4096"),
    ("tokens 46", "p/embed.bin has 5760 bytes, and the program needs 5888"),
]


@pytest.mark.parametrize("first", range(len(MISMATCHES)))
def test_the_first_mismatch_is_named(program, refusal, first):
    edit(program, "; ".join(change for change, _ in reversed(MISMATCHES[first:])))
    assert refusal() == MISMATCHES[first][1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("region 63", "block 1 ends at line 64, and `region` is 63"),
        ("ring_rows 9", "block 1 ends at line 68, and `region` is 64"),
        (
            "regions 4294967232",
            "the last region starts at line 4294967296, and lines are below 2^32",
        ),
    ],
)
def test_regions_that_do_not_hold_the_caches(program, refusal, changes, message):
    edit(program, changes)
    assert refusal() == message


def test_a_separator_before_the_prompts(program, cli):
    refused = cli("engine", "run", "--", "p", 2, 1)
    assert refused.code == 2 and "only stand between prompts" in refused.err


def test_a_program_for_no_streaming_unit(program, refusal):
    edit(program, "-streaming")
    assert refusal().startswith("the weights are packed for no streaming unit")


@pytest.mark.parametrize("name", [*(f"table{k}.bin" for k in "02345"), "channel0.bin", "embed.bin"])
def test_a_cut_or_missing_file(program, refusal, name):
    data = (program / name).read_bytes()
    (program / name).write_bytes(data[:-64])
    assert refusal() == f"p/{name} has {len(data) - 64} bytes, and the program needs {len(data)}"
    (program / name).unlink()
    assert refusal() == f"cannot read p/{name}: No such file or directory"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 1 -- 2 -- 3", "3 prompts need 3 sequences, and the program has 2"),
        ("1 1 -- 45", "the token 45 is not among the program's 45"),
        ("1 1 + 2", "a token is a whole number below 2^32, not `+`"),
        ("4294967296 1", "N is a whole number below 2^32, not `4294967296`"),
        ("1 1 --", "a prompt needs at least one token"),
    ],
)
def test_bad_prompts(program, refusal, words, message):
    assert refusal(words) == message


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n\n"])
def test_a_description_that_an_editor_saved_reaches_the_card(program, run_c, end):
    lines = (program / "engine.txt").read_text().splitlines()
    (program / "engine.txt").write_bytes(end.join(reversed(lines)).encode("utf-8-sig"))
    assert run_c().returncode == TOUCHED
