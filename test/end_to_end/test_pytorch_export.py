"""`presk export --target pytorch`: the code is run, and compared with the reference interpreter."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_programs import CONTROL_FROM, ENTRY, generate
from torch_exports import importing, run_conformance

import presk
from presk import frontend
from presk.dialects.core import CORE
from presk.dialects.core.base import TensorOp
from presk.numerics.scalars import SCALARS
from presk.targets.torch import operations
from presk.targets.torch.names import MODULE_ATTRIBUTES


@pytest.fixture
def export(cli, tmp_path):
    def run(text, *flags, name="net.psk", code=0):
        (tmp_path / name).write_text(text, "utf-8")
        done = cli("export", tmp_path / name, "--target", "pytorch", "-o", tmp_path / "out", *flags)
        assert done.code == code, done.err
        return done.err if code else tmp_path / "out"

    return run


def dims(**given):
    return [word for name, value in given.items() for word in ("--dim", f"{name}={value}")]


@pytest.mark.parametrize("seed", [*range(16), *range(CONTROL_FROM, CONTROL_FROM + 4)])
def test_random_programs_agree_with_the_reference(export, seed):
    program = next(p for n in range(seed, 9999, 16) if "sample(" not in (p := generate(n)).source)
    flags = ["--shapes", "check"] if seed % 2 else ["--stack", "unroll"]
    folder = export(program.source, "--conformance-entry", ENTRY, *dims(**program.dims), *flags)
    assert run_conformance(folder)


CASES = {
    "ties": """
fn f(x : ℝ[n: 4]) =
  let flat = x - x
  let slopes = grad(λ (y). sum(max(y, flat) + real(2) * min(flat, y) + relu(y) + abs(y)))(flat)
  (slopes, argmax(flat), top_k(axis n, k: 2, flat), grad(λ y. max(y))(flat))""",
    "numbers": """
const N = 7
fn f(x : ℝ[2], a : nat = 3, h : f64 = 0.0) =
  let whole = (a - N) / (N - 4)
  let edges = (real(1.0 / h), log(real(0)), real(1) / real(0), real(1e200^2), sqrt(-real(1)))
  (whole, N / a, edges, x * real(18446744073709551615), -real(2)^2 * x, (x^2)^3, x^0, x^1)""",
    "trees": """
dim T
module Leaf{N : dim} { param w : ℝ[N, T] init = normal(std = 1.0)
  fn apply(x : ℝ[..., N]) -> ℝ[..., N] = x * sum(w)
  fn size() -> ℝ = real(N) + real(T) + sum(w) }
module Pair { param s : ℝ init = xavier_uniform
  use leaf : Leaf{2}
  fn apply(x : ℝ[..., 2]) -> ℝ[..., 2] = tanh(leaf.apply(x)) * s }
module Net {
  use deep : stack{2}(stack{3}(Pair))
  use none : stack{0}(Pair)
  use both : Pair ∘ Leaf{3}
  fn apply(x : ℝ[..., 2]) -> ℝ[..., 2] = none.apply(deep.apply(x))
  fn own() -> ℝ = total(θ) }
fn total(θ : params Net) -> ℝ = sum(θ.deep.leaf.w) + sum(θ.none.s) + sum(θ.both._1.w)
fn sized{N : dim}(m : Leaf{N}, θ : params m) -> ℝ = m.size(θ)
fn f(θ : params Net, x : ℝ[2]) =
  let slopes = grad(λ t. sum(Net.apply(t, x)))(θ)
  (Net.own(θ), θ.deep.s, θ.deep.leaf, Pair.apply(θ.both._0, x), slopes)""",
    "functions": """
fn square(x) = x * x
fn twice(g, x) = g(g(x))
fn scaled(x : ℝ[..., n: 2], by : f64 = 2.0, shift : ℝ = sum(x)) -> ℝ[..., n: 2] =
  x * real(by) + shift
fn ramp{N : dim}() -> ℝ[n: N] = real(positions(n: N))
fn hot{V : dim}(i : idx[V][n: 2]) -> ℝ[n: 2, V] = one_hot(i)
fn add(x : ℝ[n: 2], y : ℝ[n: 2]) -> ℝ[n: 2] = x + y
fn f(x : ℝ[n: 2], m : ℝ[a: 3, n: 2], i : idx[5][n: 2], k : key) =
  let c = real(3)
  let g = λ y. y * c
  let c = real(4)
  let mixed = grad(λ p. sum(x))((x, x))
  (square(x), square(m), square(3), twice(g, x), c, scaled(m), add(x, ramp()), hot(i), mixed, k)""",
    "loops": """
