"""Whether a function can be an objective or generate tokens, and whether data fits an objective."""

from __future__ import annotations

import os

from presk.frontend import types
from presk.frontend.program import Function, Module
from presk.frontend.report import Fault
from presk.frontend.types import Tensor, Type
from presk.support.diagnostics import PreskError
from presk.support.dims import Dim
from presk.support.source import Place

GENERATOR = "`fn f(θ : params M, [k : key,] ctx : idx[V][batch: B, seq: T]) -> idx[V][batch: B]`"
_OBJECTIVE = "`fn f(θ : params M, [k : key,] batch : τ) -> ℝ[]`"


def unfit(function: Function, role: str, reason: str, at: Place) -> Fault:
    form = GENERATOR if role == "generate tokens" else _OBJECTIVE
    also = [(function.syntax.name.at, "declared here")]
    help = f"it must be {form}; further formals need defaults"
    return Fault("E2010", f"`{function.name}` cannot {role}: {reason}", at, also=also, help=help)


def _input(function: Function, model: Module) -> Type | str:
    """The type of the formal after the tree and the key, or why there is none."""
    formals = list(function.formals)
    if not formals or formals.pop(0).type != types.Params(model.instance):
        return f"its first formal is not `params {model.name}`"
    if formals and formals[0].type == types.KEY:
        del formals[0]
    if not formals:
        return "it has no formal for its input"
    for formal in formals[1:]:
        if formal.default is None:
            return f"its formal `{formal.name}` has no default"
    return formals[0].type


def why_no_generator(function: Function, model: Module) -> str | None:
    if isinstance(context := _input(function, model), str):
        return context
    match context:
        case Tensor(kind="idx", prefix=None, names=["batch", "seq"]):
            wanted = context.with_axes(context.axes[0])
            is_right = function.syntax.result is not None and function.result == wanted
            return None if is_right else f"it is not declared to return `{wanted}`"
    return f"its context is `{context}`"


def sample_type(objective: Function, model: Module, at: Place) -> Type | None:
    """One sample of the objective's batch. None if the objective itself has an error."""

    def sample(batch: Type) -> Type:
        if isinstance(batch, types.Tuple):
            return types.Tuple(tuple(map(sample, batch.items)))
        if not isinstance(batch, Tensor) or batch.prefix or "batch" not in batch.names:
            reason = f"its batch holds `{batch}`, which is no closed tensor with an axis `batch`"
            raise unfit(objective, "be the objective", reason, at)
        n = batch.names.index("batch")
        return batch.replacing(n)

    if isinstance(batch := _input(objective, model), str):
        raise unfit(objective, "be the objective", batch, at)
    found = sample(batch)
    if objective.result not in (None, types.REAL):
        raise unfit(objective, "be the objective", f"it returns `{objective.result}`", at)
    return found if objective.result else None


def check_data(path: str, sample: Type, at: Place) -> None:
    if not os.path.exists(path):
        help = "`presk data` makes one; it is needed only to train"
        raise Fault("W0002", f"the data file `{path}` does not exist", at, help=help)
    from presk.io.pskd.header import read_header

    try:
        header = read_header(path)
    except PreskError as failure:
        reason = failure.diagnostics[0].message if failure.diagnostics else failure
        raise Fault("E2010", f"the data file cannot be used: {reason}", at) from None
    if not _matches(sample, header.type, {}):
        message = f"the samples of `{path}` are `{header.text}`"
        raise Fault("E2010", message, at, f"the objective needs samples of `{sample}`")


def _matches(sample: Type, stored: object, bound: dict[Dim, int]) -> bool:
    from presk.io.pskd.types import Leaf

    def fits(dim: Dim, size: int) -> bool:
        is_variable = len(dim.terms) == 1 and dim == Dim.of(dim.variables[0])
        return (bound.setdefault(dim, size) if is_variable else dim.constant) == size

    if not isinstance(stored, Leaf):
        if not isinstance(sample, types.Tuple) or type(stored) is not tuple:
            return False
        pairs = zip(sample.items, stored)
        return len(sample.items) == len(stored) and all(_matches(a, b, bound) for a, b in pairs)
    if not isinstance(sample, Tensor) or len(sample.axes) != len(stored.shape):
        return False
    if not all(fits(axis.length, size) for axis, size in zip(sample.axes, stored.shape)):
        return False
    if "real" in (sample.kind, stored.kind):
        return sample.kind == stored.kind
    limit = 2 if stored.kind == "mask" else stored.bound
    wanted = Dim.of(2) if sample.kind == "mask" else sample.bound
    return fits(wanted, limit) if wanted.constant is None else wanted.constant >= limit
