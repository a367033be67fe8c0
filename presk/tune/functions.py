"""Encoders, and any other function of a program, as subjects of a solve."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.driver.options import Options
from presk.io.dataset import BATCH, Dataset
from presk.io.text import lines_of
from presk.io.values import atoms, is_tree
from presk.models import Target
from presk.models.supplied import supply
from presk.runtime.weights import Weights, file_identity
from presk.support.diagnostics import PreskError, UsageError
from presk.support.dims import Dim
from presk.support.memory import require_memory
from presk.support.seeded import draw_inputs
from presk.support.shapes import bind_shapes, open_prefix, prefix_rank
from presk.support.signature import leaves
from presk.tune import calibration
from presk.tune.subject import Data, EntrySubject, Progress, Sample

if TYPE_CHECKING:
    from presk.driver.compilation import Compilation

_FIRST_SEED = 1 << 62
"""Of the drawn samples, far from any that a user would run."""
_ANY_LENGTH = 2


def _keeps_rows_apart(compilation: Compilation) -> bool:
    from presk.dialects.core.structure import only_function
    from presk.train.rows import reduction_of

    is_one = len(leaves(compilation.signature.result)) == 1
    return is_one and reduction_of(only_function(compilation.core)) == "rows"


class Function(EntrySubject):
    """Its weights are its first argument, if that is supplied or is a tree, which `seed` draws."""

    def __init__(
        self, target: Target, options: Options, threads: int | None, seed: int, data: str | None
    ) -> None:
        name = target.family.name if target.family else f"`{options.entry}`"
        has_arrays = data is not None and not calibration.is_text(data)
        options = replace(options, prefix_rank=1 if has_arrays else None)
        super().__init__(name, target.path, options, threads)
        if data is not None and has_arrays and open_prefix(self.signature):
            calibration.file_digest(data)
            rank = prefix_rank(self.signature, Dataset(data).ranks(self.signature))
            self.describe(replace(options, prefix_rank=rank))
        if has_arrays:
            self._open_the_batch()
        formals = self.signature.formals
        if formals and (target.weights_file is not None or is_tree(formals[0].spec)):
            self._fixed = self._weigh(target, seed)
            self.tree = formals[0].spec
        else:
            self._fixed = {}

    def _open_the_batch(self) -> None:
        """A file's rows are its samples whatever the batch's size, if no row affects another."""
        for name, _ in self.options.dims:
            others = tuple(pair for pair in self.options.dims if pair[0] != name)
            with suppress(PreskError):
                signature = self._builder.describe(
                    opened := replace(self.options, dims=others)
                ).signature
                if not any((BATCH, Dim.of(name)) in spec.axes for spec in signature.arguments):
                    continue
                rest = tuple((dim, _ANY_LENGTH) for dim in signature.run_time_dims if dim != name)
                if self._builder.fact(replace(opened, dims=others + rest), _keeps_rows_apart):
                    return self.describe(opened)

    def _weigh(self, target: Target, seed: int) -> dict[str, Any]:
        """Returns the parts of the first argument that are no reals."""
        first, signature = self.signature.formals[0], self.signature
        supplied = supply(target, signature, {}, packs=True)
        values, self.dims = supplied.values, supplied.dims
        if supplied.weights is not None:
            self.weights = supplied.weights
            return {}
        if target.weights_file is not None:
            origin: object = file_identity(target.weights_file)
        else:
            if any(n.terms for leaf in leaves(first.spec) for _, n in leaf.axes):
                signature.check_dims({})
            others = {atom.name for f in signature.formals[1:] for atom in atoms(f.spec)}
            values, origin = draw_inputs(signature, seed, {}, others), ("drawn", seed)
        reals = {s.name: values.pop(s.name) for s in leaves(first.spec) if s.kind == "real"}
        self.weights = Weights(reals, (origin, first.spec))
        return values

    def read(self, path: str, context: int | None) -> list[Sample]:
        if calibration.is_text(path):
            kinds = ".psk.d, .npy, .npz or .safetensors"
            raise UsageError(f"{self.name} reads no text, so {path} must be a {kinds} file")
        batches = Dataset(path).batches(self.signature)
        chosen = calibration.spread(batches, calibration.MOST_SAMPLES)
        read = (batch.read(self.signature, self.dims) for batch in chosen)
        return [self._completed(*bound, _FIRST_SEED + n) for n, bound in enumerate(read)]

    def own_data(self, seed: int, progress: Progress) -> Data:
        count = 2 * calibration.USUAL_SAMPLES
        self.signature.check_dims(self.dims)
        weights = {leaf.name for leaf in self.parameters} | self._fixed.keys()
        drawn = (spec for spec in self.signature.arguments if spec.name not in weights)
        elements = sum(math.prod(spec.shape(self.dims)) for spec in drawn)
        require_memory(8 * count * elements, f"drawing {count} samples")
        seeds = (_FIRST_SEED + (seed * count + n) % _FIRST_SEED for n in range(count))
        samples = [self._completed({}, self.dims, each) for each in seeds]
        return calibration.quartered("seeded inputs", samples)

    def _completed(self, values: dict[str, Any], dims: dict[str, int], seed: int) -> Sample:
        weights = {leaf.name for leaf in self.parameters}
        if twice := weights & values.keys():
            raise UsageError(f"the data holds `{min(twice)}`, a weight; give that with --weights")
        values = self._fixed | values
        self.signature.check_dims(dims)
        values |= draw_inputs(self.signature, seed, dims, weights | values.keys())
        return self.sample(values, dims, None)


class Encoder(Function):
    """Each line of a text is a sample."""

    def __init__(
        self, target: Target, options: Options, threads: int | None, tokenizer: str | None
    ) -> None:
        assert target.encoder is not None
        super().__init__(target, options, threads, 0, None)
        self._model, self._tokenizer_path = target.encoder, tokenizer
        self.name, self.has_many_rows = self._model.name, True

    def identity(self) -> object:
        path = self._tokenizer_path
        return super().identity(), path and calibration.file_digest(path)

    def require_logits(self) -> None:
        message = f"KL and top-1 compare logits, and {self.name} is an encoder"
        raise UsageError(f"{message}; use --budget or --budget-abs")

    def own_data(self, seed: int, progress: Progress) -> Data:
        raise UsageError(
            f"{self.name} is an encoder, and has no samples of its own;"
            " give --calibration FILE, with one text on each line"
        )

    def read(self, path: str, context: int | None) -> list[Sample]:
        from presk.io.tokenizer import Tokenizer

        if not calibration.is_text(path):
            return super().read(path, context)
        lines = [line for line in lines_of(calibration.read_prose(path)) if line.strip()]
        own = self._tokenizer_path
        tokenizer = self._model.require_tokenizer() if own is None else Tokenizer.from_file(own)
        texts = calibration.spread(lines, 4 * calibration.MOST_SAMPLES)
        rows = self._model.sentences.tokenize(texts, tokenizer, lambda _: None)
        return [self._of_tokens(np.array([row], np.int32)) for row in rows if row]

    def _of_tokens(self, ids: np.ndarray) -> Sample:
        specs = [leaf for formal in self.signature.formals[1:] for leaf in leaves(formal.spec)]
        arrays = ids, np.ones(ids.shape, bool), np.zeros(ids.shape, np.int32)
        dims = bind_shapes([(spec, ids.shape) for spec in specs], {}, "E7001")
        return self.sample({s.name: x for s, x in zip(specs, arrays)}, dims, ids.size)
