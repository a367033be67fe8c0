from typing import ClassVar

from presk.plugin import CpuShim, Decompose, Graph, Group, Refuse


class Lean(CpuShim):
    """This machine, as if it had no attention unit and room for three tiles."""

    ANSWERS: ClassVar = {**CpuShim.ANSWERS, "attention": Decompose()}

    def name(self) -> str:
        return "lean"

    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        if len(op.nests) > 3:
            return Refuse("it needs more than three tiles")
        return super().fits(op, graph)
