"""Arguments at the edges of the floats, and masks that keep nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

_F32 = np.finfo(np.float32)
_SPRINKLED = {
    "nan": (np.nan,),
    "infinite": (np.inf, -np.inf),
    "mixed": (
        *(np.nan, np.inf, -np.inf, 0.0, -0.0, _F32.max, _F32.min, _F32.tiny),
        *(_F32.smallest_subnormal, -1e-40, 3e9, -1e19, 65520, 88.8, -104, 2.0**49),
    ),
}
_SCALES = {"tiny": (1e-19, 1e-23, 1e-38, 1e-44), "huge": (30, 1e4, 1e10, 1e19, 1e38)}
EXTREMES = (*_SPRINKLED, *_SCALES, "zeros", "empty masks")


def spoiled(spec: Any, drawn: Any, values: str, rng: np.random.Generator) -> Any:
    if spec.kind == "mask" and values == "empty masks":
        return np.asarray(rng.random(drawn.shape) < rng.choice((0, 0.1, 0.5, 0.9)))
    if spec.kind != "real" or values in ("ordinary", "empty masks") or rng.random() < 0.3:
        return drawn
    if values == "zeros":  # of both signs, and many ties
        return np.asarray(np.rint(drawn * rng.choice((0, 0.4, 1))), np.float32)
    if values in _SCALES:
        with np.errstate(over="ignore"):
            scaled = drawn * np.float32(rng.choice(_SCALES[values]))
        return np.asarray(np.clip(scaled, _F32.min, _F32.max))
    share = rng.choice((1, 1, 1, 3, 0.3 * drawn.size)) / max(drawn.size, 1)
    special = rng.choice(np.array(_SPRINKLED[values], np.float32), drawn.shape)
    return np.where(rng.random(drawn.shape) < share, special, drawn)
