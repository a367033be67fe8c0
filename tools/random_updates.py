"""Random programs that update tensors which could be changed in place, and read them again."""

from __future__ import annotations

import random

import random_control
import random_programs
from random_bodies import (
    Axes,
    Axis,
    Body,
    File,
    Moves,
    Scale,
    Value,
    ein,
    others,
    real,
    replaced,
    require,
)
from random_programs import ENTRY, Program

from presk.support.dims import Dim

_SCALE = Scale(dims=(0, 1, 2, 3, 4, 5, 8, 9, 17), elements=3000)
_SHAPES = ((23, 23), (24, 24), (33, 33), (4, 129), (8, 64), (70, 9), (16, 33), (8, 8, 8), (513,))
"""A tensor of fewer than 512 elements is always copied."""

move = Moves({random_programs.unary: 1, random_control.where: 1, random_control.cumsum: 0.5})


def _like(body: Body, x: Value) -> Value:
    """Often `x` itself, or what it was made from."""
    return body.random.choice([x] * 4 + [v for v in body.values if v.axes == x.axes])


def _index(body: Body, x: Value, axis: Axis) -> str:
    """Two of these are often equal, or neighbours."""
    rng, kind = body.random, f"idx[{axis[1]}]"
    known = [name for name, own in body.formals.items() if own == kind]
    if rng.random() < 0.15 and not body.under_grad:
        return f"argmax({body.reduced(_like(body, x), (axis,))})"
    index = rng.choice(known) if known and rng.random() < 0.8 else body.formal(kind)
    return f"next({index})" if rng.random() < 0.3 else index


def _renamed(body: Body, text: str, axes: Axes) -> str:
    """`text`, which has these lengths under other names."""
    for kind in (f"ℝ[{', '.join(str(length) for _, length in axes)}]", real(axes)):
        name = body.file.name("name")
        body.file.declarations.append(f"fn {name}(x : {kind}) -> {kind} = x")
        text = f"{name}({text})"
    return text


def _slice(body: Body, x: Value, axis: Axis) -> str:
    """Of the shape that `x` has without `axis`. In a square it may cross that axis."""
    rng, rest, source = body.random, others(x.axes, axis), _like(body, x)
    along = rng.choice([axis, *(other for other in rest if other[1] == axis[1])])
    text = f"{source.name}[{along[0]}: {_index(body, x, along)}]"
    if along != axis:
        lengths = [[length for _, length in others(x.axes, each)] for each in (along, axis)]
        require(lengths[0] == lengths[1])
        text = _renamed(body, text, rest)
    if rest and rng.random() < 0.3:
        name, length = other = body.one(rest)
        shifted = f"pad(axis {name}, before: 1, {text})[{name}: 0..{length}]"
        return rng.choice((shifted, f"{text} - {text}[{name}: {_index(body, x, other)}]"))
    return rng.choice(("#", "#", "-#", "sin(#)", "# * real(0.5) + real(1)")).replace("#", text)


def _stored(body: Body, text: str, axes: Axes) -> str:
    """A running sum joins no other nest, so it is in memory."""
    return f"cumsum(axis {body.one(axes)[0]}, {text})"


def _operand(body: Body, x: Value) -> Value:
    if x.name in body.formals or body.random.random() < 0.4:
        return x
    return body.let(_stored(body, f"sin({x.name})", x.axes), x.axes)


@move(8)
def update(body: Body, x: Value) -> None:
    """Up to three slices, of any axes, in one expression."""
    text = (x := _operand(body, x)).name
    for _ in range(body.random.choice((1, 1, 2, 2, 3))):
        axis = body.one(x.axes)
        new = _slice(body, x, axis) if body.random.random() < 0.9 else "real(2)"
        text = f"update(axis {axis[0]}, {text}, {_index(body, x, axis)}, {new})"
    body.let(text, x.axes)


@move(3)
def masked(body: Body, x: Value) -> None:
    """An update that is spelled with a mask."""
    name, length = axis = body.one((x := _operand(body, x)).axes)
    relation = body.random.choice(("==", "==", "==", "!=", "<="))
    sides = body.random.sample((f"positions({name}: {length})", _index(body, x, axis)), 2)
    new = body.random.choice(
        (_slice(body, x, axis), f"cos({_like(body, x).name})", _moved(body, x))
    )
    body.let(f"where({f' {relation} '.join(sides)}, {new}, {x.name})", x.axes)


def _moved(body: Body, x: Value) -> str:
    """Each element comes from another place."""
    (name, length), source = body.one(x.axes), _like(body, x).name
    forms = [
        f"pad(axis {name}, before: 1, {source})[{name}: 0..{length}]",
        f"pad(axis {name}, after: 1, {source})[{name}: 1..{length + 1}]",
        f"{source}[{name}: next(positions({name}: {length}))]",
    ]
    if len(x.axes) > 1 and len({length for _, length in x.axes}) == 1:
        forms += [_renamed(body, ein(x.axes[::-1], source), x.axes)] * 2
    return body.random.choice(forms)


