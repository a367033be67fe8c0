"""Kernel to LLVM IR, and that to an object file."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from presk.dialects.kernel.program import artifact_fields
from presk.runtime.artifact import Artifact
from presk.targets.llvm.module import emit_llvm

__all__ = ["compile_artifact", "emit_llvm"]


def compile_artifact(module: ModuleOp) -> Artifact:
    import llvmlite.binding as llvm

    from presk.runtime.jit import LLVM_LOCK, target_machine

    text = emit_llvm(module)
    with LLVM_LOCK:
        # Kernel is already shared, hoisted and vectorised: LLVM only selects and allocates.
        code = target_machine().emit_object(llvm.parse_assembly(text, llvm.create_context()))
    return Artifact(code, *artifact_fields(module))
