"""The programs in examples/, against NumPy and PyTorch."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import presk
from presk.driver.compilation import Compilation
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support import step
from presk.support.seeded import draw_inputs

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _unverified(monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")  # it doubles the time to compile


@cache
def compiled(file, entry, **options):
    return presk.compile(EXAMPLES / f"{file}.psk", entry, realize="f64", threads=1, **options)


def algebra(entry, *arguments):
    return compiled("linear_algebra", entry)(*arguments)


def of_rank(rows, columns, rank):
    return RANDOM.normal(size=(rows, rank)) @ RANDOM.normal(size=(rank, columns))


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9 * np.abs(wanted).max())


REGULAR = [of_rank(n, n, n) for n in (1, 2, 7, 40)]
REGULAR += [np.eye(3)[[1, 2, 0]], np.array([[1e-20, 1], [1, 1]]), 1e-30 * of_rank(4, 4, 4)]
SINGULAR = [np.zeros((3, 3)), np.ones((4, 4)), np.arange(9.0).reshape(3, 3), of_rank(9, 9, 5)]
OBLONG = [of_rank(3, 7, 3), of_rank(7, 3, 3), of_rank(6, 9, 2), np.array([[0, 1.0, 2], [0, 2, 4]])]


def test_products():
    a, b = OBLONG[:2]
    close(algebra("mul", a, b), a @ b)
    close(algebra("mul_vec", a, b[:, 0]), a @ b[:, 0])


def test_determinant():
    for a in REGULAR:
        close(algebra("determinant", a), np.linalg.det(a))
    for a in SINGULAR:
        assert abs(algebra("determinant", a) - np.linalg.det(a)) < 1e-12


def test_inverse():
    for a in REGULAR:
        found, ok = algebra("inverse", a)
        assert ok
        close(found, np.linalg.inv(a))
    for a in SINGULAR:
        found, ok = algebra("inverse", a)
        assert not ok and not found.any()


def test_cholesky_decomposition():
    for a in REGULAR:
        found, ok = algebra("cholesky_decomposition", a @ a.T)
        assert ok
        close(found, np.linalg.cholesky(a @ a.T))
    for a in (*(a @ a.T for a in SINGULAR), np.diag([1.0, -1]), np.array([[2.0, 1], [0, 2]])):
        found, ok = algebra("cholesky_decomposition", a)
        assert not ok and not found.any()


def test_rank_and_reduced_row_echelon_form():
    for a in (*REGULAR, *SINGULAR, *OBLONG):
        ranks = [np.linalg.matrix_rank(a[:, : n + 1]) for n in range(a.shape[1])]
        pivots, wanted = np.diff([0, *ranks]) > 0, np.zeros_like(a)
        wanted[: ranks[-1]] = np.linalg.lstsq(a[:, pivots], a)[0]
        form, count = algebra("reduce_row_elimination", a)
        assert count == algebra("rank", a) == np.linalg.matrix_rank(a)
        close(form, wanted)


def test_power_method():
    basis = np.linalg.qr(REGULAR[2])[0]
    for values in ([-5, 3, 2, 1, 0, 0, 0], [1e-20, 0, 0, 0, 0, 0, 0], [0] * 7):
        value, vector, ok = algebra("power_method", a := basis * values @ basis.T)
        assert ok
        close(value, max(np.linalg.eigvalsh(a), key=abs))
        close(a @ vector, value * vector)
    assert not algebra("power_method", np.array([[0.0, -1], [1, 0]]))[2]


def test_eigen():
    for a in (*(a + a.T for a in REGULAR), *(a @ a.T for a in SINGULAR), np.eye(5)):
        values, vectors, ok = algebra("eigen", a)
        assert ok
        close(values, np.linalg.eigvalsh(a))
        close(vectors * values @ vectors.T, a)
        close(vectors.T @ vectors, np.eye(len(a)))
    assert not algebra("eigen", SINGULAR[2])[2]


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_eigenvalues_whose_squares_leave_the_range_of_floats(scale):
    wanted = np.linalg.eigvalsh(a := np.array([[2.0, 1], [1, 3]]))
    for entry, values in {"power_method": wanted[-1], "eigen": wanted}.items():
        found, _, ok = algebra(entry, a * scale)
        assert ok
        close(found / scale, values)


def test_the_gradient_of_the_determinant_is_the_cofactor_matrix(tmp_path):
    (tmp_path / "algebra.psk").write_bytes((EXAMPLES / "linear_algebra.psk").read_bytes())
    source = 'import "algebra.psk" as la\nfn f(a : ℝ[4, 4]) = grad(λ m. la.determinant(m))(a)'
    (tmp_path / "f.psk").write_text(source, "utf-8")
    found = presk.compile(tmp_path / "f.psk", "f", backend="interp")(a := of_rank(4, 4, 4))
    close(found, np.linalg.det(a) * np.linalg.inv(a).T)


def test_newtons_method_finds_what_the_dense_hessian_finds():
    x, y, wanted = RANDOM.normal(size=(50, 6)), RANDOM.integers(2, size=50) * 1.0, np.zeros(6)
    for _ in range(20):
        p = 1 / (1 + np.exp(-x @ wanted))
        hessian = x.T * (p * (1 - p)) @ x / 50 + 0.02 * np.eye(6)
        wanted -= np.linalg.solve(hessian, x.T @ (p - y) / 50 + 0.02 * wanted)
    found, slope = compiled("newton", "fit")(x, y)
    close(found, wanted)
    assert slope < 1e-14


def dense_mixture(θ, x):
    scores, chosen = (x @ θ["router"]).topk(2)
    shares = x.new_zeros(*x.shape[:2], 8).scatter(-1, chosen, scores.softmax(-1))
    gates, ups = (torch.einsum("btd,edh->bteh", x, θ[name]) for name in ("gate", "up"))
    return torch.einsum("bteh,ehd,bte->btd", gates * gates.sigmoid() * ups, θ["down"], shares)


def test_the_mixture_reads_only_its_chosen_experts():
    f = compiled("experts", "Mixture.apply")
    θ, x = f.inputs(dims={"B": 1, "T": 2})
    wanted = dense_mixture({name: torch.tensor(w) for name, w in θ.items()}, torch.tensor(x))
    idle = np.setdiff1d(range(8), np.argsort(x @ θ["router"])[..., -2:])
    θ = {name: np.array(w) for name, w in θ.items()}
    for name in ("gate", "up", "down"):
        θ[name][idle] = np.nan
    close(f(θ, x), wanted.numpy())


def test_the_mixtures_gradient_is_that_of_pytorch():
    f = compiled("experts", "gradient")
    θ, x, target = f.inputs(dims={"B": 2, "T": 5})
    leaves = {name: torch.tensor(w, requires_grad=True) for name, w in θ.items()}
    ((dense_mixture(leaves, torch.tensor(x)) - torch.tensor(target)) ** 2).mean().backward()
    for name, found in f(θ, x, target).items():
        close(found, leaves[name].grad.numpy())


def state_space(θ, ids):
    def norm(x, gain):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain

    def silu(x):
        return x / (1 + np.exp(-x))

    stream = θ["θ.embedding"][ids]
    for layer in range(2):
        w = {name.removeprefix("θ.layers."): each[layer] for name, each in θ.items()}
        normed = norm(stream, w["norm.g"])
        long = np.pad(normed @ w["to_x"], ((3, 0), (0, 0)))
        taps = sum(long[k : k + len(ids)] * w["convolution.w"][k] for k in range(4))
        h, outputs = 0, []
        for x in silu(taps + w["convolution.b"]):
            interval = np.logaddexp(0, x @ w["to_rank"] @ w["to_interval.w"] + w["to_interval.b"])
            h = np.exp(-np.exp(w["log_rate"]) * interval) * h
            h += np.outer(x @ w["to_write"], interval * x)
            outputs.append(x @ w["to_read"] @ h + x * w["skip"])
        stream = stream + (outputs * silu(normed @ w["to_gate"])) @ w["out.w"]
    return norm(stream, θ["θ.norm.g"]) @ θ["θ.embedding"].T


def test_the_state_space_model_decodes_in_constant_memory_with_the_same_bits():
    whole = Compilation(EXAMPLES / "state_space.psk").with_options(
        entry="Model.apply", dims=(("B", 1),)
    )
    θ = draw_inputs(whole.signature, 0, {"T": 700})
    (ids,) = θ.pop("ids")
    logits = Executable(whole.artifact, 1).run({**θ, "ids": ids[None]}, {"T": 700})[0][0]
    np.testing.assert_allclose(logits[:50], state_space(θ, ids[:50]), atol=1e-3)
    artifact = whole.with_options(cached=True).artifact
    lengths = {name for b in artifact.buffers for length in b.shape for name in length.variables}
    assert lengths.isdisjoint((step.PAST, step.CAPACITY))
    sequence = Sequence(Executable(artifact, 1), θ)
    found = [sequence.feed({"ids": part[:, None]}, True)[0] for part in (ids[:99], *ids[99:, None])]
    assert np.concatenate(found).tobytes() == logits.tobytes()
