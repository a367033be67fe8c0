"""`presk dump`: prints a program as one stage of the compiler has it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import click

from presk.cli import options
from presk.cli.output import note, warn
from presk.driver.options import OPT, Options
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from presk.driver.compilation import Compilation
    from presk.models import Target

T = TypeVar("T")

_OF_THE_SOURCE = ("source", "tokens", "ast", "elab", "presk")
_OF_AN_ENTRY = (
    "core",
    "core-after-ad",
    "core-opt",
    "step",
    "realize",
    "kernel",
    "llvm",
    "sensitivity",
)
_NETWORK = "network"
STAGES = (*_OF_THE_SOURCE, *_OF_AN_ENTRY, _NETWORK)
SYNONYMS = {"sched": "realize"}
FORMATS = {
    **dict.fromkeys(("latex", "unicode"), ("elab", "core-after-ad", "core-opt")),
    **dict.fromkeys(("json", "svg", "tikz"), (_NETWORK,)),
}
"""Besides `text`, each with the stages that it suits."""
_STAGE_NAMES = ", ".join(STAGES)


@click.command("dump")
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option("--stage", required=True, metavar="S", help=f"One of {_STAGE_NAMES}.")
@click.option(
    "--format",
    "form",
    default="text",
    metavar="F",
    help="text; latex or unicode for equations; json, svg or tikz for the network.",
)
@click.option(
    "--mode",
    type=click.Choice(["inference", "training"]),
    default="inference",
    help="Whether dropout drops.",
)
@click.option("--unroll-stack", "unroll", is_flag=True, help="Repeat a stack's body per layer.")
@click.option("--module", metavar="M", help="Print only this module and its functions.")
@click.option("--function", metavar="F", help="Print only this function.")
@options.entry
@options.dims
@options.consts
@options.realize
@options.chip
@options.weights
@options.remat
@options.load
@options.insert_pass
@options.planning
@click.option(
    "--sites",
    type=click.IntRange(0),
    metavar="N",
    help="How many sensitivities to print (default 20).",
)
@click.option("--standalone", is_flag=True, help="Make latex or tikz a whole document.")
@click.option("--level", metavar="N|all", help="Open the network's boxes this deep (default 1).")
@click.option("--box", metavar="NAME", help="Draw only this box of the network.")
@click.option("--memory", is_flag=True, help="Show each box's share of the peak of memory.")
def command(program: str, stage: str, form: str, **flags: Any) -> None:
    """Print a program or a model at one stage of its way to machine code.

    `source` is a model's Presk text, to copy and change. `core` holds each `grad` as written, and
    `core-after-ad` its derivative, `core-opt` what --opt makes of that; `step` is the function
    with its derived cache. Without --entry, the stages from `core` to `realize`, but for `step`,
    print each function of the file.
    """
    from presk.models import resolve

    stage = _checked_stage(stage, form)
    if flags["standalone"] and form not in ("latex", "tikz"):
        raise UsageError("--standalone goes with --format latex or tikz")
    for name in ("level", "box", "memory"):
        if stage != _NETWORK and flags[name] not in (None, False):
            raise UsageError(f"--{name} goes with --stage network")
    if stage == "sensitivity":
        _sensitivity(program, flags)
        return
    if flags["sites"] is not None:
        raise UsageError("--sites goes with --stage sensitivity")
    if stage == _NETWORK:
        from presk.cli.dump_pictures import print_network

        print_network(program, form, flags)
        return
    if stage in ("source", "tokens", "ast") and _Choice(flags["module"], flags["function"]):
        raise UsageError(f"--stage {stage} prints all of a file, without --module or --function")
    if stage == "core-opt" and not Options(inserted=flags["inserted"]).opt:
        flags["inserted"] += (OPT,)
    if (
        stage in (*_OF_THE_SOURCE, "core", "core-after-ad")
        and Options(inserted=flags["inserted"]).opt
    ):
        raise UsageError(f"--stage {stage} comes before --opt acts; see --stage core-opt")
    if stage in _OF_THE_SOURCE and flags["inserted"]:
        raise UsageError(f"--stage {stage} comes before every pass, so --insert-pass cannot act")
    target = resolve(program, flags["weights"], flags["consts"])
    _note_unused(stage, target, flags)
    if stage == "source":
        sys.stdout.write(target.source())
    elif stage in ("tokens", "ast"):
        from presk.frontend import listing

        sys.stdout.write(getattr(listing, stage)(target.path))
    else:
        for text in _listings(stage, form, target, flags):
            print(text.rstrip("\n"))


def _note_unused(stage: str, target: Target, flags: dict[str, Any]) -> None:
    is_core = stage.startswith("core") or stage == "step"
    asks_chip = Options(inserted=flags["inserted"]).opt  # it leaves the engine's products alone
    given = {"--chip": flags["chip"]} if is_core and not asks_chip else {}
    if stage in _OF_THE_SOURCE:
        given = {f"--{name}": flags[name] for name in ("entry", "realize", "chip", "weights")}
        given |= {"--dim": flags["dims"], "--unroll-stack": flags["unroll"]}
        given |= {"--remat": flags["remat"] != "store", "--mode": flags["mode"] != "inference"}
    if stage in ("tokens", "ast") or (stage == "source" and not target.is_family):
        given["--const"] = flags["consts"]
    elif stage == "source" and flags["consts"]:
        from presk.frontend import check_program

        check_program(target.path, target.consts)
    if unused := [flag for flag, value in given.items() if value]:
        note(f"--stage {stage} does not depend on {', '.join(unused)}")


def _sensitivity(program: str, flags: dict[str, Any]) -> None:
    from presk.cli.precision import print_sensitivities

    given = {f"--{name}": flags[name] for name in ("module", "function", "realize", "chip")}
    given |= {"--unroll-stack": flags["unroll"], "--insert-pass or --opt": flags["inserted"]}
    given["--mode training"] = flags["mode"] == "training"
    if flag := next((flag for flag, value in given.items() if value), None):
        raise UsageError(f"--stage sensitivity is of the entry over ℝ, and takes no {flag}")
    print_sensitivities(program, flags)


def _checked_stage(stage: str, form: str) -> str:
    if (stage := SYNONYMS.get(stage, stage)) not in STAGES:
        raise UsageError(f"unknown stage `{stage}`; the stages are {_STAGE_NAMES}")
    if form != "text" and form not in FORMATS:
        raise UsageError(f"unknown format `{form}`; the formats are text, {', '.join(FORMATS)}")
    if stage not in FORMATS.get(form, (stage,)):
        raise UsageError(f"--format {form} goes with --stage {' or '.join(FORMATS[form])}")
    return stage


def _listings(stage: str, form: str, target: Target, flags: dict[str, Any]) -> list[str]:
    from presk.driver.compilation import Compilation

    whole = Compilation(
        target.path,
        Options(
            entry=flags["entry"] or (target.entry if target.is_family or target.model else None),
            dims=flags["dims"],
            prefix_rank=1,
            consts=target.consts,
            training=flags["mode"] == "training",
            unroll=flags["unroll"],
            remat=flags["remat"],
            cached=stage == "step",
            inserted=flags["inserted"],
            chip=flags["chip"] or "cpu",
            realize=flags["realize"] or "f32",
        ),
    )
    warn(whole.warnings)
    chosen = _Choice(flags["module"], flags["function"])
    if stage == "elab" and form != "text":
        return [_equations(whole, _definitions(whole.presk, chosen), form, flags)]
    if stage == "elab":
        from presk.frontend.listing import elaborated, signatures

        if not chosen:
            return [elaborated(whole.program)]
        return chosen.some([text for n, text in signatures(whole.program) if chosen.includes(n)])
    if stage == "presk":
        return [str(_declarations(whole.presk, chosen))]
    if chosen and flags["entry"] is not None:
        raise UsageError("give --entry, or --module and --function, but not both")
    if chosen or whole.options.entry is None:
        if stage in ("step", "kernel", "llvm"):
            raise UsageError(f"--stage {stage} needs --entry")
        if flags["weights"] is not None:
            raise UsageError("--weights needs --entry")
        compilations = chosen.some(whole.each_function(chosen.includes if chosen else None))
    else:
        compilations = [_with_weights(whole, target, stage)]
    if form != "text":
        functions = [op for each in compilations for op in each.final("core").ops]
        return [_equations(whole, chosen.some(functions), form, flags)]
    return [_listing(stage, each) for each in compilations]


def _equations(whole: Compilation, functions: list[Any], form: str, flags: dict[str, Any]) -> str:
    from presk.cli.dump_pictures import equations

    return equations(whole.program, functions, form, flags["standalone"])


def _definitions(module: ModuleOp, chosen: _Choice) -> list[Any]:
    """Those that are chosen, or else the main file's."""
    from presk.dialects.presk.declarations import FunctionDefinitionOp

    headers = {op: op.header.data for op in module.ops if isinstance(op, FunctionDefinitionOp)}
    wanted = (op for op, x in headers.items() if (chosen or x.scope == "main"))
    return chosen.some([op for op in wanted if chosen.includes(headers[op].name)])


