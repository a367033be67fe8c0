"""Times the interactions of `presk explain`'s page, on one block of a 7B Llama's width.

Each time runs from the event to the end of the next frame, and is the worst of its kind.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import browser

LIMIT = 200
_BLOCK = {"LAYERS": 1, "D": 4096, "H": 32, "KV": 32, "HD": 128, "HIDDEN": 11008, "VOCAB": 32000}


def explain_block(folder: str) -> Path:
    source = Path(__file__).parents[1] / "presk/models/llama.psk"
    flags = [f"--const={name}={value}" for name, value in _BLOCK.items()]
    flags += ["--entry=forward", "--dim=B=1", "--dim=T=512", "--format=html", f"--out={folder}"]
    subprocess.run([sys.executable, "-m", "presk", "explain", source, *flags], check=True)
    return Path(folder, "explain.html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, help="another explain.html")
    given = parser.parse_args().page
    with tempfile.TemporaryDirectory() as folder:
        page = given or explain_block(folder)
        with browser.start() as driver:
            report = browser.self_check(driver, page)
    for name, spent in report["milliseconds"].items():
        print(f"{name:18}{spent:6.0f} ms")
    print(f"differs from the compiler in: {', '.join(report['differences']) or 'nothing'}")
    sys.exit(bool(report["differences"]) or max(report["milliseconds"].values()) >= LIMIT)


if __name__ == "__main__":
    main()
