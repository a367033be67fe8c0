"""The stages of the front end as text, for `presk dump` and `presk check --summary`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from presk.frontend import syntax, types
from presk.frontend.lexer import tokenize
from presk.frontend.loader import open_source
from presk.frontend.parser import parse
from presk.frontend.program import Config, File, Function, Module, Program
from presk.frontend.report import Report

_CLASSES = ("C∞", "C⁰⁺", "PW", "Disc")


def _text(lines: Iterator[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def tokens(path: str) -> str:
    report = Report()
    found = tokenize(open_source(path), report)
    report.end_phase()
    rows = ((token, token.at.span) for token in found)
    return _text(
        f"{span.line}:{span.col}\t{token.kind}" + f"\t{token.at.text}" * _has_text(token.kind)
        for token, span in rows
    )


def _has_text(kind: str) -> bool:
    return kind in ("ID", "NAT", "DEC", "QTY", "STR")


def ast(path: str) -> str:
    report = Report()
    declarations = parse(open_source(path), report)
    report.end_phase()
    return _text(line for declaration in declarations for line in _outline(declaration, "", ""))


def _inline(item: Any) -> str | None:
    if isinstance(item, syntax.Name | syntax.Literal):
        return item.at.text
    if isinstance(item, syntax.Path) and item.dims is None:
        return item.text
    return None if isinstance(item, syntax.Node | list | tuple) else str(item)


def _outline(item: Any, role: str, indent: str) -> Iterator[str]:
    if isinstance(item, list | tuple):
        for part in item:
            yield from _outline(part, role, indent)
    elif (text := _inline(item)) is not None:
        yield f"{indent}{role}{text}"
    else:
        yield f"{indent}{role}{type(item).__name__}"
        for name in (field.name for field in fields(item)[1:]):
            if part := getattr(item, name):
                yield from _outline(part, f"{name}: ", f"{indent}  ")


def elaborated(program: Program) -> str:
    """Every declaration with its constants and aliases expanded, without the bodies."""
    return _text(line for file in program.files for line in _declarations(program, file))


def signatures(program: Program) -> Iterator[tuple[str, str]]:
    """Each function's full name, and its elaborated header under that name."""
    for function in program.functions:
        yield function.name, _signature(function, function.name)


def _declarations(program: Program, file: File) -> Iterator[str]:
    yield f"-- {file.path}"
    for name, value in file.constants.items():
        yield f"const {name} : {'f64' if isinstance(value, float) else 'nat'} = {value}"
    for name, variable in file.dims.items():
        bound = program.bounds.get(variable)
        yield f"dim {name}" + ("" if bound is None else f" <= {types.show(bound)}")
    yield from (f"type {name} = {type}" for name, type in file.aliases.items())
    for module in file.modules.values():
        yield f"module {module.name}{_parameters(module)} {{"
        for name, param in module.params.items():
            std = f"(std = {param.std})" * (param.initializer == "normal")
            yield f"  param {name} : {param.type}  init = {param.initializer}{std}"
        yield from (f"  use {name} : {use.tree}" for name, use in module.uses.items())
        yield from (f"  {_signature(function)}" for function in module.functions.values())
        yield "}"
    yield from map(_signature, file.functions.values())
    for config in file.configs:
        yield from (f"{config.kind} {config.title} {{", *_fields(config, "  "), "}")


def _parameters(owner: Module | Function) -> str:
    names = " ".join(map(types.name_of, owner.dims.values()))
    return names and f"{{{names} : dim}}"


def _signature(function: Function, name: str | None = None) -> str:
    formals = ", ".join(
        f"{formal.name} : {formal.type}"
        + (f" = {formal.default.at.text}" if formal.default else "")
        for formal in function.formals[function.module is not None :]
    )
    header = f"fn {name or function.syntax.name.text}{_parameters(function)}({formals})"
    return f"{header} -> {function.result or '?'}" + " uses Rand" * function.uses_rand


def _fields(config: Config, indent: str) -> Iterator[str]:
    for name, value in config.fields.items():
        if value is not None:
            shown = value.name if isinstance(value, Module | Function) else value
            yield f"{indent}{name} = {shown}"


def summary(program: Program) -> str:
    return _text(_summary(program))


def _summary(program: Program) -> Iterator[str]:
    functions = [function for function in program.functions if function.body]
    for function in functions:
        yield f"{os.path.basename(function.file.path)} {function.name} : {function.result}"
        yield from (f"    let {name} : {value.type}" for name, value in function.bindings)
    yield "-- regularity and effects --"
    for file in program.files:
        for module in (*file.modules.values(), None):
            owned = (module or file).functions.values()
            yield from (analysis(function) for function in owned if function.body)
            if module:
                yield f"{module.name}.init : [key C∞] uses Rand"
    yield from map(analysis, program.variants)
    for kind in ("training", "inference"):
        for config in program.main.configs:
            if config.kind == kind:
                yield from (f"-- {kind} --", *_fields(config, ""))


def analysis(function: Function) -> str:
    classes = ", ".join(
        f"{formal.name} {_CLASSES[regularity]}"
        for formal, (regularity, _) in zip(function.formals, function.classes)
        if not isinstance(formal.type, types.Tree)
    )
    return f"{function.name} : [{classes}] uses {'Rand' if function.uses_rand else 'none'}"