dim T
fn f(x : ℝ[b: 2, seq: T, c: 3], y : ℝ[seq: T], z : ℝ[n: 4]) =
  let start = zeros(b: 2, c: 3)
  let ahead = scan(axis seq, start, (x, y), λ (h, u, v). (tanh(h + u * v), (h, v)))
  let back = scan_back(axis seq, start, x, λ (h, u). (h * u + u, h))
  let swept = loop(i: 4, z, λ (s, i). update(axis n, s, next(i), s[n: i] * real(2)))
  let slopes = grad(λ t. sum(cumsum(axis n, t)^2))(z)
  (ahead, back, swept, cumsum(axis seq, x), max(axis seq, x), slopes)""",
    "masks": """
fn f(x : ℝ[seq: 5, seq2: 5], y : ℝ[seq: 5], i : idx[5][seq: 5, k: 2], j : idx[5][k: 3]) =
  let near = causal_mask(seq: 5, window: 2)
  let m = or(and(x > y, not(near)), x != x)
  let picks = (gather(axis seq2, x, i), gather(axis seq, x, j), gather(axis seq, near, j))
  let tops = (min(axis seq, x), max(axis seq2, x, where = m), top_k(axis seq, k: 2, x), min(x))
  let held = grad(λ t. sum(t * stop_grad(t)))(y)
  (where(m, x, y), any(axis seq, m), all(m), picks, tops, held,
   softmax(axis seq, x, where = near))""",
    "products": """
fn f(x : ℝ[3], v : ℝ[3], w : ℝ[3, 3]) =
  let g = λ y. (tanh(y · w), sum(y^3))
  (vjp(g)(x, (v, real(2))), jvp(g)(x, v), grad(λ y. sum(grad(λ z. sum(erf(z) * y))(y)))(x))""",
    "nans": """
fn f(x : ℝ[r: 4, n: 5]) =
  let none = x * real(0) + log(-real(1))
  let some = where(x > real(0), none, x)
  let low = where(x > real(0), none, x * real(0) + log(real(0)))
  let picks = (argmax(some), argmax(none), argmax(low), top_k(axis n, k: 3, some))
  (picks, relu(some), max(axis n, some), min(some, x), clamp(some, real(0), real(1)), some < x)""",
    "windows": """
import "std/nn" as nn
dim H
module Net {
  use conv : nn.Conv2d{2, 2, 3, 2, 1}
  use pool : nn.MaxPool2d{3, 2, 1}
  fn apply(x : ℝ[batch: 1, h: H, w: 4, c: 2]) -> ℝ = sum(pool.apply(conv.apply(x))^2) }
