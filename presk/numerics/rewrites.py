"""What a realization says of rewritten products."""

from __future__ import annotations

from dataclasses import dataclass

MEAN, GAIN, BIAS, CENTRE, ROTATION = "$mean", "$gain", "$bias", "$centre", "$rotation"
"""Each follows a parameter's name in that of a tensor that a rewrite adds."""

BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Rewrite:
    """x · W becomes ((x − mean) · gain) R · W′ + bias, for matrices that multiply one x."""

    weights: tuple[str, ...]
    balance: bool = False
    """Whether there are a mean, a gain and a bias."""
    rotate: int = 1
    """R is block diagonal, with Hadamard matrices of this size."""
    centre: bool = False
    """Whether the mean of the outputs' weights is taken out, which shifts all outputs alike."""

    @property
    def rules(self) -> list[str]:
        used = {"balance": self.balance, "rotate": self.rotate > 1, "centre": self.centre}
        return [name for name in used if used[name]]


@dataclass(frozen=True)
class CodesFile:
    """Holds parameters that are folded, or rounded, ahead."""

    path: str
    sha256: str
