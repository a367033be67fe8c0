"""Compares three pipelines of each node: the kernel's, the realization's and the declared one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.analysis.kernel_formats import Formats, KernelReader, is_narrow
from presk.chips import find_chip
from presk.chips.families import Family, Key, Unresolved, load_families
from presk.chips.families.steps import STEPS
from presk.chips.families.tables import base_of
from presk.dialects.kernel.nodes import Node
from presk.dialects.kernel.program import FunctionOp, LaunchOp, only_host
from presk.numerics.formats import F64, NAMED, Float, holds, parse_format
from presk.numerics.pipeline import registers
from presk.support.diagnostics import Diagnostic, Label, PreskError, UsageError

Difference = tuple[str, str, str]
"""A step, what one side has, and what the realization states."""


# The realization


def _point(node: Node) -> dict[str, str]:
    """The node's value of each parameter that a family may have, but for `x`."""
    pipeline = node.pipeline
    arith = str(F64 if node.op == "sample" else pipeline.arith)
    values = {"arith": arith} | ({} if node.result[1] == "none" else {"y": node.result[1]})
    if node.kind != "contract":
        return values
    w = node.weights[0][1] if node.weights else arith
    codes = [str(each or w.partition("/")[0]) for each in sorted(pipeline.codes, key=_is_weights)]
    left, right = codes or (arith, arith)
    is_scaled = any("/" in format for _, format in (*node.inputs, *node.weights))
    factors, scale = (
        ("codes", "f64") if codes else ("scaled", "f32") if is_scaled else ("floats", "none")
    )
    if quantized := _quantized_input(node):
        factors, left, right = "groups", quantized, quantized
    accum = str(pipeline.accum)
    return values | dict(factors=factors, w=w, left=left, right=right, accum=accum, scale=scale)


def _quantized_input(node: Node) -> str | None:
    """The integers of an integer product with grouped weights: its activations' own."""
    formats = [format for _, format in node.inputs if format.startswith(("int8/g", "int16/g"))]
    has_weights = any("/g" in format for _, format in node.weights)
    return f"i{formats[0][3:].partition('/')[0]}" if formats and has_weights else None


def _is_weights(codes: object) -> bool:
    return codes is None


def _steps(node: Node, op: str, point: dict[str, str]) -> dict[str, str]:
    """Those of the declared op `op` that this nest takes."""
    if op == "linear":
        return {
            "act": point["left"],
            "weight": f"{point['w']}->{point['right']}",
            "mma": f"{point['left']}*{point['right']}",
            "accumulate": point["accum"],
            "scale": point["scale"],
        }
    if op == "attention" and node.kind == "contract":
        return {"cache": point["w"], _names(node, op)["accumulate"]: point["accum"]}
    step = _names(node, op)["compute"]
    return {step: point["y" if step in ("cache", "gather", "move") else "arith"]}


def _names(node: Node, op: str) -> dict[str, str]:
    """The declared step that each part of a nest belongs to."""
    if node.kind == "contract":
        accumulate = "scores" if node.op == "scores" else "accumulate"
        return {
            "compute": "mma",
            "accumulate": accumulate,
            "w": "weight" if op == "linear" else "cache",
        }
    return {"compute": "softmax" if op == "attention" else STEPS[op][0], "accumulate": "accumulate"}


def _variants(node: Node) -> Iterator[dict[str, str]]:
    """The point for each format that the node reads, and for each that a sum computes in."""
    point = _point(node)
    inputs = [{"x": format} for format in dict.fromkeys(format for _, format in node.inputs)]
    yield from (point | each for each in inputs or [{}])
    if node.kind == "sum":
        yield point | {"arith": str(node.pipeline.accum)} | next(iter(inputs), {})


# The declaration


def _family(families: Sequence[Family], node: Node, key: Key) -> Family | None:
    """The first that has the node's kernel and op, and if any does, its point."""
    able = [f for f in families if f.has_kernel(node.kernel) and f.implements(key.head)]
    point = _point(node)
    having = (f for f in able if any(each.agrees(_within(f, point)) for each in f.points))
    return next(having, next(iter(able), None))


def _within(family: Family, point: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in point.items() if name in family.parameters}


def _against_declaration(family: Family, node: Node, key: Key) -> Iterator[Difference]:
    for point in _variants(node):
        edges = {edge: point[name] for edge, name in (("in", "x"), ("out", "y")) if name in point}
        stated = edges | _steps(node, base_of(key.head), point)
        declared = family.resolve(key, [node.kernel], _within(family, point), stated)
        for step, value in stated.items():
            if value not in declared[step]:
                yield step, " or ".join(declared[step]) or "nothing", value


# The kernel


