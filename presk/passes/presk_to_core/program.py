"""The declarations of a module in the Presk dialect, by symbol and by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import PassFailedException

from presk.dialects.presk.declarations import ConfigOp, FunctionDefinitionOp, ModuleDefinitionOp
from presk.dialects.presk.expressions import CallingOp
from presk.support.signature import Serving, Training

Declaration = TypeVar("Declaration", FunctionDefinitionOp, ModuleDefinitionOp)

_OF_A_RUN = (
    *("data", "batch", "shuffle", "take", "epochs", "checkpoint"),
    *("parallel", "replicas", "precision", "budget"),
)


class Program:
    def __init__(self, module: ModuleOp) -> None:
        ops = list(module.ops)
        self._functions = {
            o.header.data.symbol: o for o in ops if isinstance(o, FunctionDefinitionOp)
        }
        self._modules = {o.header.data.symbol: o for o in ops if isinstance(o, ModuleDefinitionOp)}
        self._configs = [op for op in ops if isinstance(op, ConfigOp)]
        self._sizes: dict[FunctionDefinitionOp, tuple[int, int]] = {}

    def function(self, symbol: str) -> FunctionDefinitionOp:
        if symbol not in self._functions:
            raise PassFailedException(f"there is no presk.function `{symbol}`")
        return self._functions[symbol]

    def module(self, symbol: str) -> ModuleDefinitionOp:
        if symbol not in self._modules:
            raise PassFailedException(f"there is no presk.module `{symbol}`")
        return self._modules[symbol]

    def functions(self, *scopes: str) -> list[FunctionDefinitionOp]:
        return [f for f in self._functions.values() if f.header.data.scope in scopes]

    def function_named(self, name: str) -> FunctionDefinitionOp | None:
        return _nearest(self._functions.values(), name)

    def module_named(self, name: str) -> ModuleDefinitionOp | None:
        return _nearest(self._modules.values(), name)

    def configs(self, kind: str) -> list[ConfigOp]:
        return [config for config in self._configs if config.kind.data == kind]

    @property
    def serving(self) -> Serving | None:
        for config in self.configs("inference"):
            fields = config.fields
            clauses = ("precision", "target", "batching", "cache")
            return Serving(
                fields["model"].partition("#")[0],
                fields.get("generate", "").partition("#")[0] or None,
                fields.get("weights"),
                fields.get("tokenizer"),
                tuple((name, fields[name]) for name in clauses if name in fields),
                tuple(map(tuple, fields.get("budget", ()))),
                tuple(map(tuple, fields.get("batches", ()))),
            )
        return None

    @property
    def training(self) -> Training | None:
        for config in self.configs("training"):
            fields = config.fields
            blocks = {block.title.data: block for block in self.configs("optimizer")}
            given = {name: fields[name] for name in _OF_A_RUN if name in fields}
            return Training(
                fields["model"].partition("#")[0],
                fields["objective"].partition("#")[0],
                fields["optimizer"],
                tuple(blocks[fields["optimizer"]].fields.items()),
                **given,
            )
        return None

    def inlined_size(self, root: FunctionDefinitionOp) -> tuple[int, int]:
        """How many ops `root` has once its calls are inlined, and how deep those calls go."""
        waiting, entered = [root], set()
        while waiting:
            function = waiting[-1]
            ops = list(function.body.walk())
            callees = [self.function(o.callee.data.symbol) for o in ops if isinstance(o, CallingOp)]
            if not (unknown := [callee for callee in callees if callee not in self._sizes]):
                sizes = [self._sizes[callee] for callee in callees]
                depth = 1 + max((depth for _, depth in sizes), default=0)
                self._sizes[waiting.pop()] = len(ops) + sum(size for size, _ in sizes), depth
            elif function in entered:
                raise PassFailedException(f"`{function.header.data.name}` calls itself")
            else:
                entered.add(function)
                waiting += dict.fromkeys(unknown)
        return self._sizes[root]


def _nearest(declarations: Iterable[Declaration], name: str) -> Declaration | None:
    """The main file's, else a direct import's."""
    named = [each for each in declarations if each.header.data.name == name]
    for scope in ("main", "imported"):
        for each in named:
            if each.header.data.scope == scope:
                return each
    return None
