"""The bytes that an entry's derived cache keeps, for each position and each sequence."""

from __future__ import annotations

import math
from typing import Any

from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import argument_behind, storage_of, updated
from presk.dialects.syntax import origin_of
from presk.numerics.buffers import Buffer
from presk.reports.calls import Calls
from presk.reports.memory import stored_type
from presk.reports.subject import MODEL_LENGTH, Reported, aside, batch_dims, unbound
from presk.reports.words import reason, shown_path, without_paths
from presk.runtime.arena import padded
from presk.support import step
from presk.support.diagnostics import PreskError


@aside()
def derived_cache(reported: Reported) -> dict[str, Any] | None:
    """None unless the entry reads a sequence of ids. `refused` says why it can have no cache."""
    try:
        compilation, given = unbound(reported)
    except PreskError:
        return None
    signature, batch = compilation.signature, batch_dims(compilation.signature)
    ids = [spec for spec in signature.arguments if spec.kind == "idx" and spec.axes]
    times = [name for spec in ids[:1] for name in spec.axes[-1][1].variables if name not in batch]
    is_scalar = not getattr(signature.result, "axes", True)
    if reported.is_step or is_scalar or len(times) != 1:
        return None
    fixed = {name: n for name, n in given.items() if name != times[0]} | dict.fromkeys(batch, 1)
    cached = compilation.with_options(dims=tuple(fixed.items()), cached=True)
    try:
        function = only_function(cached.realize)
    except PreskError as failure:
        return {"refused": without_paths(reason(failure), compilation.program.sources)}
    calls, writers = Calls(cached.flat), {}
    for op in function.walk():
        if op.results and not op.regions and (state := _state_behind(op.results[0])) is not None:
            writers[state] = origin_of(op)
    length, sequences = given.get(times[0], MODEL_LENGTH), math.prod(given.get(b, 1) for b in batch)
    states = []
    for (value, argument), how in zip(function.arguments.items(), storage_of(function).values()):
        if argument.role != "state":
            continue
        tensor, origin = tensor_of(value), writers.get(value)
        buffer = Buffer(argument.name, "state", tensor.kind, how.format, tensor.lengths, how.layout)
        empty, full = (
            buffer.size({step.SEQUENCES: 1, step.CAPACITY: n}) for n in (0, step.PAST_STEP)
        )
        states.append(
            {
                "name": argument.name,
                "shape": list(map(str, tensor.lengths)),
                "type": stored_type(buffer),
                "per_position": (full - empty) // step.PAST_STEP,
                "fixed": empty,
                "call": "/".join(calls.path(origin)),
                "line": f"{shown_path(origin.span.file)}:{origin.span.line}" if origin else "",
            }
        )
    each, fixed_bytes = (sum(row[key] for row in states) for key in ("per_position", "fixed"))
    return {
        "time": times[0],
        "batch": batch,
        "length": length,
        "sequences": sequences,
        "per_position": each,
        "fixed": fixed_bytes,
        "granule": step.PAST_STEP,
        "bytes": sequences * (each * padded(length, step.PAST_STEP) + fixed_bytes),
        "states": states,
    }


def _state_behind(value: Any) -> Any:
    behind = argument_behind(value) if updated(value) is not None else None
    return behind and behind[0]
