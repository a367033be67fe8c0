"""The reference interpreter, against NumPy, `math`, `decimal` and hardware floats."""

import decimal
import math

import numpy as np
import pytest
from core_cases import CASES, DIMS, context, draw_arguments, expanded, parse

from presk.dialects.core.structure import only_function
from presk.interp import certify_function, format_real, run_function, to_float64
from presk.interp.floats import BINARY64
from presk.interp.reals import Floats
from presk.numerics.scalars import SCALARS
from presk.passes.core.cache import DeriveCachePass
from presk.passes.core.decompose import DecomposePass
from presk.passes.core.simplify import SimplifyPass
from presk.passes.core.support import CarrySupportPass
from presk.support import keys, step
from presk.support.diagnostics import PreskError, UsageError

erf = np.vectorize(math.erf)


def run(text, dims=DIMS, bits=256, on_nonfinite=None, **arguments):
    module = expanded(parse(text))
    arguments = draw_arguments(module, dims=dims) | arguments
    return run_function(only_function(module), arguments, dims, bits, on_nonfinite)[0]


def softmax(x, mask=True):
    powers = np.exp(x) * mask
    return powers / powers.sum(-1, keepdims=True)


def normal_cdf(x):
    return (1 + erf(x / math.sqrt(2))) / 2


def dropout(key, x):
    return x * (keys.uniforms(key, x.size).reshape(x.shape) < 0.75) / 0.75


def sample(x, k):
    chosen = (keys.uniforms(k, len(x))[:, None] >= softmax(x).cumsum(-1)).sum(-1)
    return x[range(len(x)), chosen]


def dropout_layers(x, w, k):
    for layer in w:
        x, k = dropout(keys.split(k, 0), x @ layer * normal_cdf(x @ layer)), keys.split(k, 1)
    return x


