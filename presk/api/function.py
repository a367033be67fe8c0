"""`presk.compile`: one function of a program as a Python callable."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.api.entry import Entry, Native, Program, Repeat
from presk.api.keywords import (
    budget_keywords,
    choose,
    constants,
    dimensions,
    machine,
    natural,
    path_of,
    planned,
    plug_in,
    realization,
    text_or_none,
    thread_count,
)
from presk.api.trees import bind_call, python_value, tensors_of
from presk.api.warning import warn
from presk.driver.options import Options, chip_for
from presk.io.values import atoms, is_tree
from presk.models import Target, resolve
from presk.models.supplied import first_argument
from presk.runtime.counts import total
from presk.support.diagnostics import UsageError, error
from presk.support.keys import MAX_SEED
from presk.support.seeded import Values, draw_inputs
from presk.support.shapes import bind_shapes, open_prefix, prefix_rank
from presk.support.signature import TensorSpec, TupleSpec
from presk.tune.budget import Budget, budget_of
from presk.tune.certificate import stored_in

if TYPE_CHECKING:
    from presk.models.model import Model

_REMEMBERED_SHAPES = 4096
_REMEMBERED_CALLS = 256
_shape = attrgetter("shape")


def compile(
    program: str | os.PathLike[str],
    entry: str | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    consts: Mapping[str, int | float] | None = None,
    realize: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    plan: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    budget_abs: float | None = None,
    budget_kl: float | None = None,
    budget_top1: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    minimize: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    backend: str = "native",
    chip: str | None = None,
    threads: int | None = None,
    remat: str = "store",
    load: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    insert_pass: str | Sequence[str] = (),
    opt: bool = False,
    profile: str | os.PathLike[str] | None = None,
) -> Function:
    """Compiles the function `entry` of a `.psk` file, or a model's forward function.

    A dimension that `dims` leaves out is read from the arguments of each call. A budget is solved
    now, for `weights` or a model's own. Without one, `realize` is `f32` by default.
    """
    entry, chip = text_or_none("entry", entry), text_or_none("chip", chip)
    backend = "native" if text_or_none("backend", backend) == "llvm" else backend
    choose("backend", backend, "native", "kernel", "interp")
    limits = budget, budget_abs, budget_kl, budget_top1
    realize = planned(plan, realize, limits)
    given = budget_keywords(limits, calibration, minimize) | {"realize": realize}
    if (wanted := budget_of(given, as_flags=False)) is None and weights is not None:
        raise UsageError("weights= are those that a budget is solved for, and there is no budget")
    if wanted is not None and backend == "interp":
        raise UsageError("the backend `interp` is exact, and has no use for a budget")
    realize = realization("f32" if realize is None else realize)
    choose("remat", remat, "store", "recompute")
    threads = thread_count(threads)
    weights = None if weights is None else path_of("weights", weights)
    target = resolve(path_of("program", program), weights, constants(consts or {}))
    if (entry := entry or target.entry) is None:
        raise UsageError(f"name a function of {target.path} with entry=")
    options = Options(
        entry,
        tuple(dimensions(dims).items()),
        consts=target.consts,
        chip=chip_for(backend, chip),
        remat=remat,
        realize=realize,
    )
    priced = machine(profile, opt, limits)
    options = replace(options, inserted=plug_in(load, insert_pass, opt, priced))
    if wanted is not None:
        options = replace(options, realize=_solved(target, options, threads, wanted.on(priced)))
    program_of = Program(target.path, options, backend, threads)
    return Function(program_of, target.model, stored_in(options.realize))


def _solved(target: Target, options: Options, threads: int | None, budget: Budget) -> str:
    from presk.serve.source import Settings
    from presk.tune.solving import solve
    from presk.tune.subjects import subject_of

    settings = Settings(
        options.entry, chip=options.chip, threads=threads, inserted=options.inserted
    )
    subject = subject_of(target, settings, data=budget.calibration, options=options)
    if subject.tree is not None and target.model is None and target.weights_file is None:
        raise UsageError("a budget holds for one set of weights; give their file as weights=")
    return solve(subject, budget, logging.getLogger("presk").info).realize


class Function:
    """Made by `compile`. It may be called from several threads at once.

    Tensors are arrays, tuples are tuples, a parameter tree is a dict by leaf path, and a key is
    32 bytes. Arguments go by position or by name, and those with a default may be left out.
    """

    certificate: dict[str, Any] | None
    """What a budget was measured to cost; there is none without a budget."""

    def __init__(
        self,
        program: Program,
        model: Model | None = None,
        certificate: dict[str, Any] | None = None,
    ) -> None:
        self.certificate = certificate
        self._program, self._model, self._compiling = program, model, threading.Lock()
        self._entries: dict[int, Entry] = {}
        self._bindings: dict[Any, tuple[Entry, dict[str, int]]] = {}
        first = self._entry(1)
        self._signature = first.signature
        self._tensors = [s.name for s in first.signature.arguments if s.kind != "key"]
        self._tensors = self._tensors[: len(self._tensors) - len(first.signature.injections)]
        specs = [formal.spec for formal in first.signature.formals]
        self._flatteners = {
            count: None
            if all(isinstance(s, TensorSpec) for s in specs[:count])
            else tensors_of(specs[:count])
            for count in range(len(specs) + 1)
        }
        self._repeats: dict[Any, tuple[Repeat, Callable[[list[Any]], Any]]] = {}
        for warning in first.warnings:
            warn(warning, UserWarning, 3)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """The entry's result for these arguments."""
        try:
            flatten = self._flatteners[len(arguments)]
            flat = arguments if flatten is None else flatten(arguments)
            key = (*map(_shape, flat), len(arguments))
            known = None if named else self._repeats.get(key)
        except (AttributeError, LookupError, TypeError):
            return self._first_call(arguments, named, (), None)
        if known is None:
            return self._first_call(arguments, named, flat, None if named else key)
        results, warning = known[0](flat)
        if warning is not None:
            warn(warning, RuntimeWarning, 2)
        return known[1](results)

    def _first_call(
        self, arguments: Sequence[Any], named: Mapping[str, Any], flat: Sequence[Any], key: Any
    ) -> Any:
        """Checks everything. If the arguments are all tensors, `key` then leads to a short cut."""
        values = bind_call(self._signature, arguments, named)
        shapes = tuple([values[name].shape for name in self._tensors])
        if (binding := self._bindings.get(shapes)) is None:
            if len(self._bindings) >= _REMEMBERED_SHAPES:
                self._bindings.clear()
            binding = self._bindings[shapes] = self._bind(dict(zip(self._tensors, shapes)))
            options = self._program.options
            if self.certificate is not None and self._program.backend != "interp":
                for each in first_argument(self._signature, values).uncertified(options.realize):
                    warn(each, UserWarning, 3)
        entry, dims = binding
        outcome = entry.run(values, dims)
        if outcome.warning is not None:
            warn(outcome.warning, RuntimeWarning, 3)
        names = list(values)[: len(flat)]
        if key is not None and set(names).issubset(self._tensors):
            if len(self._repeats) >= _REMEMBERED_CALLS:
                self._repeats.clear()
            self._repeats[key] = entry.repeater(values, dims, names), _shaper(entry)
        return python_value(entry.signature.result, iter(outcome.values))

    def inputs(self, seed: int = 0, dims: Mapping[str, int] | None = None) -> tuple[Any, ...]:
        """The arguments that `presk run --seed` would use, in the function's own float type.

        `dims` gives the dimensions that `compile` left open; other names are the axes of `...`.
        """
        given, signature = dimensions(dims), self._signature
        declared = {dimension.name: dimension.value for dimension in signature.dims}
        for name, value in given.items():
            if name not in declared and not open_prefix(signature):
                raise error("E7001", f"`{signature.entry}` has no dimension `{name}`")
            if declared.get(name) not in (None, value):
                raise error("E7001", f"`{name}` was compiled as {declared[name]}, not {value}")
        prefix = [value for name, value in given.items() if name not in declared]
        entry = self._entry(max(len(prefix), 1))
        given |= zip((dimension.name for dimension in open_prefix(entry.signature)), prefix)
        _admit(entry, given, "give it in dims=, here or to `compile`")
        formals, values = entry.signature.formals, {}
        if self._model is not None and formals and is_tree(formals[0].spec):
            values = self._model.weights(formals[0]).arrays()
        values |= draw_inputs(entry.signature, natural("seed", seed, 0, MAX_SEED), given, values)
        return tuple(
            python_value(
                formal.spec, (_realized(entry, values, a.name) for a in atoms(formal.spec))
            )
            for formal in formals
        )

    @property
    def counts(self) -> dict[str, int] | None:
        """The saturations, infinities, NaNs and wraps of all calls so far; only `kernel` counts."""
        if self._program.backend != "kernel":
            return None
        return total(entry.counts for entry in list(self._entries.values()))

    def __repr__(self) -> str:
        formals = ", ".join(formal.name for formal in self._signature.formals)
        return f"<presk.Function {self._signature.entry}({formals})>"

    def _bind(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Entry, dict[str, int]]:
        rank = prefix_rank(self._signature, {name: len(shape) for name, shape in shapes.items()})
        entry = self._entry(1 if rank is None else rank)
        pairs = [(s, shapes[s.name]) for s in entry.signature.arguments if s.name in shapes]
        dims = bind_shapes(pairs, {}, "E7001")
        _admit(entry, dims, "no argument fixes it: give it to `compile` in dims=")
        return entry, dims

    def _entry(self, rank: int) -> Entry:
        """Each number of axes that `...` stands for is compiled once."""
        with self._compiling:
            if rank not in self._entries:
                entry = self._program.entry(rank)
                entry.prepare()
                self._entries[rank] = entry
            return self._entries[rank]


def _shaper(entry: Entry) -> Callable[[list[Any]], Any]:
    """From the values of an outcome to what Python gets."""
    result = entry.signature.result
    if isinstance(entry, Native) and isinstance(result, TensorSpec):
        return itemgetter(0)
    is_flat = isinstance(result, TupleSpec) and all(isinstance(s, TensorSpec) for s in result.items)
    if isinstance(entry, Native) and is_flat:
        return tuple
    return lambda values: python_value(result, iter(values))


def _realized(entry: Entry, values: Values, name: str) -> Any:
    is_real = isinstance(value := values[name], np.ndarray) and value.dtype.kind == "f"
    return entry.realized(value) if is_real else value


def _admit(entry: Entry, dims: Mapping[str, int], advice: str) -> None:
    signature = entry.signature
    for name in signature.run_time_dims:
        if name not in dims:
            what = "`...`" if name.startswith("$") else f"the dimension `{name}`"
            raise error("E7001", f"{what} of `{signature.entry}` has no value; {advice}")
    entry.admit(dims)
