"""Random functions of a sequence. Most are causal, and the rest have one step that may not be."""

from __future__ import annotations

import random
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import random_control
import random_layers
import random_programs
from random_attention import TIME, attention, doubtful_attention, length_of, time_of
from random_bodies import (
    Axes,
    Axis,
    Body,
    DoesNotApplyError,
    File,
    Moves,
    Scale,
    Value,
    ein,
    others,
    real,
    replaced,
    require,
    shape,
)
from random_programs import ENTRY

from presk.support.dims import Dim

Move = Callable[[Body, Value], object]

_SCALE = Scale((1, 2, 3, 4, 5, 8, 16, 17, 32, 33, 64), elements=4 * 400, rank=5)
_MEASURED = {"B": 1, "T": 4}
"""At which tensors must fit the scale."""
_ALONG_TIME = re.compile(r"axis seq|_[a-z]{3}\[seq:|loop\(i: T|sample\(")
_SUMS_TIME = re.compile(r"(sum|mean)\(axis seq,")

move, doubtful = Moves({attention: 14}), Moves({doubtful_attention: 10})


@dataclass(frozen=True)
class Sequential:
    source: str
    is_causal: bool
    """If so, a step must be derived."""
    types: dict[str, str]


class _File(File):
    def __init__(self, seed: int, moves: int) -> None:
        super().__init__(seed, Moves(), _SCALE)
        self.dims, self.moves_left, self.doubts = _MEASURED, moves, 0
        self.time = TIME, Dim.of("T") + self.random.choice((0, 0, 0, 0, 1, 2))

    def axis(self, beside: Axes = (), constant: bool = True) -> Axis:
        return super().axis(beside, True)


def _moving(axes: Axes) -> list[Axis]:
    return [axis for axis in axes if axis[1].terms]


def _or_undone(move: Move, is_wanted: Callable[[Body, Body, Value], object]) -> Move:
    """`is_wanted` gets the body after and before. New inputs must be as long as the first."""

    def attempt(body: Body, x: Value) -> None:
        file, before = body.file, copy(body)
        before.file = copy(file)
        for kept in (before, before.file):
            vars(kept).update(
                {k: copy(v) for k, v in vars(kept).items() if type(v) in (list, dict)}
            )
        try:
            move(body, x)
            own = re.escape(shape([file.time])[1:-1]) + "(?=[],])"
            new = list(body.formals.values())[len(before.formals) :]
            require(not any("T" in re.sub(own, "", kind, count=1) for kind in new))
            require(is_wanted(body, before, x))
        except DoesNotApplyError:
            vars(body).update(vars(before) | {"file": file})
            vars(file).update(vars(before.file))
            raise

    return attempt


def _acts_along_time(body: Body, before: Body, x: Value) -> bool:
    declared = body.file.declarations[len(before.file.declarations) :]
    return (
        any(_moving(v.axes) != _moving(x.axes) for v in body.values[len(before.values) :])
        or any(map(_ALONG_TIME.search, body.lines[len(before.lines) :]))
        or any(map(_SUMS_TIME.search, declared))
    )


def _at_each_position(body: Body, before: Body, x: Value) -> bool:
    return not _moving(x.axes[-1:]) and not _acts_along_time(body, before, x)


def _is_outside_derivatives(body: Body, before: Body, x: Value) -> bool:
    return not body.under_grad


def _is_the_doubt(body: Body, before: Body, x: Value) -> bool:
    body.file.doubts -= 1
    return body.file.doubts == 0


def _moves(has_doubt: bool) -> Moves:
    general = random_programs.move | random_control.move | random_layers.move
    moves = Moves({random_programs.unary: 2})
    for each, weight in general.items():
        weight *= 3 if each in (random_programs.module, random_programs.stack) else 1
        if each is not random_programs.attention:  # whose scores may sum over time
            moves[_or_undone(each, _at_each_position)] = weight / 4
        if has_doubt:
            along = _or_undone(each, _acts_along_time)
            moves[_or_undone(along, _is_the_doubt)] = weight / 3
    for each, weight in move.items():
        moves[_or_undone(each, _is_outside_derivatives)] = weight
    for each, weight in doubtful.items() if has_doubt else ():
        moves[_or_undone(each, _is_the_doubt)] = weight * 3
    return moves


def _constants(body: Body, x: Value, count: int) -> str:
    return body.operand(replaced(x.axes, time_of(x), (TIME, Dim.of(count))))


@move(4)
def delay(body: Body, x: Value) -> None:
    by = body.random.choice((1, 1, 1, 2, 3, 17, 64, 65, 130, 700))
    longer = f"pad(axis seq, before: {by}, {x.name})"
    if by < 4 and body.random.random() < 0.5:
        longer = f"concat(axis seq, {_constants(body, x, by)}, {x.name})"
    longer = body.random.choice(("#", "#", "cos(#)")).replace("#", longer)
    start = body.random.choice((0, 0, body.random.randrange(by)))
    body.let(f"{longer}[seq: {start}..{length_of(x) + start}] - {x.name}", x.axes)


