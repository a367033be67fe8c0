"""`presk serve` on programs with an `inference serve` block, against a loop in NumPy."""

import json
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import presk
from presk.support import keys

SOURCE = """
const V = 11
dim B
dim T <= 12

module Model {{
  param table : ℝ[V, c: 4]
  param place : ℝ[seq: {places}, c: 4]
  param head : ℝ[4, vocab: V]
  fn apply(ids : idx[V][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: V] =
    let x = embed(table, ids) + place[seq: 0..T]
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * x) / real(4){mask})
    (x + ein[batch, seq, c](p * x)) · head
}}

fn draw(θ : params Model, k : key, ids : idx[V][batch: B, seq: T], temperature : f64 = 1.5)
    -> idx[V][batch: B] uses Rand =
  sample(k, Model.apply(θ, ids)[seq: -1] / real(temperature))

fn least(θ : params Model, ids : idx[V][batch: B, seq: T]) -> idx[V][batch: B] =
  argmax(-Model.apply(θ, ids))[seq: -1]

fn broken(θ : params Model, ids : idx[V][batch: B, seq: T]) -> idx[V][batch: B] =
  argmax(log(Model.apply(θ, ids)[seq: -1]))

inference serve {{
  model = Model
  weights = "{weights}"
  {clause}
}}
"""
CAUSAL = ", where = causal_mask(seq: T)"


class Program:
    def __init__(self, cli, folder, window=None, mask=CAUSAL, clause="", weights="w.safetensors"):
        self.cli, self.path, self.window, self.mask = cli, folder / "lm.psk", window, mask
        places = "T" if window else "12"
        text = SOURCE.format(places=places, mask=mask, clause=clause, weights=weights)
        self.path.write_text(text, "utf-8")
        shapes = {"table": (11, 4), "place": (window or 12, 4), "head": (4, 11)}
        random = np.random.default_rng(0)
        self.weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
        save_file(self.weights, folder / "w.safetensors")

    def serve(self, *flags, prompt="1 2 3"):
        return self.cli("serve", self.path, "--prompt", prompt, *flags)

    def report(self, *flags, prompt="1 2 3"):
        outcome = self.serve("--json", *flags, prompt=prompt)
        assert outcome.code == 0, outcome.err
        return {**json.loads(outcome.out), "notes": outcome.err}

    def logits(self, context):
        ids = context[-(self.window or 12) :]
        x = self.weights["table"][ids] + self.weights["place"][: len(ids)]
        p = np.exp(x @ x[-1] / 4)
        return (x[-1] + p @ x / p.sum()) @ self.weights["head"]

    def expected(self, count, temperature=1.5, seed=0, prompt=(1, 2, 3), sign=1, top=11):
        context = list(prompt)
        for n in range(1, count + 1):
            logits = sign * self.logits(context)
            if temperature == 0:
                context.append(int(logits.argmax()))
                continue
            p = np.exp(logits / temperature) * (logits >= np.sort(logits)[-top])
            (u,) = keys.uniforms(keys.child(keys.key(seed), n), 1)
            context.append(int(np.searchsorted(np.cumsum(p / p.sum()), u, side="right")))
        return context[len(prompt) :]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One for each variant of the program, so that tests share what is compiled."""
    return tmp_path_factory.mktemp("programs")


@pytest.fixture
def program(cli, folders):
    def make(**variant):
        folder = folders / f"{zlib.crc32(repr(variant).encode()):x}"
        folder.mkdir(exist_ok=True)
        return Program(cli, folder, **variant)

    return make


@pytest.mark.parametrize("how", [(), ("--no-cache",), ("--backend", "interp")])
def test_tokens_are_drawn_from_the_seed(program, how):
    lm = program()
    report = lm.report("--tokens", 10, "--seed", 5, *how)
    assert report["generated"] == lm.expected(10, seed=5)
    assert len(set(report["generated"])) > 2
    assert (report["cached"], report["greedy"], report["window"]) == (not how, False, None)
    assert (report["model"], report["vocab"], report["notes"]) == ("Model", 11, "")


def test_a_new_temperature_or_prompt_compiles_nothing(program):
    lm = program()
    lm.report("--tokens", 1)
    report = lm.report("--tokens", 6, "--temperature", 3, prompt="4")
    assert report["generated"] == lm.expected(6, 3, prompt=[4])
    assert report["compilations"] == 0


def test_temperature_0_is_greedy_and_ids_are_printed_on_one_line(program):
    lm = program()
    outcome = lm.serve("--tokens", 5, "--temperature", 0)
    assert outcome.out == " ".join(map(str, lm.expected(5, 0))) + "\n"
    assert "prompt of 3 tokens, 5 generated, greedy, whole context" in outcome.err


def test_top_k_narrows_the_programs_own_draw(program):
    lm = program()
    generated = lm.report("--tokens", 10, "--temperature", 9, "--top-k", 2)["generated"]
    assert generated == lm.expected(10, 9, top=2) != lm.expected(10, 9)


POSITIVE = """
from xdsl.passes import ModulePass
from presk.plugin import MapOp, Universe, replace

