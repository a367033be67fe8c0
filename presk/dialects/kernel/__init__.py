"""Kernel: loops, loads, stores and vector arithmetic, and one host function of launches.

No reals, axis names, fast-math, library calls or open decisions.
"""

from xdsl.ir import Dialect

from presk.dialects.kernel import instructions, nodes, program, types

KERNEL = Dialect(
    "kernel",
    [
        instructions.ConstantOp,
        instructions.ArithOp,
        instructions.RoundOp,
        instructions.DotOp,
        instructions.ShuffleOp,
        instructions.OffsetOp,
        instructions.LoadOp,
        instructions.GatherOp,
        instructions.StoreOp,
        instructions.PrefetchOp,
        program.FunctionOp,
        program.ForOp,
        program.YieldOp,
        program.HostOp,
        program.DimOp,
        program.BufferOp,
        program.LaunchOp,
    ],
    [types.ValueType, types.ImmediatesAttr, program.BufferAttr, program.LaunchAttr, nodes.NodeAttr],
)
