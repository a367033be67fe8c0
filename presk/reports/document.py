"""A document as plain data, and its Markdown. Text in a block is never markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Block = dict[str, Any]
Section = dict[str, Any]

_MARKUP = re.compile(r"[\\`*|$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:]|^[#>]|^[+-](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", "\n": " ", "\r": " "})


def prose(text: str) -> Block:
    return {"kind": "prose", "text": text}


def note(text: str) -> Block:
    return {"kind": "note", "text": text}


def code(text: str | Iterable[str], language: str = "text") -> Block:
    text = text if isinstance(text, str) else "\n".join(text)
    return {"kind": "code", "language": language, "text": text.rstrip("\n")}


def attach(path: str, text: str) -> Block:
    return {"kind": "attach", "path": path, "text": text}


def table(header: str, rows: Iterable[Sequence[object]]) -> Block:
    """`header` has the titles between `|`; one that ends in `>` is of a column of numbers."""
    titles = header.split("|")
    return {
        "kind": "table",
        "header": [title.removesuffix(">") for title in titles],
        "align": ["right" if title.endswith(">") else "left" for title in titles],
        "rows": [[f"{x:,}" if isinstance(x, int) else str(x) for x in row] for row in rows],
    }


def section(
    number: str,
    title: str,
    purpose: str,
    blocks: Iterable[Block] = (),
    commands: Iterable[str] = (),
    sections: Iterable[Section] = (),
) -> Section:
    return {
        "number": number,
        "title": title,
        "purpose": purpose,
        "blocks": [block for block in blocks if block.get("rows") != []],
        "commands": list(commands),
        "sections": list(sections),
    }


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text).translate(_ENTITIES)


def _block(block: Block) -> str:
    match block["kind"]:
        case "prose":
            return escaped(block["text"])
        case "note":
            return f"> {escaped(block['text'])}"
        case "attach":
            return f"[{block['path']}]({block['path']}): {escaped(block['text'])}"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block["text"]))])
            return f"{fence}{block['language']}\n{block['text']}\n{fence}"
    rule = ["---:" if side == "right" else "---" for side in block["align"]]
    header, *rows = (list(map(escaped, row)) for row in (block["header"], *block["rows"]))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _section(each: Section, level: int) -> Iterator[str]:
    number = each["number"] + "." * ("." not in each["number"])
    yield f"{'#' * level} {number} {escaped(each['title'])}"
    yield from [escaped(each["purpose"])] * bool(each["purpose"])
    yield from map(_block, each["blocks"])
    for inner in each["sections"]:
        yield from _section(inner, level + 1)


def markdown(document: dict[str, Any]) -> str:
    parts = [f"# {escaped(document['title'])}", escaped(document["subtitle"])]
    parts += map(_block, document["header"])
    for each in document["sections"]:
        parts += _section(each, 2)
    return "\n\n".join(parts) + "\n"
