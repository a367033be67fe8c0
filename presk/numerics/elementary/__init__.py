"""Elementary functions as branch-free machine recipes, for `f32` and `f64`.

docs/numerics.md gives the method and the tested error bound of each.
"""

from presk.numerics.elementary.exponential import (
    erf,
    exp,
    gelu,
    normal_cdf,
    normal_pdf,
    sigmoid,
    tanh,
)
from presk.numerics.elementary.logarithm import log
from presk.numerics.elementary.trigonometric import cos, sin

__all__ = ["cos", "erf", "exp", "gelu", "log", "normal_cdf", "normal_pdf", "sigmoid", "sin", "tanh"]
