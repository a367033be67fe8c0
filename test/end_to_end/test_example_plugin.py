"""The package in examples/plugin, installed by pip and run on a model."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import gap, oracle, oracle_greedy, oracle_logits, python, random_model, some_ids

import presk
import presk.plugin
from presk.cli.opt import main as opt

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin"
SWAP = "after=core-simplify:example-swap"

STAMP = """
from dataclasses import dataclass
from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass
from xdsl.universe import Universe

@dataclass(frozen=True)
class Stamp(ModulePass):
    name = "stamp"
    text: str

    def apply(self, ctx, op):
        op.attributes["stamp"] = StringAttr(self.text)

UNIVERSE = Universe(all_passes={"stamp": lambda: Stamp})
"""

# Prints whether the program was compiled, and what was imported for it.
BUILD = """
import sys
from presk.driver.build import build
from presk.driver.options import Options
compiled = build(sys.argv[1], Options("f", inserted=tuple(sys.argv[2:]))).compiled
print(compiled, *(m for m in ("xdsl", "presk_example", "importlib.metadata") if m in sys.modules))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder of packages, which stands in for the environment's own."""
    home = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, home / "source")
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    install = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*install, "--target", home / "site-packages", source], check=True)
    return home / "site-packages"


@pytest.fixture
def installed(site, monkeypatch):
    # The guide's test imports a package of the same name.
    for name in [name for name in sys.modules if name.startswith("presk_example")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(site)
    yield
    for name in [name for name in sys.modules if name.startswith("presk_example")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.usefixtures("installed")
@pytest.mark.slow
def test_the_pass_the_function_and_the_chip_serve_a_model(cli, llama):
    network, ids = oracle(llama), some_ids(1, 9)
    unchanged = oracle_logits(network, ids)
    for layer in network.model.layers:
        layer.mlp.act_fn = torch.nn.Hardswish()
    logits = presk.load(llama, insert_pass=SWAP)(ids)
    assert gap(logits, oracle_logits(network, ids)) < 1e-4 < 0.01 < gap(logits, unchanged)

    prompt = ids[0].tolist()
    serve = ("serve", llama, "--ids", " ".join(map(str, prompt)), "--tokens=8", "--temperature=0")
    served = json.loads(cli(*serve, "--json", "--chip=lean", "--insert-pass", SWAP).out)
    assert served["cached"] and served["generated"] == oracle_greedy(network, prompt, 8)
    lean = presk.load(llama, insert_pass=SWAP, chip="lean").sequence().feed(prompt)
    assert lean.tobytes() == logits[0, -1].tobytes()

    dump = ("dump", llama, "--stage=realize")
    assert "group attention" in cli(*dump).out
    assert "group attention" not in (out := cli(*dump, "--chip=lean").out) and "group" in out


@pytest.mark.usefixtures("installed")
def test_the_op_is_the_head_of_a_cached_model(cli, llama, tmp_path):
    source = cli("dump", llama, "--stage=source").out
    source, count = re.subn(r"ein\[batch, seq, vocab\]\((\w+) \* ", r"-distance(\1, ", source)
    assert count == 1
    (path := tmp_path / "nearest.psk").write_text(source, "utf-8")
    network, ids = oracle(llama), some_ids(1, 7)
    with torch.inference_mode():
        hidden = network.model(torch.as_tensor(ids)).last_hidden_state[0, -1]
        expected = -((hidden - network.lm_head.weight) ** 2).sum(-1).numpy()
    context = presk.load(path, weights=llama).sequence()
    context.feed(ids[0, :4])
    assert gap(context.feed(ids[0, 4:]), expected) < 1e-5


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("backend", ["interp", "native"])
def test_the_ops_agree_with_pytorch(tmp_path, backend):
    (path := tmp_path / "a.psk").write_text(
        """dim B
        fn near(x : ℝ[..., 21], c : ℝ[5, 21]) = hard_sigmoid(distance(x, c) / real(2) - real(21))
        fn f(x : ℝ[B, 2, 21], c : ℝ[5, 21]) =
          (near(x, c), grad(λ y. sum(near(y, c)))(x), grad(λ d. sum(near(x, d)))(c))""",
        "utf-8",
    )
    torch.manual_seed(0)
    x, c = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((3, 2, 21), (5, 21)))
    y = torch.nn.functional.hardsigmoid(torch.cdist(x, c[None]) ** 2 / 2 - 21)
    y.sum().backward()
    assert y.min() == 0 and y.max() == 1 and x.grad.any()
    found = presk.compile(path, "f", backend=backend, realize="f64")(x.detach(), c.detach())
    for ours, theirs in zip(found, (y.detach(), x.grad, c.grad), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_cache_follows_an_installed_plugin(site, tmp_path):
    site = shutil.copytree(site, tmp_path / "site-packages")
    (path := tmp_path / "a.psk").write_text("fn f(x : ℝ[3]) = sigmoid(x)", "utf-8")

    def build(*inserted):
        return python(BUILD, path, *inserted, PYTHONPATH=str(site)).split()

    assert "presk_example" not in build()
    assert build() == ["False"]
    assert build(SWAP)[0] == "True"
    assert build(SWAP) == ["False", "importlib.metadata"]
    with open(site / "presk_example" / "functions.py", "a") as file:
        file.write("# changed\n")
    assert build(SWAP)[0] == "True"
    (metadata,) = site.glob("*.dist-info/METADATA")
    metadata.write_text(metadata.read_text().replace("0.1.0", "0.2.0"))
    assert build(SWAP)[0] == "True"


@pytest.mark.usefixtures("installed")
def test_an_uninstalled_plugin_leaves_no_code_behind(cli, site, tmp_path):
    (path := tmp_path / "a.psk").write_text("fn f(x : ℝ[3]) = hard_sigmoid(x)", "utf-8")
    assert cli("run", path, "--entry=f", "--backend=native").code == 0
    sys.path.remove(str(site))
    assert "E2001" in cli("run", path, "--entry=f", "--backend=native").err


def declare(folder, name):
    """Installs the entry point of a module `presk_NAME`, and returns a program."""
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[xdsl.universe]\n{name} = presk_{name}:UNIVERSE\n")
    (path := folder / "a.psk").write_text("fn f(x : ℝ[3]) = x", "utf-8")
    return path


def test_a_plugin_needs_nothing_but_xdsl(tmp_path, monkeypatch, capsys):
    path = declare(tmp_path, "stamp")
    (tmp_path / "presk_stamp.py").write_text(STAMP)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit):
        opt([str(path), "-p", "presk-lower{to=core},stamp{text=seen}"])
    assert 'stamp = "seen"' in capsys.readouterr().out


def test_a_broken_package_stops_only_what_asks_for_plugins(cli, tmp_path, monkeypatch):
    path = declare(tmp_path, "gone")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("run", path, "--entry=f", "--backend=native").code == 0
    outcome = cli("run", path, "--entry=f", "--insert-pass", SWAP)
    assert outcome.code == 2 and "the plug-in `gone` cannot be loaded" in outcome.err


def test_the_guide_shows_the_package_and_the_public_names():
    guide = (ROOT / "docs" / "plugins.md").read_text("utf-8")
    for path in (EXAMPLE / "pyproject.toml", *EXAMPLE.glob("presk_example/*.py")):
        assert f"file={path.relative_to(EXAMPLE)}\n{path.read_text('utf-8')}```" in guide
    listed = re.findall(r"`(\w+)`", guide.partition("## What is promised")[2])
    assert listed == presk.plugin.__all__
