"""Lets a Matvec job do the work of the job after it."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from presk.dialects import engine
from presk.dialects.engine import MapOp, MatvecOp, ReduceOp, size_of
from presk.dialects.syntax import origin_of


def _plain_product(value: SSAValue) -> MatvecOp | None:
    op = value.owner
    return op if isinstance(op, MatvecOp) and op["kind"] == "set" and value.has_one_use() else None


def _fold(op: engine.EngineOp, product: MatvecOp, kind: str, *others: SSAValue) -> None:
    inputs = [*product.operands, *others]
    Rewriter.replace_op(op, MatvecOp(inputs, size_of(op.result), origin_of(product), kind=kind))
    Rewriter.erase_op(product)


def ends_at(value: SSAValue, reader: Operation, order: dict[Operation, int]) -> bool:
    """Whether nothing later reads it, so that the sum can take its place."""
    readers = [use.operation for use in value.uses]
    is_shared = any(isinstance(op, engine.PartOp | engine.JoinOp) for op in (value.owner, *readers))
    return not is_shared and all(order.get(op, 0) <= order[reader] for op in readers)


@dataclass(frozen=True)
class FoldJobsPass(ModulePass):
    """Engine to engine: a Matvec adds its result to a row that ends there, or takes its arg-max.

    Ops that nothing reads are dropped. Changes no bit.
    """

    name = "engine-fold-jobs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = engine.only_program(op)
        for each in reversed(program.ops[1:]):
            if each.results and not each.result.first_use:
                Rewriter.erase_op(each)
        order: dict[Operation, int] = {each: n for n, each in enumerate(program.ops)}
        for each in program.ops:
            if isinstance(each, ReduceOp) and each["kind"] == "greedy":
                if product := _plain_product(each.operands[0]):
                    _fold(each, product, "greedy")
            elif isinstance(each, MapOp) and each["kind"] == "add" and each.operands[1:]:
                for value, other in (each.operands, each.operands[::-1]):
                    product, is_whole = _plain_product(value), value.type == other.type
                    is_free = product and other not in product.operands
                    if product and is_whole and is_free and ends_at(other, each, order):
                        _fold(each, product, "add", other)
                        break
