"""`presk solve --precision`: a format for each site, from an envelope."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options, precision, profiles
from presk.cli.output import note, number, print_table
from presk.support.diagnostics import UsageError
from presk.support.files import require_destinations

if TYPE_CHECKING:
    from presk.numerics.profiles import Profile
    from presk.tune.precision.choices import Choices
    from presk.tune.precision.envelope import Envelope
    from presk.tune.precision.solver import Solver
    from presk.tune.precision.subject import Subject

_OFFERS_VERSION = 1
_FINEST = 1e-11
"""The least relative budget that compiled `f64` may judge."""


@dataclass(frozen=True)
class _Flags:
    program: str
    envelope: str | None
    budget: float | None
    budget_abs: float | None
    weights: str | None
    seed: int | None
    bits: int | None
    remat: str
    menu: str | None
    quant: bool
    scheme: str
    target: str | None
    range_margin: float
    min_gain: float
    rounding: str
    estimate: str
    narrow: str
    heldout: int | None
    margin: float
    no_verify: bool
    sweep: str | None
    measure: str | None
    sites: int
    out: str | None
    refused: str | None
    offers: str | None
    minimize: str | None
    machine: Profile | None

    @property
    def profile(self) -> Profile | None:
        """That of the cost, if it is time."""
        from presk.numerics.profiles import DEFAULT

        if self.minimize == "bytes":
            return None
        return self.machine or (DEFAULT if self.minimize else None)


def _choice(flag: str, *choices: str, help: str, default: bool = True) -> options.Decorator:
    first = choices[0] if default else None
    return click.option(flag, type=click.Choice(choices), default=first, help=help)


def _real(flag: str, default: float | None, least: float, help: str) -> options.Decorator:
    def check(_context: Any, _parameter: Any, value: float | None) -> float | None:
        if value is not None and not least <= value < math.inf:
            raise UsageError(f"{flag} must be a finite number of at least {least:g}, not {value:g}")
        return value

    return click.option(flag, type=float, default=default, metavar="X", callback=check, help=help)


@click.command("solve")
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option("--precision", "envelope", metavar="ENV.json", help="From `presk calibrate`.")
@_real(
    "--budget", None, 0, "The error that you accept, relative to the largest result (default 1e-3)."
)
@_real("--budget-abs", None, 0, "The error that you accept in any element.")
@_choice(
    "--minimize", "bytes", "time", help="The cost (default: time with --profile).", default=False
)
@options.weights
@click.option(
    "--seed",
    type=click.IntRange(0, 2**64 - 1),
    metavar="S",
    help="Draw other inputs than the envelope's.",
)
@precision.bits
@options.remat
@click.option("--menu", metavar="LIST", help="Floats, int8 and int4 (default f64,f32,bf16).")
@click.option("--quant", is_flag=True, help="Spend what is left on integer weights.")
@_choice("--scheme", "absmax", "pow2", help="The scales of integer weights.")
@click.option("--target", metavar="T.json", help="A machine's formats, in place of the menu.")
@_real("--range-margin", 2, 1, "A format must hold this many times the largest value (default 2).")
@_real("--min-gain", 1e-3, 0, "Leave alone what saves less than this share (default 1e-3).")
@_choice(
    "--rounding",
    "measured",
    "unit",
    help="Take each rounding's error from the envelope (the default), or its worst case.",
)
@_choice("--estimate", "sum", "rss", help="Add the errors (the default), or their squares.")
@_choice("--narrow", "off", "measured", "heldout", help="Go on narrowing, by measurement.")
@click.option(
    "--heldout",
    type=click.IntRange(1),
    metavar="N",
    help="How many samples --narrow heldout checks on.",
)
@_real("--margin", 2.5, 1, "--estimate rss and --narrow divide the budget by this (default 2.5).")
@click.option("--no-verify", is_flag=True, help="Trust the estimate: measure nothing.")
@_choice(
    "--sweep",
    "exact",
    "f64",
    help="Find the sensitivities by the reference, or by compiled f64.",
    default=False,
)
@_choice("--measure", "kernel", "native", help="What runs each candidate.", default=False)
@click.option(
    "--sites",
    type=click.IntRange(0),
    default=8,
    metavar="N",
    help="How many of the largest errors to print (default 8).",
)
@click.option("-o", "--out", metavar="R.json", help="Save the realization.")
@click.option("--refused", metavar="F", help="Save the nearest one, if none meets the budget.")
@click.option(
    "--offers",
    metavar="F",
    help="Save the formats that were considered, and each step of the search.",
)
@options.load
@options.only_with("--step", "--grain")
@profiles.option
def command(**given: Any) -> None:
    """Choose a format for each stored value and parameter: the least cost within a budget."""
    from presk.tune.budget import OverBudget
    from presk.tune.precision.envelope import read_envelope

    flags = _Flags(**given)
    _check(flags)
    assert flags.envelope is not None
    envelope = read_envelope(flags.envelope)
    envelope, subject, choices, solver, heldout = _prepare(flags, envelope)
    fits = solver.solve()
    _report(flags, envelope, subject, choices, solver, heldout)
    record = choices.record(solver.state) | {"envelope": flags.envelope}
    realize = json.dumps(record)
    profiles.print_prediction(given, "a run", subject.compilation, realize, subject.dims)
    if flags.offers is not None:
        moves, decisions = [vars(move) for move in solver.moves], choices.offers.to_record()
        offers = {"version": _OFFERS_VERSION, "decisions": decisions, "moves": moves}
        precision.save(flags.offers, offers)
    if (path := flags.out if fits else flags.refused) is not None:
        precision.save(path, record)
    if not fits:
        least = solver.estimate(solver.state) if flags.no_verify else solver.gap(solver.state).size
        what = "estimate" if flags.no_verify else "gap"
        message = f"no realization meets the budget of {number(solver.budget)}"
        raise OverBudget(f"{message}: the least {what} is {number(least)}")


def _check(flags: _Flags) -> None:
    faults = {
        "--precision ENV.json is required; `presk calibrate` makes one": flags.envelope is None,
        "give either --budget or --budget-abs": None not in (flags.budget, flags.budget_abs),
        "--target excludes --menu and --quant": flags.target and (flags.menu or flags.quant),
        "--heldout goes with --narrow heldout": flags.heldout and flags.narrow != "heldout",
        "--no-verify measures nothing, so it excludes --narrow and --measure": flags.no_verify
        and (flags.narrow != "off" or flags.measure),
    }
    if fault := next((message for message, holds in faults.items() if holds), None):
        raise UsageError(fault)
    require_destinations(flags.out, flags.refused, flags.offers)


def _prepare(
    flags: _Flags, envelope: Envelope
) -> tuple[Envelope, Subject, Choices, Solver, Subject | None]:
    from presk.tune.precision.calibrate import calibrate, fitted
    from presk.tune.precision.choices import Choices
    from presk.tune.precision.machine import parse_menu, read_target
    from presk.tune.precision.offers import Offers, Pricing
    from presk.tune.precision.sensitivity import sensitivities
    from presk.tune.precision.solver import Solver, Strategy

    menu = "f64,f32,bf16" if flags.menu is None else flags.menu
    machine = parse_menu(menu, flags.scheme) if flags.target is None else read_target(flags.target)
    if flags.quant and machine.quant:
        raise UsageError("give integer weights either in --menu or by --quant")
    subject, heldout = _subjects(flags, envelope)
    if subject.inputs != envelope.inputs:
        note("the weights or the seed are not the envelope's, so it is measured again")
        envelope = calibrate(subject, machine.storage, ranges=True)
    envelope = fitted(envelope, subject)
    is_relative = flags.budget_abs is None
    budget = next(x for x in (flags.budget_abs, flags.budget, 1e-3) if x is not None)
    if math.isinf(subject.largest):
        raise UsageError(f"the result of `{subject.signature.entry}` is not finite on these inputs")
    if not subject.bits and budget < _FINEST * (1 if is_relative else subject.largest):
        raise UsageError("compiled f64 cannot judge so small a budget; give --bits")
    bits = {"exact": subject.bits or 128, "f64": None}.get(flags.sweep or "", subject.bits)
    found = sensitivities(subject, bits, keep=flags.quant)
    precision.note_zeros(found)
    second_pass = ((8, flags.scheme), (4, flags.scheme)) if flags.quant else ()
    is_measured = flags.rounding == "measured"
    pricing = Pricing(flags.range_margin, flags.min_gain, is_measured, second_pass, flags.profile)
    choices = Choices(Offers(subject, envelope, found, machine, pricing), machine)
    strategy = Strategy(
        *(budget, is_relative, flags.estimate == "rss", flags.margin),
        *(not flags.no_verify, flags.narrow != "off", flags.measure),
    )
    progress = note if sys.stderr.isatty() else lambda _: None
    return (
        envelope,
        subject,
        choices,
        Solver(subject, choices, strategy, heldout, progress),
        heldout,
    )


def _subjects(flags: _Flags, envelope: Envelope) -> tuple[Subject, Subject | None]:
    """On the envelope's samples, and on those after them."""
    from presk.tune.precision.sensitivity import require_real_tensor
    from presk.tune.precision.subject import Subject

    inputs = replace(
        envelope.inputs,
        weights=flags.weights or envelope.inputs.weights,
        seed=envelope.inputs.seed if flags.seed is None else flags.seed,
    )
    subject = Subject(flags.program, inputs, flags.remat, flags.bits)
    precision.warn(subject, "f64")
    require_real_tensor(subject)
    if flags.narrow != "heldout":
        return subject, None
    if inputs.data is None:
        raise UsageError("--narrow heldout needs an envelope that was measured on --data")
    count = flags.heldout or subject.samples
    later = replace(inputs, start=inputs.start + subject.samples, samples=count)
    heldout = Subject(flags.program, later, flags.remat, flags.bits)
    if heldout.samples < count:
        raise UsageError(f"{inputs.data} has {heldout.samples} samples to hold out, not {count}")
    return subject, heldout


