"""Everything besides the source that decides what is compiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from presk.numerics.cpus import CPUS
from presk.support.chip_names import is_engine
from presk.support.diagnostics import UsageError
from presk.support.training import StepOptions

if TYPE_CHECKING:
    from presk.numerics.profiles import Profile

Pairs = tuple[tuple[str, int], ...]

OPT = "--opt"
"""Among inserted passes, `core-optimize` at its own place. A machine's balance may follow it."""
OWN_CHIPS = ("cpu", "unfused", "reference", *CPUS)
"""They run kernels, all to the same bits."""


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
    last_position: bool = False
    """Compute the logits only where a token is chosen. Unless it gives `scores`, the entry's result
    is cut to the last position of its second axis."""
    realize: str = "f32"
    """A float, or the text of a realization's record: what `read_realization` returns."""
    weights: tuple[tuple[str, str], ...] = ()
    """Arguments that are packed once, each with the float that stores it: `("θ.head", "bf16")`."""
    row_major: tuple[str, ...] = ()
    """Parameters that are rounded or quantized, but that the caller lays out."""
    chip: str = "cpu"
    """`cpu` is this machine's level (or `PRESK_CPU`); `presk chips` lists the others."""
    hold: tuple[str, ...] = ()
    """Fusion rules that are held back."""
    backend: str = "native"
    """What runs Kernel: machine code, or with `kernel` its interpreter."""
    watched: bool = False
    """Whether the kernels notice an `inf` or a `nan` in the results that they store."""
    inserted: tuple[str, ...] = ()
    """Further passes, each as `after=PASS:NAME{options}`, or `OPT`."""
    step: StepOptions = StepOptions()  # noqa: RUF009
    """Of the entries `training.step`, `training.gradient`, `training.update`, `training.loss`."""

    @property
    def opt(self) -> bool:
        return any(text.startswith(OPT) for text in self.inserted)

    @property
    def insertions(self) -> tuple[str, ...]:
        """The inserted passes that the user named."""
        return tuple(text for text in self.inserted if not text.startswith(OPT))

    @property
    def bit_flags(self) -> tuple[str, ...]:
        """Those that can change a realization's bits, as its certificate lists them."""
        flags = [_as_flag(text) for text in self.inserted]
        if self.chip not in OWN_CHIPS:
            flags.append(f"--chip {'engine' if is_engine(self.chip) else self.chip}")
        return tuple(flags)


def _as_flag(inserted: str) -> str:
    if not inserted.startswith(OPT):
        return f"--insert-pass {inserted.strip()}"
    balance = inserted.removeprefix(OPT).strip()
    return f"{OPT} --profile (of the balance {balance})" if balance else OPT


def opt_for(profile: Profile | None) -> str:
    return OPT if profile is None else f"{OPT} {profile.pi / profile.beta:.3g}"


def chip_for(backend: str | None, chip: str | None) -> str:
    if chip is not None and backend == "interp":
        raise UsageError("the backend `interp` runs on no chip; use native or kernel with a chip")
    require_kernels(chip or "cpu")
    return chip or "cpu"


def is_plain_cpu(chip: str) -> bool:
    """All levels of CPU give the same bits. Another chip may round more than a realization says."""
    return chip == "cpu" or chip in CPUS


def reference_chip(chip: str) -> str:
    """What measures the error of `chip`, which could not show its own."""
    return chip if is_plain_cpu(chip) else "cpu"


def require_kernels(chip: str) -> None:
    if is_engine(chip):
        advice = "use presk export --target engine, or presk-lower{to=engine}"
        raise UsageError(f"the chip `{chip}` runs jobs, not kernels; {advice}")
