"""Core: first-order pure functions over ℝ, indices, masks and keys.

No machine types, buffers, closures or unrolled layers.
"""

from xdsl.ir import Dialect

from presk.dialects import syntax
from presk.dialects.core import (
    base,
    draws,
    elementwise,
    indexing,
    ranking,
    reductions,
    running,
    structure,
    types,
    views,
    windows,
)

CORE = Dialect(
    "core",
    [
        structure.FunctionOp,
        structure.FoldOp,
        structure.GradientOp,
        structure.YieldOp,
        elementwise.ConstantOp,
        elementwise.LengthOp,
        elementwise.MapOp,
        elementwise.RealOp,
        views.BroadcastOp,
        views.SliceOp,
        views.ConcatOp,
        views.ReshapeOp,
        windows.WindowOp,
        windows.PadOp,
        indexing.PositionsOp,
        indexing.ShiftOp,
        indexing.WrapOp,
        indexing.BlockRangeOp,
        indexing.GatherOp,
        indexing.ScatterOp,
        indexing.RememberOp,
        reductions.SumOp,
        reductions.MaximumOp,
        reductions.GreatestOp,
        reductions.AnyOp,
        reductions.ArgmaxOp,
        reductions.ContractOp,
        reductions.CheckOp,
        reductions.MeanOp,
        reductions.SoftmaxOp,
        reductions.CrossEntropyOp,
        ranking.TopKOp,
        running.RunningSumOp,
        draws.SplitKeyOp,
        draws.DropoutMaskOp,
        draws.SampleOp,
    ],
    [
        types.RealType,
        types.IdxType,
        types.MaskType,
        types.KeyType,
        base.SubscriptsAttr,
        elementwise.RationalAttr,
        structure.InterfaceAttr,
        syntax.DimAttr,
        syntax.OriginAttr,
        syntax.TextAttr,
    ],
)
