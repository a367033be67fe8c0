"""The levels of CPU that code is generated for. All give the same bits."""

from __future__ import annotations

from dataclasses import dataclass

_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "popcnt", "sse4.2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Cpu:
    name: str
    features: tuple[str, ...]
    """What a machine needs to run the code, as LLVM names it."""
    vector_bytes: int
    rows: int
    """The height of a contraction's register tile, which is two vectors wide."""
    converts_halves: bool

    @property
    def sums_quads(self) -> bool:
        """Whether one instruction adds four products of bytes to 32 bits."""
        return "avx512vnni" in self.features or "avxvnni" in self.features

    @property
    def key(self) -> str:
        """For cache keys."""
        import platform

        return f"{platform.system()}-{platform.machine()}-{self.name}"


CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("avx512-vnni", (*_AVX512, "avx512vnni"), 64, 8, converts_halves=True),
        Cpu("avx512", _AVX512, 64, 8, converts_halves=True),
        Cpu("avx2-vnni", (*_AVX2, "avxvnni"), 32, 6, converts_halves=True),
        Cpu("avx2", _AVX2, 32, 6, converts_halves=True),
        Cpu("portable", (), 16, 4, converts_halves=False),
        # AVX-512's tiles and layouts in AVX2's instructions, to test them where it is missing.
        Cpu("avx512-shaped", _AVX2, 64, 8, converts_halves=True),
    )
}
"""The first that a machine has is its own."""
