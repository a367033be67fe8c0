"""The simulator's bits, fast enough to measure a budget in: compiled, and batched.

Each job runs on a row for every position of one sequence. So a matrix is read once, and the cache
keeps every position in place of a ring. The program must be one that the simulator runs unfaulted.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from presk.engine import arithmetic as fp
from presk.engine import layout, tables
from presk.engine.emulation.kernels import TOGETHER, kernels
from presk.engine.folder import Folder
from presk.engine.layout import GROUP, TILE
from presk.engine.simulator import Cause, Fault
from presk.engine.tables import LANES, LINE, Job, MapFn, MatvecFn, Op, ReduceFn, Table, beats
from presk.runtime.cpu import resolve_cpu

_PRODUCT_ROWS = 64
"""Their activations stay in a core's own cache while a matrix passes."""


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


class Emulator:
    def __init__(self, folder: Folder, threads: int = 1) -> None:
        self.program, self._folder, self._threads = folder.program, folder, threads
        self.kernels = kernels(resolve_cpu(), folder.build.hard)
        self.jobs = tables.decode(Job, folder.tables[Table.JOBS])
        self.slots = tables.decode(tables.Slot, folder.tables[Table.SLOTS])
        self.tensors = tables.decode(tables.Tensor, folder.tables[Table.TENSORS])
        self.blocks = tables.decode(tables.Block, folder.tables[Table.BLOCKS])
        self.matrices = list(map(self._matrix, self.tensors))
        vectors = tables.decode(tables.Vector, folder.tables[Table.VECTORS])
        loads = {job for job in self.jobs if job.op == Op.LOAD}
        self.vectors = {job: self._vector(vectors[job.entry], job.n) for job in loads}

    def _matrix(self, tensor: tables.Tensor) -> tuple[np.ndarray, ...]:
        """As its kernel reads it."""
        images, size = self._folder.images, layout.group_lines(tensor)
        groups = np.empty((beats(tensor.n), size, LINE), np.uint8)
        for channel, image in enumerate(images):
            own = groups[channel :: len(images)]
            own[:] = image[tensor.line : tensor.line + len(own) * size].reshape(own.shape)
        if tensor.format == tables.TensorFormat.F32:
            return (fp.flush(groups.view("<f4")),)
        codes, scales = layout.unpack_codes(groups, tensor.format)
        pairs = np.ascontiguousarray(codes).view(np.int16).transpose(0, 1, 3, 4, 2)
        return np.ascontiguousarray(pairs), np.ascontiguousarray(scales.swapaxes(2, 3), fp.F32)

    def _vector(self, vector: tables.Vector, n: int) -> np.ndarray:
        """[position, value], with one position if it is a constant."""
        positions = np.arange(self.program.ctx if vector.stride else 1)[:, None]
        lines = vector.line + vector.stride * positions + np.arange(beats(n))
        channels, within = self.program.config.place(lines)
        data = np.empty((*lines.shape, LINE), np.uint8)
        for channel, image in enumerate(self._folder.images):
            data[channels == channel] = image[within[channels == channel]]
        return data.view("<f4").reshape(len(data), -1)[:, :n]

    def run(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """The logits, or the greedy beat's two values, after each token."""
        program, count = self.program, len(tokens)
        padded = np.pad(tokens, (0, -count % TOGETHER), "edge")
        store = np.zeros((len(padded), program.store_beats * LANES), fp.F32)
        first = LANES * program.residual.first
        store[:, first : first + program.hidden] = self._folder.embedding[padded]
        caches = [
            np.empty((2, block.heads, len(padded), block.width), fp.F32) for block in self.blocks
        ]
        cuts = np.linspace(0, len(padded) // TOGETHER, self._threads + 1).astype(int) * TOGETHER
        parts = [_Rows(self, store[i:j], i, caches) for i, j in pairwise(cuts.tolist()) if i < j]
        # Threads meet after each Append, for a row attends to those of the others.
        ends = [word + 1 for word, job in enumerate(self.jobs) if job.op == Op.APPEND]
        with ThreadPoolExecutor(len(parts)) as pool:
            for words in pairwise([0, *ends, len(self.jobs)]):
                list(pool.map(_Rows.run, parts, [range(*words)] * len(parts)))
        first = LANES * program.logits.first
        return store[:count, first : first + (2 if program.greedy else program.vocab)]


class _Rows:
    """Some positions in a row, each with a store of its own."""

    def __init__(
        self, emulator: Emulator, store: np.ndarray, first: int, caches: list[np.ndarray]
    ) -> None:
        self._emulator, self._store, self._first, self._caches = emulator, store, first, caches
        self._kernels, self._shape = emulator.kernels, (len(store), store.strides[0])

    def run(self, words: range) -> None:
        ops = (self._load, self._matvec, self._map, self._reduce, self._append, self._attend)
        for word in words:
            job = self._emulator.jobs[word]
            try:
                ops[job.op - Op.LOAD](job)
            except Fault as fault:
                fault.word = word
                raise

    def _values(self, operand: int, count: int) -> np.ndarray:
        slot, offset = divmod(operand, tables.OFFSETS)
        first = LANES * (self._emulator.slots[slot].first + offset)
        return self._store[:, first : first + count]

    def _at(self, operand: int) -> int:
        return _address(self._values(operand, 1))

    def _write(self, job: Job, values: np.ndarray) -> None:
        whole = self._values(job.dst, LANES * beats(count := values.shape[1]))
        whole[:, :count], whole[:, count:] = values, 0

    def _load(self, job: Job) -> None:
        table = self._emulator.vectors[job]
        positions = np.minimum(self._first + np.arange(len(self._store)), len(table) - 1)
        self._write(job, table if len(table) == 1 else table[positions])

    def _matvec(self, job: Job) -> None:
        tensor, matrix = self._emulator.tensors[job.entry], self._emulator.matrices[job.entry]
        x, tiles = fp.padded(self._values(job.a, tensor.k), TILE), layout.tiles(tensor.k)
        y = self._values(job.dst, 1)
        if job.fn == MatvecFn.GREEDY:
            y = np.zeros((len(x), LANES * beats(tensor.n)), fp.F32)
        is_float = tensor.format == tables.TensorFormat.F32
        kernel = self._kernels["float_product" if is_float else "integer_product"]
        inputs = [fp.flush(x)] if is_float else self._quantized(x)
        for first in range(0, len(x), _PRODUCT_ROWS):
            rows = min(_PRODUCT_ROWS, len(x) - first)
            result = rows, y.strides[0], _address(y[first:]), tensor.n, job.fn == MatvecFn.ADD
            kernel(*result, tiles, *map(_address, (*matrix, *(each[first:] for each in inputs))))
        if job.fn == MatvecFn.GREEDY:
            self._write(job, np.stack([fp.greedy_beat(row[: tensor.n]) for row in y]))

    def _quantized(self, x: np.ndarray) -> list[np.ndarray]:
        codes, steps = np.empty(x.shape, np.int16), np.empty((len(x), x.shape[1] // GROUP), fp.F32)
        finer = 8 * bool(self._emulator.program.knobs & tables.TWO_WORDS)
        largest = self._kernels["quantize"](*steps.shape, *map(_address, (x, codes, steps)), finer)
        if largest >= fp.INFINITY:
            raise Fault(Cause.NOT_FINITE, "a value to quantize is not finite")
        return [codes, steps]

    def _map(self, job: Job) -> None:
        if job.fn in (MapFn.COPY, MapFn.SWAP):
            order = np.arange(job.n) ^ (job.period if job.fn == MapFn.SWAP else 0)
            return self._write(job, self._values(job.a, job.n).take(order, axis=1))
        imm = np.full(LANES, job.imm, np.uint32)
        second = _address(imm), 0, 1, True
        if len(job.operands) == 3:
            second = self._at(job.b), self._shape[1], beats(job.period), job.period == 1
        kernel = self._kernels[f"map_{job.fn}"]
        kernel(*self._shape, self._at(job.dst), self._at(job.a), job.n, *second)

    def _reduce(self, job: Job) -> None:
        if job.fn == ReduceFn.GREEDY:
            return self._write(job, np.stack(list(map(fp.greedy_beat, self._values(job.a, job.n)))))
        kernel, second = self._kernels[f"reduce_{job.fn}"], self._at(job.operands[-1])
        kernel(*self._shape, self._at(job.dst), self._at(job.a), job.n, second)

    def _append(self, job: Job) -> None:
        block, rows = self._emulator.blocks[job.entry], len(self._store)
        for cache, operand in zip(self._caches[job.entry], (job.a, job.b)):
            new = self._values(operand, block.heads * block.width)
            new = fp.narrow(new) if block.format == tables.CacheFormat.F16 else fp.flush(new)
            cache[:, self._first : self._first + rows] = new.reshape(
                rows, block.heads, -1
            ).swapaxes(0, 1)

    def _attend(self, job: Job) -> None:
        block, cache = self._emulator.blocks[job.entry], self._caches[job.entry]
        scores, size = np.zeros(cache.shape[2] + LANES, fp.F32), beats(block.width)
        for head in range(job.n):
            keys, values = map(_address, cache[:, head // (job.n // block.heads)])
            dst, queries = (self._at(operand + head * size) for operand in (job.dst, job.a))
            where = dst, queries, self._first, size, block.window, keys, values
            self._kernels["attend"](*self._shape, *where, job.imm, _address(scores))
