"""A flag that a command accepts reaches the compiler, on every command that has it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from training_runs import NET, rows, trained, write_data, write_net

from presk.cli.main import main, presk
from presk.interp.reals import Arithmetic
from presk.passes.core.differentiate import DifferentiatePass
from presk.support import keys
from presk.tune import solving
from presk.tune.budget import METRICS, Budget

MORE = """
fn slope(θ : params Net, x : ℝ[batch: 2, 3]) -> ℝ[batch: 2, 5] =
  grad(λ v. sum(tanh(v)))(x · θ.first.w)

module LM {
  param table : ℝ[5, 5]  init = normal(std = 1.0)
}
fn next(θ : params LM, ids : idx[5][batch: B, seq: 2]) -> idx[5][batch: B] =
  argmax(embed(θ.table, ids)[seq: 1] · θ.table)
inference serve {
  model = LM
}
"""
ENTRY = "net.psk --entry slope"
CALLS = (
    "check net.psk",
    f"run {ENTRY} --backend native",
    "train net.psk --steps 1 --ckpt trained",
    "serve net.psk --ids 1,2 --tokens 1 --weights lm.npz",
    f"solve {ENTRY} --budget 0.1",
    "solve net.psk --precision e.json",
    "solve net.psk --step --precision step.json",
    f"verify {ENTRY} --realize bf16 --budget 1 --data x.npy",
    f"export {ENTRY} --target c -o exported",
    f"export {ENTRY} --target c --mode scop -o exported",
    "export net.psk --target pytorch --conformance-entry slope -o exported",
    f"explain {ENTRY} -o explained",
    f"memory {ENTRY}",
    f"bench {ENTRY} --native-only",
    f"plan {ENTRY}",
    f"autotune {ENTRY} -o tuned",
    f"dump {ENTRY} --stage kernel",
    f"dump {ENTRY} --stage network",
    f"calibrate {ENTRY} --precision",
    "calibrate net.psk --step --warmup 0",
    f"quantize {ENTRY}",
    "conform net.psk --only slope",
)
ABSENT = {
    "--const": "ABSENT=1",
    "--chip": "absent",
    "--weights": "absent.psk.d",
    "--insert-pass": "after=core-simplify:absent",
    "--load": "absent.py",
    "--plan": "@absent.json",
    "--profile": "absent.json",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path := tmp_path_factory.mktemp("flags"))
        write_net(source=NET + MORE)
        write_data("rows.psk.d", *rows())
        np.save("x.npy", np.ones((2, 3)))
        np.savez("lm.npz", table=np.eye(5))
        for call in (
            f"calibrate {ENTRY} --precision -o e.json",
            "calibrate net.psk --step --warmup 0 -o step.json",
        ):
            with pytest.raises(SystemExit, match="0"):
                main(call.split())
    return path


@pytest.fixture(autouse=True)
def _in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PRESK_THREADS", "1")


def flags_of(call):
    name, *words = call.split()
    command = (
        presk.get_command(None, name).make_context(name, words, resilient_parsing=True).command
    )
    return {flag for each in command.params if not getattr(each, "hidden", 0) for flag in each.opts}


def having(flag, *but):
    return [call for call in CALLS if flag in flags_of(call) and not {*but} & {*call.split()}]


@pytest.mark.parametrize("call", CALLS)
def test_a_value_that_names_nothing_is_noticed(cli, call):
    for flag in sorted(flags_of(call) & ABSENT.keys()):
        done = cli(*call.split(), flag, ABSENT[flag])
        assert done.code in (1, 2), flag
        assert "absent" in (done.out + done.err).lower() or flag in done.err, (flag, done.err)


@pytest.mark.parametrize("call", having("--remat"))
def test_the_policy_reaches_the_derivative(cli, call, monkeypatch, tmp_path):
    def stop(self, *_):
        raise MemoryError if self.remat == "recompute" else AssertionError

    monkeypatch.setenv("PRESK_CACHE", os.fspath(tmp_path))
    monkeypatch.setattr(DifferentiatePass, "apply", stop)
    err = cli(*call.split(), "--remat", "recompute").err
    assert "out of memory" in err or "measured with --remat store" in err


def stop_at(monkeypatch, owner, name, is_wanted):
    """The command runs out of memory when that function is called with the wanted arguments."""
    original = getattr(owner, name)

    def watched(*arguments):
        if is_wanted(*arguments):
            raise MemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, name, watched)


@pytest.mark.parametrize("call", having("--seed", "scop"))  # whose generator is its own
def test_the_seed_makes_the_keys_or_is_said_to_be_unused(cli, call, monkeypatch):
    stop_at(monkeypatch, keys, "key", lambda seed: seed == 77)
    err = cli(*call.split(), "--seed", 77).err
    assert "out of memory" in err or "--seed is not used" in err


@pytest.mark.parametrize("call", having("--bits"))
def test_the_bits_reach_the_reference(cli, call, monkeypatch):
    stop_at(monkeypatch, Arithmetic, "__init__", lambda _, bits, *__: bits == 77)
    exact = ("--backend", "interp") * ("--backend" in flags_of(call))
    assert (
        "out of memory" in cli(*call.replace("--native-only", "").split(), *exact, "--bits", 77).err
    )


@pytest.mark.parametrize("call", having("--minimize", "scop", "pytorch", "--precision"))
def test_each_budget_reaches_the_solver(cli, call, monkeypatch):
    asked, words = [], call.replace("--budget 0.1", "").split()
    stop_at(monkeypatch, solving, "solve", lambda _, budget, *__: not asked.append(budget))
    for name in METRICS:
        flag = "--" + name.replace("_", "-")
        cli(*words, flag, 0.25, "--calibration", "x.npy", "--minimize", "bytes")
    assert asked == [Budget(((metric, 0.25),), "x.npy", "bytes") for metric in METRICS.values()]


@pytest.mark.parametrize(
    "call",
    [
        "check net.psk --json",
        f"run {ENTRY} --json",
        f"memory {ENTRY} --json",
        f"dump {ENTRY} --stage network --format json",
        f"verify {ENTRY} --realize bf16 --budget 1 --data x.npy --json",
        f"bench {ENTRY} --native-only --realize f32 --llvm --warmup 1 --repeat 1 --json",
        "serve net.psk --ids 1,2 --tokens 1 --opt --weights lm.npz --json",
    ],
)
def test_json_is_one_sorted_and_indented_document(cli, call):
    out = cli(*call.split()).out
    assert out == json.dumps(json.loads(out), indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def test_depth_and_box_choose_what_is_shown(cli):
    Path("deep.psk").write_text(
        "fn inner(x : ℝ[4]) = sum(exp(x))\nfn outer(x : ℝ[4]) = inner(x) + mean(x)\n"
        "fn f(x : ℝ[4]) = outer(x) * sum(x)",
        "utf-8",
    )
    shallow, deep = (cli("memory", "deep.psk", "--entry=f", "--depth", n).out for n in (1, 2))
    assert "inner" in deep and "inner" not in shallow
    top, box = (
        cli("dump", "deep.psk", "--entry=f", "--stage=network", *more).out
        for more in ((), ("--box", "outer"))
    )
    assert top.startswith("▾ f ") and box.startswith("▾ outer ")


def said(cli, call):
    done = cli(*call.split())
    assert done.code == 0, done.err
    return done.out


@pytest.mark.parametrize(
    ("call", "flag"),
    [
        ("check net.psk --precision e.json", "--sites"),
        ("solve net.psk --precision e.json --no-verify", "--sites"),
        ("data info rows.psk.d", "--samples"),
    ],
)
def test_a_count_is_that_of_the_lines(cli, call, flag):
    one, two = (said(cli, f"{call} {flag} {count}").splitlines() for count in (1, 2))
    assert len(two) == len(one) + 1


@pytest.mark.parametrize(
    ("call", "flag", "words"),
    [
        (f"plan {ENTRY}", "--cost", "of it: "),
        pytest.param(
            "solve net.psk --step --precision step.json --budget 1e-30",
            "--no-verify",
            "not measured",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_switch_adds_its_words(cli, call, flag, words):
    assert words in said(cli, f"{call} {flag}") and words not in said(cli, call)


@pytest.mark.parametrize(
    "call",
    [
        "calibrate net.psk --step --warmup 0",
        "quantize net.psk --entry loss --backend interp --const RATE=0",
    ],
)
def test_from_is_as_if_the_file_began_there(cli, call):
    def figures(data, *more):
        return said(cli, " ".join([call, "--samples 2 --data", data, *more])).replace(data, "")

    write_data("later.psk.d", *(np.roll(each, -2, axis=0) for each in rows()))
    assert figures("rows.psk.d", "--from 2") == figures("later.psk.d") != figures("rows.psk.d")


def test_unrolling_leaves_no_loop_of_layers(cli):
    Path("stack.psk").write_text(
        "module L {\n param g : ℝ[2] init = ones\n fn apply(x : ℝ[2]) -> ℝ[2] = tanh(x * g)\n}\n"
        "module M {\n use layers : stack{3}(L)\n fn f(x : ℝ[2]) -> ℝ[2] = layers.apply(x)\n}",
        "utf-8",
    )
    call = "dump stack.psk --entry M.f --stage core"
    looped, unrolled = said(cli, call), said(cli, f"{call} --unroll-stack")
    assert (looped.count("core.fold"), unrolled.count("core.fold")) == (1, 0)
    assert unrolled.count("tanh") == 3 * looped.count("tanh")


def test_autotune_times_the_nests_and_the_space_that_are_named(cli, monkeypatch):
    from presk.tune.machine import planner

    asked = []
    stop_at(monkeypatch, planner, "plan", lambda *given: not asked.append(given[2:]))
    cli("autotune", *ENTRY.split(), "-o", "tuned", "--nest", "a/%1,b/%2", "--space", "small")
    assert asked == [(["a/%1", "b/%2"], "small")]


def test_a_machine_is_calibrated_as_asked_and_on_no_program(cli, monkeypatch):
    from presk.tune.machine import calibrate

    asked = []
    monkeypatch.setattr(calibrate, "calibrate", lambda *given: asked.append(given[:3]))
    assert not cli("bench", "--calibrate", "p.json", "--space", "small", "--threads", 3).err
    for flag in ("--entry=f", "--dim=B=1", "--const=N=1", "--realize=f32"):
        assert "are not used" in cli("bench", "--calibrate", "p.json", flag).err
    assert asked[:2] == [("p.json", 3, True), ("p.json", None, False)]


def test_a_solve_is_of_the_optimized_function(cli, monkeypatch):
    stop_at(monkeypatch, solving, "solve", lambda subject, *_: subject.options.opt)
    assert "out of memory" in cli("solve", *ENTRY.split(), "--budget", 0.1, "--opt").err


def test_verify_takes_a_tokenizer_and_each_metric(cli):
    Path("text.txt").write_text("abcde" * 4)
    said(cli, "data chars text.txt -o vocab.json")
    call = "verify net.psk --weights lm.npz --realize f32 --data text.txt --json"
    assert "there is no tokenizer" in cli(*call.split(), "--budget", 1).err
    for name in ("budget_abs", "budget_top1"):
        flags = f"--tokenizer vocab.json --{name.replace('_', '-')} 0.5"
        report = json.loads(said(cli, f"{call} {flags}"))
        assert (report["metric"], report["samples"]) == (METRICS[name], 10)


def test_solve_reads_text_with_the_tokenizer_or_says_that_it_has_no_use(cli):
    Path("text.txt").write_text("abcde" * 4)
    said(cli, "data chars text.txt -o vocab.json")
    flags = "--tokenizer", "vocab.json", "--budget", 0.1, "--calibration", "text.txt"
    assert "it has 20 tokens" in cli("solve", "net.psk", "--weights", "lm.npz", *flags).err
    assert "the tokenizer is not used" in cli("solve", *ENTRY.split(), *flags).err


def test_verify_says_that_f64_is_its_own_reference(cli):
    done = cli(*f"verify {ENTRY} --realize f64 --budget 1e-30 --data x.npy".split())
    assert done.out.startswith("relative error 0 ") and "f64 is the reference" in done.err


def test_an_envelope_brings_its_entry_constants_and_inputs_to_explain(cli):
    Path("sized.psk").write_text("const N = 3\nfn f(x : ℝ[N]) = exp(x)", "utf-8")
    said(cli, "calibrate sized.psk --entry f --precision --const N=5 --seed 4 -o sized.json")
    done = cli("explain", "sized.psk", "--envelope", "sized.json", "--seed", 3, "-o", "sized")
    assert done.code == 0 and "not of --seed" in done.err
    kept, given = (
        json.loads(Path(f).read_text()) for f in ("sized/artifacts/envelope.json", "sized.json")
    )
    assert kept["sites"] == given["sites"] and "--const N=5" in Path("sized/explain.md").read_text()


def test_exact_bounds_the_errors_of_an_entry_that_is_too_large(cli, monkeypatch):
    from presk.reports import errors

    monkeypatch.setattr(errors, "MOST_NUMBERS", 0)
    stop_at(monkeypatch, errors, "propagate", lambda *_: True)
    stop_at(monkeypatch, errors, "Sampler", lambda *_: pytest.fail("it only samples"))
    assert "out of memory" in cli("explain", *ENTRY.split(), "-o", "explained", "--exact").err


def test_a_schedule_and_a_cadence_of_validation(cli):
    flags = "--steps 4 --schedule linear --warmup 0 --validate rows.psk.d --validate-every 3"
    document = trained(cli, *flags.split(), "--backend", "interp", "--ckpt", "linear")
    assert [row["lr"] for row in document["log"]] == pytest.approx([0.0375, 0.025, 0.0125, 0])
    assert [row["step"] for row in document["validation"]] == [0, 3, 4]


@pytest.mark.parametrize(
    "call", ["reprice", "refit", "bench --combine", "bench --load-term", "export --placed"]
)
def test_what_is_left_out_is_refused_by_name(cli, call):
    done = cli(*call.split())
    assert done.code == 2 and call.split()[-1] in done.err
