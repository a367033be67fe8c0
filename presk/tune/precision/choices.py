"""One option for each decision: its cost, its estimate, and the realization that it makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from presk.numerics.formats import Affine, Float, holds
from presk.numerics.realization import VERSION, Quantizer, Realization, paths_of
from presk.tune.precision.machine import Machine, Mode
from presk.tune.precision.offers import Choice, Factor, Offers, Option

State = Mapping[str, Option]


class Choices:
    def __init__(self, offers: Offers, machine: Machine) -> None:
        self.offers, self.decisions, self._machine = offers, offers.decisions, machine
        self._read_by: dict[str, list[str]] = {name: [] for name in self.decisions}
        for name, decision in self.decisions.items():
            for reader in decision.readers:
                self._read_by[reader].append(name)

    @property
    def widest(self) -> State:
        return {name: decision.options[0] for name, decision in self.decisions.items()}

    def term(self, name: str, state: State) -> float:
        """A parameter is charged at the narrowest of its own format and its readers'."""
        decision = self.decisions[name]
        as_read = (decision.when_read_as.get(state[site].choice, 0) for site in decision.readers)
        return max([state[name].term, *as_read])

    def affected(self, name: str) -> list[str]:
        """The decisions whose terms depend on this one."""
        return [name, *self._read_by[name]]

    def steps(self, name: str, state: State, wider: bool) -> Iterator[Option]:
        """The options on one side of the present one, the nearest first."""
        now, options = state[name], self.decisions[name].options
        if wider:
            found = [x for x in options if x.bytes >= now.bytes and x != now]
            found = [x for x in found if x.bytes > now.bytes or x is options[0]]
            yield from sorted(found, key=lambda option: (option.bytes, option.term))
        elif not self.decisions[name].fixed:
            yield from (option for option in options if option.bytes < now.bytes)

    # The modes of contractions

    def _choice(self, name: str, state: State) -> Choice:
        return state[name].choice if name in state else self._machine.default

    def _storage(self, site: str, state: State) -> Float:
        """What the nest converts its operands to."""
        choice = self._choice(site, state)
        return choice if isinstance(choice, Float) else self._machine.default

    def _suits(self, factor: Factor, wanted: Float | None, site: str, state: State) -> bool:
        given = [self._choice(name, state) for name in factor.sources]
        if wanted is None:
            return factor.is_direct and not any(isinstance(choice, Float) for choice in given)
        storage = self._storage(site, state)
        return holds(wanted, storage) or all(
            isinstance(choice, Float) and holds(wanted, choice) and holds(storage, choice)
            for choice in given
        )

    def _demands(self, site: str, mode: Mode) -> list[tuple[Factor, Float | None]]:
        calls = self.offers.contractions[site]
        return [pair for call in calls for pair in zip(call, mode.operands or (None, None))]

    def mode(self, site: str, state: State) -> Mode | None:
        """Of those that suit the operands, the one for the narrowest."""
        suitable = (
            mode
            for mode in self._machine.contractions
            if all(self._suits(*demand, site, state) for demand in self._demands(site, mode))
        )
        return min(suitable, key=lambda mode: sum(x.bits for x in mode.operands), default=None)

    def without_mode(self, state: State) -> list[str]:
        sites = self.offers.contractions if self._machine.contractions else ()
        return [site for site in sites if self.mode(site, state) is None]

    def into_modes(self, site: str, state: State) -> Iterator[State]:
        """States in which the contraction has a mode: by its operands' formats, or by its own."""
        for mode in self._machine.contractions:
            changed = dict(state)
            for factor, wanted in self._demands(site, mode):
                for name in (name for name in factor.sources if name in state):
                    alone = Factor((name,), factor.is_direct)
                    options = [changed[name], *sorted(self.decisions[name].options, key=_by_term)]
                    suitable = (
                        x for x in options if self._suits(alone, wanted, site, changed | {name: x})
                    )
                    changed[name] = next(suitable, changed[name])
            own = self.decisions[site].options if site in state else []
            candidates = [changed, *(changed | {site: option} for option in own)]
            yield from (each for each in candidates if self.mode(site, each))

    # The realization

    def record(self, state: State) -> dict[str, Any]:
        machine, default = self._machine, self._machine.default
        maps: dict[str, dict[str, Any]] = {}
        paths = [path for name in state for path in paths_of(name)]

        def put(key: str, name: str, value: Any) -> None:
            maps.setdefault(key, {})[name] = value if isinstance(value, dict) else str(value)

        for name, choice in ((n, option.choice) for n, option in state.items()):
            path = next((path for path in paths_of(name) if paths.count(path) == 1), name)
            if isinstance(choice, Quantizer):
                put("quant", path, dict(vars(choice)))
            elif isinstance(choice, Affine):
                put("scaled", name, choice)
            elif choice != default and self.decisions[name].is_parameter:
                put("params", path, choice)
            elif choice != default:
                put("storage", name, choice)
        for site in self.offers.nests:
            choice, storage = self._choice(site, state), self._storage(site, state)
            arith = machine.arith_of(choice if isinstance(choice, Affine) else storage)
            if arith not in (None, Realization(default).arith_of(site, storage)):
                put("arith", site, arith)
            if site in self.offers.contractions and (mode := self.mode(site, state)):
                put("product", site, mode.product)
                put("accum", site, mode.accum)
        order = {"order": machine.order or {"kind": "standard"}, "fma": machine.order is None}
        return {"version": VERSION, "default": str(default), **order, **maps}


def _by_term(option: Option) -> float:
    return option.term
