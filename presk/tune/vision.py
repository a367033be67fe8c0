"""A vision model as the subject of a solve."""

from __future__ import annotations

import os

from presk.driver.options import Options
from presk.io.images import images_in
from presk.models import Target
from presk.models.pictures import pixels_formal
from presk.support.diagnostics import UsageError
from presk.support.shapes import bind_shapes
from presk.tune import calibration
from presk.tune.functions import Function
from presk.tune.subject import Data, Progress, Sample

_WANTED = "a folder of photographs, or a .npy of their pixels"


class VisionModel(Function):
    """Each image is a sample."""

    def __init__(self, target: Target, options: Options, threads: int | None) -> None:
        assert target.vision is not None
        super().__init__(target, options, threads, 0, None)
        self._model, self._spec = target.vision, pixels_formal(self.signature)
        self.name, self.has_many_rows = self._model.name, True
        self.speed_unit = "images a second"

    def identity(self) -> object:
        return super().identity(), self._model.picture_settings

    def own_data(self, seed: int, progress: Progress) -> Data:
        raise UsageError(
            f"{self.name} has no samples of its own; give --calibration with {_WANTED}"
        )

    def read(self, path: str, context: int | None) -> list[Sample]:
        if not os.path.isdir(path):
            if calibration.is_text(path):
                raise UsageError(f"{self.name} reads images, so {path} must be {_WANTED}")
            return super().read(path, context)
        if not (files := calibration.spread(images_in(path), calibration.MOST_SAMPLES)):
            raise UsageError(f"there is no photograph in {path}")
        spec, arrays = self._spec, (self._model.pixels([file], self._spec) for file in files)
        return [
            self.sample({spec.name: x}, bind_shapes([(spec, x.shape)], {}, "E7001"), None)
            for x in arrays
        ]
