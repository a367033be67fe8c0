import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from explained import ENTRY, write_source
from exports import execute, export

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.driver.parameters import packed_for_one_run
from presk.export.c.calls import placed
from presk.reports.memory import Count
from presk.reports.polynomials import Polynomial
from presk.runtime import arena
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support.dims import Dim
from presk.support.seeded import draw_inputs

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("memory"))


def counted(cli, *arguments):
    outcome = cli("memory", *arguments, "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def test_a_count_by_hand(cli, tmp_path):
    path = tmp_path / "two.psk"
    path.write_text(
        "dim N\nfn f(x : ℝ[N, 32], u : ℝ[32, 48], v : ℝ[48, 16]) -> ℝ[N, 16] = x · u · v\n"
    )
    out = cli(
        "memory", path, "--entry", "f", "--dim", "N=10", "--symbolic", "--chip", "unfused"
    ).out
    lines = dict(re.findall(r"(?m)^(\w[\w ]*?) +([\d,]+)  bytes", out))
    wanted = {"inputs": 4 * (320 + 1536 + 768), "peak": 4 * (480 + 160), "outputs": 4 * 160}
    wanted |= {"needs": wanted["inputs"] + wanted["peak"], "placed": wanted["peak"]}
    assert {name: lines[name] for name in wanted} == {n: f"{x:,}" for n, x in wanted.items()}
    assert "inputs = 128·N + 9216\noutputs = 64·N\npeak = 256·N  at f/%" in out


def test_the_count_is_what_the_runtime_and_the_c_export_allocate(cli, source, tmp_path):
    count = counted(cli, source, *ENTRY, "--threads", 3)
    compilation = Compilation(source, Options("forward", (("B", 2), ("T", 5))))
    executable, values = (
        Executable(compilation.artifact, 3),
        draw_inputs(compilation.signature, 0, {}),
    )
    given = packed_for_one_run(compilation.artifact, values, {})
    (result,) = executable.run(given, {})
    assert count["arena"]["native"] == len(executable._arena)
    assert count["outputs"] == result.nbytes
    assert count["inputs"] == sum(4 * array.size for array in given.values())
    top = [call["share"] for call in count["calls"] if "/" not in call["path"]]
    assert count["own"] + sum(top) == count["peak"] == max(count["live"])

    flags = ("--target", "c", "--no-exact", "--threads", 3, "-o", tmp_path)
    assert cli("export", source, *ENTRY, *flags).code == 0
    headers = "".join(path.read_text() for path in tmp_path.glob("*.h"))
    shared, each = map(int, re.findall(r"_(?:SHARED|EACH) \(\(size_t\)(\d+)\)", headers))
    assert count["arena"]["total"] == shared + 3 * each

    step = compilation.with_options(dims=(("B", 1),), cached=True).artifact
    del values["ids"]
    sequence = Sequence(Executable(step, 1), packed_for_one_run(step, values, {}))
    assert count["cache"]["bytes"] == 2 * sum(map(len, sequence._state.values())) > 0


def test_the_polynomials_equal_the_counts_at_other_dimensions(cli, source):
    symbolic = counted(cli, source, "--entry", "forward", "--symbolic")["symbolic"]
    for dims in ({"B": 3, "T": 17}, {"B": 1, "T": 64}):
        values = [dims[name] for name in symbolic["names"]]

        def at(polynomial, values=values):
            return sum(c * np.prod(np.power(values, exponents)) for exponents, c in polynomial)

        direct = Count(
            Compilation(source, Options("forward", tuple(dims.items()))), {}, 1
        ).to_json()
        assert max(at(peak["poly"]) for peak in symbolic["peaks"]) == direct["peak"]
        assert [at(symbolic[x]) for x in ("inputs", "outputs")] == [
            direct["inputs"],
            direct["outputs"],
        ]


def test_a_polynomial_covers_another_only_if_it_does_from_one_on():
    t = Dim.of("T")
    square, line = Polynomial.product([t, t]), Polynomial.product([t])
    assert square.covers(line) and not line.covers(square)
    assert not square.covers(Polynomial.product([t], 2))


@pytest.mark.slow
def test_recomputing_keeps_less_for_the_backward(cli, source):
    store, recompute = counted(cli, source, "--step", "--dim", "B=4", "--dim", "T=16")["step"]
    for step in (store, recompute):
        assert sum(step["terms"].values()) == step["peak"] == max(step["phases"].values())
        assert step["params"] == step["gradients"] == step["moments"] / 2 == 4 * (88 + 2 * 72)
    assert recompute["kept"] < store["kept"] / 2


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("", 2, "--entry"),
        ("--entry forward --step", 2, "either --entry or --step"),
        ("--step --symbolic", 2, "either --symbolic or --step"),
        ("--entry forward --dim B=1", 1, "`T` of `forward` has no value"),
        ("--entry forward --dim B=1 --dim T=65", 1, "T <= 64"),
        ("--entry Net.init", 2, "only draws numbers"),
    ],
)
def test_refusals(cli, source, flags, code, message):
    outcome = cli("memory", source, *flags.split())
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_c_export_has_the_native_bits_unless_buffers_overlap(is_sound, tmp_path, monkeypatch):
    source = "fn f(x : ℝ[20, 200], u : ℝ[200, 200]) -> ℝ[20, 200] = (x · u) · u\n"
    (path := tmp_path / "two.psk").write_text(source, "utf-8")

    def overlapping(*arguments):
        offsets, size = placed(*arguments)
        return dict.fromkeys(offsets, 0), size

    if not is_sound:
        monkeypatch.setattr("presk.export.c.calls.placed", overlapping)
    folder = export(path, tmp_path / "c", "--entry", "f", "--no-exact", "--threads", 1)
    done = execute("make", "-C", folder, "check", "CFLAGS=-O0", status=0 if is_sound else 2)
    assert ("check passed" if is_sound else "differs") in done.stdout + done.stderr


