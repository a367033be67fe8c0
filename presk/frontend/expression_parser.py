"""The grammar of expressions and types, with the rules for line breaks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from presk.frontend import syntax as ast
from presk.frontend.lexer import RESERVED, Token
from presk.frontend.report import Fault
from presk.support.source import Place

T = TypeVar("T")

MAX_NESTING = 200
COMPARISONS = ("==", "!=", "<=", ">=", "<", ">")
_LEVELS = (("|>",), ("|",), ("⊗", "∘"), COMPARISONS, ("+", "-"), tuple("*/%·"))
_LEVEL = {operator: n for n, operators in enumerate(_LEVELS) for operator in operators}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_DESCRIPTIONS = {"NL": "the end of the line", "EOF": "the end of the file", "STR": "a string"}


class ExpressionParser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.restart(0)

    def restart(self, position: int) -> None:
        """Goes to a token that is inside no bracket."""
        self.position, self.token = position, self.tokens[position]
        self.previous = self.token
        self.open: list[Token] = []
        self.nesting = 0

    # Tokens

    def advance(self) -> Token:
        """Takes the current token. Inside brackets a line break is no token."""
        self.previous = self.token
        self.position = self._after(self.position)
        self.token = self.tokens[self.position]
        return self.previous

    def _after(self, position: int) -> int:
        if self.tokens[position].kind == "EOF":
            return position
        return position + (2 if self.open and self.tokens[position + 1].kind == "NL" else 1)

    def ahead(self, count: int = 1) -> Token:
        position = self.position
        for _ in range(count):
            position = self._after(position)
        return self.tokens[position]

    def accept(self, kind: str) -> bool:
        if found := self.token.kind == kind:
            self.advance()
        return found

    def expect(self, kind: str, wanted: str = "") -> Token:
        if self.token.kind != kind:
            raise self.unexpected(wanted or f"`{kind}`")
        return self.advance()

    def at_word(self, word: str) -> bool:
        return self.token.kind == "ID" and self.token.text == word

    def unexpected(self, wanted: str, help: str | None = None) -> Fault:
        token = self.token
        found = _DESCRIPTIONS.get(token.kind, f"`{token.text[:40]}`")
        opened = [(self.open[-1].at, "inside this bracket")] if self.open else []
        if opened and self.open[-1].at.span.line == token.at.span.line:
            opened = []
        if wanted == "a name" and token.kind in RESERVED:
            help = f"`{token.text}` is a reserved word"
        message = f"expected {wanted}, found {found}"
        return Fault("E0010", message, token.at, f"expected {wanted}", also=opened, help=help)

    def since(self, first: Token) -> Place:
        return first.at.to(self.previous.at)

    def deeper(self) -> None:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            message = f"this is nested more than {MAX_NESTING} deep, which is the limit"
            raise Fault("E0010", message, self.token.at, help="name the inner parts with `let`")

    def enter(self, bracket: str) -> None:
        if self.token.kind != bracket:
            raise self.unexpected(f"`{bracket}`")
        self.open.append(self.token)
        self.advance()

    def leave(self, wanted: str = "") -> None:
        closing = _CLOSING[self.open[-1].kind]
        if self.token.kind != closing:
            raise self.unexpected(f"{wanted}`{closing}`")
        self.open.pop()
        self.advance()

    def listed(self, bracket: str, item: Callable[[], T]) -> list[T]:
        self.enter(bracket)
        return self.rest_of_list(item)

    def rest_of_list(self, item: Callable[[], T]) -> list[T]:
        items: list[T] = []
        while self.token.kind != _CLOSING[self.open[-1].kind]:
            items.append(item())
            if not self.accept(","):
                break
        self.leave("`,` or ")
        return items

    def name(self) -> ast.Name:
        token = self.expect("ID", "a name")
        return ast.Name(token.at, token.text)

    def label(self) -> ast.Name | None:
        """The `a:` that may start an axis or a selector."""
        if self.token.kind != "ID" or self.ahead().kind != ":":
            return None
        name = self.name()
        self.advance()
        return name

    def path(self, with_dims: bool = True) -> ast.Path:
        first, names = self.token, [self.name()]
        while self.accept("."):
            names.append(self.name())
        dims = self.listed("{", self.expression) if with_dims and self.token.kind == "{" else None
        return ast.Path(self.since(first), names, dims)

    # Types

    def type(self) -> ast.Type:
        self.deeper()
        parsed = self._type()
        self.nesting -= 1
        return parsed

    def _type(self) -> ast.Type:
        first = self.token
        if self.accept("param"):
            return self.type()
        if self.accept("params"):
            path = self.path(with_dims=False)
            return ast.ParamsType(self.since(first), path)
        if first.kind == "(":
            items = self.listed("(", self.type)
            return ast.TupleType(self.since(first), items)
        bound = None
        if self.accept("idx"):
            self.enter("[")
            kind, bound = "idx", self.expression()
            self.leave()
        elif first.kind == "ℝ" or (self.at_word("bool") and self.ahead().kind == "["):
            kind = "real" if self.advance().kind == "ℝ" else "mask"
        elif first.kind == "ID":
            return self.path()
        else:
            raise self.unexpected("a type")
        axes = self.listed("[", self._axis) if self.token.kind == "[" else []
        return ast.TensorType(self.since(first), kind, axes, bound)

    def _axis(self) -> ast.Axis:
        first = self.token
        if self.accept("..."):
            return ast.Axis(first.at, None, None)
        name, length = self.label(), self.expression()
        return ast.Axis(self.since(first), name, length)

    # Expressions

    def expression(self, loosest: int = 0) -> ast.Expr:
        first = self.token
        left = self._unary()
        while (level := self._operator_level()) >= loosest:
            rest: list[tuple[ast.Name, ast.Expr]] = []
            while self._operator_level() == level:
                self.accept("NL")
                operator = self.advance()
                self.accept("NL")
                rest.append((ast.Name(operator.at, operator.kind), self.expression(level + 1)))
            left = ast.Chain(self.since(first), left, rest)
        return left

    def _operator_level(self) -> int:
        """Of the binary operator that comes next, on this line or at the start of the next."""
        kind = self.token.kind
        if kind == "NL" and (kind := self.ahead().kind) == "-":
            return -1
        return _LEVEL.get(kind, -1)

    def _unary(self) -> ast.Expr:
        first, nesting = self.token, self.nesting
        self.deeper()
        if self.accept("-"):
            operand = self._unary()
            expr = ast.Negation(self.since(first), operand)
        else:
            expr = self._postfix(self._primary(), first)
            if self.accept("^"):
                exponent = self._unary()
                expr = ast.Power(self.since(first), expr, exponent)
        self.nesting = nesting
        return expr

    def _postfix(self, expr: ast.Expr, first: Token) -> ast.Expr:
        while (kind := self.token.kind) in ("(", "[", "."):
            if not isinstance(expr, ast.Path):
                self.deeper()
            if kind == "(":
                arguments = self.listed("(", self._argument)
                expr = ast.Call(self.since(first), expr, arguments)
            elif kind == "[":
                selectors = self.listed("[", self._selector)
                expr = ast.Selection(self.since(first), expr, selectors)
            else:
                self.advance()
                name = self.name()
                expr = ast.Member(self.since(first), expr, name)
        return expr

    def _primary(self) -> ast.Expr:
        first = self.token
        match first.kind:
            case "ID" if first.text == "stream" and self.ahead().kind == "STR":
                callee, text = self.path(), self._primary()
                argument = ast.Argument(text.at, "value", None, text)
                return ast.Call(self.since(first), callee, [argument])
            case "ID":
                return self.path()
            case "static" if self.ahead().kind == "(":
                return ast.Path(self.advance().at, [ast.Name(first.at, first.text)])
            case "NAT" | "DEC" | "QTY" | "STR":
                return ast.Literal(self.advance().at, first.kind, first.text)
            case "(":
                return self._parenthesized()
            case "let":
                return self._let()
            case "λ":
                self.advance()
                pattern = self._pattern()
                self.expect(".")
                body = self.expression()
                return ast.Lambda(self.since(first), pattern, body)
            case "ein":
                self.advance()
                output = self.listed("[", self.name)
                self.enter("(")
                body = self.expression()
                self.leave()
                return ast.Ein(self.since(first), output, body)
        is_break = first.kind == "NL" and self.ahead().kind != "EOF"
        help = "a line cannot break here, except inside brackets" if is_break else None
        raise self.unexpected("an expression", help)

    def _parenthesized(self) -> ast.Expr:
        first = self.token
        self.enter("(")
        if self.token.kind == ")":
            self.leave()
            return ast.Tuple(self.since(first), [])
        inner = self.expression()
        if self.accept(","):
            items = [inner, *self.rest_of_list(self.expression)]
            return ast.Tuple(self.since(first), items)
        type = self.type() if self.accept(":") else None
        self.leave()
        return inner if type is None else ast.Ascription(self.since(first), inner, type)

    def _let(self) -> ast.Let:
        first = self.token
        if self.open:
            help = "bind the name on a line before the bracket"
            raise Fault("E0011", "a `let` cannot stand inside brackets", first.at, help=help)
        bindings: list[tuple[ast.Pattern, ast.Expr]] = []
        while self.token.kind == "let":
            keyword, pattern = self.advance(), self._pattern()
            self.expect("=")
            bindings.append((pattern, self.expression()))
            binding = self.since(keyword)
            if self.token.kind != "}":
                self.expect("NL", "the end of the line")
            if self.token.kind in ("}", "EOF"):
                help = "write the result on the next line"
                raise Fault(
                    "E0011", "this `let` has no body", binding, "nothing follows", help=help
                )
        body = self.expression()
        return ast.Let(self.since(first), bindings, body)

    def _pattern(self) -> ast.Pattern:
        first = self.token
        if first.kind != "(":
            return self.name()
        self.deeper()
        items = self.listed("(", self._pattern)
        self.nesting -= 1
        return ast.TuplePattern(self.since(first), items)

    def _argument(self) -> ast.Argument:
        first, form, name = self.token, "value", None
        if self.accept("axis"):
            name = self.name()
            return ast.Argument(self.since(first), "axis", name, ast.Path(name.at, [name]))
        if first.kind == "ID" and self.ahead().kind in ("=", ":"):
            name = self.name()
            form = "named" if self.advance().kind == "=" else "length"
        if name and form == "length" and self._at_ascribed_type():
            type = self.type()
            value = ast.Ascription(self.since(first), ast.Path(name.at, [name]), type)
            return ast.Argument(value.at, "value", None, value)
        value = self.expression()
        return ast.Argument(self.since(first), form, name, value)

    def _at_ascribed_type(self) -> bool:
        is_mask = self.at_word("bool") and self.ahead().kind == "["
        return is_mask or self.token.kind in ("ℝ", "idx", "param", "params")

    def _selector(self) -> ast.Selector:
        first, axis, start = self.token, self.label(), self.expression()
        stop = self.expression() if self.accept("..") else None
        return ast.Selector(self.since(first), axis, start, stop)
