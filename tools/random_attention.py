"""Attention along time in many spellings: causal ones, and ones that only look so."""

from __future__ import annotations

from random_bodies import Axes, Axis, Body, Value, ein, others, real, replaced, require

from presk.support.dims import Dim

TIME = "seq"

# In these, @ is the position of a query, $ that of a key, # their score, and ~ a window.
_WINDOWS = (
    "~",
    "~",
    "~",
    "and(~, $ <= @)",
    "and(~, or($ == @, # > real(0)))",
)
_MASKS = (
    "causal_mask(seq: LENGTH)",
    "causal_mask(seq: LENGTH)",
    "@ >= $",
    "not(@ < $)",
    "or($ < @, $ == @)",
    "or(~, and($ <= @, real($) < real(3)))",
    "and(@ >= $, or($ == @, # > real(0)))",
    "and(@ >= $, or($ == @, KEPT))",
)
_DOUBTFUL_MASKS = (
    "$ <= next(@)",
    "next($) <= next(@)",
    "or(next($) <= @, $ == @)",
    "@ <= $",
    "or(@ >= $, real($) < real(2))",
    "or(@ >= $, # > real(3))",
    "or(~, KEPT)",
    "or(not(~), $ == @)",
    "(@ < $) != (@ >= @)",
    "(@ > $) == (@ != $)",
    "where(# > real(0), ~, @ >= $)",
    "where(# > real(3), @ <= $, @ >= $)",
    "and(@ >= $, or($ == @, any(axis seq2, # > real(1))))",
    "and(@ >= $, or($ == @, any(axis seq, # > real(1))))",
    "not(and(@ < $, # < real(3)))",
)
# And in these ! is the mask, and % the softmax under it.
_WEIGHTS = (
    "%",
    "%",
    "%",
    "%",
    "%",
    "% * sigmoid(#)",
    "sqrt(%)",
    "where(!, relu(#), real(0)) * real(0.125)",
    "where(!, exp(tanh(#)), real(0)) / sum(axis seq2, where(!, exp(tanh(#)), real(0)))",
    "% * (# - max(axis seq2, #, where = !))",
    "% / sum(axis seq2, % * %)",
)
_DOUBTFUL_WEIGHTS = (
    "exp(%)",
    "% + real(1e-30)",
    "%^0",
    "%^2",
    "max(%, # - real(3))",
    "min(%, real(1))",
    "# / (% + real(1))",
    "% / (#^2 + real(1))",
    "% - softmax(axis seq2, -#, where = !)",
    "% - softmax(axis seq2, #, where = ~)",
    "% + softmax(axis seq2, #, where = @ <= $)",
    "% * softmax(axis seq2, #)",
    "% * mean(axis seq2, %)",
    "% * max(axis seq2, % * #)",
    "% * sum(axis seq, %)",
    "% / ein[seq](%)",
    "% * real(any(axis seq2, and(!, # > real(1))))",
    "% * real(all(axis seq2, or(not(!), # > real(-1))))",
    "% * real(all(axis seq2, !))",
    "cumsum(axis seq2, %)",
    "% * cumsum(axis seq2, %)",
    "% * cumsum(axis seq, %)",
    "softmax(axis seq, #, where = !)",
    "softmax(axis seq2, where(!, #, -real(1e30)))",
    "where(!, softmax(axis seq2, #), real(0))",
    "where(!, #, real(1e-30))",
    "where(not(!), real(0), #)",
    "where(not(!), #, real(0))",
    "# * real(!)",
    "grad(λ u. sum(softmax(axis seq2, u, where = !) * sin(#)))(#)",
    "jvp(λ u. softmax(axis seq2, u, where = !))(#, #)",
)


def time_of(x: Value) -> Axis:
    moving = [axis for axis in x.axes if axis[1].terms]
    require([name for name, _ in moving] == [TIME])
    return moving[0]


def length_of(x: Value) -> Dim:
    return time_of(x)[1]


def _axis(body: Body, *lengths: int) -> Axis:
    return body.file.name("a"), Dim.of(body.random.choice(lengths))


def _ordered(body: Body, axes: Axes) -> Axes:
    return tuple(body.random.sample(axes, len(axes))) if body.random.random() < 0.3 else axes


def _as_keys(body: Body, text: str, axes: Axes) -> str:
    """Only signatures can change a name, and only by way of none."""
    time = time_of(Value(text, axes))
    keys = real(replaced(axes, time, ("seq2", time[1])))
    for kind in (keys.replace("seq2: ", ""), keys):
        body.file.declarations.append(
            f"fn {(name := body.file.name('name'))}(x : {kind}) -> {kind} = x"
        )
        text = f"{name}({text})"
    return text


