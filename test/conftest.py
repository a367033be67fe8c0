import os
from dataclasses import dataclass

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRESK_CACHE", str(tmp_path_factory.mktemp("presk-cache")))
        patch.setenv("PRESK_VERIFY", "1")
        patch.setenv("PRESK_TRACEBACK", "1")
        for name in ("PRESK_THREADS", "PRESK_CACHE_LIMIT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _no_plugins_left():
    from presk.support import plugins

    yield
    plugins.unload()


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """`cli("check", path)` runs `presk` in this process and returns its Outcome."""
    from presk.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def _training_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture
def net(_training_folder, monkeypatch):
    """Enters a folder with only `net.psk` and its data. It is always the same, to compile once."""
    import shutil

    from training_runs import rows, write_data, write_net

    shutil.rmtree(_training_folder)
    _training_folder.mkdir()
    monkeypatch.chdir(_training_folder)
    write_net()
    write_data("rows.psk.d", *rows())
