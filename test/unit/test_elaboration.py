"""Imports, constants, dimensions, aliases, modules and assertions."""

import itertools
import random

import pytest
from programs import checked, codes, diagnostics

from presk.frontend.solver import Goal
from presk.support.diagnostics import UsageError
from presk.support.dims import Dim

UNIT = "module U { param w : ℝ[2] }\nmodule G{N : dim} { param w : ℝ[N] }\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("const A = B\nconst B = 1", "E1001"),
        ("type A = B\ntype B = ℝ", "E1001"),
        ("type A = ℝ[N]\nconst N = 2", ""),
        ("dim T <= N\nconst N = 2", "E1001"),
        ("fn f(x : m.T) = x", "E1001"),
        ("model X = Nothing", "E1001"),
        ("const A = 1 / 2\ntype T = ℝ[A]", "E1005 E1001"),
        ("const A = 1 - 2", "E1005"),
        ("const A = 0.5", "E1005"),
        ("dim T\nconst A = T", "E1005"),
        ("const A = 18446744073709551615 + 1", "E1005"),
        ("type A = ℝ[18446744073709551616]", "E1005"),
        ("const A = " + "9" * 5000, "E1005"),
        ("const A : f64 = 1e999999999", "E1005"),
        ("const A : f64 = 1e400", "E1005"),
        ("dim N\ntype A = ℝ[4 * N / 2]", ""),
        ("dim N\nstatic assert 2 * N % 2 == 0\ntype A = ℝ[N / 2]", "E1006"),
        ("dim N\ntype A = ℝ[N * N]", "E1007"),
        ("dim N\ntype A = ℝ[4 / N]", "E1007"),
        ("const A = 4 / 0", "E1007"),
        ("const A = 5 % 2", "E1007"),
        ("const A = 2^3", "E1007"),
        ("type A = ℝ[1.5]", "E1007"),
        ("const E : f64 = 2.0\ntype A = ℝ[E]", "E1007"),
        ("static assert 3", "E1007"),
        ("static assert 4 % 2 == 1", "E1007"),
        ("static assert 1 < 2 < 3", "E1007"),
        ("const A = 1\ndim A\ntype A = ℝ\nmodule A { }\nfn A() = 1", ""),
        ("const A = 1\nconst A = 2\ndim T\ndim T", "E1008 E1008"),
        ("module M { param a, a : ℝ }", "E1008"),
        ("fn f(x : ℝ, x : ℝ) = x", "E1008"),
        ("const A : int = 1", "E1009"),
        ("module M { param a : idx[2] }", "E1009"),
        ("fn f(x : ℝ, p : params x) = x", "E1009"),
        (UNIT + "module M { use a : G{2}(U) }", "E1009"),
        ("type A = ℝ[2, ...]", "E1010"),
        ("type A = ℝ[" + "1, " * 17 + "]", "E1010"),
        ("fn f{N : nat}() = 1", "E1010"),
        (UNIT + "fn f(p : params G) = p", "E1003"),
        (UNIT + "fn f(g : G{1, 2}) = 1", "E1003"),
        (UNIT + "module M { use a : stack(U) }", "E1003"),
        (UNIT + "module M { use a : stack{2}(U, U) }", "E1003"),
        ("module M { use a : Later{2} }\nmodule Later{N : dim} { }", ""),
        (UNIT + "type P = params U\ntype Two = G{2}\nmodule M { use a : Two }", ""),
        ("module A { use b : B }\nmodule B { use a : stack{2}(A) }", "E2016"),
        ("module M { param w : ℝ init = normal(std = 1) }", "E2013"),
        ("module M { param w : ℝ init = zeros() }", "E2013"),
        (UNIT + "module M{L : dim} { use a : stack{L}(U) }", "E5002"),
        ("fn f(x : ℝ[N, N], y : ℝ[N + 1]) -> ℝ[N, N] = x\nfn g(x : ℝ[N]) = x", "W0001 W0001"),
        ("fn f(n : nat = 0.5) = n", "E2002"),
    ],
    ids=lambda text: text[-40:],
)
def test_declarations(text, expected):
    assert codes(text) == expected


def test_constants_are_exact_and_follow_a_replaced_one():
    text = "const A = 7 / 2 * 4\nconst B = A * 1.5\nconst E : f64 = -1 / A\nconst F : f64 = 0.1"
    assert checked(text).main.constants == {"A": 14, "B": 21, "E": -1 / 14, "F": 0.1}
    assert checked(text, A=2, F=3).main.constants == {"A": 2, "B": 3, "E": -0.5, "F": 3.0}
    for wrong in (0.5, -1, 2**64):
        with pytest.raises(UsageError, match="`A` takes a natural"):
            checked(text, A=wrong)
    (error,) = diagnostics("const WIDTH = 1", WIDHT=2)
    assert (error.code, error.labels, error.help) == ("E1011", (), "did you mean `WIDTH`?")


