"""Reads run-time dimensions off the shapes of actual arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction

from presk.support.diagnostics import error
from presk.support.dims import Dim
from presk.support.signature import Dimension, Signature, TensorSpec

Shape = tuple[int, ...]


def solve(equations: Iterable[tuple[Dim, int]], dims: Mapping[str, int]) -> dict[str, int]:
    """`dims` and the naturals that the equations fix. One against earlier ones is passed over."""
    known: dict[str, Dim] = {name: Dim.of(value) for name, value in dims.items()}
    for length, value in equations:
        if (rest := length.substitute(known) - value).terms:
            name, coefficient = rest.terms[0]
            solution = {name: Dim.of(name) - rest * Fraction(1, coefficient)}
            known = {other: form.substitute(solution) for other, form in known.items()} | solution
    return {
        n: form.constant
        for n, form in known.items()
        if form.constant is not None and form.constant >= 0
    }


def bind_shapes(
    shapes: Iterable[tuple[TensorSpec, Shape]], dims: Mapping[str, int], code: str, place: str = ""
) -> dict[str, int]:
    """`dims` and those that `shapes` fix. A shape that does not fit is the error `code`."""
    shapes = list(shapes)
    equations = [
        (length, n)
        for spec, shape in shapes
        if len(shape) == len(spec.axes)
        for (_, length), n in zip(spec.axes, shape)
    ]
    dims = solve(equations, dims)
    for spec, shape in shapes:
        if [length.substitute(dims) for _, length in spec.axes] != list(map(Dim.of, shape)):
            message = f"{place}`{spec.name}` has the shape {list(shape)}"
            raise error(code, f"{message}, and the entry takes {describe(spec, dims)}")
    return dims


def describe(spec: TensorSpec, dims: Mapping[str, int]) -> str:
    """As `ℝ[batch: B, 3] with B = 2`."""
    axes = (f"{name}: " * bool(name) + length.format(_spelled) for name, length in spec.axes)
    head = {"real": "ℝ", "mask": "bool", "idx": f"idx[{spec.bound}]", "key": "key"}[spec.kind]
    names = dict.fromkeys(name for _, length in spec.axes for name in length.variables)
    values = ", ".join(
        f"{name} = {dims[name]}" for name in names if name in dims and name[0] != "$"
    )
    return f"{head}[{', '.join(axes)}]" + (values and f" with {values}")


def _spelled(name: str) -> str:
    return "_" if name.startswith("$") else name


def open_prefix(signature: Signature) -> list[Dimension]:
    """The axes of `...` that no `--dim` has named."""
    return [d for d in signature.dims if d.role == "prefix" and d.value is None]


def has_prefix(spec: TensorSpec, signature: Signature) -> bool:
    first = spec.axes[0][1].variables if spec.axes else ()
    return any(dimension.name in first for dimension in open_prefix(signature))


def prefix_rank(signature: Signature, ranks: Mapping[str, int]) -> int | None:
    """How many axes `...` stands for, if arguments have these ranks. None if none has a `...`."""
    for spec in signature.arguments:
        if spec.name in ranks and has_prefix(spec, signature):
            return max(ranks[spec.name] - len(spec.axes) + len(open_prefix(signature)), 0)
    return None