@move(2)
def shorten(body: Body, x: Value) -> None:
    """At either end, so that the result's first element comes with a later position."""
    spare = int((length := length_of(x)).offset)
    require(spare > 0)
    less = body.random.randint(1, spare)
    starts = body.random.choices(range(less + 1), k=2)
    parts = (f"{x.name}[seq: {start}..{length - less + start}]" for start in starts)
    body.let(" * ".join(parts), replaced(x.axes, time_of(x), (TIME, length - less)))


@move(3)
def filtered(body: Body, x: Value) -> None:
    """A convolution or a pooling over the latest positions."""
    time, size = time_of(x), body.random.choice((1, 2, 3, 4, 5))
    dilation, taps = body.random.choice((1, 1, 2, 33)), (body.file.name("a"), Dim.of(size))
    require(body.file.fits(replaced(x.axes, time, time, taps), 5))
    padded = f"pad(axis seq, before: {(size - 1) * dilation}, {x.name})"
    seen = f"window(axis seq, {taps[0]}: {size}, dilation: {dilation}, {padded})"
    if body.random.random() < 0.4:
        body.let(f"{body.random.choice(('max', 'mean'))}(axis {taps[0]}, {seen})", x.axes)
        return
    rest = others(x.axes, time)[-1:]
    new = (body.file.axis(others(x.axes, *rest)),) if body.random.random() < 0.5 else rest
    axes = (*others(x.axes, *rest), *new)
    body.let(ein(axes, seen, body.operand(tuple(dict.fromkeys((taps, *rest, *new))))), axes)


@move(3)
def running(body: Body, x: Value) -> None:
    place = f"real(positions(seq: {length_of(x)}))"
    forms = (
        "cumsum(axis seq, #)",
        f"cumsum(axis seq, #) / ({place} + real(1))",
        "cumsum(axis seq, sin(cumsum(axis seq, #)))",
        f"# * cos({place})",
        "# - #[seq: 0]" if time_of(x) == body.file.time else "-#",
    )
    body.let(body.random.choice(forms).replace("#", x.name), x.axes)


@move(3)
def recurrence(body: Body, x: Value) -> None:
    require(body.depth < 3)
    inner, rest = body.inner(module=False), others(x.axes, time_of(x))
    state, element = inner.start(kept := body.some(rest)), inner.start(rest)
    inner.let(f"{element.name} + {state.name}" if len(kept) < len(rest) else element.name, rest)
    y = inner.grow(body.random.randint(0, 1))
    following = f"{state.name} * real(0.9) + tanh({inner.reduced(y, kept)})"
    output = f"{element.name} * cos({body.random.choice((state.name, following))})"
    kind = f"({real(kept)}, {real(rest)})"
    turn = random_control.call(body, inner, f"({following}, {output})", kind, "h", "e")
    arguments = f"axis seq, {body.formal(real(kept))}, {x.name}, λ (h, e). {turn}"
    body.lines.append(f"let (_, {(stacked := body.file.name('s'))}) = scan({arguments})")
    body.let(stacked, x.axes)


@move(1.5)
def experts(body: Body, x: Value) -> None:
    width, rows = body.one(x.axes[-1:]), x.axes[:-1]
    require(time_of(x) != width)
    count = body.random.choice((2, 3, 8))
    every = body.file.name("a"), Dim.of(count)
    rank = body.file.name("a"), Dim.of(body.random.choice((1, 2)))
    outer = body.file.axis((*rows, rank))
    gates, chosen = body.file.name("t"), body.file.name("i")
    votes = ein((*rows, every), x.name, body.operand((width, every)))
    top = f"top_k(axis {every[0]}, {rank[0]}: {rank[1]}, {votes})"
    body.lines.append(f"let ({gates}, {chosen}) = {top}")
    matrices = f"{body.operand((every, width, outer))}[{every[0]}: {chosen}]"
    each = f"tanh({ein((*rows, rank, outer), x.name, matrices)})"
    body.let(ein((*rows, outer), each, f"softmax(axis {rank[0]}, {gates})"), (*rows, outer))


@move(2)
def learned_positions(body: Body, x: Value) -> None:
    require(body.in_module and time_of(x) == body.file.time and body.file.time[1].offset == 0)
    axes = (time_of(x), *others(x.axes, time_of(x))[-1:])
    body.members.append(f"param {(name := body.file.name('place'))} : {real(axes)} init = ones")
    body.let(f"{x.name} + {name}", x.axes)


