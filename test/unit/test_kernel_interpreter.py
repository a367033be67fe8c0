"""Each instruction against machine code, and each fault of memory, on Kernel given as text."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from agreement import check_same_bits, runnable_cpus
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.parser import Parser

from presk.dialects.kernel import KERNEL
from presk.driver.executors import load, make_artifact
from presk.interp.kernel import KernelFault
from presk.interp.kernel.arithmetic import fma, fma32
from presk.numerics.rounding import nearest

PROGRAM = """
kernel.function "k"(%task: i64, %worker: i64, %in: ptr, %out: ptr, %own: ptr) {{
{body}
}}
kernel.host "f" cpu "{cpu}" {{
  %in = kernel.buffer <input "x" real f64 [{size}]>
  %out = kernel.buffer <result "0" real {result}>
  %own = kernel.buffer <{own}>
  %tasks = kernel.constant <{tasks}> : i64
  kernel.launch %tasks, %in, %out, %own <"k">
  kernel.launch %tasks, %in, %out, %own <"k">
}}
"""


def module(body, size=4, result="f64 [4]", own='scratch "" real f64 [4]', tasks=1):
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(KERNEL)
    fields = {"size": size, "result": result, "own": own, "tasks": tasks}
    text = PROGRAM.format(body=body, cpu=runnable_cpus()[0], **fields)
    parsed = Parser(context, text).parse_module()
    parsed.verify()
    return parsed


def interpret(body, threads=1, **fields):
    executable = load(make_artifact(module(body, **fields), "kernel"), threads)
    return executable.run({"x": np.arange(4.0)}, {})[0]


def special(format):
    if format[0] == "i":
        limits = np.iinfo(f"int{format[1:]}")
        return np.array([limits.min, -77, -1, 0, 1, 5, 100, limits.max], limits.dtype)
    limits = np.finfo(f"float{format[1:]}")
    numbers = [-np.inf, -0.0, 0, limits.smallest_subnormal, 1 / 3, -2.5, limits.max, np.nan]
    return np.array(numbers, limits.dtype)


FLOAT = [("neg", 1), ("abs", 1), ("sqrt", 1), ("fma", 3)]
FLOAT += [(name, 2) for name in ("add", "sub", "mul", "div", "lt", "le", "eq")]
INTEGER = [(name, 2) for name in ("add", "sub", "mul", "div", "lt", "le", "eq", "min", "max")]
INTEGER += [(name, 2) for name in ("and", "or", "xor", "shl", "shr", "sar")]


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("format", ["f32", "f64", "i8", "i32", "i64"])
def test_every_instruction_has_the_bits_of_machine_code(format, lanes):
    values, suffix = special(format), f"x{lanes}" * (lanes > 1)
    table = np.array(list(itertools.product(values, repeat=3)), values.dtype).T.copy()
    kind, row, count = format + suffix, table[0].nbytes, table.shape[1]
    lines = [
        f"%step = kernel.constant <{lanes * values.itemsize}> : i64",
        "%at = kernel.arith <mul> %task, %step : i64",
        "%p = kernel.offset %in, %at : ptr",
        "%q = kernel.offset %out, %at : ptr",
        *(f"%{name} = kernel.load <{n * row}> %p : {kind}" for n, name in enumerate("abc")),
    ]
    if format[0] == "i":
        lines += [f"%{n} = kernel.constant <{x}> : {kind}" for n, x in (("one", 1), ("seven", 7))]
        lines += [f"%odd = kernel.arith <or> %b, %one : {kind}"]
        lines += [f"%small = kernel.arith <and> %b, %seven : {kind}"]
    tried = FLOAT if format[0] == "f" else INTEGER
    for n, (name, arity) in enumerate(tried):
        defined = {"div": "%odd", **dict.fromkeys(("shl", "shr", "sar"), "%small")}
        second = defined.get(name, "%b") if format[0] == "i" else "%b"
        operands = ", ".join(["%a", second, "%c"][:arity])
        if name in ("lt", "le", "eq"):
            lines += [f"%t{n} = kernel.arith <{name}> {operands} : i1{suffix}"]
            name, operands = "select", f"%t{n}, %a, %c"
        lines += [f"%r{n} = kernel.arith <{name}> {operands} : {kind}"]
        lines += [f"kernel.store <{n * row}> %q, %r{n}"]
    stored = "i32" if format[0] == "i" else format
    program = module(
        "\n".join(lines),
        size=table.nbytes // 8,
        result=f"{stored} [{len(tried) * row // (int(stored[1:]) // 8)}]",
        tasks=count // lanes,
    )
    arguments = {"x": table.ravel().view(np.float64)}
    check_same_bits(
        {b: load(make_artifact(program, b), 2).run(arguments, {}) for b in ("kernel", "native")}
    )


@pytest.mark.parametrize(
    ("steps", "place"), [(2**23, 2.0**-23), (2**23, -(2.0**60)), (2**21, 2.0**-149)]
)
def test_a_fused_multiply_add_rounds_once_where_f64_would_round_twice(steps, place):
    """The product falls short of half the addend's last place by less than `f64` can see."""
    a = np.float32([(1 + 2.0**-23) * 2.0**-41] * 3)
    b = np.float32([(1 - 2.0**-23) * 2.0**40 * place] * 3)
    c = np.float32([(steps + n) * place for n in (1, 2, 3)])
    exact = [
        Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c)
    ]
    expected = [nearest(value, "f32") for value in exact]
    assert (a.astype(float) * b + c).astype(np.float32).tolist() != expected
    assert fma32(a, b, c).tolist() == fma(a, b, c).tolist() == expected


