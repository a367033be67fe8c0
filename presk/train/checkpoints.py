"""A run's folder: `NAME.psk.d` holds the weights, and `NAME.state` the rest of a checkpoint.

The state is written last, so a checkpoint is complete once that file is there. `run.json` has the
number of the folder's latest run, and only states of that number are resumed.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import Leaf
from presk.io.records import read_object, write_object
from presk.io.weights import read_weights
from presk.support.diagnostics import PreskError, UsageError
from presk.support.records import parse_record, record_of, require_version, typed
from presk.support.signature import leaves
from presk.train import states
from presk.train.identity import Identity, differences
from presk.train.job import Job
from presk.train.model_folder import holds_model, replaced_files, write_model
from presk.train.states import CHECKPOINT, Arrays, Damaged, Header

FINAL = "final"
_RUN = "run.json"
_UNFINISHED = re.compile(r"\.presk-[0-9a-f]{16}\.tmp")
_KEPT_OF_A_MODEL = 2


@dataclass
class History:
    """Of the whole run, before any resuming too."""

    losses: list[float] = field(default_factory=list)
    """One for each step taken."""
    validation: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    weights: Arrays
    m: Arrays
    v: Arrays
    history: History

    @property
    def step(self) -> int:
        return len(self.history.losses)


def _headers(folder: str, complain: Callable[[str], None] = lambda _: None) -> dict[str, Header]:
    """By the checkpoint's name, the newest first."""
    found = {}
    for match in filter(None, map(CHECKPOINT.fullmatch, sorted(os.listdir(folder)))):
        if match[2] == "state":
            try:
                found[match[1]] = states.read_header(os.path.join(folder, match[0]))
            except Damaged as fault:
                complain(f"{fault}; passing over it")
    return dict(sorted(found.items(), key=lambda item: -item[1].step))


def _latest_run(folder: str, headers: dict[str, Header]) -> int:
    def read(given: object) -> int:
        require_version(given, states.VERSION)
        return typed(record_of(given, ("version", "run"))["run"], int, "a number")

    if os.path.exists(path := os.path.join(folder, _RUN)):
        return parse_record(read_object(path, "a run's record"), path, read)
    return max((header.run for header in headers.values()), default=0)


def resumed_identity(folder: str) -> Identity:
    """That of the run which `Folder.resume` would go on with; empty if there is none."""
    try:
        headers = _headers(folder)
    except OSError:
        return {}  # `Folder.held` makes the folder, or says why it cannot
    run = _latest_run(folder, headers)
    return next((header.identity for header in headers.values() if header.run == run), {})