@doubtful(8)
def ahead(body: Body, x: Value) -> None:
    n = length_of(x)
    if body.random.random() < 0.2:
        time = time_of(x)
        longer = f"concat(axis seq, {_constants(body, x, 2)}, {x.name})"
        body.let(longer, replaced(x.axes, time, (TIME, n + 2)))
        return
    forms = (
        f"pad(axis seq, after: 1, #)[seq: 1..{n + 1}]",
        f"pad(axis seq, before: 1, after: 1, #)[seq: 1..{n + 1}]",
        f"pad(axis seq, before: 2, after: 1, #)[seq: 3..{n + 3}]",
        f"pad_edges(axis seq, before: 1, #)[seq: 0..{n}]",
        f"pad_edges(axis seq, after: 1, #)[seq: 1..{n + 1}]",
        "max(axis k, window(axis seq, k: 3, pad(axis seq, before: 1, after: 1, #)))",
        f"concat(axis seq, #, #)[seq: 0..{n}]",
        f"#[seq: next(positions(seq: {n}))]",
        f"#[seq: positions(seq: {n})]",
        f"# * real(next(positions(seq: {n})))",
        f"where(positions(seq: {n}) == next(positions(seq: {n})), #, -#)",
        f"# * real({n})",
        "# * #[seq: 1]",
        "# * #[seq: -1]",
        "# * sum(#[seq: -1])",
        "# * sum(#[seq: 0])",
        "# - max(axis seq, #)",
        "# * real(any(axis seq, # > real(2)))",
        "# - cumsum(axis seq, #)[seq: -1]",
        "grad(λ u. sum(sin(cumsum(axis seq, u))))(#)",
        "jvp(λ u. sin(cumsum(axis seq, u)))(#, #)",
        f"grad(λ u. sum(sin(pad(axis seq, before: 1, u)[seq: 0..{n}])))(#)",
        "grad(λ u. mean(sin(u)))(#)",
        f"update(axis seq, #, positions(seq: {n})[seq: 0], real(0))",
        f"update(axis seq, #, positions(seq: {n})[seq: -1], real(0))",
        f"loop(i: {n}, #, λ (h, i). sin(h))",
    )
    body.let(body.random.choice(forms).replace("#", x.name), x.axes)


def _start(body: Body, time: Axis) -> None:
    rng, file = body.random, body.file
    width = file.name("a"), Dim.of(rng.choice((1, 2, 3, 5, 8, 16, 17, 32, 32, 64)))
    batch = ((file.name("a"), Dim.of(rng.choice((1, 1, 2)))),) * (rng.random() < 0.4)
    axes = (*batch, time, width)
    if rng.random() < 0.25:
        table = body.formal(real(((file.name("a"), Dim.of(11)), width)))
        body.let(f"embed({table}, {body.formal('idx[11]' + shape(axes[:-1]))})", axes)
    else:
        body.start(tuple(rng.sample(axes, len(axes))) if rng.random() < 0.15 else axes)


def _head(body: Body, x: Value) -> None:
    """Goes on from the last position alone."""
    rng, rest = body.random, others(x.axes, time_of(x))
    body.values = [body.let(f"{x.name}[seq: {rng.choice((-1, -1, -1, -2))}]", rest)]
    if rest and rng.random() < 0.3:  # as long as a vocabulary
        wide = body.file.name("a"), Dim.of(rng.choice((129, 4097, 5000)))
        logits = ein((wide,), body.values[0].name, body.operand((rest[-1], wide)))
        forms = ("# / sum(#^2)", f"softmax(axis {wide[0]}, #)", "# - mean(#)")
        body.let(rng.choice(forms).replace("#", body.let(logits, (wide,)).name), (wide,))
    else:
        body.file.moves_left = 1
        body.grow(1)


def generate(seed: int, bound: int | None = None, doubtful_share: float = 0.3) -> Sequential:
    """`bound` is that of the dimension `T`."""
    rng = random.Random(f"sequence {seed}")
    file, has_doubt = _File(seed, rng.choice((1, 2, 2, 3, 3, 4, 5))), rng.random() < doubtful_share
    file.moves, file.doubts = _moves(has_doubt), int(has_doubt)
    file.declarations[-1] += f" <= {bound}" * (bound is not None)
    _start(body := Body(file), file.time)
    y = body.grow(9)
    text = "\n".join(body.lines)
    unread = [v for v in body.values[1:] if text.count(v.name) < 2 and len(_moving(v.axes)) < 2]
    if [name for name, _ in _moving(y.axes)] == [TIME] and rng.random() < 0.25:
        _head(body, y)
        unread = [v for v in unread if v != y]
    results = dict.fromkeys(v.name for v in (*unread, body.values[-1]))
    file.declarations.append(body.text(ENTRY, f"({', '.join(results)},)", None))
    return Sequential("\n".join(file.declarations) + "\n", file.doubts == has_doubt, file.types)
