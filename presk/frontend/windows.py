"""The builtins `window`, `pad` and `pad_edges`.

Where the number of windows is no linear form, it is a new unknown. The function keeps the
equation, and each call tries it again at its own dimensions. Lowering settles what is left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.builtins import Use, added
from presk.frontend.program import DISCONTINUOUS, SMOOTH, Function, Value
from presk.frontend.report import Fault
from presk.frontend.state import KINDS, LETTERS, Operand, labels
from presk.frontend.types import Axis, Tensor
from presk.support.dims import ONE, ZERO, Dim
from presk.support.source import Place
from presk.support.windows import Windows

if TYPE_CHECKING:
    from presk.frontend.checker import Checker

_MAX_KEPT = 256
"""Equations of one function. Calls would multiply them without end."""


def _options(use: Use, given: Sequence[Axis], **defaults: Dim) -> list[Dim]:
    names = [option.name for option in given]
    if len(set(names)) < len(names) or not defaults.keys() >= set(names):
        wanted = " and ".join(f"`{name}: n`" for name in defaults)
        raise Fault("E2004", f"{use.user} takes {wanted}, each at most once", use.at)
    return list((defaults | {option.name: option.length for option in given}).values())


@added(
    "window",
    "axis a, k: size, x",
    "axis a, k: size, stride: s, x",
    "axis a, k: size, stride: s, dilation: d, x",
)
def _window(use: Use, axis: ast.Name, inner: Axis, *rest: Axis | Operand) -> Value:
    *given, x = rest
    assert isinstance(x, Operand)
    tensor = use.c.tensor(x, use.user, KINDS)
    n, options = use.c.position(tensor, axis), [each for each in given if isinstance(each, Axis)]
    stride, dilation = _options(use, options, stride=ONE, dilation=ONE)
    if inner.name in (*tensor.names, "stride", "dilation"):
        raise use.unfit(f"a new name for the axis within a window, which `{inner.name}` is not", x)
    count = use.c.fresh_dim(axis.text)
    _settle(use.c, Windows(count, tensor.axes[n].length, inner.length, stride, dilation), use.at)
    counted = Axis(axis.text, use.c.unifier.dim(count))
    result = tensor.replacing(n, counted, inner)
    subscripts = f"{labels(tensor)}->{labels(tensor).replace(LETTERS[n], 'yz')}"
    return use.c.add(
        "window", [x.value], result, use.at, subscripts, stride=stride, dilation=dilation
    )


@added("pad pad_edges", "axis a, before: m, x", "axis a, before: m, after: n, x")
def _pad(use: Use, axis: ast.Name, *rest: Axis | Operand) -> Value:
    *given, x = rest
    assert isinstance(x, Operand)
    tensor = use.c.tensor(x, use.user, ("real",) if use.name == "pad" else KINDS)
    n, options = use.c.position(tensor, axis), [each for each in given if isinstance(each, Axis)]
    before, after = _options(use, options, before=ZERO, after=ZERO)
    for margin in (before, after):
        if not margin.terms and (margin.constant is None or margin.offset < 0):
            raise Fault(
                "E2003", f"{use.user} adds a natural number of elements, not {margin}", use.at
            )
    length, shape = tensor.axes[n].length, labels(tensor)
    padded = Axis(axis.text, before + length + after)
    result = tensor.replacing(n, padded)
    output = shape.replace(LETTERS[n], "z")
    if use.name == "pad":
        return use.c.add("pad", [x.value], result, use.at, f"{shape}->{output}", before=before)
    use.require_natural(before)
    use.require_natural(after)
    indices, places = Tensor("idx", (padded,), None, length), [use.positions(padded)]
    nearest = use.c.add("shift", places, indices, use.at, "a->a", helper=True, by=-before)
    subscripts, classes = f"{shape},z->{output}", (SMOOTH, DISCONTINUOUS)
    return use.c.add("gather", [x.value, nearest], result, use.at, subscripts, classes=classes)


def _settle(c: Checker, windows: Windows, at: Place) -> None:
    windows = windows.mapped(c.unifier.dim)
    if fault := windows.fault(types.show):
        raise Fault("E2003", fault, at)
    if (fitting := windows.fitting) is not None:
        size, length, stride = map(types.show, (windows.size, windows.length, windows.stride))
        label = f"windows of {size} at a stride of {stride}, in an axis of {length}"
        c.unify_lengths(windows.count, fitting, at, "the number of windows", label)
    elif len(c.windows) < _MAX_KEPT:
        c.windows.append(windows)


def settle_windows(c: Checker, callee: Function, dims: Mapping[str, Dim], at: Place) -> None:
    """Tries the callee's equations at the dimensions of one call."""
    named = {v for windows in callee.windows for dim in windows for v in dim.variables}
    inner = sorted(filter(types.is_flexible, named - dims.keys()), key=types.serial_of)
    values = {**dims, **{v: c.fresh_dim(types.name_of(v)) for v in inner}}
    for windows in callee.windows:
        _settle(c, windows.mapped(lambda dim: dim.substitute(values)), at)