def _report(
    flags: _Flags,
    envelope: Envelope,
    subject: Subject,
    choices: Choices,
    solver: Solver,
    heldout: Subject | None,
) -> None:
    state = solver.state
    precision.print_envelope(envelope)
    kinds = Counter(str(option.choice).partition("(")[0] for option in state.values())
    print(f"formats: {', '.join(f'{n} in {kind}' for kind, n in kinds.most_common()) or 'none'}")
    cost, all_f64 = sum(option.cost for option in state.values()), choices.offers.cost_of_f64
    shown = f"{cost:,.0f} bytes" if flags.profile is None else f"{cost:.3g} s on the roofline"
    print(f"cost: {shown}, {all_f64 / cost if cost else 1:.2f} times less than f64")
    print(f"budget: {number(solver.budget)}")
    print(f"estimate: {number(solver.estimate(state))}")
    if flags.no_verify:
        print("gap: not measured")
    else:
        gap, runs = solver.gap(state), solver.measurements
        failure, counted = gap.failure and f" ({gap.failure})", f"{runs} run{'s' * (runs != 1)}"
        print(f"gap: {number(gap.size)} against {subject.reference_name}, in {counted}{failure}")
    if heldout:
        gap, budget = solver.gap(state, heldout).size, solver.budget_on(heldout)
        print(f"held-out gap: {number(gap)}, of a budget of {number(budget)}")
        if gap > budget:
            note("the held-out samples are over the budget; calibrate on more of them")
    terms = precision.greatest({name: choices.term(name, state) for name in state}, flags.sites)
    print_table(("value", "format", "term"), ((n, state[n].choice, term) for n, term in terms))
