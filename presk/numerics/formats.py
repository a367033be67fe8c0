"""Number formats as data: floats, integers with a fixed point, and affine codes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache

SPECIALS = ("ieee", "nan", "none")
OVERFLOWS = ("inf", "nan", "saturate")


@dataclass(frozen=True)
class Float:
    """`precision` significand bits, the hidden one included, and exponents `emin` to `emax`."""

    precision: int
    emin: int
    emax: int
    subnormals: bool = True
    specials: str = "ieee"
    overflow: str = "inf"
    underflows_to_plus_zero: bool = False
    default_nans: bool = False

    @property
    def exponent_fields(self) -> int:
        return self.emax - self.emin + 2 + (self.specials == "ieee")

    @property
    def bits(self) -> int:
        return self.precision + self.exponent_fields.bit_length() - 1

    @property
    def width(self) -> int:
        """The bytes of one stored code."""
        return -(-self.bits // 8)

    @property
    def largest(self) -> float:
        """Where NaN is the only special, it takes the place of the last code."""
        steps = 2**self.precision - 1 - (self.specials == "nan")
        return math.ldexp(steps, self.emax - self.precision + 1)

    @property
    def least(self) -> float:
        return math.ldexp(1, self.emin - (self.precision - 1) * self.subnormals)

    def checked(self) -> Float:
        """Raises a `ValueError` that says why this is no format."""
        if not 2 <= self.precision <= 53:
            raise ValueError(f"its precision of {self.precision} bits is not from 2 to 53")
        if not -1022 <= self.emin <= self.emax <= 1023:
            raise ValueError(
                f"its exponents {self.emin} to {self.emax} are not within -1022 to 1023"
            )
        if self.exponent_fields.bit_count() != 1:
            raise ValueError(f"its {self.exponent_fields} exponent values are no power of two")
        if SPECIALS.index(self.specials) > OVERFLOWS.index(self.overflow):
            raise ValueError(f"it overflows to {self.overflow} but has no code for that")
        return self

    def __str__(self) -> str:
        if name := next((name for name, known in NAMED.items() if known == self), None):
            return name
        usual_overflow = OVERFLOWS[SPECIALS.index(self.specials)]
        extras = (
            ",subnormals=false" * (not self.subnormals)
            + f",specials={self.specials}" * (self.specials != "ieee")
            + f",overflow={self.overflow}" * (self.overflow != usual_overflow)
            + ",underflow=+0" * self.underflows_to_plus_zero
            + ",nans=default" * self.default_nans
        )
        return f"float(p={self.precision},emin={self.emin},emax={self.emax}{extras})"


@dataclass(frozen=True)
class Integer:
    """A code c denotes c·2^−`fraction`. Past its range it wraps, unless it `saturates`."""

    bits: int
    signed: bool = True
    saturates: bool = False
    fraction: int = 0

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    def __str__(self) -> str:
        name = f"{'i' if self.signed else 'u'}{self.bits}" + "/sat" * self.saturates
        return f"fixed({name},frac={self.fraction})" if self.fraction else name


@dataclass(frozen=True)
class Affine:
    """A code q denotes (q − `zero`)·`scale`."""

    codes: Integer
    scale: float
    zero: int = 0
    tie: str = "even"
    rounds: str = "x/s"
    quotient: str = "f64"

    @property
    def bits(self) -> int:
        return self.codes.bits

    def __str__(self) -> str:
        options = "".join(
            f",{key}={value}"
            for key, choices in AFFINE_OPTIONS.items()
            if (value := getattr(self, key)) != choices[0]
        )
        return f"affine({self.codes},scale={self.scale!r},zero={self.zero}{options})"


Format = Float | Integer | Affine

AFFINE_OPTIONS = {
    "tie": ("even", "away"),
    "rounds": ("x/s", "x/s+zero"),
    "quotient": ("f64", "f32"),
}
_MAX_AFFINE_BITS = 32

F64, F32 = Float(53, -1022, 1023), Float(24, -126, 127)
BF16, F16, E8M15 = Float(8, -126, 127), Float(11, -14, 15), Float(16, -126, 127)

NAMED = {
    "f64": F64,
    "f32": F32,
    "bf16": BF16,
    "f16": F16,
    "e8m15": E8M15,
    "e5m2": Float(3, -14, 15),
    "e4m3fn": Float(4, -6, 8, specials="nan", overflow="nan"),
    "e2m1": Float(2, 0, 2, specials="none", overflow="saturate"),
}

NATIVE = (F64, F32, BF16, F16, E8M15)
"""What machine code rounds to."""
GUARDED = (F16, E8M15)
"""A finite number that overflows one of these fails the run."""


def holds(wide: Format, narrow: Format) -> bool:
    """Whether rounding to `wide` leaves every value of `narrow` as it is."""
    if wide in (narrow, F64):
        return True
    if not isinstance(wide, Float) or not isinstance(narrow, Float):
        return False
    return (
        (wide.specials, wide.overflow, wide.subnormals, wide.default_nans)
        == ("ieee", "inf", True, False)
        and wide.precision >= narrow.precision
        and wide.emax >= narrow.emax
        and wide.emin - wide.precision <= narrow.emin - narrow.precision
    )


def carrier(format: Format) -> str:
    """The float in whose registers a value of the format travels."""
    return "f32" if holds(F32, format) else "f64"


def container(format: Format) -> str:
    """The narrowest float that memory can hold a value of the format in."""
    return str(next(wide for wide in (BF16, F16, F32, F64) if holds(wide, format)))


def join(first: Format, second: Format) -> Format:
    """A format that holds both."""
    candidates = (first, second, F32, F64)
    return next(wide for wide in candidates if holds(wide, first) and holds(wide, second))


@lru_cache(maxsize=1024)
def parse_format(text: str) -> Format:
    """Raises a `ValueError` that says what is wrong with the spelling."""
    compact = "".join(text.split())
    if compact in NAMED:
        return NAMED[compact]
    try:
        if call := re.fullmatch(r"(float|fixed|affine)\((.*)\)", compact):
            return _CONSTRUCTORS[call[1]](*call[2].split(","))
        if re.match(r"[iu][0-9]", compact):
            return _integer(compact)
    except ValueError as fault:
        raise ValueError(f"`{text[:120]}` is no format: {fault}") from None
    raise ValueError(
        f"`{text[:120]}` is no format; use {', '.join(NAMED)}, an integer such as i32 or u8/sat, "
        "float(…), fixed(…) or affine(…)"
    )


class _Options:
    def __init__(self, items: tuple[str, ...], *known: str) -> None:
        self._given: dict[str, str] = {}
        for key, _, value in (item.partition("=") for item in items):
            if key not in known:
                raise ValueError(f"it has no option `{key[:40]}`, only {', '.join(known)}")
            if key in self._given:
                raise ValueError(f"`{key}` is given twice")
            self._given[key] = value

    def text(self, key: str, default: str | None = None) -> str:
        if (value := self._given.get(key, default)) is None:
            raise ValueError(f"`{key}` is missing")
        return value

    def integer(self, key: str, default: str | None = None) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,12}", text := self.text(key, default)):
            raise ValueError(f"`{key}` must be an integer")
        return int(text)

    def choice(self, key: str, choices: tuple[str, ...], default: int = 0) -> str:
        if (value := self.text(key, choices[default])) not in choices:
            raise ValueError(f"`{key}` must be {' or '.join(choices)}")
        return value


def _float(*items: str) -> Float:
    extras = ("subnormals", "specials", "overflow", "underflow", "nans")
    given = _Options(items, "p", "emin", "emax", *extras)
    specials = given.choice("specials", SPECIALS)
    return Float(
        given.integer("p"),
        given.integer("emin"),
        given.integer("emax"),
        given.choice("subnormals", ("true", "false")) == "true",
        specials,
        given.choice("overflow", OVERFLOWS, SPECIALS.index(specials)),
        given.choice("underflow", ("signed", "+0")) == "+0",
        given.choice("nans", ("kept", "default")) == "default",
    ).checked()


def _integer(text: str) -> Integer:
    found = re.fullmatch(r"([iu])([0-9]{1,2})(/sat|/wrap)?", text)
    if not found or not 2 <= int(found[2]) <= 63 + (found[1] == "i"):
        raise ValueError("an integer is i2 to i64 or u2 to u63, perhaps with /sat")
    return Integer(int(found[2]), found[1] == "i", found[3] == "/sat")


def _fixed(codes: str, *items: str) -> Integer:
    if not 0 <= (fraction := _Options(items, "frac").integer("frac")) <= 512:
        raise ValueError("`frac` must be from 0 to 512")
    return replace(_integer(codes), fraction=fraction)


def _affine(integer: str, *items: str) -> Affine:
    codes, given = _integer(integer), _Options(items, "scale", "zero", *AFFINE_OPTIONS)
    scale, zero = _scale(given.text("scale")), given.integer("zero", "0")
    if codes.bits > _MAX_AFFINE_BITS:
        raise ValueError(f"its codes have more than {_MAX_AFFINE_BITS} bits")
    if not codes.low <= zero <= codes.high:
        raise ValueError(f"`zero` must be a code, from {codes.low} to {codes.high}")
    options = {key: given.choice(key, choices) for key, choices in AFFINE_OPTIONS.items()}
    return Affine(codes, scale, zero, **options)


def _scale(text: str) -> float:
    try:
        scale = math.ldexp(1, int(text[2:])) if text.startswith("2^") else float(text)
    except (ValueError, OverflowError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError("`scale` must be a positive number, such as 0.01 or 2^-7")
    return scale


_CONSTRUCTORS = {"float": _float, "fixed": _fixed, "affine": _affine}
