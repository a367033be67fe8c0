"""One typed function as a Python function or method.

A `let` becomes an assignment. Any other value is written where it is read, unless it is read
twice or would make the line too long. No name is assigned twice, so closures capture values.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from presk.dialects.core.base import Subscripts
from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.emit import with_solved_prefix
from presk.frontend.program import Body, Function, Value
from presk.frontend.scope import Scope
from presk.frontend.types import Params, Tensor, Tree
from presk.support.dims import Dim
from presk.support.source import Place
from presk.targets.torch.code import (
    LOOSEST,
    WIDTH,
    Code,
    call,
    comment,
    indented,
    listed,
    number,
    tupled,
)
from presk.targets.torch.context import (
    DEVICE,
    DTYPE,
    TRAINING,
    Interface,
    Surroundings,
    Unit,
    lengths_of,
    no_form,
    tensors_in,
)
from presk.targets.torch.expressions import EXPRESSIONS, unknown
from presk.targets.torch.idioms import idioms
from presk.targets.torch.names import RESERVED, Namespace
from presk.targets.torch.operations import RULES, Op
from presk.targets.torch.spelling import Speller, linear, nodes, written_dimensions

_LONGEST_EXPRESSION = 80
_LONGEST_LAMBDA = 48
_LONGEST_KEPT = 12
"""An operand that is no longer is never given a name for the sake of a line."""
_KEYWORD_DEFAULTS = {DTYPE: "=None", DEVICE: "=None", TRAINING: "=False"}


@dataclass(frozen=True)
class Printed:
    interface: Interface
    lines: list[str]
    essence: tuple[str, ...]
    """All but its name and comments, which variants of one function may share."""


def print_function(unit: Unit, function: Function, name: str, is_greedy: bool = False) -> Printed:
    """A local name gives way only to the globals that the function reads."""
    avoided = set[str]()
    while True:
        trial = replace(unit, reads=set())
        printer = FunctionPrinter(trial, function, avoided, is_greedy)
        printed = printer.definition(name)
        if not (hidden := (trial.reads & printer.space.taken) - RESERVED - avoided):
            unit.reads |= trial.reads
            return printed
        avoided |= hidden


class FunctionPrinter:
    def __init__(self, unit: Unit, function: Function, avoided: set[str], is_greedy: bool) -> None:
        assert function.body is not None
        self.unit, self.is_greedy, self.space = unit, is_greedy, Namespace(RESERVED, avoided)
        self._function, self._body = function, function.body
        self.lines: list[str] = []
        self._codes: dict[Value, Code] = {}
        self._syntax = {node.at: node for node in nodes(function.syntax.body) if _is_marked(node)}
        self._formals = self._name_formals()
        self._lets = {value: name for name, value in reversed(function.bindings)}
        self._idioms = idioms(function.body, self._syntax)
        self._open = [function.body]
        self._reads = self._count_reads()
        given = [(self._codes[value], value.type) for value in self._formals.values()]
        self.surroundings = Surroundings(unit, function, self.space, given)
        dims = ChainMap(function.dims, function.module.dims if function.module else {})
        scope = Scope(unit.program, function.file, dims)
        self._speller = Speller(scope, self.surroundings.variable, unit.constant)

    def _name_formals(self) -> dict[int, Value]:
        """By their places. One of a module's type only carries dimensions, and is left out."""
        formals, is_member = self._function.formals, self._function.module is not None
        kept = [n for n, formal in enumerate(formals) if not isinstance(formal.type, Tree)]
        names = self.space.claim_all(formals[n].name for n in kept[is_member:])
        for n in kept:
            is_self = is_member and n == 0
            code = Code("self" if is_self else names[formals[n].name], is_module=is_self)
            self._codes[self._body.parameters[n]] = code
        return {n: self._body.parameters[n] for n in kept}

    def _is_pattern(self, value: Value) -> bool:
        return value.op == "project" and value not in self._idioms

    def _count_reads(self) -> Counter[Value]:
        """A pattern reads its tuple once. What only unread values read is not counted."""
        reads = Counter([self._body.result])
        for value in reversed(list(self._body.walk())):
            if reads[value] or value in self._lets or self._is_pattern(value):
                if value.op == "lambda":
                    reads[value.details["body"].result] += 1
                if not self._is_pattern(value) or value.details["index"] == 0:
                    reads.update(self._idioms.get(value, value).operands)
        return reads

    # The definition

    def definition(self, name: str) -> Printed:
        function = self._function
        if any(effect.text == "Rand" for effect in function.syntax.effects):
            self.surroundings.keyword(TRAINING)
        for value in self._formals.values():
            self._check_shape(value)
        self._statements(self._body)
        self.lines.append(f"return {self.passed(self._body.result)}")
        checks = self._bound_checks()
        formals, defaults = self._python_formals()
        body = [*self.surroundings.prologue, *checks, *self.lines]
        head = [f"def {name}({listed(formals)}):"]
        if len(head[0]) > WIDTH - 4:
            head = [f"def {name}(", *indented(f"{formal}," for formal in formals), "):"]
        interface = Interface(name, self.surroundings.keywords, defaults)
        essence = (*formals, *filter(None, (line.partition("#")[0].rstrip() for line in body)))
        return Printed(interface, head + indented([*self._docstring(), *body]), essence)

    def _bound_checks(self) -> list[str]:
        """Of the file's dimensions that this call gives a value."""
        around, checks = self.surroundings, []
        for name, variable in self._function.file.dims.items():
            bound = self.unit.program.bounds.get(variable)
            if bound is not None and around.tells(Dim.of(variable)) and around.tells(bound):
                values = around.variable(variable), linear(bound, around.variable)
                checks.append(str(call(self.unit.read("_check_bound"), repr(name), *values)))
        return checks

    def _python_formals(self) -> tuple[list[str], int]:
        """Python allows defaults on the last formals only; calls spell out the others."""
        formals = [self._codes[value].text for value in self._formals.values()]
        defaults = 0
        for n in reversed(self._formals):
            if (literal := self._function.formals[n].literal) is None:
                break
            defaults += 1
            formals[-defaults] += f"={number(literal)}"
        keywords = self.surroundings.keywords
        formals += [f"{keywords[TRAINING]}=False"] if TRAINING in keywords else []
        named = [
            name + _KEYWORD_DEFAULTS.get(k, "") for k, name in keywords.items() if k != TRAINING
        ]
        return formals + ["*"] * bool(named) + named, defaults

    def _docstring(self) -> list[str]:
        function = self._function
        formals = function.formals[function.module is not None :]
        parts = [f"{formal.name} : {formal.type}" for formal in formals]
        text = comment(f"({listed(parts)}) -> {function.result}")[2:]
        if len(text) <= WIDTH - 14:
            return [f'"""{text}"""']
        lines = [comment(part)[2:] for part in (*parts, f"-> {function.result}")]
        return [f'"""{lines[0]}', *lines[1:], '"""']

    # Bodies

    def _statements(self, body: Body) -> None:
        for n, value in enumerate(body.values):
            if self._is_pattern(value):
                if value.details["index"] == 0:
                    self._unpack(value.operands[0], body.values, n)
            elif self._reads[value] or value in self._lets:
                self._bind(value, self._fitted(value))

    def _fitted(self, value: Value) -> Code:
        """Gives names to its longest operands until it fits a line. That also bounds its depth."""
        written, code = len(self.lines), self._expression(value)
        operands = self._idioms.get(value, value).operands
        for operand in sorted(operands, key=lambda x: -len(self._codes.get(x, code).text)):
            if len(code.text) <= _LONGEST_EXPRESSION or len(self.lines) > written:
                break
            if operand in self._codes and len(self._codes[operand].text) > _LONGEST_KEPT:
                self._codes[operand] = self.held(self._codes[operand])
                written, code = len(self.lines), self._expression(value)
        return code

    def _expression(self, value: Value) -> Code:
        value = self._idioms.get(value, value)
        if value.subscripts is None:
            return EXPRESSIONS.get(value.op, unknown)(self, value)
        if value.op not in RULES:
            return unknown(self, value)
        labels = Subscripts.parse(with_solved_prefix(value.subscripts or "", value))
        labels = labels if value.operands else Subscripts((), labels.result)
        written = written_dimensions(self._syntax.get(value.at), self._function.file)
        operands = [self.code(operand) for operand in value.operands]
        return RULES[value.op](Op(self, value, labels, operands, written))

    def _bind(self, value: Value, code: Code) -> None:
        if value not in self._codes and (value in self._lets or self._is_shared(value, code)):
            name = self.target(value, "t")
            self.assign(name, code, value)
            code = replace(code, text=name.text, level=name.level)
        self._codes[value] = code
        if value in self._lets:
            self._check_shape(value)

    def _is_shared(self, value: Value, code: Code) -> bool:
        return self._reads[value] > 1 and not code.text.isidentifier()

    def _unpack(self, whole: Value, values: list[Value], start: int) -> None:
        assert isinstance(whole.type, types.Tuple)
        later = (values[n] for n in range(start, len(values)))
        found = (v for v in later if v.op == "project" and v.operands[0] is whole)
        items = [next(found) for _ in whole.type.items]
        names = listed(self.target(item, "part") for item in items)
        self._typed(f"{names}{',' * (len(items) == 1)} = {self.code(whole)}", whole)
        for item in items:
            self._check_shape(item)

    def _check_shape(self, value: Value) -> None:
        code, type = self._codes[value], value.type
        if not self.unit.checks_shapes or not isinstance(type, Tensor) or code.is_number:
            return
        if not type.prefix and all(self.surroundings.tells(axis.length) for axis in type.axes):
            shape = self.shape(type, value)
            self.lines.append(f"assert {code}.shape == {shape}, {code}.shape")

    def function_value(self, value: Value) -> Code:
        body: Body = value.details["body"]
        names = [self.temporary(parameter.at.text) for parameter in body.parameters]
        self._codes.update(zip(body.parameters, names))
        outer, self.lines = self.lines, []
        self._open.append(body)
        self._statements(body)
        result = self.passed(self._open.pop().result)
        inner, self.lines = self.lines, outer
        if not inner and value not in self._lets and len(result.text) < _LONGEST_LAMBDA:
            return Code(f"lambda {listed(names)}: {result}", LOOSEST)
        name = self.target(value, "f")
        self.lines += [f"def {name}({listed(names)}):", *indented([*inner, f"return {result}"])]
        return name

    # What the rules ask for

    def code(self, value: Value) -> Code:
        return self._codes[value]

    def passed(self, value: Value) -> Code:
        """As functions take and return it: a real as a tensor, and a tree as a flat dict."""
        code = self.code(value)
        if isinstance(value.type, Params) and code.is_module:
            return call(self.unit.read("_parameters"), code)
        return self.as_tensor(code) if isinstance(value.type, Tensor) else code

    def as_tensor(self, code: Code) -> Code:
        return self.surroundings.filled("()", code) if code.is_number else code

    def temporary(self, name: str) -> Code:
        return Code(self.space.claim(name))

    def target(self, value: Value, otherwise: str) -> Code:
        """The variable that is to hold `value`."""
        self._codes[value] = self.temporary(self._lets.get(value, otherwise))
        return self._codes[value]

    def held(self, code: Code) -> Code:
        """`code`, computed once, here."""
        if code.text.isidentifier() or code.known is not None:
            return code
        self.lines.append(f"{(name := self.temporary('t'))} = {code}")
        return replace(code, text=name.text, level=name.level)

    def assign(self, name: Code, code: Code, value: Value) -> None:
        if value in self._lets:
            self._typed(f"{name} = {code}", value)
        else:
            self.lines.append(f"{name} = {code}")

    def _typed(self, line: str, value: Value) -> None:
        remark = comment(str(value.type))
        fits = len(line) + len(remark) <= WIDTH - 10
        self.lines += [f"{line}  {remark}"] if fits else [remark, line]

    def constant_at(self, at: Place) -> Code | None:
        path = self._syntax.get(at)
        if not isinstance(path, ast.Path) or len(path.names) > 2:
            return None
        *alias, name = (name.text for name in path.names)
        file = self._function.file.imports.get(alias[0]) if alias else self._function.file
        return self.unit.constant(file, name) if file and name in file.constants else None

    def dimension(self, dim: Dim, user: Value, written: list[ast.Expr] | None = None) -> Code:
        if not any(map(types.is_flexible, dim.variables)):
            return self._speller.dimension(dim, written)
        return linear(dim, lambda variable: self._learned(variable, user))

    def _learned(self, variable: str, user: Value) -> Code:
        """A dimension that type checking left open, from the shape of an earlier value."""
        if not types.is_flexible(variable) or self.surroundings.tells(Dim.of(variable)):
            return self.surroundings.variable(variable)
        for value, code in self._in_sight(user):
            for tensor in tensors_in(code, value.type, self.unit.names):
                for length, form in lengths_of(*tensor):
                    if [v for v in form.variables if types.is_flexible(v)] == [variable]:
                        return self.surroundings.solve(variable, length, form)
        advice = "let the type of an argument, or of the place where the result is used, fix it"
        raise no_form("a dimension that nothing fixes", user.at, advice)

    def _in_sight(self, user: Value) -> Iterable[tuple[Value, Code]]:
        values = (*user.operands, *(v for b in self._open for v in (*b.parameters, *b.values)))
        return ((value, self._codes[value]) for value in values if value in self._codes)

    def shape(self, tensor: Tensor, user: Value) -> str:
        lengths = [str(self.dimension(axis.length, user)) for axis in tensor.axes]
        if tensor.prefix:
            if (prefix := self.surroundings.prefix()) is None:
                raise no_form("a `...` that no argument has", user.at)
            lengths.insert(0, prefix)
        return tupled(lengths)


def _is_marked(node: ast.Node) -> bool:
    """Whether the typed values that stand at its place may want its words."""
    return isinstance(node, ast.Call | ast.Selection | ast.Power | ast.Path)
