"""The FPGA engine as a chip: `engine`, `engine:BUILD` or `engine:BUILD:one_word`."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from xdsl.ir import Block, SSAValue

from presk.chips.contract import Activations, Attention, Bound, Contract, Kept
from presk.chips.families import load_families
from presk.chips.graph import Graph, Group
from presk.chips.shim import Answer, Decompose, Native, Refuse, Shim
from presk.dialects.core.structure import FoldOp, FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import CLASSES
from presk.engine.build import Build, load_build
from presk.engine.layout import GROUP
from presk.engine.tables import PER_BLOCK, TWO_WORDS
from presk.numerics.formats import F32

DECLARATIONS = Path(__file__).with_name("KERNEL_FAMILIES.toml")

_WORDS = ("one_word", "two_words")
_LACKING = {
    "scatter": "no job writes where a value says",
    "argmax": "an arg-max can only choose the token",
    "draw": "sampling is the host's",
}


def chip_name(build: str, knobs: int) -> str:
    return f"engine:{build}:{_WORDS[bool(knobs & TWO_WORDS)]}"


class EngineShim(Shim):
    ANSWERS: ClassVar[dict[str, Answer]] = {
        # One job makes a whole row, so nothing is gained by tiles.
        **dict.fromkeys(("chain", "gated", "softmax", "add_norm", "norm", "rows"), Decompose()),
        **dict.fromkeys(("epilogue", "rotation", "head_argmax", "quantizing"), Decompose()),
        "attention": Native(),
    }
    FAMILIES: ClassVar = DECLARATIONS

    def __init__(self, name: str = "engine") -> None:
        build, _, words = name.partition(":")[2].rpartition(":")
        if words not in _WORDS:
            build, words = name.partition(":")[2], _WORDS[1]
        self.build: Build = load_build(build or "small")
        self.knobs = PER_BLOCK | TWO_WORDS * _WORDS.index(words)
        self.activations = Activations(1 + _WORDS.index(words), scale_bits=1, block=GROUP)
        self._varying: dict[SSAValue, bool] = {}
        # A class from a plug-in is made of parts that are judged one by one.
        self.ANSWERS = dict.fromkeys(CLASSES, Decompose()) | self.ANSWERS  # type: ignore

    def name(self) -> str:
        return chip_name(self.build.name, self.knobs)

    def bits(self) -> str:
        """All of the chip that decides a bit, as a certificate names it."""
        return chip_name(self.build.fp, self.knobs)

    def weight_formats(self) -> list[str]:
        """The integers that a product is declared for, with these activations."""
        matvec = next(each for each in load_families(DECLARATIONS) if each.implements("linear"))
        x = f"int{8 * self.activations.words}"
        return [point.values["w"] for point in matvec.points if point.agrees({"x": x})]

    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        """What depends only on parameters and positions is a table, and may be anything."""
        for nest in op.nests:
            if not any(self._varies(read.source) for read in nest.reads):
                continue
            pipeline = nest.op.pipeline.data
            if nest.kind in _LACKING:
                return Refuse(_LACKING[nest.kind])
            for format in (pipeline.arith, pipeline.accum, pipeline.product or F32):
                if format != F32:
                    return Refuse(f"it computes in {format}, and the engine only in f32")
        return None

    def _varies(self, value: SSAValue) -> bool:
        """Whether it depends on the tokens."""
        if value not in self._varying:
            self._varying[value] = any(map(self._varies, _sources(value))) or _is_tokens(value)
        return self._varying[value]

    def numerics(self) -> Contract:
        # Attend divides by the sum of its weights last, and so rounds apart from its parts.
        fused = Bound(block=(self.build.max_ring_rows + 2) * 2.0**-23)
        narrow = Attention(keys_and_values=Kept("f16"))
        words = _WORDS[bool(self.knobs & TWO_WORDS)]
        return Contract(words, self.activations, Kept("f16"), Kept("f32"), narrow, fused, 32)


def _sources(value: SSAValue) -> list[SSAValue]:
    owner = value.owner
    if isinstance(owner, Block):
        fold = owner.parent_op()
        return [fold.operands[owner.args.index(value)]] if isinstance(fold, FoldOp) else []
    read = (operand for op in owner.walk() for operand in op.operands)
    return [each for each in read if not owner.is_ancestor(each.owner)]


def _is_tokens(value: SSAValue) -> bool:
    function = value.owner.parent_op()
    if not isinstance(value.owner, Block) or not isinstance(function, FunctionOp):
        return False
    return tensor_of(value).kind == "idx" and not function.arguments[value].name.startswith("$")
