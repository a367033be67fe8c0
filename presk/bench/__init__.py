"""The benchmark registry: its cases, their inputs, and the checksum of one run."""

from presk.bench.cases import (
    Case,
    case_diagnostic_payload,
    case_names,
    find_case,
    sample_case_names,
)
from presk.bench.fixtures import (
    Prepared,
    clone_prepared_case,
    find_prepared_case,
    prepare_case,
    prepare_case_from_fixture,
)
from presk.bench.workloads import run_case_once, run_prepared_case_inplace, run_prepared_case_once

__all__ = [
    "Case",
    "Prepared",
    "case_diagnostic_payload",
    "case_names",
    "clone_prepared_case",
    "find_case",
    "find_prepared_case",
    "prepare_case",
    "prepare_case_from_fixture",
    "run_case_once",
    "run_prepared_case_inplace",
    "run_prepared_case_once",
    "sample_case_names",
]
