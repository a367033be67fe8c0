"""The machine code of each kernel, against the lines of its text.

The kernels are compiled once more with a line table, which changes no instruction.
"""

from __future__ import annotations

import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.kernel.program import FunctionOp, only_host
from presk.numerics.cpus import CPUS, Cpu
from presk.runtime.jit import parsed, target_machine
from presk.targets.llvm.function import FunctionWriter, kernel_symbol
from presk.targets.llvm.module import cpu_attributes

_UNIT = [
    "distinct !DICompileUnit(language: DW_LANG_C, file: !1, emissionKind: LineTablesOnly)",
    '!DIFile(filename: "kernel", directory: "")',
    '!{i32 2, !"Debug Info Version", i32 3}',
    '!{i32 2, !"Dwarf Version", i32 4}',
    "!DISubroutineType(types: !{})",
]
_SYMBOL = "kernel."
_LABEL = re.compile(r'"?_?kernel\.(\w+)"?:')


class _Located(FunctionWriter):
    """Each op prints on one line, and a loop's closing brace on another."""

    def __init__(self, declarations: set[str], cpu: Cpu, nodes: list[str]) -> None:
        super().__init__(declarations, cpu)
        self._nodes, self._scope, self._line = nodes, len(nodes), 1
        nodes.append('distinct !DISubprogram(name: "k", file: !1, line: 1, type: !4, unit: !0)')

    def _function(self, head: str, table: Sequence[SSAValue], body: Block) -> str:
        return (
            super()._function(head, table, body).replace(" #0 {", f" #0 !dbg !{self._scope} {{", 1)
        )

    def _op(self, op: Operation) -> None:
        self._line += 1
        first, mark = len(self._lines), f", !dbg !{len(self._nodes)}"
        self._nodes.append(f"!DILocation(line: {self._line}, scope: !{self._scope})")
        super()._op(op)
        self._line += len(op.regions)
        self._lines[first:] = [
            line + mark if line.startswith(" ") and ", !dbg" not in line else line
            for line in self._lines[first:]
        ]


def _located(module: ModuleOp) -> str:
    cpu, declarations, nodes = CPUS[only_host(module).cpu.data], set[str](), list(_UNIT)
    parts = []
    for kernel in (op for op in module.ops if isinstance(op, FunctionOp)):
        head = f"void {kernel_symbol(kernel.kernel.data)}(ptr %table, i64 %task, i64 %worker)"
        parts.append(_Located(declarations, cpu, nodes).kernel(head, kernel))
    parts += [*sorted(declarations), f"attributes #0 = {{ {cpu_attributes(cpu)} }}"]
    parts += ["!llvm.dbg.cu = !{!0}", "!llvm.module.flags = !{!2, !3}"]
    return "\n".join([*parts, *(f"!{n} = {node}" for n, node in enumerate(nodes))])


def _assembly(text: str) -> dict[str, list[list[Any]]]:
    """For each kernel, runs of instructions: their line, and their text."""
    found: dict[str, list[list[Any]]] = {}
    runs, number = None, 1
    for line in text.splitlines():
        if label := _LABEL.match(line):
            runs, number = found.setdefault(label[1], []), 1
        elif "Lfunc_end" in line:
            runs = None
        elif line.startswith("\t.loc\t"):
            number = int(line.split()[2]) or number
        elif runs is not None and re.match(r"\t\w|\t\{|\.?LBB", line):
            if not runs or runs[-1][0] != number:
                runs.append([number])
            runs[-1].append(" ".join(line.split()))
    return {name: [[line, "\n".join(own)] for line, *own in runs] for name, runs in found.items()}


def elf_kernels(code: bytes) -> dict[str, tuple[int, bytes]]:
    """Where each starts in the object's text, and its bytes."""
    from elftools.elf.elffile import ELFFile

    file: Any = ELFFile(io.BytesIO(code))
    text, found = file.get_section_by_name(".text").data(), {}
    for symbol in file.get_section_by_name(".symtab").iter_symbols():
        if symbol.name.startswith(_SYMBOL):
            start = symbol["st_value"]
            found[symbol.name.removeprefix(_SYMBOL)] = (
                start,
                text[start : start + symbol["st_size"]],
            )
    return found


def _from_elf(code: bytes) -> dict[str, dict[str, Any]]:
    from elftools.elf.elffile import ELFFile

    file: Any = ELFFile(io.BytesIO(code))
    dwarf, symbols = file.get_dwarf_info(), file.get_section_by_name(".symtab")
    programs = map(dwarf.line_program_for_CU, dwarf.iter_CUs())
    states = (entry.state for program in programs for entry in program.get_entries())
    lines = {s.address: s.line for s in states if s and s.line and not s.end_sequence}
    section = file.get_section_by_name(".rela.text")
    relocations = (
        {x["r_offset"]: x["r_info_sym"] for x in section.iter_relocations()} if section else {}
    )
    names = {number: symbols.get_symbol(number).name for number in set(relocations.values())}
    addresses, found = sorted(lines), {}
    for name, (start, own) in elf_kernels(code).items():
        end, ranges = start + len(own), [[0, len(own), 1]]
        for address in addresses[bisect_right(addresses, start) : bisect_left(addresses, end)]:
            if lines[address] != ranges[-1][2]:
                ranges[-1][1] = address - start
                ranges.append([address - start, len(own), lines[address]])
        relocs = [[at - start, names[n]] for at, n in relocations.items() if start <= at < end]
        found[name] = {"bytes": len(own), "hex": own.hex(), "relocs": relocs, "ranges": ranges}
    return found


def machine_code(module: ModuleOp) -> dict[str, dict[str, Any]]:
    """`disasm` by kernel; where objects are ELF, also `bytes`, `hex`, `relocs` and `ranges`."""
    if not any(isinstance(op, FunctionOp) for op in module.ops):
        return {}
    text = _located(module)
    with parsed(text) as kernels:
        assembly = target_machine().emit_assembly(kernels)
    with parsed(text) as kernels:
        code = target_machine().emit_object(kernels)
    placed = _from_elf(code) if code.startswith(b"\x7fELF") else {}
    return {
        name: {"disasm": runs, **placed.get(name, {})} for name, runs in _assembly(assembly).items()
    }
