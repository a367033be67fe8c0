"""Asks isl whether affine conditions on an index form can hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from math import lcm

import islpy

from presk.dialects.core.index_form import Call, Domain, Expr, Index, Position
from presk.support.dims import Dim

_RELATIONS = {"le": "<=", "lt": "<", "eq": "="}
MOST_OPERATIONS = 2_000_000
"""isl's own count, for one question. It multiplies out every `or`, and Ctrl-C cannot stop it."""


class UndecidedError(Exception):
    """The question takes more than `MOST_OPERATIONS`."""


@contextmanager
def _limited() -> Iterator[islpy.Context]:
    """A context of the question's own: threads may not share one, and it holds the count."""
    (context := islpy.Context()).set_max_operations(MOST_OPERATIONS)
    try:
        yield context
    finally:
        try:
            islpy.Val.zero(context)  # past the limit everything fails, and no answer is trusted
        except islpy.Error:
            raise UndecidedError from None


class Conditions:
    """Spells affine constraints for isl. Dimensions are naturals; loop variables are integers."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def _name(self, kind: str, name: str) -> str:
        return self._names.setdefault((kind, name), f"{kind}{len(self._names)}")

    def compare(self, left: Index | Dim, relation: str, right: Index | Dim) -> str | None:
        """None if either side is not affine."""
        difference = (Index() + right) * Dim.of(-1) + left
        terms = [(self._name("n", name), c) for name, c in difference.offset.terms]
        for term, coefficient in difference.terms:
            if not isinstance(term, str) or coefficient.terms:
                return None
            terms.append((self._name("i", term), coefficient.offset))
        offset = difference.offset.offset
        scale = lcm(*(Fraction(c).denominator for c in (offset, *(c for _, c in terms))))
        total = " + ".join([f"{c * scale}*{name}" for name, c in terms] + [str(offset * scale)])
        return f"{total} {relation} 0"

    def within(self, domain: Domain) -> list[str]:
        bounds = (
            (self.compare(Index.of(v), ">=", Index()), self.compare(Index.of(v), "<", extent))
            for v, extent in domain.items()
        )
        return [f"{low} and {high}" for low, high in bounds]

    def mask(self, mask: Expr | None, unknown: bool = True) -> str:
        """Each part of the mask that is not affine counts so as to make it `unknown`."""
        match mask:
            case Call("and" | "or" as word, parts):
                return f" {word} ".join(f"({self.mask(part, unknown)})" for part in parts)
            case Call("not", (part,)):
                return f"not ({self.mask(part, not unknown)})"
            case Call(function, (Position(left), Position(right))) if function in _RELATIONS:
                if spelled := self.compare(left, _RELATIONS[function], right):
                    return spelled
        return "0 = 0" if unknown else "0 = 1"

    def can_hold(self, constraints: Iterable[str | None]) -> bool:
        """Whether all can hold at once. One that is None could not be spelled, so it may hold."""
        with _limited() as context:
            return not self._set(context, constraints).is_empty()

    def always_has(self, outer: Domain, inner: Domain, constraint: str) -> bool:
        """Whether, provably, at each point of `outer` one of `inner` meets the constraint."""
        points = self.within(outer)
        met = " and ".join([*self.within(inner), f"({constraint})"])
        hidden = [self._name("i", variable) for variable in inner]
        exists = f"exists ({', '.join(hidden)} : {met})" if hidden else met
        with suppress(UndecidedError), _limited() as context:
            whole, some = (self._set(context, x, hidden) for x in (points, [*points, exists]))
            return whole.is_subset(some)
        return False

    def is_parallel(self, loops: Domain, write: Iterable[Index], variable: str) -> bool:
        """Whether points that differ in `variable` never write one element."""

        def primed(index: Index) -> Index:
            terms = (Index.of(f"{t}'") * c for t, c in index.terms if isinstance(t, str))
            return sum(terms, Index() + index.offset)

        both = {**loops, **{f"{v}'": extent for v, extent in loops.items()}}
        same = [self.compare(index, "=", primed(index)) for index in write]
        before = self.compare(Index.of(variable), "<", Index.of(f"{variable}'"))
        return not self.can_hold([*self.within(both), *same, before])

    def _set(
        self, context: islpy.Context, constraints: Iterable[str | None], hidden: Iterable[str] = ()
    ) -> islpy.Set:
        known = [f"({constraint})" for constraint in constraints if constraint is not None]
        known += [f"{name} >= 0" for name in self._names.values() if name.startswith("n")]
        names = ", ".join(name for name in self._names.values() if name not in hidden)
        return islpy.Set(f"{{ [{names}] : {' and '.join(known) or 'true'} }}", context)
