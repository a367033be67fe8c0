"""The errors of a large entry or a training step, from a few compiled runs on one sample.

What a float's rounding adds is estimated from its value's leverage. Integer weights were rounded
with the help of data, so no estimate holds for them: they are measured, a few at a time, with all
else in `f32`.
"""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from presk.analysis.formats import behind_views, computes, is_real
from presk.dialects.core.base import TensorOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.reductions import ContractOp, SumOp
from presk.dialects.core.structure import only_function, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import site_of, within_of
from presk.driver.build import Builder
from presk.driver.compilation import after
from presk.driver.executors import load
from presk.driver.options import Options, reference_chip
from presk.driver.parameters import packed_for_one_run
from presk.driver.pipelines import stage_passes
from presk.numerics.conversions import rounded
from presk.numerics.formats import F32, F64, Float
from presk.numerics.pipeline import CHAIN, STANDARD
from presk.numerics.realization import GroupedQuantizer, Quantizer, parse_realization
from presk.numerics.storage import FLOATS, convert
from presk.passes.core.decompose import DecomposePass
from presk.passes.core.round import attends
from presk.passes.core.support import CarrySupportPass
from presk.passes.realize_to_kernel.reductions import BLOCK, LANES
from presk.reports.leverage import Tap, keep_gradient, make_leverages
from presk.reports.subject import Reported, arguments
from presk.reports.trace import PARAMETERS, Trace, mark_of
from presk.reports.words import share
from presk.runtime.artifact import Artifact
from presk.runtime.weights import Weights
from presk.serve.source import Settings
from presk.support import training
from presk.support.diagnostics import UsageError
from presk.tune.budget import OF_LOGITS
from presk.tune.certificate import stored_in, stored_limits
from presk.tune.language import LanguageModel
from presk.tune.metrics import Results, compare
from presk.tune.precision.values import executed, is_stored, terms_of
from presk.tune.probe import SIGNS
from presk.tune.sites import only_weights, rounded_together
from presk.tune.subjects import subject_of

METRICS = {"kl": "KL", "rms": "relative RMS error"}

_MOST_RUNS = 8
"""With integer weights alone. Each is compiled anew."""
_MEAN_SQUARE = 0.18
"""Of a relative rounding error, in units of 2^(−2 · precision), for significands spread by log."""
_DROPPED = 0.05
"""A sum of exponentials loses its smallest terms whole. For each term that is about this share of a
rounding, as measured on the logits of distilgpt2, and all in one direction."""
_UNEXPLAINED = 4
_TRIED = 4096
"""Of a parameter's numbers, to see whether a format holds them."""


@dataclass(frozen=True)
class Sampled:
    metric: str
    """One of `METRICS`."""
    of: str
    """`the result` or `the gradient`."""
    data: str
    reference: str
    measured: float | None
    """None if no machine code has the formats, or the reference is the realization itself."""
    terms: Mapping[Tap, float]
    """They sum to the estimate."""
    sensitivities: Mapping[Tap, float]
    """The metric, if each element had random noise as large as itself."""
    cached: Sequence[str]
    """The elements that are rounded once more, as keys or values."""

    @property
    def estimate(self) -> float:
        return math.fsum(self.terms.values())

    @property
    def name(self) -> str:
        return METRICS[self.metric] + f" of {self.of}" * (self.metric != "kl")

    @property
    def warning(self) -> str:
        if not self.measured or self.measured <= _UNEXPLAINED * self.estimate:
            return ""
        return (
            f"The terms explain only {share(self.estimate, self.measured)} of the measured error."
            " They take roundings as independent, and miss those that err alike, as long sums do"
            " in every row, values that leave a format's range, and what an inserted pass or a"
            " plug-in's chip changes."
        )

    def to_json(self) -> dict[str, Any]:
        names = "metric", "name", "of", "data", "reference", "estimate", "measured", "warning"
        return {name: getattr(self, name) for name in names}


def _noise(format: object) -> float:
    """The mean square of one rounding, relative to its value."""
    return _MEAN_SQUARE * 4.0**-format.precision if isinstance(format, Float) else 0.0


