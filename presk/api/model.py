"""`presk.load`: a language model, an encoder or a vision model as a Python object."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np

from presk.api.classifier import Classifier
from presk.api.encoder import Encoder
from presk.api.keywords import (
    budget_keywords,
    constants,
    machine,
    natural,
    path_of,
    planned,
    plug_in,
    real,
    realization,
    text_or_none,
    thread_count,
)
from presk.api.warning import warn
from presk.models import resolve
from presk.serve.logits import LogitsSource
from presk.serve.sampling import Sampling
from presk.serve.server import Generation, Server, Stopping, as_served, check_tokens
from presk.serve.source import Settings
from presk.support.diagnostics import Diagnostic, UsageError, error
from presk.tune.certificate import past_context, stored_in
from presk.tune.subjects import serving_budget, subject_of

PathName = str | os.PathLike[str]

_LOG = logging.getLogger("presk")


def load(
    model: PathName,
    *,
    realize: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    plan: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    budget_abs: float | None = None,
    budget_kl: float | None = None,
    budget_top1: float | None = None,
    calibration: PathName | None = None,
    minimize: str | None = None,
    chip: str | None = None,
    threads: int | None = None,
    weights: PathName | None = None,
    tokenizer: PathName | None = None,
    consts: Mapping[str, int | float] | None = None,
    load: PathName | Sequence[PathName] = (),
    insert_pass: str | Sequence[str] = (),
    opt: bool = False,
    profile: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a Hugging Face id, a model's folder, or a `.psk` file with its `weights`.

    The files are checked now. Machine code is compiled, or taken from the disk cache, at first use.
    A budget is solved now, or read from that cache. Without one, `realize` is `f32` by default.
    """
    limits = budget, budget_abs, budget_kl, budget_top1
    realize = planned(plan, realize, limits)
    realize = None if realize is None else realization(realize)
    given = budget_keywords(limits, calibration, minimize) | {"realize": realize}
    priced = machine(profile, opt, limits)
    settings = Settings(
        realize=realize,
        chip=text_or_none("chip", chip),
        threads=thread_count(threads),
        inserted=plug_in(load, insert_pass, opt, priced),
        note=warnings.warn,
        warn=_warn,
    )
    program, tokenizer = _anchored("model", model), _path("tokenizer", tokenizer)
    target = as_served(resolve(program, _path("weights", weights), constants(consts or {})))
    if (wanted := serving_budget(target, settings, given, as_flags=False)) is not None:
        from presk.tune.solving import solve

        subject = subject_of(target, settings, tokenizer, serving=True)
        settings = replace(settings, realize=solve(subject, wanted.on(priced), _LOG.info).realize)
    certificate = stored_in(settings.realize)
    if target.encoder is None and target.vision is None:
        return Model(Server(target, settings, tokenizer), certificate)
    options = settings.options(target)
    if target.vision is not None:
        if tokenizer is not None:
            raise UsageError(f"{target.vision.name} classifies images, and takes no tokenizer")
        return Model(Classifier(target, options, settings.threads), certificate)
    return Model(Encoder(target, options, settings.threads, tokenizer), certificate)


class Model:
    """Made by `load`. It may be used from several threads at once."""

    certificate: dict[str, Any] | None
    """What a budget was measured to cost; there is none without a budget."""

    def __init__(
        self, engine: Server | Encoder | Classifier, certificate: dict[str, Any] | None = None
    ) -> None:
        self._engine, self._starting, self.certificate = engine, threading.Lock(), certificate

    def __call__(self, ids: Any, mask: Any = None, types: Any = None) -> np.ndarray:
        """The logits [batch, seq, vocab] for the token ids [batch, seq].

        An encoder gives its last hidden state [batch, seq, model]. Its `mask` is false at padding.
        A vision model takes pixels [batch, colour, height, width] and gives logits [batch, class].
        """
        if isinstance(self._engine, Classifier) and mask is None and types is None:
            return self._engine.logits(ids)
        if isinstance(self._engine, Encoder) or mask is not None or types is not None:
            return self._encoder("a mask or token types").states(ids, mask, types)
        source, ids = self._logits(), _id_array(ids, "[batch, seq]", 2)
        for row in ids.tolist():
            check_tokens(row, source.vocab)
        _check_context(ids.shape[1], source.limit)
        _check_certified(self.certificate, 0, ids.shape[1])
        return source.forward(ids)

    def embed(
        self, texts: Any, mask: Any = None, types: Any = None, *, entry: str | None = None
    ) -> np.ndarray:
        """An encoder's vector for a text, or [batch, model] for a list of texts or for token ids.

        It is pooled as the model's files say, or by the function `entry` of its source.
        """
        return self._encoder("embeddings").embed(texts, mask, types, text_or_none("entry", entry))

    def pixels(self, images: Any) -> np.ndarray:
        """A vision model's input for a photograph or a list of them: paths, or images of Pillow."""
        return self._classifier.pixels(images if isinstance(images, list | tuple) else [images])

    def classify(self, image: Any, top: int = 5) -> list[tuple[str, float]]:
        """The likeliest labels of a photograph, each with its probability."""
        labels = self._classifier.labels(image, natural("top", top, 1, 2**31 - 1))
        return [(label.name, label.probability) for label in labels]

    @overload
    def generate(self, prompt: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Iterable[int], **options: Any) -> list[int]: ...
    def generate(self, prompt: Any, **options: Any) -> str | list[int]:
        """The new text for a text, or the new ids for ids. The options are those of `stream`."""
        pieces = self.stream(prompt, **options)
        return "".join(pieces) if isinstance(prompt, str) else list(pieces)

    def stream(
        self,
        prompt: Any,
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: bool | str | Sequence[str] = True,
        chat: bool = False,
    ) -> Iterator[Any]:
        """Pieces of text for a text, or ids for ids, each computed when it is asked for.

        `stop=False` ignores the end token; texts given as `stop` end the answer too.
        """
        sampling = Sampling(
            None if temperature is None else real("temperature", temperature),
            natural("seed", seed),
            None if top_k is None else natural("top_k", top_k),
            None if top_p is None else real("top_p", top_p),
        )
        count = None if tokens is None else natural("tokens", tokens, 0, 2**31 - 1)
        stopping = Stopping(count, stop is not False, _stop_texts(stop))
        if isinstance(prompt, str):
            return self._start(self._server.encode(prompt, chat), sampling, stopping).text()
        if chat:
            raise UsageError("chat=True needs a prompt of text")
        return self._start(_id_array(prompt, "[seq]", 1).tolist(), sampling, stopping).ids()

    def sequence(self) -> Context:
        """An empty context, which remembers what it has been fed."""
        return Context(self._logits(), self.certificate)

    @property
    def _server(self) -> Server:
        if isinstance(self._engine, Encoder):
            raise UsageError(f"{self._engine.name} is an encoder, and generates no text; use embed")
        if isinstance(self._engine, Classifier):
            raise UsageError(f"{self._engine.name} generates no text; use classify")
        return self._engine

    def _encoder(self, what: str) -> Encoder:
        if not isinstance(self._engine, Encoder):
            raise UsageError(f"only an encoder has {what}, and {self._name} is none")
        return self._engine

    @property
    def _classifier(self) -> Classifier:
        if not isinstance(self._engine, Classifier):
            raise UsageError(f"only a vision model takes images, and {self._name} is none")
        return self._engine

    @property
    def _name(self) -> str:
        return self._engine.source.name if isinstance(self._engine, Server) else self._engine.name

    def _start(self, prompt: list[int], sampling: Sampling, stopping: Stopping) -> Generation:
        with self._starting:
            generation = self._server.generate(prompt, sampling, stopping)
        window = self._server.source.window
        if self.certificate is not None and (not window or past_context(self.certificate, window)):
            generation.watch = partial(_check_certified, self.certificate)
        return generation

    def _logits(self) -> LogitsSource:
        if not isinstance(source := self._server.source, LogitsSource):
            raise UsageError(f"{source.name} is served by a function that gives tokens, not logits")
        return source


