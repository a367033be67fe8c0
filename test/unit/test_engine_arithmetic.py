"""The engine's arithmetic and layouts against their definitions, and the emulation's bits."""

import itertools
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from random_jobs import CORNERS, random_floats

from presk.engine import arithmetic as fp
from presk.engine import layout
from presk.engine.build import load_build, parse_build
from presk.engine.decoding import Host
from presk.engine.emulation import Emulator
from presk.engine.folder import Folder
from presk.engine.program import EngineProgram, parse_program
from presk.engine.simulator import Fault, Simulator
from presk.engine.tables import Block, Job, MapFn, Op, Slot, Table, Tensor, encode, operand
from presk.support.diagnostics import UsageError

LEAST = Fraction(1, 2**126)


def exact_product(a, b, hard):
    product = Fraction(float(a)) * Fraction(float(b))
    exponent = max(e for e in range(-260, 0) if Fraction(2) ** e <= product)
    step = Fraction(2) ** ((exponent if hard else max(exponent, -126)) - 23)
    rounded = round(product / step) * step
    return float(rounded) if rounded >= LEAST else 0.0


@pytest.mark.parametrize("hard", [False, True])
def test_products_at_the_edge_of_the_subnormals(hard):
    factors = fp.floats(0x3F7FFFF8 + np.arange(10)), fp.floats(0x00800000 + np.arange(4))
    for a, b in itertools.product(*factors):
        assert fp.mul(a, b, hard) == exact_product(a, b, hard)
    assert fp.bits_of(fp.mul(fp.floats(0x3F7FFFFF), fp.floats(1 << 23), hard)) == (not hard) << 23
    assert fp.bits_of(fp.mul(fp.F32(-np.inf), fp.floats(1), hard)) == fp.NAN | fp.SIGN * hard


def test_exp():
    x = np.linspace(-87, 88, 50001, dtype=np.float32)
    assert np.abs(fp.exp(x) / np.exp(x.astype(float)) - 1).max() <= 2.5e-7
    assert fp.exp(np.float32([-87.01, 88.01, 0])).tolist() == [0, np.inf, 1]


def test_a_sum_goes_by_lanes_and_then_by_neighbours():
    def total(small):
        x = np.zeros(33, np.float32)
        x[0], x[small] = 2**24, 1
        return fp.lane_sum(x) - 2**24

    assert [total(small) for small in ([2, 3], [1, 17], [16, 32], [1, 2])] == [2, 2, 0, 0]


def test_the_greedy_beat_has_the_first_largest():
    def index(*values):
        return fp.bits_of(fp.greedy_beat(np.float32(values)))[0]

    assert [index(np.nan, 1, 3, 3), index(np.nan, -np.inf), index(np.nan, np.nan)] == [2, 1, 0]


@pytest.mark.parametrize(("largest", "step"), [(127, 1), (127.01, 2), (63.5, 0.5), (0, 2**-106)])
def test_the_scale_of_activations_is_the_least_power_of_two(largest, step):
    x = np.float32([largest, 2.5 * step * bool(largest), *[0] * 30])
    (codes, steps), (_, finer) = fp.quantize(x, False), fp.quantize(x, True)
    assert (steps[0], finer[0], codes[0, 1]) == (step, step / 256, 2 * bool(largest))


def test_the_bytes_of_a_tile():
    codes, scales = np.zeros((20, 100), np.int8), np.zeros((20, 4), np.float16)
    codes[19, 97], scales[19, 3] = -3, 1
    for format, lines, place, byte in ((1, 17, 64 + 3 * 64 + 33, 253), (2, 9, 64 + 96 + 16, 0xD0)):
        groups = layout.pack_codes(codes, scales, format)
        tile = groups[1, lines:].reshape(-1)
        assert groups.shape == (2, 2 * lines, 64) and np.count_nonzero(groups) == 2
        assert (tile[place], tile.view("<f2")[2 * 3 + 1]) == (byte, 1)


def test_a_logical_line_lies_by_granules():
    config = layout.Config((99,) * 4, space=10, base=7, granule_log2=1)
    assert np.transpose(config.place(np.array([10, 13, 19]))).tolist() == [[0, 7], [1, 8], [0, 10]]


