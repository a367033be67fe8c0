"""Modules, functions and configuration blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

from xdsl.ir import Attribute, Block, Data, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.core.structure import format_dims, parse_dims, yielded
from presk.dialects.core.types import RealType, Tensor
from presk.dialects.presk.literals import Literal, LiteralAttr, format_literal, parse_literal
from presk.dialects.presk.types import Tree, TreeType
from presk.dialects.syntax import TextAttr
from presk.support.dims import Dim
from presk.support.hyperparameters import Number
from presk.support.signature import Initializer
from presk.support.spans import Origin

SCOPES = ("main", "imported", "indirect")
INITIALIZERS = ("zeros", "ones", "normal", "xavier_uniform")


@dataclass(frozen=True)
class Header:
    """`scope` says whose it is: the `main` file's, one `imported` by that, or an `indirect` one's.

    `dims`, each with its upper bound or None: first the type parameters of the module (itself, or
    the one that the function is a member of); then a function's own and its implicit dimensions;
    then all `dim`s of the file, and those of other files that the signature or a `param` names.
    """

    symbol: str
    scope: str = "main"
    dims: tuple[tuple[str, Dim | None], ...] = ()

    @property
    def name(self) -> str:
        return self.symbol.partition("#")[0]

    def __str__(self) -> str:
        return f"{self.scope} {syntax.quoted(self.symbol)} {format_dims(self.dims)}"

    @staticmethod
    def parse(parser: AttrParser) -> Header:
        scope = parser.parse_keyword_in(SCOPES)
        return Header(syntax.parse_text(parser), scope, parse_dims(parser))


@irdl_attr_definition
class HeaderAttr(Data[Header]):
    """A declaration's symbol, its name and its dimensions."""

    name = "presk.header"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Header:
        with parser.in_angle_brackets():
            return Header.parse(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_op_definition
class ParamOp(IRDLOperation):
    """`presk.param "w" : !core.real<In, Out> = normal(0.02)`"""

    name = "presk.param"
    field = prop_def(TextAttr)
    type = prop_def(RealType)
    init = prop_def(LiteralAttr)

    def __init__(
        self, field: str, tensor: Tensor, initializer: Initializer, origin: Origin | None = None
    ) -> None:
        init = LiteralAttr((initializer.kind, initializer.std))
        super().__init__(
            properties={"field": TextAttr(field), "type": tensor.type, "init": init},
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def initializer(self) -> Initializer:
        return Initializer(*cast(Any, self.init.data))

    def verify_(self) -> None:
        match self.init.data:
            case (kind, float()) if kind in INITIALIZERS:
                return
        raise VerifyException(f"the initializer must be one of {', '.join(INITIALIZERS)}")

    def print(self, printer: Printer) -> None:
        kind, std = self.initializer.kind, self.initializer.std
        printer.print_string(f" {syntax.quoted(self.field.data)} : ")
        printer.print_attribute(self.type)
        printer.print_string(f" = {kind}" + f"({format_literal(std)})" * (kind == "normal"))
        syntax.print_origin(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        field, std = TextAttr(syntax.parse_text(parser)), 0.0
        parser.parse_punctuation(":")
        tensor = parser.parse_type()
        parser.parse_punctuation("=")
        if (kind := parser.parse_keyword_in(INITIALIZERS)) == "normal":
            with parser.in_parens():
                std = parse_literal(parser)
        properties = {"field": field, "type": tensor, "init": LiteralAttr((kind, std))}
        return cls.create(properties=properties, attributes=syntax.parse_origin(parser))


@irdl_op_definition
class UseOp(IRDLOperation):
    """`presk.use "blocks" : !presk.params<stack(12, "Block"[])>`"""

    name = "presk.use"
    field = prop_def(TextAttr)
    type = prop_def(TreeType)

    def __init__(self, field: str, tree: Tree, origin: Origin | None = None) -> None:
        super().__init__(
            properties={"field": TextAttr(field), "type": TreeType(tree)},
            attributes=syntax.origin_attributes(origin),
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {syntax.quoted(self.field.data)} : ")
        printer.print_attribute(self.type)
        syntax.print_origin(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        field = TextAttr(syntax.parse_text(parser))
        parser.parse_punctuation(":")
        properties = {"field": field, "type": parser.parse_type()}
        return cls.create(properties=properties, attributes=syntax.parse_origin(parser))


@irdl_op_definition
class ModuleDefinitionOp(IRDLOperation):
    """A module's `param`s and `use`s. The first `arity` of its dimensions are type parameters.

    Its member functions stand beside it, each with the module's tree `θ` as its first formal.
    """

    name = "presk.module"
    header = prop_def(HeaderAttr)
    arity = prop_def(LiteralAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(
        self,
        header: Header,
        arity: int,
        members: Sequence[ParamOp | UseOp],
        origin: Origin | None = None,
    ) -> None:
        super().__init__(
            properties={"header": HeaderAttr(header), "arity": LiteralAttr(arity)},
            regions=[Region(Block(members))],
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def parameters(self) -> list[str]:
        return [name for name, _ in self.header.data.dims[: cast(int, self.arity.data)]]

    @property
    def members(self) -> list[ParamOp | UseOp]:
        """In the order of the tree: `param`s, then `use`s."""
        members = cast(list[ParamOp | UseOp], list(self.body.block.ops))
        return sorted(members, key=lambda member: isinstance(member, UseOp))

    def verify_(self) -> None:
        if self.arity.data not in range(len(self.header.data.dims) + 1):
            raise VerifyException("the type parameters must be among the dimensions")
        if not all(isinstance(op, ParamOp | UseOp) for op in self.body.block.ops):
            raise VerifyException("a module holds only presk.param and presk.use")
        if len({member.field.data for member in self.members}) != len(self.members):
            raise VerifyException("a field is declared twice")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.header.data} arity {self.arity.data}")
        syntax.print_origin(printer, self)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        header = HeaderAttr(Header.parse(parser))
        parser.parse_keyword("arity")
        properties = {"header": header, "arity": LiteralAttr(parser.parse_integer())}
        attributes, body = syntax.parse_origin(parser), parser.parse_region()
        regions = [body if body.blocks else Region(Block())]
        return cls.create(properties=properties, attributes=attributes, regions=regions)


@irdl_op_definition
class FunctionDefinitionOp(IRDLOperation):
    """A function, generic in its dimensions and in `...`. `core.yield` gives its one result.

    `formals` are the name and the literal default (or None) of each argument of `body`. Formals
    of a module type are left out. The yielded value's type names the axes that `run` prints.
    """

    name = "presk.function"
    header = prop_def(HeaderAttr)
    formal_list = prop_def(LiteralAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())

    def __init__(
        self,
        header: Header,
        formals: Sequence[tuple[str, Number | None]],
        body: Block,
        origin: Origin | None = None,
    ) -> None:
        listed = tuple((name,) if value is None else (name, value) for name, value in formals)
        super().__init__(
            properties={"header": HeaderAttr(header), "formal_list": LiteralAttr(listed)},
            regions=[Region(body)],
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def formals(self) -> list[tuple[str, Number | None]]:
        listed = cast(Any, self.formal_list.data)
        return [(name, default[0] if default else None) for name, *default in listed]

    def verify_(self) -> None:
        listed = self.formal_list.data
        if not isinstance(listed, tuple) or len(listed) != len(self.block.args):
            raise VerifyException("every formal needs a name")
        if len(yielded(self.block)) != 1:
            raise VerifyException("a function yields one value")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.header.data}(")
        with printer.indented(2):
            for n, (value, (name, default)) in enumerate(zip(self.block.args, self.formals)):
                printer.print_string(f"{',' * (n > 0)}\n{syntax.quoted(name)} ")
                printer.print_block_argument(value)
                if default is not None:
                    printer.print_string(f" = {format_literal(default)}")
        printer.print_string(")")
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def formal() -> tuple[Literal, Parser.Argument]:
            name, argument = syntax.parse_text(parser), parser.parse_argument()
            given = parser.parse_optional_punctuation("=")
            return (name, parse_literal(parser)) if given else (name,), argument

        header = HeaderAttr(Header.parse(parser))
        pairs = syntax.parse_list(parser, "()", formal)
        return cls.create(
            properties={"header": header, "formal_list": LiteralAttr(tuple(f for f, _ in pairs))},
            attributes=syntax.parse_origin(parser),
            regions=[parser.parse_region([argument for _, argument in pairs])],
        )


@irdl_op_definition
class ConfigOp(IRDLOperation):
    """A configuration block of the main file, in source order. A field that is None is left out.

    - `optimizer NAME`: `lr`, `betas` (a pair), `eps`, `weight_decay`, `schedule` (`constant`,
      `linear` or `cosine`) and `warmup`, defaults filled in; optionally `grad_clip`.
    - `training run`: the symbols `model` and `objective`, the name `optimizer`, and any others.
    - `inference serve`: the symbol `model`; optionally the symbol `generate` (the function named,
      or else the first that fits), `weights` and `tokenizer` (paths joined to the file's folder,
      `weights` as written, with no suffix added), and the source text of `precision`, `target`,
      `batching` and `cache`. `budget` has the values in `precision`, as pairs of name and value.
    """

    name = "presk.config"
    kind = prop_def(TextAttr)
    title = prop_def(TextAttr)
    field_list = prop_def(LiteralAttr)

    REQUIRED: ClassVar = {
        "optimizer": ("lr", "betas", "eps", "weight_decay", "schedule", "warmup"),
        "training": ("model", "objective", "optimizer"),
        "inference": ("model",),
    }

    def __init__(
        self,
        kind: str,
        title: str,
        fields: Mapping[str, Literal | None],
        origin: Origin | None = None,
    ) -> None:
        given = tuple((name, value) for name, value in fields.items() if value is not None)
        properties: dict[str, Attribute] = {"kind": TextAttr(kind), "title": TextAttr(title)}
        super().__init__(
            properties={**properties, "field_list": LiteralAttr(given)},
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def fields(self) -> dict[str, Any]:
        return dict(cast(Any, self.field_list.data))

    def verify_(self) -> None:
        if self.kind.data not in self.REQUIRED:
            raise VerifyException(f"there is no `{self.kind.data}` block")
        for name in self.REQUIRED[self.kind.data]:
            if name not in self.fields:
                raise VerifyException(f"the {self.kind.data} block lacks `{name}`")

    def print(self, printer: Printer) -> None:
        fields = ", ".join(f"{name} = {format_literal(v)}" for name, v in self.fields.items())
        printer.print_string(f" {self.kind.data} {syntax.quoted(self.title.data)} ({fields})")
        syntax.print_origin(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def field() -> tuple[str, Literal]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            return name, parse_literal(parser)

        kind, title = parser.parse_identifier(), syntax.parse_text(parser)
        op = cls(kind, title, dict(syntax.parse_list(parser, "()", field)))
        op.attributes.update(syntax.parse_origin(parser))
        return op
