"""The cases of the manifest."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
LABELS = (
    "operation",
    "family",
    "workload_tier",
    "structure",
    "timing_scope",
    "input_layout",
    "mutation_policy",
    "size_tier",
    "cost_model",
)
"""The nine strings that reports group by."""


@dataclass(frozen=True)
class Case:
    case_id: str
    shape: Mapping[str, int]
    """`rows`, `cols` and `rhs_cols`."""
    generator_meta: Mapping[str, int]
    operation: str
    family: str
    workload_tier: str
    structure: str
    timing_scope: str
    input_layout: str
    mutation_policy: str
    size_tier: str
    cost_model: str
    program: str | None = None
    """A file of the package. Without one, the case is the operation of `linear_algebra.psk`."""
    entry: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    consts: Mapping[str, int] = field(default_factory=dict)
    realization: str = "f64"
    weights: Mapping[str, Any] = field(default_factory=dict)
    """The `seed` of the parameters, or a `model` with the `sha256` of its file."""
    checksum: str | None = None
    """What every compiled backend must give, without `--opt`."""

    @property
    def seed(self) -> int:
        return self.generator_meta["seed"]

    @property
    def labels(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in LABELS}

    @property
    def is_algebra(self) -> bool:
        return self.program is None and "model" not in self.weights

    @property
    def path(self) -> str:
        return str(FOLDER.parent / (self.program or "bench/programs/linear_algebra.psk"))

    @property
    def flops(self) -> int | None:
        if self.cost_model not in ("gemm_flops", "gemv_flops"):
            return None
        return 2 * self.shape["rows"] * self.shape["cols"] * max(self.shape["rhs_cols"], 1)


@cache
def _manifest() -> tuple[int, dict[str, Case]]:
    document = json.loads((FOLDER / "datasets" / "manifest.json").read_bytes())
    return document["dataset_version"], {c["case_id"]: Case(**c) for c in document["cases"]}


def dataset_version() -> int:
    return _manifest()[0]


def case_names() -> list[str]:
    return list(_manifest()[1])


def find_case(case_id: str) -> Case | None:
    return _manifest()[1].get(case_id)


def sample_case_names() -> list[str]:
    """For each operation, the first medium baseline case, or else the first baseline case."""
    baselines: dict[str, list[Case]] = {}
    for case in _manifest()[1].values():
        if case.workload_tier == "baseline":
            baselines.setdefault(case.operation, []).append(case)
    return [min(some, key=lambda c: c.size_tier != "medium").case_id for some in baselines.values()]


def case_diagnostic_payload(case: Case, checksum: int) -> str:
    """One line of JSON."""
    head = {"kind": "diagnostic", "dataset_version": dataset_version(), "case_id": case.case_id}
    return json.dumps({**head, **case.labels, **case.shape, "checksum": str(checksum)})
