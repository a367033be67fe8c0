from typing import ClassVar

from presk.plugin import Activations, Contract, CpuShim, Decompose, Refuse, Universe


class Quantizing(CpuShim):
    """Reads `x`, of 96 elements a row, as integers."""

    def activation(self, consumer, operand, graph):
        (length,) = consumer.reduction.over.values()
        return Activations() if operand == 0 and length.constant == 96 else None

    def numerics(self):
        return Contract("int8", Activations())


class Refusing(Quantizing):
    ANSWERS: ClassVar = {kind: Refuse(f"no {kind} unit") for kind in CpuShim.ANSWERS}


class Picky(CpuShim):
    ANSWERS: ClassVar = {**CpuShim.ANSWERS, "chain": Decompose(), "norm": Refuse("no roots")}

    def name(self):
        return "picky"

    def fits(self, op, graph):
        return Refuse("it has no adder") if op.kind == "nest" and op.count("sum") else None


UNIVERSE = Universe(chips={"quantizing": Quantizing, "refusing": Refusing, "picky": Picky})
