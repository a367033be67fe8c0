"""The blocks `optimizer`, `training run` and `inference serve`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from presk.frontend import roles
from presk.frontend import syntax as ast
from presk.frontend.program import Config, File, Function, Module, Program
from presk.frontend.report import Fault, Report
from presk.frontend.scope import NATURALS, Scope
from presk.frontend.types import Instance
from presk.support.source import Place
from presk.support.training import ADAMW
from presk.support.wording import did_you_mean, listed

Reader = Callable[["_Block", ast.Expr], Any]
Constructors = Mapping[str, Mapping[str, Reader]]
"""The arguments of each, by name; `_` is the positional one, `axis` is `axis name`."""


def check_blocks(program: Program, file: File, report: Report) -> None:
    blocks = [d for d in file.declarations if isinstance(d, ast.Block)]
    optimizers: dict[str, ast.Block] = {}
    for block in blocks:
        if block.kind == "optimizer" and optimizers.setdefault(block.name.text, block) is not block:
            report.add(_wrong(f"the optimizer `{block.name.text}` has a block already", block.at))
    for block in blocks:
        _Block(Scope(program, file), block, optimizers, report).check()


def _wrong(message: str, at: Place, label: str = "", help: str | None = None) -> Fault:
    return Fault("E2010", message, at, label, help=help)


def _expected(form: str, expr: ast.Expr, help: str | None = None) -> Fault:
    return _wrong(f"expected {form}", expr.at, help=help)


def _number(block: _Block, expr: ast.Expr, form: str = "a number") -> float:
    if isinstance(expr, ast.Literal) and expr.kind in ("NAT", "DEC"):
        value = float(expr.text)
    else:
        value = block.constant(expr, form)
    if not 0 <= value < 2**1023:
        raise _expected(f"{form} that is finite and not negative", expr)
    return float(value)


def _natural(block: _Block, expr: ast.Expr, form: str = "a natural number") -> int:
    is_decimal = isinstance(expr, ast.Literal) and expr.kind == "DEC"
    value = block.constant(expr, form)
    if is_decimal or not isinstance(value, int) or not 0 <= value < NATURALS:
        raise _expected(form, expr)
    return value


def _positive(block: _Block, expr: ast.Expr) -> int:
    if not (value := _natural(block, expr, "a positive whole number")):
        raise _expected("a positive whole number", expr)
    return value


def _betas(block: _Block, expr: ast.Expr) -> tuple[float, ...]:
    if not isinstance(expr, ast.Tuple) or len(expr.items) != 2:
        raise _expected("a pair of numbers", expr)
    for item in expr.items:
        if _number(block, item) >= 1:
            raise _expected("a number below 1", item, "the step divides by 1 − βᵗ")
    return tuple(_number(block, item) for item in expr.items)


def _name(_: _Block, expr: ast.Expr) -> str:
    if (name := ast.single_name(expr)) is None:
        raise _expected("a name", expr)
    return name


def _path(block: _Block, expr: ast.Expr) -> str:
    if not isinstance(expr, ast.Literal) or expr.kind != "STR":
        raise _expected("a path in quotes", expr)
    return block.beside(expr.text)


def _quantity(_: _Block, expr: ast.Expr) -> str:
    if not isinstance(expr, ast.Literal) or expr.kind != "QTY":
        raise _expected("a quantity, such as `20ms`", expr)
    return expr.text


def _replicas(block: _Block, expr: ast.Expr) -> int | str:
    is_auto = ast.single_name(expr) == "auto"
    return "auto" if is_auto else _natural(block, expr, "`auto` or a natural number")


def _links(expr: ast.Expr, operator: str) -> list[ast.Expr]:
    if not isinstance(expr, ast.Chain) or any(op.text != operator for op, _ in expr.rest):
        return [expr]
    return [x for part in (expr.first, *(e for _, e in expr.rest)) for x in _links(part, operator)]


def _construct(block: _Block, expr: ast.Expr, known: Constructors) -> tuple[str, dict[str, Any]]:
    name = ast.single_name(expr.callee if isinstance(expr, ast.Call) else expr)
    if not isinstance(expr, ast.Call) or name is None or name not in known:
        forms = " or ".join(f"`{constructor}(…)`" for constructor in known)
        raise _expected(forms, expr, did_you_mean(name or "", known))
    readers, values = known[name], {}
    for argument in expr.arguments:
        key = {"value": "_", "axis": "axis", "length": ""}.get(argument.form)
        key = argument.name.text if key is None and argument.name else key or ""
        if key not in readers or (key == "_") != (argument.form == "value"):
            forms = [{"_": "name", "axis": "axis name"}.get(k, f"{k} = …") for k in readers]
            message = f"`{name}` takes {listed(forms) or 'no arguments'}"
            raise _wrong(message, argument.at, help=did_you_mean(key, readers))
        if key in values:
            raise _wrong(f"`{name}` is given this argument twice", argument.at)
        values[key] = readers[key](block, argument.value)
    if "_" in readers and "_" not in values:
        raise _wrong(f"`{name}` needs a name", expr.at)
    return name, values


def _clause(operator: str, known: Constructors) -> Reader:
    """A chain of constructors, kept as its text."""

    def read(block: _Block, expr: ast.Expr) -> str:
        links = _links(expr, operator)
        for link in links:
            _construct(block, link, known)
        return f" {operator} ".join(" ".join(link.at.text.split()) for link in links)

    return read


def _schedule(block: _Block, expr: ast.Expr) -> tuple[str, int]:
    warmup = {"warmup": _natural}
    name, values = _construct(block, expr, {"constant": {}, "linear": warmup, "cosine": warmup})
    return name, values.get("warmup", 0)


_STAGES: Constructors = {
    "shuffle": {"seed": _natural},
    "batch": {"B": _positive, "size": _positive},
    "take": {"n": _natural},
}


def _data(block: _Block, expr: ast.Expr) -> dict[str, Any]:
    source, *stages = _links(expr, "|>")
    match source:
        case ast.Call(callee=ast.Path(text="stream"), arguments=[ast.Argument(name=None) as path]):
            fields: dict[str, Any] = {"data": _path(block, path.value)}
        case _:
            raise _expected('`stream "path"`', source)
    for stage in stages:
        name, values = _construct(block, stage, _STAGES)
        if name in fields:
            raise _wrong(f"the stage `{name}` is given twice", stage.at)
        if len(values) > 1 or (name == "batch" and not values):
            raise _wrong("`batch` takes one size: `batch(size = n)`", stage.at)
        fields[name] = next(iter(values.values()), 0 if name == "shuffle" else None)
    if "batch" not in fields:
        raise _wrong("the data must be cut into batches", expr.at, help="add `|> batch(size = n)`")
    return fields


def _model(block: _Block, expr: ast.Expr) -> Module:
    if not isinstance(expr, ast.Path) or expr.dims is not None:
        raise _expected("a module without type parameters", expr)
    try:
        tree = block.scope.module(expr)
    except Fault as fault:
        raise fault.recoded("E2010") from None
    if not isinstance(tree, Instance) or tree.arguments:
        raise _expected("a module without type parameters", expr)
    return tree.module


def _function(block: _Block, expr: ast.Expr) -> Function:
    name, functions = _name(block, expr), block.scope.file.functions
    if name not in functions:
        message = f"this file has no top-level function `{name}`"
        raise _wrong(message, expr.at, help=did_you_mean(name, functions))
    return functions[name]


def _optimizer(block: _Block, expr: ast.Expr) -> str:
    if (name := _name(block, expr)) not in block.optimizers:
        help = did_you_mean(name, block.optimizers) or "declare it: `optimizer adamw { }`"
        raise _wrong(f"this file has no block `optimizer {name}`", expr.at, help=help)
    if name != "adamw":
        message = f"`{name}` is no known algorithm"
        raise _wrong(message, expr.at, help="the block's name is the algorithm: `adamw`")
    return name


_BUDGET: Mapping[str, Reader] = dict.fromkeys(("rel_error", "abs_error", "kl", "top1"), _number)
_PRECISIONS: Constructors = {"budget": _BUDGET, "quantize": {"_": _name, "calibration": _path}}
_PRECISION = _clause("|", _PRECISIONS)
_PARALLEL: Constructors = {
    "data_parallel": {"replicas": _replicas},
    "tensor_parallel": {"axis": _name},
    "pipeline": {"stages": _natural},
}
_BATCHING: Constructors = {
    "dynamic": {"max_batch": _natural, "timeout": _quantity},
    "static": {"batch": _natural},
}
_FIELDS: Mapping[str, Mapping[str, Reader]] = {
    "optimizer": {
        **dict.fromkeys(("lr", "eps", "weight_decay", "grad_clip"), _number),
        "betas": _betas,
        "schedule": _schedule,
    },
    "training": {
        "model": _model,
        "objective": _function,
        "optimizer": _optimizer,
        "data": _data,
        "epochs": _natural,
        "parallel": _clause("⊗", _PARALLEL),
        "precision": _PRECISION,
    },
    "inference": {
        "model": _model,
        "weights": _path,
        "tokenizer": _path,
        "generate": _function,
        "precision": _PRECISION,
        "target": _clause("|", {"gpu": {"_": _name}, "cpu": {"_": _name}}),
        "batching": _clause("", _BATCHING),
        "cache": _clause("", {"kv_cache": {"axis": _name}}),
    },
}
_REQUIRED = {"training": ("model", "objective", "optimizer"), "inference": ("model",)}
_TYPES = {_number: "f64", _betas: "(f64, f64)", _natural: "nat"}


class _Block:
    def __init__(
        self, scope: Scope, block: ast.Block, optimizers: Mapping[str, ast.Block], report: Report
    ) -> None:
        self.scope, self.block, self.optimizers, self.report = scope, block, optimizers, report
        self.title = f"`{block.kind} {block.name.text}`"
        self.fields: dict[str, Any] = {}
        self.places: dict[str, Place] = {}

    def beside(self, path: str) -> str:
        return os.path.join(os.path.dirname(self.scope.file.path), path)

    def constant(self, expr: ast.Expr, form: str) -> Any:
        try:
            value = self.scope.dimension(expr, "constant")
        except Fault as fault:
            help = fault.diagnostic.help if fault.diagnostic.code == "E1001" else None
            raise _expected(form, expr, help) from None
        if value.terms:
            raise _expected(form, expr)
        return value.offset

    def check(self) -> None:
        block = self.block
        for item in block.items:
            with self.report.catching():
                self._read(item)
        for name in _REQUIRED.get(block.kind, ()):
            if name not in self.places:
                self.report.add(_wrong(f"{self.title} needs the field `{name}`", block.at))
        with self.report.catching():
            if block.kind == "optimizer":
                self._finish_optimizer()
            elif block.kind == "training":
                self._finish_training()
            else:
                self._finish_inference()
        self.scope.file.configs.append(Config(block.kind, block.name.text, self.fields, block.at))

    def _read(self, item: ast.Field | ast.Checkpoint) -> None:
        name = "checkpoint" if isinstance(item, ast.Checkpoint) else item.name.text
        readers = _FIELDS[self.block.kind]
        if name in self.places:
            raise _wrong(f"`{name}` is given twice", item.at)
        if isinstance(item, ast.Checkpoint):
            if self.block.kind != "training":
                raise _wrong("only `training run` writes checkpoints", item.at)
            self.places[name] = item.at
            self.fields[name] = (_natural(self, item.every), self.beside(item.folder))
            return
        if name not in readers:
            help = did_you_mean(name, readers) or f"its fields are {listed(readers)}"
            raise _wrong(f"{self.title} has no field `{name}`", item.name.at, help=help)
        self.places[name] = item.value.at
        if item.type and self._type_text(item.type) != (wanted := _TYPES.get(readers[name])):
            has = f"has the type `{wanted}`" if wanted else "takes no type"
            raise _wrong(f"the field `{name}` {has}", item.type.at)
        self.fields[name] = readers[name](self, item.value)
        if name == "parallel":
            links = dict(_construct(self, link, _PARALLEL) for link in _links(item.value, "⊗"))
            if "data_parallel" in links:
                self.fields["replicas"] = links["data_parallel"].get("replicas", "auto")
        if name == "batching":
            self.fields["batches"] = tuple(_construct(self, item.value, _BATCHING)[1].items())
        if name == "precision":
            links = (_construct(self, link, _PRECISIONS) for link in _links(item.value, "|"))
            self.fields["budget"] = tuple(
                (kind if key == "_" else key, value)
                for kind, values in links
                for key, value in values.items()
            )

    def _type_text(self, written: ast.Type) -> str:
        try:
            return str(self.scope.type(written))
        except Fault:
            return written.at.text

    def _finish_optimizer(self) -> None:
        schedule, warmup = self.fields.pop("schedule", ("constant", 0))
        self.fields = ADAMW | self.fields | {"schedule": schedule, "warmup": warmup}

    def _finish_training(self) -> None:
        fields = self.fields
        fields.setdefault("epochs", 1)
        fields.update(fields.get("data", {}))
        if "model" not in fields or "objective" not in fields:
            return
        sample = roles.sample_type(fields["objective"], fields["model"], self.places["objective"])
        if sample and "data" in fields:
            roles.check_data(fields["data"], sample, self.places["data"])

    def _finish_inference(self) -> None:
        if (model := self.fields.get("model")) is None:
            return
        if function := self.fields.get("generate"):
            if reason := roles.why_no_generator(function, model):
                raise roles.unfit(function, "generate tokens", reason, self.places["generate"])
        elif "generate" not in self.places:
            functions = self.scope.file.functions.values()
            fitting = (f for f in functions if not roles.why_no_generator(f, model))
            if (function := next(fitting, None)) is None:
                message = f"no function of this file generates tokens from `{model.name}`"
                raise Fault("W0003", message, self.block.at, help=f"write {roles.GENERATOR}")
            self.fields["generate"] = function
