"""An entry as its source has it, and how that maps to the flat tensors of its Core function.

The function's arguments are `Signature.arguments`: the tensor leaves of the formals in order, then
the injected hyperparameters. Its results are `leaves(signature.result)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from presk.support.diagnostics import error
from presk.support.dims import ZERO, Dim, Rational
from presk.support.hyperparameters import Number, compute
from presk.support.spans import Span

SERVED_ENTRY = "inference.serve"
"""As an entry: the generation function of the file's `inference serve` block."""
TRAINED_ENTRY = "training.run"
"""As an entry: the objective of the file's first `training run`."""


@dataclass(frozen=True)
class Initializer:
    """`zeros`, `ones`, `xavier_uniform`, or `normal` with its `std`."""

    kind: str = "zeros"
    std: float = 0.0


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of `kind` `real`, `idx` (below `bound`), `mask`, or `key` (of rank 0).

    In a formal, `name` is that of its flat argument: `x`, `batch.0`, `θ.blocks.w`. A leaf of a tree
    has an `initializer`, and its `axes` start with one unnamed axis per stack above it.
    """

    name: str
    kind: str
    axes: tuple[tuple[str | None, Dim], ...] = ()
    bound: Dim = ZERO
    initializer: Initializer | None = None

    def shape(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(length.evaluate(dims)) for _, length in self.axes)


@dataclass(frozen=True)
class NumberSpec:
    """A hyperparameter. One in a formal may have a `default`; one in a result is a `step`."""

    name: str
    kind: str
    default: Number | None = None
    step: int | None = None


@dataclass(frozen=True)
class TupleSpec:
    items: tuple[Spec, ...]


@dataclass(frozen=True)
class TreeSpec:
    """A module's `param`s, then its `use`s; or the parts `_0`, `_1`, … of a composition."""

    fields: tuple[tuple[str, Spec], ...]
    module: str = ""
    """The module's name, without its file; empty for a composition."""


@dataclass(frozen=True)
class StackSpec:
    """`count` trees. The leaves of `layer` already have the stack's axis."""

    count: int
    layer: TreeSpec | StackSpec


Spec = TensorSpec | NumberSpec | TupleSpec | TreeSpec | StackSpec


def walk(spec: Spec) -> Iterator[Spec]:
    """`spec` and everything in it, depth first."""
    yield spec
    match spec:
        case TupleSpec(items):
            for item in items:
                yield from walk(item)
        case TreeSpec(members):
            for _, member in members:
                yield from walk(member)
        case StackSpec(_, layer):
            yield from walk(layer)


def leaves(spec: Spec) -> list[TensorSpec]:
    return [node for node in walk(spec) if isinstance(node, TensorSpec)]


@dataclass(frozen=True)
class Formal:
    name: str
    spec: Spec


@dataclass(frozen=True)
class Dimension:
    """`value` was fixed at compile time and is substituted everywhere. `used`: the Core function
    takes it at run time. `role` is `module` (an argument in `M{3, 2}`), `prefix` or `entry`."""

    name: str
    bound: Dim | None = None
    value: int | None = None
    used: bool = False
    role: str = "entry"


@dataclass(frozen=True)
class Condition:
    """`natural` must be a natural number; else the error `code`, with `message`."""

    natural: Dim
    code: str
    message: str
    span: Span | None = None

    def check(self, dims: Mapping[str, int]) -> None:
        if not is_natural(self.natural.evaluate(dims)):
            at = ", ".join(f"{name} = {dims[name]}" for name in self.natural.variables)
            raise error(self.code, self.message + (at and f" at {at}"), self.span)


def is_natural(value: Rational) -> bool:
    return value.denominator == 1 and value >= 0


@dataclass(frozen=True)
class Step:
    """A hyperparameter that the host computes.

    `operation` is `formal` (`value` names its `NumberSpec`), `literal`, or one of
    `hyperparameters.ARITIES` on the earlier steps `operands`.
    """

    operation: str
    kind: str
    operands: tuple[int, ...] = ()
    value: Number | str | None = None
    span: Span | None = None


@dataclass(frozen=True)
class Serving:
    """The file's `inference serve` block. Paths are ready to open; clauses are source text."""

    model: str
    generate: str | None = None
    weights: str | None = None
    tokenizer: str | None = None
    clauses: tuple[tuple[str, str], ...] = ()
    """Those given of `precision`, `target`, `batching` and `cache`."""
    budget: tuple[tuple[str, float | str], ...] = ()
    """The values in `precision`: those of its metrics, of `quantize` and of `calibration`."""
    batches: tuple[tuple[str, int | str], ...] = ()
    """The values in `batching`."""


