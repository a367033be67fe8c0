"""How the arguments of a function are stored."""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import SSAValue

from presk.analysis.formats import (
    is_real,
)
from presk.analysis.nodes import mark_weights
from presk.dialects.core.structure import (
    FunctionOp,
    InterfaceAttr,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import (
    Storage,
    stored_format,
)
from presk.numerics.formats import NAMED, Format, container, holds
from presk.numerics.realization import GroupedQuantizer, Quantizer, Realization
from presk.numerics.storage import FLOATS
from presk.passes.core.round import given_format
from presk.support.diagnostics import UsageError


def store_arguments(
    function: FunctionOp, realization: Realization, weights: dict[str, str]
) -> tuple[dict[SSAValue, Storage], dict[SSAValue, Format], dict[SSAValue, Format]]:
    """Each one's storage, its format, and the narrowest format that is known to hold it.

    Only what `weights` or the realization names stays a parameter, and is packed.
    """
    entry, old = function.entry.data, function.arguments
    if unknown := weights.keys() - {argument.name for argument in old.values()}:
        raise UsageError(f"`{entry}` has no argument `{min(unknown)}`")
    plain = (a.name for v, a in old.items() if is_real(v) and a.role in ("parameter", "input"))
    realization.require_parameters(entry, plain)
    storage, given, exact, arguments = {}, {}, {}, []
    for value, argument in old.items():
        tensor, name, role = tensor_of(value), argument.name, "parameter"
        at_rest, format = realization.at_rest(name), given_format(realization, argument)
        if name in weights and (tensor.kind != "real" or argument.role == "state"):
            raise UsageError(f"`{name}` holds no weights")
        if isinstance(at_rest, GroupedQuantizer):
            grouping = at_rest.grouping(name, [axis.name for axis in tensor.axes])
            storage[value] = Storage("i8", values=str(grouping))
        elif isinstance(at_rest, Quantizer):
            over = at_rest.axis(name, [axis.name for axis in tensor.axes])
            storage[value] = Storage("i8", values=str(at_rest), over=over)
        elif at_rest or name in weights or realization.is_folded(name):
            format = at_rest or realization.default
            storage[value] = _packed(name, format, weights.get(name) or container(format))
        else:
            role = "state" if argument.role == "state" else "input"
            storage[value] = Storage(stored_format(tensor.kind, str(format)))
        narrow = NAMED.get(storage[value].format, format)
        given[value], exact[value] = format, narrow if holds(format, narrow) else format
        arguments.append(replace(argument, role=role))
    function.interface = InterfaceAttr(replace(function.interface.data, arguments=tuple(arguments)))
    mark_weights(function, list(old.values()), realization)
    return storage, given, exact


def _packed(name: str, format: Format, stored: str) -> Storage:
    narrow = NAMED[stored] if stored in FLOATS else None
    if narrow is None or not (holds(format, narrow) or stored == container(format)):
        raise UsageError(f"`{name}` cannot be stored as {stored} under {format}")
    return Storage(stored, values="" if holds(format, narrow) else str(format))