class Positive(ModulePass):
    name = "positive"
    def apply(self, ctx, op):
        for each in list(op.walk()):
            if isinstance(each, MapOp) and each.function.data == "neg":
                replace(each, each.operands)

UNIVERSE = Universe(all_passes={"positive": lambda: Positive})
"""


@pytest.mark.parametrize("how", [(), ("--backend", "interp")])
def test_an_inserted_pass_changes_what_is_served(program, tmp_path, how):
    (plugin := tmp_path / "positive.py").write_text(POSITIVE)
    flags = ("--load", plugin, "--insert-pass", "after=presk-to-core:positive", *how)
    lm = program()
    served = lm.report("--entry", "least", "--tokens", 4, *flags)["generated"]
    assert served == lm.expected(4, temperature=0) != lm.expected(4, temperature=0, sign=-1)


def test_another_entry_without_a_key(program):
    lm = program()
    report = lm.report("--tokens", 4, "--entry", "least")
    assert report["generated"] == lm.expected(4, 0, sign=-1) and report["cached"]


@pytest.mark.parametrize("how", [(), ("--no-cache",), ("--backend", "interp")])
def test_a_window_takes_a_shorter_prompt_and_then_slides(program, how):
    lm = program(window=5)
    report = lm.report("--tokens", 20, *how)
    assert report["generated"] == lm.expected(20)
    assert (report["window"], report["cached"]) == (5, not how)
    assert report["notes"].count("the window of 5 tokens will fill") == (not how)


def test_a_window_sees_the_end_of_a_longer_prompt(program):
    lm, prompt = program(window=5), [1, 2, 3, 4, 5, 6, 7]
    report = lm.report("--tokens", 4, "--dim", "T=5", prompt=" ".join(map(str, prompt)))
    assert report["generated"] == lm.expected(4, prompt=prompt)
    assert not report["cached"] and "the window of 5 tokens is full" in report["notes"]


def test_a_window_that_never_overflows_needs_no_note(program):
    report = program(window=5).report("--tokens", 3)
    assert report["cached"] and report["notes"] == ""


STACKED = """
dim B
dim T
dim V
type Rows = ℝ[batch: B, seq: T, c: 4]

module Block {
  param w : ℝ[4, c: 4]  init = xavier_uniform
  fn apply(both : (Rows, key)) -> (Rows, key) uses Rand =
    let (x, k) = both
    let (mine, rest) = split_key(k)
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * x), where = causal_mask(seq: T))
    (x + dropout(0.1, mine, ein[batch, seq, c](p * (x · w))), rest)
  fn last(x : ℝ[batch: B, c: 4]) -> ℝ[batch: B, c: 4] = tanh(x · w)
}

module Model {
  param table : ℝ[v: V, c: 4]  init = normal(std = 1.0)
  use blocks : stack{2}(Block)
  fn apply(k : key, ids : idx[V][batch: B, seq: T + 1]) -> ℝ[batch: B, v: V] uses Rand =
    let (h, unused) = blocks.apply((embed(table, ids), k))
    ein[batch, v](blocks.last(h[seq: -1]) * table)
}

fn draw(θ : params Model, k : key, ids : idx[V][batch: B, seq: T + 1], n : nat = 2)
    -> idx[V][batch: B] uses Rand =
  let (first, second) = split_key(k)
  sample(first, Model.apply(θ, second, ids) / real(n))

inference serve {
  model = Model
  weights = "saved"
  cache = kv_cache(axis seq)
}
"""

FLAT = """
dim B
dim T
module Model {
  param table : ℝ[9, c: 4]  init = normal(std = 1.0)
  param w : ℝ[4 * T, 9]  init = xavier_uniform
}
fn pick(θ : params Model, ids : idx[9][batch: B, seq: T]) -> idx[9][batch: B] =
  argmax(merge(axis seq, axis c, embed(θ.table, ids)) · θ.w)
