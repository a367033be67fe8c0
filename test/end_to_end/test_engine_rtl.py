"""The circuit under Verilator against the simulator: bits, faults and cycles."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import rtl_device
from engine_models import GPT2, LLAMA, Decoder
from random_jobs import CORNERS, SLOT_BEATS, STORE_BEATS, Pair, random_floats

from presk.engine.build import load_build
from presk.engine.simulator import Cause
from presk.engine.tables import (
    LANES,
    Block,
    Job,
    MapFn,
    Op,
    Row,
    Table,
    Tensor,
    Vector,
    encode,
    operand,
)

pytestmark = pytest.mark.skipif(not shutil.which("verilator"), reason="needs Verilator")

SMALL = load_build("small")
# Two of everything that there can be several of.
DOUBLE = replace(SMALL, channels=2, contexts=2, attend_lanes=32, slow=8, fp="hard", latency=5)
A, B = operand(1), operand(2)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(DOUBLE, id="double"),
        pytest.param(SMALL, id="small", marks=pytest.mark.slow),
        pytest.param(load_build("card"), id="card", marks=pytest.mark.slow),
    ],
)
def circuit(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rtl")
    rtl_device.make(request.param, folder, "host", "device.so", "CFLAGS=-Wall -Wextra -Werror")
    return rtl_device.Circuit(request.param, folder)


@pytest.mark.parametrize("stalls", [0, 40])
@pytest.mark.parametrize("op", Op, ids=lambda op: op.name.lower())
def test_random_jobs_leave_the_simulators_bits(circuit, op, stalls):
    circuit.stall(stalls)
    ran = 0
    for seed in range(4):
        pair = Pair(circuit, 100 * op + stalls + seed)
        for _ in range(8 if op == Op.MAP else 3):
            outcome = pair.compare(pair.draw(op))
            ran += outcome != Cause.NOT_FINITE
            if outcome != Cause.NOT_FINITE and not stalls and not pair.config.granule_log2:
                assert outcome[0] == pytest.approx(outcome[1], rel=0.05 * (op == Op.ATTEND))
    assert ran >= 6


@pytest.mark.parametrize("fn", MapFn, ids=lambda fn: fn.name.lower())
def test_every_pair_of_corner_cases_gives_the_simulators_bits(circuit, fn):
    pair, signed = Pair(circuit, fn), np.concatenate([CORNERS, CORNERS | 1 << 31])
    pairs = np.stack(np.meshgrid(signed, signed)).reshape(2, -1)
    # Products and quotients that land beside the least normal number.
    near = random_floats(pair.rng, 2000, 0).view(np.uint32) & 0x807FFFFF | 0x00800000
    ratio = (np.float32(2.0**-126) / near.view(np.float32)).view(np.uint32)
    over = (near & 0x7FFFFF | 0x3F800000) + pair.rng.integers(0, 2, 2000, np.uint32)
    pairs = np.concatenate([pairs, [near, ratio - 1], [near, over]], axis=1)
    size = STORE_BEATS // 3 * LANES
    for first in range(0, pairs.shape[1], size):
        store = np.zeros((3, size), np.uint32)
        store[1:, : pairs[0, first : first + size].size] = pairs[:, first : first + size]
        pair.write_table(Table.STORE, store.tobytes())
        period = 2 if fn == MapFn.SWAP else SLOT_BEATS * LANES
        outcome = pair.compare(Job(Op.MAP, fn, 0, A, B, SLOT_BEATS * LANES, period=period))
        assert not isinstance(outcome, Cause)


FAR = 1 << 31
ATTEND, MATVEC = Job(Op.ATTEND, 0, 0, A, n=2), Job(Op.MATVEC, 0, 0, A)
FAULTS = [
    (Job(0), None, Cause.CODE),
    (Job(8 + Op.MAP, 0, 0, A, n=1), None, Cause.CODE),
    (Job(Op.MAP, 16, 0, A, n=1), None, Cause.CODE),
    (Job(Op.REDUCE, 0, 0, A, n=0), None, Cause.CODE),
    (Job(Op.MAP, MapFn.ADD, 0, A, B, 16, period=8), None, Cause.CODE),
    (Job(Op.MAP, MapFn.SWAP, 0, A, n=12, period=3), None, Cause.CODE),
    (Job(Op.MAP, MapFn.SWAP, 0, A, n=24, period=8), None, Cause.CODE),
    (Job(Op.MAP, 0, 0, A, n=LANES * SLOT_BEATS + 1), None, Cause.ADDRESS),
    (Job(Op.MAP, 0, 0, A, n=FAR + 1), None, Cause.ADDRESS),
    (Job(Op.MAP, 0, SLOT_BEATS, A, n=1), None, Cause.ADDRESS),
    (Job(Op.MAP, 0, 0, operand(3), n=1), None, Cause.ADDRESS),
    (Job(Op.MAP, MapFn.ADD, 0, A, operand(4096), 1, period=1), None, Cause.ADDRESS),
    (Job(Op.LOAD, n=1, entry=4096), None, Cause.ADDRESS),
    (Job(Op.LOAD, n=1), Vector(FAR, 0), Cause.ADDRESS),
    (Job(Op.LOAD, n=1), Vector(200, FAR), Cause.ADDRESS),
    (MATVEC, Tensor(3, 0, 16, 16), Cause.CODE),
    (MATVEC, Tensor(1, 0, 0, 16), Cause.CODE),
    (MATVEC, Tensor(1, 0, 16, FAR), Cause.ADDRESS),
    (MATVEC, Tensor(0, FAR, 16, 16), Cause.ADDRESS),
    (MATVEC._replace(fn=2), Tensor(0, 0, FAR, 64), Cause.ADDRESS),
    (MATVEC._replace(a=B), Tensor(1, 0, 99, 200), Cause.NOT_FINITE),
    (ATTEND, Block(0, 1, 16, 2, 1), Cause.CODE),
    (ATTEND, Block(0, 1, 24, 0, 1), Cause.CODE),
    (ATTEND, Block(0, 1, 272, 0, 1), Cause.CODE),
    (ATTEND, Block(0, 3, 16, 0, 1), Cause.CODE),
    (ATTEND, Block(0, 1, 16, 0, 99), Cause.CODE),
    (ATTEND, Block(FAR, 1, 16, 0, 1), Cause.ADDRESS),
    (Job(Op.APPEND, 0, 0, A, B), Block(FAR, 1, 16, 0, 1), Cause.ADDRESS),
    (Job(Op.APPEND, 0, 0, A, B), Block(0, 99, 16, 0, 1), Cause.ADDRESS),
]


def test_a_fault_has_its_cause_and_spoils_no_later_job(circuit):
    circuit.stall(20)
    pair = Pair(circuit, 0)
    tables = {Vector: Table.VECTORS, Tensor: Table.TENSORS, Block: Table.BLOCKS}
    for job, entry, cause in FAULTS:
        store = np.ones((3, STORE_BEATS // 3 * LANES), np.float32)
        store[2, 150] = np.inf
        pair.write_table(Table.STORE, store.tobytes())
        pair.write_table(Table.ROWS, encode([Row(200, 2, 0)]))
        if entry:
            pair.write_table(tables[type(entry)], encode([entry]))
        assert pair.compare(job, rows=1) == cause, (job, entry)
        assert pair.compare(pair.draw(Op(job.op % 8 or 1)), rows=1) not in (
            Cause.CODE,
            Cause.ADDRESS,
        )


def mistral(folder):
    source = LLAMA.path.read_text().replace("mask(seq: T)", "mask(seq: T, window: 7)")
    (folder / "mistral.psk").write_text(source)
    return Decoder(folder / "mistral.psk", LLAMA.consts)


@pytest.mark.parametrize(
    ("decoder", "flags", "ring_rows"),
    [
        pytest.param(lambda _: GPT2, ["--quantize=int8"], 40, marks=pytest.mark.slow),
        pytest.param(lambda _: LLAMA, ["--quantize=int4", "--knobs=8"], 40, marks=pytest.mark.slow),
        (mistral, ["--quantize=int8", "--greedy"], 7),
    ],
    ids=["gpt2", "llama", "mistral"],
)
def test_the_c_host_decodes_as_the_simulator_does(
    circuit, cli, tmp_path, decoder, flags, ring_rows
):
    out, build = tmp_path / "out", circuit.folder / "build.toml"
    flags = [*flags, "--target=engine", "--dim=T=40", "--sequences=4", "--build", build, "-o", out]
    assert cli("export", *decoder(tmp_path).flags, *flags).code == 0
    assert f"ring_rows {ring_rows}\n" in (out / "engine.txt").read_text()
    arguments = [str(out), "32", "1", "2", "3", "--", "40", "--", "7", "9"]
    host = subprocess.run([circuit.folder / "host", *arguments], capture_output=True, check=True)
    got, wanted = json.loads(host.stdout), json.loads(cli("engine", "run", *arguments).out)
    assert got.pop("cycles") == pytest.approx(wanted.pop("cycles"), rel=0.02)
    assert got == wanted
    assert [len(each["tokens"]) for each in got["sequences"]] == [35, 33, 34]
    assert len({token for each in got["sequences"] for token in each["tokens"]}) > 6

    jobs = bytearray((out / "table0.bin").read_bytes())
    jobs[64 * 5 + 4] = 99
    (out / "table0.bin").write_bytes(jobs)
    host = subprocess.run([circuit.folder / "host", *arguments], capture_output=True, text=True)
    assert (host.returncode, json.loads(host.stdout)["faults"]) == (1, 1)
    assert host.stderr == "host: fault at job word 5: an unknown code or size\n"


@pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys")
def test_the_verilog_describes_no_latch(circuit):
    subprocess.run(["make", "-s", "-C", circuit.folder, "no-latch"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"store_beats": 1, "table_entries": 1, "max_ring_rows": 1, "channel_lines": 1},
        {"store_beats": 21, "table_entries": 33, "max_ring_rows": 5, "channels": 16, "contexts": 3},
    ],
    ids=["least", "odd"],
)
def test_an_extreme_build_passes_verilator(cli, tmp_path, sizes):
    (build := tmp_path / "B.toml").write_text(replace(SMALL, rows=1, latency=1, **sizes).to_toml())
    assert cli("engine", "rtl", "--build", build, "-o", tmp_path).code == 0
    subprocess.run(["make", "-s", "-C", tmp_path, "model/Vpresk_engine.h"], check=True)


def test_the_command_refuses_before_it_works(cli, tmp_path):
    (tmp_path / "file").write_text("")
    assert "is not a folder" in cli("engine", "rtl", "-o", tmp_path / "file").err
    assert "no build `huge`" in cli("engine", "rtl", "--build", "huge", "-o", tmp_path).err