def test_placement_reaches_the_peak_where_the_order_of_birth_does_not():
    sizes, lifetimes = [6400, 64, 12800], [(0, 0), (0, 1), (1, 1)]
    assert arena.place(sizes, lifetimes)[1] == 12864


def example_entries(path):
    whole = Compilation(path, Options(prefix_rank=1))
    yield from whole.each_function()
    if "training run" in path.read_text("utf-8"):
        for remat in ("store", "recompute"):
            yield whole.with_options(entry="training.step", training=True, remat=remat)


def most_live(buffers, dims, threads):
    """Scratch counts once for each thread."""
    sizes = [
        threads * arena.padded(b.size(dims)) if b.role == "scratch" else b.size(dims)
        for b in buffers
    ]
    spans = [b.lifetime or (0, math.inf) for b in buffers]
    live = (sum(n for n, (a, b) in zip(sizes, spans) if a <= first <= b) for first, _ in spans)
    return max(live, default=0)


def check_arenas(compilation, dims):
    count = Count(compilation, dims, 2)
    record, entry = count.to_json(), compilation.options.entry
    scratch = [b for b in count.buffers if b.role == "scratch"]
    held = [each.buffer for each in count.held]
    own = scratch + [b for b in count.buffers if b.role == "temporary"]
    assert record["placed"] <= 1.1 * count.peak + 64 * len(held), entry
    assert record["arena"]["native"] <= 1.1 * most_live(own, dims, 2) + 64 * len(own), entry
    if entry != "training.step":
        # A worker of the C export keeps its scratch for the whole call. That counts as a buffer
        # even if it is empty, since the arena's size tells how many workers there are.
        peak = count.peak + max(most_live(scratch, dims, 2), 2 * 128)
        buffers = len(held) + max(len(scratch), 1)
        assert record["arena"]["total"] <= 1.1 * peak + 64 * buffers, entry


def test_the_arenas_of_a_decoder_are_within_a_tenth_of_the_peak(source):
    compilation = Compilation(source, Options("forward"))
    for dims in ({"B": 1, "T": 3}, {"B": 9, "T": 64}):
        check_arenas(compilation, dims)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.psk")), ids=lambda path: path.name)
def test_arenas_are_within_a_tenth_of_the_peak(path):
    for compilation in example_entries(path):
        for length in (4, 32):
            check_arenas(compilation, dict.fromkeys(compilation.signature.run_time_dims, length))


SCAN = """dim T
fn f(x : ℝ[seq: T, c: 8]) -> ℝ[seq: T, c: 8] =
  let (_, before) = scan(axis seq, sum(axis seq, x), x, λ (m, v). (tanh(m + v), m))
  exp(before)
"""


def test_a_scans_count_may_be_a_dimension(cli, tmp_path):
    (path := tmp_path / "scan.psk").write_text(SCAN)
    for length, peak in ((2, 32 * 2 + 96), (9, 64 * 9)):
        record = counted(cli, path, "--entry", "f", "--symbolic", "--dim", f"T={length}")
        assert record["peak"] == record["symbolic"]["peak"] == peak


def test_the_diagram_counts_a_scans_turns_and_leads_on_from_them(cli, tmp_path):
    (path := tmp_path / "scan.psk").write_text(SCAN)
    flags = ("--stage", "network", "--entry", "f", "--dim", "T=5", "--format", "json")
    network = json.loads(cli("dump", path, *flags).out)
    titles = {node["id"]: node["title"] for node in network["nodes"]}
    sources = {titles[edge["from"]] for edge in network["edges"] if titles[edge["to"]] == "exp"}
    assert sources == {"sum", "add, tanh ×5"}


def test_the_diagram_shows_apart_what_runs_before_a_loop(cli, tmp_path):
    invariant = SCAN.replace("tanh(m + v)", "tanh(m + v + sum(axis seq, x * x))")
    (path := tmp_path / "scan.psk").write_text(invariant)
    outline = cli("dump", path, "--stage", "network", "--entry", "f", "--dim", "T=5").out
    assert re.search(r"W 80 FLOP · Q 192 B before the loop\n.*W 24 FLOP · Q .* each", outline)
