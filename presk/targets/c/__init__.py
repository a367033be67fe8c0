"""Kernel to C11, with the bits of the machine code."""

from __future__ import annotations

import re
from importlib.resources import files

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from presk.dialects.kernel.program import FunctionOp, HostOp, only_host
from presk.dialects.kernel.types import type_of
from presk.numerics.buffers import Buffer
from presk.numerics.cpus import CPUS
from presk.targets.c.function import FunctionWriter
from presk.targets.c.lines import wrapped
from presk.targets.c.names import Names, comment, identifier
from presk.targets.c.vectors import Vectors

__all__ = ["Printer", "emit_c", "runtime_file"]

_PREFIXES = {"parameter": "w", "input": "in", "result": "out", "temporary": "t"}


def runtime_file(name: str) -> str:
    return files("presk.targets.c").joinpath("runtime", name).read_text("utf-8")


class Printer:
    """Gathers the kernels of some host functions. Equal kernels are printed once."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._vectors, self._names = prefix, Vectors(), Names()
        self._kernels: dict[str, str] = {}
        self.functions: dict[str, tuple[str, str]] = {}
        """The C name and body of each kernel of the last host function."""
        self.probe = f"{prefix}_fuses"
        """A function that tells whether the kernels were compiled with contraction."""

    def host(self, module: ModuleOp, head: str) -> str:
        """The function `head(team, table)`. The table has its dimensions, then its buffers."""
        host, symbols = only_host(module), dict[str, str]()
        cpu = CPUS[host.cpu.data]
        self._vectors.register_bytes = cpu.vector_bytes
        for kernel in (op for op in module.ops if isinstance(op, FunctionOp)):
            table: dict[SSAValue, str] = {
                value: f"{'a' if type_of(value).format == 'ptr' else 'd'}{n}"
                for n, value in enumerate(kernel.block.args[2:])
            }
            writer = FunctionWriter(self._vectors, cpu, {})
            body = writer.body(kernel.block, ("arguments", "task", "worker"), table)
            if body not in self._kernels:
                self._kernels[body] = f"{self._prefix}_{self._names.new(kernel.kernel.data)}"
            symbols[kernel.kernel.data] = self._kernels[body]
            self.functions[kernel.kernel.data] = self._kernels[body], body
        writer = FunctionWriter(self._vectors, cpu, symbols)
        body = writer.body(host.block, ("table", "team"), _host_names(host))
        return f"{head}(psk_team *team, const psk_word *table) {{\n{body}}}\n"

    def declarations(self) -> str:
        kernels = wrapped(f"psk_kernel {', '.join(self._kernels.values())};\n")
        return f"int {self.probe}(void);\n" + kernels * bool(self._kernels)

    def kernels(self) -> str:
        head = "(const psk_word *arguments, i64 task, i64 worker)"
        return "\n".join(
            [
                '#include "presk_vector.h"\n',
                self.declarations(),
                "".join(f"{line}\n" for line in self._vectors.definitions),
                f"int {self.probe}(void) {{ return psk_fuses(); }}\n",
                *(f"void {name}{head} {{\n{body}}}\n" for body, name in self._kernels.items()),
            ]
        )


def _host_names(host: HostOp) -> dict[SSAValue, str]:
    def spelling(buffer: Buffer) -> str:
        prefix = _PREFIXES.get(buffer.role, buffer.role)
        return f"{prefix}_{buffer.name}" if buffer.name and buffer.role != "check" else prefix

    names = Names()
    dims = {op.result: names.new(f"dim_{op.dim.data}") for op in host.dims}
    return {**dims, **{op.result: names.new(spelling(op.buffer.data)) for op in host.buffers}}


def emit_c(module: ModuleOp) -> str:
    """One file, in which `presk_run(team, table)` runs the entry; `psk_call` gives it a team."""
    host = only_host(module)
    printer = Printer(f"psk_{identifier(host.entry.data)}")
    function = printer.host(module, "void presk_run")
    slots = [f"dimension {op.dim.data}" for op in host.dims] + [
        f"{b.role} {b.name} {b.format}[{', '.join(map(str, b.shape))}]"
        for b in (op.buffer.data for op in host.buffers)
    ]
    table = "".join(f"{comment(f'table[{n}]: {slot}')}\n" for n, slot in enumerate(slots))
    return _with_headers(f"{printer.kernels()}\n{table}{function}")


def _with_headers(text: str) -> str:
    included = re.compile(r'(?m)^#include "(presk_\w+\.h)"\n')
    return included.sub(lambda line: _with_headers(runtime_file(line[1])), text)
