"""Users' text as C: identifiers, comments and string literals that can never become code."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex
    concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if imaginary
    inline int long mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires restrict return short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq"""
_MACROS = """
    BUFSIZ EDOM EILSEQ EOF ERANGE INFINITY L_ctermid L_cuserid L_tmpnam MAXFLOAT NAN NDEBUG NFDBITS
    NULL P_tmpdir SNAN WCONTINUED WEXITED WNOHANG WNOWAIT WSTOPPED WUNTRACED errno i386 linux
    math_errhandling sched_priority stderr stdin stdout unix"""
_RESERVED = frozenset((_KEYWORDS + _MACROS).split())
_LIKE_A_LIBRARY_NAME = re.compile(r"[A-Z][A-Z\d]+_[A-Z]\w*|M_\w+|\w+_t|presk_\w+|psk_\w+")
_LONGEST = 200


def identifier(text: str) -> str:
    """ASCII letters, digits and single underscores: `θ.blocks.w` is `theta_blocks_w`."""
    spelled = "".join(map(_spelled, unicodedata.normalize("NFKC", text)))
    return re.sub(r"[\W_]+", "_", spelled).strip("_")[:_LONGEST] or "x"


def _spelled(character: str) -> str:
    if character.isascii():
        return character
    name = unicodedata.name(character, "")
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name):
        word = greek[2].lower().replace("lamda", "lambda")
        return word if greek[1] == "SMALL" else word.title()
    base = unicodedata.normalize("NFD", character)[0]
    return base if base.isascii() and base.isalpha() else f"_u{ord(character):04X}_"


class Names:
    """Gives out distinct identifiers that are neither keywords nor the library's macros."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def new(self, text: str) -> str:
        base = identifier(text)
        base = f"x{base}" if base[0].isdigit() else base
        name, count = base, 1
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name + "_" * (name in _RESERVED or bool(_LIKE_A_LIBRARY_NAME.fullmatch(name)))


def comment(text: str) -> str:
    """One line. Backslashes and trigraphs could join it to the next, and `*/` end it."""
    shown = "".join(c if c.isprintable() and c != "\\" else " " for c in text)
    return f"/* {re.sub(r'(?<=[*])(?=/)|(?<=/)(?=[*])|(?<=[?])(?=[?])', ' ', shown)} */"


def string(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode("utf-8", "replace")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'


def real(value: float, format: str = "f64") -> str:
    """A literal of `f32` or `f64`, which must hold `value`."""
    if math.isfinite(value):
        return repr(float(value)) if format == "f64" else f"{np.float32(value)}f"
    special = "NAN" if math.isnan(value) else "INFINITY"
    return "-" * (value < 0) + "(double)" * (format == "f64") + special


def integer(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(value)
