"""From the program as written to one flat function of tensors."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.dialects.core.structure import FunctionOp
from presk.passes.presk_to_core.entries import Request, lower_entry, lower_function
from presk.passes.presk_to_core.inline import Mode
from presk.passes.presk_to_core.program import Program
from presk.support.diagnostics import PreskError
from presk.support.settings import parse_settings
from presk.support.signature import Signature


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
    prefix_rank: int | None = None
    training: bool = False
    greedy: bool = False
    unroll: bool = False

    def lower(self, module: ModuleOp) -> tuple[ModuleOp, list[Signature]]:
        """A new module, and the signature of each entry. `module` stays as it is."""
        mode = Mode(self.training, self.greedy, self.unroll)
        request = Request(dict(parse_settings("dims", self.dims)), self.prefix_rank, mode)
        program = Program(module)
        lowered: list[tuple[FunctionOp | None, Signature]] = []
        if self.entry is not None:
            lowered.append(lower_entry(program, self.entry, request))
        else:
            for function in program.own_functions():
                with suppress(PreskError):
                    lowered.append(lower_function(program, function, request.for_any_entry()))
        functions = [function for function, _ in lowered if function is not None]
        return ModuleOp(functions), [signature for _, signature in lowered]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        written = [each for each in op.ops if each.dialect_name() == "presk"]
        if not written and op.body.block.first_op is not None:
            return
        for function in list(self.lower(op)[0].ops):
            function.detach()
            op.body.block.add_op(function)
        for each in written:
            op.body.block.erase_op(each)
