"""Counts the windows that type checking could not, and states what windows and pads require."""

from __future__ import annotations

from presk.dialects.core.base import TensorOp
from presk.dialects.core.windows import PadOp, WindowOp
from presk.dialects.syntax import span_of
from presk.passes.presk_to_core.dimensions import Frame
from presk.support.diagnostics import error
from presk.support.windows import Windows


def settle(op: TensorOp, frame: Frame) -> None:
    span = span_of(op)
    if isinstance(op, PadOp):
        for margin in (frame.dim(each, span) for each in (op.before.data, op.after)):
            frame.entry.require(margin, "E7001", f"an axis cannot be padded by {margin}", span)
    if not isinstance(op, WindowOp):
        return
    count, size, length = (op.extents[x] for x in op.labels.produced + op.labels.consumed)
    given = (frame.dim(each, span) for each in (length, size, op.stride.data, op.dilation.data))
    windows = Windows(count, *given)
    room, stride, fitting = windows.room, windows.stride.constant, windows.fitting
    if fault := windows.fault():
        raise error("E7001", fault, span)
    if room is None or stride is None or windows.dilation.terms:
        message = "the stride and the dilation of a window must be known when it is compiled"
        raise error("E7001", message, span, help="make them constants, or give them with --dim")
    if fitting is not None:
        frame.solve(count, fitting)
    if (known := frame.resolve(count)) is None:
        message = f"the number of windows in a length of {windows.length} is no linear form"
        advice = f"write the length as a multiple of the stride, {stride}, or give it with --dim"
        raise error("E7001", message, span, help=advice)
    wrong = f"a length of {windows.length} does not hold exactly {known} windows of {windows.size}"
    frame.entry.require(windows.size - 1, "E7001", "a window needs an element", span)
    frame.entry.require(room - (known - 1) * stride, "E7001", wrong, span)
    frame.entry.require(known * stride - room - 1, "E7001", wrong, span)
