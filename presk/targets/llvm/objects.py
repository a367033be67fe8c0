"""Kernel to an object file for any machine that LLVM knows. Its caller supplies the threads."""

from __future__ import annotations

import re
import subprocess
import sys

import llvmlite.binding as llvm
from xdsl.dialects.builtin import ModuleOp

from presk.dialects.kernel.program import only_host
from presk.numerics.cpus import CPUS
from presk.runtime.jit import parsed
from presk.support.diagnostics import UsageError
from presk.targets.llvm.module import cpu_attributes, emit_functions

_LAUNCH = """
define internal void @presk_launch(ptr %team, ptr %kernel, ptr %words, i64 %tasks, i64 %n) #0 {
  %launch = load ptr, ptr %team
  call void %launch(ptr %team, ptr %kernel, ptr %words, i64 %tasks)
  ret void
}
"""
"""Calls the first member of a `psk_team`."""

_PROBE = """
define void @probe(ptr %a, ptr %b, ptr %c) {
  %x = load <64 x i8>, ptr %a
  %y = load <64 x i8>, ptr %b
  %sum = add <64 x i8> %x, %y
  store <64 x i8> %sum, ptr %a
  %wide.x = zext <64 x i8> %x to <64 x i32>
  %wide.y = sext <64 x i8> %y to <64 x i32>
  %products = mul <64 x i32> %wide.x, %wide.y
  %dot = call i32 @llvm.vector.reduce.add.v64i32(<64 x i32> %products)
  store i32 %dot, ptr %c
  ret void
}
"""
_ASSEMBLE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(cpu=sys.argv[2], reloc="pic")
machine.emit_object(llvm.parse_assembly(""))
print(machine.emit_assembly(llvm.parse_assembly(sys.stdin.read())))
"""


class ObjectFile:
    """Without a triple it is for this machine. `chip` is then the level that it was given."""

    def __init__(self, triple: str | None, cpu: str | None, chip: str | None) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self._triple, self._cpu, self.chip = triple or llvm.get_process_triple(), cpu, chip
        for flag, name in {"--triple": triple, "--cpu": cpu}.items():
            if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
                raise UsageError(f"{flag} takes one of LLVM's names; got `{name[:40]}`")
        try:
            target = llvm.Target.from_triple(self._triple)
        except RuntimeError:
            raise UsageError(f"LLVM has no target for the triple `{triple}`") from None
        if triple or cpu:
            self._choose_level(target.name == "x86-64")
        self._machine = target.create_target_machine(
            cpu=cpu or "", opt=2, reloc="pic", codemodel="small", abiname=self._abi()
        )
        if str(self._machine.target_data).startswith("E"):
            raise UsageError(f"`{triple}` is big-endian, and presk's files are little-endian")
        self._texts: list[str] = []

    def _abi(self) -> str:
        """LLVM's default for RISC-V passes no floats in registers, unlike that of Linux."""
        return "lp64d" if re.match("riscv64.*linux", self._triple) else ""

    def _choose_level(self, is_x86: bool) -> None:
        """By the instructions that LLVM selects. It ends its process on what it cannot compile."""
        command = [sys.executable, "-P", "-c", _ASSEMBLE, self._triple, self._cpu or ""]
        done = subprocess.run(command, input=_PROBE, capture_output=True, text=True)
        if done.returncode or "not a recognized processor" in done.stderr:
            what = f"the CPU `{self._cpu}` of " if self._cpu else ""
            raise UsageError(f"LLVM cannot compile for {what}`{self._triple}`")
        width = re.findall(r"vpaddb.*%([yz])mm", done.stdout) if is_x86 else []
        level = "avx512" if "z" in width else "avx2" if width else "portable"
        level += "-vnni" * (is_x86 and "vpdpbusd" in done.stdout)
        if self.chip is None:
            self.chip = level
        elif self.chip not in CPUS:
            raise UsageError(f"with --triple or --cpu, --chip is one of {', '.join(CPUS)}")
        elif (self._cpu or not is_x86) and not {*CPUS[self.chip].features} <= {
            *CPUS[level].features
        }:
            name = self._cpu or self._triple
            raise UsageError(f"`{name}` cannot run {self.chip} code; its level is {level}")

    def add(self, module: ModuleOp, symbol: str) -> None:
        """`symbol(team, table)` will run the module's entry."""
        attributes = cpu_attributes(CPUS[only_host(module).cpu.data])
        if self._cpu:
            attributes = re.sub(r' "target-cpu"="[^"]*"', "", attributes)
            attributes += f' "target-cpu"="{self._cpu}"'
        elif self._abi():
            attributes += ' "target-features"="+m,+a,+f,+d,+c"'
        self._texts.append(emit_functions(module, symbol, _LAUNCH, attributes))

    def finish(self) -> tuple[str, bytes]:
        """The IR, and the object file."""
        head = f'target triple = "{self._triple}"\n'
        head += f'target datalayout = "{self._machine.target_data}"\n'
        with parsed(*(head + text for text in self._texts)) as whole:
            return str(whole), self._machine.emit_object(whole)
