"""A `Machine` on NumPy arrays, to run recipes without the compiler."""

import numpy as np

from presk.interp.kernel.arithmetic import DTYPES, fma, shift_right
from presk.numerics.machine import Number

INSTRUCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fma,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": shift_right,
    "sar": np.right_shift,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
    "convert": lambda a: a,
}


class NumpyMachine:
    def constant(self, value, format):
        return np.array([value]).astype(DTYPES[format])

    def instruction(self, name, format, *operands):
        if name == "bitcast":
            return operands[0].view(DTYPES[format])
        assert len({operand.dtype for operand in operands[name == "select" :]}) == 1
        with np.errstate(all="ignore"):
            return INSTRUCTIONS[name](*operands).astype(DTYPES[format])

    def repeat(self, times, step, state):
        for _ in range(times):
            state = step(*state)
        return state


def number(values, format):
    return Number(NumpyMachine(), np.array(values, DTYPES[format], ndmin=1), format)
