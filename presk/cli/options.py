"""The flags that several commands share, as decorators for a click command."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from typing import Any

import click

from presk.support import plugins
from presk.support.decimals import natural
from presk.support.diagnostics import UsageError

Decorator = Callable[[Any], Any]

MAX_THREADS = 1024


def _pairs(flag: str, texts: tuple[str, ...], parse: Callable[[str], Any], kind: str) -> Any:
    pairs: dict[str, Any] = {}
    for text in texts:
        name, _, value = text.partition("=")
        number = parse(value.strip())
        if not name.strip() or number is None:
            raise UsageError(f"{flag} takes NAME=N, where N is {kind}; got `{text}`")
        pairs[name.strip()] = number
    return tuple(pairs.items())


def _number(text: str) -> int | float | None:
    if (whole := natural(text)) is not None:
        return whole
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and text.isascii() and "_" not in text else None


def _realization(_context: Any, _parameter: Any, value: str | None) -> str | None:
    if value is None:
        return None
    from presk.io.realizations import read_realization

    return read_realization(value)


def _backend(_context: Any, _parameter: Any, value: str | None) -> str | None:
    return "native" if value == "llvm" else value


entry = click.option("--entry", metavar="E", help="The function: f, M.f or 'M{8, 4}.f'.")
dims = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=N",
    callback=lambda _c, _p, texts: _pairs("--dim", texts, natural, "a natural number"),
    help="The value of a dimension. Repeats.",
)
consts = click.option(
    "--const",
    "consts",
    multiple=True,
    metavar="NAME=N",
    callback=lambda _c, _p, texts: _pairs("--const", texts, _number, "a number"),
    help="Replace a constant of the file or its imports. Repeats.",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**64 - 1),
    default=0,
    metavar="S",
    help="Fixes every random draw (default 0).",
)
bits = click.option(
    "--bits",
    type=click.IntRange(2, 1 << 20),
    metavar="B",
    help="Significand bits of the reference interpreter (default 256).",
)
backend = click.option(
    "--backend",
    type=click.Choice(["interp", "native", "llvm", "kernel"]),
    metavar="interp|kernel|native",
    callback=_backend,
    help="The exact reference, the kernels interpreted, or machine code.",
)
realize = click.option(
    "--realize",
    metavar="FORMAT|@FILE",
    callback=_realization,
    help="How reals are rounded: f64, f32, bf16, another float, or a realization's file.",
)
chip = click.option(
    "--chip", metavar="NAME", help="What to compile for: one of `presk chips` (default cpu)."
)
threads = click.option(
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    metavar="N",
    help="How many threads (default: PRESK_THREADS, or the number of cores).",
)
remat = click.option(
    "--remat",
    type=click.Choice(["store", "recompute"]),
    default="store",
    help="Keep or recompute the forward values that a gradient needs. The bits are the same.",
)
weights = click.option(
    "--weights", metavar="W", help="The entry's first argument: .psk.d, .safetensors or a model."
)
load = click.option(
    "--load",
    multiple=True,
    metavar="FILE.py",
    expose_value=False,
    callback=lambda _c, _p, paths: plugins.load_files(paths),
    help="Load a plug-in: its passes, ops and chips. Repeats.",
)
insert_pass = click.option(
    "--insert-pass",
    "inserted",
    multiple=True,
    metavar="after=PASS:NAME{options}",
    help="Run a further pass after (or before=) one of the compiler's. Repeats.",
)


def opt(command: Callable[..., Any]) -> Any:
    """`--opt` joins the command's inserted passes, and its summary goes to stderr."""

    @wraps(command)
    def with_opt(*arguments: Any, opt: bool, **flags: Any) -> Any:
        if not opt:
            return command(*arguments, **flags)
        from presk.cli.optimizing import inserting_opt, summaries_shown

        with summaries_shown():
            return command(*arguments, **inserting_opt(flags))

    help = "First rewrite into a cheaper form that is equal over ℝ. Bits may change."
    return click.option("--opt", is_flag=True, help=help)(with_opt)


