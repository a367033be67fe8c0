"""Runs the LLVM IR for AVX-512 or VNNI with AVX2. Their own instructions follow Intel's manual."""

import re

from presk.dialects.kernel.program import artifact_fields
from presk.numerics.cpus import CPUS
from presk.runtime.artifact import Artifact
from presk.runtime.jit import parsed, target_machine
from presk.targets.llvm import emit_llvm
from presk.targets.llvm.module import cpu_attributes

_DECLARED = re.compile(r"declare <(\d+) x i(\d+)> @(llvm\.x86\.avx512\.(\w+)[\w.]*)\((.*)\)")


def _defined(declaration):
    """Products of neighbouring lanes are summed. Of bytes, the first factor is unsigned."""
    lanes, bits, name, kind, types = declaration.groups()
    types, lanes, terms = types.split(", "), int(lanes), 4 if kind == "vpdpbusd" else 2
    wide, sums = f"<{lanes * terms} x i32>", f"<{lanes} x i32>"
    names = ["%total", "%a", "%b"][-len(types) :]
    lines = [
        f"%x = {'sext' if kind == 'pmaddw' else 'zext'} {types[-2]} %a to {wide}",
        f"%y = sext {types[-1]} %b to {wide}",
        f"%products = mul {wide} %x, %y",
        f"%sum0 = add {sums} {'%total' if types[2:] else 'zeroinitializer'}, zeroinitializer",
    ]
    for n in range(terms):
        picks = ", ".join(f"i32 {lane * terms + n}" for lane in range(lanes))
        lines.append(f"%term{n} = shufflevector {wide} %products, {wide} poison, {sums} <{picks}>")
        lines.append(f"%sum{n + 1} = add {sums} %sum{n}, %term{n}")
    result = f"%sum{terms}"
    if bits == "16":  # it saturates
        for n, (test, limit) in enumerate((("sgt", 32767), ("slt", -32768))):
            lines.append(f"%past{n} = icmp {test} {sums} {result}, splat (i32 {limit})")
            chosen = f"{sums} splat (i32 {limit}), {sums} {result}"
            lines.append(f"%held{n} = select <{lanes} x i1> %past{n}, {chosen}")
            result = f"%held{n}"
        lines.append(f"%narrow = trunc {sums} {result} to <{lanes} x i16>")
        result = "%narrow"
    head = f"<{lanes} x i{bits}> @{name}({', '.join(map(' '.join, zip(types, names)))})"
    return "\n".join(
        [f"define internal {head} #0 {{", *lines, f"ret <{lanes} x i{bits}> {result}}}"]
    )


def emulated(kernel):
    """The artifact of a Kernel module, in AVX2's instructions."""
    level, *fields = artifact_fields(kernel)
    text = _DECLARED.sub(_defined, emit_llvm(kernel)).replace("@llvm.x86.avx512.", "@emulated.")
    text = text.replace(cpu_attributes(CPUS[level]), cpu_attributes(CPUS["avx2"]))
    with parsed(text) as functions:
        return Artifact(target_machine().emit_object(functions), "avx2", *fields)