def corner_program(hard, knobs, random):
    """Its embedding is two rows of 72 values, and its logits are the results of every job."""
    a, b = operand(0), operand(0, 5)
    jobs = [Job(Op.MAP, fn, 0, a, b, 72, period=80) for fn in MapFn if fn != MapFn.SWAP]
    jobs += [Job(Op.MAP, MapFn.DIV, 0, a, b, 72, imm=0x40400000, period=p) for p in (0, 1, 32)]
    jobs += [Job(Op.REDUCE, fn, 0, a, b, n) for fn in range(4) for n in (3, 72)]
    jobs += [Job(Op.MATVEC, fn, 0, a, entry=entry) for entry in range(3) for fn in range(3)]
    for entry in range(2):
        jobs += [Job(Op.APPEND, 0, 0, a, b, entry=entry)]
        jobs += [Job(Op.ATTEND, 0, 0, b, 0, 4, entry, 0x3E800000)]
    # A Matvec that adds does so to the result before it.
    places = [n - (job[:2] == (Op.MATVEC, 1)) for n, job in enumerate(jobs)]
    jobs = [job._replace(dst=operand(1, 5 * place)) for job, place in zip(jobs, places)]
    scales = random.integers(0, 0x7C00, (20, 3), np.uint16).view("<f2")
    packed = [layout.pack_floats(random_floats(random, 20 * 72, 3).reshape(20, 72))]
    for format, top in ((1, 128), (2, 8)):
        packed.append(layout.pack_codes(random.integers(-top, top, (20, 72)), scales, format))
    image = np.concatenate([*(p.reshape(-1, 64) for p in packed), np.zeros((64, 64), np.uint8)])
    lines, size = np.cumsum([0, *(p.size // 64 for p in packed)]).tolist(), 5 * len(jobs)
    tables = {
        Table.JOBS: encode(jobs),
        Table.SLOTS: encode(slots := [Slot(0, 10), Slot(10, size)]),
        Table.TENSORS: encode(Tensor(format, lines[format], 20, 72) for format in range(3)),
        Table.VECTORS: b"",
        Table.BLOCKS: encode([Block(0, 2, 16, 0, 3), Block(16, 1, 16, 1, 2)]),
    }
    sizes = knobs, 0, lines[-1], 0, len(jobs), *slots, 0, 160, 16 * size, 3, 0, 64, 1, 64
    program = EngineProgram(*sizes, (len(image),), 10 + size)
    build = replace(load_build("small"), fp="hard" if hard else "soft", table_entries=64)
    return Folder(program, build, tables, [image], np.zeros(0))


@pytest.mark.parametrize(
    ("hard", "knobs", "cpu"), [(False, 12, ""), (True, 8, ""), (False, 8, "portable")]
)
def test_the_emulation_has_the_simulators_bits_in_every_corner(monkeypatch, hard, knobs, cpu):
    if cpu:
        monkeypatch.setenv("PRESK_CPU", cpu)
    random = np.random.default_rng(knobs + hard)
    folder = corner_program(hard, knobs, random)
    rows = np.stack([random_floats(random, 160, kind) for kind in (0, 1, 2, 1, 3, 3, 0, 0, 1)])
    rows[4, 80:], rows[3] = random_floats(random, 80, 4), rows[3] * np.float32(2**-110)
    rows[5, :24], rows[5, 80:104] = fp.floats(np.tile(CORNERS[3:6], 8)), fp.floats(CORNERS[13])
    rows[8, 0] = np.inf
    folder = replace(folder, embedding=rows)
    host, emulator = Host(folder, Simulator(folder.build)), Emulator(folder, threads=2)
    simulated = np.concatenate([host.step([n], n)[0] for n in range(8)])
    np.testing.assert_array_equal(fp.bits_of(emulator.run(range(8))), fp.bits_of(simulated))
    for run in (lambda: host.step([8], 8), lambda: emulator.run([0, 8])):
        with pytest.raises(Fault, match="job word 23: a value to quantize is not finite"):
            run()


def test_a_description_has_21_fields_and_reads_back_in_any_order():
    slots = Slot(0, 2), Slot(4, 1)
    sizes = 8, 0, 9, 0, 7, *slots, 45, 32, 45, 3, 5, 6, 4, 64, (10, 11), 20
    program = EngineProgram(*sizes, "presk1/2", True, 2, "hard")
    lines = program.to_text().splitlines()
    assert len(lines) == 21 and lines[15:17] == ["channels 10 11", "store 20"]
    assert lines[17:] == ["streaming presk1/2", "greedy 1", "contexts 2", "fp hard"]
    assert parse_program("\r\n".join(reversed(lines))) == program


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows = 4\n", "", "the key `rows` is missing"),
        ("latency", "delay", "unknown key `delay`"),
        ("channels = 1", "channels = 3", "`channels` is a power of two, not 3"),
        ("slow = 16", "slow = 1.5", "`slow` is a whole number from 1 to 16, not 1.5"),
        ('"soft"', '"dsp"', '`fp` is "soft" or "hard", not \'dsp\''),
        ("version = 1", "version = 2", "its version is 2, and this presk reads 1"),
        ("contexts = 1", "contexts 1", "at line 6"),
    ],
)
def test_a_bad_build(old, new, message):
    with pytest.raises(UsageError, match=f"^B.toml: .*{message}"):
        parse_build(load_build("small").to_toml().replace(old, new), "B.toml")
