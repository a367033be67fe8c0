import math

import numpy as np
import pytest

from presk.support import fdlibm, keys

KEY = keys.key(0)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (keys.expand(0), "ecf273f981b5cd4587f0467306ad6cadd0d0a3e33317e767f29bea72d78a7dfe"),
        (KEY, "b2f7f581d6de3c06a822fd6e7e8265fbc00f8401696a5bdc34f5a6d2ff3f922f"),
        (keys.split(KEY, 1), "3a7d7002d4578167bba9b135c9d7af977df565d4b59e2a60ae430344b6baad21"),
        (keys.child(KEY, 1), "043ab63948cb34f87e436e70b73e3332cfcc29951e3b0f9622dacb5f1daf4e64"),
    ],
)
def test_keys_match_the_published_vectors(actual, expected):
    assert actual.hex() == expected


def test_the_zero_key_gives_the_stream_of_rfc_8439():
    assert keys.split(bytes(32), 0).hex().startswith("76b8e0ada0f13d90405d6ae55386bd28")
    assert keys.split(bytes(32), 2).hex().startswith("9f07e7be5551387a98ba977c732d080d")


def test_uniforms():
    assert keys.uniforms(KEY, 2).tolist() == [0.40092809368987226, 0.8561860085287412]
    assert np.array_equal(keys.uniforms(KEY, 5, start=39_995), keys.uniforms(KEY, 40_000)[-5:])
    assert keys.uniforms(KEY, 0).shape == keys.normals(KEY, 0).shape == (0,)


def test_normals_have_the_published_bits():
    bits = keys.normals(KEY, 100_004).view(np.uint64).tolist()
    assert bits[:4] == [
        0x3FEAC568A525E1D1,
        0xBFC884E0B5405ABC,
        0xBFF1FEB45F60E89A,
        0x3FEE552E3FBD0476,
    ]
    digest = 0xCBF29CE484222325
    for word in bits[4:]:
        digest = (digest ^ word) * 0x100000001B3 % 2**64
    assert digest == 0xF10AF503ABDAB221


def test_a_first_uniform_of_zero_is_drawn_again(monkeypatch):
    stream = np.array([0.5, 0.0, 0.0, 0.0, 0.25, 0.5, 0.125, 0.0, 0.9, 0.9])
    monkeypatch.setattr(keys, "uniforms", lambda _, count, start: stream[start : start + count])
    radii = [math.sqrt(-2 * math.log(u)) for u in (0.5, 0.25, 0.125)]
    assert keys.normals(KEY, 3) == pytest.approx([radii[0], -radii[1], radii[2]], rel=1e-15)


def test_cos_keeps_its_accuracy_beside_multiples_of_a_quarter_turn():
    offsets = np.array([0, 1e-15, -1e-12, 1e-9, -1e-7])
    x = (np.arange(1, 5)[:, None] * math.pi / 2 + offsets).ravel()
    assert fdlibm.cos(x) == pytest.approx([math.cos(v) for v in x], rel=3e-16, abs=0)


@pytest.mark.parametrize(
    ("seed", "epoch", "order"),
    [(0, 1, "104253"), (0, 2, "124503"), (1234, 1, "2053847196"), (1234, 2, "5296738140")],
)
def test_shuffle(seed, epoch, order):
    assert list(keys.shuffle(seed, epoch, len(order))) == [int(digit) for digit in order]


def test_many_children_and_their_first_draws_equal_those_made_one_by_one():
    parent = keys.key(7)
    children = keys.children(parent, 254, 5)
    assert children == [keys.child(parent, n) for n in range(254, 259)]
    assert keys.first_uniforms(children).tolist() == [keys.uniforms(k, 1)[0] for k in children]
