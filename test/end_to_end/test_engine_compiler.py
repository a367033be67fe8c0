"""Decoders compiled for the engine: the simulator against the reference interpreter."""

import json
from dataclasses import replace

import numpy as np
import pytest
from engine_models import GPT2, HYBRID, LLAMA, Decoder, mistral, simulated

from presk.driver.engine import EngineOptions, compile_engine
from presk.engine.decoding import Host, generate
from presk.engine.emulation import Emulator
from presk.engine.report import Report
from presk.engine.simulator import Simulator
from presk.engine.tables import Block, Job, Op, Table, Tensor, decode
from presk.numerics.quantizers import dequantized, round_to_nearest
from presk.numerics.rewrites import ROTATION
from presk.runtime.codes import Rounded, write_codes
from presk.support.diagnostics import PreskError
from presk.targets.engine import describe
from presk.tune.folding import hadamard

IDS = [3, 44, 0, 9, 21]
F32 = {"default": "f32", "order": {"kind": "standard"}, "fma": True}
ODD = replace(LLAMA, consts=LLAMA.consts | {"D": 21, "H": 2, "KV": 1, "HD": 10, "LAYERS": 1})

TEMPLATE = """
import "std/nn" as nn
dim B
dim T <= 16
module M {{
  param e : ℝ[vocab: 45, d: 32]  init = zeros
  param w : ℝ[d: 32, out: 32]  init = zeros
  param g : ℝ[d: 32]  init = ones
  param head : ℝ[32, vocab: 45]  init = zeros
  fn apply(ids : idx[45][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 45] =
    let x = embed(e, ids)
    let y = as_row(x · w)
    let (q, k, v) = (heads(x), heads(y), heads(x * g))
    let s = nn.scores(q, k)
    let mask = causal_mask(seq: T)
    as_row({}) · head
}}
fn as_row(x : ℝ[batch: B, seq: T, 32]) -> ℝ[batch: B, seq: T, d: 32] = x
fn heads(x : ℝ[batch: B, seq: T, d: 32]) -> ℝ[batch: B, seq: T, head: 2, hd: 16] =
  split(axis d, head: 2, hd: 16, x)
fn eighths(x : ℝ[batch: B, seq: T, d: 32]) -> ℝ[batch: B, seq: T, head: 4, hd: 8] =
  split(axis d, head: 4, hd: 8, x)
fn join(x : ℝ[batch: B, seq: T, head: 2, hd: 16]) -> ℝ[batch: B, seq: T, d: 32] =
  merge(axis head, axis hd, x)
fn forward(θ : params M, ids : idx[45][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 45] =
  M.apply(θ, ids)
"""


@pytest.fixture(autouse=True)
def _verify_only_the_families(request, monkeypatch):
    """Verifying after each pass takes a third of the time."""
    if "name" not in request.fixturenames:
        monkeypatch.setenv("PRESK_VERIFY", "0")


def spelled(tmp_path, expression):
    (path := tmp_path / "lm.psk").write_text(TEMPLATE.format(expression), "utf-8")
    return Decoder(path)


def same_bits(first, second):
    return np.array_equal(first.view(np.uint32), second.view(np.uint32))


def jobs_of(folder):
    return decode(Job, folder.tables[Table.JOBS])


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "hybrid", "odd", pytest.param("mistral", marks=pytest.mark.slow)]
)
def test_a_decoder_in_f32_has_the_reference_logits(name):
    decoder = {"gpt2": GPT2, "llama": LLAMA, "hybrid": HYBRID, "odd": ODD}.get(name) or mistral(3)
    weights = decoder.weights()
    folder = decoder.folder(weights, 8)
    logits = simulated(folder, IDS)
    np.testing.assert_allclose(logits, decoder.exact(weights, IDS), atol=3e-5)
    assert same_bits(Emulator(folder, threads=2).run(IDS), logits)
    assert folder.program.ring_rows == (3 if name == "mistral" else 8)
    if name in ("gpt2", "llama", "mistral"):
        assert len(decode(Tensor, folder.tables[Table.TENSORS])) == 2 * (6 + (name != "gpt2")) + 1


