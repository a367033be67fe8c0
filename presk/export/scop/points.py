"""The expressions of an index form at one point of a nest's loops, with machine code's bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from xdsl.ir import SSAValue

from presk.dialects.core.index_form import Call, Expr, Index, Literal, Position, Read
from presk.dialects.realize import ROUND
from presk.export.scop.scalars import TYPES, Scalars, written
from presk.numerics import draws
from presk.numerics.buffers import KEY_WORDS
from presk.numerics.conversions import rounded_exactly
from presk.numerics.cpus import CPUS
from presk.numerics.formats import Float, carrier, parse_format
from presk.numerics.machine import Number
from presk.numerics.rounding import nearest
from presk.numerics.scalars import SCALARS
from presk.passes.realize_to_kernel.conversions import narrowed, widened
from presk.support.dims import Dim
from presk.targets.rounding import rounded_to

_ANY_CPU = CPUS["portable"]

Key = tuple[Number, ...]


@dataclass(frozen=True)
class Array:
    """`kind` is a tensor's; an `idx` lies below `bound`. A key has its words as a last axis."""

    name: str
    kind: str
    format: str
    shape: tuple[int, ...]
    bound: int = 0

    @property
    def lengths(self) -> tuple[int, ...]:
        """As C has them, where an array has an axis and an element."""
        return tuple(length or 1 for length in self.shape) or (1,)

    def declared(self, is_result: bool) -> str:
        first, *others = self.lengths
        axes = f"[restrict {first}]" + "".join(f"[{length}]" for length in others)
        return f"{'' if is_result else 'const '}{TYPES[self.format]} {self.name}{axes}"


@dataclass(frozen=True)
class Point:
    """`at` has each variable of the form as a linear form in C's loop counters."""

    scalars: Scalars
    arrays: Mapping[SSAValue, Array]
    format: str
    numbers: Iterator[int]
    at: Mapping[str, Dim]
    values: dict[Expr, Any]

    def moved(self, at: Mapping[str, Dim]) -> Point:
        return replace(self, at={**self.at, **at}, values={})

    def index(self, index: Index) -> str:
        total, looked_up = index.offset, list[str]()
        for term, coefficient in index.terms:
            if isinstance(term, str):
                total += self.at[term] * coefficient
            else:
                text = written(self.value(term), self.numbers, uses_to_name=math.inf)[1]
                is_alone = len(index.terms) == 1 and (total, coefficient) == (Dim(), Dim.of(1))
                looked_up.append(text if is_alone else f"{coefficient} * ({text})")
        return " + ".join(looked_up + [spaced(total)] * (total != Dim() or not looked_up))

    def element(self, array: Array, indices: Sequence[Index]) -> str:
        return array.name + ("".join(f"[{self.index(index)}]" for index in indices) or "[0]")

    def value(self, expr: Expr) -> Any:
        """A `Number`, with a real in the nest's format, or a `Key`."""
        found = self.exact(expr)
        is_real = isinstance(found, Number) and found.format[0] == "f"
        is_draw = isinstance(expr, Call) and expr.function == "uniform"
        return found.convert(self.format) if is_real and not is_draw else found

    def exact(self, expr: Expr) -> Any:
        """As `value`, but a real that is read or rounded keeps a float that holds it."""
        if expr not in self.values:
            self.values[expr] = self._compute(expr)
        return self.values[expr]

    def _compute(self, expr: Expr) -> Number | Key:
        match expr:
            case Read(source, indices):
                return self.load(self.arrays[source], indices)
            case Literal(value):
                return self.scalars.literal(value, "i1" if isinstance(value, bool) else self.format)
            case Position(index):
                text = self.index(index)
                return self.scalars.text(text if text.isalnum() else f"({text})", "i32")
            case Call(function, (operand,)) if function.startswith(ROUND):
                format = parse_format(function.removeprefix(ROUND).partition(":")[0])
                assert isinstance(format, Float)
                return self._round(operand, format)
            case Call(function, arguments):
                return self._call(function, [self.value(argument) for argument in arguments])

    def _round(self, operand: Expr, format: Float) -> Number:
        if isinstance(operand, Literal):
            wide = nearest(operand.value, "f64")
            if number := math.isfinite(wide) and rounded_exactly(Fraction(wide), format):
                return self.scalars.literal(number, carrier(format))
            x = self.scalars.literal(wide, "f64")
        else:
            x = self.exact(operand)
        if str(format) in ("f64", x.format):
            return x.convert(str(format))
        recipe = partial(rounded_to, format=format, cpu=_ANY_CPU)
        return self.scalars.apply(f"round_{format}", recipe, x).convert(carrier(format))

    def _call(self, function: str, arguments: list[Any]) -> Number | Key:
        first, *others = arguments
        if function == "real":
            return first.convert(self.format)
        if function == "clamp":
            return first.apply("min", int(others[0].handle.name) - 1).apply("max", 0)
        if function == "split_key":
            words = (first[0].like(word) for word in range(KEY_WORDS))
            return tuple(self.scalars.apply("split", _split, *first, *others, w) for w in words)
        if function == "uniform":
            counter, *rest = [each.handle.name for each in others] or ["0"]
            for length, index in zip(rest[::2], rest[1::2]):
                counter = f"({counter} * {length} + {index})"
            return self.scalars.apply(
                "uniform", _uniform, *first, self.scalars.text(counter, "i64")
            )
        recipe = SCALARS[function].recipe
        if isinstance(arguments[-1], tuple):
            return tuple(recipe(first, *words) for words in zip(*others))
        return self.scalars.apply(function, recipe, *arguments)

    def load(self, array: Array, indices: Sequence[Index]) -> Any:
        if array.kind == "key":
            return tuple(self.scalars.text(text, "i32") for text in self._words(array, indices))
        stored = self.scalars.text(self.element(array, indices), _bits_of(array.format))
        if array.kind != "real":
            return stored > 0 if array.kind == "mask" else stored
        recipe = partial(widened, format=array.format, cpu=_ANY_CPU)
        return self.scalars.apply(f"from_{array.format}", recipe, stored)

    def _words(self, array: Array, indices: Sequence[Index]) -> list[str]:
        return [self.element(array, [*indices, Index((), Dim.of(n))]) for n in range(KEY_WORDS)]

    def store(self, array: Array, indices: Sequence[Index], value: Any) -> list[str]:
        if array.kind == "key":
            pairs = zip(self._words(array, indices), value)
            return [line for text, word in pairs for line in self.assign(text, word)]
        if array.kind == "real":
            recipe = partial(narrowed, format=array.format, cpu=_ANY_CPU)
            value = self.scalars.apply(f"to_{array.format}", recipe, value)
        return self.assign(self.element(array, indices), value)

    def assign(self, target: str, value: Number) -> list[str]:
        """`target` may start with a type."""
        lines, text = written(value, self.numbers)
        return [*lines, f"{target} = {text};"]


def spaced(form: Dim) -> str:
    return str(form).replace("*", " * ")


def _bits_of(format: str) -> str:
    return "i16" if format in ("bf16", "f16") else format


def _split(*arguments: Number) -> Number:
    """One word of one part of a key."""
    *key, part, word = arguments
    words, wanted = draws.block(key, (part >> 1).convert("i64")), (part & 1) * KEY_WORDS + word
    return reduce(lambda x, n: wanted.equals(n).select(words[n], x), range(1, len(words)), words[0])


def _uniform(*arguments: Number) -> Number:
    return draws.uniform(arguments[:-1], arguments[-1])
