import pytest

from presk.analysis.polyhedra import Conditions, UndecidedError
from presk.dialects.core.index_form import Index
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.support.diagnostics import NotCausalError
from presk.support.dims import Dim

ATTENTION = """\
dim T
fn f(x : ℝ[seq: T]) -> ℝ[seq: T] =
  let p = softmax(axis seq2, ein[seq, seq2](x * x), where = causal_mask(seq: T))
  ein[seq](p * x)
"""


def test_names_that_are_words_of_isl_and_numbers_past_64_bits():
    conditions, large = Conditions(), Dim.of(2**70)
    within = conditions.within({"exists": Dim.of("mod"), "größe": Dim.of("$all_rows")})
    multiple = Index.of("exists") * large + Index.of("größe") * large
    assert conditions.can_hold([*within, conditions.compare(multiple, "=", large * 3)])
    assert not conditions.can_hold([*within, conditions.compare(multiple, "=", large + 1)])


def test_a_condition_with_exponentially_many_cases_is_given_up(monkeypatch):
    monkeypatch.setattr("presk.analysis.polyhedra.MOST_OPERATIONS", 100_000)
    conditions, (i, j) = Conditions(), map(Index.of, "ij")
    either = (
        f"({conditions.compare(i + j * Dim.of(k), '<', Dim.of('N') + k * k)}"
        f" or {conditions.compare(i * Dim.of(k) + j, '>', Dim.of('M') - k)})"
        for k in range(2, 42)
    )
    with pytest.raises(UndecidedError):
        conditions.can_hold(list(either))
    assert conditions.can_hold(conditions.within({"i": Dim.of(3)}))


def test_what_is_given_up_is_not_taken_as_proved(tmp_path, monkeypatch):
    monkeypatch.setattr("presk.analysis.polyhedra.MOST_OPERATIONS", 1)
    assert not Conditions().always_has({"i": Dim.of(3)}, {"j": Dim.of(3)}, "0 = 0")
    (path := tmp_path / "f.psk").write_text(ATTENTION, "utf-8")
    with pytest.raises(NotCausalError, match="too many cases"):
        Compilation(path, Options("f", cached=True)).final("core")