class _Choice:
    """What `--module` and `--function` leave of the declarations."""

    def __init__(self, module: str | None, function: str | None) -> None:
        self._module, self._function = module, function

    def __bool__(self) -> bool:
        return self._module is not None or self._function is not None

    def __str__(self) -> str:
        named = "" if self._function is None else f" `{self._function}`"
        return named + ("" if self._module is None else f" in a module `{self._module}`")

    def some(self, found: list[T]) -> list[T]:
        if not found:
            raise UsageError(f"the program has no function{self} to print at this stage")
        return found

    def includes(self, name: str) -> bool:
        in_module = self._module in (None, name.partition(".")[0])
        return in_module and self._function in (None, name, name.rpartition(".")[2])


def _declarations(module: ModuleOp, chosen: _Choice) -> ModuleOp:
    from xdsl.dialects.builtin import ModuleOp

    from presk.dialects.presk.declarations import FunctionDefinitionOp, ModuleDefinitionOp

    if not chosen:
        return module
    named = (op for op in module.ops if isinstance(op, FunctionDefinitionOp | ModuleDefinitionOp))
    return ModuleOp(
        chosen.some([op.clone() for op in named if chosen.includes(op.header.data.name)])
    )


def _with_weights(compilation: Compilation, target: Target, stage: str) -> Compilation:
    """Weights fix dimensions, and the floats and layouts in which they are packed."""
    has_weights = target.weights_file is not None or target.model is not None
    if not has_weights or not (formals := compilation.signature.formals):
        return compilation
    dims = dict(compilation.options.dims)
    if target.weights_file is not None:
        from presk.io.values import is_tree
        from presk.io.weights import read_weights
        from presk.runtime.weights import Weights

        arrays, dims = read_weights(target.weights_file, formals[0].spec, dims)
        weights = Weights(arrays) if is_tree(formals[0].spec) else Weights({})
    elif stage in ("realize", "kernel", "llvm"):
        assert target.model is not None
        weights = target.model.weights(formals[0])
    else:
        return compilation
    formats = weights.formats(compilation.options.realize)
    return compilation.with_options(dims=tuple(dims.items()), weights=formats)


def _listing(stage: str, compilation: Compilation) -> str:
    if compilation.signature.kind == "initializer":
        raise UsageError(f"`{compilation.signature.entry}` only draws numbers, and has no {stage}")
    if stage == "step":
        batch = _batch_dims(compilation)
        compilation = compilation.with_options(dims=(*batch, *compilation.options.dims))
    if stage == "llvm":
        return compilation.llvm
    if stage == "core" and not compilation.options.inserted:
        return str(compilation.flat)
    return str(compilation.final(stage if stage in ("realize", "kernel") else "core"))


def _batch_dims(compilation: Compilation) -> list[tuple[str, int]]:
    """A step is derived from one sequence, so a batch that was left open is of 1."""
    axes = (axis for argument in compilation.signature.arguments for axis in argument.axes)
    return [(dim, 1) for name, length in axes if name == "batch" for dim in length.variables]