inference serve {
  model = Model
  weights = "saved"
}
"""


def initialized(cli, folder, source, *dims):
    (path := folder / "lm.psk").write_text(source, "utf-8")
    flags = [flag for dim in ("B=1", "T=3", *dims) for flag in ("--dim", dim)]
    saved = cli("run", path, "--entry", "Model.init", *flags, "--out", folder / "saved.psk.d")
    assert saved.code == 0, saved.err
    return lambda *flags: cli("serve", path, "--tokens", 8, *flags)


def test_a_stack_that_carries_a_dropout_key_is_cached(cli, tmp_path):
    serve = initialized(cli, tmp_path, STACKED, "V=9")
    report = json.loads(serve("--prompt", "1 2", "--json").out)
    assert report["cached"] and report["vocab"] == 9 and len(set(report["generated"])) > 2
    exact = serve("--prompt", "1 2", "--backend", "interp")
    assert report["generated"] == list(map(int, exact.out.split()))


def test_a_model_that_flattens_its_window_needs_all_of_it(cli, tmp_path):
    serve = initialized(cli, tmp_path, FLAT)
    assert len((tokens := serve("--prompt", "1 2 3").out).split()) == 8
    assert tokens == serve("--prompt", "8 1 2 3", "--backend", "interp").out
    short = serve("--prompt", "1 2")
    assert short.code == 1 and "reads exactly 3 at once" in short.err


def test_a_function_that_is_not_causal_is_recomputed_with_a_note(program):
    lm = program(mask="")
    report = lm.report("--tokens", 6)
    assert report["generated"] == lm.expected(6) and not report["cached"]
    assert "recomputing the context for each token" in report["notes"]
    assert "lm.psk:12:13" in report["notes"]


def test_a_cache_clause_makes_that_an_error_unless_a_flag_overrides_it(program):
    lm = program(mask="", clause="cache = kv_cache(axis seq)")
    outcome = lm.serve("--tokens", 2)
    assert outcome.code == 1 and "[E7001]" in outcome.err and "lm.psk:12:13" in outcome.err
    assert lm.report("--tokens", 2, "--no-cache")["generated"] == lm.expected(2)


@pytest.mark.parametrize(
    ("clause", "note"),
    [
        ("target = gpu(sm_90)", "running on this machine's CPU"),
        ("precision = budget(abs_error = 1e-2)", "running in f32"),
        ("batching = static(batch = 4)", "the batch is 1"),
    ],
)
def test_a_clause_that_cannot_be_honoured_says_what_is_done(program, monkeypatch, clause, note):
    monkeypatch.delenv("PRESK_CPU", raising=False)
    lm = program(clause=clause)
    report = lm.report("--tokens", 2)
    assert report["generated"] == lm.expected(2)
    assert clause in report["notes"] and note in report["notes"]


def test_scores_that_are_not_finite_stop_it_at_their_source(program):
    outcome = program().serve("--entry", "broken", "--tokens", 2)
    assert outcome.code == 1 and "inf or nan" in outcome.err and "lm.psk:24:10" in outcome.err


@pytest.mark.parametrize(
    ("variant", "flags", "code", "message"),
    [
        ({}, ("--tokens", 11), 1, "the context of 12"),
        ({}, ("--dim", "Q=1"), 1, "no dimension `Q`"),
        ({}, ("--entry", "Model.apply"), 1, "no generation function"),
        ({}, ("--entry", "least", "--top-p", 0.5), 2, "--top-p needs"),
        ({"window": 5}, ("--dim", "T=4"), 1, "[E9005]"),
        ({"weights": "absent"}, (), 2, "absent.psk.d"),
    ],
)
def test_what_cannot_be_served_is_named(program, variant, flags, code, message):
    outcome = program(**variant).serve(*flags)
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err


def test_a_program_without_the_block_is_a_usage_error(cli, tmp_path):
    (tmp_path / "f.psk").write_text("fn f(x : ℝ[]) -> ℝ[] = x", "utf-8")
    outcome = cli("serve", tmp_path / "f.psk", "--prompt", "1")
    assert outcome.code == 2 and "no `inference serve` block" in outcome.err


def test_streams_of_one_model_keep_their_own_temperatures_past_the_window(program):
    lm = program(window=5)
    model, temperatures = presk.load(lm.path), (9, 0, 0.5)
    with pytest.warns(UserWarning, match="will fill"):
        streams = [model.stream([1, 2, 3], tokens=12, temperature=t) for t in temperatures]
    assert list(map(list, streams)) == [lm.expected(12, t) for t in temperatures]


def test_a_realization_holds_with_and_without_the_cache(cli, tmp_path):
    program, file = Program(cli, tmp_path, window=6), tmp_path / "r.json"
    quant = {name: {"bits": 4, "over": 0} for name in ("place", "head")}
    file.write_text(json.dumps({"default": "f64", "order": {"kind": "standard"}, "quant": quant}))
    exact = program.expected(60, temperature=4)
    for name in quant:
        scales = (np.abs(program.weights[name]).max(0) / 7).astype(np.float32)
        program.weights[name] = np.rint(program.weights[name] / scales).astype("f4") * scales
    assert (expected := program.expected(60, temperature=4)) != exact
    for flags in ((), ("--no-cache",), ("--backend", "interp")):
        found = program.report("--tokens=60", "--temperature=4", f"--realize=@{file}", *flags)
        assert found["generated"] == expected
