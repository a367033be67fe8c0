"""The type of each form of expression, or the code that refuses it."""

import re

import pytest
from programs import checked, codes, diagnostics, labelled

from presk.frontend.emit import emit_module
from presk.frontend.listing import summary

PRELUDE = """\
const H = 2
const HD = 3
const HALF : f64 = 0.5
dim T
dim S <= 9
module Scale{N : dim} {
  param g : ℝ[c: N]
  fn apply(x : ℝ[..., N], by : f64 = 1.0) -> ℝ[..., N] = x * g * real(by)
}
module Net {
  param b : ℝ[4]
  use layers : stack{3}(Scale{4})
  use pair : Scale{1} ∘ Scale{2}
  fn apply(x : ℝ[..., 4]) -> ℝ[..., 4] = layers.apply(x) + b
}
fn rows(x : ℝ[t: T, c: 4]) -> ℝ[t: T, c: 4] = x
fn tail(x : ℝ[t: T + 1]) -> ℝ[t: T] = x[t: 1..T + 1]
fn half{N : dim}(x : ℝ[2 * N]) -> ℝ[N] = x[0..N]
fn ramp() -> ℝ[t: T] = real(positions(t: T))
fn same(x : ℝ[...], y : ℝ[...]) -> ℝ[...] = x
fn bare(x : ℝ[t: T, c: 4]) -> ℝ[T, 4] = x
fn f(x : ℝ[t: T, c: 4], y : ℝ[c: 4, t: T], z : ℝ[t: S, c: 4], o : ℝ[..., c: 4], v : ℝ[c: 4],
     u : ℝ[4], w : ℝ[4, d: 6], s : ℝ, i : idx[4][t: T], m : bool[t: T], k : key, n : nat,
     e : f64, θ : params Net, scale : Scale{4}, p : params scale) uses Rand =
"""

