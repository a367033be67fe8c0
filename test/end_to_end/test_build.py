"""What the disk cache's key must notice."""

from dataclasses import replace

import numpy as np
import pytest

from presk.driver import build as building
from presk.driver.build import Builder, build, describe
from presk.driver.options import Options
from presk.runtime.executable import Executable
from presk.support.diagnostics import UsageError

OPTIONS = Options(entry="f")
MAIN = 'import "lib.psk" as lib\nfn f(x : ℝ[n: N]) -> ℝ[n: N] = x * real(lib.K)\n'


@pytest.fixture
def main(tmp_path):
    (tmp_path / "lib.psk").write_text("const K = 2\n")
    (tmp_path / "main.psk").write_text(MAIN, "utf-8")
    return tmp_path / "main.psk"


def outcome(path, options=OPTIONS):
    built = build(path, options)
    (result,) = Executable(built.artifact, 1).run({"x": np.array([1.0])}, {"N": 1})
    return built.compiled, result[0]


def test_a_change_of_source_import_or_option_compiles_again(main):
    assert [outcome(main), outcome(main)] == [(True, 2), (False, 2)]
    (main.parent / "lib.psk").write_text("const K = 3\n")
    assert [outcome(main), outcome(main)] == [(True, 3), (False, 3)]
    main.write_text(MAIN.replace("x *", "x +"), "utf-8")
    assert outcome(main) == (True, 4)
    assert outcome(main, replace(OPTIONS, consts=(("K", 7),))) == (True, 8)


def test_another_cpu_or_compiler_compiles_again(main, monkeypatch):
    assert build(main, OPTIONS).compiled
    monkeypatch.setenv("PRESK_CPU", "avx512-shaped")
    assert build(main, OPTIONS).compiled
    monkeypatch.setattr(building, "compiler_digest", lambda: "the next version")
    assert build(main, OPTIONS).compiled


def test_a_hit_has_the_warnings_and_signature_of_the_compilation(main):
    cold, warm = build(main, OPTIONS), build(main, OPTIONS)
    assert [warning.code for warning in cold.warnings] == ["W0001"]
    assert (warm.warnings, warm.artifact) == (cold.warnings, cold.artifact)
    assert describe(main, OPTIONS) == describe(main, OPTIONS)
    assert describe(main, OPTIONS).signature == warm.signature


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_builder_keeps_the_program_that_it_first_read(main, monkeypatch, is_warm):
    monkeypatch.chdir(main.parent)
    if is_warm:
        describe(main.name, OPTIONS)
    builder = Builder(main.name)
    builder.describe(OPTIONS)
    main.write_text(MAIN.replace("x *", "x +"), "utf-8")
    assert outcome(main.name) == (True, 3)
    monkeypatch.chdir(main.parent.parent)
    executable = Executable(builder.build(OPTIONS).artifact, 1)
    assert executable.run({"x": np.array([1.0])}, {"N": 1})[0].tolist() == [2]


def test_a_builder_never_mixes_two_versions_of_an_import(main):
    describe(main, OPTIONS)
    builder = Builder(main)
    builder.describe(OPTIONS)
    (main.parent / "lib.psk").write_text("const K = 3\n")
    assert outcome(main) == (True, 3)
    with pytest.raises(UsageError, match="imports has changed"):
        builder.build(OPTIONS)
