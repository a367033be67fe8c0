"""Random well-typed Presk programs, each made from a seed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

import random_control
import random_layers
from random_bodies import (
    HEAD_SIZE,
    HEADS,
    VARIABLES,
    Axes,
    Body,
    DoesNotApplyError,
    File,
    Moves,
    Scale,
    Value,
    count,
    others,
    real,
    replaced,
    require,
    shape,
)

from presk.support.dims import Dim

ENTRY = "main"
CONTROL_FROM = 1000
"""Seeds from here on also draw the moves of `random_control`."""
LAYERS_FROM = 100_000
"""And from here on those of `random_layers`. These programs are shorter, and some are wide."""

NARROW = Scale()
WIDE = Scale(
    (
        1,
        2,
        3,
        3,
        5,
        6,
        7,
        8,
        11,
        13,
        15,
        16,
        17,
        24,
        31,
        32,
        33,
        49,
        64,
        65,
        96,
        127,
        129,
        257,
        530,
    ),
    (1, 2, 6, 7, 9, 16, 25, 33, 50, 97, 128, 131, 260),
    elements=40_000,
    rank=6,
)

move = Moves()


@dataclass(frozen=True)
class Program:
    source: str
    dims: Mapping[str, int]
    large_dims: Mapping[str, int]
    """Too large for the reference, and large enough to be divided among threads."""
    shapes: frozenset[Axes]
    types: Mapping[str, str]
    """Of the reals that a `let` names."""


@move(6)
def unary(body: Body, x: Value) -> None:
    plain = [f"{f}(#)" for f in ("sin", "cos", "tanh", "sigmoid", "gelu", "relu", "abs", "-")]
    guarded = ["exp(min(#, real(2)))", "log(#^2 + real(0.5))", "sqrt(abs(#) + real(1))"]
    other = ["#^3 * real(0.125)", "#^0 - #", "clamp(#, -real(0.75), (0.5 : ℝ))", "# / real(3 * 2)"]
    body.let(body.random.choice(plain + guarded + other).replace("#", x.name), x.axes)


@move(5)
def binary(body: Body, x: Value) -> None:
    y = body.operand(x.axes if body.random.random() < 0.4 else body.some(x.axes))
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} / ({}^2 + real(1))", "max({}, {})", "min({}, {})"]
    body.let(body.random.choice(forms).format(x.name, y), x.axes)


@move(2)
def join(body: Body, x: Value) -> None:
    """Reads an earlier value again, whatever its shape."""
    earlier = body.reduced(body.one(body.values), x.axes)
    body.let(f"{x.name} {body.random.choice('+-*')} tanh({earlier})", x.axes)


@move(2)
def reduction(body: Body, x: Value) -> None:
    kind, axis = body.random.choice(("sum", "mean")), body.one(x.axes)
    if body.random.random() < 0.15:
        body.let(f"{kind}({x.name})", ())
    else:
        body.let(f"{kind}(axis {axis[0]}, {x.name})", others(x.axes, axis))


@move(3)
def product(body: Body, x: Value) -> None:
    require(x.axes)
    new: Axes = ()
    for _ in range(body.random.choice((0, 1, 1, 1, 2))):
        new += (body.file.axis(x.axes[:-1] + new),)
    require(body.file.fits(x.axes + new, 12) and body.file.fits(x.axes[-1:] + new, 4))
    w = body.operand(x.axes[-1:] + new)
    as_call = len(x.axes) == 2 and len(new) == 1 and body.random.random() < 0.5
    text = f"matmul({x.name}, {w})" if as_call else f"{x.name} · {w}"
    body.let(f"{text} * real(0.25)" if body.random.random() < 0.5 else text, x.axes[:-1] + new)


@move(4)
def ein(body: Body, x: Value) -> None:
    axes, factors = x.axes, []
    for _ in range(body.random.choice((0, 1, 1, 1, 1, 2))):
        shared = body.some(axes)
        new = (body.file.axis(shared),) if body.random.random() < 0.7 else ()
        factors.append(tuple(body.random.sample(shared + new, len(shared + new))))
        axes += new
    result = body.some(axes, min(len(axes), 1))
    require(body.file.fits(axes, 12) and body.file.fits(result))
    operands = " * ".join([x.name, *map(body.operand, factors)])
    body.let(f"ein[{', '.join(name for name, _ in result)}]({operands})", result)


@move(2)
def softmax(body: Body, x: Value) -> None:
    axis, where = body.one(x.axes), ""
    if body.random.random() < 0.5:
        axes = [axis, *body.some(others(x.axes, axis))]
        body.random.shuffle(axes)
        where = f", where = {body.formal('bool' + shape(axes))}"
    body.let(f"softmax(axis {axis[0]}, {x.name}{where})", x.axes)


@move(4)
def attention(body: Body, x: Value) -> None:
    require(len(x.axes) >= 2)
    time, feature = body.random.sample(x.axes, 2)
    twin = (time[0] + "2", time[1])
    require(not time[0].endswith("2") and twin[0] not in dict(x.axes))
    scores = (*others(x.axes, time, feature), time, twin)
    require(body.file.fits(scores) and body.file.fits((*x.axes, twin), 12))
    k, v = body.operand(x.axes), body.operand(x.axes)
    where = f", where = causal_mask({time[0]}: {time[1]})" * (body.random.random() < 0.8)
    logits = f"ein[{', '.join(name for name, _ in scores)}]({x.name} * {k}) / real(4)"
    weights = f"softmax(axis {twin[0]}, {logits}{where})"
    if body.random.random() < 0.5:  # Other moves may now read the weights too.
        weights = body.let(weights, scores).name
        if body.random.random() < 0.3:
            return
        if body.random.random() < 0.5:
            body.random.choice((unary, binary, dropout))(body, body.values[-1])
            weights = body.values[-1].name
    body.let(f"ein[{', '.join(name for name, _ in x.axes)}]({weights} * {v})", x.axes)


@move(1)
def norm(body: Body, x: Value) -> None:
    """Through a function with an open prefix."""
    require(x.axes)
    name, (axis, length) = body.file.name("norm"), x.axes[-1]
    kind = f"ℝ[..., {axis}: {length}]"
    body.file.declarations.append(
        f"fn {name}(x : {kind}, eps : f64 = 0.1) -> {kind} =\n"
        f"    let c = x - mean(axis {axis}, x)\n"
        f"    c / sqrt(mean(axis {axis}, c * c) + real(eps))"
    )
    body.let(f"{name}({x.name})", x.axes)


@move(2)
def select(body: Body, x: Value) -> None:
    name, length = axis = body.one(x.axes)
    known = int(length.offset)
    if body.random.random() < 0.4:
        index = body.random.randrange(-max(known, 1), max(known, 1))
        body.let(f"{x.name}[{name}: {index}]", others(x.axes, axis))
        return
    spare = known - (not length.terms and body.random.random() < 0.95)
    start = body.random.randint(0, max(spare, 0))
    end = length - body.random.randint(0, max(spare - start, 0))
    body.let(f"{x.name}[{name}: {start}..{end}]", replaced(x.axes, axis, (name, end - start)))


@move(1.5)
def concat(body: Body, x: Value) -> None:
    name, length = axis = body.one(x.axes)
    more = (
        length if body.random.random() < 0.4 else Dim.of(body.random.choice(body.file.scale.sizes))
    )
    require(body.file.fits(axes := replaced(x.axes, axis, (name, length + more))))
    parts = [x.name, body.operand(replaced(x.axes, axis, (name, more)))]
    body.random.shuffle(parts)
    body.let(f"concat(axis {name}, {', '.join(parts)})", axes)


@move(1.5)
def pad(body: Body, x: Value) -> None:
    name, length = axis = body.one(x.axes)
    before, after = body.random.choices((0, 1, 1, 2, 5), k=2)
    require(body.file.fits(axes := replaced(x.axes, axis, (name, length + before + after))))
    kind = "pad_edges" if length.offset and body.random.random() < 0.4 else "pad"
    body.let(f"{kind}(axis {name}, before: {before}, after: {after}, {x.name})", axes)


@move(2.5)
def window(body: Body, x: Value) -> None:
    """Often a convolution or a pooling."""
    name, length = axis = body.one(x.axes)
    size, stride, dilation = (body.random.choice(n) for n in ((1, 2, 3, 4), (1, 2, 3), (1, 1, 2)))
    room = length - (size - 1) * dilation - 1
    require(
        room.offset >= -stride * bool(room.terms) and not any(c % stride for _, c in room.terms)
    )
    places = Dim.from_terms(((v, c // stride) for v, c in room.terms), room.offset // stride + 1)
    inner = (body.file.name("a"), Dim.of(size))
    require(body.file.fits(axes := replaced(x.axes, axis, (name, places), inner)))
    steps = f"stride: {stride}, dilation: {dilation}"
    y = body.let(f"window(axis {name}, {inner[0]}: {size}, {steps}, {x.name})", axes)
    if (choice := body.random.random()) < 0.3:
        body.let(f"max(axis {inner[0]}, {y.name})", others(axes, inner))
    elif choice < 0.7:
        kept = others(axes, inner, axes[-1])
        if body.file.fits(result := (*kept, new := (body.file.name("a"), Dim.of(5)))):
            w = body.operand((*others(axes, *kept), new))
            body.let(f"ein[{', '.join(each for each, _ in result)}]({y.name} * {w})", result)


@move(2)
def split(body: Body, x: Value) -> None:
    name, length = axis = body.one(x.axes)
    whole = math.gcd(int(length.offset), *(int(c) for _, c in length.terms))
    factor = body.one(tuple(n for n in range(1, whole + 1) if whole % n == 0))
    quotient = Dim.from_terms(((v, c // factor) for v, c in length.terms), length.offset // factor)
    parts = [(body.file.name("a"), Dim.of(factor)), (body.file.name("a"), quotient)]
    body.random.shuffle(parts)
    require(body.file.fits(axes := replaced(x.axes, axis, *parts)))
    body.let(f"split(axis {name}, {shape(parts)[1:-1]}, {x.name})", axes)


@move(2)
def merge(body: Body, x: Value) -> None:
    first, second = body.one(tuple(itertools.pairwise(x.axes)))
    require(not (first[1].terms and second[1].terms))
    axes = replaced(others(x.axes, second), first, (body.file.name("a"), first[1] * second[1]))
    body.named(f"merge(axis {first[0]}, axis {second[0]}, {x.name})", axes)


@move(1)
def heads(body: Body, x: Value) -> None:
    require(len(x.axes) >= 2)
    wide = ("model", Dim.of(HEADS * HEAD_SIZE))
    require(body.file.fits(axes := (*x.axes[:-1], wide)) and "model" not in dict(x.axes[:-1]))
    projected = f"{x.name} · {body.operand((x.axes[-1], (body.file.name('a'), wide[1])))}"
    body.let(f"merge_heads(softmax(axis hd, split_heads({projected})))", axes)


@move(1)
def positions(body: Body, x: Value) -> None:
    name, length = body.one(x.axes)
    body.let(f"{x.name} * cos(real(positions({name}: {length})))", x.axes)


def _indices(body: Body, x: Value, bound: Dim) -> str:
    """Below `bound`, with the axes of `x` but the last."""
    if body.under_grad or bound != x.axes[-1][1] or body.random.random() < 0.4:
        return body.formal(f"idx[{bound}]{shape(x.axes[:-1])}")
    if body.random.random() < 0.5:
        return f"argmax({x.name})"
    return f"sample({body.new_key()}, {x.name})"


@move(2)
def embed(body: Body, x: Value) -> None:
    require(x.axes)
    if len(x.axes) == 2 and body.random.random() < 0.6:
        require(body.file.fits(axes := (body.file.axis(x.axes[1:]), x.axes[1])))
        rows = body.formal(f"idx[{x.axes[0][1]}]{shape(axes[:1])}")
        body.let(f"embed({x.name}, {rows})", axes)
        return
    new = body.file.axis(x.axes[:-1])
    require(body.file.fits((x.axes[-1], new), 4))
    table = body.operand((x.axes[-1], new))
    body.let(f"embed({table}, {_indices(body, x, x.axes[-1][1])})", (*x.axes[:-1], new))


@move(2)
def classes(body: Body, x: Value) -> None:
    require(x.axes)
    forms = {
        "cross_entropy({0}, {1})": x.axes[:-1],
        "{0} * one_hot({1})": x.axes,
        "{0} + sin(real({1}))": x.axes,
    }
    form = body.random.choice(list(forms))
    body.let(form.format(x.name, _indices(body, x, x.axes[-1][1])), forms[form])


@move(1.5)
def dropout(body: Body, x: Value) -> None:
    rate = body.random.choice(("0.25", "0.1", "0", "real(0.5)"))
    body.let(f"dropout({rate}, {body.new_key()}, {x.name})", x.axes)


@move(0.5)
def closure(body: Body, x: Value) -> None:
    name, helper, kind = body.file.name("f"), body.file.name("twist"), real(x.axes)
    body.file.declarations.append(f"fn {helper}(x : {kind}) -> {kind} = x * sigmoid(x)")
    body.lines.append(f"let {name} = λ u. {helper}(u) - {x.name}")
    body.let(f"{name}({name}({x.name}))", x.axes)


@move(3)
def module(body: Body, x: Value) -> None:
    require(body.depth < 3 and (body.in_module or body.takes_trees))
    inner = body.inner(module=True)
    inner.start(x.axes)
    if body.random.random() < 0.7:
        _stack(inner, inner.values[0])
    y = inner.grow(body.random.randint(0, 2))
    name = inner.declare_module(y.name, real(y.axes))
    arguments = ", ".join([x.name, *map(body.argument, list(inner.formals.values())[1:])])
    if body.in_module:
        body.members.append(f"use {(member := body.file.name('m'))} : {name}")
        body.let(f"{member}.apply({arguments})", y.axes)
    else:
        body.let(f"{name}.apply({body.formal(f'params {name}')}, {arguments})", y.axes)


@move(1)
def stack(body: Body, x: Value) -> None:
    require(body.in_module and body.depth < 3)
    _stack(body, x)


def _stack(body: Body, x: Value) -> None:
    """Half of the stacks carry a key beside their tensor."""
    layer, keyed = body.inner(module=True), body.random.random() < 0.5
    kind = f"({real(x.axes)}, key)" if keyed else real(x.axes)
    if keyed:
        layer.lines.append(f"let (h, k) = {layer.formal(kind)}")
        layer.values.append(Value("h", x.axes))
        layer.key = "k"
        dropout(layer, layer.values[0])
    else:
        layer.start(x.axes)
    y = layer.grow(body.random.randint(1, 4))
    result = f"{layer.values[0].name} * real(0.5) + tanh({layer.reduced(y, x.axes)})"
    name = layer.declare_module(f"({result}, {layer.key})" if keyed else result, kind)
    layers = body.random.choice((0, 1, 2, 2, 3, 3))
    body.members.append(f"use {(member := body.file.name('s'))} : stack{{{layers}}}({name})")
    first = f"({x.name}, {body.new_key()})" if keyed else x.name
    arguments = ", ".join([first, *map(body.argument, list(layer.formals.values())[1:])])
    if keyed:
        output, body.key = body.file.name("v"), body.file.name("k")
        body.lines.append(f"let ({output}, {body.key}) = {member}.apply({arguments})")
        body.values.append(Value(output, x.axes))
    else:
        body.let(f"{member}.apply({arguments})", x.axes)


@move(3)
def grad(body: Body, x: Value) -> None:
    """In `x`; and in the entry's own body, in each other real argument and tree too."""
    require(not body.under_grad and body.depth < 3)
    inner, name = body.inner(module=False, grad=True), body.file.name("loss")
    inner.start(x.axes)
    y = inner.grow(body.random.randint(1, 4))
    body.file.declarations.append(inner.text(name, f"sum(sin({y.name}))", "ℝ[]"))
    kinds = list(inner.formals.values())
    arguments = [x.name, *map(body.argument, kinds[1:])]

    def gradient(n: int) -> str:
        call = ", ".join("u" if i == n else argument for i, argument in enumerate(arguments))
        return f"grad(λ u. {name}({call}))({arguments[n]})"

    body.let(gradient(0), x.axes)
    further = [n for n, kind in enumerate(kinds) if n and kind.startswith(("ℝ", "params"))]
    if body.depth == 0:
        body.extra_results += map(gradient, body.random.sample(further, min(len(further), 2)))


