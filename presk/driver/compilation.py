"""One program on its way to machine code. A stage is made when it is first asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from presk.driver.options import Options
from presk.numerics.certificates import other_bits
from presk.numerics.realization import parse_realization
from presk.support import plugins
from presk.support.diagnostics import Diagnostic, PreskError, UsageError

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.ir import Operation
    from xdsl.passes import ModulePass

    from presk.dialects.syntax import TextAttr
    from presk.frontend.program import Program
    from presk.passes.presk_to_core.entries import Lowered
    from presk.runtime.artifact import Artifact
    from presk.support.signature import Signature


class Compilation:
    """No stage changes an earlier one. `PRESK_VERIFY=1`, or a plug-in, has each pass verified."""

    def __init__(
        self, path: str | os.PathLike[str], options: Options | None = None, text: str | None = None
    ) -> None:
        self.path, self.options, self._text = os.fspath(path), options or Options(), text
        self.summary = ""
        """What `--opt` did, once Core is made."""

    def with_options(self, **changes: Any) -> Compilation:
        """Another compilation of the same program, which is not read and checked again."""
        from presk.driver.pipelines import entry_pass

        other = Compilation(self.path, replace(self.options, **changes), self._text)
        if other.options.consts == self.options.consts:
            other.program, other.presk = self.program, self.presk
            if "_lowered" in vars(self) and entry_pass(other.options) == entry_pass(self.options):
                other._lowered = self._lowered
        return other

    def each_function(self, wanted: Callable[[str], bool] | None = None) -> list[Compilation]:
        """One for each function that can be an entry: the main file's, or those `wanted`."""
        from presk.driver.pipelines import entry_pass

        compilations = []
        for lowered in entry_pass(self.options).lower_each(self.presk, wanted):
            compilations.append(one := self.with_options(entry=lowered[1].entry))
            one._lowered = _in_a_module([lowered])
        return compilations

    @cached_property
    def program(self) -> Program:
        """The checked source."""
        from presk.frontend import check_program

        return check_program(self.path, dict(self.options.consts), self._text)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        realization = parse_realization(self.options.realize)
        found = [*self.program.warnings, *other_bits(realization.certified, self.options.bit_flags)]
        if not realization.sites and not realization.functions and not realization.layout:
            return tuple(found)
        from presk.driver.sites import idle_layouts, idle_sites, idle_splits, unknown_names

        found += unknown_names(realization, self.presk)
        found += idle_layouts(realization, self.presk, self.options.opt)
        if realization.sites and self.options.entry is not None:
            found += idle_sites(realization, self._in_parts())
        if any(x.split for x in realization.layout.values()) and self.options.entry is not None:
            try:
                found += idle_splits(realization, self.flat, self.realize)
            except PreskError as fault:  # any other is for whoever needs that stage
                if any(each.code == "E7002" for each in fault.diagnostics):
                    raise
        return tuple(found)

    @plugins.blamed()
    def _in_parts(self) -> ModuleOp:
        from presk.driver.pipelines import parts_passes

        return after(parts_passes(self.options), self.flat.clone())

    @cached_property
    @plugins.blamed()
    def presk(self) -> ModuleOp:
        from presk.frontend.emit import emit_module

        return _verified(emit_module(self.program))

    @cached_property
    @plugins.blamed()
    def _lowered(self) -> tuple[ModuleOp, list[Signature]]:
        from presk.driver.pipelines import entry_pass

        return _in_a_module(entry_pass(self.options).lower(self.presk))

    @property
    def signature(self) -> Signature:
        if self.options.entry is None:
            raise UsageError("name an entry")
        return self._lowered[1][0]

    @property
    def flat(self) -> ModuleOp:
        """Core before any pass has touched it: a `grad` is still a `core.gradient`."""
        return self._lowered[0]

    @cached_property
    def core(self) -> ModuleOp:
        """What the reference interpreter runs. For `M.init`, which the host draws, it is empty."""
        core = self._stage("core", self.flat)
        if summary := core.attributes.get("core.optimized"):
            self.summary = cast("TextAttr", summary).data
            tell_summary(self.summary)
        return core

    @cached_property
    def realize(self) -> ModuleOp:
        if self.signature.kind == "initializer":
            raise UsageError(f"`{self.signature.entry}` only draws numbers, and has no kernels")
        return self._stage("realize", self.core)

    @cached_property
    def kernel(self) -> ModuleOp:
        return self._stage("kernel", self.realize)

    @cached_property
    def llvm(self) -> str:
        from presk.targets.llvm import emit_llvm

        parse_realization(self.options.realize).require_native()
        return emit_llvm(self.kernel)

    @cached_property
    @plugins.blamed()
    def artifact(self) -> Artifact:
        from presk.driver.executors import make_artifact

        if self.options.backend == "native":
            parse_realization(self.options.realize).require_native()
        artifact = make_artifact(self.kernel, self.options.backend)
        if parse_realization(self.options.realize).codes:
            artifact = replace(artifact, realize=self.options.realize)
        return replace(
            artifact, signature=self.signature.to_json(), launched=_launched(self.realize)
        )

    def final(self, stage: str) -> ModuleOp:
        """`core`, `realize` or `kernel`, for a caller that goes no further."""
        from presk.driver.pipelines import check_insertions

        check_insertions(self.options, stage)
        return getattr(self, stage)

    @plugins.blamed()
    def _stage(self, stage: str, previous: ModuleOp) -> ModuleOp:
        from presk.driver.pipelines import check_insertions, stage_passes

        check_insertions(self.options, "kernel")
        return after(stage_passes(stage, self.options), previous.clone())


def tell_summary(summary: str) -> None:
    if summary:
        import logging

        logging.getLogger("presk.opt").info(summary)


def _launched(owner: Operation) -> tuple[int, int]:
    from presk.dialects.core.structure import FoldOp
    from presk.dialects.realize import GroupOp

    if isinstance(owner, GroupOp):
        return 1, len(owner.nests)
    counts = [_launched(op) for region in owner.regions for op in region.ops]
    turns = owner.length.constant if isinstance(owner, FoldOp) else 1
    turns = 1 if turns is None else turns  # of a run-time length, one turn counts
    return turns * sum(groups for groups, _ in counts), turns * sum(nests for _, nests in counts)


def _in_a_module(lowered: list[Lowered]) -> tuple[ModuleOp, list[Signature]]:
    from xdsl.dialects.builtin import ModuleOp

    module = ModuleOp([function for function, _ in lowered if function is not None])
    return _verified(module), [signature for _, signature in lowered]


def after(passes: Iterable[ModulePass], module: ModuleOp) -> ModuleOp:
    from xdsl.context import Context

    for each in passes:
        each.apply(Context(), module)
        _verified(module)
    return module


def _verified(module: ModuleOp) -> ModuleOp:
    from presk.driver.pipelines import verifies

    if plugins.loaded() or verifies():
        module.verify()
    return module