def _profile(command: Callable[..., Any]) -> Any:
    """`opt` has read it by now, and a budget's solver takes it from the context."""

    @wraps(command)
    def without_profile(*arguments: Any, profile: str | None, **flags: Any) -> Any:
        from presk.driver.options import Options

        budgets = [x for name, x in flags.items() if name.startswith("budget") and x is not None]
        if profile is not None and not budgets and not Options(inserted=flags["inserted"]).opt:
            raise UsageError("--profile prices the choices of --opt or a budget; neither is given")
        return command(*arguments, **flags)

    help = "The machine that --opt or a budget chooses for, from presk bench --calibrate."
    return click.option("--profile", metavar="P.json", help=help)(without_profile)


def plan(command: Any) -> Any:
    """`--plan` reaches the command as its `realize`, a text that also has the layouts."""

    @wraps(command)
    def planned(*arguments: Any, plan: str | None = None, **flags: Any) -> Any:
        if plan is not None:
            from presk.io.plans import read_plan

            given = [name for name, x in flags.items() if x is not None]
            for name in (n for n in given if n == "realize" or n.startswith("budget")):
                flag = "--" + name.replace("_", "-")
                raise UsageError(f"a plan has its own realization; give --plan or {flag}")
            flags["realize"] = read_plan(plan)
        return command(*arguments, **flags)

    help = "A realization with layouts, from presk plan or autotune."
    return click.option("--plan", metavar="@FILE", help=help)(planned)


def only_with(mode: str, *flags: str) -> Decorator:
    """For the flags of another mode of the command."""
    return refusing(flags, f"goes with {mode}")


def handing_over(modes: Mapping[str, str]) -> type[click.Command]:
    """A command that gives way to another, `module:name`, if one of these flags is given."""

    class HandingOver(click.Command):
        others = modes

        def make_context(
            self,
            info_name: str | None,
            args: list[str],
            parent: click.Context | None = None,
            **extra: Any,
        ) -> click.Context:
            given = {argument.partition("=")[0] for argument in args}
            for module, _, name in (modes[flag].partition(":") for flag in modes if flag in given):
                other = getattr(importlib.import_module(module), name)
                return other.make_context(info_name, args, parent, **extra)
            return super().make_context(info_name, args, parent, **extra)

    return HandingOver


def refusing(flags: Sequence[str], why: str) -> Decorator:
    """Refuses each of `flags` by name, with or without a value."""

    def refuse(_context: Any, parameter: click.Parameter, value: str | None) -> None:
        if value is not None:
            raise UsageError(f"{parameter.opts[0]} {why}")

    def decorate(command: Any) -> Any:
        for flag in flags:
            command = click.option(
                flag, is_flag=False, flag_value="", hidden=True, expose_value=False,
                is_eager=True, callback=refuse,
            )(command)  # fmt: skip
        return command

    return decorate


def _all_of(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(decorators), command)


limits = _all_of(
    click.option(
        "--budget",
        type=float,
        metavar="ε",
        help="The error that you accept, relative to the largest element of the result.",
    ),
    click.option(
        "--budget-abs", type=float, metavar="ε", help="The error that you accept in any element."
    ),
    click.option(
        "--budget-kl",
        type=float,
        metavar="ε",
        help="The mean KL divergence of the logits that you accept, such as 0.01.",
    ),
    click.option(
        "--budget-top1",
        type=float,
        metavar="δ",
        help="The share of likeliest tokens or classes that may change.",
    ),
)
budgets = _all_of(
    limits,
    click.option(
        "--calibration",
        metavar="FILE",
        help="The data that a budget is measured on (default: a language model's own text).",
    ),
    click.option(
        "--minimize",
        type=click.Choice(["time", "bytes"]),
        help="What a budget should save (default time).",
    ),
)
optimizing = _all_of(opt, _profile)
planning = _all_of(opt, plan, _profile)
