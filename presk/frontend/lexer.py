"""Source text to tokens."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from presk.frontend.report import Fault, Report
from presk.support.source import Place, Source

RESERVED = frozenset(
    {"module", "param", "params", "use", "fn", "const", "dim", "type", "import", "as", "static"}
    | {"assert", "optimizer", "training", "inference", "effect", "let", "uses", "init", "axis"}
    | {"idx", "ein", "ℝ", "λ"}
)
_SPELLINGS = {"Real": "ℝ", "\\": "λ", "@": "·", "><": "⊗", "<<": "∘"}
_BLANK = r"\t\v\f\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_LETTER = rf"[^\x00-@\[-^`{{-\x7f·⊗∘{_BLANK}]"
_TOKEN = re.compile(
    rf"""[{_BLANK}]*+(?:--[^\n]*+)?+(?:
      (?P<NL>\n(?:[\n{_BLANK}]++|--[^\n]*+)*+)
    | (?P<symbol>\.\.\.|\.\.|==|!=|<=|>=|->|\|>|<<|><|[-+*/%^<>=|.,:()\[\]{{}}·@⊗∘\\λℝ])
    | (?P<ID>{_LETTER}(?:{_LETTER}|[0-9])*+)
    | (?P<number>[0-9]++(?P<decimals>(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?)
        (?P<unit>[^\W\d_][^\W_]*+(?:/[^\W\d_][^\W_]*+)?)?)
    | (?P<STR>"(?P<content>(?:[^"\\\n]|\\[^\n]|\\)*+)(?P<closed>")?)
    | (?P<EOF>\Z)
    | (?P<stray>.))""",
    re.VERBOSE,
)
_ESCAPES = {"n": "\n", "t": "\t"}
_MEANT = {"−": "-", "–": "-", "×": "*", "⋅": "·", "∙": "·", "•": "·", "→": "->", "≤": "<="}
_MEANT |= {"≥": ">=", "≠": "!=", "…": "...", "“": '"', "”": '"', "'": '"', "#": "--"}


class Token(NamedTuple):
    """`kind` is `ID`, `NAT`, `DEC`, `QTY`, `STR`, `NL`, `EOF`, or the keyword or symbol itself."""

    kind: str
    text: str
    at: Place


def tokenize(source: Source, report: Report) -> list[Token]:
    """Ends with `NL` and `EOF`. Names are in NFC, symbols in their Unicode spelling."""
    tokens: list[Token] = []
    position = 0
    while (match := _TOKEN.match(source.text, position)) and match.lastgroup != "EOF":
        kind = match.lastgroup or ""
        (start, position), text = match.span(kind), match[kind]
        if kind == "ID" and not text.isascii():
            length = _name_length(text)
            position = start + max(length, 1)
            kind = "ID" if length else "stray"
            text = unicodedata.normalize("NFC", text[:length])
        at = Place(source, start, start if kind == "NL" else position)
        if kind == "symbol" or (kind == "ID" and (text in RESERVED or text in _SPELLINGS)):
            kind = text = _SPELLINGS.get(text, text)
        elif kind == "number":
            kind = "QTY" if match["unit"] else "DEC" if match["decimals"] else "NAT"
        elif kind == "STR":
            text = re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[1]), match["content"])
            if not match["closed"]:
                at = Place(source, start, start + len(at.text.rstrip("\r")))
                report.add(Fault("E0001", "the string is not closed on its line", at, 'add a `"`'))
        elif kind == "stray":
            report.add(_stray(at))
            continue
        elif kind == "NL":
            if tokens and tokens[-1].kind == "NL":
                continue
            at, text = _just_after(tokens, source), "\n"
        tokens.append(Token(kind, text, at))
    # CR ends no line, so in a file with only those the first comment would hide all the rest.
    rest = source.text[position:].strip()
    if "\n" not in source.text and "\r" in rest:
        start = source.text.index("--", position)
        message, help = "the lines of this file end with CR alone", "save it with LF or CRLF"
        at = Place(source, start, start + 2)
        report.add(Fault("E0010", message, at, "this comment would never end", help=help))
    end = _just_after(tokens, source)
    if not tokens or tokens[-1].kind != "NL":
        tokens.append(Token("NL", "\n", end))
    return [*tokens, Token("EOF", "", end)]


def _just_after(tokens: list[Token], source: Source) -> Place:
    """Where a line is shown to end, whatever blanks, comment or CR follow its last token."""
    end = tokens[-1].at.end if tokens else 0
    return Place(source, end, end)


def _name_length(text: str) -> int:
    if text.isidentifier():
        return len(text)
    if not text[0].isidentifier():
        return 0
    return next(n for n, character in enumerate(text) if not f"_{character}".isidentifier())


def _stray(at: Place) -> Fault:
    character = at.text
    shown = f"`{character}` " if character.isprintable() else ""
    message = f"the character {shown}(U+{ord(character):04X}) starts no token"
    help = f"did you mean `{_MEANT[character]}`?" if character in _MEANT else None
    return Fault("E0002", message, at, "not part of the language", help=help)
