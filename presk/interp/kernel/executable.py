"""Runs a translated Kernel program on the runtime's own plan of memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from presk.interp.kernel import arithmetic
from presk.interp.kernel.arithmetic import Tally
from presk.interp.kernel.memory import AccessError, KernelFault, Region
from presk.runtime import arena
from presk.runtime.artifact import Artifact
from presk.runtime.executable import Executable, Plan
from presk.support.diagnostics import error


class InterpretedExecutable(Executable):
    """Takes an artifact from `translate`, of any level of CPU. The workers take turns."""

    def _load(self) -> None:
        names: dict[str, Any] = dict(vars(arithmetic))
        exec(compile(self.artifact.code, f"<kernels of {self.artifact.entry}>", "exec"), names)
        self._host, self._counting = names["host"], threading.Lock()

    def converted(self, array: np.ndarray, dtype: type) -> np.ndarray:
        result = super().converted(array, dtype)
        with self._counting:
            self.counts["infinities"] += int(np.count_nonzero(np.isinf(result) & ~np.isinf(array)))
        return result

    def execute(self, plan: Plan, table: np.ndarray) -> None:
        memory = arena.aligned_zeros(plan.arena_size)
        table[self._own_slots] = plan.offsets + memory.ctypes.data
        run = _Run(self.artifact, plan, table[len(plan.dims) :].tolist(), self.threads)
        try:
            with np.errstate(all="call", under="ignore", call=run.tally):
                self._host(run.launch, run.tally, table[: len(plan.dims)], run.regions)
        except AccessError as fault:
            raise run.fault(f"the host {fault}") from None
        finally:
            with self._counting:
                self.counts.update(run.tally.counts)


class _Run:
    """Memory is NaN wherever the program has no right to expect anything in it."""

    def __init__(self, artifact: Artifact, plan: Plan, addresses: list[int], workers: int) -> None:
        self.tally, self.regions = Tally(), list[Region]()
        self._launches, self._workers = artifact.launches, workers
        self._scratch_sizes: dict[Region, int] = {}
        self._written: set[Region] = set()
        # A result may overwrite an input, as a training step's do.
        given = {at for b, at in zip(artifact.buffers, addresses) if b.role == "input"}
        for n, (buffer, address, size) in enumerate(zip(artifact.buffers, addresses, plan.sizes)):
            is_scratch = buffer.role == "scratch"
            whole = arena.padded(size) * workers if is_scratch else size
            self.regions.append(region := Region(buffer, n, address, whole))
            if is_scratch:
                self._scratch_sizes[region] = size
            if buffer.role in ("temporary", "scratch", "result") and address not in given:
                region.poison()

    def launch(self, number: int, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        regions = [each for each in arguments if isinstance(each, Region)]
        scratches = {r: self._scratch_sizes[r] for r in regions if r in self._scratch_sizes}
        try:
            self._follow_lifetimes(number, regions)
            # Each number of workers has its own order of tasks, which must change nothing.
            for worker in reversed(range(min(self._workers, tasks))):
                for region, size in scratches.items():
                    region.low = worker * arena.padded(size)
                    region.high = region.low + size
                for task in range(worker, tasks, self._workers):
                    kernel(self.tally, np.int64(task), np.int64(worker), *arguments)
                    for region in scratches:
                        region.poison()
        except (AccessError, ZeroDivisionError) as fault:
            what = fault if isinstance(fault, AccessError) else "divides an integer by zero"
            name = self._launches[number].kernel
            raise self.fault(f"launch {number} (`{name}`) {what}", number) from None

    def _follow_lifetimes(self, number: int, regions: list[Region]) -> None:
        def is_alive(region: Region) -> bool:
            first, last = region.buffer.lifetime or (number, number)
            return first <= number <= last

        for region in regions:
            if not is_alive(region):
                first, last = region.buffer.lifetime
                raise AccessError(f"takes {region.name}, which lives from launch {first} to {last}")
        for region in [each for each in self._written if not is_alive(each)]:
            region.poison()
            self._written.remove(region)
        self._written.update(each for each in regions if each.buffer.role == "temporary")

    def fault(self, message: str, launch: int | None = None) -> KernelFault:
        origins = () if launch is None else self._launches[launch].origins
        span = origins[0].span if origins else None
        advice = "this is a fault of the compiler or of a plug-in, not of the program"
        return KernelFault(error("E7001", message, span, "it runs this", advice).diagnostics)
