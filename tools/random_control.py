"""The moves of random programs that compare, look up, repeat, and take higher derivatives."""

from __future__ import annotations

from random_bodies import Axes, Axis, Body, Moves, Value, others, real, replaced, require, shape

from presk.support.dims import Dim

move = Moves()


def _mask(body: Body, x: Value) -> str:
    """With the axes of `x`. An unlikely threshold keeps the comparison from being a close call."""
    symbol = body.random.choice(("<", "<=", ">", ">=", "!=", "=="))
    mask = f"{x.name} {symbol} {body.formal(real(body.some(x.axes)))} + real(0.3)"
    for _ in range(body.random.choice((0, 0, 1, 2))):
        other = body.formal("bool" + shape(body.some(x.axes)))
        if len(x.axes) > 1 and body.random.random() < 0.5:
            pair = (f"positions({name}: {n})" for name, n in body.random.sample(x.axes, 2))
            other = body.random.choice((" < ", " <= ", " >= ", " == ")).join(pair)
        forms = ("and({}, {})", "or({}, {})", "and(not({}), {})", "({}) != ({})")
        mask = body.random.choice(forms).format(mask, other)
    return mask


@move(5)
def where(body: Body, x: Value) -> None:
    mask, y = _mask(body, x), body.operand(body.some(x.axes))
    if x.axes and body.random.random() < 0.3:
        mask = f"{body.random.choice(('any', 'all'))}(axis {body.one(x.axes)[0]}, {mask})"
    forms = ("where({0}, {1}, {2})", "where({0}, {1}, real(0))", "{1} * real({0}) + {2}")
    body.let(body.random.choice(forms).format(mask, x.name, y), x.axes)


@move(2)
def extreme(body: Body, x: Value) -> None:
    """The clamp takes the infinity of an empty row away."""
    kind, axis = body.random.choice(("max", "min")), body.one(x.axes)
    where = f", where = {_mask(body, x)}" if body.random.random() < 0.4 else ""
    whole = not where and body.random.random() < 0.2
    text = f"{kind}({x.name})" if whole else f"{kind}(axis {axis[0]}, {x.name}{where})"
    body.let(f"clamp({text}, -real(9), real(9))", () if whole else others(x.axes, axis))


@move(1)
def stop_grad(body: Body, x: Value) -> None:
    body.let(f"{x.name} * cos(stop_grad({x.name}))", x.axes)


def _indices(body: Body, axis: Axis, axes: Axes) -> str:
    indices = body.formal(f"idx[{axis[1]}]{shape(axes)}")
    return f"next({indices})" if body.random.random() < 0.3 else indices


@move(3)
def gather(body: Body, x: Value) -> None:
    axis = body.one(x.axes)
    rest = others(x.axes, axis)
    new = (body.file.axis(rest),) if body.random.random() < 0.6 else ()
    require(body.file.fits(axes := replaced(x.axes, axis, *new)))
    own = (*body.some(rest), *new)
    indices = _indices(body, axis, tuple(body.random.sample(own, len(own))))
    form = body.random.choice(("gather(axis {0}, {1}, {2})", "{1}[{0}: {2}]"))
    body.let(form.format(axis[0], x.name, indices), axes)


@move(2)
def update(body: Body, x: Value) -> None:
    axis = body.one(x.axes)
    rest = others(x.axes, axis)
    indices, new = _indices(body, axis, body.some(rest)), body.operand(body.some(rest))
    body.let(f"update(axis {axis[0]}, {x.name}, {indices}, {new})", x.axes)


@move(2)
def top_k(body: Body, x: Value) -> None:
    name, length = axis = body.one(x.axes)
    count = length if length.offset < 9 else Dim.of(body.random.randint(1, 4))
    ranks = (body.file.name("a"), count)
    values, places = body.file.name("t"), body.file.name("i")
    body.lines.append(
        f"let ({values}, {places}) = top_k(axis {name}, {ranks[0]}: {count}, {x.name})"
    )
    other = f"gather(axis {name}, {body.operand(x.axes)}, {places})"
    body.let(f"{values} + {other}", replaced(x.axes, axis, ranks))


