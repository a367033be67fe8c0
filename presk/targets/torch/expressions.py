"""What a body holds besides tensor ops: numbers, tuples, trees, calls and function values."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from presk.frontend import types
from presk.frontend.program import Function, Value
from presk.frontend.types import Params, Tensor, Tree, Type
from presk.support.diagnostics import PreskError
from presk.support.dims import Dim
from presk.support.hyperparameters import compute
from presk.targets.torch import trees
from presk.targets.torch.code import INDENT, Code, binary, call, listed, number, prefixed, tupled
from presk.targets.torch.context import DEVICE, DTYPE, TRAINING, no_form
from presk.targets.torch.operations import LARGEST_INTEGER, OPERATORS

if TYPE_CHECKING:
    from presk.targets.torch.functions import FunctionPrinter


def _literal(p: FunctionPrinter, value: Value) -> Code:
    known = value.details["value"]
    if (constant := p.constant_at(value.at)) and repr(constant.known) == repr(known):
        return constant
    return number(known)


def _arithmetic(p: FunctionPrinter, value: Value) -> Code:
    operation, operands = value.details["operation"], [p.code(x) for x in value.operands]
    is_integer, known = value.type in (types.NAT, types.INT), None
    if len(given := [x.known for x in operands if x.known is not None]) == len(operands):
        with suppress(PreskError):
            known = compute(operation, str(value.type), given)
    left, right = operands[0], operands[-1]
    if operation == "neg":
        code = prefixed("-", left)
    elif operation == "pow":
        code = binary(left, "**", right) if is_integer else call(p.unit.read("_power"), left, right)
    elif operation != "div" or (not is_integer and right.known):
        code = binary(left, OPERATORS[operation], right)
    elif value.operands[0].type == types.NAT:
        code = binary(left, "//", right)
    else:
        code = call(p.unit.read("_quotient" if is_integer else "_divide"), left, right)
    return replace(code, is_number=True, known=known)


def _inject(p: FunctionPrinter, value: Value) -> Code:
    code = p.code(value.operands[0])
    if isinstance(code.known, int) and abs(code.known) >= LARGEST_INTEGER:
        return replace(call("float", code), is_number=True, known=float(code.known))
    return replace(code, is_number=True)


def _tuple(p: FunctionPrinter, value: Value) -> Code:
    return Code(tupled(map(p.passed, value.operands)))


def _field(p: FunctionPrinter, value: Value) -> Code:
    owner, name = value.operands[0], p.unit.names.field(value.details["field"])
    assert isinstance(owner.type, Params)
    tree, counts = p.code(owner), trees.counts(owner.type.tree)
    if tree.is_module and not counts:
        return replace(tree.then(f".{name}"), is_module=isinstance(value.type, Params))
    if not isinstance(value.type, Tensor):
        stacks = [f"stacks={len(counts)}"] * bool(counts)
        return call(p.unit.read("_field"), p.passed(owner), f'"{name}"', *stacks)
    if not counts:
        return trees.leaf_of(tree, (name,))
    if 0 in counts:
        return p.surroundings.filled(p.shape(value.type, value), number(0))
    return call(p.unit.read("_stacked"), p.passed(owner), f'"{name}"', *counts)


def _arguments(p: FunctionPrinter, value: Value) -> tuple[list[Code], dict[str, str]]:
    """Those after a member's tree, less the last ones that are left to their defaults."""
    callee: Function = value.details["callee"]
    interface = p.unit.interfaces[callee]
    given = [x for x in value.operands[bool(callee.module) :] if not isinstance(x.type, Tree)]
    for _ in range(min(interface.defaults, len(given) - (value.op == "stack_call"))):
        if given[-1].op == "literal" and given[-1].at == value.at:
            given.pop()
    keywords = {name: _keyword(p, value, key) for key, name in interface.keywords.items()}
    return [p.passed(x) for x in given], keywords


def _keyword(p: FunctionPrinter, value: Value, key: str) -> str:
    if key == DTYPE:
        return p.surroundings.dtype
    if key == DEVICE:
        return p.surroundings.device
    if key == TRAINING:
        return p.surroundings.keyword(TRAINING)
    return str(p.dimension(value.details["dims"].get(key, Dim.of(key)), value))


def _invoked(function: Code | str, arguments: list[Code], keywords: dict[str, str]) -> Code:
    return call(function, *arguments, *(f"{name}={text}" for name, text in keywords.items()))


def _method(module: Code, name: str) -> Code:
    return module if name == "forward" and module.text != "self" else module.then(f".{name}")


def _call(p: FunctionPrinter, value: Value) -> Code:
    callee: Function = value.details["callee"]
    arguments, keywords = _arguments(p, value)
    if callee.module is None:
        return _invoked(p.unit.reference(callee, value.at), arguments, keywords)
    tree, name = p.code(value.operands[0]), p.unit.interfaces[callee].name
    if tree.is_module:
        return _invoked(_method(tree, name), arguments, keywords)
    rest = [tree, tupled(arguments)]
    if keywords:
        rest.append("{" + listed(f'"{key}": {text}' for key, text in keywords.items()) + "}")
    if name == "forward":
        return call("torch.func.functional_call", _bare(p, value), *rest)
    return call(p.unit.read("_call_member"), _bare(p, value), f'"{name}"', *rest)


