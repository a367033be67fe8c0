"""The grammar of declarations, and the recovery after a syntax error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from presk.frontend import syntax as ast
from presk.frontend.expression_parser import ExpressionParser
from presk.frontend.lexer import RESERVED, Token, tokenize
from presk.frontend.report import Fault, Report
from presk.support.source import Source
from presk.support.wording import did_you_mean

T = TypeVar("T")

_KEYWORDS = (
    *("import", "const", "dim", "static", "type", "effect", "model", "module", "fn"),
    *("optimizer", "training", "inference"),
)
_BLOCK_TITLES = {"training": "run", "inference": "serve"}


def parse(source: Source, report: Report) -> list[ast.Declaration]:
    parser = _Parser(tokenize(source, report))
    declarations: list[ast.Declaration] = []
    while parser.token.kind != "EOF":
        if parser.accept("NL"):
            continue
        start = parser.position
        try:
            declarations.append(parser.declaration())
        except Fault as fault:
            if "\n" not in source.text and "\r" in source.text.strip():
                help = "the lines of this file end with CR alone; save it with LF or CRLF"
                fault.diagnostic = replace(fault.diagnostic, help=help)
            report.add(fault)
            parser.recover(max(parser.position, start + 1))
    return declarations


def _starts_declaration(token: Token) -> bool:
    source, start, _ = token.at
    is_keyword = token.kind != "STR" and token.text in _KEYWORDS
    return is_keyword and source.text[start - 1 : start] == "\n"


class _Parser(ExpressionParser):
    def recover(self, position: int) -> None:
        while self.tokens[position].kind != "EOF":
            if _starts_declaration(self.tokens[position]):
                break
            position += 1
        self.restart(position)

    def end(self) -> None:
        if self.token.kind not in ("NL", "}", "EOF"):
            raise self.unexpected("the end of the line")

    def word(self, word: str) -> ast.Name:
        if not self.at_word(word):
            raise self.unexpected(f"`{word}`")
        return self.name()

    def declaration(self) -> ast.Declaration:
        first = self.token
        if first.kind == "STR" or first.text not in _KEYWORDS:
            help = did_you_mean(first.text, _KEYWORDS) if first.kind == "ID" else None
            raise self.unexpected("a declaration", help)
        if first.kind == "fn":
            return self._function()
        self.advance()
        if first.kind == "module":
            name = self.name()
            generic = self.token.kind == "{" and self.ahead().kind == "ID"
            parameters = self._type_parameters() if generic else []
            members = self._braced(self._member)
            return ast.Module(self.since(first), name, parameters, members)
        if first.kind in ("optimizer", *_BLOCK_TITLES):
            name = self.word(title) if (title := _BLOCK_TITLES.get(first.kind)) else self.name()
            return ast.Block(self.since(first), first.kind, name, self._braced(self._item))
        declaration = self._one_line(first)
        declaration.at = self.since(first)
        self.end()
        return declaration

    def _one_line(self, keyword: Token) -> ast.Declaration:
        at = keyword.at
        if keyword.kind == "import":
            path = self.expect("STR", "a path in quotes")
            self.expect("as")
            return ast.Import(at, ast.Literal(path.at, "STR", path.text), self.name())
        if keyword.kind == "static":
            self.expect("assert")
            return ast.Assertion(at, self.expression())
        name = self.name()
        if keyword.kind == "dim":
            return ast.Dimension(at, name, self.expression() if self.accept("<=") else None)
        if keyword.kind == "effect":
            return ast.Effect(at, name)
        type = self.type() if keyword.kind == "const" and self.accept(":") else None
        self.expect("=")
        if keyword.kind == "const":
            return ast.Const(at, name, type, self.expression())
        if keyword.kind == "type":
            return ast.Alias(at, name, self.type())
        return ast.Model(at, name, self._module_expression())

    def _braced(self, item: Callable[[], T]) -> list[T]:
        self.expect("{")
        items: list[T] = []
        while not self.accept("}"):
            if not self.accept("NL"):
                items.append(item())
                self.end()
        return items

    def _names(self) -> list[ast.Name]:
        names = [self.name()]
        while self.accept(","):
            names.append(self.name())
        return names

    def _type_parameters(self) -> list[ast.TypeParameter]:
        def group() -> list[ast.TypeParameter]:
            names = [self.name()]
            while self.token.kind == "ID":
                names.append(self.name())
            self.expect(":")
            kind = self.advance() if self.token.kind == "dim" else self.expect("ID", "`dim`")
            return [ast.TypeParameter(n.at, n, ast.Name(kind.at, kind.text)) for n in names]

        return [parameter for parameters in self.listed("{", group) for parameter in parameters]

    def _member(self) -> ast.Param | ast.Use | ast.Function:
        first = self.token
        if first.kind == "fn":
            return self._function()
        if first.kind not in ("param", "use"):
            help = did_you_mean(first.text, ("param", "use", "fn"))
            raise self.unexpected("`param`, `use`, `fn` or `}`", help)
        self.advance()
        names = self._names()
        self.expect(":")
        if first.kind == "use":
            module = self._module_expression()
            return ast.Use(self.since(first), names, module)
        type, init = self.type(), None
        if self.accept("init"):
            self.expect("=")
            init = self.expression()
        return ast.Param(self.since(first), names, type, init)

    def _module_expression(self) -> ast.ModuleExpr:
        def application() -> ast.ModuleApplication:
            first, path = self.token, self.path()
            arguments = (
                self.listed("(", self._module_expression) if self.token.kind == "(" else None
            )
            return ast.ModuleApplication(self.since(first), path, arguments)

        self.deeper()
        parts = [application()]
        while self._accept_across_lines("∘"):
            self.accept("NL")
            parts.append(application())
        self.nesting -= 1
        if len(parts) == 1:
            return parts[0]
        return ast.ModuleComposition(parts[0].at.to(parts[-1].at), parts)

    def _accept_across_lines(self, kind: str) -> bool:
        if self.token.kind == "NL" and self.ahead().kind == kind:
            self.advance()
        return self.accept(kind)

    def _function(self) -> ast.Function:
        first, name = self.advance(), self.name()
        parameters = self._type_parameters() if self.token.kind == "{" else []
        formals = self.listed("(", self._formal)
        result = self.type() if self._accept_across_lines("->") else None
        effects = self._names() if self._accept_across_lines("uses") else []
        if not self._accept_across_lines("="):
            raise self.unexpected("`=` and the function's body")
        self.accept("NL")
        body = self.expression()
        self.end()
        return ast.Function(self.since(first), name, parameters, formals, result, effects, body)

    def _formal(self) -> ast.Formal:
        first, is_axis, name = self.token, self.accept("axis"), self.name()
        type = self.type() if self.accept(":") else None
        default = self.expression() if self.accept("=") else None
        return ast.Formal(self.since(first), name, is_axis, type, default)

    def _item(self) -> ast.Field | ast.Checkpoint:
        first = self.token
        if self.at_word("checkpoint") and self.ahead().kind not in ("=", ":"):
            self.advance()
            self.word("every")
            every = self.expression()
            self.word("steps")
            self.word("to")
            folder = self.expect("STR", "a folder in quotes")
            return ast.Checkpoint(self.since(first), every, folder.text)
        if first.kind != "ID" and first.kind not in RESERVED:
            raise self.unexpected("a field or `}`")
        self.advance()
        type = None
        if self.accept(":"):
            type = self._type_before_equals()
        else:
            self.expect("=", "`=` or `:`")
        value = self.expression()
        return ast.Field(self.since(first), ast.Name(first.at, first.text), type, value)

    def _type_before_equals(self) -> ast.Type | None:
        position = self.position
        try:
            type = self.type()
            self.expect("=")
        except Fault:
            self.restart(position)
            return None
        return type
