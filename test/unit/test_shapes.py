from presk.support.dims import Dim
from presk.support.shapes import solve

A, B = Dim.of("A"), Dim.of("B")


def test_lengths_are_solved_together():
    assert solve([(A + B, 7), (A * 2 - B + 1, 3)], {"C": 9}) == {"A": 3, "B": 4, "C": 9}


def test_only_naturals_that_are_fixed_are_found():
    for equation in ((A + B, 7), (A * 2, 3), (A + 1, 0)):
        assert solve([equation], {}) == {}


def test_the_first_word_stands():
    assert solve([(A, 1), (A, 2), (B, 3)], {"B": 4}) == {"A": 1, "B": 4}