fn f(θ : params Net, x : ℝ[batch: 1, h: H, w: 4, c: 2]) =
  (grad(λ t. Net.apply(t, x))(θ), window(axis h, k: 2, stride: 1, dilation: 3, x))""",
}
SIZES = [("trees", {"T": 2}), ("loops", {"T": 3}), ("loops", {"T": 0}), ("windows", {"H": 7})]


@pytest.mark.parametrize(
    ("case", "sizes"), [*SIZES, *((case, {}) for case in CASES if case not in dict(SIZES))]
)
def test_each_construct_agrees_with_the_reference(export, case, sizes):
    folder = export(CASES[case], "--conformance-entry", "f", "--shapes", "check", *dims(**sizes))
    assert run_conformance(folder)


@pytest.mark.parametrize(
    ("file", "entry", "sizes"),
    [
        ("linear_algebra", "eigen", {"N": 3}),
        ("linear_algebra", "reduce_row_elimination", {"M": 3, "N": 4}),
        ("linear_algebra", "inverse", {"N": 3}),
        ("newton", "fit", {"B": 3, "D": 2}),
        ("experts", "gradient", {"B": 1, "T": 2}),
        ("state_space", "Model.apply", {"B": 1, "T": 2}),
    ],
)
@pytest.mark.slow
def test_the_examples_agree_with_the_reference(export, file, entry, sizes):
    source = (Path(__file__).parents[2] / "examples" / f"{file}.psk").read_text("utf-8")
    assert run_conformance(export(source, "--conformance-entry", entry, *dims(**sizes)))


def test_every_op_that_a_source_can_hold_has_a_rule():
    checker = "".join(p.read_text("utf-8") for p in Path(frontend.__file__).parent.glob("*.py"))
    ops = {op.name.removeprefix("core.") for op in CORE.operations if issubclass(op, TensorOp)}
    assert (
        {"sum", "window"} <= {op for op in ops if f'"{op}"' in checker} <= operations.RULES.keys()
    )
    rows = {*operations.OPERATORS, *operations.PREFIXES, *operations.FUNCTIONS}
    assert SCALARS.keys() - rows == {"normal_cdf", "normal_pdf", "erf_slope"}


NET = """
import "std/nn" as nn
const D = 4
const WIDE = 2 * D
dim B
dim T <= 16
static assert WIDE % D == 0
module Block {
  use up : nn.Linear{D, WIDE}
  use down : nn.Linear{WIDE, D}
  fn apply(x : ℝ[..., D]) -> ℝ[..., D] = x + down.apply(gelu(up.apply(x)))
}
module Net {
  param table : ℝ[9, D]  init = normal(std = 1.0)
  param place : ℝ[seq: T, D]  init = normal(std = 1.0)
  use blocks : stack{2}(Block)
  param head : ℝ[D, 9]
  fn apply(ids : idx[9][batch: B, seq: T], k : key, scale : f64 = 0.5)
      -> ℝ[batch: B, seq: T, 9] uses Rand =
    let e = nn.as_channels(embed(table, ids) + place)
    let p = softmax(axis seq2, ein[batch, seq, seq2](e * e), where = causal_mask(seq: T))
    let x = nn.unnamed(ein[batch, seq, c](p * e))
    dropout(0.5, k, blocks.apply(x)) · head * real(scale)
}
"""
NET_FLAGS = ["--conformance-entry", "Net.apply", *dims(B=2, T=3)]


def test_names_and_structure_follow_the_source(export):
    folder = export(NET, "--const", "D=6", "--shapes", "check", name="01 net.psk")
    text = (folder / "_01_net.py").read_text("utf-8")
    assert sorted(path.name for path in folder.iterdir()) == ["_01_net.py", "nn.py"]
    for line in ("from nn import *", "WIDE = 2 * D", "assert WIDE % D == 0", "# dim T <= 16"):
        assert f"\n{line}\n" in text
    assert "self.up = Linear(D, WIDE)" in text and "for layer in self.blocks:" in text
    with importing(folder) as load:
        model, ids = load("_01_net").Net(3), torch.zeros(2, 3, dtype=torch.int64)
        assert model.state_dict()["blocks.1.up.w"].shape == (6, 12)
        torch.nn.init.ones_(model.head)
        assert torch.equal(model(ids, None), model(ids, None, 0.5))
        assert not torch.equal(model(ids, None), model(ids, None, training=True))
        assert model.to("meta")(ids.to("meta"), None).shape == (2, 3, 9)
        with pytest.raises(AssertionError):
            model(ids[None].to("meta"), None)


CHECKED = """
dim T <= 4
dim S <= T
fn inner(x : ℝ[n: T], y : ℝ[m: S]) -> ℝ = sum(x) + sum(y)
fn outer{N : dim}(x : ℝ[n: N], y : ℝ[m: 2]) -> ℝ = inner(x, y)
fn rows(x : ℝ[r: 2, n: 3], keep : bool[r: 2, n: 3]) = softmax(axis n, x, where = keep)
fn slopes(x : ℝ[r: 2, n: 3], keep : bool[n: 3]) =
  grad(λ y. sum(softmax(axis r, y, where = keep)^2))(x)
