"""Lets requests share a step that ends with `sample`: each draws again, from its own key."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from presk.driver.build import Builder
from presk.driver.executors import load
from presk.driver.options import Options
from presk.numerics.pipeline import STANDARD
from presk.numerics.realization import parse_realization
from presk.serve.source import Settings

if TYPE_CHECKING:
    from presk.driver.compilation import Compilation

Draw = Callable[[bytes, np.ndarray], int]


def _only_the_token_takes_the_key(compilation: Compilation) -> bool:
    from presk.dialects.core.draws import SampleOp
    from presk.dialects.core.structure import only_function, yielded
    from presk.dialects.core.types import tensor_of

    block = only_function(compilation.flat).block
    users = [use.operation for x in block.args if tensor_of(x).kind == "key" for use in x.uses]
    last = yielded(block)[0].owner
    return isinstance(last, SampleOp) and users == [last]


def own_draw(builder: Builder, options: Options, settings: Settings) -> Draw | None:
    """The function's own `sample`, with its bits. None if it cannot be taken out."""
    how = parse_realization(options.realize)
    if how.sites or how.functions or options.insertions or how.order != STANDARD:
        return None
    if not builder.fact(options, _only_the_token_takes_the_key):
        return None
    backend = settings.backend or "native"
    own = Options("draw", realize=str(how.default), chip=options.chip, backend=backend)
    built = Builder(Path(__file__).with_name("draw.psk")).build(own)
    executable = load(built.artifact, settings.threads)

    def draw(key: bytes, scores: np.ndarray) -> int:
        return executable.run({"k": key, "logits": scores[None]}, {"V": len(scores)})[0].item()

    return draw
