import numpy as np
from numpy_machine import number

from presk.numerics import draws
from presk.support import keys

KEY = keys.key(7)
WORDS = [number(word, "i32") for word in np.frombuffer(KEY, "<i4")]


def test_a_block_is_two_pieces_of_the_stream():
    counters = [0, 1, 2**31, 2**32 + 5]
    words = np.array([word.handle for word in draws.block(WORDS, number(counters, "i64"))])
    for counter, block in zip(counters, words.T):
        assert block.tobytes() == keys.split(KEY, 2 * counter) + keys.split(KEY, 2 * counter + 1)


def test_uniform_is_the_draw_at_its_index():
    for start in (0, 2**35 - 50):
        drawn = draws.uniform(WORDS, number(start + np.arange(100), "i64"))
        assert np.array_equal(drawn.handle, keys.uniforms(KEY, 100, start))
