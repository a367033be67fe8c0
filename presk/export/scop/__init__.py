"""`--target c --mode scop`: each nest of an entry as a loop nest for polyhedral tools."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import TYPE_CHECKING, Any

from xdsl.context import Context
from xdsl.ir import Block, SSAValue

from presk.analysis.nests import Nest
from presk.dialects.core.index_form import Call, walk
from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import FoldOp, only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp, NestOp, format_of
from presk.dialects.syntax import origin_of
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.export.scop.loops import NestPrinter, indented
from presk.export.scop.native import Exported, native_results
from presk.export.scop.points import Array
from presk.export.scop.proof import read_scop
from presk.export.scop.scalars import LIBRARY, TYPES, Scalars
from presk.numerics.realization import parse_realization
from presk.passes.core_to_realize import CoreToRealizePass
from presk.passes.realize_to_kernel.host import stored_shape
from presk.support.diagnostics import UsageError, error
from presk.support.render import print_diagnostics
from presk.targets.c.names import comment, identifier, string

if TYPE_CHECKING:
    from presk.export import Request
    from presk.export.folder import Content, Files

VERSION = 1
"""Of `nests.json`."""
_LONGEST_NAME = 80
_NEED_POSITIVES = ("sqrt", "log")


def export(request: Request) -> Files:
    compilation, scalars = _compilation(request), Scalars()
    nests = _distinct_nests(_unfused(compilation), scalars)
    functions = _declarations(scalars)
    listed = [_described(nest, functions) for nest in nests]
    signature, seed = compilation.signature, request.flags["seed"]
    document = {
        "version": VERSION,
        "entry": signature.entry,
        "dims": {dim.name: dim.value for dim in signature.dims if dim.value is not None},
        "nests": listed,
    }
    proved = sum(nest["static_control"] for nest in listed)
    request.note(f"{proved} of {len(nests)} nests are static control")
    results = native_results(nests, seed)
    files: dict[str, Content] = {
        "nests.json": json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n",
        "nests.h": _header(nests, functions),
        "functions.c": _template("functions.c", "/* <functions> */", _definitions(scalars)),
        "driver.c": _template("driver.c", "/* <nests> */", _table(nests)),
        "Makefile": _template("Makefile", "<nests>", " ".join(nest.name for nest in nests)),
        "conformance/native.bin": lambda file: file.writelines(results),
    }
    return files | {f"nests/{nest.name}.c": nest.source for nest in nests}


def _compilation(request: Request) -> Compilation:
    flags, target = request.flags, request.target
    if (entry := flags["entry"] or target.entry) is None:
        raise UsageError("--mode scop needs --entry")
    realize = flags["realize"] or "f32"
    realization = parse_realization(realize)
    if realization.quant or realization.scaled:
        raise UsageError("--mode scop takes no realization that quantizes: its nests hold floats")
    realization.require_native()
    options = Options(
        entry, flags["dims"], consts=target.consts, remat=flags["remat"], realize=realize
    )
    compilation = Compilation(target.path, replace(options, inserted=flags["inserted"]))
    signature = compilation.signature
    if signature.kind == "initializer":
        raise error("E8004", f"`{signature.entry}` only draws numbers, and has no nests")
    for name in signature.run_time_dims:
        message = f"a SCoP has literal bounds, and the dimension `{name}` has no value"
        raise error("E8003", message, help=f"give it with --dim {name}=N")
    signature.check_dims({})
    print_diagnostics(compilation.warnings)
    return compilation


def _unfused(compilation: Compilation) -> Block:
    module = compilation.core.clone()
    for each in stage_passes("realize", compilation.options):
        if isinstance(each, CoreToRealizePass):
            replace(each, store_gathers=True).apply(Context(), module)
            break
        each.apply(Context(), module)
    return only_function(module).block


def _launched(block: Block, times: int = 1) -> Iterator[tuple[NestOp, int]]:
    for op in block.ops:
        if isinstance(op, FoldOp):
            yield from _launched(op.block, times * int(op.length.offset))
        elif isinstance(op, GroupOp) and times:
            yield from ((nest, times) for nest in op.nests)


def _array(name: str, value: SSAValue) -> Array:
    tensor = tensor_of(value)
    shape = tuple(int(length.offset) for length in stored_shape(tensor))
    return Array(name, tensor.kind, format_of(value), shape, int(tensor.bound.offset))


def _distinct_nests(block: Block, scalars: Scalars) -> list[Exported]:
    """A check only stops a run, and an empty result needs no loop: both are left out."""
    found, taken = dict[object, Exported](), set[str]()
    for op, times in _launched(block):
        nest, result = Nest(op), _array("out", op.result)
        if isinstance(op.root, CheckOp) or not math.prod(result.shape):
            continue
        operands = (value for inner in op.block.ops for value in inner.operands)
        outer = [value for value in operands if value.owner.parent is not op.block]
        sources = dict.fromkeys([*(read.source for read in nest.reads), *outer])
        inputs = {value: _array(f"in{n}", value) for n, value in enumerate(sources)}
        body, origin = _body(NestPrinter(nest, scalars, inputs, result), inputs), origin_of(op.root)
        site = origin.site if origin else op.root.name
        if (key := (body, *inputs.values(), result)) not in found:
            name = _new_name(site, taken)
            head = f'{comment(site)}\n#include "nests.h"\n\n{_prototype(name, inputs, result)}'
            source = f"{head} {{\n{body}}}\n"
            calls = (node for piece in nest.pieces for node in walk(*piece.expressions()))
            is_positive = any(isinstance(n, Call) and n.function in _NEED_POSITIVES for n in calls)
            found[key] = Exported(name, op, inputs, result, is_positive, source)
        found[key].launches += times
        found[key].sites += [site] * (site not in found[key].sites)
    return list(found.values())


def _new_name(site: str, taken: set[str]) -> str:
    """It names a file too, and some file systems ignore case."""
    base = f"nest_{identifier(site)[-_LONGEST_NAME:]}"
    numbered = (f"{base}_{n}" if n > 1 else base for n in itertools.count(1))
    name = next(name for name in numbered if name.lower() not in taken)
    taken.add(name.lower())
    return name


def _body(printer: NestPrinter, inputs: dict[SSAValue, Array]) -> str:
    scop = "\n".join(indented(printer.lines))
    unread = [f"(void){a.name};" for a in inputs.values() if f"{a.name}[" not in scop]
    before = "".join(f"{line}\n" for line in indented(printer.declarations))
    after = "".join(f"{line}\n" for line in indented(unread))
    return f"{before}#pragma scop\n{scop}\n#pragma endscop\n{after}"


def _prototype(name: str, inputs: Mapping[SSAValue, Array], result: Array) -> str:
    arrays = [array.declared(array is result) for array in (*inputs.values(), result)]
    return f"void {name}(\n    " + ",\n    ".join(arrays) + ")"


def _declarations(scalars: Scalars) -> dict[str, str]:
    """Of every function that a nest may call, by its name."""
    library = {
        name + suffix: f"{type} ({name}{suffix})({', '.join([type] * count)})"
        for name, count in LIBRARY.values()
        for type, suffix in (("float", "f"), ("double", ""))
    }
    return library | {name: head for name, (head, _) in scalars.functions.items()}


def _described(nest: Exported, functions: dict[str, str]) -> dict[str, Any]:
    scop, arrays = read_scop(nest.source, functions), (*nest.inputs.values(), nest.result)
    operands = [
        {"name": a.name, "kind": a.kind, "type": a.format, "c_type": TYPES[a.format]}
        | {"shape": a.shape, "role": "out" if a is nest.result else "in"}
        for a in arrays
    ]
    return {
        "name": nest.name,
        "file": f"nests/{nest.name}.c",
        "sites": nest.sites,
        "operation": nest.op.root.name.partition(".")[2],
        "operands": operands,
        "type": nest.op.pipeline.data.carrier,
        "launches": nest.launches,
        "depth": scop.depth,
        "loops": scop.loops,
        "static_control": not scop.reasons,
        "reason": "; ".join(scop.reasons) or None,
        "statements": None if scop.reasons else scop.statements,
    }


def _template(name: str, slot: str, text: str) -> str:
    return (resources.files(__name__) / f"{name}.in").read_text("utf-8").replace(slot, text)


def _header(nests: Sequence[Exported], functions: dict[str, str]) -> str:
    lines = [f"PRESK_CONST {head};" for head in functions.values()]
    lines += [f"\n{_prototype(nest.name, nest.inputs, nest.result)};" for nest in nests]
    return _template("nests.h", "/* <declarations> */", "\n".join(lines))


def _definitions(scalars: Scalars) -> str:
    bodies = (
        "\n".join([f"{head} {{", *indented(body), "}"]) for head, body in scalars.functions.values()
    )
    return "\n\n".join(bodies)


def _operand(array: Array) -> str:
    type = array.format if array.kind == "real" else array.kind
    return f"{{{type.upper()}, {math.prod(array.lengths)}, {array.bound}}}"


def _table(nests: Sequence[Exported]) -> str:
    lines, rows = list[str](), list[str]()
    for number, nest in enumerate(nests):
        arrays = (*nest.inputs.values(), nest.result)
        pointers = ", ".join(f"p[{n}]" for n in range(len(arrays)))
        operands = ", ".join(map(_operand, arrays))
        lines.append(f"static void run{number}(void **p) {{ {nest.name}({pointers}); }}")
        lines.append(f"static const Operand operands{number}[] = {{{operands}}};")
        facts = f"{len(arrays)}, {int(nest.is_positive)}, {float(nest.launches)}"
        rows.append(f"{{{string(nest.name)}, run{number}, operands{number}, {facts}}},")
    rows.append("{NULL, NULL, NULL, 0, 0, 0},")
    return "\n".join([*lines, "", "static const Nest nests[] = {", *indented(rows), "};"])
