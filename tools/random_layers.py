"""The moves of random programs that the fast kernels are for: large products of many kinds."""

from __future__ import annotations

from random_bodies import Axes, Axis, Body, Moves, Value, ein, others, real, require, shape

from presk.support.dims import Dim

move = Moves()


def _axis(body: Body, *lengths: int) -> Axis:
    return body.file.name("a"), Dim.of(body.random.choice(lengths))


def _shuffled(body: Body, axes: Axes) -> Axes:
    return tuple(body.random.sample(axes, len(axes)))


def _with_width(body: Body, x: Value, width: Axis) -> Value:
    """An input with a new last axis, in which `x` takes part."""
    require(body.file.fits(axes := (*x.axes[:-1], width), 3))
    fresh = body.formal(real(axes))
    if x is body.values[0] and body.depth == 0:
        return body.let(fresh, axes)
    return body.let(f"{fresh} + tanh({body.reduced(x, axes)})", axes)


@move(5)
def many_axes(body: Body, x: Value) -> None:
    """Two factors, with summed, shared and free axes in any order."""
    summed = body.some(x.axes, 1)
    kept, new = others(x.axes, *summed), ()
    shared = body.some(kept) if body.random.random() < 0.4 else ()
    for _ in range(body.random.choice((1, 2, 2, 3))):
        new += (body.file.axis(max(kept, summed + shared, key=len) + new),)
    require(body.file.fits(kept + new) and body.file.fits(summed + shared + new))
    require(body.file.fits((*x.axes, *new[:1]), 100))
    factors = _shuffled(body, (x.name, body.operand(_shuffled(body, summed + shared + new))))
    result = _shuffled(body, kept + new)
    body.let(ein(result, *factors), result)


@move(5)
def linear(body: Body, x: Value) -> None:
    """Of a width that grouped weights can have, and perhaps with a bias or a gate."""
    inner, outer = _axis(body, 32, 64, 64, 96, 128, 192, 320), body.file.axis(x.axes[:-1], True)
    require(body.file.fits((inner, outer), 4))
    x = _with_width(body, x, inner)
    axes = (*x.axes[:-1], outer)

    def product() -> str:
        matrix = (inner, outer) if body.random.random() < 0.7 else (outer, inner)
        return f"({ein(axes, x.name, body.operand(matrix))} * real(0.125))"

    kind, y = body.random.randrange(4), product()
    if kind == 0:
        y = f"erf({y} + {body.operand((outer,))})"
    elif kind == 1:
        y = f"sigmoid({y}) * {product()}"
    body.let(y, axes)


@move(2)
def routed(body: Body, x: Value) -> None:
    """Each row looks up its own matrix."""
    require(len(x.axes) >= 2)
    experts, outer = _axis(body, 1, 2, 3, 8), body.file.axis(x.axes[:-1], True)
    choices = (_axis(body, 1, 2, 3),) * (body.random.random() < 0.5)
    rows, matrices = (*x.axes[:-1], *choices), (experts, x.axes[-1], outer)
    require(body.file.fits(matrices, 4) and body.file.fits((*rows, outer)))
    require(body.file.fits((*rows, *matrices[1:]), 12))
    chosen = body.formal(f"idx[{experts[1]}]{shape(rows)}")
    looked_up = f"{body.operand(matrices)}[{experts[0]}: {chosen}]"
    body.let(ein((*rows, outer), x.name, looked_up), (*rows, outer))


@move(3)
def banded_attention(body: Body, x: Value) -> None:
    """Over a window or a padded batch, with keys that several heads may share."""
    require(len(x.axes) >= 2)
    time, feature = body.random.choice(x.axes[:-1]), x.axes[-1]
    twin, rest = (time[0] + "2", time[1]), others(x.axes, time, feature)
    require(not time[0].endswith("2") and twin[0] not in dict(x.axes))
    scores = (*rest, time, twin)
    require(body.file.fits(scores, 2) and body.file.fits((*x.axes, twin), 100))
    shared = others(x.axes, *rest[-1:]) if body.random.random() < 0.5 else x.axes
    k, v = body.operand(shared), body.operand(shared)
    window = f", window: {body.random.choice((1, 2, 5, 16, 37, 129))}"
    mask = f"causal_mask({time[0]}: {time[1]}{window * (body.random.random() < 0.6)})"
    if body.random.random() < 0.3:
        own = f"positions({time[0]}: {time[1]}) == positions({twin[0]}: {time[1]})"
        mask = f"and({mask}, or({own}, {body.formal('bool' + shape((*rest[:1], twin)))}))"
    logits = f"{ein(scores, x.name, k)} * real(0.125)"
    body.let(ein(x.axes, f"softmax(axis {twin[0]}, {logits}, where = {mask})", v), x.axes)


@move(2)
def convolution(body: Body, x: Value) -> None:
    """In two dimensions, with padding; plain, or channel by channel."""
    require(len(x.axes) >= 3)
    size, stride = body.random.choice((1, 2, 3, 3, 5)), body.random.choice((1, 1, 2))
    text, kernel, places = x.name, (), ()
    for name, length in x.axes[-3:-1]:
        require(stride == 1 or not length.terms)
        count = length if stride == 1 else Dim.of((int(length.offset) - 1) // stride + 1)
        kernel, places = (*kernel, _axis(body, size)), (*places, (name, count))
        text = f"pad(axis {name}, before: {size // 2}, after: {(size - 1) // 2}, {text})"
        text = f"window(axis {name}, {kernel[-1][0]}: {size}, stride: {stride}, {text})"
    kept, channels = (*x.axes[:-3], *places), x.axes[-1]
    outer = body.file.axis(kept, True) if body.random.random() < 0.7 else channels
    weights = tuple(dict.fromkeys((*kernel, channels, outer)))
    require(body.file.fits(weights, 4) and body.file.fits((*kept, *kernel, channels), 12))
    body.let(ein((*kept, outer), text, body.operand(weights)), (*kept, outer))
