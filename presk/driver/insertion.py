"""Passes that the user puts into the pipeline: `after=PASS:NAME{options}`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, VerifyException

from presk import universe
from presk.dialects.core.structure import FunctionOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.kernel.program import HostOp
from presk.support import plugins
from presk.support.diagnostics import UsageError
from presk.support.wording import did_you_mean

_INSERTION = re.compile(r"\s*(after|before)\s*=\s*([\w-]+)\s*:\s*(\S.*?)\s*", re.DOTALL)
# xDSL would want quotes around `M.f` and `B=4`.
_OPTION = re.compile(r'"(?:\\.|[^"\\])*"|(?<=[{\s])([\w-]+)=((?:[^\s"{}]|\{[\d,\s]*\})+)')
_PLAIN_VALUES = re.compile(r"(?:(?:[A-Za-z0-9_-]+|[-+]?\d+\.\d*(?:[eE][-+]?\d+)?)(?:,|$))+")


def _with_quotes(pipeline: str) -> str:
    def quote(option: re.Match[str]) -> str:
        if option[1] is None or _PLAIN_VALUES.fullmatch(option[2]):
            return option[0]
        return f'{option[1]}="{option[2]}"'

    return _OPTION.sub(quote, pipeline)


def xdsl_table(table: str) -> dict[str, Callable[[], Any]]:
    """`all_passes`, `all_dialects`, `all_targets` or `all_frontends`, with the loaded plug-ins'."""
    from xdsl.universe import XDSL_UNIVERSE

    places = {"all_passes": universe.PASSES, "all_dialects": universe.DIALECTS}.get(table, {})
    found = {name: partial(universe.resolve, place) for name, place in places.items()}
    foreign = {
        name: partial(_made, plugin, name, make)
        for plugin in plugins.loaded()
        for name, make in getattr(plugin.universe, table).items()
    }
    return found | foreign | getattr(XDSL_UNIVERSE, table)


def _made(plugin: plugins.Plugin, name: str, make: Callable[[], Any]) -> Any:
    if isinstance(make, type):
        raise plugins.PluginError(
            f"the plug-in `{plugin.name}` must list `{name}` as `lambda: {make.__name__}`"
        )
    with plugins.guard(f"the plug-in `{plugin.name}` cannot give `{name}`", plugin.package):
        return make()


def full_context() -> Context:
    context = Context()
    for name, make in xdsl_table("all_dialects").items():
        context.register_dialect(name, make)
    return context


def make_passes(pipeline: str) -> list[ModulePass]:
    """The passes that `pipeline` names. Those of plug-ins are guarded."""
    try:
        specs = list(parse_pipeline(_with_quotes(pipeline)))
    except ArgSpecParseError as failure:
        raise UsageError(str(failure).rstrip()) from None
    table, passes = xdsl_table("all_passes"), []
    for spec in specs:
        if spec.name not in table:
            advice = did_you_mean(spec.name, table) or "install its plug-in, or --load it"
            raise UsageError(f"neither presk nor a plug-in has a pass `{spec.name}`; {advice}")
        kind, plugin = table[spec.name](), plugins.owner("all_passes", spec.name)
        with plugins.guard(f"{_title(spec.name)} cannot be set up", plugin and plugin.package):
            if not (isinstance(kind, type) and issubclass(kind, ModulePass)):
                raise UsageError("it is no subclass of `ModulePass`")
            try:
                made = kind.from_spec(spec)
            except ValueError as failure:
                raise UsageError(str(failure).rstrip()) from None
        passes.append(made if plugin is None else GuardedPass(made))
    return passes


def _title(name: str) -> str:
    plugin = plugins.owner("all_passes", name)
    return f"the pass `{name}`" + ("" if plugin is None else f" of the plug-in `{plugin.name}`")


@dataclass(frozen=True)
class GuardedPass(ModulePass):
    """`inner`, answering for its own failures and for the IR that it leaves."""

    inner: ModulePass
    inserted: bool = False
    """Then it must also keep the entry's arguments and results, which its caller relies on."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.inner.name)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        title, plugin = _title(self.name), plugins.owner("all_passes", self.name)
        before = _interface(op) if self.inserted else None
        with plugins.guard(f"{title} failed", plugin and plugin.package):
            self.inner.apply(full_context() if self.inserted else ctx, op)
        try:
            op.verify()
            if self.inserted:
                _verify_order(op.body.block, set())
                if _interface(op) != before:
                    raise VerifyException("the entry's arguments or results have changed")
        except Exception as failure:
            expected = isinstance(failure, DiagnosticException)
            cause = f"{failure}{marked_op(failure)}" if expected else plugins.cause_of(failure)
            raise plugins.PluginError(f"{title} left IR that is not valid: {cause}") from None


def marked_op(failure: BaseException) -> str:
    """The op at fault, out of the whole module that xDSL attaches to its exception."""
    lines = "\n".join(getattr(failure, "__notes__", ())).splitlines()
    marks = (n for n, line in enumerate(lines) if line.lstrip().startswith("^^^"))
    return next((f"\n  in {lines[n - 1].strip()}" for n in marks), "")


def _verify_order(block: Block, defined: set[SSAValue]) -> None:
    """xDSL's verifier accepts a use before its definition."""
    own: list[SSAValue] = list(block.args)
    defined.update(own)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise VerifyException(f"a {op.name} reads a value that is not defined before it")
        for inner in (inner for region in op.regions for inner in region.blocks):
            _verify_order(inner, defined)
        own += op.results
        defined.update(op.results)
    defined.difference_update(own)


def _interface(module: ModuleOp) -> list[Any]:
    found: list[Any] = []
    for op in module.ops:
        if isinstance(op, FunctionOp):
            sides = (map(tensor_of, side) for side in (op.block.args, yielded(op.block)))
            found += [op.interface, *([(t.kind, t.lengths, t.bound) for t in s] for s in sides)]
        elif isinstance(op, HostOp):
            buffers = (each.buffer.data for each in op.buffers)
            outer = [(b.role, b.name, b.kind, b.shape) for b in buffers if b.role != "temporary"]
            found.append(outer)
    return found


@dataclass(frozen=True)
class Insertion:
    text: str
    side: str
    anchor: str
    pipeline: str

    @staticmethod
    def parse(text: str) -> Insertion:
        if (match := _INSERTION.fullmatch(text)) is None:
            form = "`after=PASS:NAME{options}`, or the same with `before=`"
            raise UsageError(f"a pass is inserted as {form}; got `{text}`")
        return Insertion(text, *match.groups())

    def passes(self) -> list[ModulePass]:
        plugins.load_installed()
        made = make_passes(self.pipeline)
        return [GuardedPass(p.inner if isinstance(p, GuardedPass) else p, True) for p in made]


def weave(
    passes: Iterable[ModulePass], insertions: Sequence[Insertion], earlier: Iterable[str]
) -> list[ModulePass]:
    """Each insertion stands at the first run of its anchor, which may be among `earlier`."""
    woven, seen = list[ModulePass](), set(earlier)
    for each in passes:
        here = [i for i in insertions if i.anchor == each.name and each.name not in seen]
        seen.add(each.name)
        woven += [p for insertion in here if insertion.side == "before" for p in insertion.passes()]
        woven.append(each)
        woven += [p for insertion in here if insertion.side == "after" for p in insertion.passes()]
    return woven
