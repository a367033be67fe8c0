"""Everything besides the source that decides what is compiled."""

from __future__ import annotations

from dataclasses import dataclass

Pairs = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Options:
    """Immutable and printable, so that `repr` can be part of a cache key."""

    entry: str | None = None
    """`f`, `M.f`, `M{8, 4}.f`, `M.init` or `O.step`. None lowers every function that can be."""
    dims: Pairs = ()
    """Dimensions fixed now; the others are run-time values. Unknown names are the axes of `...`."""
    prefix_rank: int | None = None
    """Gives `...` this many axes of run-time length, where `dims` does not name them."""
    consts: tuple[tuple[str, int | float], ...] = ()
    training: bool = False
    """Whether `dropout` drops."""
    greedy: bool = False
    """Whether each `sample` in the entry's own body becomes `argmax`."""
    scores: bool = False
    """Whether the reals that `sample` or `argmax` chose the result by are returned after it."""
    unroll: bool = False
    """Whether a stack becomes a copy of its body per layer, not one fold."""
    remat: str = "store"
    cached: bool = False
    """Compile the step over new positions (see `presk.runtime.sequence`), not the entry itself."""
    realize: str = "f32"
    weights: tuple[tuple[str, str], ...] = ()
    """Arguments that are packed once, each with the float that stores it: `("θ.head", "bf16")`."""
    chip: str = "cpu"
    """`cpu` is this machine's (or `PRESK_CPU`); else `avx512`, `avx2` or `portable`."""
    backend: str = "native"
    """What runs Kernel: machine code, or with `kernel` its interpreter."""