class Context:
    """Made by `Model.sequence`. `len` of it is the number of tokens fed."""

    def __init__(self, source: LogitsSource, certificate: dict[str, Any] | None = None) -> None:
        self._certificate = certificate
        self._source, self._feed = source, source.context()
        self._tokens, self._lock = list[int](), threading.Lock()

    def __len__(self) -> int:
        """How many tokens it has been fed."""
        return len(self._tokens)

    def __copy__(self) -> Context:
        """Feeds the tokens again, since two contexts cannot share a cache."""
        other = Context(self._source, self._certificate)
        if tokens := list(self._tokens):
            other.feed(tokens)
        return other

    def __deepcopy__(self, memo: Any) -> Context:
        return self.__copy__()

    def __bool__(self) -> bool:
        return True

    def feed(self, ids: Any) -> np.ndarray:
        """Appends token ids, and returns the logits [vocab] at the last of them."""
        is_plain = type(ids) is list and len(ids) == 1 and type(ids[0]) is int
        tokens = ids[:] if is_plain else _id_array(ids, "[seq]", 1).tolist()
        check_tokens(tokens, self._source.vocab)
        with self._lock:
            _check_context(len(self) + len(tokens), self._source.limit)
            _check_certified(self._certificate, len(self), len(self) + len(tokens))
            logits = self._feed(tokens)
            self._tokens += tokens
        return logits


def _check_context(length: int, limit: int | None) -> None:
    if limit is not None and length > limit:
        raise error("E7001", f"{length} tokens pass the context of {limit}")


def _check_certified(certificate: dict[str, Any] | None, before: int, length: int) -> None:
    """Warns as a context grows past the certificate's."""
    if (warning := past_context(certificate, length)) and not past_context(certificate, before):
        warnings.warn(warning, stacklevel=3)


def _id_array(ids: Any, shape: str, rank: int) -> np.ndarray:
    ids = list(ids) if isinstance(ids, Iterator) else ids
    try:
        is_foreign = hasattr(ids, "__dlpack__") and not isinstance(ids, np.ndarray)
        array = np.from_dlpack(ids) if is_foreign else np.asarray(ids)
    except (ValueError, TypeError, BufferError, RuntimeError) as failure:
        raise error("E7001", f"the token ids must be an array {shape}: {failure}") from None
    if array.size == 0:
        raise error("E7001", "the prompt is empty")
    if array.ndim != rank or array.dtype.kind not in "iu":
        given = f"{array.dtype} of the shape {list(array.shape)}"
        raise error("E7001", f"the token ids must be integers {shape}; got {given}")
    return array


def _stop_texts(stop: Any) -> tuple[str, ...]:
    if isinstance(stop, bool):
        return ()
    texts = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"stop must be True, False, a text or a list of texts; got {stop!r}")
    return texts


def _path(name: str, given: Any) -> str | None:
    return None if given is None else _anchored(name, given)


def _anchored(name: str, given: Any) -> str:
    """Some files are read at first use, when the working folder may be another."""
    return os.path.abspath(path) if os.path.exists(path := path_of(name, given)) else path


def _warn(diagnostics: Sequence[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        warn(diagnostic, UserWarning, 2)
