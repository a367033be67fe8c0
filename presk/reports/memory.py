"""Counts the bytes that an entry holds at each launch, from the buffers of its host function."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from xdsl.ir import Operation

from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import only_function
from presk.dialects.kernel.program import only_host
from presk.dialects.realize import GroupOp
from presk.dialects.syntax import origin_of
from presk.driver.compilation import Compilation
from presk.export.c.calls import placed
from presk.numerics.buffers import SCRATCH_ALIGNMENT, Buffer
from presk.passes.kernel.lifetimes import launches_using, live_buffers
from presk.reports.calls import Calls, Path, is_adjoint, is_update
from presk.reports.words import shown_path
from presk.runtime import arena
from presk.support import training
from presk.support.spans import Origin

_STEP_REPORTS = 3
"""The results of a step that come before those which take the memory of its arguments."""
_MOMENTS = tuple(f"{name}." for name in (training.FIRST_MOMENTS, training.SECOND_MOMENTS))


@dataclass(frozen=True)
class Held:
    """A temporary or a result, live from the launch `first` to `last`."""

    buffer: Buffer
    first: int
    last: int
    path: Path


def groups_of(realized: Operation) -> list[GroupOp]:
    """In the order of their launches."""
    return [op for op in realized.walk() if isinstance(op, GroupOp)]


def main_origin(group: GroupOp) -> Origin | None:
    """That of its first contraction, or else of its last op."""
    roots = [nest.root for nest in group.nests]
    return origin_of(next((op for op in roots if isinstance(op, ContractOp)), roots[-1]))


def _is_forward(origin: Origin | None) -> bool:
    return not is_adjoint(origin) and not is_update(origin)


def stored_type(buffer: Buffer) -> str:
    """`f32`, `e4m3fn` or `int4`; `int` for a mixture of widths."""
    name = buffer.values.partition("/")[0] or buffer.format
    return "int" if name.startswith("int") and "x" in name else name


class Lifetimes:
    """What needs no dimensions."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.calls = compilation, Calls(compilation.flat)
        self.host, self.groups = only_host(compilation.kernel), groups_of(compilation.realize)
        self.buffers, self.launches = live_buffers(self.host), len(self.host.launches)
        self.given = [b for b in self.buffers if b.role in ("parameter", "input", "state")]
        names = {leaf.name for leaf in compilation.signature.arguments if leaf.initializer}
        self.parameters = [
            buffer
            for buffer in self.given
            if (buffer.role == "parameter" or buffer.name in names)
            and not buffer.name.startswith(_MOMENTS)
        ]
        is_step = compilation.options.entry == training.STEP
        last = max(self.launches - 1, 0)
        self.held = [
            Held(b, min(b.lifetime or [0]), max(b.lifetime or [last]), self.calls.path(b.maker))
            for b in self.buffers
            if b.role == "temporary"
            or (b.role == "result" and not (is_step and int(b.name) >= _STEP_REPORTS))
        ]

    def place_of(self, launch: int) -> dict[str, Any]:
        origin = main_origin(self.groups[launch]) if launch < len(self.groups) else None
        if origin is None:
            return {"site": "", "call": "", "line": ""}
        line = f"{shown_path(origin.span.file)}:{origin.span.line}"
        return {"site": origin.site, "call": "/".join(self.calls.path(origin)), "line": line}


