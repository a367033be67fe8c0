"""A vision model's own preprocessing, and its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from presk.io.images import read_image
from presk.models.config import Config
from presk.support.diagnostics import UsageError
from presk.support.signature import Signature, TensorSpec, TreeSpec

if TYPE_CHECKING:
    from PIL.Image import Image

FILE = "preprocessor_config.json"

_CROPPING, _STRETCHING = "ConvNext", "ViT"
_ENDINGS = ("FeatureExtractor", "ImageProcessor", "ImageProcessorFast", "ImageProcessorPil")
_KINDS = {kind + ending: kind for kind in (_CROPPING, _STRETCHING) for ending in _ENDINGS}
_BILINEAR, _BICUBIC = 2, 3
_UNCROPPED_FROM = 384
"""ConvNeXt's preprocessing stretches an image to a size as large as this, and crops below it."""
_MAX_SIZE = 8192
_MAX_RESIZED = 1 << 26
"""Pixels. Of a more oblong image, only what is kept is resized."""


class Label(NamedTuple):
    name: str
    probability: float
    number: int


def pixels_formal(signature: Signature) -> TensorSpec:
    match [formal.spec for formal in signature.formals], signature.result:
        case [TreeSpec(), TensorSpec(kind="real", axes=[_, _, _, _]) as pixels], TensorSpec():
            return pixels
    raise UsageError(
        f"`{signature.entry}` is no vision model: it must take parameters and pixels"
        " [batch, colour, height, width], and return a tensor"
    )


def likeliest(logits: np.ndarray, names: Sequence[str], count: int, exclusive: bool) -> list[Label]:
    """Classes that are not `exclusive` each have a probability of their own."""
    scores = np.asarray(logits, np.float64)
    with np.errstate(all="ignore"):
        powers = np.exp(scores - scores.max())
        chances = powers / powers.sum() if exclusive else 1 / (1 + np.exp(-scores))
    best = map(int, np.argsort(-scores, kind="stable")[:count])
    return [Label(names[n], float(chances[n]), n) for n in best]


class Preprocessing:
    def __init__(self, model: str, fields: Mapping[str, Any]) -> None:
        config = Config(model, fields, f"{FILE}: ")
        older = config.choice("feature_extractor_type", _KINDS, "ViTFeatureExtractor")
        is_cropping = _KINDS[config.choice("image_processor_type", _KINDS, older)] == _CROPPING
        self.size = _size(config, fields.get("size"), is_cropping)
        self._kept = config.number("crop_pct", 0.875) if is_cropping else None
        if self._kept is not None and not 0.1 <= self._kept <= 1:
            config.refuse("crop_pct", "must be from 0.1 to 1")
        self._filter = config.among("resample", range(6), _BICUBIC if is_cropping else _BILINEAR)
        scale = config.number("rescale_factor", 1 / 255)
        self._scale = scale if config.flag("do_rescale", True) else 1.0
        mean, deviation = (config.colours(field, 0.5) for field in ("image_mean", "image_std"))
        if 0 in deviation:
            config.refuse("image_std", "must not be 0")
        shift = (mean, deviation) if config.flag("do_normalize", True) else (0, 1)
        self._mean, self._deviation = (np.array(each, np.float32) for each in shift)
        config.require(do_resize=True, do_center_crop=False, do_pad=False)
        config.require(data_format="channels_first")
        config.finish("do_convert_rgb", "default_to_square", "processor_class", "crop_size")

    def pixels(self, images: Sequence[Any], size: int) -> np.ndarray:
        """[batch, colour, height, width]"""
        if size > _MAX_SIZE:
            raise UsageError(f"images are resized to at most {_MAX_SIZE} pixels, not {size}")
        batch = np.empty((len(images), 3, size, size), np.float32)
        for pixels, image in zip(batch, images):
            levels = np.asarray(self._resized(read_image(image), size), np.float64)
            scaled = (levels * self._scale).astype(np.float32)
            pixels[...] = ((scaled - self._mean) / self._deviation).transpose(2, 0, 1)
        return batch

    def _resized(self, image: Image, size: int) -> Image:
        if self._kept is None or size >= _UNCROPPED_FROM:
            return image.resize((size, size), self._filter)
        short = int(size / self._kept)
        width, height = (int(short * side / min(image.size)) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        box = left, top, left + size, top + size
        if width * height <= _MAX_RESIZED:
            return image.resize((width, height), self._filter).crop(box)
        x, y = image.width / width, image.height / height
        return image.resize((size, size), self._filter, (left * x, top * y, box[2] * x, box[3] * y))


def _size(config: Config, written: Any, is_cropping: bool) -> int:
    if not isinstance(written, dict):
        return config.size("size", _UNCROPPED_FROM if is_cropping else 224)
    section = config.section("size")
    size = section.size("shortest_edge" if is_cropping else "height")
    section.require(**({} if is_cropping else {"width": size}))
    section.finish()
    return size
