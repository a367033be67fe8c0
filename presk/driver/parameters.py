"""What a realization's `params` and `quant` do to arguments that are not packed ahead."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from presk.numerics.quantizers import dequantized
from presk.numerics.realization import GroupedQuantizer, Quantizer, parse_realization, paths_of
from presk.runtime.artifact import Artifact
from presk.runtime.counts import Counts
from presk.runtime.panels import grouped_values
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.support.signature import Signature


def dequantized_values(
    realize: str, signature: Signature, values: Mapping[str, Any]
) -> dict[str, Any]:
    """`values`, with the numbers that integer weights stand for in place of theirs."""
    realization, changed = parse_realization(realize), dict(values)
    reals = [spec for spec in signature.arguments if spec.kind == "real"]
    realization.require_parameters(signature.entry, (spec.name for spec in reals))
    for spec in (spec for spec in reals if spec.name in values):
        how = realization.at_rest(spec.name)
        if realization.is_folded(spec.name) or (
            realization.codes and isinstance(how, GroupedQuantizer)
        ):
            message = f"`{spec.name}` is in the realization's `codes`"
            raise UsageError(f"{message}, which only the backends native and kernel read")
        if isinstance(how, GroupedQuantizer):
            grouping = how.grouping(spec.name, [name for name, _ in spec.axes])
            array = _floats(values[spec.name])
            changed[spec.name] = grouped_values(spec.name, array, array.shape, grouping)
        elif isinstance(how, Quantizer):
            over = how.axis(spec.name, [name for name, _ in spec.axes])
            changed[spec.name] = dequantized(_floats(values[spec.name]), how.bits, how.scheme, over)
    return changed


def already_dequantized(realize: str, arguments: Collection[str]) -> str:
    """The realization for a run that is given `dequantized_values` of these arguments."""
    quant = parse_realization(realize).quant
    if not (paths := [path for name in arguments for path in paths_of(name) if path in quant]):
        return realize
    record = json.loads(realize)
    record["quant"] = {path: how for path, how in record["quant"].items() if path not in paths}
    record["params"] = (record.get("params") or {}) | dict.fromkeys(paths, "f32")
    return json.dumps(record)


def packed_for_one_run(
    artifact: Artifact,
    arguments: Mapping[str, Any],
    dims: Mapping[str, int],
    counts: Counts | None = None,
) -> dict[str, Any]:
    """`arguments` are plain arrays. Those that the artifact has as parameters are packed."""
    names = [buffer.name for buffer in artifact.with_role("parameter") if buffer.name in arguments]
    if not names:
        return dict(arguments)
    weights = Weights({name: _floats(arguments[name]) for name in names})
    return {**arguments, **weights.packed(artifact, dims, counts)}


def _floats(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