CASES = """
x + v                                   ℝ[t: T, c: 4]
u * x                                   ℝ[t: T, c: 4]
u + v                                   ℝ[c: 4]
x + y                                   ℝ[t: T, c: 4]
y / x                                   ℝ[c: 4, t: T]
v - y                                   ℝ[c: 4, t: T]
s * o                                   ℝ[..., c: 4]
v + o                                   ℝ[..., c: 4]
mean(axis c, o) - o                     ℝ[..., c: 4]
bare(x) + v                             ℝ[T, c: 4]
y + u                                   E2003
x + z                                   E2003
o + x                                   E2003
x + x[c: 0..1]                          E2003
x * 2                                   E2002
m + m                                   E2002
x + i                                   E2009
i * 2                                   E2009
n + 1                                   nat
n - 1                                   int
n / H                                   int
-n                                      int
-e * HALF^2                             f64
e + 1                                   E2002
-k                                      E2002
x^H                                     ℝ[t: T, c: 4]
x^0.5                                   E2002
x^n                                     E5001
n < n                                   E5001
x % x                                   E2015
"text"                                  E2015
2T                                      E2015
sqrt(n : ℝ) + (s : ℝ) + (T : ℝ)         ℝ[]
real(2 * T + 1)                         ℝ[]
real(T / 2)                             E1006
real(i)                                 ℝ[t: T]
(n : f64)                               E2012
(v : ℝ)                                 E2012
T                                       E2001
x · w                                   ℝ[t: T, d: 6]
o · w                                   ℝ[..., d: 6]
v · u                                   ℝ[]
w · v                                   E2006
v · o                                   E2003
s · v                                   E2003
i · v                                   E2002
matmul(y, x)                            ℝ[c: 4, c: 4]
matmul(v, w)                            E2003
x[c: -1]                                ℝ[t: T]
x[c: H]                                 ℝ[t: T]
x[c: 1..3, t: 0]                        ℝ[c: 2]
w[1..3, 0]                              ℝ[d: 6]
i[t: 0..T]                              idx[4][t: T]
m[0]                                    bool[]
o[c: 0]                                 ℝ[...]
real(positions(a: 9))[a: 0..S]          ℝ[a: S]
x[t: 0..1]                              E2014
v[c: 3..2]                              E2014
v[c: -1..2]                             E2014
v[c: 0..n]                              E1007
v[c: n]                                 E2002
x[d: 0]                                 E2008
o[0]                                    E2008
s[0]                                    E2008
k[0]                                    E2002
ein[c, t](x)                            ℝ[c: 4, t: T]
ein[t, t2](x * z)                       ℝ[t: T, t2: S]
ein[t, c](ein[t, t2](x * x) * x)        ℝ[t: T, c: 4]
ein[](x * (y * v) * s)                  ℝ[]
ein[t](x / s * v)                       ℝ[t: T]
ein[c](matmul(y, x))                    ℝ[c: 4]
ein[t, t1, t2](x * x)                   E2007
ein[t, t2](x * x * s)                   E2007
ein[t, t](x)                            E2007
ein[](u)                                E2007
ein[](o)                                E2007
ein[](i)                                E2007
ein[c](x * z)                           E2006
erf(abs(o))                             ℝ[..., c: 4]
exp(e)                                  E2002
clamp(s, v, x)                          ℝ[t: T, c: 4]
max(x)                                  ℝ[]
sum(o)                                  ℝ[]
mean(axis t, x)                         ℝ[c: 4]
sum(x, axis t)                          E2004
softmax(axis c, x, where = m)           ℝ[t: T, c: 4]
softmax(axis c, v, where = m)           E2003
softmax(axis c, x, where = x)           E2002
softmax(axis c, x, mask = m)            E2004
embed(w, i)                             ℝ[t: T, d: 6]
embed(x, i)                             E2006
embed(v, i)                             E2003
one_hot(i)                              ℝ[t: T, 4]
cross_entropy(bare(x), i)               ℝ[t: T]
cross_entropy(z, i)                     E2006
cross_entropy(v, i)                     E2003
argmax(o)                               idx[4][...]
argmax(s)                               E2003
sample(k, x)                            idx[4][t: T]
sample(n, x)                            E2002
causal_mask(a: T + 1)                   bool[a: T + 1, a2: T + 1]
positions(a: n)                         E2001
split(axis c, a: 2, b: H, o)            ℝ[..., a: 2, b: 2]
split(axis c, a: 2, a: 2, x)            E2003
split(axis c, a: 2, b: 3, x)            E2006
split(axis t, a: T, b: S, x)            E1007
merge(axis t, axis c, x)                ℝ[4*T]
merge(axis c, axis t, x)                E2003
concat(axis t, x, z)                    ℝ[t: T + S, c: 4]
concat(axis c, x, z)                    E2003
concat(axis t, x, y)                    E2003
split_heads(x · w)                      ℝ[heads: 2, t: T, hd: 3]
merge_heads(split_heads(x · w))         ℝ[t: T, model: 6]
split_heads(x)                          E2006
merge_heads(x)                          E2003
dropout(s, k, dropout(e, k, o))         ℝ[..., c: 4]
dropout(v, k, x)                        E2002
split_key(k)                            (key, key)
vjp(x)                                  E2002
x < v                                   bool[t: T, c: 4]
s != s                                  bool[]
x < 0.5                                 E2002
x < x < x                               E2002
positions(a: 2) > positions(b: T)       bool[a: 2, b: T]
real(positions(a: 2)) > v               E2003
and(x < v, not(v == s))                 bool[t: T, c: 4]
or(x, x)                                E2002
all(axis t, x > s)                      bool[c: 4]
any(o > s)                              bool[]
where(v > s, s, o)                      ℝ[..., c: 4]
where(v > s, s, positions(c: 4))        E2002
where(s > s, next(i), i)[t: 0]          idx[4][]
real(o > s)                             ℝ[..., c: 4]
max(axis c, o)                          ℝ[...]
min(axis t, x, where = v > s)           ℝ[c: 4]
max(o)                                  ℝ[]
causal_mask(a: T, window: 3)            bool[a: T, a2: T]
causal_mask(a: T, b: 3)                 E2004
zeros(a: 2, b: T)                       ℝ[a: 2, b: T]
zeros()                                 E2004
gather(axis c, x, argmax(x))            ℝ[t: T]
gather(axis c, v, argmax(o))            ℝ[...]
gather(axis c, x, positions(d: 4))      ℝ[t: T, d: 4]
gather(axis c, x, positions(d: 3))      E2006
x[c: argmax(v)]                         ℝ[t: T]
x[c: s]                                 E2002
update(axis c, x, argmax(x), s)         ℝ[t: T, c: 4]
update(axis c, x, argmax(v), v)         E2003
top_k(axis c, k: 2, o)                  (ℝ[..., k: 2], idx[4][..., k: 2])
top_k(axis c, t: 2, x)                  E2003
cumsum(axis c, o)                       ℝ[..., c: 4]
scan(axis t, v, x, λ (h, a). (a, h))    (ℝ[c: 4], ℝ[t: T, c: 4])
scan(axis t, s, x, λ (h, a). (a, h))    E2003
scan(axis t, v, x, λ (h, a). a)         E2002
scan(axis t, v, x, λ (h, a). (a, x))    E2002
scan(axis t, v, (x, z), λ (h, a). (h, h))  E2006
scan(axis d, v, x, λ (h, a). (a, h))    E2008
loop(j: 4, v, λ (h, j). h * x[0, j])    ℝ[c: 4]
loop(j: 4, (s, v), λ (a, b, j). (a, b))  (ℝ[], ℝ[c: 4])
loop(j: 4, n, λ (h, j). h)              E2002
loop(j: 4, v, λ h. h)                   E2002
vjp(λ a. a · w)(v, v · w)               ℝ[c: 4]
jvp(λ a. (sum(a), a))(v, v)             (ℝ[], ℝ[c: 4])
jvp(λ a. a > s)(v, v)                   E2002
stop_grad(o)                            ℝ[..., c: 4]
rows(z)                                 ℝ[t: S, c: 4]
rows(bare(x))                           ℝ[t: T, c: 4]
rows(x = z)                             ℝ[t: S, c: 4]
rows(y)                                 E2003
rows(o)                                 E2003
rows(i)                                 E2002
tail(sum(axis c, z))                    ℝ[t: S - 1]
half(sum(axis c, z))                    ℝ[S/2]
ramp() + z[c: 0]                        ℝ[t: S]
same(y = x, x)                          ℝ[t: T, c: 4]
same(x, v)                              E2003
rows()                                  E2004
rows(x, x)                              E2004
rows(x, x = x)                          E2004
rows(q = x)                             E2004
rows(axis t)                            E2004
rows                                    E2012
rowz(x)                                 E2001
x(x)                                    E2005
(x + x).g                               E2005
x.g                                     E2005
Scale{4}                                E2005
scale.apply(p, x)                       ℝ[t: T, 4]
scale.apply(p, o, by = e)               ℝ[..., 4]
scale.apply(p, x, 1)                    E2002
scale.apply(x)                          E2004
scale.apply(θ, x)                       E2002
scale.run(p, x)                         E2005
Scale.apply(p, x)                       E1003
Net.apply(θ, v)                         ℝ[4]
Net.init(k)                             E0010
scale                                   E5001
(scale, x)                              E5001
θ.b                                     ℝ[4]
θ.layers.g                              ℝ[3, c: 4]
θ.layers                                params stack{3}(Scale{4})
θ.pair._1                               params Scale{2}
θ.weight                                E2005
θ + θ                                   E2002
()                                      ()
let (a, (b,)) = (x, (n,)); b            nat
let (a, b) = x; a                       E2002
let (a) = (x, x); a                     E2002
let x = n; let x = (x, x); x            (nat, nat)
let g = λ (a, b). rows(a) * b; g(z, s)  ℝ[t: S, c: 4]
let g = λ a. a * a; g(o)                ℝ[..., c: 4]
let g = λ a. a * a; s                   E2002
let g = λ a. a; g(x, x)                 E2004
let g = λ a. a(a); s                    E2002
let g = λ a. a; (g(x), g(v))            E2003
λ a. scale.apply(p, x, a)               (f64) -> ℝ[t: T, 4]
grad(λ a. sum(a * a))(x)                ℝ[t: T, c: 4]
grad(λ q. sum(Net.apply(q, x)))(θ)      params Net
grad(λ a. sum(same(a, a) * x))(x)       ℝ[t: T, c: 4]
grad(λ a. sum(axis c, same(a, a)))(v)   ℝ[c: 4]
grad(λ a. sum(axis d, same(a, a)))(v)   E2008
λ a. sum(axis c, same(a, a))            E2008
grad(λ a. rows(a))(x)                   E2003
grad(λ (a, b). s)                       E2002
grad(λ a. real(a))(e)                   E2002
grad(λ a. sum(relu(a)))(v)              ℝ[c: 4]
grad(λ a. real(argmax(a)))(v)           E3001
grad(λ a. sum(a) * real(argmax(v)))(v)  ℝ[c: 4]
grad(λ a. sum(embed(a, i)))(w)          ℝ[4, d: 6]
"""