def _integer_noise(how: Quantizer) -> float:
    """Up to a factor, which is all that sharing a measurement needs."""
    runs = how.runs if isinstance(how, GroupedQuantizer) and how.runs else ((1, how.bits),)
    return sum(count * 4.0**-bits for count, bits in runs) / sum(count for count, _ in runs)


def _squares(arrays: Iterator[np.ndarray]) -> float:
    with np.errstate(all="ignore"):
        total = sum(float(np.einsum("i,i", x.ravel(), x.ravel(), dtype=np.float64)) for x in arrays)
    return math.inf if math.isnan(total) else total


class Sampler:
    def __init__(
        self, reported: Reported, trace: Trace, seed: int, threads: int, say: Callable[[str], None]
    ) -> None:
        self._reported, self._trace, self._threads, self._say = reported, trace, threads, say
        self._realize, self._seed = reported.options.realize, seed
        self._realization = parse_realization(self._realize)
        self._module = trace.differentiated.clone()
        if reported.is_step:
            keep_gradient(self._module)
        self._function = only_function(self._module)
        if not any(map(is_real, yielded(self._function.block))):
            raise UsageError(f"the result of `{reported.options.entry}` holds no real number")
        declared = {x.key for x in trace.elements.of("precision") if x.group == PARAMETERS}
        names = (spec.name for spec in trace.signature.arguments if not reported.is_step)
        self._parameters = [x for x in names if x in declared or self._realization.at_rest(x)]
        self._data = "seeded inputs"
        self._values = self._sample()
        claims = stored_limits(stored_in(self._realize) or {})
        is_logits = self._language is not None or any(name in OF_LOGITS for name, _ in claims)
        is_logits = is_logits or any(each.centre for each in self._realization.rewrites)
        self._is_kl = is_logits and not reported.is_step

    @cached_property
    def _language(self) -> LanguageModel | None:
        target, entry = self._reported.target, self._reported.options.entry
        is_tuned = self._reported.is_step and target.is_family
        if target.model is None or not (is_tuned or entry == target.entry):
            return None
        subject = subject_of(target, Settings(target.entry, threads=self._threads))
        return subject if isinstance(subject, LanguageModel) else None

    def _sample(self) -> dict[str, Any]:
        """What is no weight comes rounded already, so that all runs start from the same numbers."""
        specs, default = self._trace.signature.arguments, self._realization.default
        moments = tuple(f"{name}." for name in (training.FIRST_MOMENTS, training.SECOND_MOMENTS))
        unread = [spec.name for spec in specs if spec.name.startswith(moments)]
        values = arguments(self._reported, self._seed, unread)
        for name in (spec.name for spec in specs if spec.kind == "real" and spec.axes):
            is_input = name in values and name not in self._parameters
            if is_input and not (default == F32 and values[name].itemsize < 8):
                values[name] = rounded(values[name], default)
        ids = [spec for spec in specs if spec.kind == "idx"]
        if self._language is not None and values[ids[0].name].size:
            count, length = ids[0].shape({})
            rows = self._language.own_rows(self._seed, count, length, self._say)
            values |= {spec.name: np.roll(rows, -n, 1) for n, spec in enumerate(ids)}
            self._data = f"{rows.size:,} tokens of its own text"
        return values

    def _compiled(self, module: ModuleOp, realize: str) -> Artifact:
        """For the terms: on a CPU, and with no further pass."""
        weights, chip = self._reported.weights, reference_chip(self._trace.options.chip)
        formats = weights.formats(realize) if weights else ()
        compilation = self._trace.with_options(
            realize=realize, chip=chip, inserted=(), weights=formats
        )
        compilation.core = module
        return compilation.artifact

    def _whole(self, options: Options, realize: str) -> Artifact:
        """From the source, with the chip and the passes of `options`."""
        changes = {"realize": realize, "chip": options.chip, "inserted": options.inserted}
        compilation = self._reported.with_options(**changes).packed().compilation
        if self._reported.is_step:
            passes = stage_passes("core", compilation.options)
            cut = [each.name for each in passes].index("core-differentiate") + 1
            keep_gradient(module := after(passes[:cut], compilation.flat.clone()))
            compilation.core = after(passes[cut:], module)
        return compilation.artifact

    def _run(self, artifact: Artifact, more: Mapping[str, Any] | None = None) -> Results:
        values = packed_for_one_run(artifact, {**self._values, **(more or {})}, {})
        if (weights := self._reported.weights) is not None:
            # The disk cache has no use for what is packed for one run.
            is_shipped = artifact is vars(self._trace).get("artifact")
            values |= (weights if is_shipped else weights.uncached()).packed(artifact)
        results = load(artifact, self._threads).run(values, {})
        return [result for result in results if result.dtype.kind not in "biu"]

    def sampled(self, is_native: bool) -> Sampled:
        realization = self._realization
        reference = "f64" if realization.is_uniform or realization.default == F64 else "f32"
        self._say(f"running the reference in {reference}")
        shipped = self._reported.options
        plain = Builder(self._trace.path).reference(shipped)
        exact = self._run(self._whole(plain, reference))
        if not math.isfinite(size := _squares(iter(exact))):
            raise UsageError(f"it gives inf or nan in {reference}, so no error can be measured")
        whole = 2 * math.prod(exact[0].shape[:-1]) if self._is_kl else size

        def loss(exact: Results, artifact: Artifact) -> float:
            """A KL, or a relative squared error: such losses add up."""
            found = self._run(artifact)
            if self._is_kl:
                return float(compare(exact, found, True).kl.sum()) * 2 / (whole or 1)
            return _squares(x - y for x, y in zip(exact, found)) / (whole or 1)

        measured = None
        is_the_reference = plain == shipped and realization.is_uniform
        if is_native and not (is_the_reference and realization.default == F64):
            self._say("running the realization")
            is_cut = self._reported.is_step
            own = self._whole(shipped, self._realize) if is_cut else self._trace.artifact
            measured = loss(exact, own)
        losses, leverages = defaultdict[Tap, float](float), dict[Tap, float]()
        for tap, noise, leverage in self._leverages(exact):
            losses[tap] += noise * leverage / (whole or 1)
            leverages[tap] = leverage / (whole or 1)  # of a composite, that of its last part
        if realization.quant and shipped.insertions:  # what a pass adds is no weight's error
            exact = self._run(self._compiled(self._module, reference))
        for names, artifact in self._integer_parts():
            taps, found = [tap for tap in losses if tap.parameter in names], loss(exact, artifact)
            guessed = math.fsum(losses[tap] for tap in taps)
            losses |= {t: found * (losses[t] / guessed if guessed else 1 / len(taps)) for t in taps}
        if not self._is_kl:
            root = math.sqrt(math.fsum(losses.values())) or 1
            losses |= {tap: x / root for tap, x in losses.items()}
            leverages = {tap: math.sqrt(x) for tap, x in leverages.items()}
            measured = measured and math.sqrt(measured)
        of = "the gradient" if self._reported.is_step else "the result"
        return Sampled(
            *("kl" if self._is_kl else "rms", of),
            *(self._data, reference, measured, losses, leverages, self._cached),
        )

    @cached_property
    def _cached(self) -> list[str]:
        ops = executed(self._function.block, None) if self._realization.cache else ()
        makers = (behind_views(op.operands[1]).owner for op, _ in ops if attends(op))
        return list(dict.fromkeys(mark_of(op) for op in makers if isinstance(op, TensorOp)))

    def _noises(self, module: ModuleOp) -> dict[Operation | str, float]:
        """Of each stored value, each sum and each parameter that is rounded.

        A sum's error is shared by all that is made of it, as by a whole row of a softmax. Other
        roundings inside a nest count as those of its result.
        """
        realization, noises, inside = self._realization, dict[Operation | str, float](), 0.0
        for op, _ in executed(only_function(module).block, None):
            if not is_real(op.result):
                continue
            site = within_of(op) or site_of(op)
            storage = realization.named_storage(site) or realization.default
            arith = realization.arith_of(site, storage)
            summing = self._additions(op) * _noise(realization.accum.get(site, arith))
            if within_of(op):
                inside += _noise(arith) * computes(op)
                noises |= {op: summing} if summing else {}
                continue
            if is_stored(op) and (inside or computes(op)):
                # A nest that is narrower than the default rounds its operands too.
                is_narrow = storage.precision < realization.default.precision
                reads = sum(is_real(x) and tensor_of(x).rank > 0 for x in op.operands) * is_narrow
                cached = _noise(realization.cache) * (mark_of(op) in self._cached)
                noises[op] = inside + summing + (1 + reads) * _noise(storage) + cached
            inside = 0.0
        for name in self._parameters:
            how = realization.at_rest(name) or realization.default
            if isinstance(how, Quantizer):
                noises[name] = _integer_noise(how)
            elif not np.array_equal(some := self._some_of(name), rounded(some, how)):
                noises[name] = _noise(how)
        return noises

    def _additions(self, op: TensorOp) -> float:
        """In roundings of the whole sum: the kth of n partial sums has k/n of its square."""
        if not isinstance(op, ContractOp | SumOp):
            return 0
        count = terms_of(op, {})
        if self._realization.order != STANDARD:
            return count / 2
        if isinstance(op, ContractOp):
            return (min(count, CHAIN) + count // CHAIN) / 2
        # Each lane holds a part of the sum. A whole tensor is summed in blocks.
        count = min(count, BLOCK if not op.tensor.rank else count) / LANES
        terms = op.operands[0].owner
        is_positive = isinstance(terms, MapOp) and terms.function.data == "exp"
        return count / 2 + (_DROPPED * count) ** 2 * is_positive

    def _some_of(self, name: str) -> np.ndarray:
        leaf: Any = self._weights.leaf(name)
        while not isinstance(leaf, np.ndarray):
            leaf = leaf[0]
        return convert(leaf.flat[:_TRIED], FLOATS["f64"])

    @cached_property
    def _weights(self) -> Weights:
        own = (spec.name for spec in self._trace.signature.arguments if spec.kind == "real")
        given = {name: np.asarray(self._values[name]) for name in own if name in self._values}
        return self._reported.weights or Weights(given)

    def _leverages(self, exact: Results) -> Iterator[tuple[Tap, float, float]]:
        """Each tap with its noise and its leverage."""
        self._say("sweeping for sensitivities")
        passes = CarrySupportPass(), DecomposePass(), CarrySupportPass()
        module, random = after(passes, self._module.clone()), np.random.default_rng(self._seed)
        taps = make_leverages(module, self._noises(module), self._is_kl)
        signs = {
            f"{SIGNS}{n}": np.asarray(random.integers(0, 2, x.shape, np.int8) * 2 - 1, np.float32)
            for n, x in enumerate(exact)
        }
        found = self._run(self._compiled(module, "f32"), signs) if taps else ()
        for (tap, noise), leverage in zip(taps, map(float, found)):
            yield tap, noise, math.inf if math.isnan(leverage) else leverage

    def _integer_parts(self) -> Iterator[tuple[list[str], Artifact]]:
        """Neighbours share a run if there are many."""
        if not self._realization.quant:
            return
        record, specs = json.loads(self._realize), self._trace.signature.arguments
        parts = rounded_together(record, (spec.name for spec in specs), ["quant"])
        step = math.ceil(len(parts) / _MOST_RUNS)
        with tempfile.TemporaryDirectory(prefix="presk-") as folder:
            for start in range(0, len(parts), step):
                names = [name for part in parts[start : start + step] for name in part]
                self._say(f"measuring {names[0]}{' and others' * bool(names[1:])} alone")
                path = os.path.join(folder, str(start))
                part = only_weights(record, names, self._weights, path)
                yield names, self._compiled(self._module, json.dumps(part))