class Folder:
    """For a hub model it becomes a model's folder, and keeps only the newest states."""

    def __init__(
        self, path: str, job: Job, identity: Identity, note: Callable[[str], None]
    ) -> None:
        self.path, self._job, self._note = os.path.normpath(path), job, note
        self._run, self._identity = 0, identity
        self._is_model = job.target.is_family
        self.written: list[str] = []

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def final(self) -> str:
        """What `--weights` takes once the run has ended."""
        return self.path if self._is_model else self._file(f"{FINAL}.psk.d")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        models = filter(None, (self._job.target.family, self._job.target.model))
        sources = [os.path.realpath(model.name) for model in models if os.path.isdir(model.name)]
        if self._is_model and os.path.realpath(self.path) in sources:
            raise UsageError(f"{self.path} is the model to start from; name another in --ckpt")
        try:
            os.makedirs(self.path, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as failure:
            reason = "it is a file" if isinstance(failure, FileExistsError) else failure.strerror
            raise UsageError(f"cannot use the folder {self.path}: {reason}") from None
        try:
            self._lock()
            self._spare_the_users_files()
            for name in filter(_UNFINISHED.fullmatch, os.listdir(self.path)):
                os.unlink(self._file(name))
            yield
        finally:
            os.close(self._descriptor)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing to {self.path}") from None
        except OSError:
            pass  # some network file systems have no locks

    def _spare_the_users_files(self) -> None:
        """A tuned model replaces an earlier one's files, but no others of the same names."""
        if (model := self._job.target.family) is None:
            return
        paths, tokenizer = replaced_files(self.path, model), self._job.request.tokenizer
        # A run that was killed as it wrote its model has left no config.json.
        if holds_model(self.path) or os.path.exists(self._file(f"{FINAL}.state")):
            paths = [path for path in paths if tokenizer and os.path.samefile(path, tokenizer)]
        if paths:
            message = f"the tuned model would replace or remove {', '.join(paths)}"
            raise UsageError(f"{message}; name another folder in --ckpt")

    def _flush(self) -> None:
        """Makes the new names outlast a power cut."""
        with suppress(OSError):
            os.fsync(self._descriptor)

    def begin(self) -> None:
        """Starts a new run, after which no earlier one can be resumed."""
        if any(map(CHECKPOINT.fullmatch, os.listdir(self.path))):
            self._note(
                f"{self.path} holds an earlier run's checkpoints, which this one replaces as it"
                " goes (--resume continues a run)"
            )
        elif self._is_model and holds_model(self.path):
            self._note(f"{self.path} holds a model, which this run replaces when it ends")
        headers = _headers(self.path)
        self._run = 1 + max([_latest_run(self.path, headers), *(h.run for h in headers.values())])
        write_object(self._file(_RUN), {"version": states.VERSION, "run": self._run})
        self._flush()

    def resume(self) -> State | None:
        """The newest complete checkpoint of the latest run. With none, a new run begins."""
        headers = _headers(self.path, self._note)
        self._run = _latest_run(self.path, headers)
        for name, header in headers.items():
            if header.run != self._run:
                continue
            if changes := differences(header.identity, self._identity):
                raise UsageError(f"cannot resume the run in {self.path}: {'; '.join(changes)}")
            if header.step > self._job.last:
                message = f"the run in {self.path} is at step {header.step}"
                raise UsageError(f"{message}, and this one ends at step {self._job.last}")
            try:
                state = self._read(name, header)
            except Damaged as fault:
                self._note(f"{fault}; passing over it")
                continue
            self._note(f"resuming after step {state.step}, from {self._file(name)}.state")
            if name == FINAL and state.step < self._job.last and not self._is_model:
                self.save(state)  # the longer run replaces `final`, one file at a time
            return state
        self._note(f"{self.path} holds no checkpoint to resume; starting at step 1")
        self.begin()
        return None

    def _read(self, name: str, header: Header) -> State:
        job, path = self._job, self._file(name)
        arrays = states.read_arrays(f"{path}.state")
        if header.beside:
            try:
                weights, _ = read_weights(f"{path}.psk.d", job.parameters.spec, job.dims)
            except PreskError:
                raise Damaged(f"{path}.psk.d is missing, damaged or cut short") from None
            arrays |= self._prefixed("weights", weights)
        if states.checksum(arrays) != header.crc32:
            raise Damaged(f"the checkpoint {path} does not match its checksum")
        arrays = states.restored(arrays)
        paths = {leaf.name: job.path_of(leaf.name) for leaf in leaves(job.parameters.spec)}
        weights, m, v = (
            {n: arrays[key] for n, p in paths.items() if (key := f"{tree}.{p}") in arrays}
            for tree in ("weights", "m", "v")
        )
        validation = {int(step): loss for step, loss in arrays["validation"].tolist()}
        return State(weights, m, v, History(arrays["losses"].tolist(), validation))

    def _prefixed(self, prefix: str, tree: Arrays) -> Arrays:
        return {f"{prefix}.{self._job.path_of(name)}": leaf for name, leaf in tree.items()}

    def save(self, state: State, is_final: bool = False) -> str:
        """Returns what holds the weights."""
        name, history = FINAL if is_final else f"step-{state.step}", state.history
        path = self._file(name)
        arrays = self._prefixed("m", state.m) | self._prefixed("v", state.v)
        arrays["losses"] = np.array(history.losses, np.float64)
        arrays["validation"] = np.array([*history.validation.items()], np.float64).reshape(-1, 2)
        weights = self._prefixed("weights", state.weights)
        beside = not self._is_model and self._job.request.backend != "interp"
        arrays = states.stored(arrays if beside else arrays | weights)
        if not self._is_model:
            wide = {name: np.asarray(leaf, np.float64) for name, leaf in weights.items()}
            layout = [Leaf("real", leaf.shape) for leaf in wide.values()]
            text, sample = f"params {self._job.training.model}", [a[None] for a in wide.values()]
            write_samples(f"{path}.psk.d", text, layout, 1, [sample] if sample else [])
            checked = arrays | wide if beside else arrays
        else:
            checked = arrays
        header = Header(self._run, state.step, self._identity, states.checksum(checked), beside)
        states.write_state(f"{path}.state", header, arrays)
        self._flush()
        if self._is_model:
            self._save_model(state, is_final)
        if is_final:
            return self.final
        self.written.append(f"{path}.{'state' if self._is_model else 'psk.d'}")
        return self.written[-1]

    def _save_model(self, state: State, is_final: bool) -> None:
        own = [name for name, h in _headers(self.path).items() if h.run == self._run]
        kept = [FINAL] if is_final else own[:_KEPT_OF_A_MODEL]
        for match in filter(None, map(CHECKPOINT.fullmatch, os.listdir(self.path))):
            if match[2] == "state" and match[1] not in kept:
                os.unlink(self._file(match[0]))
        self.written = [path for path in self.written if os.path.exists(path)]
        if is_final:
            assert self._job.target.family is not None
            weights = {self._job.path_of(name): leaf for name, leaf in state.weights.items()}
            write_model(self.path, self._job.target.family, weights)
            self._flush()