EXPECTED = {
    "map-add": np.add,
    "map-sub": np.subtract,
    "map-mul": np.multiply,
    "map-div": np.divide,
    "map-neg": np.negative,
    "map-max": np.maximum,
    "map-min": np.minimum,
    **{f"map-{f}": getattr(np, f) for f in ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "map-relu": lambda x: x.clip(0),
    "map-erf": erf,
    "map-sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "map-gelu": lambda x: x * normal_cdf(x),
    "map-normal_cdf": normal_cdf,
    "map-normal_pdf": lambda x: np.exp(-x * x / 2) / math.sqrt(math.tau),
    "map-erf_slope": lambda x: np.exp(-x * x) * 2 / math.sqrt(math.pi),
    **dict.fromkeys(["map-le", "map-lt", "map-where"], np.minimum),
    "map-eq": lambda x, z: z + 0 * x,
    "map-and": lambda x, z: np.where((x < z) & (-x < z), x, z),
    "map-or": lambda x, z: np.where((x < z) | (-x < z), x, z),
    "map-not": np.maximum,
    "map-stop_grad": lambda x: x,
    "map-transposed": lambda x, z: x * z.T,
    "map-repeated": lambda x: np.broadcast_to(np.exp(x)[:, None], (5, 3, 2)),
    "constants": lambda x, t: x / 3 * (np.array([0, 0, 0, 1, 2]) / 11 + t),
    "broadcast": lambda x: np.stack([x.T, x.T], 1),
    "diagonal": lambda x: np.einsum("aba->ba", x),
    "slice": lambda x: x[:, 1:6],
    "slice-empty": lambda x: x[2:2],
    "index": lambda x: x[-1],
    "index-scalar": lambda x: x[1],
    "concat": lambda x, z: np.hstack([x, z]),
    "split": lambda x: x.reshape(3, 5, 2).transpose(0, 2, 1),
    "merge": lambda x: x.transpose(1, 0, 2).reshape(5, 6),
    "embed": lambda w, t: w[t],
    "pick": lambda x, t: x[range(5), t],
    "scatter": lambda x, t: np.eye(4)[t].T @ x,
    "sum": lambda x: x.sum((0, 2)),
    "sum-masked": lambda x, m: x[:, m].sum(1),
    "mean": lambda x: x.mean((0, 2)),
    "maximum": lambda x, m: np.where(m, x, -np.inf).max(1),
    "greatest": lambda x, m: np.where(m, x, -np.inf).max(1),
    "top_k": lambda x: np.sort(x, 0)[:-4:-1],
    "running_sum": lambda x: x.cumsum(0)[:, ::-1].cumsum(1)[:, ::-1],
    "ring": lambda x, i: x[(i[:, None] // 4 * 4 + np.arange(19)) % 3],
    "argmax": lambda x: x.max(1),
    "any": lambda x, m: x[m.any(0)].sum(),
    "dot": np.matmul,
    "dot-vectors": lambda x: x @ x,
    "outer": lambda x, z: np.outer(z, x),
    "ein": lambda x, z: np.einsum("bjki,knjb->nib", x, z),
    "ein-diagonal": lambda x, z: np.diag(x) @ z,
    "softmax": lambda x: softmax(x.T).T,
    "attention": lambda q, k, v, m: softmax(q @ k.mT, m) @ v,
    "cross-entropy": lambda x, t: -(np.log(softmax(x)) * np.eye(4)[t]).sum(-1),
    "dropout": lambda x, k: dropout(k, x),
    "sample": sample,
    "fold": lambda x, w: np.tanh(np.tanh(x @ w[0]) @ w[1]),
    "fold-of-none": lambda x, w: x,
    "fold-reverse-scan": lambda x, w, g: (
        np.tanh(np.tanh(x @ w[1]) * np.exp(g) * x @ w[0]) * np.exp(g) * x
    ),
    "fold-dropout": dropout_layers,
}


def test_every_scalar_row_has_an_expected_value():
    assert {f"map-{name}" for name in SCALARS} <= set(EXPECTED)


@pytest.mark.parametrize("bits", [64, 256])
@pytest.mark.parametrize("case", EXPECTED)
def test_meaning(case, bits):
    expected = EXPECTED[case](*draw_arguments(parse(CASES[case])).values())
    found = to_float64(run(CASES[case], bits=bits))
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    "case", ["mean", "softmax", "attention", "cross-entropy", "fold-attention"]
)
def test_decomposing_keeps_the_meaning(case):
    module = parse(CASES[case])
    DecomposePass().apply(context(), module)
    (found,) = run_function(only_function(module), draw_arguments(module), DIMS)
    assert np.array_equal(to_float64(found), to_float64(run(CASES[case])))


@pytest.mark.parametrize(("bits", "dtype"), [(24, np.float32), (53, np.float64)])
@pytest.mark.parametrize("row", ["add", "sub", "mul", "div", "sqrt"])
def test_each_operation_is_rounded_to_nearest(row, bits, dtype):
    text, dims = CASES[f"map-{row}"], {"N": 200}
    arguments = {name: x / 3 for name, x in draw_arguments(parse(text), dims=dims).items()}
    expected = EXPECTED[f"map-{row}"](*(x.astype(dtype) for x in arguments.values()))
    assert np.array_equal(to_float64(run(text, dims, bits, **arguments)), expected)


def test_a_sum_runs_from_left_to_right():
    text, x = 'x: real<4> | %y = sum %x "a->" : real<>', [1e8, 1, -1e8, 1]
    assert [float(run(text, bits=bits, x=x)[()]) for bits in (24, 256)] == [1, 2]


def unary(row):
    return f'x: real<> | %y = map {row} %x "->" : real<>'


@pytest.mark.parametrize(("row", "method"), [("exp", "exp"), ("log", "ln"), ("sqrt", "sqrt")])
def test_sixty_digits(row, method):
    expected = getattr(decimal.Context(prec=60), method)(decimal.Decimal(3))
    assert decimal.Decimal(format_real(run(unary(row), x=3.0)[()], 60)) == expected


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [
        (0.0, 12, "0"),
        (-0.0, 12, "0"),
        (1200.0, 12, "1200"),
        (1e-5, 12, "0.00001"),
        (1e-6, 12, "1e-6"),
        (-2.5e20, 12, "-2.5e20"),
        (1e12, 12, "1000000000000"),
        (1e13, 12, "1e13"),
        (0.99999999, 3, "1"),
        (9999.5, 3, "1e4"),
        (2 / 3, 1, "0.7"),
        (0.125, 2, "0.12"),
        (0.1, 20, "0.10000000000000000555"),
        (-math.inf, 12, "-inf"),
        (math.nan, 12, "nan"),
    ],
)
def test_printed_reals(value, digits, text):
    assert format_real(value, digits) == text


def test_printed_digits_are_those_of_printf():
    rng = np.random.default_rng(0)
    for value in (rng.normal(size=300) * 10.0 ** rng.integers(-30, 30, 300)).tolist():
        assert float(format_real(value, 7)) == float(f"{value:.6e}")


def test_the_exponent_is_wider_than_a_machines():
    assert format_real(run(unary("exp"), x=1e6)[()]) == "3.0332153968e434294"
    # The usual additive mask: 10^(−10⁹·log₁₀ e), with log₁₀ e = 0.4342944819032518276511289…
    assert format_real(run(unary("exp"), x=-1e9)[()], 6) == "1.24953e-434294482"


@pytest.mark.parametrize(
    ("row", "x", "printed"),
    [("log", 0.0, "-inf"), ("log", -1.0, "nan"), ("sqrt", -1.0, "nan"), ("exp", 1e300, "inf")],
)
def test_a_non_finite_result_names_its_first_operation(row, x, printed):
    text = f"""x: real<> |
        %z = map {row} %x "->" : real<>
        %y = map add %z, %z ",->" : real<>"""
    heard = []
    result = run(text, x=x, on_nonfinite=lambda name, origin: heard.append(name))
    assert (format_real(result[()]), heard) == (printed, [row])


def test_infinities_follow_ieee():
    special = np.array([-np.inf, -2, 0, 2, np.inf, np.nan])
    x, z = np.repeat(special, 6), np.tile(special, 6)
    for row in ("add", "sub", "mul", "div", "max", "min"):
        text = f'x: real<36>, z: real<36> | %y = map {row} %x, %z "a,a->a" : real<36>'
        with np.errstate(all="ignore"):
            expected = EXPECTED[f"map-{row}"](x, z)
        np.testing.assert_array_equal(to_float64(run(text, x=x, z=z)), expected)


def test_a_nan_behind_a_mask_does_not_leak():
    q, k, v = np.zeros((2, 2, 3)), np.zeros((2, 2, 3)), np.ones((2, 2, 4))
    k[:, 1] = v[:, 1] = np.nan
    found = to_float64(run(CASES["attention"], {"N": 2}, q=q, k=k, v=v, m=np.tri(2, dtype=bool)))
    assert (found[:, 0] == 1).all() and np.isnan(found[:, 1]).all()


def test_argmax_takes_the_last_maximum():
    assert run('x: real<4> | %y = argmax %x "a->" : idx<4><>', x=[1.0, 2.0, 2.0, 0.0]) == 2


RATE = 'k: key<>, r: real<> | %y = dropout_mask %k, %r ",->a" : real<3>'


@pytest.mark.parametrize(
    ("text", "dims", "arguments", "message"),
    [
        (CASES["attention"], DIMS, {"m": np.tri(5, k=-1)}, "E7001.*fully masked"),
        (CASES["pick"], DIMS, {"t": [0, 1, 2, 3, 4]}, "E7001.*index 4 in `t`"),
        (CASES["pick"], DIMS, {"t": [0, 1]}, r"E7001.*`t` must have the shape \[5\]"),
        (CASES["any"], DIMS, {"m": np.zeros((3, 5))}, "E7001.*an empty row"),
        (RATE, DIMS, {"r": 1.0}, "E7001.*rate"),
        (RATE, DIMS, {"r": -0.5}, "E7001.*rate"),
        (CASES["mean"], {"N": 0}, {}, r"E7003.*`mean`.*N = 0"),
        (CASES["index"], {"N": 0}, {}, "E7003.*index -1.*N = 0"),
        ('x: real<N> | %y = argmax %x "a->" : idx<N><>', {"N": 0}, {}, "E7003.*`argmax`"),
        ('x: real<N> | %y = slice %x "a->b" start<0> : real<N - 2>', {"N": 1}, {}, "E7001.*N - 2"),
        ('x: real<> | %y = broadcast %x "->ab" : real<N, N>', {"N": 10**8}, {}, "E7001.*memory"),
    ],
)
def test_failures(text, dims, arguments, message):
    with pytest.raises(PreskError, match=message):
        run(text, dims, **arguments)


def test_a_precision_out_of_range_is_refused():
    with pytest.raises(UsageError, match="precision"):
        run(unary("exp"), bits=10**9)


@pytest.mark.parametrize("case", ["sum", "dot", "dot-vectors", "softmax", "attention", "scatter"])
def test_empty_axes(case):
    module = expanded(parse(CASES[case]))
    shapes = {name: np.shape(x) for name, x in draw_arguments(module).items()}
    empty = {name: np.zeros([n % 5 for n in shape], int) for name, shape in shapes.items()}
    assert not to_float64(run_function(only_function(module), empty, {"N": 0})[0]).any()


def test_the_cached_step_continues_a_sequence():
    text = CASES["fold-attention"].replace("<N,", "<seq: N,")
    module = parse(text)
    arguments = draw_arguments(module)
    for each in (DecomposePass(), CarrySupportPass(), SimplifyPass(), DeriveCachePass()):
        each.apply(context(), module)
    function, rows = only_function(module), []
    dims = {step.SEQUENCES: 2, step.CAPACITY: 6, step.PAST: 6}
    formals = {formal: value for value, formal in function.arguments.items()}
    states = {
        formal.name: np.full([n.evaluate(dims) for n in value.type.data.lengths], np.nan)
        for formal, value in formals.items()
        if formal.role == "state"
    }
    for positions in ([0, 1, 2], [3], [4]):
        count = len(positions)
        table = {step.SLOTS: [1] * count, step.POSITIONS: positions, step.PICKS: range(count)}
        given = arguments | table | states | {"x": arguments["x"][positions]}
        result, *new = run_function(function, given, dims | {step.ROWS: count, step.PICKED: count})
        rows, states = [*rows, *to_float64(result)], dict(zip(states, new))
    assert states and np.array_equal(rows, to_float64(run(text)))


def certify(text, digits=12, **arguments):
    return certify_function(only_function(parse(text)), arguments, DIMS, digits, bits=64)


CANCELLING = """x: real<> |
    %e = map exp %x "->" : real<>
    %one = constant "->" value<"1"> : real<>
    %y = map sub %e, %one ",->" : real<>"""


def test_certifying_raises_the_precision_until_the_digits_are_proved():
    assert format_real(run(CANCELLING, x=1e-100)[()]) == "0"
    certificate = certify(CANCELLING, x=1e-100)
    assert certificate.proved and certificate.bits > 256
    assert format_real(certificate.results[0][()]) == "1e-100"


TIE = """x: real<> |
    %e = map exp %x "->" : real<>
    %l = map log %e "->" : real<>
    %y = map {} %l, %x ",->" : {}<>"""


def test_certifying_says_what_it_cannot_prove():
    (open_digits,) = certify(TIE.format("sub", "real"), x=0.5).unproved
    assert float(decimal.Decimal(open_digits.low).copy_sign(1)) < 1e-300
    assert open_digits.low.startswith("-") and not open_digits.high.startswith("-")
    comparison = certify(TIE.format("lt", "mask"), x=0.5)
    assert not comparison.proved and comparison.undecided[0] == "lt"


@pytest.mark.parametrize("case", ["attention", "cross-entropy", "fold-dropout", "sample", "argmax"])
def test_certified_digits_are_the_printed_ones(case):
    certificate = certify(CASES[case], digits=40, **draw_arguments(parse(CASES[case])))
    proved, printed = (
        [format_real(x, 40) for x in array.flat]
        for array in (certificate.results[0], run(CASES[case]))
    )
    assert certificate.proved and proved == printed


def test_folding_in_binary64_chooses_the_references_maximum():
    nan, inf = np.nan, np.inf
    rows = np.array([[1, nan, 0], [2, 2, nan], [nan, -inf, nan], [nan, nan, nan]])
    exact = Floats(64)
    assert BINARY64.argmax(rows).tolist() == exact.argmax(exact.numbers(rows)).tolist()