@pytest.mark.parametrize(
    "expression",
    [
        "erf(y) + abs(x) - min(x, y) * max(y, g) + real(2) / (exp(-y) + real(1)) + tanh(y - g)",
        "join(softmax(axis hd, k)) + (g * x - sum(axis d, x * y)) * max(axis d, y)",
        "concat(axis d, y[d: 5..32], -x[d: 0..5]) + concat(axis d, g[d: 0..16] * x[d: 16..32], y[d: 0..16])",  # noqa: E501
        "x + y + (x + as_row(y · w)) + x * real(positions(seq: T))",
        "join(k * cos(real(positions(hd: 16))) + concat(axis hd, -k[hd: 8..16], k[hd: 0..8]) * v)",
        "join(nn.attend(s / real(3), v, mask) + nn.attention(k, q, q, causal_mask(seq: T, window: 2)))",  # noqa: E501
        "merge(axis head, axis hd, eighths(x) + real(1) / sum(axis hd, exp(eighths(y))))",
        "join(sum(axis head, q * k) * ein[batch, seq, head, hd](q * mean(axis hd, v)))",
    ],
)
def test_spellings(tmp_path, expression):
    decoder = spelled(tmp_path, expression)
    weights = decoder.weights()
    exact = decoder.exact(weights, IDS[:4])
    logits = simulated(decoder.folder(weights, 4), IDS[:4])
    np.testing.assert_allclose(logits, exact, atol=2e-6 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("expression", "culprit", "why"),
    [
        ("x + log(y)", "log(y)", "it has no `log`"),
        ("x + join(nn.attend(tanh(s), v, mask))", "tanh(s)", "can be read only by attention"),
        ("x + cumsum(axis seq, y)", "cumsum(axis seq, y)", "kept from step to step"),
        ("x + real(argmax(y))", "argmax(y)", "only choose the token"),
        ("x + real(ids)", "real(ids)", "only be looked up"),
        ("x + mean(axis seq, y)", "mean(axis seq, y)", "cannot derive a cache"),
    ],
)
def test_what_it_cannot_run_is_refused_at_its_source(tmp_path, expression, culprit, why):
    decoder = spelled(tmp_path, expression)
    with pytest.raises(PreskError, match=why) as refusal:
        compile_engine(decoder.compilation(chip="engine"), EngineOptions())
    span = refusal.value.diagnostics[0].labels[0].span
    assert decoder.path.read_bytes()[span.start : span.end].decode() == culprit


def test_a_shift_that_does_not_cancel_is_no_softmax(tmp_path):
    def attention(above, below):
        above, below = (f"where(mask, exp({scores}), real(0))" for scores in (above, below))
        mixed = f"ein[batch, seq, head, hd](({above} / sum(axis seq2, {below})) * nn.as_keys(v))"
        (folder := tmp_path / str(len(above))).mkdir()
        compilation = spelled(folder, f"join({mixed})").compilation(chip="engine")
        return compile_engine(compilation, EngineOptions())

    shifted = "s - max(axis seq2, s, where = mask)"
    assert "engine.attend" in str(attention(shifted, shifted))
    with pytest.raises(PreskError, match="can be read only by attention"):
        attention("s", shifted)


def test_a_refusal_in_the_library_shows_the_programs_own_call(tmp_path):
    decoder = spelled(tmp_path, "x + nn.softplus(y)")
    with pytest.raises(PreskError, match="the engine cannot run this") as refusal:
        compile_engine(decoder.compilation(chip="engine"), EngineOptions())
    inside, call = (label.span for label in refusal.value.diagnostics[0].labels)
    assert inside.file.endswith("nn.psk")
    assert decoder.path.read_bytes()[call.start : call.end] == b"nn.softplus(y)"


def test_integer_weights_are_those_that_the_realization_states():
    """Against the reference on the weights that the codes stand for."""
    prefix, weights = "θ.blocks.", LLAMA.weights()
    grouped = {"over": -2, "group": 32, "activations": 16}
    quant = {
        "blocks.mlp.up.w": {"bits": [[1, 3], [1, 6]], **grouped},
        "blocks.mlp.down.w": {"bits": 4, **grouped, "group": 64},
        "blocks.attention.out.w": {"bits": 4, "over": -2},
        "blocks.attention.key.w": {"bits": 8, "over": -1},
        "embedding": {"bits": 8, **grouped, "over": -1},
    }
    rounded = {
        "mlp.up.w": lambda w: np.stack(
            [round_to_nearest(layer, bits, 32, 0).values() for layer, bits in zip(w, (3, 6))]
        ),
        "mlp.down.w": lambda w: round_to_nearest(w, 4, 64, 1).values(),
        "attention.out.w": lambda w: dequantized(w, 4, "absmax", 1),
        "attention.key.w": lambda w: dequantized(w, 8, "absmax", 2),
        "mlp.gate.w": lambda w: w.astype(np.float16).astype(np.float32),
    }
    meant = weights | {prefix + name: how(weights[prefix + name]) for name, how in rounded.items()}
    meant["θ.embedding"] = round_to_nearest(weights["θ.embedding"], 8, 32, 1).values()
    record = F32 | {"quant": quant, "params": {"blocks.mlp.gate.w": "f16"}, "cache": "f16"}
    folder = LLAMA.folder(weights, 8, "engine:card", json.dumps(record))
    logits = simulated(folder, IDS)
    np.testing.assert_allclose(logits, LLAMA.exact(meant, IDS), atol=4e-3)
    assert np.abs(logits - LLAMA.exact(weights, IDS)).max() > 0.1
    formats = [tensor.format for tensor in decode(Tensor, folder.tables[Table.TENSORS])]
    assert (formats.count(1), formats.count(2)) == (2, 5)
    assert {block.format for block in decode(Block, folder.tables[Table.BLOCKS])} == {1}
    assert same_bits(Emulator(folder).run(IDS), logits)


