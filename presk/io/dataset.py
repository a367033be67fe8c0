"""An entry's arguments from a data file: samples stacked into a batch, or arrays by name."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from presk.io.arrays import UNNAMED, map_arrays, suffix_of
from presk.io.mapped import MappedFile
from presk.io.pskd.header import read_header
from presk.io.pskd.samples import read_samples
from presk.io.pskd.types import Leaf, Params, SampleType, leaves_of
from presk.io.values import Atom, atoms, is_tree, naming_error, paths
from presk.io.weights import RESULT, Bound, bind_arrays
from presk.support.diagnostics import error
from presk.support.dims import ONE, Dim
from presk.support.shapes import describe, has_prefix, solve
from presk.support.signature import Formal, Signature, Spec, TensorSpec, TupleSpec, leaves

BATCH = "batch"
MAX_BATCHES = 1 << 16


class Dataset:
    """At most `samples` samples of the file `path`, from number `start`."""

    def __init__(self, path: str, start: int = 0, samples: int | None = None) -> None:
        self.path, self._start, self._samples = path, start, samples
        self._arrays, self._file = map_arrays(path) if suffix_of(path) else (None, None)

    def ranks(self, signature: Signature) -> dict[str, int]:
        """The rank of each argument that the file supplies."""
        if self._arrays is not None:
            return {atom.name: array.ndim for atom, array in self._by_name(signature)}
        pairs = self._paired(signature)
        stacked = not self._is_one_batch(signature)
        return {spec.name: len(leaf.shape) + stacked for spec, leaf in pairs}

    def read(self, signature: Signature, dims: Mapping[str, int]) -> Bound:
        if self._file is not None:
            self._file.require_unchanged()
            arrays = self._by_name(signature)
        else:
            pairs = self._paired(signature)
            dims = solve([(s.bound, leaf.bound) for s, leaf in pairs if s.kind == "idx"], dims)
            if not self._is_one_batch(signature):
                return self._stacked(signature, pairs, dims)
            whole = read_samples(read_header(self.path), 0, 1)
            arrays = [(spec, batch[0]) for (spec, _), batch in zip(pairs, whole)]
        if self._start or self._samples is not None:
            arrays = self._selected(signature, arrays)
        bound = bind_arrays(self.path, arrays, dims)
        if self._file is not None:
            self._file.release()
        return bound

    def arrays(self, signature: Signature) -> tuple[list[tuple[Atom, np.ndarray]], MappedFile]:
        """Of a file of named arrays: views, each with the argument that it supplies."""
        assert self._file is not None
        return self._by_name(signature), self._file

    def batches(self, signature: Signature) -> list[Dataset]:
        """The whole file, cut into the smallest batches that the entry takes."""
        if self._arrays is None:
            pairs = self._paired(signature)
            whole = self._is_one_batch(signature)
            shapes = [(spec, leaf.shape if whole else None) for spec, leaf in pairs]
        else:
            shapes = [(atom, array.shape) for atom, array in self._by_name(signature)]
        for atom, shape in shapes:
            if isinstance(atom, TensorSpec) and (axis := _batch_axis(atom, signature)) is not None:
                if shape is not None and len(shape) != len(atom.axes):
                    self.read(signature, {})
                stored = read_header(self.path).count if shape is None else shape[axis]
                size = atom.axes[axis][1].constant or 1
                starts = range(0, min(stored, MAX_BATCHES * size) - size + 1, size)
                return [self._window(start, size) for start in starts]
        message = f"no argument in {self.path} has an axis named `{BATCH}` to take samples from"
        raise error("E7001", message)

    def _window(self, start: int, samples: int) -> Dataset:
        window = copy.copy(self)
        window._start, window._samples = start, samples
        return window

    def _last_formal(self, signature: Signature) -> Formal:
        if not signature.formals:
            raise error("E7001", f"`{signature.entry}` takes no argument for {self.path} to fill")
        return signature.formals[-1]

    def _by_name(self, signature: Signature) -> list[tuple[Atom, np.ndarray]]:
        assert self._arrays is not None
        last = atoms(self._last_formal(signature).spec)
        wanted = {atom.name: atom for formal in signature.formals for atom in atoms(formal.spec)}
        trees = [pair for f in signature.formals if is_tree(f.spec) for pair in paths(f.spec)]
        uses = Counter(path for path, _ in trees)
        known = {path: atom for path, atom in trees if uses[path] == 1} | wanted
        if UNNAMED in self._arrays or (list(self._arrays) == [RESULT] and RESULT not in known):
            # Hyperparameters with defaults usually come last, and no file is meant for them.
            tensors = next(
                (leaves(f.spec) for f in signature.formals[::-1] if leaves(f.spec)), last
            )
            if len(tensors) != 1:
                message = f"{self.path} holds one tensor, and the last argument has {len(tensors)}"
                raise error(
                    "E9005", message, help="name the tensors in a .npz or .safetensors file"
                )
            return [(tensors[0], array) for array in self._arrays.values()]
        found = {known[name].name: array for name, array in self._arrays.items() if name in known}
        extra = [name for name in self._arrays if name not in known]
        if len(found) + len(extra) < len(self._arrays):
            raise error("E9005", f"{self.path} holds a leaf under both its path and its full name")
        groups = [[atom.name for atom in atoms(formal.spec)] for formal in signature.formals]
        begun = [names for names in groups if found.keys() & names] or groups[-1:] * (not extra)
        if (missing := [name for names in begun for name in names if name not in found]) or extra:
            raise naming_error("E9005", self.path, wanted, missing, extra)
        return [(atom, found[name]) for name, atom in wanted.items() if name in found]

    def _selected(
        self, signature: Signature, arrays: Sequence[tuple[Atom, np.ndarray]]
    ) -> list[tuple[Atom, np.ndarray]]:
        axes = [_batch_axis(atom, signature) for atom, _ in arrays]
        if all(axis is None for axis in axes):
            message = f"no argument in {self.path} has an axis named `{BATCH}` to take samples from"
            raise error("E7001", message)
        selected = []
        for (atom, array), axis in zip(arrays, axes):
            if axis is not None and axis < array.ndim:
                picked = slice(self._start, self._start + self._count(array.shape[axis]))
                array = array[(slice(None),) * axis + (picked,)]
            selected.append((atom, array))
        return selected

    def _count(self, stored: int) -> int:
        count = stored - self._start
        if (count := count if self._samples is None else min(count, self._samples)) <= 0:
            message = f"no sample of {self.path} is selected: it has {stored}"
            wanted = f"the first wanted is number {self._start}"
            raise error(
                "E9003", f"{message}, and {'0 are wanted' if self._samples == 0 else wanted}"
            )
        return count

    def _paired(self, signature: Signature) -> list[tuple[TensorSpec, Leaf]]:
        header, formal = read_header(self.path), self._last_formal(signature)
        if isinstance(header.type, Params):
            message = f"{self.path} holds `{header.type}`, not samples"
            raise error("E9001", message, help="give it with --weights")
        for atom in atoms(formal.spec):
            if _batch_axis(atom, signature) is None:
                message = f"`{atom.name}`, in the last argument of `{signature.entry}`, has no axis"
                raise error("E7001", f"{message} named `{BATCH}` to stack samples along")
        if not _same_structure(header.type, formal.spec):
            wanted = ", ".join(describe(spec, {}) for spec in leaves(formal.spec))
            message = f"{self.path} holds samples of `{header.text}`, and `{formal.name}` takes"
            raise error("E9005", f"{message} batches of {wanted}")
        return list(zip(leaves(formal.spec), leaves_of(header.type)))

    def _is_one_batch(self, signature: Signature) -> bool:
        """Whether the one sample is a whole batch, as `run --out` saves it."""
        return read_header(self.path).count == 1 and all(
            BATCH in leaf.names
            and (len(leaf.shape) == len(spec.axes) or has_prefix(spec, signature))
            for spec, leaf in self._paired(signature)
        )

    def _stacked(
        self, signature: Signature, pairs: list[tuple[TensorSpec, Leaf]], dims: Mapping[str, int]
    ) -> Bound:
        header = read_header(self.path)
        count = self._count(header.count)
        axes = [_batch_axis(spec, signature) or 0 for spec, _ in pairs]
        dims = solve([(spec.axes[axis][1], count) for (spec, _), axis in zip(pairs, axes)], dims)
        arrays: list[tuple[Atom, np.ndarray]] = []
        for (spec, leaf), axis, batch in zip(pairs, axes, read_samples(header, self._start, count)):
            lengths = [length.substitute(dims) for _, length in spec.axes]
            if (size := lengths.pop(axis)).constant != count:
                message = f"the `{BATCH}` axis of `{spec.name}` has the length {size}"
                message += f", and {count} samples of {self.path} are selected"
                raise error("E7001", message, help="choose their number with --samples")
            batch = batch.reshape(count, *_regrouped(leaf, lengths))
            arrays.append((spec, np.moveaxis(batch, 0, min(axis, batch.ndim - 1))))
        return bind_arrays(self.path, arrays, dims)


def _batch_axis(atom: Atom, signature: Signature) -> int | None:
    if not isinstance(atom, TensorSpec):
        return None
    names = [name for name, _ in atom.axes]
    return names.index(BATCH) if BATCH in names else 0 if has_prefix(atom, signature) else None


def _same_structure(sample: SampleType, spec: Spec) -> bool:
    if isinstance(sample, tuple):
        items = spec.items if isinstance(spec, TupleSpec) else None
        return (
            items is not None
            and len(items) == len(sample)
            and all(map(_same_structure, sample, items))
        )
    if not (isinstance(sample, Leaf) and isinstance(spec, TensorSpec)):
        return False
    return (sample.kind == "real") == (spec.kind == "real")


def _regrouped(leaf: Leaf, lengths: list[Dim]) -> tuple[int, ...]:
    """A sample of another rank takes the argument's shape, if it has as many elements."""
    if len(lengths) == len(leaf.shape) or sum(bool(length.terms) for length in lengths) > 1:
        return leaf.shape
    dims = solve([(math.prod(lengths, start=ONE), leaf.size)], {})
    shape = [length.substitute(dims).constant for length in lengths]
    known = tuple(n for n in shape if n is not None and n >= 0)
    return known if len(known) == len(shape) and math.prod(known) == leaf.size else leaf.shape
