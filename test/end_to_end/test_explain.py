import hashlib
import json
import math
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from explained import FLAGS, HOSTILE, NAME, SOURCE, explained, line_of, write_source
from training_runs import trained

import presk
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.io.arrays import write_arrays
from presk.reports import drawing
from presk.reports.diagram import Diagram
from presk.reports.document import markdown
from presk.reports.explanation import lowered
from presk.reports.network import Network
from presk.reports.notation import tex_text
from presk.targets.llvm.listing import elf_kernels

DIMS = (("B", 2), ("T", 5))
SMALL = """\
module M {
  param w : ℝ[4, 4]  init = xavier_uniform
  fn apply(x : ℝ[3, 4]) -> ℝ[3, 4] =
    let h = tanh(x · w)
    exp(h) · w
}
fn slope(x : ℝ[3]) -> ℝ[3] = grad(λ y. sum(sin(y) * y))(x)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return explained(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def record(folder):
    return json.loads((folder / "out/explain.json").read_text("utf-8"))


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.psk").write_text(SMALL, "utf-8")
    return tmp_path


def elements_of(record):
    return {f"{s['stage']}:{x['key']}": x for s in record["stages"] for x in s["elements"]}


def stage(record, name):
    return next(each["elements"] for each in record["stages"] if each["stage"] == name)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_document_has_every_section_and_rebuilds_the_markdown(folder, record):
    numbers = [section["number"] for section in record["document"]["sections"]]
    assert numbers == [*(str(n) for n in range(14) if n != 11), "Appendix"]
    assert markdown(record["document"]) == (folder / "out/explain.md").read_text("utf-8")
    for line in (folder / "out/artifacts/SHA256SUMS").read_text().splitlines():
        digest, name = line.split("  ")
        assert hashlib.sha256((folder / "out/artifacts" / name).read_bytes()).hexdigest() == digest


def test_another_process_in_another_folder_writes_the_same_bytes(folder, tmp_path):
    command = [
        sys.executable,
        "-m",
        "presk",
        "explain",
        write_source(tmp_path),
        *FLAGS,
        "-o",
        "out",
    ]
    subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONHASHSEED": "7", "PRESK_VERIFY": "0"},
        check=True,
    )
    ours, theirs = files_in(folder / "out"), files_in(tmp_path / "out")
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert not any(str(folder).encode() in data for data in ours.values())


def test_every_element_has_parents_and_a_successor_or_a_reason(record):
    elements, order = elements_of(record), [each["stage"] for each in record["stages"]]
    assert " ".join(order) == "source elab core precision opt fusion layout kernel launch c"
    links = {link["child"]: link for link in record["links"]}
    parents = {parent for link in links.values() for parent in link["parents"]}
    assert parents <= elements.keys()
    for id, element in elements.items():
        assert id in links or id.startswith("source:")
        assert (id in parents) != bool(element["ends"]) or id.startswith(("launch:", "c:"))
    assert all(links[f"fusion:{x['key']}"]["stop"] for x in stage(record, "fusion"))
    assert all(x["facts"]["why"] for name in ("precision", "layout") for x in stage(record, name))


def test_the_figures_add_up(record):
    precision, lines = record["precision"], record["lines"]
    terms = sum(x["facts"]["term"] or 0 for x in stage(record, "precision"))
    assert terms == pytest.approx(precision["estimate"]) == sum(x["own_error"] for x in lines)
    assert 0 < precision["measured"] <= float(precision["bound"])
    assert sum(x["own_time"] for x in lines) == pytest.approx(record["time"]["predicted_us"])
    memory = record["memory"]
    assert sum(x["own_memory"] for x in lines) == memory["params"]["bytes"] + memory["peak"]
    (call,) = (x for x in lines if (x["file"], x["line"]) == (NAME, line_of("  Net.apply(θ, ids)")))
    assert call["time"] == pytest.approx(record["time"]["predicted_us"]) and not call["own_time"]


def test_the_listed_machine_code_is_what_runs(folder, record):
    artifact = Compilation(folder / NAME, Options("forward", DIMS)).artifact
    shipped = elf_kernels(artifact.code)
    for kernel in stage(record, "kernel"):
        facts, lines = kernel["facts"], kernel["facts"]["text"].split("\n")
        assert facts["hex"] == shipped[kernel["label"]][1].hex()
        ends = [0, *(end for _, end, _ in facts["ranges"])]
        assert [start for start, _, _ in facts["ranges"]] == ends[:-1] and ends[-1] == facts[
            "bytes"
        ]
        assert {n for _, _, n in facts["ranges"]} - {1} == {n for n, _ in facts["disasm"]} - {1}
        fused = [lines[n - 1] for n, text in facts["disasm"] if "fmadd" in text]
        assert all("fma" in line for line in fused)


def test_the_quoted_memory_is_the_commands(cli, folder, record, monkeypatch):
    monkeypatch.chdir(folder)
    section = record["document"]["sections"][-2]
    assert section["blocks"][0]["text"] in cli(*shlex.split(section["commands"][0])[1:]).out


def test_hostile_text_stays_text(folder, record):
    assert HOSTILE in record["sources"][0]["text"] and record["sources"][0]["path"] == NAME
    page = (folder / "out/explain.html").read_text("utf-8")
    assert page.count("</script") == 3 and "<img src=x" not in page and "<b>" not in page
    assert json.loads(re.search(r'id="data">(.*?)</script>', page, re.S)[1]) == record
    text = (folder / "out/explain.md").read_text("utf-8")
    outside = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", text)
    assert "<" not in outside and not re.search(r"(?<!\\)[$`]", outside)
    assert tex_text(r"\input{x} $&_%") == r"\textbackslash{}input\{x\} \$\&\_\%"


@pytest.fixture(scope="module", params=["forward", "training.step"])
def diagram(request, folder):
    options = Options(request.param, DIMS, training=True, remat="recompute")
    lowering = lowered(Compilation(folder / NAME, options), 1)
    return lowering, Diagram(Network(lowering))


def overlap(first, second):
    return all(
        first[n] < second[n] + second[n + 2] - 0.01 and second[n] < first[n] + first[n + 2] - 0.01
        for n in (0, 1)
    )


def test_the_diagrams_invariants_hold_on_random_openings(diagram):
    lowering, diagram = diagram
    nodes, boxes, rng = diagram.nodes, diagram.opening(None), random.Random(0)
    assert all(node.element in lowering.elements.by_id for node in nodes.values())
    costs = [cost for each in lowering.launched for cost in each.costs]
    whole = {
        "work": sum(x.work for x in costs),
        "bytes": sum(x.traffic for x in costs),
        "params": 232,
    }
    for chance in (0, 1, *[0.7] * 20):
        opened = [boxes[0], *(box for box in boxes if rng.random() < chance)]
        is_whole = chance != 0.7 or rng.random() < 0.5
        view = diagram.view("", opened, keys=is_whole, backward=is_whole)
        closed = [id for id in view.rects if id not in opened]
        for amount, total in whole.items() if is_whole else ():
            assert sum(getattr(nodes[id], amount) for id in closed) == total
        for box in (nodes[id] for id in view.rects if id in opened):
            x, y, width, height = view.rects[box.id]
            inner = [view.rects[child.id] for child in box.children if child.id in view.rects]
            assert all(
                x < a and y < b and a + w < x + width and b + h < y + height for a, b, w, h in inner
            )
            assert not any(overlap(*pair) for pair in combinations(inner, 2))
            for layer in diagram.layers[box]:
                lefts = [view.rects[id][0] for id in layer if id in view.rects]
                assert lefts == sorted(lefts)
        for edge in (edge for edge in diagram.network.edges if edge.id in view.routes):
            others = [view.rects[x.id] for x in edge.source.parent.children if x.id in view.rects]
            for (x, y), (to_x, to_y) in pairwise(view.routes[edge.id]):
                swept = min(x, to_x), y, abs(to_x - x), to_y - y
                assert to_y >= y and not any(overlap(swept, rect) for rect in others)


def test_a_steps_terms_sum_to_its_peak(diagram):
    lowering, _ = diagram
    step = lowering.memory.of_a_step()
    assert sum(step["terms"].values()) == step["peak"] == max(step["phases"].values())
    is_step = lowering.trace.options.entry == "training.step"
    assert step["gradients"] == step["moments"] / 2 == step["params"] * is_step


def test_the_drawings_agree_and_keep_text(diagram):
    _, diagram = diagram
    view = diagram.view("all", diagram.opening(None))
    picture = ElementTree.fromstring(drawing.svg(diagram, view))
    for rect in picture.iterfind("{*}rect"):
        drawn = [float(rect.get(name)) for name in ("x", "y", "width", "height")]
        assert drawn == pytest.approx(view.rects[rect.get("id")], abs=0.1)
    assert any("</script>" in text.text for text in picture.iterfind("{*}text"))
    tikz = drawing.tikz(diagram, view)
    assert tikz.count(" rectangle ") == len(view.rects) and r"\textless{}/script" in tikz
    assert not re.search(r"(?<!\\)[$&%_#]", tikz)


def test_dump_draws_the_network_and_prints_equations(cli, small):
    outline = cli("dump", "m.psk", "--stage", "network", "--entry", "M.apply", "--memory").out
    assert "param w   ℝ[4, 4] f32" in outline and "at the peak" in outline
    equations = cli("dump", "m.psk", "--stage", "elab", "--format", "unicode", "--module", "M").out
    assert equations == "h = tanh(x · w)\nM.apply(θ, x) = exp(h) · w\n"
    flags = ("--stage", "core-after-ad", "--entry", "slope", "--format", "latex", "--standalone")
    latex = cli("dump", "m.psk", *flags).out
    assert latex.startswith(r"\documentclass") and r"\textrm{cos}\left(x\right)" in latex


def test_a_budget_on_a_menu_gives_each_type_a_reason_and_is_measured(cli, small):
    flags = ("--entry", "M.apply", "--budget", 1e-3, "--menu", "f64,f32,bf16", "--measure")
    outcome = cli("explain", "m.psk", *flags, "--threads", 1, "--format", "json", "-o", "out")
    assert outcome.code == 0, outcome.err
    record = json.loads((small / "out/explain.json").read_text("utf-8"))
    assert record["precision"]["measured"] <= record["precision"]["budget"]
    decided = [x["facts"] for x in stage(record, "precision") if x["facts"]["role"] == "decision"]
    assert all(re.match("narrowed to|kept|widened to", facts["why"]) for facts in decided)
    assert any(re.search(r"at move \d+, saving", facts["why"]) for facts in decided)
    assert "11" in [section["number"] for section in record["document"]["sections"]]
    spent = [x["facts"]["measured_us"] for x in stage(record, "launch")]
    assert min(spent) > 0 and math.isclose(
        sum(spent), sum(x["own_time"] for x in record["lines"]), abs_tol=0.01
    )

    solve = ("--precision", "out/artifacts/envelope.json", "--budget", 1e-3, "-o", "R.json")
    assert cli("solve", "m.psk", *solve).code == 0
    ours, theirs = (
        json.loads((small / x).read_text()) for x in ("out/artifacts/realization.json", "R.json")
    )
    assert theirs == ours | {"envelope": solve[1]}


def test_a_profile_plans_the_layouts_as_presk_plan_does(cli, small, monkeypatch):
    (small / "p.json").write_text('{"pi": 1e9, "beta": 1e9, "lambda": 1e-6}')
    monkeypatch.delenv("PRESK_THREADS", raising=False)
    flags = ("m.psk", "--entry", "M.apply", "--profile", "p.json")
    assert cli("explain", *flags, "--no-exact", "-o", "out").code == 0
    assert cli("plan", *flags, "--out", "P.json").code == 0
    ours, theirs = (
        json.loads((small / x).read_text()) for x in ("out/artifacts/plan.json", "P.json")
    )
    assert ours["layout"] == theirs["layout"]
    assert "for 1 GFLOP/s and 1 GB/s" in (small / "out/explain.md").read_text("utf-8")
    assert cli("memory", *flags[:3], "--plan", "@out/artifacts/plan.json").code == 0


def test_a_certificate_and_a_derivative_are_shown(cli, small):
    flags = ("--entry", "slope", "--budget", 0.05, "--no-exact", "--format", "json", "-o", "out")
    outcome = cli("explain", "m.psk", *flags)
    assert outcome.code == 0, outcome.err
    record = json.loads((small / "out/explain.json").read_text("utf-8"))
    assert record["precision"]["certificate"]["upper95"] <= record["precision"]["budget"] == 0.05
    assert record["program"]["differentiated"] and "cos" in record["rules"]["adjoint"]["sin"]


def explain(cli, folder, source, *flags):
    (folder / "p.psk").write_text(source, "utf-8")
    outcome = cli("explain", "p.psk", *flags, "--format", "json", "-o", "out")
    assert outcome.code == 0, outcome.err
    return json.loads((folder / "out/explain.json").read_text("utf-8"))


def own_errors(record):
    return {row["line"]: row["own_error"] for row in record["lines"] if row["own_error"]}


CANCELS = """\
module M {
  param u : ℝ[64, 64]  init = xavier_uniform
  param w : ℝ[64, 64]  init = xavier_uniform
  fn first(x : ℝ[batch: 32, 64]) -> ℝ[batch: 32, 64] = x · u
  fn apply(x : ℝ[batch: 32, 64]) -> ℝ[batch: 32, 64] =
    let y = first(x) + real(20)
    (y - mean(y)) · w
}
fn loss(θ : params M, x : ℝ[batch: 32, 64]) -> ℝ = sum(M.apply(θ, x)^2)
optimizer adamw {
  lr = 1e-3
}
training run {
  model = M
  objective = loss
  optimizer = adamw
}
"""


def test_a_large_entrys_error_is_found_in_the_line_that_cancels(cli, small, monkeypatch):
    monkeypatch.setattr("presk.reports.errors.MOST_NUMBERS", 0)
    record = explain(cli, small, CANCELS, "--entry", "M.apply", "--realize", "bf16")
    precision, errors = record["precision"], own_errors(record)
    narrow, wide = (
        presk.compile("p.psk", entry="M.apply", realize=realize) for realize in ("bf16", "f64")
    )
    found, exact = (f(*wide.inputs(seed=0)) for f in (narrow, wide))
    gap = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert precision["metric"] == "rms" and precision["measured"] == pytest.approx(gap, rel=0.1)
    assert sum(errors.values()) == pytest.approx(precision["estimate"])
    assert gap / 2 < precision["estimate"] < 2 * gap and errors[6] > 0.75 * precision["estimate"]

    calls = {call["path"]: call["params"] for call in record["memory"]["calls"]}
    assert calls == {"M.first": record["memory"]["params"]["bytes"] / 2}


def test_a_steps_error_is_that_of_its_gradient(cli, small):
    record = explain(cli, small, CANCELS, "--step", "--realize", "bf16")
    sampled, errors = record["precision"]["sampled"], own_errors(record)
    assert sampled["of"] == "the gradient" and max(errors, key=errors.get) in (6, 7)
    assert sampled["measured"] / 3 < sum(errors.values()) < 3 * sampled["measured"]
    for step in record["memory"]["step"]:
        assert min(step["phases"].values()) > step["params"] + step["moments"]


def test_integer_weights_are_measured_alone_and_have_reasons(cli, small):
    source = CANCELS.replace(" + real(20)", "")
    record = explain(cli, small, source, "--entry", "M.apply", "--budget", 0.2)
    sampled, errors = record["precision"]["sampled"], own_errors(record)
    assert sampled["estimate"] == pytest.approx(sampled["measured"], rel=0.15)
    assert min(errors[4], errors[7]) > 0.1 * sampled["estimate"]
    assert [x["error_from"] for x in record["lines"] if x["line"] in (4, 7)] == ["θ.u", "θ.w"]
    reasons = {x["key"]: x["facts"]["why"] for x in stage(record, "precision")}
    assert re.match(r"narrowed to \d bits in groups .* saving .* adding .*; kept: ", reasons["θ.u"])
    assert {"balance", "rotate", "mean"} <= record["rules"]["rewrite"].keys()


def test_a_result_that_no_line_computes_is_charged_to_the_entry(cli, small):
    source = "\nfn f(x : ℝ[3]) -> (ℝ[3], ℝ) =\n  (x, real(2))\n"
    record = explain(cli, small, source, "--entry", "f", "--no-exact")
    lines = record["lines"]
    assert sum(x["own_time"] for x in lines) == pytest.approx(record["time"]["predicted_us"])
    assert sum(x["own_memory"] for x in lines) == record["memory"]["peak"] == 16


def test_a_diagonal_is_not_written_as_a_product_of_matrices(cli, small):
    source = "fn f(a : ℝ[i: 2, j: 3], b : ℝ[j: 3, i: 2]) -> ℝ[i: 2] = ein[i](a * b)\n"
    (small / "p.psk").write_text(source, "utf-8")
    assert "Σ[j] a ⊙ b" in cli("dump", "p.psk", "--stage", "elab", "--format", "unicode").out


def test_a_rewrite_names_its_rule(cli, small):
    source = "fn f(x : ℝ[9], y : ℝ[9]) -> ℝ[9] =\n  exp(x) * exp(y) + log(exp(tanh(x)))\n"
    record = explain(cli, small, source, "--entry", "f", "--opt", "--no-exact")
    made, removed = "exp(a) * exp(b) → exp(a + b)", "log(exp(a)) → a"
    rules = {(x["pass"], x["rule"]) for x in record["links"] if x["how"] == "rewrite"}
    assert rules == {("core-optimize", made)}
    assert any(removed in (x["ends"] or "") for x in stage(record, "precision"))
    assert record["rules"]["rewrite"][removed].endswith(r"{exp}\left(a\right)\right) = a")


def test_the_estimate_is_for_the_threads_that_would_run(cli, small, monkeypatch):
    times, source = [], "fn f(x : ℝ[512, 512]) -> ℝ[512, 512] = tanh(x)\n"
    for threads in "12":
        monkeypatch.setenv("PRESK_THREADS", threads)
        record = explain(cli, small, source, "--entry", "f", "--no-exact")
        times.append(record["time"]["predicted_us"])
    assert 1.5 * times[1] < times[0] <= 2 * times[1]


LONG = (
    "fn g(x : ℝ[3]) -> ℝ[3] = tanh(x)\nfn f(x : ℝ[3]) -> ℝ[3] =\n"
    + "  let x = g(x)\n" * 150
    + "  x\n"
)
ODD_NAMES = """\
fn f(größe : ℝ[3], 长度 : ℝ[3], ς_ж : ℝ[3]) -> ℝ[3] = tanh(größe * 长度) + ς_ж
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX with TikZ and standalone")
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (LONG, "network --entry f --level all --format tikz"),
        (SOURCE, "network --entry training.step --dim B=2 --dim T=5 --level all --format tikz"),
        (SOURCE, "core-after-ad --entry training.step --format latex"),
        (SOURCE, "elab --format latex"),
        (ODD_NAMES, "elab --format latex"),
        (ODD_NAMES, "network --entry f --format tikz"),
    ],
    ids=range(6),
)
def test_latex_compiles(cli, small, source, flags):
    (small / "p.psk").write_text(source, "utf-8")
    outcome = cli("dump", "p.psk", "--standalone", "--stage", *flags.split())
    assert outcome.code == 0, outcome.err
    (small / "p.tex").write_text(outcome.out, "utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "p.tex"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1500:]
    assert "Missing character" not in (small / "p.log").read_text(errors="replace")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--site M.apply/%99", "has no site `M.apply/%99`; did you mean"),
        ("--target native,gpu", "unknown target `gpu`"),
        ("--menu f32", "--menu needs --budget"),
        ("--budget 0.1 --realize f32", "a budget chooses the realization"),
        ("--entry training.step --budget-kl 0.1", "a step has only --budget"),
        ("--entry training.step --budget 0.1 --menu f32", "--menu is for a function"),
        ("--out m.psk/out", "is not a folder"),
    ],
)
def test_refusals_write_nothing(cli, small, flags, message):
    outcome = cli("explain", "m.psk", "--entry", "M.apply", "--out", "out", *flags.split())
    assert outcome.code == 2 and message in outcome.err and not (small / "out").exists()


