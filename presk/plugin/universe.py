"""What a plug-in offers, and how it is put in place."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import xdsl.universe
from xdsl.ir import Dialect

from presk.chips import Answer, Shim, chip_names, register_chip, register_class, registered
from presk.dialects.core.base import TensorOp
from presk.frontend.builtins import BUILTINS, Forms
from presk.frontend.foreign import FOREIGN_BUILTINS, FOREIGN_OPS
from presk.frontend.lexer import RESERVED
from presk.numerics.scalars import SCALARS
from presk.plugin.operations import Elementwise, Op
from presk.support.diagnostics import UsageError
from presk.support.plugins import clash, owner

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TAKEN = {*RESERVED, "Real", "uniform"}


@dataclass(frozen=True)
class FusedClass:
    """A new class of fused op, with the answers of the chips `cpu` and `unfused`."""

    name: str
    description: str
    answers: Mapping[str, Answer]


class Universe(xdsl.universe.Universe):
    """xDSL's `Universe`, with functions, ops and chips. `files` are data that the plug-in reads."""

    def __init__(
        self,
        *,
        functions: Sequence[Elementwise] = (),
        ops: Sequence[type[Op]] = (),
        chips: Mapping[str, Callable[[], Shim]] | None = None,
        classes: Sequence[FusedClass] = (),
        files: Sequence[str | os.PathLike[str]] = (),
        **tables: Any,
    ) -> None:
        super().__init__(**tables)
        self.functions, self.ops, self.classes = tuple(functions), tuple(ops), tuple(classes)
        self.chips, self.files = dict(chips or {}), {os.fspath(file) for file in files}
        if not all(isinstance(function, Elementwise) for function in self.functions):
            raise UsageError("each of its `functions` must be an `Elementwise`")
        dialects: dict[str, list[Any]] = {}
        for op in self.ops:
            _check_op(op)
            dialects.setdefault(op.dialect_name(), []).append(op)
        made = {name: partial(Dialect, name, members) for name, members in dialects.items()}
        self.all_dialects = made | self.all_dialects
        self.builtins = [f.name for f in self.functions] + [o.BUILTIN for o in self.ops]

    @contextmanager
    def installed(self, plugin: str) -> Iterator[None]:
        """presk's loader enters this. A failure leaves nothing behind."""
        with ExitStack() as undo:

            def put(table: dict[str, Any], name: str, value: Any) -> None:
                table[name] = value
                undo.callback(table.pop, name)

            def put_builtin(name: str, forms: Forms) -> None:
                _check_builtin(name)
                put(FOREIGN_BUILTINS, name, forms)

            for function in self.functions:
                put_builtin(function.name, function.forms())
                put(SCALARS, function.name, function.row(plugin))
            for op in self.ops:
                if op.name in FOREIGN_OPS:
                    raise UsageError(f"it has two ops named `{op.name}`")
                put(FOREIGN_OPS, op.name, op)
                if op.BUILTIN is not None:
                    put_builtin(op.BUILTIN, op.forms())
            if self.chips or self.classes:
                undo.enter_context(registered())
                self._register_chips()
            yield

    def _register_chips(self) -> None:
        for each in self.classes:
            register_class(each.name, each.description, each.answers)
        for name, factory in self.chips.items():
            if name in chip_names():
                raise clash("chip", name, owner("chips", name))
            register_chip(name, factory)
            if (families := factory().FAMILIES) is not None:
                self.files.add(os.fspath(families))


def _check_op(op: Any) -> None:
    if not (isinstance(op, type) and issubclass(op, Op)):
        raise UsageError("each of its `ops` must be a subclass of `Op`")
    if "get_irdl_definition" not in vars(op):
        raise UsageError(f"{op.__name__} needs the decorator `@irdl_op_definition`")
    if "." not in op.name:
        raise UsageError(f"the name of the op `{op.name}` needs a prefix, as in `mine.{op.name}`")
    if not hasattr(op, "SHAPES") or op.meaning is TensorOp.meaning:
        raise UsageError(f"the op `{op.name}` needs `SHAPES` and a `meaning`")
    op.declared_typing()


def _check_builtin(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(f"`{name}` cannot name a builtin: use ASCII letters, digits and `_`")
    if name in FOREIGN_BUILTINS and owner("builtins", name) is None:
        raise UsageError(f"it has two builtins named `{name}`")
    if any(name in table for table in (FOREIGN_BUILTINS, BUILTINS, SCALARS, _TAKEN)):
        raise clash("builtin", name, owner("builtins", name))
