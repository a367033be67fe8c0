"""The solver's decisions: for each stored value and parameter, its formats and their prices."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from presk.analysis.formats import VIEWS, behind_views, is_real
from presk.dialects.core.base import TensorOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FoldOp, yielded
from presk.dialects.syntax import within_of
from presk.numerics.formats import F32, F64, Affine, Float
from presk.numerics.profiles import Profile
from presk.numerics.quantizers import dequantized
from presk.numerics.realization import Quantizer
from presk.support.signature import StackSpec, leaves, walk
from presk.tune.precision.bound import rounding_error
from presk.tune.precision.envelope import HUGE, Envelope, Measured
from presk.tune.precision.machine import IntegerWeights, Machine
from presk.tune.precision.scales import resolved
from presk.tune.precision.sensitivity import Sensitivities
from presk.tune.precision.subject import Subject, largest
from presk.tune.precision.values import (
    CONSTANTS,
    executed,
    is_site,
    is_stored,
    names_of,
    nest_of,
    size,
    terms_of,
)

Choice = Float | Affine | Quantizer


@dataclass(frozen=True)
class Pricing:
    range_margin: float = 2
    min_gain: float = 1e-3
    measured_rounding: bool = True
    second_pass: tuple[IntegerWeights, ...] = ()
    """Integer weights that are priced by the root-sum-square of their errors' effects."""
    profile: Profile | None = None
    """With one, a value costs its seconds on the roofline, and not its bytes."""


@dataclass(frozen=True)
class Option:
    choice: Choice
    bytes: float
    cost: float
    term: float
    second_pass: bool = False


@dataclass
class Decision:
    """`options` start with the default, and then narrow."""

    name: str
    elements: int
    sensitivity: float | None
    options: list[Option] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """Formats that are not offered, each with the reason."""
    fixed: str = ""
    """Why it stays wide unless a contraction's mode demands otherwise."""
    readers: list[str] = field(default_factory=list)
    """Of a parameter, the sites that convert it to their own format."""
    when_read_as: dict[Choice, float] = field(default_factory=dict)

    @property
    def is_parameter(self) -> bool:
        return not is_site(self.name)


@dataclass(frozen=True)
class Factor:
    """An operand of a contraction: the decisions and inputs that it may come from."""

    sources: tuple[str, ...]
    is_direct: bool
    """Whether it is its one source, or a view of it."""