"""


def test_a_bound_and_a_fully_masked_row_are_errors(export):
    with importing(export(CHECKED)) as load:
        net, x, keep = load("net"), torch.zeros(2, 3), torch.eye(2, 3).bool()
        assert net.outer(torch.ones(4), torch.ones(2)) == 6
        assert torch.equal(net.rows(x, keep), keep.float())
        assert not net.slopes(x, torch.ones(3).bool()).any()
        for words, call in {
            "`T` = 5 exceeds its bound, 4": lambda: net.outer(torch.ones(5), torch.ones(2)),
            "`S` = 2 exceeds its bound, 1": lambda: net.outer(torch.ones(1), torch.ones(2)),
            "a row that is fully masked": lambda: net.rows(x, keep & keep[0]),
            "fully masked": lambda: net.slopes(x, keep[0]),
        }.items():
            with pytest.raises(RuntimeError, match=rf"\[E7001\] .*{words}"):
                call()


EMPTY = {
    "mean(x)": "mean",
    "mean(axis n, x)": "mean",
    "argmax(x)": "argmax",
    "(mean(axis r, x), sum(x), sum(axis n, x), max(x), min(axis n, x), ein[r](x * y))": None,
    "(softmax(axis n, x, where = x < y), softmax(axis r, x, where = x < y))": None,
}


@pytest.mark.filterwarnings("ignore:.*W0005")
@pytest.mark.parametrize(("body", "undefined"), EMPTY.items())
def test_all_backends_agree_on_an_empty_axis(export, tmp_path, body, undefined):
    folder = export(f"dim N\nfn f(x : ℝ[r: 2, n: N], y : ℝ[r: 2, n: N]) = {body}")
    x, backends = torch.zeros(2, 0), ("interp", "kernel", "native")
    with importing(folder) as load:
        runs = [presk.compile(tmp_path / "net.psk", "f", backend=each) for each in backends]
        runs.append(load("net").f)
        if undefined is None:
            found = [repr(_listed(run(x, x))) for run in runs]
            assert found == found[:1] * len(runs)
        for run in runs if undefined else ():
            with pytest.raises(Exception, match=f"E7003.*`{undefined}` is undefined on an empty"):
                run(x, x)


def _listed(result):
    return list(map(_listed, result)) if isinstance(result, tuple) else result.tolist()


def test_a_fault_behind_a_zero_parameter_fails_the_conformance_test(export):
    folder = export(NET, *NET_FLAGS)
    assert len(run_conformance(folder)) == 2
    source = folder / "net.py"
    source.write_text(source.read_text("utf-8").replace("* scale", "* scale * (1 + 1e-8)"), "utf-8")
    with pytest.raises(AssertionError, match="not close"):
        run_conformance(folder)


def test_the_inputs_are_those_of_presk_run(export, cli, tmp_path):
    folder = export(NET, *NET_FLAGS, "--seed", 5)
    flags = ["--entry", *NET_FLAGS[1:], "--seed", 5, "--digits", 17, "--json"]
    ran = json.loads(cli("run", tmp_path / "net.psk", *flags).out)
    for name, key in (("inputs", "inputs"), ("expected", "result")):
        assert json.loads((folder / f"conformance/{name}.json").read_text("utf-8")) == ran[key]


@pytest.mark.filterwarnings("ignore")
def test_the_onnx_file_runs_in_onnx_runtime(export):
    text = NET.replace("param head : ℝ[D, 9]", "param head : ℝ[D, 9] init = xavier_uniform")
    text = text.replace("ids", "add")  # as the exporter names a value of its own
    folder = export(text, "--mode", "graph", *NET_FLAGS)
    assert "test_onnx_runtime_agrees_with_the_reference" in run_conformance(folder)
    assert (folder / "model.pt2").exists() and (folder / "model.onnx").exists()


AWKWARD = {
    "torch.psk": """
const F = 3
module Linear { param w : ℝ[F] init = ones
  fn apply(x : ℝ[F]) -> ℝ[F] = gelu(x * w) }
fn _max(x : ℝ[F]) -> ℝ[F] = x + x
fn _hidden(x : ℝ[F]) -> ℝ[F] = -x""",
    "sub/Torch.psk": """
