"""Prints `constraints.txt`: the installed version of everything that presk and its extras need.

To move to newer versions, upgrade them in the environment, run the tests, and run `make lock`.
"""

from __future__ import annotations

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    for extra in project["project"]["optional-dependencies"].values():
        wanted += extra
    pending, seen, versions = [Requirement(text) for text in wanted], set(), {}
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras} - {e for n, e in seen if n == name}:
            seen.add((name, extra))
            # A local label such as `+cpu` would tie the lock to one package index.
            versions[name] = metadata.version(name).partition("+")[0]
            needs = map(Requirement, metadata.requires(name) or ())
            pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    print("# The versions that the tests run with. `make lock` writes this file.")
    for name, version in sorted(versions.items()):
        print(f"{name}=={version}")


if __name__ == "__main__":
    main()
