"""A vision model's arguments from photographs, and its entry as a Python call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from presk.api.entry import Native
from presk.api.trees import argument_value
from presk.api.warning import warn
from presk.driver.build import Builder
from presk.driver.options import Options
from presk.models import Target
from presk.models.pictures import Label, pixels_formal
from presk.support.shapes import bind_shapes


class Classifier:
    """The entry is compiled at its first use. May be used from several threads."""

    def __init__(self, target: Target, options: Options, threads: int | None) -> None:
        assert target.vision is not None
        self.name, self._model = target.vision.name, target.vision
        self._entry = Native(Builder(target.path), replace(options, entry=target.entry), threads)
        self._spec = pixels_formal(self._entry.signature)
        self._weights = target.weights(self._entry.signature.formals[0])
        self._lock, self._is_prepared = threading.Lock(), False
        for warning in (*self._entry.warnings, *self._weights.uncertified(options.realize)):
            warn(warning, UserWarning, 3)

    def logits(self, pixels: Any) -> np.ndarray:
        pixels = argument_value(self._spec, pixels)
        dims = bind_shapes([(self._spec, pixels.shape)], {}, "E7001")
        with self._lock:
            if not self._is_prepared:
                self._entry.prepare(self._weights)
                self._is_prepared = True
        self._entry.admit(dims)
        outcome = self._entry.run({self._spec.name: pixels}, dims)
        if outcome.warning is not None:
            warn(outcome.warning, RuntimeWarning, 3)
        return outcome.values[0]

    def pixels(self, images: Sequence[Any]) -> np.ndarray:
        return self._model.pixels(images, self._spec)

    def labels(self, image: Any, count: int) -> list[Label]:
        return self._model.likeliest(self.logits(self.pixels([image])), count)[0]
