"""Formulas, each in LaTeX and in Unicode at once. Names from a source stay text in both."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

LOGIC, RELATION, SUM, PRODUCT, POWER, ATOM = range(6)

_SPECIAL = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_SYMBOLS = {
    "ℝ": r"\mathbb{R}",
    "·": r"\cdot",
    "×": r"\times",
    "…": r"\ldots",
    "∂": r"\partial",
    "∘": r"\circ",
    "→": r"\to",
    "⌈": r"\lceil",
    "⌉": r"\rceil",
    "⊙": r"\odot",
    "√": r"\surd",
    "∇": r"\nabla",
    "≤": r"\le",
    "∧": r"\land",
    "∨": r"\lor",
    "ℓ": r"\ell",
    "µ": r"\mu",
    "λ": r"\lambda",
    "Λ": r"\Lambda",
    **{c: "\\" + unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"},
    **{c: "\\" + unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"},
}
_SYMBOL = re.compile(f"([{''.join(_SYMBOLS)}])")
_LIGATURE = re.compile(r"([-,'`])(?=\1)|[!?](?=`)")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def tex_text(text: str) -> str:
    """For text mode."""
    spelled = "".join(
        rf"\ensuremath{{{_SYMBOLS[c]}}}" if c in _SYMBOLS else _SPECIAL.get(c, c) for c in text
    )
    return _LIGATURE.sub(r"\g<0>{}", spelled)


def tex_name(name: str, font: str = "textit") -> str:
    """For math mode."""
    if re.fullmatch("[A-Za-z]", name) and font == "textit":
        return name
    return "".join(
        f"{{{_SYMBOLS[part]}}}" if part in _SYMBOLS else rf"\{font}{{{tex_text(part)}}}"
        for part in _SYMBOL.split(name)
        if part
    )


@dataclass(frozen=True)
class Formula:
    tex: str
    text: str
    binding: int = ATOM

    @staticmethod
    def name(name: str, number: int = 0) -> Formula:
        if not number:
            return Formula(tex_name(name), name)
        return Formula(f"{{{tex_name(name)}}}_{{{number}}}", name + str(number).translate(_LOWERED))

    @staticmethod
    def word(word: str) -> Formula:
        return Formula(tex_name(word, "textrm"), word)

    def tight(self, binding: int) -> Formula:
        """In parentheses, unless it binds at least so tightly."""
        return self if self.binding >= binding else listed([self])

    def under(self, mark: Formula) -> Formula:
        return Formula(f"{{{self.tex}}}_{{{mark.tex}}}", f"{self.text}[{mark.text}]")

    def of(self, *arguments: Formula) -> Formula:
        inner = listed(arguments)
        return Formula(self.tex + inner.tex, self.text + inner.text)


def joined(parts: Sequence[Formula]) -> Formula:
    return Formula(r",\, ".join(x.tex for x in parts), ", ".join(x.text for x in parts), LOGIC)


def listed(parts: Sequence[Formula]) -> Formula:
    inner = joined(parts)
    return Formula(rf"\left({inner.tex}\right)", f"({inner.text})")


def infix(left: Formula, tex: str, text: str, right: Formula, binding: int) -> Formula:
    left, right = left.tight(binding), right.tight(binding + 1)
    return Formula(f"{left.tex} {tex} {right.tex}", f"{left.text} {text} {right.text}", binding)
