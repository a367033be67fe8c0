"""Records the calls that inlining removes, so that reports can show the program as written."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from presk.dialects.presk.declarations import FunctionDefinitionOp
from presk.dialects.presk.expressions import CallingOp, FieldOp, StackCallOp
from presk.dialects.presk.types import Instance, Stack, TreeType
from presk.passes.presk_to_core.dimensions import Frame
from presk.passes.presk_to_core.values import Layers, Value
from presk.support.spans import Inlined, Origin


def within(origin: Origin | None, call: Inlined | None) -> Origin | None:
    if origin is None or call is None:
        return origin
    return Origin(origin.site, origin.span, call, origin.mark)


def inlined(
    op: CallingOp,
    callee: FunctionDefinitionOp,
    arguments: Sequence[Value],
    caller: Frame,
    origin: Origin | None,
) -> Inlined | None:
    if origin is None:
        return None
    label, instance, layers = (name := callee.header.data.name), "", None
    if op.operands and isinstance(type := op.operands[0].type, TreeType):
        tree, field = type.data, op.operands[0].owner
        while isinstance(tree, Stack):
            tree = tree.layer
        if isinstance(tree, Instance) and name.startswith(tree.module.partition("#")[0] + "."):
            lengths = ", ".join(str(caller.resolve(dim) or dim) for dim in tree.arguments)
            instance = name.partition(".")[0] + (lengths and f"{{{lengths}}}")
            label = field.field.data if isinstance(field, FieldOp) else name
    if isinstance(op, StackCallOp):
        layers, stack = 1, arguments[0]
        while isinstance(stack, Layers):
            layers, stack = layers * stack.count, stack.layer
    pairs = zip(arguments, callee.formals)
    formals: dict[object, str] = {v: formal for v, (formal, _) in pairs if isinstance(v, SSAValue)}
    return Inlined(origin, name, label, instance, layers, formals)