def test_lanes_outside_a_mask_are_neither_read_nor_written():
    body = """
    %mask = kernel.constant <0, 1, 0, 1, 1, 0, 0, 0> : i1x8
    %x = kernel.load <-8> %in, %mask : f64x8
    kernel.store <-8> %out, %x, %mask
    """
    np.testing.assert_equal(interpret(body), [0, np.nan, 2, 3])


@pytest.mark.parametrize(("role", "second"), [("scratch", np.nan), ("temporary", 1)])
def test_only_a_temporary_keeps_its_contents_from_one_launch_to_the_next(role, second):
    body = """
    %before = kernel.load <0> %own : f64
    kernel.store <0> %out, %before
    %x = kernel.load <8> %in : f64
    kernel.store <0> %own, %x
    """
    found = interpret(body, own=f'{role} "" real f64 [4]')
    np.testing.assert_equal(found, [second, np.nan, np.nan, np.nan])


def test_loops_nest_deeper_than_pythons_own():
    opened = "".join(
        f"%r{n} = kernel.for %i{n} below %one carry(%c{n + 1} = %c{n}) {{\n" for n in range(40)
    )
    closed = "".join(f"kernel.yield %r{n + 1}\n}}\n" for n in reversed(range(40)))
    body = f"""
    %one = kernel.constant <1> : i64
    %c0 = kernel.load <0> %in : f64x4
    {opened} %r40 = kernel.arith <add> %c40, %c0 : f64x4
    {closed} kernel.store <0> %out, %r0
    """
    assert interpret(body).tolist() == [0, 2, 4, 6]


ONE = '%x = kernel.constant <"1.0"> : f64\n'
FAULTS = {
    "reads bytes 8 to 39 of the input `x`, which has 32": "%x = kernel.load <8> %in : f64x4",
    "reads bytes -8 to -1 of the input": "%x = kernel.load <-8> %in : f64",
    "reads bytes 32 to 39": "%i = kernel.constant <0, 32> : i64x2\n"
    "%x = kernel.gather <0> %in, %i : f64x2",
    "byte 4 of the input `x`: it is not aligned": "%x = kernel.load <4> %in : f64",
    "writes bytes 32 to 39 of the result": ONE + "kernel.store <32> %out, %x",
    "writes to the input": ONE + "kernel.store <0> %in, %x",
    "writes bytes -128 to -121 of the scratch": ONE + "kernel.store <0> %own, %x",
    "divides an integer by zero": "%x = kernel.arith <div> %task, %worker : i64",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults(message):
    with pytest.raises(KernelFault, match=rf"launch 0 \(`k`\).* {message}"):
        interpret(FAULTS[message], threads=2, tasks=2)


def test_a_launch_outside_a_lifetime_is_a_fault():
    with pytest.raises(KernelFault, match=r"launch 1 .* lives from launch 0 to 0"):
        interpret("", own='temporary "" real f64 [4] live [0, 0]')