def test_the_quoted_commands_find_the_explanations_own_files(cli, small):
    (small / "p.json").write_text('{"pi": 1e9, "beta": 1e9, "lambda": 1e-6}')
    flags = ("m.psk", "--entry", "M.apply", "--no-exact", "--format", "json")
    assert cli("explain", *flags, "--profile", "p.json", "-o", "a b").code == 0
    document = json.loads((small / "a b/explain.json").read_text("utf-8"))["document"]
    command = document["sections"][-2]["commands"][0].replace("presk", "printf '%s\\n'", 1)
    words = subprocess.check_output(command, shell=True, env={"DOC": "a b"}, text=True)
    assert "--plan" in words and cli(*words.splitlines()).code == 0

    outcome = cli("explain", *flags[:4], "--plan", small / "a b/artifacts/plan.json", "-o", "a b")
    text = (small / "a b/explain.md").read_text("utf-8")
    assert str(small) not in text and re.search(r"plan.json \| [0-9a-f]{64}", text)
    assert "not brought up to date: a b/explain.json, a b/network.svg" in outcome.err


def test_weights_that_a_narrower_float_holds_take_its_bytes_and_add_no_error(
    cli, small, monkeypatch
):
    monkeypatch.setattr("presk.reports.errors.MOST_NUMBERS", 0)
    w = np.random.default_rng(0).normal(size=(4, 4)).astype(ml_dtypes.bfloat16)
    write_arrays("w.safetensors", {"w": w})
    flags = ("--entry", "M.apply", "--weights", "w.safetensors")
    assert json.loads(cli("memory", "m.psk", *flags, "--json").out)["params"]["types"].keys() == {
        "bf16"
    }
    record = explain(cli, small, SMALL, *flags, "--realize", "bf16")
    terms = {x["key"]: x["facts"]["term"] for x in stage(record, "precision")}
    assert not terms["θ.w"] and record["precision"]["estimate"] > 0


@pytest.mark.slow
def test_a_steps_budget_is_solved_as_training_solves_it(cli, net):
    outcome = cli("explain", "net.psk", "--step", "--budget", 0.01, "--format", "json", "-o", "why")
    assert outcome.code == 0, outcome.err
    record = json.loads(Path("why/explain.json").read_text("utf-8"))
    certificate = trained(cli, "--budget", 0.01)["certificate"]
    assert record["precision"]["certificate"] == certificate
    assert record["program"]["realization"] == certificate["realization"]
    assert "of an update" in Path("why/explain.md").read_text("utf-8")
