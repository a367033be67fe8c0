"""Kernel to LLVM IR, and that to an object file."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from presk.dialects.kernel.program import artifact_fields
from presk.runtime.artifact import Artifact
from presk.targets.llvm.module import emit_llvm

__all__ = ["compile_artifact", "emit_llvm"]


def compile_artifact(module: ModuleOp) -> Artifact:
    from presk.runtime.jit import parsed, target_machine

    with parsed(emit_llvm(module)) as functions:
        # Kernel is already shared, hoisted and vectorised: LLVM only selects and allocates.
        code = target_machine().emit_object(functions)
    return Artifact(code, *artifact_fields(module))
