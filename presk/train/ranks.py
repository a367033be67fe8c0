"""The processes that share a run: one alone, or those that `mpiexec` started."""

from __future__ import annotations

import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from presk.runtime.threads import MAX_THREADS, own_cores
from presk.support import cgroups
from presk.support.diagnostics import UsageError

T = TypeVar("T")

_LAUNCHERS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_PIECE = 1 << 22
"""Elements in one exchange, which takes a buffer of that size. Before MPI 4 a count is an `int`."""
_AGREEING_SECONDS = 3.0
_MPICH, _LINKS = "libmpi.so.12", "_PRESK_MPI_LINKS"


class Ranks:
    """One process. Every rank must make the same calls, in the same order."""

    size, rank = 1, 0
    on_this_machine = 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def threads(self) -> int | None:
        """For each rank, if the user names no number."""
        return None

    def add(self, array: np.ndarray) -> None:
        """Replaces the flat `array` by its sum over the ranks, from the first to the last."""

    def gather(self, value: T) -> list[T]:
        return [value]

    def share(self, value: T) -> T:
        """The first rank's."""
        return value

    @contextmanager
    def ending_together(self, report: Callable[[BaseException], int]) -> Iterator[None]:
        """A failure of one rank ends all. `report` prints it, and gives the exit status."""
        yield


class _Mpi(Ranks):
    def __init__(self, mpi: Any) -> None:
        from mpi4py.util import pkl5

        self._mpi, self._world = mpi, pkl5.Intracomm(mpi.COMM_WORLD)
        self._failures: Any = mpi.COMM_WORLD.Dup()
        self.size, self.rank = self._world.size, self._world.rank
        machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
        self._cores_of_neighbours: list[set[int]] = machine.allgather(own_cores())
        self.on_this_machine = machine.size
        machine.Free()

    def threads(self) -> int | None:
        if os.environ.get("PRESK_THREADS"):
            return None
        return share_of_cores(own_cores(), self._cores_of_neighbours)

    def add(self, array: np.ndarray) -> None:
        for at in range(0, len(array), _PIECE):
            if self.size == 2:  # two terms have one sum
                self._world.Allreduce(self._mpi.IN_PLACE, array[at : at + _PIECE])
            else:
                self._add_in_order(array[at : at + _PIECE])

    def _add_in_order(self, piece: np.ndarray) -> None:
        """MPI's own order depends on the library, its settings and where the ranks run.

        Each rank adds up one stretch for all, which moves as many bytes as a good all-reduce.
        """
        counts = [len(stretch) for stretch in np.array_split(piece, self.size)]
        first, count = sum(counts[: self.rank]), counts[self.rank]
        terms, own = np.empty((self.size, count), piece.dtype), piece[first : first + count]
        self._world.Alltoallv([piece, counts], [terms, [count] * self.size])
        own[:] = terms[0]
        with np.errstate(all="ignore"):
            for term in terms[1:]:
                own += term
        self._world.Allgatherv(self._mpi.IN_PLACE, [piece, counts])

    def gather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    def share(self, value: T) -> T:
        return self._world.bcast(value)

    @contextmanager
    def ending_together(self, report: Callable[[BaseException], int]) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            if not self._all_have_failed():
                try:
                    self._end(report(failure))
                finally:
                    self._end(1)
            if self.leads:
                raise
            raise SystemExit(0) from None  # the job's status is the first rank's

    def _end(self, status: int) -> None:
        sys.stderr.flush()
        time.sleep(0.1)  # or the launcher may end before it has passed the message on
        self._world.Abort(status)

    def _all_have_failed(self) -> bool:
        request, deadline = self._failures.Ibarrier(), time.monotonic() + _AGREEING_SECONDS
        while not (done := request.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return done


def share_of_cores(own: set[int], neighbours: Sequence[set[int]]) -> int:
    """Of the cores that the ranks of one machine may use. Workers spin, so none is shared."""
    rivals = sum(not own.isdisjoint(each) for each in neighbours)
    quotas = (quota // len(neighbours) for quota in cgroups.core_limits())
    return max(min(len(own) // rivals, *quotas, MAX_THREADS), 1)


def launched_ranks() -> Ranks:
    sizes = [os.environ[name] for name in _LAUNCHERS if os.environ.get(name, "").isdecimal()]
    started = int(sizes[0]) if sizes else None
    if started == 1 or (started is None and "PMIX_RANK" not in os.environ):
        return Ranks()
    mpi = _import_mpi()
    if started not in (None, mpi.COMM_WORLD.size):
        message = f"mpiexec started {started} processes, and mpi4py sees {mpi.COMM_WORLD.size}"
        raise UsageError(f"{message}: the two must be of the same MPI library")
    if mpi.COMM_WORLD.size == 1 and os.environ.get("PMIX_RANK", "0") != "0":
        message = "a launcher started several processes, and mpi4py sees one"
        raise UsageError(f"{message}: its MPI library must speak PMIx")
    return _Mpi(mpi) if mpi.COMM_WORLD.size > 1 else Ranks()


def _import_mpi() -> Any:
    links = os.environ.pop(_LINKS, None)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as failure:
        cause = str(failure).partition("\n")[0]
        if links is None and _MPICH in str(failure):
            _restart_with_debians_mpich()
        advice = "pip install 'presk[mpi]'"
        raise UsageError(f"training under mpiexec needs mpi4py ({cause}); {advice}") from None
    finally:
        if links is not None:
            with suppress(OSError):
                os.unlink(os.path.join(links, _MPICH))
                os.rmdir(links)
    return MPI


def _restart_with_debians_mpich() -> None:
    """Debian renames the library that mpi4py's wheel needs, and the loader reads its path once."""
    library = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libmpich.so.12"
    if os.path.exists(library):
        os.symlink(library, os.path.join(links := tempfile.mkdtemp(prefix="presk-"), _MPICH))
        path = os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), links)))
        changes = {"LD_LIBRARY_PATH": path, _LINKS: links}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | changes)
