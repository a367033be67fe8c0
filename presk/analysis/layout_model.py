"""The layout model: counts what a product does under one blocking, from its lengths alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from presk.analysis.blocking import LINE, Axes, Blocking, Geometry, square_side
from presk.numerics.pipeline import CHAIN
from presk.numerics.profiles import COSTS, Profile

_PAGE, _WAYS = 4096, 8
_PAGES = 55, 140
"""Between these, a loop's pages cease to fit in the first table of addresses."""
_CROWDED = (0.6, 1.3), (0.3, 2.0), (0.1, 2.0)
"""For each cache, the shares of its size between which data cease to stay in it."""
_IN_FLIGHT = 10
"""Independent multiply-adds that keep a core busy."""
_FREE_LOADS = 0.6
"""For each multiply-add."""
_HEAD = 24
"""Lines of a run of memory that are fetched before the CPU sees the next ones coming."""
_LATE = 0.03
"""The share of a task by which one worker ends after the others."""

Box = Mapping[str, float]
"""How much of each axis a loop covers; of an axis that it lacks, one index."""


class _Touched(NamedTuple):
    lines: float
    runs: float
    pages: float
    elements: float
    crowding: float
    """How many times too few of a cache's sets the lines fall in."""


def _pieces(length: int, tile: int) -> list[tuple[int, int]]:
    """Sizes, each with how often it occurs."""
    return [(tile, length // tile), *[(length % tile, 1)] * bool(length % tile)]


def longest_share(cuts: Iterable[tuple[int, int]], workers: int) -> tuple[float, int]:
    """Of the busiest worker, and the number of tasks. Each cut is a length and its tile."""
    shares = [_pieces(length, min(tile, length)) for length, tile in cuts]
    tasks = math.prod(sum(n for _, n in axis) for axis in shares)
    whole = math.prod(sum(size * n for size, n in axis) for axis in shares)
    if tasks > 16 * workers:
        return 1 / workers + math.prod(axis[0][0] for axis in shares) / whole / 2, tasks
    busy = [0.0] * min(workers, tasks)
    for each in itertools.product(*([s for s, n in axis for _ in range(n)] for axis in shares)):
        busy[busy.index(min(busy))] += math.prod(each) / whole
    return max(busy), tasks


def _ramp(amount: float, low: float, high: float) -> float:
    return 0 if amount <= low else 1 if amount >= high else (amount - low) / (high - low)


def _first(count: float, axes: Axes, box: Box) -> dict[str, float]:
    """The part of `box` that `count` neighbouring points of these axes cover."""
    found = {}
    for axis in reversed(axes):
        found[axis], count = min(box[axis], count), max(count / box[axis], 1)
    return found


class _Count:
    """The events of all workers together."""

    def __init__(self, shape: Geometry, how: Blocking, profile: Profile) -> None:
        self._shape, self._how, self._profile = shape, how, profile
        lengths, item = shape.lengths, shape.item
        self.found = dict.fromkeys(COSTS, 0.0)
        self.tiles = {v: min(how.tiles.get(v, n), n) for v, n in lengths.items()}
        self._task = {v: n / -(-n // self.tiles[v]) for v, n in lengths.items()}
        self._cut = [v for v in shape.result if self.tiles[v] < lengths[v]]
        self._terms, self._batch = shape.count(shape.summed), shape.count(shape.batch)
        self._depths = -(-self._terms // how.depth)
        self._depth, self._wide = self._terms / self._depths, how.vectors * how.lanes
        self._chunk = self._task | _first(self._depth, shape.summed, lengths)
        self._matrix = self._chunk | dict.fromkeys(shape.batch, 1.0)
        self._blocks, self._row_tasks = self._covering(shape.rows, how.tall)
        self._panels, self._column_tasks = self._covering(shape.columns, self._wide)
        self._visits = self._batch * self._blocks * self._panels
        self._height, self._width, self._together = (
            math.prod(self._task[v] for v in x) for x in (shape.rows, shape.columns, shape.batch)
        )
        self._left_kind, self._right_kind = (
            shape.copy_kind(is_left, self.tiles, how.depth) for is_left in (True, False)
        )
        self._left_kind = "copy" if how.in_panels else self._left_kind

        def copied(kind: str, order: Axes, side: float) -> float:
            is_together = kind == "turn" and order[-1] in shape.batch
            return side * self._depth * item * (self._together if is_together else 1)

        self._left_bytes = left = self._bytes(shape.left, self._matrix)
        self._right_bytes = copied(self._right_kind, shape.right, self._width)
        scratch = self._right_bytes
        if how.copies_left:
            self._left_bytes = copied(self._left_kind, shape.left, self._height)
            scratch += self._left_bytes
        self._sums_bytes = self._height * self._width * item
        self._work = scratch + self._sums_bytes + left + self._bytes(shape.right, self._matrix)
        size = sum(map(shape.count, (shape.left, shape.right, shape.result))) * item
        self._cold = self._missing(1, size / profile.workers + scratch)
        self._in_memory = self._missing(2, size)

    def _covering(self, axes: Axes, step: int) -> tuple[int, int]:
        """The steps that cover these axes, task by task, and the number of those tasks."""
        steps = tasks = 0
        for each in itertools.product(
            *(_pieces(self._shape.lengths[v], self.tiles[v]) for v in axes)
        ):
            times = math.prod(n for _, n in each)
            steps, tasks = steps + times * -(-math.prod(n for n, _ in each) // step), tasks + times
        return steps, tasks

    def _missing(self, cache: int, size: float) -> float:
        """The share of `size` bytes that do not stay in a cache, numbered from 0."""
        return _ramp(size / self._profile.caches[cache], *_CROWDED[cache])

    def _touched(self, order: Axes, box: Box) -> _Touched:
        item, lengths = self._shape.item, self._shape.lengths
        runs = stretches = elements = crowding = 1.0
        run = stretch = stride = item
        for axis in reversed(order):
            count = box.get(axis, 1)
            if runs == 1 and stride - run < LINE:
                run += (count - 1) * stride
            else:
                if count > _WAYS:
                    crowding = max(crowding, math.gcd(stride, _PAGE) / max(run, LINE))
                runs *= count
            if stretches == 1 and stride - stretch < _PAGE:
                stretch += (count - 1) * stride
            else:
                stretches *= count
            stride, elements = stride * lengths[axis], elements * count
        lines, pages = runs * (1 + (run - item) / LINE), stretches * (1 + (stretch - item) / _PAGE)
        return _Touched(lines, runs, pages, elements, crowding)

    def _bytes(self, order: Axes, box: Box) -> float:
        return self._touched(order, box).lines * LINE

    def _stream(self, event: str, order: Axes, passes: int, box: Box) -> None:
        """Passes over a tensor. It comes from afar unless the tasks between have left it near."""
        shape, touched = self._shape, self._touched(order, box)
        shared = [v for v in self._cut if v not in order]
        first, again = min(self._profile.workers, passes) if shared[:1] == self._cut[:1] else 1, 0
        if shared:
            outer = shape.result[: shape.result.index(shared[-1]) + 1]
            between = {**shape.lengths, **{v: self._task[v] for v in outer}}
            sizes = (self._bytes(x, between) for x in (shape.left, shape.right, shape.result))
            again = self._missing(1, sum(sizes) + self._right_bytes)
        boxes = shape.count(order) / touched.elements
        head = min(touched.lines, touched.runs * _HEAD)
        self.found[event] += boxes * head * (first * self._cold + (passes - first) * again)
        self.found["memory"] += boxes * (touched.lines + head / 2) * self._in_memory

    def arithmetic(self) -> None:
        shape, how, found = self._shape, self._how, self.found
        held, steps = how.tall * how.vectors, self._visits * self._terms
        found["multiply"] = steps * held
        found["load"] = steps * max(how.tall + how.vectors - held * _FREE_LOADS, 0)
        found["wait"] = steps * max(_IN_FLIGHT - held, 0)
        found["total"] = self._visits * -(-self._terms // CHAIN) * held
        if how.copies_left:
            return
        found["tile"] = self._visits * self._depths * how.tall * max(len(shape.rows) - 1, 0)
        found["spill"] = steps * max(how.tall - 6, 0)
        found["divide"] = steps * shape.has_uneven_terms

    def factors(self) -> None:
        shape, how = self._shape, self._how
        box = self._chunk if self._missing(1, self._work * self._together) < 0.5 else self._matrix
        if how.packed:
            self._stream("run", shape.right, self._row_tasks, shape.lengths)
        else:
            self._copy(False, self._panels * self._wide, self._row_tasks, box)
        if how.copies_left:
            self._copy(True, self._blocks * how.tall, self._column_tasks, box)
        else:
            is_along = shape.left[-1:] and shape.left[-1] in shape.summed
            self._stream("run" if is_along else "stride", shape.left, self._column_tasks, box)

    def _copy(self, is_left: bool, padded: int, passes: int, box: Box) -> None:
        shape, found, side = self._shape, self.found, square_side(self._shape.item)
        order, flat = (shape.left, shape.rows) if is_left else (shape.right, shape.columns)
        kind = self._left_kind if is_left else self._right_kind
        stored, read = self._batch * passes * self._terms * padded, shape.count(order) * passes
        run = shape.run(order, flat if kind == "copy" else shape.summed, self._chunk)
        at_once = self._matrix
        if kind in ("copy", "along"):
            found["copy"] += read / run * math.ceil(run / side)
            found["row"] += read / run
        else:
            at_once = at_once | _first(side, flat, self._task)
            if kind == "turn":
                run = at_once[order[-1]] = self._chunk[order[-1]]
            squares = stored / side / run * math.ceil(run / side)
            found["scalar" if kind == "scalar" else "transpose"] += (
                stored if kind == "scalar" else squares
            )
        touched, size = self._touched(order, at_once), self._right_bytes
        size, lines = self._left_bytes if is_left else size, stored * shape.item / LINE
        found["fetch"] += read / touched.elements * touched.lines
        found["page"] += read / touched.elements * touched.pages
        found["stage"] += lines * self._missing(0, 2 * size)
        found["l3"] += lines * self._missing(1, self._work / 2)
        event = "run" if kind in ("copy", "along") else "stride"
        self._stream(event, order, passes, self._chunk if kind == "turn" else box)

    def _in_place(self) -> tuple[float, float]:
        """The lines and pages of the left factor that a register tile reads."""
        shape, found, visits = self._shape, self.found, self._visits * self._depths
        box = self._matrix | _first(self._how.tall, shape.rows, self._task)
        whole = self._touched(shape.left, box)
        crowded, spread = (self._missing(1, whole.lines * LINE * n) for n in (whole.crowding, 1))
        found["conflict"] = visits * whole.lines * (crowded - spread)
        if shape.left and shape.left[-1] in shape.summed[:-1]:
            # It comes back to a line only after all the later summed axes.
            outer = shape.summed[: shape.summed.index(shape.left[-1]) + 1]
            sweep = self._touched(shape.left, box | dict.fromkeys(outer, 1.0))
            between = sweep.lines * LINE + sweep.elements / self._how.tall * self._wide * shape.item
            sweeps = visits * whole.elements / sweep.elements
            found["refetch"] = sweeps * sweep.lines * self._missing(0, between * sweep.crowding)
            found["page"] += sweeps * sweep.pages * _ramp(sweep.pages, *_PAGES)
        return whole.lines, whole.pages

    def register_tiles(self) -> None:
        """The lines and the pages that they do not find near."""
        how, depth, item = self._how, self._depth, self._shape.item

        def strip(side: int, whole: float, is_dense: bool) -> tuple[float, float]:
            if is_dense or how.in_panels or whole <= side:
                return depth * side * item / LINE, depth * side * item / _PAGE
            return depth * (1 + (side - 1) * item / LINE), depth * min(whole * item / _PAGE, 1)

        left, pages = strip(how.tall, self._height, self._left_kind == "along")
        if not how.copies_left:
            left, pages = self._in_place()
        right, right_pages = strip(self._wide, self._width, False)
        evicted, pages = self._missing(0, (left + right) * LINE), pages + right_pages
        own = min(self._left_bytes / LINE * self._row_tasks / self._blocks / left, 1)
        if how.columns_first:
            missed = self._missing(0, self._left_bytes + right * LINE) * max(evicted, own)
            again = left * own * (1 - self._column_tasks / self._panels)
            far = 2 * again * self._missing(1, 2 * (self._left_bytes + right * LINE))
            far += right * self._missing(1, 2 * (left + right) * LINE)
        else:
            fresh = self._missing(0, self._left_bytes + self._right_bytes) * self._column_tasks
            passing = self._missing(0, self._right_bytes + left * LINE)
            missed = max(evicted, fresh / self._panels) * max(passing, own)
            far = right * self._missing(1, 2 * (self._right_bytes + left * LINE))
        visits = self._visits * self._depths
        self.found["l2"], self.found["reload"] = visits * left * missed, visits * far
        self.found["page"] += visits * pages * _ramp(pages, *_PAGES)

    def results(self) -> None:
        shape, how, found, side = self._shape, self._how, self.found, square_side(self._shape.item)
        count, run = shape.count(shape.result), shape.run(shape.result, shape.columns, self.tiles)
        width = math.prod(self.tiles[v] for v in shape.columns)
        is_direct = not how.in_panels and run == width >= self._wide
        lines = count * shape.item / LINE
        if run > 1:
            rest, step = run % self._wide if is_direct else run, min(side, 2 ** int(math.log2(run)))
            found["write"] = count / run * math.ceil(rest / step)
            found["row"] += count / run * bool(rest)
        else:
            touched = self._touched(shape.result, self._task)
            run = touched.elements / touched.runs
            step = 1 if how.in_panels else min(side, 2 ** int(math.log2(max(run, 1))))
            found["gather"] = count / run * math.ceil(run / step)
        self._stream("store" if is_direct else "drain", shape.result, 1, self._task)
        if how.columns_first and width > self._wide:
            far = self._cold if is_direct else self._missing(1, self._sums_bytes * self._together)
            found["leap"] = self._visits * how.tall * far
        revisited = self._missing(0, self._sums_bytes + self._right_bytes)
        found["stage"] += lines * (self._depths - 1) * revisited
        sums = self._sums_bytes * self._together + self._left_bytes + self._right_bytes
        found["l3"] += lines * self._missing(1, sums / 2) * (not is_direct)
        if self._cut and self._profile.workers > 1:
            # Where two workers write neighbouring runs, each fetches the other's lines.
            borders = shape.count(shape.result[: shape.result.index(self._cut[0])])
            event = "contend" if is_direct and not how.columns_first else "scatter"
            found[event] = min(lines / 2, borders * _HEAD) * (borders > 1)


def events(shape: Geometry, how: Blocking, profile: Profile) -> dict[str, float]:
    """How often the busiest worker meets each of `presk.numerics.profiles.COSTS`."""
    count = _Count(shape, how, profile)
    count.arithmetic()
    count.factors()
    count.register_tiles()
    count.results()
    cuts = ((shape.lengths[v], count.tiles[v]) for v in shape.result)
    share, tasks = longest_share(cuts, profile.workers)
    is_shared = tasks > 1 and profile.workers > 1
    share += _LATE / tasks * is_shared
    found = {name: n * share for name, n in (count.found | {"task": tasks}).items()}
    return found | {"launch": 1, "spawn": float(is_shared)}
