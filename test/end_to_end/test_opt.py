"""`--opt` on the commands that take it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from engine_models import LLAMA, simulated

import presk
from presk.driver.options import OPT
from presk.engine.folder import open_folder

SOURCE = """dim N
fn chain(a : ℝ[N, N], b : ℝ[N, N], x : ℝ[N]) -> ℝ[N] = (a · b) · x
"""


@pytest.fixture
def chain(tmp_path):
    (tmp_path / "chain.psk").write_text(SOURCE, "utf-8")
    return [tmp_path / "chain.psk", "--entry=chain", "--dim=N=16"]


def test_the_summary_comes_with_cached_code_too(cli, chain):
    exact = json.loads(cli("run", *chain, "--json").out)["result"]["data"]
    first, second = (cli("run", *chain, "--json", "--opt", "--backend=native") for _ in range(2))
    assert first == second and first.err.count("--opt: 1 chain regrouped") == 1
    found = json.loads(first.out)["result"]["data"]
    np.testing.assert_allclose(np.array(found, float), np.array(exact, float), rtol=1e-9)


def test_python_takes_opt_and_still_blames_an_infinity(chain):
    f = presk.compile(chain[0], "chain", dims={"N": 16}, opt=True)
    big, tiny = np.full((16, 16), 1e25), np.full(16, 1e-25)
    np.testing.assert_allclose(f(big, big, tiny), 256e25, rtol=1e-5)  # a · b overflows f32
    with pytest.warns(RuntimeWarning, match="first made by `contract`"):
        f(big, big, np.ones(16))


def test_a_decoder_keeps_its_cache():
    step = LLAMA.compilation(dims=(("B", 1),), cached=True, inserted=(OPT,)).core.ops.first
    assert [each.role for each in step.interface.data.arguments].count("state") == 2


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["run", "--backend=native", "--realize=@{}"], 1, "E7002"),
        (["explain", "--budget=0.1", "-o", "{}.d"], 2, "excludes --opt"),
        (["dump", "--stage=core"], 2, "see --stage core-opt"),
    ],
)
def test_refusals(cli, chain, tmp_path, flags, code, words):
    record = {"default": "f32", "order": {"kind": "standard"}, "storage": {"chain/%3": "bf16"}}
    (path := tmp_path / "r.json").write_text(json.dumps(record))
    outcome = cli(flags[0], *chain, "--opt", *(flag.format(path) for flag in flags[1:]))
    assert outcome.code == code and words in outcome.err


def test_a_budget_is_met_by_the_rewritten_function(cli, chain):
    exact = json.loads(cli("run", *chain, "--json").out)["result"]["data"]
    outcome = cli("run", *chain, "--json", "--opt", "--budget=1e-4")
    assert "1 chain regrouped" in outcome.err and "seeded inputs" in outcome.err
    found = json.loads(outcome.out)["result"]["data"]
    np.testing.assert_allclose(np.array(found, float), np.array(exact, float), rtol=1e-3)


def test_scops_are_those_of_the_rewritten_function(cli, chain, tmp_path):
    assert (
        cli("export", *chain, "--opt", "--target=c", "--mode=scop", "-o", tmp_path / "s").code == 0
    )
    assert all(path.read_text("utf-8").count("for (") <= 2 for path in tmp_path.glob("s/nests/*.c"))
    assert json.loads((tmp_path / "s" / "nests.json").read_bytes())["nests"]


def test_the_engine_runs_a_rewritten_decoder(cli, tmp_path):
    tiny, logits = replace(LLAMA, consts=LLAMA.consts | {"LAYERS": 1, "CONTEXT": 8}), []
    for flags in ([], ["--opt"]):
        outcome = cli("export", *tiny.flags, "--target=engine", "-o", tmp_path / "e", *flags)
        assert outcome.code == 0 and ("--opt:" in outcome.err) == bool(flags)
        logits.append(simulated(open_folder(tmp_path / "e"), [3, 1]))
    np.testing.assert_allclose(*logits, atol=0.02 * np.abs(logits[0]).max())


def test_a_budget_on_a_step_passes_over_types_by_function(cli, net):
    outcome = cli("train", "net.psk", "--steps=3", "--opt", "--budget=1e-9")
    assert outcome.code == 0 and "running f64" in outcome.err


def test_training_takes_the_same_steps(cli, net):
    def losses(*flags):
        outcome = cli("train", "net.psk", "--steps=3", "--json", "--realize=f64", *flags)
        assert outcome.code == 0 and ("--opt:" in outcome.err) == bool(flags)
        return [step["loss"] for step in json.loads(outcome.out)["log"]]

    assert losses("--opt") == pytest.approx(losses(), rel=1e-9)


def test_a_profile_weighs_traffic(cli, tmp_path):
    """Regrouping saves a third of the operations, and only a fifth of the traffic."""
    (source := tmp_path / "f.psk").write_text(
        "fn f(a : ℝ[64, 64], b : ℝ[64, 64], x : ℝ[64, 32]) -> ℝ[64, 32] = (a · b) · x\n", "utf-8"
    )

    def summary(beta, *flags):
        record = {"version": 1, "pi": 1e11, "beta": beta, "lambda": 1e-6}
        (tmp_path / "p.json").write_text(json.dumps(record))
        return cli("dump", source, "--stage=core-opt", "--profile", tmp_path / "p.json", *flags).err

    assert "1 chain" in summary(1e13, "--opt") and "0 chains" in summary(1e8, "--opt")
    assert "neither is given" in summary(1e13)