const F = 2
module Linear { param w : ℝ[F] init = normal(std = 1.0)
  fn apply(x : ℝ[3]) -> ℝ[3] = x * sum(w) }""",
    'a"""\nimport os # coding: utf-7\\.psk': "fn None(x : ℝ[3]) -> ℝ[3] = x * x",
}
AWKWARD_MAIN = """
import "torch.psk" as a
import "sub/Torch.psk" as b
import "a\\"\\"\\"\\nimport os # coding: utf-7\\\\.psk" as c
const lambda = 3
const range = 2
dim class  -- \"\"\"\r raise SystemExit
module def{self : dim} {
  param to, to_, forward, __x, _modules, ﬁ, fi, ϕ, φ : ℝ[self] init = normal(std = 1.0)
  use train : a.Linear
  use nn : stack{range}(b.Linear)
  fn eval(torch : ℝ[self]) -> ℝ[self] = torch * to + to_ * forward - __x * _modules + ﬁ * ϕ - fi * φ
  fn apply(math : ℝ[3]) -> ℝ[3] = nn.apply(train.apply(math))
}
module Linear { use global : def{lambda}
  fn apply(x̂ : ℝ[3]) -> ℝ[3] = global.eval(global.apply(x̂)) }
fn range(x : ℝ[3]) -> ℝ[3] = x / real(range) * real(a.F) * real(b.F)
fn sum(dtype : ℝ[class], self : ℝ[3]) -> ℝ[3] = self * real(class)
fn print(θ : params Linear, if : ℝ[3], 数 : ℝ[class]) =
  let Linear_ = a._max(max(if, a._hidden(if)))
  let _ = c.None(range(Linear_))
  let None = sum(数, _)
  (Linear.apply(θ, None), grad(λ θ. mean(Linear.apply(θ, if)))(θ))
"""


def test_awkward_names_export_correctly_and_text_stays_text(export, tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in AWKWARD.items():
        (tmp_path / name).write_text(text, "utf-8")
    flags = ["--conformance-entry", "print", "--dim", "class=2"]
    folder = export(AWKWARD_MAIN, *flags, name="random.psk")
    assert run_conformance(folder)
    stems = [path.stem.casefold() for path in folder.glob("*.py")]
    assert len(set(stems)) == 5 and "random_" in stems
    for path in folder.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        assert not any(isinstance(node, ast.Raise) for node in nodes)
        assert "os" not in [node.name for node in nodes if isinstance(node, ast.alias)]


def test_no_field_can_take_the_name_of_an_attribute_of_a_module():
    assert {name for name in dir(torch.nn.Module()) if name[0] != "_"} <= MODULE_ATTRIBUTES


def test_a_long_run_of_operators_stays_within_what_python_parses(export):
    with importing(export(f"fn f(x : ℝ[2]) -> ℝ[2] = x{' + x' * 3000}")) as load:
        assert load("net").f(torch.ones(2)).tolist() == [3001, 3001]


SAMPLER = "fn f(k : key, x : ℝ[3]) -> idx[3][] uses Rand = sample(k, x)"


@pytest.mark.parametrize(
    ("text", "flags", "code", "words"),
    [
        (NET, "--mode graph", 2, "needs a module's function"),
        (SAMPLER, "--mode graph --conformance-entry f", 2, "`f` is none"),
        (SAMPLER, "--conformance-entry f", 1, "[E8001]"),
        (NET, "--conformance-entry Net.init --dim T=2", 1, "[E8001]"),
        (NET, "--conformance-entry Net.apply --dim T=2", 1, "--dim B=N"),
        (NET, "--conformance-entry train:0", 2, "K from 1"),
        (NET, "--train", 2, "no `training run`"),
        (NET, "--serve", 2, "no `inference serve`"),
        (NET, "--realize bf16", 2, "takes no --realize"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_a_refusal_names_its_cause_and_writes_nothing(export, tmp_path, text, flags, code, words):
    assert words in export(text, *flags.split(), code=code)
    assert not (tmp_path / "out").exists()


def test_exporting_needs_no_pytorch(tmp_path):
    (tmp_path / "net.psk").write_text(NET, "utf-8")
    program = "import sys; sys.modules['torch'] = None; from presk.cli.main import main; main()"
    flags = ["export", "net.psk", "--target", "pytorch", "-o", "out", "--mode", "graph", *NET_FLAGS]
    subprocess.run([sys.executable, "-c", program, *flags], cwd=tmp_path, check=True)
    assert (tmp_path / "out/export.py").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "sizes"), [("ties", {}), ("masks", {}), ("loops", {"T": 3}), ("products", {})]
)
def test_selections_loops_and_derivatives_run_in_onnx_runtime(export, case, sizes):
    head, _, function = CASES[case].partition("fn f")
    flags = ["--mode", "graph", "--conformance-entry", "M.f", *dims(**sizes)]
    folder = export(f"{head}module M {{ fn f{function} }}", *flags)
    assert "test_onnx_runtime_agrees_with_the_reference" in run_conformance(folder)