@pytest.mark.parametrize(
    ("body", "expected"), [re.split("  +", line) for line in CASES.strip().splitlines()]
)
def test_expressions(body, expected):
    text = PRELUDE + body.replace("; ", "\n")
    if expected.startswith("E"):
        assert codes(text) == expected
    else:
        program = checked(text)
        assert str(program.main.functions["f"].result) == expected
        emit_module(program).verify()


LAYER = """module L {
  param w : ℝ[2]
  fn f(x : ℝ[2]) -> ℝ[2] = x * w
  fn g(x : ℝ[2]) -> ℝ = sum(x)
}
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fn f(x : ℝ) = g(x)\nfn g(x : ℝ) -> ℝ = x", ""),
        ("fn f(x : ℝ) = g(x)\nfn g(x : ℝ) = x", "E2012"),
        ("fn g(x : ℝ) = x\nmodule M { fn f(x : ℝ) = g(x) }", "E2012"),
        ("fn sum(x : nat) = x\nfn erf() = sum(1)\nfn f() -> nat = erf()", ""),
        ("fn f(x : ℝ) = split_heads(x)", "E2012"),
        ("fn f(axis a, x : ℝ) = x", ""),
        ("fn f(x : ℝ) -> ℝ = g(x)\nfn g(x : ℝ) -> ℝ = grad(λ y. f(y))(x)", "E2016"),
        ("fn f(x) -> ℝ = f(x * x)\nfn g(x : ℝ) = f(x)", "E2016"),
        ("fn f(x : ℝ = f()) -> ℝ = x\nfn g() = f()", "E2016"),
        ("fn f(x : ℝ) -> nat = x\nfn g() = missing\nfn h() = g() + 1", "E2002 E2011 E2001"),
        ("fn g(x : ℝ) = x\nfn f() = (g(1), g(2.0), missing, absent)", "E2002 E2002 E2001"),
        (LAYER + "module M {\n use s : stack{2}(L)\n fn f(x : ℝ[2]) = s.g(x) }", "E2002"),
        (LAYER + "module M {\n use s : L ∘ L\n fn f(x : ℝ[2]) = s.f(x) }", "E2005"),
        (LAYER + "module M {\n use a : L\n fn f() = a.w + θ.a.w }", ""),
        (
            LAYER + "module M { use a : L }\nmodule N {\n use m : M\n fn f(x : ℝ[2]) = m.a.f(x) }",
            "E2005",
        ),
        ("type Any = ℝ[...]\nfn g(x : Any) -> Any = x\nfn f(x : ℝ[2]) -> ℝ[2] = g(x)", ""),
        ("fn f(k : key) = λ a. split_key(k)", "E4001"),
        ("fn g(k : key) uses Rand = split_key(k)\nfn f(k : key) = g(k)", "E4001"),
        ("fn g(k : key) uses Rand = k\nfn f(k : key) = g(k)", ""),
        ("effect Log\nfn f() uses Log = 1", "E4002"),
        ("fn f(x : nat) uses Log = x < x", "E5001"),
    ],
    ids=lambda text: text[-40:],
)
def test_programs(text, expected):
    assert codes(text) == expected


@pytest.mark.parametrize(
    ("body", "marked", "meant"),
    [
        ("scael", "scael", "scale"),
        ("sofmax(axis c, x)", "sofmax", "softmax"),
        ("sum(axis head, split_heads(x · w))", "head", "heads"),
        ("ein[head](split_heads(x · w))", "head", "heads"),
        ("scale.aply(p, x)", "aply", "apply"),
        ("scale.apply(p, x, yb = e)", "yb", "by"),
        ("θ.layer", "layer", "layers"),
        ("net.apply(θ, x)", "net", "Net"),
    ],
)
def test_a_misspelled_name_is_marked_and_corrected(body, marked, meant):
    (error,) = diagnostics(PRELUDE + body)
    assert labelled(PRELUDE + body, error.labels[0]) == marked
    assert error.help == f"did you mean `{meant}`?"


def test_unequal_lengths_get_a_counterexample():
    (error,) = diagnostics(PRELUDE + "same(x, z)")
    assert error.code == "E2006" and error.notes == ("`T == S` fails at T = 1, S = 0",)


def test_a_discontinuity_is_found_through_calls_and_lambdas():
    text = """\