class Count(Lifetimes):
    """Workers' scratch is no part of the peak, which so holds for any number of threads."""

    def __init__(self, compilation: Compilation, dims: Mapping[str, int], threads: int) -> None:
        super().__init__(compilation)
        self.dims, self.threads = dims, threads
        self.sizes = [each.buffer.size(dims) for each in self.held]
        self.inputs = self.bytes(self.given)
        self.live = self.curve(zip(self.held, self.sizes))
        self.peak = max(self.live)
        self.at = self.live.index(self.peak)
        pairs = zip(self.held, self.sizes)
        self.at_peak = [(each, n) for each, n in pairs if each.first <= self.at <= each.last]

    def bytes(self, buffers: Iterable[Buffer]) -> int:
        return sum(buffer.size(self.dims) for buffer in buffers)

    def curve(self, sized: Iterable[tuple[Held, int]]) -> list[int]:
        changes = [0] * (max(self.launches, 1) + 1)
        for each, size in sized:
            changes[each.first] += size
            changes[each.last + 1] -= size
        return list(accumulate(changes[:-1]))

    @cached_property
    def parameter_rows(self) -> list[dict[str, Any]]:
        """What a format or a rewrite adds to a parameter counts as its bytes."""
        rows: dict[str, dict[str, Any]] = {}
        for buffer in self.parameters:
            name = buffer.name[:1] + buffer.name[1:].partition("$")[0]
            count, type = math.prod(buffer.lengths(self.dims)), stored_type(buffer)
            row = rows.setdefault(name, {"name": name, "count": count, "type": type, "bytes": 0})
            row["bytes"] += buffer.size(self.dims)
        return list(rows.values())

    def _arenas(self) -> dict[str, int]:
        _, shared = placed(self.buffers, ("temporary", "result"), [self.dims])
        each = max(placed(self.buffers, ("scratch",), [self.dims])[1], SCRATCH_ALIGNMENT)
        own = [buffer for buffer in self.buffers if buffer.role in ("temporary", "scratch")]
        return {
            "total": shared + self.threads * each,
            "inputs": 0,
            "flat": sum(self.sizes),
            "scratch": each,
            "threads": self.threads,
            "native": arena.place_for_run(own, self.dims, self.threads)[1],
        }

    def _calls(self) -> list[dict[str, Any]]:
        made: dict[Path, list[tuple[Held, int]]] = {path: [] for path in self.calls.by_path}
        for each, size in zip(self.held, self.sizes):
            for depth in range(len(each.path)):
                made.setdefault(each.path[: depth + 1], []).append((each, size))
        rows, stored = [], {row["name"]: row["bytes"] for row in self.parameter_rows}
        read = self.calls.arguments_read(only_function(self.compilation.flat))
        for path, sized in made.items():
            curve, call = self.curve(sized), self.calls.by_path.get(path)
            rows.append(
                {
                    "path": "/".join(path),
                    "func": call.callee if call else path[-1],
                    "params": sum(stored.get(name, 0) for name in read[path]),
                    "runs": self.calls.runs(path),
                    "share": curve[self.at],
                    "own": max(curve),
                    "own_at": curve.index(max(curve)),
                    "nodes": [],
                }
            )
        return rows

    def to_json(self) -> dict[str, Any]:
        rows, types = self.parameter_rows, Counter[str]()
        for row in rows:
            types[row["type"]] += row["bytes"]
        lifetimes = [(each.first, each.last) for each in self.held]
        return {
            "params": {
                "count": sum(row["count"] for row in rows),
                "bytes": sum(types.values()),
                "types": dict(types),
                "leaves": rows,
            },
            "inputs": self.inputs,
            "peak": self.peak,
            "at": self.at,
            **self.place_of(self.at),
            "outputs": self.bytes(x.buffer for x in self.held if x.buffer.role == "result"),
            "needs": self.inputs + self.peak,
            "own": sum(size for each, size in self.at_peak if not each.path),
            "launches": self.launches,
            "buffers": len(self.held),
            "placed": arena.place(self.sizes, lifetimes)[1],
            "live": self.live,
            "arena": self._arenas(),
            "calls": self._calls(),
        }

    def of_a_step(self) -> dict[str, Any]:
        """The weights and moments are updated in place, and so are held once."""
        roots = [[origin_of(nest.root) for nest in group.nests] for group in self.groups]
        reverse = next((n for n, x in enumerate(roots) if any(map(is_adjoint, x))), len(roots))
        updates = {n for n, origins in enumerate(roots) if any(map(is_update, origins))}
        phases = [
            "update" if n in updates else "forward" if n < reverse else "backward"
            for n in range(self.launches)
        ]
        uses = zip(self.buffers, launches_using(self.host))
        updating = {id(buffer) for buffer, used in uses if updates.intersection(used)}
        kinds = [
            "kept"
            if each.first < reverse <= each.last and not is_adjoint(each.buffer.maker)
            else "gradients"
            if is_adjoint(each.buffer.maker) and id(each.buffer) in updating
            else "temporaries"
            for each in self.held
        ]
        whole, at_peak = Counter[str](), {"gradients": 0, "kept": 0, "temporaries": 0}
        for each, size, kind in zip(self.held, self.sizes, kinds):
            whole[kind] += size
            at_peak[kind] += size * (each.first <= self.at <= each.last)
        parameters = self.bytes(self.parameters)
        moments = self.bytes(b for b in self.given if b.name.startswith(_MOMENTS))
        held = {"params": parameters, "moments": moments}
        held["others"] = self.inputs - parameters - moments
        # A launch that fuses two phases counts in both.
        by_phase: dict[str, int] = dict.fromkeys(("forward", "backward", "update"), self.inputs)
        for n, (phase, live) in enumerate(zip(phases, self.live)):
            also = ["forward"] * (n == reverse and any(map(_is_forward, roots[n])))
            also += ["backward"] * any(map(is_adjoint, roots[n]))
            by_phase |= {x: max(by_phase[x], self.inputs + live) for x in (phase, *also)}
        return {
            "remat": self.compilation.options.remat,
            "calls": [
                {"call": self.place_of(n)["call"], "phase": phase, "live": self.inputs + live}
                for n, (phase, live) in enumerate(zip(phases, self.live))
            ],
            **held,
            "gradients": whole["gradients"],
            "kept": whole["kept"],
            "reverse_at": reverse,
            "phases": by_phase,
            "peak": self.inputs + self.peak,
            "peak_call": self.place_of(self.at)["call"],
            "peak_phase": phases[self.at] if phases else "forward",
            "terms": held | at_peak,
        }
