"""The LLVM module of a Kernel program: its kernels, its host function and the thread pool."""

from __future__ import annotations

import platform
import re
from importlib.resources import files

from xdsl.dialects.builtin import ModuleOp

from presk.dialects.kernel.program import FunctionOp, only_host
from presk.numerics.cpus import CPUS, Cpu
from presk.targets.llvm.function import FunctionWriter, kernel_symbol


def cpu_attributes(cpu: Cpu) -> str:
    if not cpu.features:
        return "nounwind"
    wide = "avx512f" in cpu.features
    features = ",".join(f"+{feature}" for feature in cpu.features)
    return (
        f'nounwind "target-cpu"="x86-64-v{4 if wide else 3}" "target-features"="{features}" '
        f'"prefer-vector-width"="{512 if wide else 256}"'
    )


def _pool() -> str:
    folder = files("presk.targets.llvm")
    text = "\n".join(folder.joinpath(name).read_text("utf-8") for name in ("pool.ll", "arrays.ll"))
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return re.sub(r".*@llvm\.x86\.sse2\.pause.*\n", "", text)
    return text


def emit_llvm(module: ModuleOp) -> str:
    """`presk_run(pool, table)` runs the entry. The table holds its dimensions, then its buffers."""
    cpu = CPUS[only_host(module).cpu.data]
    return emit_functions(module, "presk_run", _pool(), cpu_attributes(cpu))


def emit_functions(module: ModuleOp, symbol: str, launcher: str, attributes: str) -> str:
    """The host function is `symbol`, and `launcher` defines the `presk_launch` that it calls."""
    host, declarations = only_host(module), set[str]()
    cpu, parts = CPUS[host.cpu.data], []
    for kernel in (op for op in module.ops if isinstance(op, FunctionOp)):
        head = (
            f"internal void {kernel_symbol(kernel.kernel.data)}(ptr %table, i64 %task, i64 %worker)"
        )
        parts.append(FunctionWriter(declarations, cpu).kernel(head, kernel))
    parts.append(
        FunctionWriter(declarations, cpu).host(f"void @{symbol}(ptr %pool, ptr %table)", host)
    )
    group = f"attributes #0 = {{ {attributes} }}\n"
    return "\n".join([*parts, launcher, *sorted(declarations), group])
