"""Parameter trees: where their leaves are, in a module and in a flat dict."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from presk.frontend import types
from presk.frontend.program import Module
from presk.frontend.types import Composition, Instance, Stack, Tensor, Tree
from presk.support.diagnostics import error
from presk.support.source import Place
from presk.targets.torch.code import Code
from presk.targets.torch.names import Names

MAX_UNROLLED = 10_000

Path = tuple[str | int, ...]
"""Names of attributes, and numbers of layers."""


def members(tree: Instance | Composition) -> list[tuple[str, Tensor | Tree]]:
    if isinstance(tree, Composition):
        return [(f"_{n}", part) for n, part in enumerate(tree.parts)]
    module = tree.module
    rewrite = types.substitution(dict(zip(module.dims.values(), tree.arguments)))
    params = [(name, rewrite.tensor(param.type)) for name, param in module.params.items()]
    return [*params, *((name, rewrite.tree(use.tree)) for name, use in module.uses.items())]


def leaves(tree: Tree, names: Names) -> Iterator[tuple[Path, Tensor]]:
    """Of a stack, those of the first layer. Equal sub-trees are visited once."""
    pending: list[tuple[Path, Tensor | Tree]] = [((), tree)]
    seen = set[Tree]()
    while pending:
        path, part = pending.pop()
        if isinstance(part, Tensor):
            yield path, part
        elif part not in seen:
            seen.add(part)
            if isinstance(part, Stack):
                pending += [((*path, 0), part.layer)] * bool(part.count.constant)
            else:
                pending += [((*path, names.field(n)), m) for n, m in reversed(members(part))]


def leaf_of(tree: Code, path: Path) -> Code:
    if tree.is_module:
        return tree.then("".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path))
    return tree.then(f'["{".".join(map(str, path))}"]')


def counts(tree: Tree) -> list[int]:
    """How many layers each of the stacks at the top of `tree` has."""
    found = []
    while isinstance(tree, Stack):
        found.append(tree.count.constant or 0)
        tree = tree.layer
    return found


def layers(counts: list[int], at: Place) -> Iterator[Path]:
    if math.prod(counts) > MAX_UNROLLED:
        message = f"a stack of more than {MAX_UNROLLED:,} layers cannot be written out"
        raise error("E8001", message, at.span, help="use --stack loop")
    return itertools.product(*map(range, counts)) if all(counts) else iter(())


def constructor_dims(module: Module) -> list[list[str]]:
    """The variables that each argument stands for: type parameters, then the leaves' `dim`s.

    As on the command line, the `dim`s of two files are one if their names are.
    """
    by_name: dict[str, list[str]] = {}
    for variable in sorted(module.leaf_dims, key=types.serial_of):
        by_name.setdefault(types.name_of(variable), []).append(variable)
    return [*([variable] for variable in module.dims.values()), *by_name.values()]