@dataclass(frozen=True)
class Training:
    """The file's first `training run`. Paths are ready to open; clauses are source text."""

    model: str
    objective: str
    optimizer: str
    settings: tuple[tuple[str, Any], ...]
    """The fields of the optimizer's block."""
    data: str | None = None
    batch: int | None = None
    shuffle: int | None = None
    take: int | None = None
    epochs: int = 1
    checkpoint: tuple[int, str] | None = None
    parallel: str | None = None
    replicas: int | str | None = None
    """Of `data_parallel`, if `parallel` has it: a number or `auto`."""
    precision: str | None = None
    budget: tuple[tuple[str, float | str], ...] = ()


@dataclass(frozen=True)
class Signature:
    """`kind` is `function`, `optimizer`, or `initializer`: `M.init`, which has no Core function
    and is drawn by the host from `result`. The axes of `result` are named as the body's type."""

    entry: str
    formals: tuple[Formal, ...]
    result: Spec
    dims: tuple[Dimension, ...] = ()
    kind: str = "function"
    conditions: tuple[Condition, ...] = ()
    steps: tuple[Step, ...] = ()
    injections: tuple[tuple[str, int], ...] = ()
    """The last arguments, reals of rank 0: each one's name, and the step that gives its value."""
    serving: Serving | None = None
    training: Training | None = None

    @property
    def arguments(self) -> list[TensorSpec]:
        given = [leaf for formal in self.formals for leaf in leaves(formal.spec)]
        return given + [TensorSpec(name, "real") for name, _ in self.injections]

    @property
    def run_time_dims(self) -> list[str]:
        return [dimension.name for dimension in self.dims if dimension.used]

    def check_dims(self, dims: Mapping[str, int]) -> None:
        """Raises E7001 or E7003 unless the entry is defined at these run-time dimensions."""
        for name in self.run_time_dims:
            if name not in dims:
                message = f"the dimension `{name}` of `{self.entry}` has no value"
                raise error("E7001", message, help=f"give it with --dim {name}=N")
        for condition in self.conditions:
            if all(name in dims for name in condition.natural.variables):
                condition.check(dims)

    def evaluate(self, numbers: Mapping[str, Number]) -> list[Number]:
        """The value of each step, given the formals' hyperparameters by `NumberSpec.name`."""
        values: list[Number] = []
        for step in self.steps:
            if isinstance(step.value, str):
                values.append(numbers[step.value])
            elif step.value is not None:
                values.append(step.value)
            else:
                operands = [values[n] for n in step.operands]
                values.append(compute(step.operation, step.kind, operands, step.span))
        return values

    def injected(self, numbers: Mapping[str, Number]) -> dict[str, Number]:
        """The value of each injected argument, by its name."""
        values = self.evaluate(numbers)
        return {name: values[step] for name, step in self.injections}

    def first_non_finite(self, numbers: Mapping[str, Number]) -> Step | None:
        """The step, other than a formal, that made the inf or nan of an injected argument."""
        step, pending = None, [number for _, number in self.injections]
        values = self.evaluate(numbers) if pending else []
        while broken := [n for n in pending if not math.isfinite(values[n])]:
            step = self.steps[broken[0]]
            pending = step.operands
        return None if step is None or step.operation == "formal" else step

    def to_json(self) -> Any:
        return _encode(self)

    @staticmethod
    def from_json(data: Any) -> Signature:
        return _decode(data)


_RECORDS = {
    record.__name__: record
    for record in (
        *(Initializer, TensorSpec, NumberSpec, TupleSpec, TreeSpec, StackSpec, Formal, Dimension),
        *(Condition, Step, Serving, Training, Signature, Span),
    )
}


def _encode(value: Any) -> Any:
    if isinstance(value, Dim):
        return {"Dim": value.to_json()}
    if is_dataclass(value):
        return {type(value).__name__: [_encode(getattr(value, f.name)) for f in fields(value)]}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(data: Any) -> Any:
    if isinstance(data, dict):
        ((record, items),) = data.items()
        return Dim.from_json(items) if record == "Dim" else _RECORDS[record](*_decode(items))
    return tuple(map(_decode, data)) if isinstance(data, list) else data
