"""One entry on one backend: what `presk run` and `presk.compile` share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.api.trees import argument_value
from presk.driver.build import Builder
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.driver.parameters import dequantized_values, packed_for_one_run
from presk.io.values import atoms
from presk.numerics.conversions import rounded
from presk.numerics.formats import BF16, F32, Float, carrier
from presk.numerics.realization import parse_realization
from presk.runtime.calls import Call, Recycler
from presk.runtime.counts import Counts
from presk.support.diagnostics import Diagnostic, Label, PreskError
from presk.support.memory import require_memory
from presk.support.seeded import Values, initialize
from presk.support.signature import NumberSpec, Signature, leaves
from presk.support.spans import Origin

if TYPE_CHECKING:
    from presk.driver.blame import Blame
    from presk.interp import Certificate
    from presk.runtime.executable import Executable
    from presk.runtime.weights import Weights

DEFAULT_BITS = 256
_REAL_BYTES = 96
"""What an exact real takes besides its significand."""
_PIECE = 1 << 16
_REMEMBERED_CALLS = 64

Dims = Mapping[str, int]
Culprit = tuple[str, Origin | None]
Repeat = Callable[[Sequence[Any]], tuple[list[Any], Diagnostic | None]]
"""From some arguments to the `values` and the `warning` of an `Outcome`."""


@dataclass(frozen=True)
class Outcome:
    values: list[Any]
    """One for each of `atoms(signature.result)`. The interpreter's reals are flint's."""
    warning: Diagnostic | None = None
    certificate: Certificate | None = None


class Entry:
    """`run` may be called from several threads, once `prepare` has returned."""

    signature: Signature
    warnings: tuple[Diagnostic, ...]

    def __init__(self) -> None:
        self._weights: Weights | None = None
        self.counts = Counts()
        """Of all runs so far, on the backend `kernel`."""

    def prepare(self, weights: Weights | None = None, dims: Dims | None = None) -> None:
        """Compiles. `weights` are arguments that every later run has."""
        self._weights = weights

    def admit(self, dims: Dims) -> None:
        """Raises unless the entry has a meaning at `dims`, and fits the machine there."""
        self.signature.check_dims(dims)
        if self.signature.kind != "initializer":
            self._check_size(dims)

    def run(self, values: Values, dims: Dims) -> Outcome:
        """`dims` have been admitted."""
        signature = self.signature
        if signature.kind == "initializer":
            drawn = initialize(signature.result, values["key"], dims)
            return Outcome([self._initial(array) for array in drawn])
        outcome = self._compute(self._with_injections(values), dims)
        if len(outcome.values) == len(self._results):
            return outcome
        steps, tensors = signature.evaluate(values), iter(outcome.values)
        results = [
            steps[atom.step or 0] if isinstance(atom, NumberSpec) else next(tensors)
            for atom in self._results
        ]
        return replace(outcome, values=results)

    def repeater(self, values: Values, dims: Dims, names: Sequence[str]) -> Repeat:
        """For many runs that differ only in the tensors `names`, which keep their shapes.

        Those may come as anything that `argument_value` takes.
        """
        fixed, convert = _without(values, names), self._converter(names)

        def repeat(arrays: Sequence[Any]) -> tuple[list[Any], Diagnostic | None]:
            outcome = self.run(fixed | dict(zip(names, starmap(convert, enumerate(arrays)))), dims)
            return outcome.values, outcome.warning

        return repeat

    def _converter(self, names: Sequence[str]) -> Callable[[int, Any], Any]:
        specs = {spec.name: spec for spec in self.signature.arguments}
        return lambda number, given: argument_value(specs[names[number]], given)

    def _with_injections(self, values: Values) -> Values:
        if not self.signature.injections:
            return values
        return values | {name: np.asarray(x) for name, x in self.signature.injected(values).items()}

    def realized(self, reals: np.ndarray) -> np.ndarray:
        """Machine numbers in the float that this backend returns."""
        return reals.astype(np.float64, copy=False)

    def _initial(self, drawn: np.ndarray) -> np.ndarray:
        return self.realized(drawn)

    def formats(self) -> list[str]:
        """That of each real tensor of the result, on a backend of machine numbers."""
        raise NotImplementedError

    def _check_size(self, dims: Dims) -> None:
        raise NotImplementedError

    def _compute(self, values: Values, dims: Dims) -> Outcome:
        """The tensors of the result."""
        raise NotImplementedError

    @cached_property
    def _results(self) -> list[Any]:
        return atoms(self.signature.result)

    def _with_weights(self, values: Values) -> Values:
        return values if self._weights is None else values | self._weights.arrays()

    def _flaw(self, name: str, argument: np.ndarray) -> str | None:
        """Why no operation gets it as finite numbers, if that is so."""
        return None if all_finite(argument) else "already holds one"

    def _not_finite(self, culprit: Culprit | None, values: Values) -> Diagnostic:
        message = f"the result of `{self.signature.entry}` holds inf or nan"
        if step := self.signature.first_non_finite(values):
            maker = "a literal" if step.operation == "literal" else f"`{step.operation}` on numbers"
            labels = (Label(step.span, "this made the first one"),) if step.span else ()
            return Diagnostic("W0005", f"{message}, first made by {maker}", labels)
        tensors = [spec.name for spec in self.signature.arguments if spec.kind == "real"]
        flaws = ((name, self._flaw(name, values[name])) for name in tensors)
        notes = next(((f"the argument `{name}` {flaw}",) for name, flaw in flaws if flaw), ())
        operation, origin = culprit or (None, None)
        if origin is None:
            return Diagnostic("W0005", message + "".join(f": {note}" for note in notes))
        maker = f"`{operation}` at {origin.site}"
        label = Label(origin.span, "this made the first one")
        return Diagnostic("W0005", f"{message}, first made by {maker}", (label,), notes)


class Interpreted(Entry):
    """With `certified_digits`, the precision rises from `bits` until that many are proved."""

    def __init__(
        self, compilation: Compilation, bits: int = DEFAULT_BITS, certified_digits: int = 0
    ) -> None:
        super().__init__()
        self._bits, self._digits = bits, certified_digits
        self._realize, self._compilation = compilation.options.realize, compilation
        if not parse_realization(self._realize).is_uniform:
            self._compilation = compilation.with_options(realize="f64")
        self.signature = compilation.signature
        self.warnings = tuple(compilation.program.warnings)

    def prepare(self, weights: Weights | None = None, dims: Dims | None = None) -> None:
        super().prepare(weights, dims)
        self._function: Any = self._compilation.final("core").ops.first

    def _check_size(self, dims: Dims) -> None:
        tensors = [*self.signature.arguments, *leaves(self.signature.result)]
        elements = sum(math.prod(tensor.shape(dims)) for tensor in tensors)
        require_memory(elements * (_REAL_BYTES + self._bits // 8), "the reference interpreter")

    def _compute(self, values: Values, dims: Dims) -> Outcome:
        from presk.interp import certify_function, run_function

        values, culprits = self._with_weights(values), list[Culprit]()
        values = dequantized_values(self._realize, self.signature, values)
        arguments = [values[spec.name] for spec in self.signature.arguments]

        def blame(operation: str, origin: Origin | None) -> None:
            culprits.append((operation, origin))

        certificate = None
        if self._digits:
            function, digits = self._function, self._digits
            certificate = certify_function(function, arguments, dims, digits, self._bits, blame)
            results = certificate.results
        else:
            results = run_function(self._function, arguments, dims, self._bits, blame)
        specs = leaves(self.signature.result)
        reals = (
            x for spec, array in zip(specs, results) if spec.kind == "real" for x in array.flat
        )
        finite = all(real.is_finite() for real in reals)
        warning = None if finite else self._not_finite(next(iter(culprits), None), values)
        results = [x.item() if spec.kind == "key" else x for spec, x in zip(specs, results)]
        return Outcome(results, warning, certificate)


class Native(Entry):
    """Kernels, as machine code or interpreted, through the disk cache."""

    def __init__(self, builder: Builder, options: Options, threads: int | None = None) -> None:
        super().__init__()
        self._builder, self._options, self._threads = builder, options, threads
        self._realization = parse_realization(options.realize)
        if options.backend == "native":
            self._realization.require_native()
        described = builder.describe(options)
        self.signature, self.warnings = described.signature, described.warnings
        self._kinds = [spec.kind for spec in leaves(self.signature.result)]

    def prepare(self, weights: Weights | None = None, dims: Dims | None = None) -> None:
        super().prepare(weights, dims)
        if self.signature.kind == "initializer":
            return
        formats = () if weights is None else weights.formats(self._options.realize)
        options = replace(self._options, weights=formats, watched=self._options.backend == "native")
        artifact = self._builder.build(options).artifact
        self._executable = load(artifact, self._threads)
        self.counts = self._executable.counts
        packed = {} if weights is None else weights.packed(artifact, dims, self.counts)
        self._packs = any(b.name not in packed for b in artifact.with_role("parameter"))
        self._bound, self._recycler = self._executable.bind(packed), Recycler()
        self._names = [
            b.name for b in artifact.with_role("input", "parameter") if b.name not in packed
        ]
        self._calls: dict[Any, Call] = {}

    def realized(self, reals: np.ndarray) -> np.ndarray:
        realization = self._realization
        is_single = realization.default in (F32, BF16) and not (
            realization.params or realization.quant
        )
        return reals.astype("f4" if is_single else "f8", copy=False)

    def _initial(self, drawn: np.ndarray) -> np.ndarray:
        default = self._realization.default
        return rounded(drawn, default).astype("f4" if carrier(default) == "f32" else "f8")

    @property
    def executable(self) -> Executable:
        return self._executable

    def formats(self) -> list[str]:
        if self.signature.kind == "initializer":
            return [str(self._realization.default)] * len(self._kinds)
        results = self._executable.artifact.with_role("result")
        return [buffer.values or buffer.format for buffer in results if buffer.kind == "real"]

    def _check_size(self, dims: Dims) -> None:
        self._executable.plan(dims)

    def _compute(self, values: Values, dims: Dims) -> Outcome:
        given = values
        if self._packs:
            given = packed_for_one_run(self._executable.artifact, values, dims, self.counts)
        if (call := self._calls.get(key := tuple(dims.items()))) is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            call = self._calls[key] = Call(self._bound, {}, self._names, dims, self._recycler)
        results, is_suspect = call.run([given[name] for name in self._names])
        warning = self._warning(results, values, dims) if is_suspect else None
        return Outcome(list(map(_from_storage, self._kinds, results)), warning)

    def repeater(self, values: Values, dims: Dims, names: Sequence[str]) -> Repeat:
        if self.signature.kind == "initializer" or self._packs or self._results[len(self._kinds) :]:
            return super().repeater(values, dims, names)
        fixed = self._with_injections(_without(values, names))
        convert, kinds = self._converter(names), self._kinds
        run = Call(self._bound, fixed, names, dims, self._recycler, convert).run
        is_stored = {"real", "mask"}.issuperset(kinds)

        def repeat(arrays: Sequence[Any]) -> tuple[list[Any], Diagnostic | None]:
            (results, is_suspect), warning = run(arrays), None
            if is_suspect:
                given = dict(zip(names, starmap(convert, enumerate(arrays))))
                warning = self._warning(results, fixed | given, dims)
            return results if is_stored else list(map(_from_storage, kinds, results)), warning

        return repeat

    def _warning(self, results: list[np.ndarray], values: Values, dims: Dims) -> Diagnostic | None:
        if all(all_finite(x) for kind, x in zip(self._kinds, results) if kind == "real"):
            return None
        arguments = self._with_weights(values)
        try:
            culprit = self._blame.culprit(arguments, dims)
        except PreskError:
            # The source may be gone by now, and the result is still good to return.
            culprit = None
        return self._not_finite(culprit, arguments)

    def _flaw(self, name: str, argument: np.ndarray) -> str | None:
        if flaw := super()._flaw(name, argument):
            return flaw
        format = self._realization.at_rest(name) or self._realization.default
        ends = np.array([argument.min(initial=0), argument.max(initial=0)], np.float64)
        with np.errstate(all="ignore"):
            fits = not isinstance(format, Float) or all_finite(rounded(ends, format))
        return None if fits else f"is too large for {format}"

    @cached_property
    def _blame(self) -> Blame:
        from presk.driver.blame import Blame

        return Blame(self._builder.path, self._options, self._threads)


class Program:
    """Makes the entries of one source file, which is read and checked at most once."""

    def __init__(
        self,
        path: str,
        options: Options,
        backend: str,
        threads: int | None = None,
        bits: int = DEFAULT_BITS,
        certified_digits: int = 0,
    ) -> None:
        self.options, self.backend, self._threads = options, backend, threads
        self._bits, self._digits = bits, certified_digits
        self._builder, self._compilation = Builder(path), Compilation(path, options)

    def entry(self, prefix_rank: int | None) -> Entry:
        if self.backend != "interp":
            options = replace(self.options, prefix_rank=prefix_rank, backend=self.backend)
            return Native(self._builder, options, self._threads)
        compilation = self._compilation.with_options(prefix_rank=prefix_rank)
        return Interpreted(compilation, self._bits, self._digits)


def _without(values: Values, names: Sequence[str]) -> Values:
    return {name: values[name] for name in values.keys() - names}


def all_finite(array: np.ndarray) -> bool:
    """In pieces whose flags stay in the cache."""
    flat = array.reshape(-1)
    # A finite sum has finite terms, and is found in less than half the time.
    if flat.size > _PIECE and flat.dtype.kind == "f" and np.isfinite(np.einsum("i->", flat)):
        return True
    return all(np.isfinite(flat[at : at + _PIECE]).all() for at in range(0, flat.size, _PIECE))


def _from_storage(kind: str, array: np.ndarray) -> Any:
    if kind == "real":
        return array
    if kind == "key":
        return array.tobytes()
    return array.astype(bool if kind == "mask" else np.int64, copy=False)