def _against_kernel(node: Node, op: str, found: Formats) -> Iterator[Difference]:
    pipeline, names, point = node.pipeline, _names(node, op), _point(node)
    for step, operands in (("in", node.inputs), (names.get("w", "in"), node.weights)):
        for argument, format in operands:
            for loaded in found.loads[argument] - {"i8" if "/" in format else format}:
                yield step, loaded, format
    for argument, formats in found.stores.items():
        for stored in formats - {"i8" if "/" in node.result[1] else node.result[1]}:
            # A contraction's tile is copied out, and a result may be wider than it needs.
            is_enough = stored in NAMED and holds(NAMED[stored], pipeline.storage)
            if argument == node.result[0] or not is_enough:
                yield "out", stored, node.result[1]
    arith, product = parse_format(point["arith"]), pipeline.product or pipeline.accum
    allowed = {point["arith"], str(pipeline.arith), registers(arith)}
    if node.kind in ("contract", "sum"):
        # Terms are widened for their sum, and rounded as they enter it.
        allowed |= {registers(product), str(pipeline.accum), *map(str, pipeline.codes)}
    for format in set(found.compute.narrowest(arith)) - allowed:
        yield names["compute"], format, point["arith"]
    for format in set(found.accumulate.narrowest(pipeline.accum)) - {str(pipeline.accum)}:
        yield names["accumulate"], format, str(pipeline.accum)
    if node.kind == "contract":
        fuses = pipeline.product is None and isinstance(pipeline.accum, Float)
        stated = "fused products" if fuses else f"products in {product}"
        real = [f"products in {format}" for format in found.products.narrowest(product)]
        for each in {*real, *["fused products"] * found.is_fused} - {stated}:
            yield "mma", each, stated
    # Pairs of bytes are added up by a dot product of words.
    if (narrowest := min(found.dots, key=len, default=None)) != _quantized_input(node):
        yield "mma", f"products of {narrowest or 'floats'}", point.get("left", "floats")
    for format in found.scales - {"f32"}:
        yield "scale", format, "f32"


def _omissions(node: Node, op: str, found: Formats) -> Iterator[Difference]:
    pipeline, names = node.pipeline, _names(node, op)
    for argument, count in sorted(found.ways - set(node.ways)):
        # A sum rounds on its own account too, so only its shortest way tells.
        stated = [n for source, n in node.ways if source == argument]
        if count < (wanted := max(stated) if node.kind == "map" else min(stated)):
            yield names["compute"], f"{count} roundings after its argument {argument}", str(wanted)
    # A sum of integers is made of roundings, and has none to leave out.
    for part in sorted(found.unrounded) if isinstance(pipeline.accum, Float) else ():
        step, format = names["accumulate"], pipeline.accum
        if part == "a product":
            step, format = "mma", pipeline.product
        if format is not None and is_narrow(format):
            yield step, f"{part} that is not rounded", str(format)


def _differences(
    families: Sequence[Family], node: Node, reader: KernelReader, end: int
) -> Iterator[str]:
    key = Key.parse(node.key)
    family = _family(families, node, key)
    subject = f"`{key.head}`" + (f" of the family `{family.id}`" if family else "")
    read = node, base_of(key.head), reader.read(node, end)
    for step, real, stated in (*_against_kernel(*read), *_omissions(*read)):
        yield f"{subject}, step `{step}`: the kernel has {real}, the realization {stated}"
    if family is None:
        yield f"{subject} is undeclared: no family has it in a kernel of the class `{node.kernel}`"
        return
    try:
        for step, declared, stated in _against_declaration(family, node, key):
            yield f"{subject}, step `{step}`: {declared} is declared, the realization has {stated}"
    except Unresolved as fault:
        yield f"{subject}: {fault}"


def _check(families: Sequence[Family], kernel: FunctionOp, launch: LaunchOp) -> list[Diagnostic]:
    name, found = kernel.kernel.data, list[Diagnostic]()
    if launch.nodes is None:
        return [Diagnostic("E7008", f"the kernel `{name}` is undeclared: its launch has no nodes")]
    reader, nodes = KernelReader(kernel, launch), [node.data for node in launch.nodes]
    for node, end in zip(nodes, [*(n.first for n in nodes[1:]), len(kernel.block.args)]):
        labels = (Label(node.origin.span, node.origin.site),) if node.origin else ()
        try:
            messages = dict.fromkeys(_differences(families, node, reader, end))
        except (ValueError, KeyError) as fault:
            raise UsageError(f"the kernel `{name}` has a malformed node: {fault}") from None
        found += (Diagnostic("E7008", f"in `{name}`, {text}", labels) for text in messages)
    return found


@dataclass(frozen=True)
class VerifyPipelinesPass(ModulePass):
    """Kernel to the same Kernel. Fails, listing every difference, unless each kernel computes in
    the formats that the realization states and that the chip declares.
    """

    name = "kernel-verify-pipelines"
    chip: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        path = find_chip(self.chip).FAMILIES
        families = load_families(path) if path else ()
        kernels = {each.kernel.data: each for each in op.ops if isinstance(each, FunctionOp)}
        found = [
            diagnostic
            for launch in only_host(op).launches
            for diagnostic in _check(families, kernels[launch.launch.data.kernel], launch)
        ]
        if found:
            raise PreskError(dict.fromkeys(found))
