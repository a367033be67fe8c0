"""Continuous batching: requests join and leave one cached step between its runs.

A row's result depends on no other row, on no cut of its prompt and on no slot. So nothing that is
decided here changes a bit of any answer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from presk.runtime.slots import Slots
from presk.serve.source import CachedStep, Chosen, Drawing
from presk.support.diagnostics import PreskError

PIECE_BESIDE_OTHERS = 64
"""The prompt tokens of a run while others stream, unless the prompts outnumber those."""
PIECE = 256


@dataclass(eq=False)
class _Slot:
    number: int
    tokens: list[int] = field(default_factory=list)
    """Those whose state it holds."""
    numbers: Hashable = None
    """The hyperparameters that they were run with."""
    is_taken: bool = False
    last_used: int = 0


@dataclass(eq=False)
class Member:
    """A request in a batch."""

    drawing: Drawing
    context: list[int]
    slot: _Slot
    reused: int
    """The prompt's tokens that were not computed again."""
    runs_alone: bool

    @property
    def unfed(self) -> int:
        return len(self.context) - len(self.slot.tokens)


class Batch:
    def __init__(self, step: CachedStep, size: int, context: int) -> None:
        self._step, self._clock = step, count(1)
        self._state = Slots(step.executable, step.fixed, step.dims, size, context)
        self._slots = [_Slot(number) for number in range(size)]
        self._members: list[Member] = []
        self.runs = self.rows = 0

    def join(self, drawing: Drawing, prompt: Sequence[int]) -> Member:
        """Starts from the longest prefix that any slot holds. A slot must be free."""
        numbers = tuple(drawing.numbers.items())
        shared = {s: self._shared(s, prompt) if s.numbers == numbers else 0 for s in self._slots}
        source = max(self._slots, key=lambda slot: (shared[slot], not slot.is_taken))
        length = shared[source]
        # Going on in the slot itself saves the copy, and is right if that loses next to nothing.
        if length and not source.is_taken and len(source.tokens) <= length + 1:
            slot = source
        else:
            slot = min((s for s in self._slots if not s.is_taken), key=lambda s: s.last_used)
            if shared[slot] < length:
                self._state.copy(source.number, slot.number, length)
        slot.tokens, slot.numbers, slot.is_taken = list(prompt[:length]), numbers, True
        self._members.append(
            member := Member(drawing, list(prompt), slot, length, drawing.is_alone)
        )
        return member

    def leave(self, member: Member) -> None:
        self._members.remove(member)
        member.slot.is_taken, member.slot.last_used = False, next(self._clock)

    def advance(self) -> Iterator[tuple[Member, Chosen | PreskError]]:
        """Each member's next token or failure; nothing yet for one whose prompt is still fed."""
        groups: dict[Hashable, list[tuple[Member, int]]] = {}
        decoding = sum(member.unfed == 1 for member in self._members)
        prompts_for_each = (len(self._members) - decoding) // decoding if decoding else PIECE
        room = min(PIECE_BESIDE_OTHERS * max(prompts_for_each, 1), PIECE)
        # The shortest first, so that a short prompt does not wait for a long one.
        for member in sorted(self._members, key=lambda member: member.unfed):
            rows = 1 if member.unfed == 1 else min(member.unfed, room)
            room -= rows if member.unfed > 1 else 0
            if rows:
                key = member if member.runs_alone else member.slot.numbers
                groups.setdefault(key, []).append((member, rows))
        for group in groups.values():
            yield from self._run(group)

    def _shared(self, slot: _Slot, prompt: Sequence[int]) -> int:
        """The prompt's last token is always run, for its logits."""
        pairs = enumerate(zip(slot.tokens, prompt[:-1]))
        length = next((n for n, (a, b) in pairs if a != b), min(len(slot.tokens), len(prompt) - 1))
        return length if self._state.can_rewind or length == len(slot.tokens) else 0

    def _run(self, group: list[tuple[Member, int]]) -> list[tuple[Member, Chosen | PreskError]]:
        ids, slots, positions, picks, picked = [], [], [], [], []
        for member, rows in group:
            start = len(member.slot.tokens)
            ids += member.context[start : start + rows]
            slots += [member.slot.number] * rows
            positions += range(start, start + rows)
            if rows == member.unfed:
                picks.append(len(ids) - 1)
                picked.append(member)
        inputs = {**group[0][0].drawing.inputs(), self._step.ids: np.array(ids, np.int32)[:, None]}
        self.runs, self.rows = self.runs + 1, self.rows + len(ids)
        try:
            results = self._state.run(inputs, slots, positions, picks)
        except PreskError as failure:
            # A failed check names no row. Each member starts again alone, to the same bits.
            for member, _ in group:
                member.runs_alone, member.slot.tokens = True, []
            return [(group[0][0], failure)] if len(group) == 1 else []
        for member, rows in group:
            start = len(member.slot.tokens)
            member.slot.tokens += member.context[start : start + rows]
        outcomes: list[tuple[Member, Chosen | PreskError]] = []
        for row, member in enumerate(picked):
            try:
                chosen = member.drawing.choose([result[row] for result in results])
                member.context.append(chosen.token)
                outcomes.append((member, chosen))
            except PreskError as failure:
                outcomes.append((member, failure))
        return outcomes
