"""Lowers a group to a kernel, each task of which is one tile."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

from xdsl.ir import Block, SSAValue

from presk.analysis.nests import Nest, Product, factor_sources
from presk.analysis.overwriting import patches, reads_in_step
from presk.dialects.core.index_form import Index, Piece, Position, Read, variables
from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.kernel.instructions import INDEX
from presk.dialects.kernel.program import FunctionOp, LaunchOp
from presk.dialects.kernel.types import value_type
from presk.dialects.realize import GroupOp, QuantizeOp, RoundOp, format_of
from presk.dialects.syntax import origin_of
from presk.numerics.buffers import SCRATCH_ALIGNMENT, Buffer, Launch
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter, remove_unused
from presk.passes.realize_to_kernel.grouped import GroupedPlace
from presk.passes.realize_to_kernel.host import Host, Stored, stored_shape
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.limits import find_limits, tile_axis
from presk.passes.realize_to_kernel.loops import Range, each_point
from presk.passes.realize_to_kernel.nests import lower_check, lower_piece
from presk.passes.realize_to_kernel.nodes import describe
from presk.passes.realize_to_kernel.patches import write_patches
from presk.passes.realize_to_kernel.places import NibblePlace, Place, strides_of
from presk.passes.realize_to_kernel.points import Point, Surroundings
from presk.passes.realize_to_kernel.products import lower_product, scheduled_product
from presk.passes.realize_to_kernel.products.task import Task
from presk.passes.realize_to_kernel.quantizer import quantize_rows
from presk.support.diagnostics import UsageError
from presk.support.dims import Dim

_LIMIT_STEP = 16
"""Limits are rounded up to whole vectors, which are faster than masked ones."""


class GroupKernel:
    def __init__(self, host: Host, group: GroupOp) -> None:
        self._host, self._group = host, group
        self._nests = [host.flow.nests[op] for op in group.nests]
        self._outputs = dict(zip(yielded(group.block), group.results))
        self._block = Block(arg_types=[value_type(*INDEX)] * 2)
        self._arguments: dict[SSAValue, SSAValue] = {}
        self._emit = Emitter(self._block, lambda name: self._argument(host.dim(name)))
        self._places: dict[Hashable, Place] = {}
        self._limits, self._rests = find_limits(self._nests, self._outputs)
        self._ends: dict[Index, Int] = {}
        first = self._nests[0]
        self._axes = [first.domain[label] for label in first.op.schedule.data.tiled]
        is_alone = len(self._nests) == len(group.results) == 1
        self._older = host.overwritten.get(group.results[0]) if is_alone else None
        self._patches = self._older and patches(first.pieces[0], self._older)

    def lower(self) -> FunctionOp:
        """Makes the kernel, and launches it in the host."""
        nodes = []
        for nest in self._nests:
            if not nest.op.schedule.data.width:
                raise UsageError(
                    "a nest has no schedule: run realize-fuse and realize-layout first"
                )
            first = len(self._block.args)
            with self._emit.fence():
                self._lower(nest)
            if node := describe(self._host.flow, nest, first, self._places):
                nodes.append(node)
        remove_unused(self._block)
        name, emit = self._host.name_kernel(self._group.kind.data), self._host.emit
        tasks = emit.index(Int.product(self._tile_counts(emit)))
        emit.effect(LaunchOp.make(self._description(name), [tasks, *self._arguments], nodes))
        return FunctionOp.make(name, self._block)

    def _argument(self, value: SSAValue) -> SSAValue:
        if value not in self._arguments:
            self._arguments[value] = self._block.insert_arg(value.type, len(self._block.args))
        return self._arguments[value]

    # Tiles

    def _tile_sizes(self, emit: Emitter) -> list[Int]:
        tiles = (0,) * len(self._axes) if self._patches else self._group.tiles.data
        sizes = list(map(Int.of, tiles))
        for axis in (axis for axis, tile in enumerate(tiles) if tile < 0):
            fitting = emit.quotient(sizes[axis + 1], emit.dim(self._axes[axis + 1]))
            sizes[axis] = emit.most(emit.least(fitting, -tiles[axis]), 1)
        for axis, matrices in self._looked_up.items():
            # Rows that may all have their own matrix gain nothing from sharing a task.
            surplus = emit.dim(self._axes[axis]) - emit.dim(matrices)
            sizes[axis] = emit.least(emit.most(surplus, 0) * tiles[axis] + 1, tiles[axis])
        return sizes

    @cached_property
    def _looked_up(self) -> dict[int, Dim]:
        """The cut axes along which rows look up a matrix, with the number of matrices."""
        found = {}
        for nest in self._nests:
            schedule = nest.op.schedule.data
            product = scheduled_product(nest)
            if product and product.runs and product.matrices and product.runs in schedule.tiled:
                found[schedule.tiled.index(product.runs)] = product.matrices
        return {axis: count for axis, count in found.items() if self._group.tiles.data[axis] > 1}

    def _tile_counts(self, emit: Emitter) -> list[Int]:
        return [
            emit.least(length, 1) if tile == 0 else emit.quotient(length + tile - 1, tile)
            for length, tile in zip(map(emit.dim, self._axes), self._tile_sizes(emit))
        ]

    @cached_property
    def _tile(self) -> list[Range]:
        emit, ranges = self._emit, []
        numbers = emit.unflatten(Int.of(self._block.args[0]), self._tile_counts(emit))
        for number, extent, tile in zip(numbers, self._axes, self._tile_sizes(emit)):
            length = emit.dim(extent)
            if tile == 0:
                ranges.append(Range(NOUGHT, length))
            elif tile.constant and length.is_multiple(tile.constant):
                ranges.append(Range(number * tile, tile))
            else:
                ranges.append(Range(number * tile, emit.least(length - number * tile, tile)))
        return ranges

    def _ranges(self, point: Point, nest: Nest, piece: Piece) -> dict[str, Range]:
        emit, ranges = self._emit, {}
        for variable, extent in piece.domain.items():
            length = emit.dim(extent)
            if (end := self._limits[nest].get(variable)) is not None:
                length = emit.least(self._furthest(point, end), length)
            ranges[variable] = Range(NOUGHT, length)
        return ranges | dict(zip(nest.op.schedule.data.tiled, self._tile))

    def _furthest(self, point: Point, end: Index) -> Int:
        if end not in self._ends:
            emit, used = self._emit, variables(Position(end))
            ranges = {tile_axis(n): r for n, r in enumerate(self._tile) if tile_axis(n) in used}

            def further(at: Point, best: Number) -> list[Number]:
                return [best.apply("max", emit.numeric(at.coordinate(end).first))]

            (best,) = each_point(point, ranges, further, [emit.literal(0, "i64")])
            self._ends[end] = emit.covering(emit.integer(best), _LIMIT_STEP) * _LIMIT_STEP
        return self._ends[end]

    # Memory

    def _place(self, value: Hashable) -> Place:
        if value not in self._places:
            assert isinstance(value, SSAValue)
            self._places[value] = self._reach(self._host.stored[value])
        return self._places[value]

    def _reach(self, stored: Stored) -> Place:
        lengths = [self._emit.dim(length) for length in stored.shape]
        pointer = self._argument(stored.pointer)
        scales = stored.scales and self._reach(stored.scales)
        if how := stored.grouping:
            cpu, panel = self._host.cpu, stored.layout.panel
            return GroupedPlace(self._emit, pointer, lengths, how, panel, cpu)
        if stored.has_nibbles:
            start = NOUGHT if stored.start is None else Int.of(self._argument(stored.start))
            return NibblePlace(self._emit, pointer, lengths, stored.layout, start, scales)
        return Place(self._emit, pointer, stored.format, lengths, stored.layout, scales=scales)

    def _overflow_flag(self, format: str, guard: str) -> Place:
        if (format, guard) not in self._places:
            ops = (op for op in self._group.walk() if isinstance(op, RoundOp))
            origin = next(origin_of(op) for op in ops if op.guard.data == guard)
            message = f"a finite value at `{guard}` overflows {format}"
            flag = Buffer(message, "check", "mask", "i8", (), origin=origin, values=format)
            self._places[format, guard] = self._reach(self._host.declare(flag))
        return self._places[format, guard]

    def _scratch(
        self, format: str, shape: Sequence[Dim], layout: Layout, origin: Sequence[Int] = ()
    ) -> Place:
        emit, kind = self._emit, {"i8": "mask", "i32": "idx"}.get(format, "real")
        shared = self._host.declare(Buffer("", "scratch", kind, format, tuple(shape), layout))
        lengths = [emit.dim(length) for length in shape]
        _, size = strides_of(emit, lengths, layout, STORAGE_BYTES[format])
        stride = emit.covering(size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        own = emit.moved(self._argument(shared.pointer), stride * Int.of(self._block.args[1]))
        return Place(emit, own, format, lengths, layout, origin)

    def _tile_length(self, nest: Nest, variable: str | None, whole: Dim) -> tuple[Int, Dim]:
        """Where the tile starts along a variable, and the most that it covers."""
        tiled = nest.op.schedule.data.tiled
        if (
            variable
            and variable in tiled
            and (tile := self._group.tiles.data[tiled.index(variable)])
        ):
            return self._tile[tiled.index(variable)].start, Dim.of(abs(tile))
        return NOUGHT, whole

    def _own_tile(self, nest: Nest) -> Place:
        """Scratch for the nest's result. A product in panels has whole ones along its last axis."""
        tensor, schedule = tensor_of(nest.op.result), nest.op.schedule.data
        written = [*nest.written, None]
        spans = [self._tile_length(nest, v, n) for v, n in zip(written, stored_shape(tensor))]
        origin, shape, layout = [start for start, _ in spans], [n for _, n in spans], ROW_MAJOR
        if schedule.lanes and not schedule.across:
            axis, panel = nest.written.index(schedule.lanes), schedule.width
            known = shape[axis].constant
            shape[axis] += panel if known is None else -known % panel
            layout = Layout((*(n for n in range(len(shape)) if n != axis), axis))
        return self._scratch(format_of(nest.op.result), shape, layout, origin)

    # Nests

    def _lower(self, nest: Nest) -> None:
        op, memory = nest.op, (self._place, self._scratch, self._overflow_flag)
        point = Point(Surroundings(self._emit, *memory, op.pipeline.data, self._host.cpu), {})
        if isinstance(op.root, CheckOp):
            self._check(point, nest, op.root)
            return
        output = self._outputs.get(op.result)
        kept = None if output is None else self._reach(self._host.destination(output))
        if product := scheduled_product(nest):
            self._product(point, nest, product, kept)
            return
        self._places[op.result] = target = kept or self._own_tile(nest)
        first = nest.pieces[0]
        if isinstance(op.root, QuantizeOp):
            assert kept is not None, "no rule fuses a quantizer with its product"
            quantize_rows(point, op.root, first, self._ranges(point, nest, first), kept)
        elif self._older and self._patches:
            # Two slices may cross, or be the same one.
            wait = len(self._patches) > 1 or not reads_in_step(first, self._older)
            write_patches(point, first, self._patches, target, op.schedule.data.width, wait)
        else:
            self._pieces(point, nest, target)

    def _check(self, point: Point, nest: Nest, check: CheckOp) -> None:
        flag = Buffer(check.message.data, "check", "mask", "i8", (), origin=origin_of(check))
        stored, result = self._host.declare(flag), nest.op.result
        self._places[result] = self._reach(stored)
        if result in self._outputs:
            self._host.stored[self._outputs[result]] = stored
        lower_check(point, nest.pieces[0], self._places[result])

    def _pieces(self, point: Point, nest: Nest, target: Place) -> None:
        tensor, width = tensor_of(nest.op.result), nest.op.schedule.data.width
        for piece in nest.pieces:
            lower_piece(point, piece, self._ranges(point, nest, piece), tensor, target, width)
        if rest := self._rests.get(nest):
            ranges, whole = self._ranges(point, nest, nest.pieces[0]), nest.domain[rest.variable]
            done = ranges[rest.variable].count
            ranges[rest.variable] = Range(done, self._emit.dim(whole) - done)
            lower_piece(point, rest.piece, ranges, tensor, target, width)

    def _product(self, point: Point, nest: Nest, product: Product, kept: Place | None) -> None:
        """Only a copied product that is alone writes its result where that is kept."""
        piece, result, schedule = product.piece, nest.op.result, nest.op.schedule.data
        is_direct = schedule.across and len(self._nests) == 1
        self._places[result] = target = kept if kept and is_direct else self._own_tile(nest)
        ranges = self._ranges(point, nest, piece)
        most = {v: self._tile_length(nest, v, length)[1] for v, length in nest.domain.items()}
        lower_product(nest, Task(point, product, schedule, ranges, most, target))
        if kept is not None and kept is not target:
            with self._emit.fence():
                copy = replace(piece, value=Read(result, piece.write), reduction=None)
                lower_piece(point, copy, ranges, tensor_of(result), kept, min(schedule.width, 16))

    def _description(self, name: str) -> Launch:
        products = [nest for nest in self._nests if nest.kind == "contract"]
        members = [*products, *(nest for nest in self._nests if nest not in products)]
        origins = (origin_of(op) for nest in members for op in reversed(list(nest.op.block.ops)))
        work = [(Dim.of(2), *nest.pieces[0].extents.values()) for nest in products]
        sources = {source for nest in products for source in factor_sources(nest)}
        weights = [
            _weight_bytes(stored)
            for value, stored in self._host.stored.items()
            if value in sources and stored.role == "parameter"
        ]
        return Launch(
            name, tuple(dict.fromkeys(filter(None, origins))), tuple(work), tuple(weights)
        )


def _weight_bytes(stored: Stored) -> tuple[Dim, ...]:
    """As a product. Of a layer of grouped weights, the mean over the layers."""
    if stored.has_nibbles:
        return Dim.of(Fraction(1, 2)), *stored.shape
    if (how := stored.grouping) is None:
        return Dim.of(STORAGE_BYTES[stored.format]), *stored.shape
    runs, elements = how.runs([1]), math.prod(length.constant or 0 for length in stored.shape)
    total = elements // how.group * sum(count * how.group_bytes(bits) for count, bits in runs)
    return (Dim.of(total // sum(count for count, _ in runs)),)
