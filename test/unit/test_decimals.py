import numpy as np
import pytest

from presk.interp import format_real
from presk.support.decimals import format_float, scientific, shortest


@pytest.mark.parametrize("digits", [1, 3, 12, 17, 800])
def test_machine_numbers_print_as_the_exact_interpreter_prints_them(digits):
    patterns = np.random.default_rng(0).integers(0, 2**64, 100, np.uint64).view(np.float64)
    edges = [m * 10.0**e for m in (1, 2.5, -9.9999999999999) for e in range(-8, 20)]
    for value in [*patterns.tolist(), *edges, -0.0, 5e-324, np.inf, -np.inf, np.nan]:
        assert format_float(value, digits) == format_real(value, digits)


def test_shortest_digits_have_no_exponent():
    shown = [shortest(x) for x in (1.0, 100.0, -0.5, 1e-7, 1e22)]
    assert shown == ["1", "100", "-0.5", "0.0000001", "1" + "0" * 22]


def test_an_exponent_is_bare():
    assert [scientific(x, 3) for x in (0.05, 1200, np.inf)] == ["5.000e-2", "1.200e3", "inf"]
