"""The explanation as one HTML file, which holds all that it needs and may fetch nothing."""

from __future__ import annotations

import base64
import hashlib
import re
from html import escape
from importlib.resources import files

_SCRIPTS = (
    "shared.js",
    "pipeline.js",
    "details.js",
    "network.js",
    "memory.js",
    "report.js",
    "main.js",
)
_STYLES = ("page.css", "pipeline.css", "panels.css", "narrow.css")
_ESCAPES = {ord(c): f"\\u{ord(c):04x}" for c in "<>&\u2028\u2029"}


def _asset(name: str) -> str:
    return files("presk.reports").joinpath("assets", name).read_text("utf-8")


def _own_script() -> str:
    """The files are modules, so that each can be checked alone. Here they share one scope."""
    text = "\n".join(map(_asset, _SCRIPTS))
    return re.sub(r"(?m)^import [^;]*;\n|^export ", "", text)


def page(title: str, data: str) -> str:
    """`data` is the text of `explain.json`."""
    scripts = {
        "temml": f"/*\n{_asset('temml/LICENSE')}*/\n{_asset('temml/temml.min.js')}",
        "script": _own_script(),
    }
    digests = (
        base64.b64encode(hashlib.sha256(x.encode()).digest()).decode() for x in scripts.values()
    )
    parts = scripts | {
        "title": escape(title),
        "style": "\n".join(map(_asset, _STYLES)),
        "data": data.translate(_ESCAPES),
        "hashes": " ".join(f"'sha256-{digest}'" for digest in digests),
    }
    return re.sub(r"/\*@(\w+)\*/", lambda found: parts[found[1]], _asset("page.html"))