@pytest.mark.parametrize(
    ("claim", "reason"),
    [
        ("T <= 8", None),
        ("8 >= S", None),
        ("S + T < 17", None),
        ("N + 1 > 0", None),
        ("(4 * N + 2) % 2 == 0", None),
        ("2 * (N + 1) == N + 2 + N", None),
        ("T < 8", "`T < 8` fails at T = 8, S = 0"),
        ("N > 0", "`0 < N` fails at N = 0"),
        ("S == T", "`S == T` fails at T = 1, S = 0"),
        ("N % 3 == 0", "`3 divides N` fails at N = 1"),
        ("3 * N / 2 <= 8 - N", "`3*N/2 <= -N + 8` fails at N = 4"),
        ("N <= 5000", "`N <= 5000` cannot be proved"),
    ],
)
def test_assertions(claim, reason):
    found = diagnostics(f"dim N\ndim T <= 8\ndim S <= T\nstatic assert {claim}")
    assert [(d.code, d.labels[0].text) for d in found] == ([("E1004", reason)] if reason else [])


def test_the_solver_agrees_with_enumeration():
    draw = random.Random(0)
    a, b = Dim.of("A#0"), Dim.of("B#1")
    bounds = {"A#0": Dim.of(5), "B#1": a + 2}
    points = [{"A#0": x, "B#1": y} for x, y in itertools.product(range(6), range(8)) if y <= x + 2]
    for _ in range(60):
        form = a * draw.randint(-3, 3) + b * draw.randint(-3, 3) + draw.randint(-2, 25)
        goal = Goal(Dim(), "<=", form)
        holds = all(form.evaluate(point) >= 0 for point in points)
        assert goal.is_proved(bounds) == holds
        if not holds and form.terms:
            assert form.evaluate(goal.counterexample(bounds)) < 0


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "base.psk").write_text(
        "const W = 3\nmodule Unit { param w : ℝ[W] }", "utf-8"
    )
    (tmp_path / "lib" / "mid.psk").write_text(
        'import "base.psk" as base\nconst W = 4\ndim T\ntype Row = ℝ[t: T]\n'
        "fn total(x : Row) = sum(x)\nfn same(p : params base.Unit) = p",
        "utf-8",
    )
    return tmp_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fn f(x : m.Row, y : ℝ[m.T]) = m.total(x + y) * real(m.W) * real(m.T)", ""),
        ("fn f(x : ℝ[5]) = m.total(x)", ""),
        ('import "lib/../lib/base.psk" as b\nfn f(p : params b.Unit) = m.same(p)', ""),
        ("dim T\nfn f(x : ℝ[T]) -> ℝ[m.T] = x", "E2006 E2011"),
        ("module Unit { param w : ℝ[3] }\nfn f(p : params Unit) = m.same(p)", "E2002"),
        ("fn g(x : m.Row) = x\nfn f(x : ℝ[5]) = g(x)", "E2006"),
        ("type A = ℝ[m.base.W]", "E1001"),
        ("fn f(x : ℝ) = m.totl(x)", "E2001"),
        ("fn f() = m.total", "E2012"),
        ('import "lib/base.psk" as m', "E1008"),
        (
            'import "lib" as a\nimport "absent.psk" as b\nimport "std/absent" as c',
            "E1002 E1002 E1002",
        ),
    ],
)
def test_imports(folder, text, expected):
    assert codes(f'import "lib/mid.psk" as m\n{text}') == expected


def test_a_replaced_constant_reaches_every_file(folder):
    program = checked('import "lib/mid.psk" as m\nconst W = 5', W=9)
    assert [file.constants["W"] for file in program.files] == [9, 9, 9]
    assert list(program.sources) == ["lib/base.psk", "lib/mid.psk", "test.psk"]


def test_an_import_cycle_is_named(folder):
    for name, other in ("ab", "ba"):
        (folder / f"{name}.psk").write_text(f'import "{other}.psk" as other')
    (error,) = diagnostics('import "a.psk" as a')
    assert error.code == "E1002" and "a.psk -> b.psk -> a.psk" in error.message


def test_a_long_chain_of_imports_is_refused(folder):
    for n in range(120):
        (folder / f"{n}.psk").write_text(f'import "{n + 1}.psk" as next')
    (error,) = diagnostics('import "0.psk" as first')
    assert error.code == "E1002" and "deep" in error.message


def test_types_that_double_on_every_line_are_refused():
    aliases = "".join(f"type T{n + 1} = (T{n}, T{n})\n" for n in range(60))
    assert codes(f"type T0 = ℝ\n{aliases}").startswith("E1009")
    assert codes("fn f(x : ℝ) =\n" + "let x = (x, x)\n" * 60 + "x") == "E2002"
    assert codes("fn f(x : ℝ) =\n" + "let x = (x,)\n" * 3000 + "x") == "E2002"