@move(2)
def cumsum(body: Body, x: Value) -> None:
    body.let(f"cumsum(axis {body.one(x.axes)[0]}, {x.name})", x.axes)


def call(body: Body, inner: Body, result: str, kind: str, *given: str) -> str:
    """Declares `inner`, and calls it on `given` and on new arguments for its other formals."""
    body.file.declarations.append(inner.text(name := body.file.name("turn"), result, kind))
    more = map(body.argument, list(inner.formals.values())[len(given) :])
    return f"{name}({', '.join((*given, *more))})"


@move(4)
def scan(body: Body, x: Value) -> None:
    require(body.depth < 2)
    axis, inner = body.one(x.axes), body.inner(module=False)
    require(body.file.scale.rank < 5 or axis[1].evaluate(body.file.dims) < 70)
    rest = others(x.axes, axis)
    state, element = inner.start(kept := body.some(rest)), inner.start(rest)
    inner.let(f"{element.name} + {state.name}" if len(kept) < len(rest) else element.name, rest)
    y = inner.grow(body.random.randint(0, 2))
    following = f"{state.name} * real(0.5) + tanh({inner.reduced(y, kept)})"
    output = f"{element.name} * cos({inner.reduced(y, rest)})"
    turn = call(body, inner, f"({following}, {output})", f"({real(kept)}, {real(rest)})", "h", "e")
    start = f"zeros({shape(kept)[1:-1]})" if kept and body.random.random() < 0.5 else None
    arguments = f"axis {axis[0]}, {start or body.operand(kept)}, {x.name}, λ (h, e). {turn}"
    last, stacked = body.file.name("h"), body.file.name("s")
    kind = body.random.choice(("scan", "scan", "scan_back"))
    body.lines.append(f"let ({last}, {stacked}) = {kind}({arguments})")
    body.let(f"{stacked} - {last}" if body.random.random() < 0.5 else stacked, x.axes)


@move(3)
def loop(body: Body, x: Value) -> None:
    require(body.depth < 2)
    name, length = axis = body.one(x.axes)
    require(length.offset < 10 and length.evaluate(body.file.dims) < 70)
    inner, rest = body.inner(module=False), others(x.axes, axis)
    state, counter = inner.start(x.axes), inner.formal(f"idx[{length}]")
    part = inner.let(f"{state.name}[{name}: next({counter})]", rest)
    y = inner.grow(body.random.randint(0, 2))
    new = f"{part.name} * real(0.5) + tanh({inner.reduced(y, rest)})"
    following = f"update(axis {name}, {state.name}, {counter}, {new})"
    turn = call(body, inner, following, real(x.axes), "h", "i")
    body.let(f"loop(i: {length}, {x.name}, λ (h, i). {turn})", x.axes)


@move(4)
def jacobian(body: Body, x: Value) -> None:
    """A product with a Jacobian, or with a Hessian."""
    require(not body.under_grad and body.depth < 2)
    inner = body.inner(module=False, grad=True)
    inner.start(x.axes)
    y = inner.grow(body.random.randint(1, 3))
    applied, kind = call(body, inner, y.name, real(y.axes), "u"), body.random.randrange(4)
    slope = f"grad(λ u. sum(sin({applied})))"
    if kind == 0:
        body.let(f"vjp(λ u. {applied})({x.name}, {body.operand(y.axes)})", x.axes)
    elif kind == 1:
        body.let(f"jvp(λ u. {applied})({x.name}, {body.operand(x.axes)})", y.axes)
    elif kind == 2:
        body.let(f"jvp({slope})({x.name}, {body.operand(x.axes)})", x.axes)
    else:
        body.let(f"grad(λ z. sum({slope}(z)^2))({x.name})", x.axes)
