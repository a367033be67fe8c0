"""What the parts of a PyTorch export share: the checked program, its Python form, its weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.frontend.program import Function, Module
from presk.io.pskd.codes import format_of
from presk.io.pskd.header import header_bytes
from presk.io.values import is_tree
from presk.support.diagnostics import UsageError, error
from presk.support.render import print_diagnostics
from presk.support.signature import Formal, Signature, TreeSpec, leaves
from presk.targets.torch import scripts
from presk.targets.torch.files import Sources, Style

if TYPE_CHECKING:
    from presk.export import Request
    from presk.export.folder import Content

WEIGHTS = "weights.psk.d"


class Subject:
    def __init__(
        self, request: Request, greedy: Callable[[Subject], Function | None] | None
    ) -> None:
        self.request, self.target, flags = request, request.target, request.flags
        self.dims: dict[str, int] = dict(flags["dims"])
        self._used_dims = set[str]()
        self._options = Options(consts=self.target.consts, remat=flags["remat"], realize="f64")
        self._compilation = Compilation(self.target.path, self._options)
        self.program = self._compilation.program
        print_diagnostics(self.program.warnings)
        style = Style(flags["shapes"] == "check", flags["stack"] == "unroll")
        self.sources = Sources(self.program, style, greedy(self) if greedy else None)
        self.trees: list[Formal] = []
        """The parameter trees that the scripts load. `--weights` fills the first."""

    def compilation(self, entry: str, **changes: Any) -> Compilation:
        return self._compilation.with_options(entry=entry, **changes)

    def given_dims(self, names: Iterable[str]) -> dict[str, int]:
        """Those of `--dim` among `names`."""
        given = {name: self.dims[name] for name in names if name in self.dims}
        self._used_dims |= given.keys()
        return given

    def note_unused_dims(self) -> None:
        for name in self.dims.keys() - self._used_dims:
            self.request.note(f"--dim {name} is not used: the code reads it from its arguments")

    def block(self, kind: str) -> dict[str, Any] | None:
        """The fields of the first configuration block of that kind."""
        return next((c.fields for c in self.program.main.configs if c.kind == kind), None)

    def function(self, signature: Signature) -> Function:
        """The main file's, else a direct import's, as for `--entry`."""
        owner, _, name = signature.entry.rpartition(".")
        wanted = f"{owner.partition('{')[0]}.{name}" if owner else name
        main = self.program.main
        imported = [file for file in self.program.files if file in main.imports.values()]
        functions = (f for file in (main, *imported) for f in file.all_functions())
        return next(function for function in functions if function.name == wanted)

    def model_import(self, module: Module) -> str:
        return scripts.import_as(self.sources, module, "Model")

    @property
    def has_weights(self) -> bool:
        return self.target.model is not None or self.target.weights_file is not None

    def weights(self, formal: Formal, dims: dict[str, int]) -> dict[str, np.ndarray]:
        if self.target.weights_file is None:
            return self.target.weights(formal).arrays()
        from presk.io.weights import read_weights

        return read_weights(self.target.weights_file, formal.spec, dims)[0]

    def weights_file(self) -> Content:
        if not self.trees and self.target.entry:
            self.trees += self.compilation(self.target.entry).signature.formals[:1]
        if not self.trees:
            raise UsageError("--weights needs --serve, --train or --conformance-entry")
        if not is_tree((formal := self.trees[0]).spec):
            raise error("E7001", f"--weights must fill a parameter tree, not `{formal.name}`")
        arrays = self.weights(formal, self.dims)
        ordered = [arrays[leaf.name] for leaf in leaves(formal.spec)]
        name = formal.spec.module if isinstance(formal.spec, TreeSpec) else ""

        def write(file: BinaryIO) -> None:
            formats = [format_of(array.dtype) for array in ordered]
            file.write(header_bytes(f"params {name or 'Model'}", 1, formats))
            for array in ordered:
                file.write(np.ascontiguousarray(array).reshape(-1).data)

        return write

    def beside_the_source(self, path: str) -> str:
        """A path of a block as it was written, to be taken relative to a script instead."""
        folder = Path(self.program.main.path).parent
        return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path


def as_json(document: Any) -> str:
    return json.dumps(document, sort_keys=True, ensure_ascii=False) + "\n"
