"""The rules by which Core's passes rewrite, by name and as formulas."""

from __future__ import annotations

from presk.passes.core.optimize.chains import REGROUP
from presk.passes.core.optimize.rules import RULES, Pattern
from presk.reports.equations import literal, scalar
from presk.reports.notation import Formula

_BY_PASS = {
    "core-round": "round",
    "core-simplify": "merge the merges",
    "core-carry-support": "sum the kept terms",
}
"""Of the passes that have one rule. `core-decompose` has one for each op that it takes apart."""

_FORMULAS = {
    "balance": r"x \cdot W = \left((x - \mu) \odot g\right) \cdot W' + b",
    "rotate": r"x \cdot W = (x \cdot R) \cdot (R^{-1} \cdot W)",
    "centre": r"\textrm{softmax}(x \cdot W) = \textrm{softmax}\left(x \cdot (W - \bar{w})\right)",
    "mean": r"\textrm{mean}(x) = \frac{\sum x}{n}",
    "softmax": r"\textrm{softmax}(x) = \frac{e^{x - \max x}}{\sum e^{x - \max x}}",
    "cross_entropy": r"\textrm{cross\_entropy}(x, y) = \log \sum e^{x - \max x} - (x - \max x)_y",
    "top_k": r"i_k = \textrm{argmax}_{i \notin \{i_1, \ldots, i_{k-1}\}}\, x_i",
    "pad": r"\textrm{pad}(x) = \textrm{concat}(0, x, 0)",
    "dropout_mask": r"0 \le \textrm{rate} < 1",
    "round": r"x \to \textrm{round}(x)",
    "merge the merges": r"\textrm{merge}(\textrm{merge}(x)) = \textrm{merge}(x)",
    "sum the kept terms": r"\sum \textrm{where}(m, x, 0) = \sum_{m} x",
    REGROUP: r"(a \cdot b) \cdot c = a \cdot (b \cdot c)",
}
_IDENTITIES = {str(rule): rule for rule in RULES}


def usual_rule(done: str, kind: str) -> str:
    """For what the pass `done` made of an op of this kind, if it has named no rule itself."""
    return kind if done == "core-decompose" and kind else _BY_PASS.get(done, done)


def _spelled(pattern: Pattern) -> Formula:
    if isinstance(pattern, tuple):
        return scalar(pattern[0], list(map(_spelled, pattern[1])))
    return Formula.name(pattern) if isinstance(pattern, str) else literal(pattern)


def formula_of(rule: str) -> str | None:
    """In LaTeX. A plug-in's pass has none."""
    if rule in _IDENTITIES:
        return " = ".join(_spelled(side).tex for side in _IDENTITIES[rule].patterns)
    return _FORMULAS.get(rule)
