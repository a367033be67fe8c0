"""Chooses a format for each decision: narrows by the estimate, and accepts by measuring."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from presk.tune.budget import OverBudget
from presk.tune.precision.choices import Choices, State
from presk.tune.precision.offers import Option
from presk.tune.precision.subject import Gap, Subject

_CULPRITS = 3
"""How many steps of a widening are singled out; each costs a few measurements."""
_PASSES = 3

Step = tuple[str, Option]


@dataclass(frozen=True)
class Strategy:
    budget: float
    is_relative: bool = True
    rss: bool = False
    margin: float = 2.5
    verify: bool = True
    narrow: bool = False
    backend: str | None = None


@dataclass(frozen=True)
class Move:
    name: str
    to: str
    reason: str


class Solver:
    def __init__(
        self,
        subject: Subject,
        choices: Choices,
        strategy: Strategy,
        heldout: Subject | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._subject, self._choices, self._strategy = subject, choices, strategy
        self._heldout, self._progress = heldout, progress
        self._power = 2 if strategy.rss else 1
        self._gaps: dict[tuple[Subject, str], tuple[Gap, State]] = {}
        self.budget = self.budget_on(subject)
        self.state = choices.widest
        self.moves: list[Move] = []

    def budget_on(self, subject: Subject) -> float:
        return self._strategy.budget * (subject.largest if self._strategy.is_relative else 1)

    @property
    def measurements(self) -> int:
        return len(self._gaps)

    def solve(self) -> bool:
        """Whether `state` is within the budget. If not, it is the one that came nearest."""
        strategy = self._strategy
        self._enter_modes()
        start = self.state
        aim = self.budget / (strategy.margin if strategy.rss else 1)
        room = _raised(aim, self._power) - _raised(self.estimate(self.state), self._power)
        self._narrow_by_estimate(room, second_pass=False)
        if strategy.verify and not self._accept(start):
            self.state = min(self._gaps.values(), key=lambda found: found[0].size)[1]
            return False
        accepted, moves = self.state, len(self.moves)
        spent = self.gap(accepted).size if strategy.verify else self.estimate(accepted)
        self._narrow_by_estimate(_raised(max(aim - spent, 0), 2), second_pass=True)
        if strategy.verify and not self._accept(accepted):
            self.state, self.moves = accepted, self.moves[:moves]
        if strategy.narrow:
            self._narrow_by_measuring()
        return spent <= self.budget

    def estimate(self, state: State) -> float:
        terms = [self._choices.term(name, state) for name in state]
        return math.hypot(*terms) if self._strategy.rss else sum(terms)

    def gap(self, state: State, subject: Subject | None = None) -> Gap:
        subject, text = subject or self._subject, json.dumps(self._choices.record(state))
        if self._choices.without_mode(state):
            return Gap(math.inf, "a contraction has no mode")
        if (subject, text) not in self._gaps:
            gap = subject.gap(subject.realized(text, self._strategy.backend))
            self._gaps[subject, text] = gap, state
            self._progress(f"measurement {len(self._gaps)}: the gap is {gap.size:.3g}")
        return self._gaps[subject, text][0]

    def _move(self, name: str, option: Option, reason: str) -> None:
        self.state = {**self.state, name: option}
        self.moves.append(Move(name, str(option.choice), reason))

    def _is_legal(self, state: State) -> bool:
        return not self._choices.without_mode(state)

    def _enter_modes(self) -> None:
        choices = self._choices
        while lacking := choices.without_mode(self.state):
            better = [
                state
                for state in choices.into_modes(lacking[0], self.state)
                if set(choices.without_mode(state)) < set(lacking)
            ]
            if not better:
                raise OverBudget(f"no mode of the target can run the contraction `{lacking[0]}`")
            for name, option in min(better, key=self.estimate).items():
                if option != self.state[name]:
                    self._move(name, option, f"for the mode of {lacking[0]}")

    def _narrow_by_estimate(self, room: float, second_pass: bool) -> None:
        """The best saving for each unit of error first, while there is room."""
        while True:
            moves = [
                (price / saving, price, move)
                for move in self._moves(second_pass)
                if (saving := sum(self.state[n].cost - x.cost for n, x in move.items())) > 0
                and (price := self._price(move, second_pass)) <= room
            ]
            if not moves:
                return
            _, price, best = min(moves, key=lambda move: move[0])
            room -= price
            for name, option in best.items():
                self._move(name, option, "the estimate fits")

    def _moves(self, second_pass: bool) -> Iterator[State]:
        """One narrowing each, and whatever must change with it to keep a contraction in a mode."""
        choices, state = self._choices, self.state
        for name in state:
            for option in choices.steps(name, state, wider=False):
                if option.second_pass != second_pass:
                    continue
                changed = {**state, name: option}
                lacking = choices.without_mode(changed)
                for each in choices.into_modes(lacking[0], changed) if lacking else [changed]:
                    if not lacking or self._is_legal(each):
                        yield {n: x for n, x in each.items() if x is not state[n]}

    def _price(self, move: State, second_pass: bool) -> float:
        choices, state = self._choices, self.state
        if second_pass:
            spent = sum(_raised(state[name].term, 2) for name in move if state[name].second_pass)
            return sum(_raised(option.term, 2) for option in move.values()) - spent
        affected = dict.fromkeys(other for name in move for other in choices.affected(name))
        before, after = (
            sum(_raised(choices.term(name, each), self._power) for name in affected)
            for each in (state, {**state, **move})
        )
        return after - before

    def _accept(self, floor: State) -> bool:
        """Widens the largest terms until the gap fits, at most back to `floor`.

        The estimate may rank the culprit last. So the step that made the gap fit is kept, and
        those before it are taken back as far as the gap allows.
        """
        start, steps, kept = self.state, self._widenings(floor), list[Step]()

        def fits(count: int) -> bool:
            return self.gap({**start, **dict([*steps[:count], *kept])}).size <= self.budget

        for _ in range(_CULPRITS):
            if (count := _least(len(steps), fits)) is None:
                return False
            steps, kept = steps[: max(count - 1, 0)], [*steps[:count][-1:], *kept]
        for name, option in [*steps[: _least(len(steps), fits)], *kept]:
            self._move(name, option, "the measured gap was over")
        return True

    def _widenings(self, floor: State) -> list[Step]:
        state, steps = dict(self.state), list[Step]()
        while True:
            names = [name for name in state if state[name] != floor[name]]
            names.sort(key=lambda name: -self._choices.term(name, state))
            possible = (
                (name, option)
                for name in names
                for option in self._choices.steps(name, state, wider=True)
                if option.bytes <= floor[name].bytes and self._is_legal(state | {name: option})
            )
            if (step := next(possible, None)) is None:
                # The factors of an integer product can leave their mode only together.
                return steps + [(name, floor[name]) for name in names]
            steps.append(step)
            state[step[0]] = step[1]

    def _narrow_by_measuring(self) -> None:
        margin, earlier = self._strategy.margin, list[State]()
        for _ in range(_PASSES):
            before = self.state
            for name, option in self._narrowings():
                if self.gap({**self.state, name: option}).size <= self.budget / margin:
                    earlier.append(self.state)
                    self._move(name, option, "the measured gap fits")
            if self.state == before:
                break
        while earlier and (heldout := self._heldout):
            if self.gap(self.state, heldout).size <= self.budget_on(heldout) / margin:
                return
            previous = earlier.pop()
            name = next(name for name in previous if previous[name] != self.state[name])
            self._move(name, previous[name], "the held-out gap was over")

    def _narrowings(self) -> Sequence[Step]:
        state = self.state
        nearest = ((n, next(self._choices.steps(n, state, wider=False), None)) for n in state)
        steps = [(name, option) for name, option in nearest if option]
        steps = [(name, option) for name, option in steps if option.cost < state[name].cost]
        return sorted(steps, key=lambda step: step[1].cost - state[step[0]].cost)


def _raised(number: float, power: int) -> float:
    """Overflows to infinity, where `**` raises."""
    return number * number if power == 2 else number


def _least(most: int, fits: Callable[[int], bool]) -> int | None:
    """A count that fits while the one before does not. Small ones are tried first."""
    low, high = 0, 0
    while not fits(high):
        if high == most:
            return None
        low, high = high + 1, min(4 * high or 1, most)
    return low + bisect_left(range(low, high), True, key=fits)
