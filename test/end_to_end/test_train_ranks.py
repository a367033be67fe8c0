"""Two processes under mpiexec."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from training_runs import (
    finish,
    flat_weights,
    losses,
    rows,
    start,
    trained,
    wait_for_step,
    write_data,
    write_net,
)

from presk.support.diagnostics import UsageError
from presk.train import ranks

pytestmark = pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs MPI")

MPIEXEC = ("mpiexec", "-n", "2")
FLAGS = ("--realize", "f64", "--batch", 4, "--checkpoint-every", 10)
PARALLEL = ("epochs = 3", "parallel = data_parallel(replicas = 2)")


@pytest.fixture(autouse=True)
def _shared(net):
    write_net(PARALLEL)
    write_data("rows.psk.d", *rows(13))


def on_two_ranks(*arguments):
    code, out, err = finish(start("net.psk", "--json", *arguments, before=MPIEXEC))
    assert code == 0, err
    return json.loads(out)


@pytest.mark.slow
def test_ranks_on_one_machine_divide_its_memory():
    Path("small.py").write_text(
        "from presk.plugin import Universe\n"
        "from presk.support import cgroups, memory\n"
        "from presk.train import step\n"
        "cgroups.memory_limits = lambda: [1_000_000]\n"
        "step.require_memory = lambda _, why: memory.require_memory(600_000, why)\n"
        "UNIVERSE = Universe()\n"
    )
    code, _, err = finish(start("net.psk", "--load", "small.py", *FLAGS[:4], before=MPIEXEC))
    assert code == 1 and "this machine has 500,000 for each of its 2 ranks" in err, err


def test_two_ranks_follow_one_and_outlive_the_death_of_a_rank(cli):
    flags = (*FLAGS, "--steps", 30)
    one = trained(cli, *flags, "--backend", "interp", "--ckpt", "one")
    two = on_two_ranks(*flags, "--ckpt", "two")
    assert losses(two) == pytest.approx(losses(one), rel=1e-10)
    np.testing.assert_allclose(*(flat_weights(f"{f}/final.psk.d") for f in ("one", "two")), 1e-9)

    # The second rank ends itself in the middle of step 25.
    Path("dying.py").write_text(
        "import os, signal\n"
        "from presk.train.step import Step\n"
        "update = Step.update\n"
        "def dying(self, t, total):\n"
        "    if t == 25 and os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK')) == '1':\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return update(self, t, total)\n"
        "Step.update = dying\n"
        "from presk.cli.main import main\n"
        "main()\n"
    )
    code, _, _ = finish(start("net.psk", *flags, before=MPIEXEC, script="dying.py"))
    assert code != 0 and not os.path.exists("out/final.psk.d")
    assert "ranks was 2 and is 1" in cli("train", "net.psk", *flags, "--resume").err
    assert on_two_ranks(*flags, "--resume")["resumed"] == 20
    assert Path("out/final.psk.d").read_bytes() == Path("two/final.psk.d").read_bytes()


@pytest.mark.slow
def test_ranks_accumulate_and_validate_a_summed_objective(cli):
    write_net(PARALLEL, ("mean(cross", "sum(cross"))
    flags = (*FLAGS, "--steps", 4, "--accumulate", 2, "--validate", "rows.psk.d")
    one, two = trained(cli, *flags, "--backend", "interp"), on_two_ranks(*flags)
    assert losses(two) == pytest.approx(losses(one), rel=1e-10)
    assert two["validation"][-1] == pytest.approx(one["validation"][-1], rel=1e-10)


@pytest.mark.slow
def test_a_signal_saves_and_ends_both_ranks():
    process = start("net.psk", *FLAGS, "--steps", 10**6, before=MPIEXEC)
    wait_for_step(process, 3)
    process.send_signal(signal.SIGTERM)
    _, out, _ = finish(process)
    step = out.partition("stopped after step ")[2].split()[0]
    assert os.path.exists(f"out/step-{step}.state")


def test_an_objective_that_mixes_rows_is_refused_once():
    write_net(PARALLEL, ("tanh(x ·", "tanh((x - mean(axis batch, x)) ·"))
    code, _, err = finish(start("net.psk", before=MPIEXEC))
    assert code == 1 and err.count("[E7001]") == 1 and "net.psk:17" in err
    assert "combines each row with a sum over all rows" in " ".join(err.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "flags", "message"),
    [
        ([("replicas = 2", "replicas = 3")], "", "asks for 3 replicas, and mpiexec started 2"),
        ([], "--batch 3", "2 ranks cannot share a batch of 3 equally"),
        ([], "--ckpt net.psk", "rank 0: cannot use the folder net.psk"),
        ([("tanh(x ·", "tanh(sqrt(x) ·")], "", "first made by `sqrt`"),
    ],
)
def test_a_failure_ends_the_job_with_one_message(edits, flags, message):
    write_net(PARALLEL, *edits)
    code, _, err = finish(start("net.psk", *flags.split(), before=MPIEXEC))
    assert code in (1, 2) and err.count(message) == 1


def test_a_rank_that_its_mpi_library_takes_for_alone_is_refused(monkeypatch):
    alone = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1))
    monkeypatch.setattr(ranks, "_import_mpi", lambda: alone)
    monkeypatch.setenv("PMIX_RANK", "1")
    with pytest.raises(UsageError, match="sees one"):
        ranks.launched_ranks()


ADDING = """\
import numpy as np
from presk.train import ranks

ranks._PIECE = 1000
own = ranks.launched_ranks()
for length in (1, 2, 2503):
    terms = np.random.default_rng(0).normal(size=(own.size, length)).astype(np.float32)
    own.add(total := terms[own.rank].copy())
    assert total.tobytes() == (terms[0] + terms[1] + terms[2] + terms[3]).tobytes()
"""


@pytest.mark.slow
def test_every_rank_gets_the_sum_from_the_first_rank_to_the_last():
    Path("adding.py").write_text(ADDING)
    code, _, err = finish(start(before=("mpiexec", "-n", "4"), script="adding.py"))
    assert code == 0, err


@pytest.mark.parametrize(
    ("masks", "quotas", "threads"),
    [
        ([range(64)] * 2, [], 32),
        ([range(8)] * 2, [], 4),
        ([range(64)] * 2, [4], 2),
        ([range(6), range(6, 8)], [], 6),
        ([range(1)] * 3, [1], 1),
    ],
)
def test_ranks_on_one_machine_divide_the_cores_that_they_may_use(
    monkeypatch, masks, quotas, threads
):
    monkeypatch.setattr("presk.support.cgroups.core_limits", lambda: iter(quotas))
    assert ranks.share_of_cores(set(masks[0]), list(map(set, masks))) == threads
