"""Loads each part of a file, and resolves its lines `# RESOLVE: node; kernels; values`.

A part that does not start a family continues the file's first, from its `pipeline` on.
"""

import re
import sys
from pathlib import Path

from presk.chips.families import Key, Unresolved, parse_families

start, *parts = Path(sys.argv[1]).read_text("utf-8").split("# -----\n")
for part in parts:
    try:
        (family,) = parse_families(part if "[[family]]" in part else start + part)
    except ValueError as fault:
        print(fault)
        continue
    for node, kernels, values in re.findall(r"# RESOLVE: (.*);(.*);(.*)", part):
        point = dict(pair.split("=") for pair in values.split())
        try:
            found = family.resolve(Key.parse(node), kernels.split(), point)
            print(node, "is", *(f"{step}={','.join(value)}" for step, value in found.items()))
        except Unresolved as fault:
            print(fault)
