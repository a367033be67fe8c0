"""From the program as written to one flat function of tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.dialects.presk.declarations import SCOPES
from presk.passes.presk_to_core.entries import Lowered, Request, lower_entry, lower_function
from presk.passes.presk_to_core.inline import Mode
from presk.passes.presk_to_core.program import Program
from presk.passes.presk_to_core.training import lower_training
from presk.support.diagnostics import PreskError, UsageError
from presk.support.settings import parse_settings
from presk.support.training import ENTRIES, StepOptions


@dataclass(frozen=True)
class PreskToCorePass(ModulePass):
    """Presk to Core: the entry, with all that it calls inlined and its trees taken apart.

    A stack becomes a `core.fold` and a `grad` a `core.gradient`. Every op keeps the site and span
    of the function that it was written in. Without `entry`, each function of the main file that
    can be an entry is lowered. The fields are those of `presk.driver.options.Options`.
    """

    name = "presk-to-core"
    entry: str | None = None
    dims: tuple[str, ...] = ()
    prefix_rank: int | None = 1
    training: bool = False
    greedy: bool = False
    scores: bool = False
    unroll: bool = False
    step: str = ""

    @property
    def _request(self) -> Request:
        mode = Mode(self.training, self.greedy, self.scores, self.unroll)
        return Request(dict(parse_settings("dims", self.dims)), self.prefix_rank, mode)

    def lower(self, module: ModuleOp) -> list[Lowered]:
        """The function and the signature of each entry. `module` stays as it is."""
        if self.entry is None:
            return self.lower_each(module)
        if self.entry in ENTRIES:
            step = StepOptions.from_text(self.step)
            return [lower_training(Program(module), self.entry, self._request, step)]
        return [lower_entry(Program(module), self.entry, self._request)]

    def lower_each(
        self, module: ModuleOp, wanted: Callable[[str], bool] | None = None
    ) -> list[Lowered]:
        """Of the main file's functions, or of those whose names are `wanted`, all that can be."""
        program, request, lowered = Program(module), self._request.for_any_entry(), []
        for function in program.functions(*(SCOPES if wanted else ["main"])):
            if wanted is None or wanted(function.header.data.name):
                with suppress(PreskError):
                    lowered.append(lower_function(program, function, request))
        return lowered

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        written = [each for each in op.ops if each.dialect_name() == "presk"]
        if not written and op.body.block.first_op is not None:
            return
        for function, signature in self.lower(op):
            if function is None:
                raise UsageError(
                    f"`{signature.entry}` only draws numbers, and has no Core function"
                )
            op.body.block.add_op(function)
        for each in written:
            op.body.block.erase_op(each)
