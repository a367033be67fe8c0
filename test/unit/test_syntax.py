"""Tokens, line breaks, precedence, and recovery from syntax errors."""

import pytest
from programs import codes, diagnostics, labelled

from presk.frontend import syntax as ast
from presk.frontend.lexer import tokenize
from presk.frontend.parser import parse
from presk.frontend.report import MAX_ERRORS, Report
from presk.support.source import Source


def source(text):
    return Source("test.psk", text.encode())


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("a--b", "ID"),
        ("0..2", "NAT .. NAT"),
        ("1. .5", "NAT . . NAT"),
        ("1.5 2e3 1.5E-3", "DEC DEC DEC"),
        ("2N 20ms 8GB/s 1e3x 1e", "QTY QTY QTY QTY QTY"),
        ("2·x a·b", "NAT · ID ID · ID"),
        ("λx ℝeal aλ _", "λ ID ℝ ID ID ID"),
        ("Real \\ @ >< <<", "ℝ λ · ⊗ ∘"),
        ("... .. == <= >= -> |> |", "... .. == <= >= -> |> |"),
        ("model key stack fn", "ID ID ID fn"),
        ("a -- c\n\n  -- d\n b", "ID NL ID"),
        ("a\rb\u00a0c\u2028d", "ID ID ID ID"),
    ],
)
def test_tokens(text, kinds):
    report = Report()
    assert [token.kind for token in tokenize(source(text), report)] == [*kinds.split(), "NL", "EOF"]
    assert not report.diagnostics


def test_escapes_in_strings():
    assert tokenize(source(r'"a\n\t\"\\\q--"'), Report())[0].text == 'a\n\t"\\q--'


def test_names_compare_after_nfc_and_not_nfkc():
    assert codes("fn f(\u0177 : ℝ) = y\u0302") == ""
    assert codes("fn f(\ufb01 : ℝ) = fi") == "E2001"


def bracketed(expr):
    match expr:
        case ast.Chain():
            text = bracketed(expr.first)
            for operator, operand in expr.rest:
                text = f"({text} {operator.text} {bracketed(operand)})"
            return text
        case ast.Negation():
            return f"(-{bracketed(expr.operand)})"
        case ast.Power():
            return f"({bracketed(expr.base)}^{bracketed(expr.exponent)})"
        case ast.Let():
            return "; ".join(map(bracketed, [*(value for _, value in expr.bindings), expr.body]))
    return expr.at.text


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("a * b · w", "((a * b) · w)"),
        ("a - b - c * d", "((a - b) - (c * d))"),
        ("-x^2", "(-(x^2))"),
        ("a^b^-c", "(a^(b^(-c)))"),
        ("-a * b", "((-a) * b)"),
        ("a |> b | c ⊗ d < e + f", "(a |> (b | (c ⊗ (d < (e + f)))))"),
        ("a * b + c == d |> e", "((((a * b) + c) == d) |> e)"),
        ("let s = a\n + b\n -s", "(a + b); (-s)"),
        ("let s = a -\n b\n (s)", "(a - b); s"),
        ("(a\n - b)", "(a - b)"),
        ("a -- note\n\n * b", "(a * b)"),
    ],
)
def test_precedence_and_line_breaks(text, tree):
    report = Report()
    (function,) = parse(source(f"fn f() = {text}"), report)
    assert not report.diagnostics and bracketed(function.body) == tree


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("fn f(k : key,\n)\n-> key\nuses Rand\n=\nk", ""),
        ("module M { fn f(x : ℝ) = x }", ""),
        ("module M{A B : dim,\n C : dim,} { param w : param ℝ[A,\nB, C,] }", ""),
        ("module A { }\nmodel Net = A\n ∘ A ∘\n stack{2}(A)\neffect Log", ""),
        ("const N =\n 1", "E0010"),
        ("fn f(x : ℝ) = x\n ^ 2", "E0010"),
        ("fn f(x : ℝ) = λ y.\n y", "E0010"),
        ("fn f(x : ℝ[2]) = x\n [0]", "E0010"),
        ("fn f(x : ℝ) = let y = x y", "E0010"),
        ("fn f(x : ℝ) = sqrt(2 * x : ℝ)", "E0010"),
        ("module M {\n param w : ℝ\n init = ones\n}", "E0010"),
        ("module M {", "E0010"),
        ("}", "E0010"),
        ("training go { }", "E0010"),
        ("fn f(x : ℝ) = (let y = x\n y)", "E0011"),
        ("module M { fn f(x : ℝ) = let y = x }", "E0011"),
        ("module M {\n fn f(x : ℝ) = let y = x\n}", "E0011"),
        ('import "a', "E0001 E0010"),
        ("const A = 1 $\nconst B = 2 →", "E0002 E0002"),
        ("fn f( = 1\n  fn indented(\nmodel = 3\ndim 4\nfn g() = missing", "E0010 E0010 E0010"),
    ],
)
def test_grammar(text, expected):
    assert codes(text) == expected


def test_a_syntax_error_names_what_was_expected_and_found():
    text = "fn f(type : ℝ) = 1"
    (error,) = diagnostics(text)
    assert error.message == "expected a name, found `type`" and "reserved" in error.help
    assert labelled(text, error.labels[0]) == "type"


@pytest.mark.parametrize(
    "nested",
    [
        "fn f(x : ℝ) = " + "(" * 50_000 + "x" + ")" * 50_000,
        "fn f(x : ℝ) = " + "- " * 50_000 + "x",
        "fn f(x : ℝ) = x" + "^1" * 50_000,
        "fn f(x : ℝ) = x" + "[0]" * 50_000,
        "fn f(x : ℝ) = " + "λ y. " * 5000 + "x",
        "fn f(x : ℝ) = λ " + "(" * 5000,
        "type T = " + "(" * 5000,
        "type T = " + "param " * 5000,
        "model X = " + "stack{1}(" * 5000,
    ],
    ids=range(9),
)
def test_extreme_nesting_is_refused(nested):
    (error,) = diagnostics(nested)
    assert error.code == "E0010" and "nested" in error.message


def test_checking_stops_after_many_errors():
    assert len(diagnostics("$" * 100_000)) == MAX_ERRORS