fn inner(x : ℝ[3]) -> ℝ =
  let pick = λ z. real(argmax(z))
  pick(x)
fn outer(x : ℝ[3]) -> ℝ = sum(x) + inner(x)
fn slope(x : ℝ[3]) = grad(λ v. outer(v))(x)
"""
    (error,) = diagnostics(text)
    assert [labelled(text, label) for label in error.labels] == ["grad(λ v. outer(v))", "argmax(z)"]


@pytest.mark.parametrize(
    "higher",
    [
        "fn d(h, x : ℝ[3]) = grad(h)(x)\nfn f(x : ℝ[3]) = d(λ u. BODY, x)",
        "fn d(h, x : ℝ[3]) = grad(λ a. h(a))(x)\nfn f(x : ℝ[3]) = d(λ u. BODY, x)",
        "fn d(h, x : ℝ[3]) = h(x)\nfn f(x : ℝ[3]) = grad(λ a. d(λ u. BODY, a))(x)",
    ],
)
def test_regularity_follows_a_function_that_is_passed(higher):
    assert codes(higher.replace("BODY", "sum(real(argmax(u)) * u)")) == "E3001"
    assert codes(higher.replace("BODY", "sum(relu(u))")) == ""


def test_a_tuple_is_one_value_for_regularity():
    loss = "fn loss(p : (ℝ[2, 2], idx[2])) -> ℝ =\n let (w, i) = p\n sum(embed(w, i))\n"
    assert codes(loss + "fn f(p : (ℝ[2, 2], idx[2])) = grad(λ q. loss(q))(p)") == "E3001"


def test_summary():
    text = """\
