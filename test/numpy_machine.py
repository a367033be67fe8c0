"""A `Machine` on NumPy arrays, to run recipes without the compiler."""

import ctypes
import ctypes.util

import numpy as np

from presk.numerics.machine import Number

DTYPES = {"f32": np.float32, "f64": np.float64, "i32": np.int32, "i64": np.int64, "i1": np.bool_}

_c_fma = ctypes.CDLL(ctypes.util.find_library("m")).fma
_c_fma.restype, _c_fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3


def _fma(a, b, c):
    if a.dtype == np.float64:
        return np.frompyfunc(_c_fma, 3, 1)(a, b, c)
    # The product is exact in f64. Rounding the sum to odd makes the second rounding harmless.
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    moves = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, lost * np.inf), total)


def _shift_right(a, b):
    unsigned = f"u{a.itemsize}"
    return (a.view(unsigned) >> b.view(unsigned)).view(a.dtype)


INSTRUCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": _shift_right,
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
