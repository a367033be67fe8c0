"""Index forms: what an op computes at each point of its domain.

Lowering, fusion and the dependence proofs all read these, and know no op by name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from xdsl.ir import SSAValue

from presk.support.dims import ONE, ZERO, Dim


@dataclass(frozen=True)
class Index:
    """`Σ coefficient·term + offset`. A term is a loop variable, or an index held in a tensor."""

    terms: tuple[tuple[str | Expr, Dim], ...] = ()
    offset: Dim = ZERO

    @staticmethod
    def of(term: str | Expr) -> Index:
        return term.index if isinstance(term, Position) else Index(((term, ONE),))

    @property
    def variable(self) -> str | None:
        """The loop variable, if this index is exactly one."""
        match self.terms:
            case ((str(name), coefficient),) if coefficient == ONE and self.offset == ZERO:
                return name
        return None

    def __add__(self, other: Index | Dim) -> Index:
        if isinstance(other, Dim):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms:
            terms[term] = terms.get(term, ZERO) + coefficient
        kept = tuple(item for item in terms.items() if item[1] != ZERO)
        return Index(kept, self.offset + other.offset)

    def __mul__(self, factor: Dim) -> Index:
        return Index(tuple((term, c * factor) for term, c in self.terms), self.offset * factor)


@dataclass(frozen=True)
class Read:
    source: SSAValue
    indices: tuple[Index, ...]


@dataclass(frozen=True)
class Literal:
    """An exact real or a truth value."""

    value: Fraction | bool

    def __eq__(self, other: object) -> bool:
        """Python has `False == 0`, and these are literals of different kinds."""
        if not isinstance(other, Literal):
            return False
        same_kind = isinstance(self.value, bool) == isinstance(other.value, bool)
        return same_kind and self.value == other.value


@dataclass(frozen=True)
class Position:
    """An index, as a value."""

    index: Index


@dataclass(frozen=True, eq=False)
class Call:
    """A row of the scalar table, `real` of an index or mask, `clamp` of an index to [0, n), its
    `quotient` by n and the remainder `wrap`, or one of the draws: `split_key`, `uniform`
    and `dropout`.
    """

    function: str
    arguments: tuple[Expr, ...]
    # Composed forms are DAGs: hashing or comparing them as trees would take exponential time.
    _hash: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.function, self.arguments)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Call) or self._hash != other._hash:
            return False
        return self is other or (self.function, self.arguments) == (other.function, other.arguments)


Expr = Read | Literal | Position | Call
Domain = Mapping[str, Dim]
"""Loop variables, outermost first, each from 0 to below its extent."""


@dataclass(frozen=True)
class Reduction:
    """Combines a piece's values over the variables `over`, wherever `support` holds.

    `kind` is `sum`, `max`, `greatest` (a `max` that a NaN wins), `any`, `argmax`,
    `contract` (a sum of products, in its own order), `running` (writes each partial sum),
    `draw` (the index at which the softmax's running sum passes `seed`'s uniform) or
    `scatter` (adds each value to the element that it is written to, in order).
    """

    kind: str
    over: Domain
    support: Expr | None = None
    seed: Expr | None = None
    in_blocks: bool = False
    """Whether each row of a `sum` is added in the order of a whole tensor."""


@dataclass(frozen=True)
class Piece:
    """`result[write] = value` at each point of `domain`, after `reduction` if there is one."""

    domain: Domain
    write: tuple[Index, ...]
    value: Expr
    reduction: Reduction | None = None

    @property
    def extents(self) -> dict[str, Dim]:
        """Of all variables, the reduced ones included."""
        return {**self.domain, **(self.reduction.over if self.reduction else {})}

    @property
    def is_pointwise(self) -> bool:
        """Whether a reader can compute an element in place of reading it."""
        written = [index.variable for index in self.write if index.terms]
        return self.reduction is None and written == list(self.domain)

    def expressions(self) -> Iterator[Expr]:
        yield self.value
        yield from map(Position, self.write)
        if self.reduction:
            yield from filter(None, (self.reduction.support, self.reduction.seed))

    def reads(self) -> list[Read]:
        return [node for node in walk(*self.expressions()) if isinstance(node, Read)]


def _indices(expr: Expr) -> tuple[Index, ...]:
    if isinstance(expr, Read):
        return expr.indices
    return (expr.index,) if isinstance(expr, Position) else ()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, those inside indices included."""
    seen: set[Expr] = set()
    stack = list(reversed(roots))
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, Call):
            stack += reversed(node.arguments)
        stack += (t for index in _indices(node) for t, _ in index.terms if not isinstance(t, str))


def variables(expr: Expr) -> set[str]:
    """The loop variables that `expr` depends on."""
    indices = (index for node in walk(expr) for index in _indices(node))
    return {term for index in indices for term, _ in index.terms if isinstance(term, str)}


class Substitution:
    """Replaces loop variables by indices, then each read by what `resolve` makes of it."""

    def __init__(
        self, bindings: Mapping[str, Index], resolve: Callable[[Read], Expr] = lambda read: read
    ) -> None:
        self._bindings, self._resolve = bindings, resolve
        self._done: dict[Expr, Expr] = {}

    def index(self, index: Index) -> Index:
        if (variable := index.variable) is not None:
            return self._bindings.get(variable, index)
        total = Index((), index.offset)
        for term, coefficient in index.terms:
            if isinstance(term, str):
                total += self._bindings.get(term, Index.of(term)) * coefficient
            else:
                total += Index.of(self.expr(term)) * coefficient
        return total

    def expr(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._rebuild(expr)
        return self._done[expr]

    def _rebuild(self, expr: Expr) -> Expr:
        match expr:
            case Read(source, indices):
                return self._resolve(Read(source, tuple(map(self.index, indices))))
            case Position(index):
                return Position(self.index(index))
            case Call(function, arguments):
                return Call(function, tuple(map(self.expr, arguments)))
        return expr

    def piece(self, piece: Piece) -> Piece:
        reduction = piece.reduction
        if reduction is not None:
            support, seed = (e and self.expr(e) for e in (reduction.support, reduction.seed))
            reduction = Reduction(
                reduction.kind, reduction.over, support, seed, reduction.in_blocks
            )
        write = tuple(map(self.index, piece.write))
        return Piece(piece.domain, write, self.expr(piece.value), reduction)


def inline(piece: Piece, read: Read, resolve: Callable[[Read], Expr]) -> Expr:
    """The element that `read` wants, computed by the pointwise `piece` of its source."""
    bindings = {w.variable: i for w, i in zip(piece.write, read.indices) if w.variable}
    return Substitution(bindings, resolve).expr(piece.value)
