"""All that a plug-in needs of presk. These names keep working; docs/plugins.md explains them."""

from presk.chips import (
    Activations,
    After,
    Attention,
    Before,
    Bound,
    Contract,
    CpuShim,
    Decompose,
    End,
    Graph,
    Group,
    Kept,
    Native,
    Nest,
    Refuse,
    Rule,
    Shim,
)
from presk.dialects.core.base import TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.index_form import Call, Index, Literal, Piece, Position, Reduction
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.terms import Pullback, Term
from presk.dialects.core.types import tensor_of
from presk.numerics import elementary
from presk.numerics.machine import Number
from presk.numerics.reals import Reals
from presk.passes.core.rewriting import replace
from presk.plugin.operations import Elementwise, Op
from presk.plugin.universe import FusedClass, Universe
from presk.support.dims import Dim

__all__ = [  # noqa: RUF022
    "Universe",
    # Passes
    "Builder",
    "MapOp",
    "TensorOp",
    "replace",
    "tensor_of",
    # Ops
    "Elementwise",
    "Op",
    "Dim",
    "Evaluation",
    "Reals",
    "Pullback",
    "Term",
    "Number",
    "elementary",
    "Call",
    "Index",
    "Literal",
    "Piece",
    "Position",
    "Reduction",
    # Chips
    "Shim",
    "CpuShim",
    "Native",
    "Decompose",
    "Refuse",
    "Graph",
    "Group",
    "Nest",
    "FusedClass",
    "Rule",
    "Before",
    "After",
    "End",
    "Contract",
    "Activations",
    "Attention",
    "Bound",
    "Kept",
]
