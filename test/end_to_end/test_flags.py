"""A flag that a command accepts reaches the compiler, on every command that has it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from training_runs import NET, rows, trained, write_data, write_net

from presk.cli.main import main, presk
from presk.passes.core.differentiate import DifferentiatePass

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


@pytest.mark.parametrize("call", CALLS)
def test_a_value_that_names_nothing_is_noticed(cli, call):
    for flag in sorted(flags_of(call) & ABSENT.keys()):
        done = cli(*call.split(), flag, ABSENT[flag])
        assert done.code in (1, 2), flag
        assert "absent" in (done.out + done.err).lower() or flag in done.err, (flag, done.err)


@pytest.mark.parametrize("call", [call for call in CALLS if "--remat" in flags_of(call)])
def test_the_policy_reaches_the_derivative(cli, call, monkeypatch, tmp_path):
    def stop(self, *_):
        raise MemoryError if self.remat == "recompute" else AssertionError

    monkeypatch.setenv("PRESK_CACHE", os.fspath(tmp_path))
    monkeypatch.setattr(DifferentiatePass, "apply", stop)
    err = cli(*call.split(), "--remat", "recompute").err
    assert "out of memory" in err or "measured with --remat store" in err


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