class Offers:
    def __init__(
        self,
        subject: Subject,
        envelope: Envelope,
        found: Sensitivities,
        machine: Machine,
        pricing: Pricing,
    ) -> None:
        self._subject, self._envelope, self._found = subject, envelope, found
        self._machine, self._pricing = machine, pricing
        self._names = names_of(subject.function)
        self.decisions: dict[str, Decision] = {}
        self.contractions: dict[str, list[tuple[Factor, ...]]] = defaultdict(list)
        """By site, the factors of each call."""
        self.nests: dict[str, None] = {}
        """The sites that compute."""
        self._read: dict[str, list[SSAValue]] = defaultdict(list)
        self._divisors: dict[str, list[Measured]] = defaultdict(list)
        self._several: set[str] = set()
        self._operations = Counter[str]()
        self._survey()
        self.all_f64 = F64.width * sum(each.elements for each in self.decisions.values())
        for decision in self.decisions.values():
            self._offer(decision)

    @property
    def cost_of_f64(self) -> float:
        return sum(self._cost(x, F64, F64.width * x.elements) for x in self.decisions.values())

    def _survey(self) -> None:
        subject, elements = self._subject, Counter[str]()
        for value, argument in subject.function.arguments.items():
            if argument.role == "parameter" and is_real(value):
                elements[argument.name] = size(value, subject.dims)
                self._several.update([argument.name] * (elements[argument.name] > 1))
        for op, times in executed(subject.function.block, subject.dims):
            if isinstance(op, VIEWS + CONSTANTS) or not is_site(nest := nest_of(op)):
                continue
            self.nests[nest] = None
            terms = times * subject.per_sample(op.result) * terms_of(op, subject.dims)
            self._operations[nest] += terms * (2 if isinstance(op, ContractOp) else 1)
            self._read[nest] += [x for x in op.operands if is_real(x) and not _is_inside(x, nest)]
            if is_stored(op):
                elements[nest] += times * subject.per_sample(op.result)
                self._several.update([nest] * (subject.per_sample(op.result) > 1))
            if isinstance(op, ContractOp):
                self.contractions[nest].append(tuple(map(self._factor, op.operands[:2])))
            if _divides(op) and not _is_inside(divisor := op.operands[1], nest):
                for name in (nest, *self._factor(divisor).sources):
                    self._divisors[name] += self._seen(divisor)
        self.decisions = {
            name: Decision(name, count, self._found.norms.get(name))
            for name, count in elements.items()
        }
        for nest, values in self._read.items():
            for name in dict.fromkeys(n for value in values for n in self._factor(value).sources):
                if name in self.decisions and not is_site(name) and nest in self.decisions:
                    self.decisions[name].readers.append(nest)

    def _factor(self, value: SSAValue) -> Factor:
        sources = tuple(dict.fromkeys(self._names[each] for each in _sources(value, set())))
        return Factor(sources, behind_views(value) in self._names)

    def _seen(self, value: SSAValue) -> list[Measured]:
        names = [self._names[value]] if value in self._names else self._factor(value).sources
        return [self._envelope[name] for name in names]

    def _is_constant(self, value: SSAValue) -> bool:
        argument = self._subject.function.arguments.get(source := behind_views(value))
        return isinstance(source.owner, CONSTANTS) or bool(argument and argument.role == "number")

    def _offer(self, decision: Decision) -> None:
        machine, name = self._machine, decision.name
        seen, widest = self._envelope[name], machine.default
        narrower: list[Option] = []
        for format in machine.storage:
            decision.when_read_as[format] = self._term(decision, format)
            if format != widest and (reason := self._out_of_range(name, format)):
                decision.withheld[str(format)] = reason
            elif format != widest:
                narrower.append(self._option(decision, format))
        if decision.is_parameter:
            narrower += self._integer_weights(decision)
        elif seen.largest < HUGE:
            narrower += [self._option(decision, resolved(name, s, seen)) for s in machine.scaled]
        narrower.sort(key=lambda option: (-option.bytes, option.term))
        decision.options = [self._option(decision, widest), *narrower]
        if name not in self._several:
            decision.fixed = "it has one element"
        elif decision.sensitivity is None:
            decision.fixed = "the sweep does not reach it"
        elif (F64.width - F32.width) * decision.elements < self._pricing.min_gain * self.all_f64:
            decision.fixed = "it would save less than --min-gain"

    def _option(self, decision: Decision, format: Float | Affine) -> Option:
        size = decision.elements * -(-format.bits // 8)
        cost = self._cost(decision, format, size)
        return Option(format, size, cost, self._term(decision, format))

    def _cost(self, decision: Decision, choice: Choice, size: float) -> float:
        """Narrower floats are computed in `f32`, so they shorten only a wait for memory."""
        if (profile := self._pricing.profile) is None:
            return size
        item = F64.width if choice == F64 else F32.width
        return replace(profile, latency=0).roofline(self._operations[decision.name], size, item)

    def _term(self, decision: Decision, format: Float | Affine) -> float:
        seen = self._envelope[decision.name]
        error = seen.rounding.get(str(format)) if self._pricing.measured_rounding else None
        error = rounding_error(format, seen) if error is None else error
        return decision.sensitivity * error if decision.sensitivity and error else 0.0

    def _out_of_range(self, name: str, format: Float) -> str:
        """A nest converts its operands too, so they must fit as well as its result."""
        held = [("it", self._envelope[name])]
        for value in self._read.get(name, ()):
            for seen in self._seen(value):
                if not self._is_constant(value):
                    held.append(("an operand", seen))
                elif seen.largest and not format.least / 2 < seen.largest <= format.largest:
                    return f"the constant {seen.largest:g} would become 0 or ∞"
        for what, seen in held:
            if seen.largest * self._pricing.range_margin > format.largest:
                return f"{what} reaches {seen.largest:g}"
        for seen in self._divisors.get(name, ()):
            if seen.least and seen.least < math.ldexp(1, format.emin):
                return f"a divisor falls to {seen.least:g}"
        return ""

    def _integer_weights(self, decision: Decision) -> Iterator[Option]:
        name, subject = decision.name, self._subject
        weights = subject.values[name]
        stacks = (s for f in subject.signature.formals for s in walk(f.spec))
        depth = sum(
            isinstance(s, StackSpec) and name in [x.name for x in leaves(s)] for s in stacks
        )
        if weights.ndim - depth < 2 or not weights.size:
            return
        argument = next(value for value, known in self._names.items() if known == name)
        axes = set(_contracted(argument, tuple(range(-weights.ndim, 0))))
        over = axes.pop() if len(axes) == 1 else None
        over = over if over is not None and over >= depth - weights.ndim else -2
        for bits, scheme in (*self._machine.quant, *self._pricing.second_pass):
            errors = dequantized(weights, bits, scheme, weights.ndim + over) - weights
            second_pass = (bits, scheme) in self._pricing.second_pass
            term = (decision.sensitivity or 0) * largest(errors)
            if second_pass:
                slopes = self._found.gradients.get(name, ())
                term = max((float(np.linalg.norm(g * errors)) for g in slopes), default=0.0)
            size = weights.size * (bits / 8 + F32.width / weights.shape[over])
            term = math.inf if math.isnan(term) else term
            choice = Quantizer(bits, over, scheme)
            yield Option(choice, size, self._cost(decision, choice, size), term, second_pass)

    def to_record(self) -> Mapping[str, object]:
        def finite(number: float | None) -> float | None:
            return number and min(number, HUGE)

        return {
            name: {
                "sensitivity": finite(each.sensitivity),
                "offered": {
                    str(option.choice): {"bytes": option.bytes, "term": finite(option.term)}
                    for option in each.options[: 1 if each.fixed else None]
                },
                "withheld": each.withheld
                | {str(option.choice): each.fixed for option in each.options[1:] if each.fixed},
            }
            for name, each in self.decisions.items()
        }


def _divides(op: TensorOp) -> bool:
    return isinstance(op, MapOp) and op.function.data == "div"


def _is_inside(value: SSAValue, nest: str) -> bool:
    op = value.owner
    return isinstance(op, TensorOp) and within_of(op) == nest and not isinstance(op, CONSTANTS)


def _sources(value: SSAValue, visited: set[SSAValue]) -> Iterator[SSAValue]:
    """The arguments and results of ops that `value` shows, through views and folds."""
    if (value := behind_views(value)) in visited:
        return
    visited.add(value)
    fold = value.owner.parent_op() if isinstance(value, BlockArgument) else value.owner
    if not isinstance(fold, FoldOp):
        yield value
        return
    index = (fold.block.args if isinstance(value, BlockArgument) else fold.results).index(value)
    if index < len(fold.initial):
        yield from _sources(fold.initial[index], visited)
    if fold.count.data:
        yield from _sources(yielded(fold.block)[index], visited)


def _contracted(value: SSAValue, axes: tuple[int | None, ...]) -> Iterator[int | None]:
    """The axes of a parameter that contractions sum over. `axes` are its own, for the value's."""
    for use in value.uses:
        op = use.operation
        if isinstance(op, FoldOp) and use.index >= len(op.initial):
            yield from _contracted(op.block.args[use.index], axes[1:])
        elif isinstance(op, ContractOp):
            labelled = dict(zip(op.labels.operands[use.index], axes))
            yield from (labelled.get(label) for label in op.labels.consumed)
        elif isinstance(op, VIEWS):
            labelled = dict(zip(op.labels.operands[0], axes))
            yield from _contracted(op.result, tuple(map(labelled.get, op.labels.result)))
