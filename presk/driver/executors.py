"""The two executors of Kernel: `native` is machine code, and `kernel` its interpreter."""

from __future__ import annotations

from typing import TYPE_CHECKING

from presk.runtime.artifact import Artifact

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from presk.runtime.executable import Executable


def make_artifact(module: ModuleOp, backend: str = "native") -> Artifact:
    from presk.dialects.kernel.program import artifact_fields

    if backend == "kernel":
        from presk.interp.kernel import translate

        return Artifact(translate(module).encode(), *artifact_fields(module), backend=backend)
    from presk.targets.llvm import compile_artifact

    return compile_artifact(module)


def load(artifact: Artifact, threads: int | None = None) -> Executable:
    if artifact.backend == "kernel":
        from presk.interp.kernel import InterpretedExecutable

        return InterpretedExecutable(artifact, threads)
    from presk.runtime.executable import Executable

    return Executable(artifact, threads)
