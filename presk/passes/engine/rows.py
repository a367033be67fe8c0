"""Makes the jobs that compute elements, and that bring them into the order that a job reads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
from xdsl.ir import Block, SSAValue

from presk.dialects import engine
from presk.dialects.engine import EngineOp, Run
from presk.engine.tables import LANES
from presk.passes.engine.chip import refusal
from presk.passes.engine.constants import by_position
from presk.passes.engine.elements import Constant, Elements, Ids, Node, Pending, Stored
from presk.support.spans import Origin

MOST_PIECES = 128
"""Of a row that is made by a job for each."""
_MOST_PICKED = 1 << 25
"""The elements of a matrix that only moves values."""
_SWAPPED = {"div": "rdiv"}


def spelled(value: float) -> str:
    with np.errstate(over="ignore"):
        return str(np.float32(value))


class Rows:
    def __init__(self, elements: Elements, block: Block) -> None:
        self.elements, self._block = elements, block
        self.origin: Origin | None = None
        self.count = 0
        self._made: dict[Hashable, SSAValue] = {}
        self._spaced: set[SSAValue] = set()
        """Rows whose lanes but the first may hold anything."""

    def emit(
        self,
        op: type[EngineOp],
        inputs: Sequence[SSAValue] = (),
        size: int | None = None,
        /,
        **fields: object,
    ) -> SSAValue:
        """Equal ops are made once."""
        if (key := (op, tuple(inputs), size, tuple(fields.items()))) not in self._made:
            self._made[key] = self.add(op(inputs, size, self.origin, **fields)).result
        return self._made[key]

    def add(self, op: EngineOp) -> EngineOp:
        self._block.add_op(op)
        self.count += 1
        return op

    # Arithmetic

    def computed(self, ids: Ids) -> Ids:
        """The same elements, none of them pending. All arrays here are flat."""
        elements = self.elements
        ids = elements.current(ids)
        nodes = [node for node in elements.nodes(ids) if isinstance(node, Pending)]
        if nodes[1:] and elements.function_of(ids) and _distinct(ids) == len(ids):
            self._compute(ids, is_ordered=True)
            return elements.current(ids)
        for node in nodes:
            left = node.ids[node.made == node.ids]
            if len(left):
                self._compute(-left if (ids < 0).all() else left, is_ordered=False)
        return elements.current(ids)

    def _compute(self, ids: Ids, is_ordered: bool) -> None:
        """Unless they are ordered, they are made in the order of their widest argument."""
        elements, outer = self.elements, self.origin
        function, arguments = elements.function_of(ids), elements.arguments(ids)
        node = elements.nodes(ids)[0]
        assert isinstance(node, Pending) and function is not None
        self.origin, signs = node.origin, np.ones_like(ids)
        if function == "narrow":
            raise refusal(
                "the store holds only f32, and only keys and values can be f16", self.origin
            )
        if function == "add" and is_ordered:
            arguments = self._matched(ids, *arguments)
        if function == "mul" and elements.is_constant(arguments[1]):
            # A sign costs nothing in a constant factor.
            signs, (a, b) = np.sign(ids), arguments
            arguments = [np.abs(a), b * signs * np.where(a < 0, -1, 1)]
        arguments = [self.computed(each) for each in arguments]
        if arguments[1:] and self._rank(arguments[1]) > self._rank(arguments[0]):
            function, arguments = _SWAPPED.get(function, function), arguments[::-1]
        order = np.arange(len(ids))
        if not is_ordered and _distinct(arguments[0]) == len(ids):
            order = np.argsort(np.abs(arguments[0]))
        made = np.empty_like(ids)
        made[order] = self._mapped(function, [each[order] for each in arguments])
        for node, own, indices in elements.split(ids):
            assert isinstance(node, Pending)
            node.made[indices] = (made * signs)[own]
        self.origin = outer

    def _rank(self, ids: Ids) -> tuple[bool, int, bool]:
        """How well they suit as a Map's first operand: the second may repeat, or be subtracted."""
        return not self.elements.is_constant(ids), _distinct(ids), bool((ids > 0).any())

    def _matched(self, ids: Ids, a: Ids, b: Ids) -> list[Ids]:
        """Exchanges the terms of some sums, so that neither side reads an element twice."""
        seen = np.zeros(0, np.int64)
        for _, own, _ in self.elements.split(ids):
            if np.isin(self._factor(a[own]), seen).any():
                a[own], b[own] = b[own], a[own]
            seen = np.append(seen, self._factor(a[own]))
        return [a, b]

    def _factor(self, ids: Ids) -> Ids:
        is_product = self.elements.function_of(ids) == "mul"
        return np.abs(self.elements.arguments(ids)[0] if is_product else ids)

    def _mapped(self, function: str, arguments: list[Ids]) -> Ids:
        count, elements = len(arguments[0]), self.elements
        if not self._is_spaced(arguments[0]):
            return elements.stored(self._map(function, *arguments))
        # The results of several Reduce jobs stay a beat apart, and the lanes between are not read.
        size = LANES * (count - 1) + 1
        filled = [
            each[0] + np.arange(size) if self._is_spaced(each) else each.repeat(LANES)[:size]
            for each in arguments
        ]
        self._spaced.add(result := self._map(function, *filled))
        return elements.stored(result)[::LANES]

    def _is_spaced(self, ids: Ids) -> bool:
        node, *others = self.elements.nodes(ids)
        is_row = isinstance(node, Stored) and not others and 1 < len(ids) <= MOST_PIECES
        return is_row and bool((ids == node.first + LANES * np.arange(len(ids))).all())

    def _map(self, function: str, a: Ids, b: Ids | None = None) -> SSAValue:
        def job(*inputs: SSAValue, **fields: object) -> SSAValue:
            size = engine.size_of(inputs[0])
            return self.emit(engine.MapOp, inputs, size, kind=function, **fields)

        if b is None:
            return job(self.row(a))
        if (number := self.elements.scalar(b)) is not None:
            return job(self.row(a), imm=spelled(number))
        if function == "add" and (b < 0).all():
            function, b = "sub", -b
        cuts = [0, *(np.flatnonzero(np.diff(b)) + 1).tolist(), len(b)]
        by_runs = 2 < len(cuts) <= MOST_PIECES and not any(cut % LANES for cut in cuts[:-1])
        if not by_runs or self.elements.is_constant(b):
            return job(self.row(a), self.row(b[: _period(b)]))
        whole = self.elements.stored(self.row(a))
        return self.joined(
            [job(self.row(whole[i:j]), self.row(b[i : i + 1])) for i, j in pairwise(cuts)]
        )

    def reduced(self, function: str, ids: Ids) -> Ids:
        """The `sum` or `max` of each row of a matrix."""
        elements, (count, terms) = self.elements, ids.shape
        if terms < count or terms == 1:
            total = ids[:, 0]
            for column in ids.T[1:]:
                total = elements.pending(function.replace("sum", "add"), self.origin, total, column)
            return total
        operands = [flat := elements.current(ids.reshape(-1))]
        if function == "sum" and elements.function_of(flat) == "mul" and (flat > 0).all():
            function, operands = "dot", elements.arguments(flat)
        operands = [self.computed(each).reshape(ids.shape) for each in operands]
        results = [
            self.emit(engine.ReduceOp, list(map(self.row, rows)), 1, kind=function)
            for rows in zip(*operands)
        ]
        return elements.stored(self.joined(results))[::LANES]

    # Order

    def joined(self, parts: Sequence[SSAValue]) -> SSAValue:
        return self.emit(engine.JoinOp, parts, engine.JoinOp.size(parts)) if parts[1:] else parts[0]

    def row(self, ids: Ids) -> SSAValue:
        """A value with exactly these elements, in this order."""
        elements = self.elements
        if elements.is_constant(ids := self.computed(ids)):
            return self._loaded(ids)
        if (ids < 0).any():
            signs = np.where(ids < 0, -1, 1) * elements.number(1)
            return self._map("mul", np.abs(ids), signs)
        if (found := self._part(ids) or self._swapped(ids)) is not None:
            return found
        return self._pieced(ids) or self._picked(ids)

    def _start(self, ids: Ids) -> tuple[Stored, int] | None:
        """The row and the beat at which they lie in order, if they do."""
        node = self.elements.nodes(ids[:1])[0]
        beat, lane = divmod(int(ids[0]) - node.first, LANES)
        is_run = not lane and (np.diff(ids) == 1).all()
        return (node, beat) if isinstance(node, Stored) and is_run else None

    def _part(self, ids: Ids) -> SSAValue | None:
        if (start := self._start(ids)) is None:
            return None
        node, beat = start
        if len(ids) == node.size:
            return node.value
        return self.emit(engine.PartOp, [node.value], len(ids), beat=beat)

    def _swapped(self, ids: Ids) -> SSAValue | None:
        distance = int(np.argmin(ids))
        if distance.bit_count() != 1 or len(ids) % (2 * distance):
            return None
        source = self._part(ids[np.arange(len(ids)) ^ distance])
        return source and self.emit(
            engine.MapOp, [source], len(ids), kind="swap", distance=distance
        )

    def _pieced(self, ids: Ids) -> SSAValue | None:
        """If each beat is constant or lies somewhere whole."""
        beats = np.split(ids, range(LANES, len(ids), LANES))
        constant = [self.elements.is_constant(beat) for beat in beats]
        if not all(is_constant or self._start(b) for is_constant, b in zip(constant, beats)):
            return None
        cuts = [
            LANES * n
            for n in range(1, len(beats))
            if not (constant[n - 1] and constant[n])
            and (constant[n] or beats[n][0] != beats[n - 1][-1] + 1)
        ]
        if len(cuts) >= MOST_PIECES:
            return None
        return self.joined([self.row(piece) for piece in np.split(ids, cuts)])

    def _picked(self, ids: Ids) -> SSAValue:
        """Any other order is a product with a matrix of ones and zeros."""
        terms, rest = list[SSAValue](), ids.copy()
        for node, own, indices in self.elements.split(ids):
            if isinstance(node, Constant):
                continue
            start = int(indices.min()) // LANES * LANES
            source = self._defined(node, node.ids[start : indices.max() + 1])
            if len(ids) * (size := engine.size_of(source)) > _MOST_PICKED:
                raise refusal(f"it shuffles {len(ids)} values within their beats", self.origin)
            columns, rest[own] = np.zeros_like(ids), 0
            columns[own] = indices - start
            picks = tuple(chain(*_runs(np.where(own, 0, -1), columns)))
            matrix = self.emit(engine.TensorOp, kind="f32", n=len(ids), k=size, picks=picks)
            terms.append(self.emit(engine.MatvecOp, [matrix, source], len(ids), kind="set"))
        total, *others = terms + ([self._loaded(rest)] if rest.any() else [])
        for term in others:
            total = self.emit(engine.MapOp, [total, term], len(ids), kind="add")
        return total

    def _defined(self, node: Node, ids: Ids) -> SSAValue:
        """With zeros in the lanes that may hold anything, since 0 · ∞ is no zero."""
        if not isinstance(node, Stored) or node.value not in self._spaced:
            return self.row(ids)
        firsts = (self.row(each) for each in ids[::LANES, None])
        return self.joined([self.emit(engine.MapOp, [each], 1, kind="copy") for each in firsts])

    def _loaded(self, ids: Ids) -> SSAValue:
        constants, positions = self.elements.constants, None
        numbers, within = np.empty_like(ids), np.empty_like(ids)
        for node, own, indices in self.elements.split(ids):
            assert isinstance(node, Constant)
            within[own] = indices
            positions = constants.context if by_position(node.value) else positions
            if (plain := own & (ids >= 0)).any():
                numbers[plain] = constants.numbered(node.value)
            if (negated := own & (ids < 0)).any():
                numbers[negated] = constants.numbered(constants.negated(node.value))
        runs = tuple(chain(*_runs(numbers, within)))
        vector = self.emit(engine.VectorOp, n=len(ids), runs=runs, positions=positions)
        return self.emit(engine.LoadOp, [vector], len(ids))


def _distinct(ids: Ids) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(np.abs(ids)))))


def _period(ids: Ids) -> int:
    """The shortest at which a Map can repeat them."""
    periods = (p for p in (1, *range(LANES, len(ids), LANES)) if ids[p % len(ids)] == ids[0])
    return next((p for p in periods if (ids[p:] == ids[:-p]).all()), len(ids))


def _runs(constants: np.ndarray, indices: np.ndarray) -> Iterator[Run]:
    steps, start = np.diff(indices), 0
    while start < len(indices):
        step = int(steps[start]) if start < len(steps) else 0
        goes_on = (steps[start:] == step) & (constants[start + 1 :] == constants[start])
        length = 1 + int(np.argmin(np.append(goes_on, False)))
        yield Run(int(constants[start]), int(indices[start]), step * (length > 1), length)
        start += length
