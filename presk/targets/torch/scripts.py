"""The scripts beside the exported source: templates, with settings written as Python literals."""

from __future__ import annotations

import math
import pprint
import re
from collections.abc import Iterable, Mapping
from typing import Any

from presk.frontend import types
from presk.frontend.program import Function, Module
from presk.support.signature import NumberSpec, Spec, StackSpec, TensorSpec, TreeSpec, TupleSpec
from presk.targets.torch import trees
from presk.targets.torch.code import WIDTH, template
from presk.targets.torch.context import DEVICE, DTYPE, TRAINING, Interface
from presk.targets.torch.files import Sources
from presk.targets.torch.names import Names

_SLOT = re.compile(r"^# <(\w+)>$", re.MULTILINE)


def filled(name: str, **slots: str) -> str:
    """One pass, so that nothing in a slot's text is taken for a slot."""
    return _SLOT.sub(lambda found: slots[found[1]].rstrip("\n"), template(name))


def settings(**values: Any) -> str:
    def literal(name: str, value: Any) -> str:
        text = pprint.pformat(value, width=WIDTH - len(name) - 3, sort_dicts=False, compact=True)
        return text.replace("\n", "\n" + " " * (len(name) + 3))

    return "\n".join(f"{name} = {literal(name, value)}" for name, value in values.items())


def blocks(*texts: str) -> str:
    return "\n\n\n".join(text.strip("\n") for text in texts if text)


def optimizer_settings(fields: Mapping[str, Any]) -> str:
    names = ("lr", "betas", "eps", "weight_decay", "grad_clip", "schedule", "warmup")
    return settings(**{name.upper(): fields.get(name) for name in names})


def import_as(sources: Sources, owner: Module | Function, alias: str, name: str = "") -> str:
    if not name:
        is_function = isinstance(owner, Function)
        name = sources.interfaces[owner].name if is_function else sources.names.of[owner]
    return f"from {sources.names.stems[owner.file]} import {name} as {alias}"


def constructor_names(module: Module) -> list[str]:
    return [types.name_of(variable) for variable, *_ in trees.constructor_dims(module)]


def dimension_names(interface: Interface) -> dict[str, str]:
    """The name that `--dim` has for each keyword that is a dimension."""
    return {
        name: types.name_of(key).lstrip("?")
        for key, name in interface.keywords.items()
        if key not in (DTYPE, DEVICE, TRAINING)
    }


def keywords(interface: Interface, dims: Mapping[str, int] | str, **texts: str) -> list[str]:
    """`dims` are values, or the name of a dict of them. `texts` are for `dtype` and `training`.

    A dimension without a value is one that the entry never reads.
    """
    given = {interface.keywords[key]: texts[key] for key in texts if key in interface.keywords}
    for name, dim in dimension_names(interface).items():
        given[name] = f"{dims}[{dim!r}]" if isinstance(dims, str) else str(dims.get(dim, 1))
    return [f"{name}={text}" for name, text in given.items()]


def default_of(spec: NumberSpec) -> str:
    value = 1 if spec.default is None else spec.default
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def layout(spec: Spec, names: Names) -> Any:
    """What `pskd.read_params` takes."""
    if isinstance(spec, StackSpec):
        return ["stack", layout(spec.layer, names)]
    if isinstance(spec, TreeSpec):
        return {names.field(name): layout(member, names) for name, member in spec.fields}
    return None


def form(spec: Spec) -> Any:
    """What `test_conformance.decoded` takes."""
    match spec:
        case TupleSpec(items):
            return tuple(map(form, items))
        case StackSpec(_, layer):
            return ["stack", form(layer)]
        case TreeSpec(fields):
            return {name: form(member) for name, member in fields}
    return spec.kind if isinstance(spec, TensorSpec) else "number"


def renamed(names: Names) -> dict[str, str]:
    return {name: attribute for name, attribute in names.fields.items() if name != attribute}


def definition(head: str, lines: Iterable[str]) -> str:
    return "\n    ".join([f"def {head}:", *lines])
