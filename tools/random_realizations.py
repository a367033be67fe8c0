"""Random realization records for a compiled program, each made from a seed."""

from __future__ import annotations

import random
from typing import Any

from presk.dialects.core.base import TensorOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.syntax import origin_of
from presk.driver.compilation import Compilation

NATIVE = ("f64", "f32", "bf16", "f16", "e8m15")
EMULATED = ("e5m2", "e4m3fn", "e2m1", "float(p=4,emin=-6,emax=8,specials=none,underflow=+0)")
INTEGERS = ("i32", "i16/sat", "fixed(i64,frac=18)", "fixed(i16,frac=8)")
AFFINE = ("affine(u8/sat,scale=0.02,zero=128)", "affine(i8,scale=2^-5,tie=away)")


def _order(rng: random.Random, has_single_sums: bool) -> dict[str, Any]:
    orders = [
        {"kind": "standard"},
        {"kind": "sequential"},
        {"kind": "blocked", "width": 4},
        {"kind": "interleaved", "partials": rng.choice((2, 3, 4))},
        {"kind": "chunked", "size": rng.choice((1, 2, 5, 16))},
    ]
    return rng.choice(orders if has_single_sums else orders[:-1])


def generate(
    seed: int, compilation: Compilation, native: bool, precise: bool = False
) -> dict[str, Any]:
    """With `native`, only what machine code must run.

    With `precise` too, nothing but weights is narrower than `f32`, so the reference can judge it.
    """
    rng = random.Random(seed)
    ops = [op for op in compilation.core.walk() if isinstance(op, TensorOp)]
    origins = (origin_of(op) for op in ops if op.tensor.kind == "real")
    sites = sorted({origin.site for origin in origins if origin})
    sums = [op for op in ops if isinstance(op, ContractOp)]
    products = sorted({origin.site for op in sums if (origin := origin_of(op))})
    floats = NATIVE[:2] if precise else NATIVE if native else NATIVE + EMULATED
    computed = NATIVE[:2] if native else floats

    def some(names: list[str], share: float, choices: tuple[Any, ...]) -> dict[str, Any]:
        return {name: rng.choice(choices) for name in names if rng.random() < share}

    at_rest = () if compilation.options.training else compilation.signature.arguments
    leaves = {
        s.name: s for s in at_rest if s.kind == "real" and (s.initializer or len(s.axes) == 2)
    }
    matrices = [name for name, spec in leaves.items() if len(spec.axes) >= 2]
    quantizers = tuple(
        {"bits": bits, "over": over, "scheme": scheme}
        for bits in (8, 4)
        for over in (-2, -1)
        for scheme in ("absmax", "pow2")
    )
    quant = some(matrices, 0.5, quantizers)
    record = {
        "default": rng.choice(floats),
        "order": _order(rng, all(len(op.subscripts.data.consumed) <= 1 for op in sums)),
        "fma": rng.random() < 0.5,
        "storage": some(sites, 0.2, floats),
        "functions": some(sorted({site.rpartition("/")[0] for site in sites}), 0.2, floats),
        "arith": some(sites, 0.1, computed),
        "product": some(products, 0.3, computed if native else computed + INTEGERS),
        "accum": some(products, 0.3, computed if native else computed + INTEGERS),
        "params": some([name for name in leaves if name not in quant], 0.3, NATIVE[1:] + EMULATED),
        "quant": quant,
        "scaled": {} if native else some(sites, 0.1, AFFINE),
    }
    if quant or record["scaled"]:
        # A product in whole numbers is refused if only one of its factors has codes.
        record["product"] = {s: f for s, f in record["product"].items() if f not in INTEGERS[:2]}
    return record


def layouts(seed: int, compilation: Compilation) -> dict[str, Any]:
    """Those of a plan, for some contractions. The compiler may refuse them."""
    rng, found = random.Random(seed), {}
    origins = (origin_of(op) for op in compilation.core.walk() if isinstance(op, ContractOp))
    for site in dict.fromkeys(origin.site for origin in origins if origin):
        layout = {
            "block": rng.choices((1, 2, 5, 6, 8, 16, 17, 48, 100, 1000), k=2),
            "split": {"depth": 0, "workers": rng.randint(1, 7)},
        }
        copied = {
            "tile": rng.choice(([1, 1], [2, 3], [4, 8], [6, 16], [3, 32], [12, 8], [5, 24])),
            "kblock": 128 * rng.randint(1, 3),
            "order": rng.choice(("IJ", "JI")),
            "pack": rng.random() < 0.5,
            "swap": rng.random() < 0.5,
        }
        is_copied = rng.random() < 0.6
        items = (layout | copied if is_copied else layout).items()
        found[site] = {"form": "copied"} if is_copied else {}
        found[site] |= {key: value for key, value in items if rng.random() < 0.5}
    return dict(rng.sample(list(found.items()), min(len(found), 2)))


def grouped(seed: int, compilation: Compilation) -> dict[str, Any]:
    """Entries of `quant`, for the matrices that can have groups."""
    rng, quant = random.Random(seed), {}
    for spec in compilation.signature.arguments:
        lengths = [length.constant for _, length in spec.axes]
        stacks = spec.name.count(".s_")
        if spec.kind != "real" or len(lengths) < 2 + stacks or not all(lengths):
            continue
        ways = [(n, g) for n in range(stacks, len(lengths)) for g in (32, 64) if not lengths[n] % g]
        if ways:
            over, group = rng.choice(ways)
            activations = rng.choice((8, 8, 16))
            how = {"bits": rng.randint(2, 8), "group": group, "activations": activations}
            quant[spec.name] = how | {"over": over}
    return quant
