"""presk as a user gets it: installed outside the checkout, with no torch and no C compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command, cwd, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PRESK"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds an empty environment, and a repository with the working tree committed."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(ROOT / "presk", home / "clone" / "presk")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, home / "clone")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call("git", *author, *command, cwd=home / "clone")
    call(sys.executable, "-m", "venv", "env", cwd=home)
    return home


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_presk_generates_text(home, source):
    bin = home / "env" / "bin"
    pip = (bin / "python", "-m", "pip", "--quiet")
    package = f"git+{(home / 'clone').as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", package, cwd=home)
        (package,) = (home / "wheels").iterdir()
    call(*pip, "uninstall", "--yes", "presk", cwd=home)
    call(*pip, "install", "--no-compile", package, cwd=home)

    bare = {"PATH": str(bin), "PRESK_CACHE": str(home / f"cache-{source}")}
    probe = "import importlib.util as u; print(u.find_spec('torch'), u.find_spec('presk').origin)"
    assert call(bin / "python", "-c", probe, cwd=home, **bare).startswith(f"None {home}")
    serve = ("serve", "openai-community/gpt2", "--temperature", "0", "--tokens", "4", "--prompt")
    text = call(bin / "presk", *serve, "1, 2, 3, 4,", cwd=home, **bare)
    assert text == " 5, 6,\n"
    # transformers holds the other tests at an older `tokenizers`, with another interface.
    probe = (
        "from presk.io.tokenizer import *; print(ascii(normalized('e\\u0301', {'type': 'NFC'})))"
    )
    assert call(bin / "python", "-c", probe, cwd=home, **bare) == "'\\xe9'\n"
    for tool in ("presk-opt", "presk-translate"):
        assert tool in call(bin / tool, "--help", cwd=home, **bare)
