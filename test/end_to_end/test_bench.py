"""The benchmark registry, and `presk bench`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from presk import bench
from presk.bench import cases, records, timing
from presk.bench.checksums import checksum
from presk.bench.generators import SplitMix64
from presk.bench.workloads import How

SMALL = "mul_baseline_dense_16"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 0)
    monkeypatch.setenv("PRESK_THREADS", "1")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.delenv("PRESK_VERIFY")


def test_the_published_numbers():
    assert SplitMix64(4097).uniform(-1, 1, 1)[0] == 0.827617464426023
    assert checksum("mul", [np.array([[1.0, 2], [3, 4]])]) == 7431352393200941299
    assert checksum("inverse", None) == (1469598103934665603 ^ 0xDEAD0001) * 1099511628211 % 2**64


@pytest.mark.parametrize("name", bench.sample_case_names())
def test_the_sample_has_its_pinned_checksums(name):
    case = bench.find_case(name)
    assert str(bench.run_case_once(case)) == case.checksum


@pytest.mark.slow
@pytest.mark.parametrize("name", bench.case_names())
def test_each_case_is_right(name):
    if "model" in bench.find_case(name).weights:
        pytest.skip("it needs a download")
    assert "fault" not in records.measure(bench.find_prepared_case(name), How(threads=2), {})


def test_the_sample_has_each_operation_once():
    operations = [bench.find_case(name).operation for name in bench.sample_case_names()]
    assert sorted(operations) == sorted({bench.find_case(n).operation for n in bench.case_names()})
    assert bench.sample_case_names()[0] == "mul_baseline_dense_64"
    assert bench.find_case("none") is bench.find_prepared_case("none") is None


def test_each_way_to_choose_cases_lists_its_own(cli):
    def listed(*flags):
        return cli("bench", "--list", *flags).out.split()

    assert listed() == listed("--all") == list(bench.case_names())
    assert listed("--sample") == list(bench.sample_case_names())
    assert listed("--case", SMALL[:-1] + "[6]") == [SMALL]


def test_the_flags_of_a_compilation_reach_the_cases(cli, monkeypatch, tmp_path):
    def stop(_prepared, how, _libraries):
        given.append(how)
        raise MemoryError

    given, flags = [], ("bench", "--case", SMALL, "--no-peers")
    monkeypatch.setattr(records, "measure", stop)
    cli(*flags, "--backend", "kernel", "--threads", 3, "--insert-pass", "after=core-simplify:cse")
    assert given == [How("kernel", 3, ("after=core-simplify:cse",))]
    for more in (("--load", "absent.py"), ("--opt", "--profile", "absent.json")):
        assert "absent" in cli(*flags, *more).err


def test_a_singular_matrix_has_no_inverse():
    prepared = bench.find_prepared_case("inverse_pathological_rank_deficient_64")
    copy = bench.clone_prepared_case(prepared)
    prepared.inputs["data_a"][:] = np.eye(64).ravel()
    assert bench.run_prepared_case_inplace(copy, True) == checksum("inverse", None)
    assert bench.run_prepared_case_once(prepared) == checksum("inverse", [np.eye(64)])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dataset_version": 0}, "its version differs"),
        ({"case_id": "other"}, "its id differs"),
        ({"size_tier": "large"}, "its metadata differs from the manifest's: `size_tier`"),
        ({"shape": {"rows": 1}}, "its shape differs"),
        ({"inputs": {"data_a": [1]}}, "`data_a` has 1 numbers, not 256"),
        ({"inputs": {"data_a": ["1"]}}, "must be a list of numbers"),
    ],
)
def test_another_fixture_is_refused_and_kept(cli, tmp_path, change, words):
    path, case = tmp_path / f"{SMALL}.json", bench.find_case(SMALL)
    made, read = (bench.prepare_case_from_fixture(case, path) for _ in range(2))
    assert np.array_equal(made.inputs["data_b"], read.inputs["data_b"])
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    outcome = cli("bench", "--case", SMALL, "--checksums", "--fixtures", tmp_path)
    assert outcome.code == 2 and words in outcome.err and path.read_text() == text


def test_a_damaged_binary_fixture_is_refused(cli, tmp_path):
    bench.prepare_case_from_fixture(bench.find_case("compile_mlp"), tmp_path / "forward_mlp_1.npz")
    flags = "bench", "--case=forward_mlp_1", "--checksums", "--fixtures", tmp_path
    assert "its id differs" in cli(*flags).err
    (tmp_path / "forward_mlp_1.npz").write_bytes(b"PK")
    assert "is damaged" in cli(*flags).err


def test_both_backends_print_one_diagnostic_line(cli):
    flags = "bench", "--case", SMALL, "--checksums"
    line = json.loads((outcome := cli(*flags)).out)
    assert outcome == cli(*flags, "--backend=kernel")
    assert (line["kind"], line["rhs_cols"], line["operation"]) == ("diagnostic", 16, "mul")
    assert line["checksum"] == str(bench.run_case_once(bench.find_case(SMALL)))


def test_a_wrong_result_gets_no_time(cli, monkeypatch):
    monkeypatch.setitem(cases._manifest()[1], SMALL, replace(bench.find_case(SMALL), checksum="1"))
    outcome = cli("bench", "--case", SMALL, "--no-peers")
    assert outcome.code == 1 and "wrong: the checksum is" in outcome.out
    monkeypatch.setitem(records.PEERS, "mul", lambda xp, a, b: b @ a)
    record = records.measure(bench.find_prepared_case(SMALL), How(), {})
    assert "the gap is" in record["fault"] and "median_s" not in record


def test_runs_are_recorded_and_compared(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("presk.bench.peers.libraries", lambda threads: {"numpy": np})
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    assert "× numpy" in cli("bench", "--case", SMALL, "--opt", "-o", old).out
    (record,) = (run := json.loads(old.read_text()))["cases"]
    assert record["median_s"] <= record["p90_s"] and record["peers"].keys() == {"numpy", "no_opt"}

    def compared(**changes):
        old.write_text(json.dumps(run | {"cases": [record | {"mad_s": 0}]}))
        new.write_text(json.dumps(run | {"cases": [record | {"mad_s": 0} | changes]}))
        outcome = cli("bench", "--compare", old, new)
        return outcome.code, (outcome.out + outcome.err).splitlines()[-1].split("  ")[-1]

    assert compared(median_s=record["median_s"] * 1.02) == (0, "same")
    assert compared(median_s=record["median_s"] * 2) == (1, "slower")
    assert compared(median_s=record["median_s"] / 2, checksum="1") == (0, "faster, other bits")
    assert compared(median_s="fast")[0] == 2


def test_a_file_is_timed_on_each_backend(cli, tmp_path):
    (path := tmp_path / "f.psk").write_text("dim N\nfn f(x : ℝ[N]) -> ℝ = sum(x * x)\n", "utf-8")
    outcome = cli("bench", path, "--entry=f", "--dim=N=8", "--repeat=2", "--json", "--host-profile")
    rows = json.loads(outcome.out)["rows"]
    compiled = [(backend, kind) for backend in ("kernel", "native") for kind in ("f64", "f32")]
    assert [(row["backend"], row["type"]) for row in rows] == [("interp", "64 bits"), *compiled]
    assert sum(each["share"] for each in rows[-1]["kernels"]) == pytest.approx(1)
    (plan := tmp_path / "plan.json").write_text('{"realization": "f32"}')
    assert "has layouts" in cli("bench", path, "--entry=f", "--plan", plan, "--plan-only").err
    assert "did you mean `" + SMALL in cli("bench", "--case", "mul_baseline_dense16").err
