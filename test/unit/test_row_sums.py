"""Which objectives are sums or means over their rows. Each answer is also checked by value."""

import numpy as np
import pytest

from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.interp import run_function, to_float64
from presk.train.rows import Mixing, reduction_of

SOURCE = """
dim B
type Rows = ℝ[batch: B, c: 2]
module Plain {
  param g : ℝ[c: 2]
  fn apply(x : Rows) -> Rows = tanh(x * g)
  fn centred(x : Rows) -> Rows = (x - mean(axis batch, x)) * g
  fn penalised(s : (Rows, ℝ)) -> (Rows, ℝ) =
    let (x, p) = s
    (x * g, p + mean(x^2))
}
module M {
  param w : ℝ[c: 2]
  use layers : stack{2}(Plain)
  fn loss(x : Rows) -> ℝ =
 %s
}
"""


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("mean(tanh(x * w))", "mean"),
        ("sum(exp(x) * w)", "sum"),
        ("sum(x^2) / real(B)", "mean"),
        ("real(3) * sum(x^2 / real(2 * B)) - mean(x)", "mean"),
        ("mean(x^2) * real(B)", "sum"),
        ("mean(x^2) + sum(w^2)", "mean"),
        ("sum(mean(axis batch, x^2) * w) / sum(w^2)", "mean"),
        ("ein[](x * x)", "sum"),
        ("mean(tanh(merge(axis batch, axis c, x)))", "mean"),
        ("mean(softmax(axis c, layers.apply(x))^2)", "mean"),
        ("let (y, p) = layers.penalised((x, real(0)))\n mean(y) + p", "mean"),
        ("let unused = softmax(axis batch, x)\n mean(x)", "mean"),
        ("mean(grad(λ v. sum(tanh(v * w)))(x)^2)", "mean"),
        ("sum(x^2) + sum(w^2)", "grow differently"),
        ("sum(x^2) + mean(x)", "grow differently"),
        ("sqrt(mean(x^2))", "`sqrt` is applied to a sum"),
        ("sum(x) / sum(x^2)", "applied to a sum"),
        ("mean(x) * mean(x^2)", "with another"),
        ("mean(layers.centred(x)^2)", "each row with a sum"),
        ("mean(softmax(axis batch, x)^2)", "across the rows"),
        ("mean(x * real(positions(batch: B)))", "batch's size"),
        ("mean(tanh(x * real(B)))", "batch's size"),
        ("sum(x) / real(B + 1)", "batch's size"),
        ("mean(x) / real(B)", "a power of the batch's size"),
        ("mean(ein[batch, batch2](x * x)^2)", "pairs each row"),
        ("sum(x[batch: 0])", "across the rows"),
    ],
)
def test_an_objective_is_proved_a_row_sum_only_if_it_is_one(objective, expected):
    compilation = Compilation("m.psk", Options("M.loss"), SOURCE % objective)
    function, draw = only_function(compilation.core), np.random.default_rng(0)
    found = reduction_of(function)
    assert expected in found.reason if isinstance(found, Mixing) else found == expected

    w, g, x = draw.normal(size=2), draw.normal(size=(2, 2)), draw.normal(size=(4, 2))
    whole, first, second = (
        float(to_float64(run_function(function, [w, g, rows], {"B": len(rows)}, 64)[0]))
        for rows in (x, x[:2], x[2:])
    )
    holds = {"sum": first + second, "mean": (first + second) / 2}
    assert [k for k, value in holds.items() if np.isclose(value, whole, 1e-12, 0)] == (
        [] if isinstance(found, Mixing) else [found]
    )