def _rotated(body: Body, x: Value, width: Axis) -> Value:
    (name, length), half = width, int(width[1].offset) // 2
    speeds = f"exp(-real(positions({name}: {half})))"
    angle = f"ein[seq, {name}](real(positions(seq: {length_of(x)})) * {speeds})"
    re, im = f"{x.name}[{name}: 0..{half}]", f"{x.name}[{name}: {half}..{length}]"
    parts = f"{re} * cos({angle}) - {im} * sin({angle}), {im} * cos({angle}) + {re} * sin({angle})"
    return body.let(f"concat(axis {name}, {parts})", x.axes)


def _queries_keys_values(body: Body, x: Value, feature: Axis) -> tuple[Value, Value, Value, Axis]:
    """Then the axis that a score sums."""
    rng, rows = body.random, others(x.axes, feature)
    if rng.random() < 0.25:
        k, v = (rng.choice([v for v in body.values if v.axes == x.axes]) for _ in "kv")
        return x, k, v, feature
    width = _axis(body, 1, 2, 3, 8, 8, 16, 17, 32, 64)
    heads, group = ((_axis(body, 1, 2, 3),) * (rng.random() < 0.5) for _ in "hg")

    def projected(*new: Axis) -> Value:
        axes = _ordered(body, (*rows, *new))
        return body.let(f"{ein(axes, x.name, body.operand((feature, *new)))} * real(0.25)", axes)

    q, k, v = projected(*heads, *group, width), projected(*heads, width), projected(*heads, width)
    require(body.file.fits(q.axes, 2))
    if width[1].offset % 2 == 0 and rng.random() < 0.4:
        q, k = (_rotated(body, each, width) for each in (q, k))
    return q, k, v, width


def _attend(
    body: Body, x: Value, masks: tuple[str, ...], weights: tuple[str, ...], sums_heads: bool = False
) -> None:
    rng, time = body.random, time_of(x)
    feature, twin = body.one(others(x.axes, time)[-1:]), ("seq2", time[1])
    q, k, v, width = _queries_keys_values(body, x, feature)
    lanes = others(q.axes, time, width)
    require(body.file.fits(lanes, 1) and sum(length.offset for _, length in lanes) <= 9)
    axes, factors = _ordered(body, (*lanes, time, twin)), [q.name, k.name]
    if rng.random() < 0.15:
        factors = [_as_keys(body, k.name, k.axes), q.name]
    bias = rng.choice(("", "", "", " - real(@) * real(0.01) + real($) * real(0.01)"))
    scores = rng.choice(("{} * real(0.25)", "{} / real(3)", "tanh({})")).format(ein(axes, *factors))

    def spelled(text: str) -> str:
        if "KEPT" in text:
            sums = body.reduced(k, (time,))
            text = text.replace("KEPT", f"{_as_keys(body, sums, (time,))} > real(0)")
        window = rng.choice((1, 2, 3, 16, 17, 64, 65, 66, 128, 129, 130, 200))
        text = text.replace("~", f"causal_mask(seq: LENGTH, window: {window})")
        text = text.replace("@", "positions(seq: LENGTH)").replace("$", "positions(seq2: LENGTH)")
        return text.replace("LENGTH", str(time[1]))

    score, mask = body.file.name("s"), body.file.name("m")
    body.lines.append(f"let {score} = {spelled(scores + bias)}")
    body.lines.append(f"let {mask} = {spelled(rng.choice(masks)).replace('#', score)}")
    text = spelled(rng.choice(weights)).replace("%", "softmax(axis seq2, #, where = !)")
    text = f"({text.replace('#', score).replace('!', mask)})"
    values = v.name if rng.random() < 0.85 else _as_keys(body, v.name, v.axes)
    factors = [text, values] if values == v.name else rng.sample([text, values], 2)
    mixed = _ordered(body, others(q.axes, *body.some(lanes, 1)) if sums_heads else q.axes)
    y = body.let(ein(mixed, *factors), mixed)
    if width != feature and not sums_heads and rng.random() < 0.7:
        out = body.operand((*others(q.axes, *x.axes), feature))
        body.let(f"{x.name} + {ein(x.axes, y.name, out)} * real(0.25)", x.axes)


def attention(body: Body, x: Value) -> None:
    _attend(body, x, _WINDOWS if body.random.random() < 0.5 else _MASKS, _WEIGHTS)


def doubtful_attention(body: Body, x: Value) -> None:
    if (choice := body.random.random()) < 0.3:
        _attend(body, x, _DOUBTFUL_MASKS, _WEIGHTS)
    elif choice < 0.5:
        _attend(body, x, _WINDOWS + _MASKS, _WEIGHTS, sums_heads=True)
    else:
        _attend(body, x, _WINDOWS + _MASKS, _DOUBTFUL_WEIGHTS)
