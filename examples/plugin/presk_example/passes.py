from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.plugin import Builder, MapOp, replace


@dataclass(frozen=True)
class SwapPass(ModulePass):
    """Core to Core: each elementwise `old` becomes `new`. It changes the meaning."""

    name = "example-swap"
    old: str = "sigmoid"
    new: str = "hard_sigmoid"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in list(op.walk()):
            if isinstance(each, MapOp) and each.function.data == self.old:
                build = Builder.replacing(each)
                swapped = build.map(self.new, *each.operands, subscripts=each.labels)
                replace(each, [swapped])