@move(5)
def mix(body: Body, x: Value) -> None:
    """Reads an older value again: in step, elsewhere, or summed up."""
    axis, older = body.one(x.axes), _like(body, x).name
    forms = [older, older, _moved(body, x), _slice(body, x, axis), f"mean(axis {axis[0]}, {older})"]
    if len(x.axes) == 2:
        first, second = (f"{older}[{each[0]}: {_index(body, x, each)}]" for each in x.axes)
        forms.append(f"tanh({ein(x.axes, first, second)})")
    body.let(f"{x.name} * real(0.5) - ({body.random.choice(forms)})", x.axes)


@move(6)
def repeat(body: Body, x: Value) -> None:
    """A loop or a scan of one or two tensors. Its turns may also read what those started as."""
    require(body.depth < 2)
    rng, inner = body.random, body.inner(module=False)
    given = [x, *[_like(body, x)] * (rng.random() < 0.4)]
    carried, outside = ["h", "g"][: len(given)], [_like(body, x).name] * (rng.random() < 0.3)
    for _ in (*carried, *outside):
        inner.start(x.axes)
    short = [length for _, length in x.axes if length.offset < 34 >> 2 * body.depth]
    turns = rng.choice([*short, *map(Dim.of, (1, 2, 3, 4, 5, 8, 9, "B", "B"))])
    if turns.terms and body.depth:  # only a formal gives a callee its dimension
        body.formal(f"ℝ[{turns}]")
    inner.formal(f"idx[{turns}]")
    inner.values.reverse()
    inner.grow(rng.randint(1, 3))
    made = [inner.values[-1], *(_like(inner, inner.values[-1]) for _ in given[1:])]
    rng.shuffle(made)

    def tupled(parts: list[str]) -> str:
        return f"({', '.join(parts)})" if parts[1:] else parts[0]

    result, kind = tupled([v.name for v in made]), tupled([real(x.axes)] * len(made))
    start, lasts = tupled([v.name for v in given]), [body.file.name("h") for _ in given]
    if rng.random() < 0.65:
        turn = random_control.call(body, inner, result, kind, *carried, *outside, "i")
        loop = f"loop(i: {turns}, {start}, λ ({', '.join(carried)}, i). {turn})"
        body.lines.append(f"let {tupled(lasts)} = {loop}")
    else:
        shown, stacked = _like(inner, made[0]).name, body.file.name("s")
        both = f"({result}, {shown})", f"({kind}, {real(x.axes)})"
        turn = random_control.call(body, inner, *both, *carried, *outside, "i")
        scan = f"{rng.choice(('scan', 'scan_back'))}(axis turn, {start}, positions(turn: {turns})"
        last = body.file.name("h")
        body.lines.append(f"let ({last}, {stacked}) = {scan}, λ ({', '.join(carried)}, i). {turn})")
        body.lines.append(f"let {tupled(lasts)} = {last}")
        body.let(f"sum(axis turn, {stacked}) * real(0.125)", x.axes)
    for last in lasts:
        body.let(last, x.axes)


@move(1)
def grad(body: Body, x: Value) -> None:
    require(not body.under_grad and body.depth < 2)
    inner = body.inner(module=False, grad=True)
    inner.start(x.axes)
    y = inner.grow(body.random.randint(1, 2))
    loss = random_control.call(body, inner, f"sum(sin({y.name}))", "ℝ[]", "u")
    body.let(f"grad(λ u. {loss})({x.name})", x.axes)


def generate(seed: int, _: Scale = _SCALE) -> Program:
    rng = random.Random(f"updates {seed}")
    body = Body(file := File(seed, move, _SCALE))
    file.moves_left = rng.choice((2, 3, 3, 4, 4, 5, 7))
    axes = tuple((file.name("a"), Dim.of(length)) for length in rng.choice(_SHAPES))
    if rng.random() < 0.25:  # a run-time length counts as long
        same = [axis for axis in axes if axis[1] == axes[-1][1]][-2:]
        for axis in same:
            axes = replaced(axes, axis, (axis[0], Dim.of("T") + 1))
    file.shapes.add(axes)
    x = body.start(axes)
    if rng.random() < 0.9:  # an argument is never overwritten, and a result overwrites nothing
        body.let(_stored(body, x.name, axes), axes)
        del body.values[0]
    body.grow(7)
    text = "\n".join(body.lines)
    results = [v.name for v in body.values if text.count(v.name) < 2 or rng.random() < 0.1]
    if rng.random() < 0.8:
        results = [f"{_stored(body, name, axes)} * {name}" for name in results]
    file.declarations.append(body.text(ENTRY, f"({', '.join(results)},)", None))
    source = "\n".join(file.declarations) + "\n"
    return Program(source, file.dims, file.dims, frozenset(file.shapes), file.types)