def _file(seed: int, scale: Scale) -> File:
    moves = Moves(move | random_control.move) if seed >= CONTROL_FROM else move
    if seed < LAYERS_FROM:
        return File(seed, moves, scale)
    most = random.Random(f"moves {seed}").choices((2, 3, 4, 6, 12), (50, 30, 13, 5, 2))[0]
    return File(seed, Moves(moves | random_layers.move), replace(scale, moves=most))


def _first_axes(file: File, more: int = 0) -> Axes:
    axes: Axes = ()
    for _ in range(file.random.choice((0, 1, 2, 2, 2, 3, 3)) + more):
        try:
            axes += (file.axis(axes),)
        except DoesNotApplyError:
            break
    return axes


def generate_slopes(seed: int) -> Program:
    """Its results are one slope three times: by a central difference, by `grad` and by `jvp`.

    Only the reference has the digits for the difference.
    """
    file = _file(seed, replace(NARROW, sizes=(1, 2, 2, 3, 3, 4, 5, 7), elements=150))
    file.moves = Moves({m: w for m, w in file.moves.items() if m is not random_control.stop_grad})
    body, axes = Body(file), _first_axes(file)
    inner = body.inner(module=False, grad=True)
    inner.start(axes)
    y = inner.grow(file.random.randint(2, 7))
    file.declarations.append(inner.text("loss", f"sum(sin({y.name}))", "ℝ[]"))
    x, v = body.start(axes).name, body.formal(real(axes))
    call = f"loss({', '.join(['#', *map(body.argument, list(inner.formals.values())[1:])])})"
    if file.random.random() < 0.3:
        call = f"sum(sin(grad(λ z. {call.replace('#', 'z')})(#)))"
    ahead, behind = (call.replace("#", f"{x} {sign} {v} * real(1e-25)") for sign in "+-")
    f = f"λ u. {call.replace('#', 'u')}"
    slopes = f"({ahead} - {behind}) / real(2e-25), sum(grad({f})({x}) * {v}), jvp({f})({x}, {v})"
    file.declarations.append(body.text(ENTRY, f"({slopes})", None))
    source = "\n".join(file.declarations) + "\n"
    return Program(source, file.dims, file.dims, frozenset(file.shapes), file.types)


def generate(seed: int, scale: Scale = NARROW) -> Program:
    body = Body(file := _file(seed, scale))
    body.start(_first_axes(file, scale.rank > 4 and seed % 3 == 0))
    body.grow(file.random.randint(2, 7))
    text = "\n".join(body.lines + body.extra_results)
    results = [v.name for v in body.values if text.count(v.name) < 2 or file.random.random() < 0.1]
    results = ", ".join([*results, *body.extra_results, body.values[-1].name])
    file.declarations.append(body.text(ENTRY, f"({results},)", None))
    large = dict(file.dims)
    for size in (13, 37, 70, 150, 301, 1031, 4099):
        for name in VARIABLES:
            if all(count(axes, large | {name: size}) <= 2_000_000 for axes in file.shapes):
                large[name] = size
    source = "\n".join(file.declarations) + "\n"
    return Program(source, file.dims, large, frozenset(file.shapes), file.types)
