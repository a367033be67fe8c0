"""The targets `c` and `llvm`: a folder that `make` turns into a program with the native bits."""

from __future__ import annotations

from presk.export import Request
from presk.export.c.code import CCode, Code, LlvmCode
from presk.export.folder import Files


def export_c(request: Request) -> Files:
    return _export(request, CCode(request.flags["chip"]))


def export_llvm(request: Request) -> Files:
    flags = request.flags
    return _export(request, LlvmCode(flags["chip"], flags["triple"], flags["cpu"]))


def _export(request: Request, code: Code) -> Files:
    if request.flags["serve"]:
        from presk.export.c.serving import ServingExport

        return ServingExport(request, code).files()
    from presk.export.c.entry import EntryExport

    return EntryExport(request, code).files()