def test_a_rotated_input_takes_butterflies(tmp_path):
    decoder, rotation = spelled(tmp_path, "y"), hadamard(32)
    weights = decoder.weights()
    codes = round_to_nearest(rotation @ weights["θ.w"] / 32, 8, 32, 0)
    tensors = {"θ.w": Rounded(codes, ((32, 8),)), f"θ.w{ROTATION}": rotation}
    file = write_codes(tmp_path / "codes", tensors, {"θ.w": weights["θ.w"]})
    record = F32 | {
        "rewrites": [{"weights": ["θ.w"], "rotate": 32}],
        "quant": {"θ.w": {"bits": 8, "over": -2, "group": 32, "activations": 16}},
        "codes": {"file": file.path, "sha256": file.sha256},
    }
    folder = decoder.folder(weights, 8, realize=json.dumps(record))
    meant = weights | {"θ.w": rotation @ codes.values()}
    np.testing.assert_allclose(simulated(folder, IDS), decoder.exact(meant, IDS), atol=1e-4)
    assert [job.op for job in jobs_of(folder)].count(Op.MATVEC) == 2


@pytest.mark.slow
def test_no_size_of_a_build_and_no_other_sequence_changes_a_bit(tmp_path):
    decoder, build = mistral(4), tmp_path / "b.toml"
    weights = decoder.weights()
    alone = decoder.folder(weights, 12, quantize="int8")
    exact = decoder.exact(weights, IDS)
    np.testing.assert_allclose(simulated(alone, IDS), exact, atol=0.03 * np.abs(exact).max())
    build.write_text(replace(alone.build, channels=2, contexts=2).to_toml())
    many = decoder.folder(weights, 12, f"engine:{build}", quantize="int8", sequences=4, greedy=True)
    prompts = [[1, 2, 3], [4], [5, 6]]
    together = generate(Host(many, Simulator(many.build)), prompts, 6).tokens
    for prompt, tokens in zip(prompts, together):
        logits = Emulator(alone).run(tokens[:-1])
        assert tokens[len(prompt) :] == logits[len(prompt) - 1 :].argmax(axis=1).tolist()
    assert (jobs_of(many)[-1].op, jobs_of(many)[-1].fn, many.program.logits.beats) == (
        Op.MATVEC,
        2,
        1,
    )
    assert same_bits(Emulator(many).run(IDS), simulated(many, IDS))


@pytest.mark.slow
def test_a_long_context_needs_only_a_ring_of_its_window():
    module = compile_engine(
        mistral(9).compilation(dims=(("T", 100000),), chip="engine"), EngineOptions()
    )
    program, _ = describe(module)
    assert (program.ctx, program.ring_rows) == (100000, 9)


LLAMA_7B = {"VOCAB": 32000, "LAYERS": 32, "D": 4096, "H": 32, "KV": 32, "HD": 128, "HIDDEN": 11008}


@pytest.mark.parametrize(
    ("decoder", "format", "least"),
    [
        (replace(GPT2, consts={}), "int8", 0.85),
        pytest.param(replace(LLAMA, consts=LLAMA_7B), "int4", 0.94, marks=pytest.mark.slow),
    ],
    ids=["gpt2", "llama-2-7b"],
)
def test_modelled_share_of_bandwidth_on_card(decoder, format, least):
    compilation = decoder.compilation(dims=(("T", 1024),), chip="engine:card")
    module = compile_engine(compilation, EngineOptions(quantize=format))
    program, tables = describe(module)
    report = Report(program, module.body.block.last_op.target, tables, 512)
    assert least <= report.total["bandwidth_share"] < 1