def _bare(p: FunctionPrinter, value: Value) -> Code:
    """Its parameters are never read, so the `dim`s of their shapes can be any that make shapes."""
    module, dims = value.details["callee"].module, value.details["dims"]
    arguments = [p.dimension(dims[variable], value) for variable in module.dims.values()]
    for variable, *_ in trees.constructor_dims(module)[len(arguments) :]:
        is_told = p.surroundings.tells(Dim.of(variable))
        arguments.append(p.surroundings.variable(variable) if is_told else number(1))
    return call(p.unit.read("_bare"), p.unit.reference(module, value.at), *arguments)


def _stack_call(p: FunctionPrinter, value: Value) -> Code:
    owner, name = value.operands[0], p.unit.interfaces[value.details["callee"]].name
    assert isinstance(owner.type, Params)
    (first, *others), keywords = _arguments(p, value)
    others = [p.held(argument) for argument in others]
    carried, layers, counts = p.target(value, "h"), p.code(owner), trees.counts(owner.type.tree)
    p.assign(carried, first, value)

    def step(layer: Code) -> str:
        return f"{carried} = {_invoked(_method(layer, name), [carried, *others], keywords)}"

    if p.unit.unrolls:
        p.lines += [step(trees.leaf_of(layers, path)) for path in trees.layers(counts, value.at)]
        return carried
    for depth in range(len(counts)):
        layer = p.temporary("layer")
        p.lines.append(f"{INDENT * depth}for {layer} in {layers}:")
        layers = layer
    p.lines.append(INDENT * len(counts) + step(layers))
    return carried


def _apply(p: FunctionPrinter, value: Value) -> Code:
    function, *arguments = value.operands
    return call(p.code(function), *map(p.passed, arguments))


def is_all_real(p: FunctionPrinter, type: Type) -> bool:
    """Whether `torch.func` takes such a value as it is."""
    if isinstance(type, types.Tuple):
        return all(is_all_real(p, item) for item in type.items)
    if isinstance(type, Params):
        return any(True for _ in trees.leaves(type.tree, p.unit.names))
    return isinstance(type, Tensor) and type.kind == "real"


def _grad(p: FunctionPrinter, value: Value) -> Code:
    is_plain = is_all_real(p, types.children(value.type)[0])
    function = "torch.func.grad" if is_plain else p.unit.read("_grad")
    return call(function, p.code(value.operands[0]))


def _product(p: FunctionPrinter, value: Value) -> Code:
    return call(p.unit.read(f"_{value.op}"), p.code(value.operands[0]))


def _places(type: Type, axis: str) -> str:
    """Where each tensor of a value has the axis."""
    if isinstance(type, types.Tuple):
        return tupled(_places(item, axis) for item in type.items)
    assert isinstance(type, Tensor)
    return str(type.names.index(axis) - len(type.axes))


def _repeat(p: FunctionPrinter, value: Value) -> Code:
    (function, start, sequence), axis = value.operands, value.details["axis"]
    f = p.code(function)
    if len(types.children(function.type)) != 3:
        f = call(p.unit.read("_spread"), f)
    arguments = [f, p.passed(start), p.passed(sequence)]
    if value.op == "loop":
        return call(p.unit.read("_loop"), *arguments)
    places = _places(sequence.type, axis), _places(types.children(value.type)[1], axis)
    backward = ["reverse=True"] * (value.op == "scan_back")
    return call(p.unit.read("_scan"), *arguments, *places, *backward)


def _cumsum(p: FunctionPrinter, value: Value) -> Code:
    return p.code(value.operands[0]).then(f".cumsum({_places(value.type, value.details['axis'])})")


def _dropout(p: FunctionPrinter, value: Value) -> Code:
    rate, _, x = value.operands
    share = p.code(rate)
    if isinstance(rate.type, Tensor) and not share.is_number:
        share = call("float", share.then(".detach()"))
    return call(p.unit.functional("dropout"), p.passed(x), share, p.surroundings.keyword(TRAINING))


def unknown(_: FunctionPrinter, value: Value) -> Code:
    raise no_form(f"the operation `{value.op}`", value.at)


EXPRESSIONS: dict[str, Callable[[FunctionPrinter, Value], Code]] = {
    "literal": _literal,
    "arithmetic": _arithmetic,
    "inject": _inject,
    "tuple": _tuple,
    "field": _field,
    "call": _call,
    "stack_call": _stack_call,
    "lambda": lambda p, value: p.function_value(value),
    "apply": _apply,
    "grad": _grad,
    "dropout": _dropout,
    "cumsum": _cumsum,
    **dict.fromkeys(("vjp", "jvp"), _product),
    **dict.fromkeys(("scan", "scan_back", "loop"), _repeat),
}
"""By the op of a typed `Value` that has no subscripts."""
