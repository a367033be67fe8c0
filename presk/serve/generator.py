"""The form of a program's generation function, read from its signature."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from presk.support.diagnostics import error
from presk.support.dims import Dim
from presk.support.hyperparameters import Number
from presk.support.signature import (
    NumberSpec,
    Signature,
    TensorSpec,
    TreeSpec,
    TupleSpec,
    is_natural,
    leaves,
)

_FORM = (
    "(θ : params M, [key : key,] ctx : idx[V][batch: B, seq: T], formals with defaults…)"
    " -> idx[V][batch: B]"
)


@dataclass(frozen=True)
class Generator:
    """`signature` was made with `Options.scores`."""

    signature: Signature
    tree: TreeSpec
    key: str | None
    context: TensorSpec
    numbers: tuple[NumberSpec, ...]

    @staticmethod
    def of(signature: Signature) -> Generator:
        specs = [formal.spec for formal in signature.formals]
        keys = [s.name for s in specs[1:2] if isinstance(s, TensorSpec) and s.kind == "key"]
        match specs[:1] + specs[1 + len(keys) :], signature.result:
            case (
                [TreeSpec() as tree, TensorSpec(kind="idx", axes=[(_, b), (_, t)]) as ids, *rest],
                TupleSpec([TensorSpec(kind="idx", axes=[(_, rows)]) as token, *_]),
            ) if (rows, token.bound) == (b, ids.bound) and len(b.terms) <= 1 >= len(t.terms):
                numbers = tuple(n for n in rest if isinstance(n, NumberSpec))
                if len(numbers) == len(rest) and not set(b.variables) & set(t.variables):
                    return Generator(signature, tree, next(iter(keys), None), ids, numbers)
        message = f"`{signature.entry}` is no generation function"
        raise error("E7001", message, help=f"its form must be {_FORM}")

    @property
    def length(self) -> Dim:
        return self.context.axes[1][1]

    @property
    def time(self) -> str | None:
        """The dimension that grows with the context. None if the length is a constant."""
        return next(iter(self.length.variables), None)

    @property
    def batch_of_one(self) -> dict[str, int]:
        return _solve(self.context.axes[0][1], 1, f"`{self.signature.entry}` takes no batch of one")

    def dims_at(self, length: int) -> dict[str, int]:
        problem = f"`{self.signature.entry}` takes {self.length} tokens, and cannot take {length}"
        return _solve(self.length, length, problem)

    @property
    def positional_leaves(self) -> list[TensorSpec]:
        """Those whose shapes mention the time, which make the model a windowed one."""
        return [
            leaf
            for leaf in leaves(self.tree)
            if any(self.time in length.variables for _, length in leaf.axes)
        ]

    @property
    def has_rows_by_position(self) -> bool:
        """Whether a context shorter than the window can take the first rows of those leaves."""
        lengths = (length for leaf in self.positional_leaves for _, length in leaf.axes)
        return self.time is not None and all(n.coefficient(self.time) in (0, 1) for n in lengths)

    @property
    def longest(self) -> int | None:
        """The longest context that the bounds of the function and of its callees allow."""
        naturals = (condition.natural for condition in self.signature.conditions)
        limits = [
            natural.offset // -natural.terms[0][1]
            for natural in naturals
            if natural.variables == (self.time,) and natural.terms[0][1] < 0
        ]
        return int(self.length.evaluate({self.time or "": min(limits)})) if limits else None

    @property
    def temperature(self) -> NumberSpec | None:
        floats = [number for number in self.numbers if number.kind == "f64"]
        return next((n for n in floats if n.name == "temperature"), next(iter(floats), None))

    @property
    def draws_from_scores(self) -> bool:
        """Whether the token is one `sample` of the function's second result."""
        return any(leaf.name == "logits" for leaf in leaves(self.signature.result))

    def injected(self, temperature: float) -> Mapping[str, Number]:
        numbers = {n.name: 1 if n.default is None else n.default for n in self.numbers}
        if self.temperature is not None:
            numbers[self.temperature.name] = temperature
        return self.signature.injected(numbers)


def _solve(form: Dim, value: int, problem: str) -> dict[str, int]:
    if not form.terms and form.offset == value:
        return {}
    for name, coefficient in form.terms:
        quotient, remainder = divmod(value - form.offset, coefficient)
        if not remainder and is_natural(quotient):
            return {name: quotient}
    raise error("E7001", problem)
