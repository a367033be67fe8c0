"""The text of docs/library.md, from the standard library's comments and signatures."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = "presk/frontend/stdlib/nn.psk"

HEAD = f"""\
# The standard library

`import "std/nn" as nn` gives the modules and functions below. They are
[ordinary Presk](../{SOURCE}), so they have derivatives and run on every back
end. A formal without a type takes any that fits. `tools/reference.py` makes this page
from that file.

```presk file=digits.psk
import "std/nn" as nn

dim B

module Digits {{
  use conv : nn.Conv2d{{1, 8, 3, 1, 1}}
  use pool : nn.MaxPool2d{{2, 2, 0}}
  use out : nn.Linear{{14 * 14 * 8, 10}}

  fn apply(x : ℝ[batch: B, h: 28, w: 28, c: 1]) -> ℝ[batch: B, 10] =
    let features = pool.apply(relu(conv.apply(x)))
    out.apply(merge(axis h, axis c, nn.as_channels(merge(axis w, axis c, features))))
}}

fn loss(θ : params Digits, x : ℝ[batch: B, h: 28, w: 28, c: 1], y : idx[10][batch: B]) -> ℝ =
  nn.mean_cross_entropy(Digits.apply(θ, x), y)
```
"""

_COMMENT = re.compile(r"(?m)^-- ?(.*)\n?")


def _signature(text: str) -> str:
    """Up to the first `=` that is outside all brackets."""
    depth = 0
    for n, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if character == "=" and not depth:
            return text[:n].rstrip()
    raise ValueError(f"no body in {text}")


def _interface(code: str) -> str:
    if code.startswith("fn "):
        return _signature(code)
    header, *members = re.split(r"\n(?=  (?:param|use|fn) )", code)
    shown = (
        _signature(member) if member.startswith("  fn ") else member
        for member in members
        if not member.startswith("  use ")
    )
    return "\n".join([header, *shown, "}"])


def _blocks() -> Iterator[str]:
    for paragraph in (ROOT / SOURCE).read_text("utf-8").split("\n\n")[1:]:
        words, code = "\n".join(_COMMENT.findall(paragraph)), _COMMENT.sub("", paragraph).strip()
        if not code:
            yield f"#{words}"
            continue
        yield f"### `{re.split(r'[ ({]', code)[1]}`"
        yield from filter(None, [words, f"```text\n{_interface(code)}\n```"])


def page() -> str:
    return "\n\n".join([HEAD.rstrip(), *_blocks()]) + "\n"
