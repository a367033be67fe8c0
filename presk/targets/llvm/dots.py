"""`kernel.dot` as LLVM IR: one x86 instruction a register, or plain arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from presk.numerics.cpus import Cpu

Typed = tuple[str, str]
"""A type and a value."""

_INTRINSICS = {
    ("bytes", 32): "llvm.x86.avx2.pmadd.ub.sw",
    ("bytes", 64): "llvm.x86.avx512.pmaddubs.w.512",
    ("words", 32): "llvm.x86.avx2.pmadd.wd",
    ("words", 64): "llvm.x86.avx512.pmaddw.d.512",
    ("quads", 32): "llvm.x86.avx512.vpdpbusd.256",
    ("quads", 64): "llvm.x86.avx512.vpdpbusd.512",
}


def _vector(size: int, bits: int) -> str:
    return f"<{size * 8 // bits} x i{bits}>"


class DotWriter:
    """Sizes are in bytes, which no form changes."""

    def __init__(
        self, new: Callable[[str], str], call: Callable[[str, str, Sequence[Typed]], str], cpu: Cpu
    ) -> None:
        self._new, self._call, self._cpu = new, call, cpu

    def dot(self, form: str, size: int, operands: Sequence[str]) -> str:
        features = self._cpu.features
        register = 64 if "avx512bw" in features and size >= 64 else 32
        if not features or size % register or (form == "quads" and not self._cpu.sums_quads):
            return self._plain(form, size, operands)
        source, result = (16 if form == "words" else 8), (16 if "bytes" in form else 32)
        if size > register:
            halves = []
            for half in (0, 1):
                lanes = [(size * 4 // bits, bits) for bits in (source, source, result)]
                parts = [
                    self._picked(_vector(size, bits), [value], range(half * n, half * n + n))
                    for value, (n, bits) in zip(operands, lanes)
                ]
                halves.append(self.dot(form, size // 2, parts))
            return self._picked(_vector(size // 2, result), halves, range(size * 8 // result))
        kind, made = _vector(size, source), _vector(size, result)
        left, right, *total = operands
        if form == "signed_bytes":
            form, (left, right) = "bytes", self._signs_moved(size, left, right)
        arguments = [*((made, each) for each in total), (kind, left), (kind, right)]
        return self._new(self._call(made, _INTRINSICS[form, size], arguments))

    def _signs_moved(self, size: int, left: str, right: str) -> tuple[str, str]:
        kind, new = _vector(size, 8), self._new
        magnitude = new(self._call(kind, f"llvm.abs.v{size}i8", [(kind, left), ("i1", "false")]))
        if size == 32:
            signed = self._call(kind, "llvm.x86.avx2.psign.b", [(kind, right), (kind, left)])
            return magnitude, new(signed)
        negative = new(f"icmp slt {kind} {left}, zeroinitializer")
        negated = new(f"sub {kind} zeroinitializer, {right}")
        return magnitude, new(f"select <{size} x i1> {negative}, {kind} {negated}, {kind} {right}")

    def _picked(self, kind: str, vectors: Sequence[str], lanes: Sequence[int]) -> str:
        first, second, *_ = (*vectors, "poison")
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._new(f"shufflevector {kind} {first}, {kind} {second}, {order}")

    def _plain(self, form: str, size: int, operands: Sequence[str]) -> str:
        source, result = (16 if form == "words" else 8), (16 if "bytes" in form else 32)
        lanes, new, made = size * 8 // source, self._new, _vector(size, result)
        kind, wide, terms = _vector(size, source), f"<{lanes} x i{result}>", result // source
        left = new(
            f"{'zext' if form in ('bytes', 'quads') else 'sext'} {kind} {operands[0]} to {wide}"
        )
        products = new(f"mul {wide} {left}, {new(f'sext {kind} {operands[1]} to {wide}')}")
        total, *others = [
            *(self._picked(wide, [products], range(n, lanes, terms)) for n in range(terms)),
            *operands[2:],
        ]
        for other in others:
            total = new(f"add {made} {total}, {other}")
        return total