module Gate {
  param w : ℝ[9, c: 2]
  fn apply(i : idx[9], x : ℝ[..., c: 2], unused : ℝ) -> ℝ[..., c: 2] =
    let row = embed(w, i)
    relu(x) * row
}
fn draw(k : key, z : ℝ[3]) uses Rand = sample(k, z)
"""
    assert summary(checked(text, "nets/gate.psk")).splitlines() == [
        "gate.psk Gate.apply : ℝ[..., c: 2]",
        "    let row : ℝ[c: 2]",
        "gate.psk draw : idx[3][]",
        "-- regularity and effects --",
        "Gate.apply : [θ C∞, i Disc, x C⁰⁺, unused C∞] uses none",
        "Gate.init : [key C∞] uses Rand",
        "draw : [k Disc, z Disc] uses Rand",
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("fn f{N : dim}(x : ℝ[N]) = real(N)", "W0006"),
        ("fn f{N : dim}(x : ℝ[N]) = (N : ℝ)", "W0006"),
        ("fn f{N : dim}(x : ℝ[N]) = x[N - 1]", "W0006"),
        ("module M{N : dim} { fn f(x : ℝ[N]) = x^N }", "W0006"),
        ("fn f(N : nat, m : nat = N) = m", "W0006"),
        ("fn f(N : nat = N) = N", ""),
        ("fn f{N : dim}(x : ℝ[N], N : nat) = real(N)", ""),
        ("fn f{N T : dim}(x : ℝ[N, T]) = (x[0..N], real(N + T))", ""),
    ],
)
def test_a_constant_that_wins_over_a_nearer_name_is_pointed_out(function, expected):
    assert codes(f"const N = 2\n{function}") == expected
