"""`--train`: the training run as a script. `train:K`: records of K steps to compare it with."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.export.pytorch import conformance
from presk.export.pytorch.subject import WEIGHTS, Subject, as_json
from presk.io.pskd.header import read_header
from presk.io.pskd.types import leaves_of
from presk.support import keys
from presk.support.diagnostics import UsageError, error
from presk.support.seeded import draw
from presk.support.shapes import solve
from presk.support.signature import NumberSpec, Signature, TensorSpec, leaves
from presk.targets.torch import scripts
from presk.targets.torch.code import listed, template
from presk.train.data import Pipeline, batch_axis, open_samples
from presk.train.step import Step

if TYPE_CHECKING:
    from presk.export.folder import Content

_RECORDS = {
    "expected": ("interp", "f64"),
    "native_f64": ("native", "f64"),
    "native_f32": ("native", "f32"),
}


class Run:
    def __init__(self, subject: Subject) -> None:
        if (fields := subject.block("training")) is None:
            raise UsageError("the program has no `training run` block")
        if "data" not in fields:
            raise UsageError("the `training run` has no `data`, which gives train.py its batches")
        self._subject, self._fields = subject, fields
        signature = subject.compilation(fields["objective"].name).signature
        _, second, *_ = formals = signature.formals
        self._has_key = isinstance(second.spec, TensorSpec) and second.spec.kind == "key"
        self._batch, *self._others = formals[1 + self._has_key :]
        self._header = header = read_header(fields["data"])
        if header.version > 2:
            message = f"{header.path} holds narrow floats that the exported reader does not know"
            raise error("E8001", message, help="store its reals in f64, f32 or bf16")
        header.check_length(leaves_of(header.type))
        self._samples = open_samples(header.path, self._batch, _no_text)
        self._pipeline = Pipeline(
            header.count, fields["batch"], *map(fields.get, ("shuffle", "take"))
        )
        if header.count < fields["batch"]:
            message = f"{header.path} has {header.count} samples, and a batch needs"
            raise error("E9003", f"{message} {fields['batch']}")
        self._dims = self._bind(signature)
        self._compilation = subject.compilation(signature.entry, dims=tuple(self._dims.items()))
        self._tree = self._compilation.signature.formals[0]
        subject.trees.append(self._tree)

    def _bind(self, signature: Signature) -> dict[str, int]:
        size, specs = self._fields["batch"], leaves(self._batch.spec)
        rows = [spec.axes[batch_axis(spec)][1] for spec in specs]
        dims = solve([(length, size) for length in rows], self._samples.dims)
        if any(length.substitute(dims).constant != size for length in rows):
            raise error("E7001", f"`{signature.entry}` takes no batch of {size}")
        dims |= self._subject.given_dims(d.name for d in signature.dims if d.name not in dims)
        signature.check_dims(dims)
        return dims

    def files(self) -> dict[str, Content]:
        subject, fields, dims = self._subject, self._fields, self._dims
        sources, specs = subject.sources, leaves(self._batch.spec)
        every, folder = fields.get("checkpoint", (0, None))
        optimizer = next(c for c in subject.program.main.configs if c.title == fields["optimizer"])
        if fields.get("take") is not None:
            subject.request.note("train.py does not apply `take`: each epoch reads all samples")
        settings = scripts.settings(
            DIMENSIONS=tuple(dims[name] for name in scripts.constructor_names(fields["model"])),
            LAYOUT=scripts.layout(self._tree.spec, sources.names),
            WEIGHTS=WEIGHTS if subject.has_weights else None,
            SAMPLE=[self._sample(spec) for spec in specs],
            BATCH=fields["batch"],
            BATCH_AXES=[batch_axis(spec) for spec in specs],
            SHUFFLE="shuffle" in fields,
            EPOCHS=fields["epochs"],
            CHECKPOINTS=folder and subject.beside_the_source(folder),
            CHECKPOINT_EVERY=every,
        )
        imports = (
            subject.model_import(fields["model"]),
            scripts.import_as(sources, fields["objective"], "objective"),
        )
        script = scripts.filled(
            "train.py",
            imports="\n".join(imports),
            settings=f"{settings}\n{scripts.optimizer_settings(optimizer.fields)}",
            optimizer=scripts.blocks(self._loss(), template("optimizer.py")),
        )
        return {"train.py": script, "data.psk.d": Path(self._header.path)}

    def _sample(self, spec: TensorSpec) -> tuple[int | str | None, tuple[int, ...]]:
        shape = list(spec.shape(self._dims))
        del shape[batch_axis(spec)]
        if spec.kind == "idx":
            return int(spec.bound.evaluate(self._dims)), tuple(shape)
        return "bool" if spec.kind == "mask" else None, tuple(shape)

    def _loss(self) -> str:
        interface = self._subject.sources.interfaces[self._fields["objective"]]
        arguments = ["parameters", *["None"] * self._has_key, "batch"]
        for formal in self._others:
            if not isinstance(formal.spec, NumberSpec):
                raise error("E8001", f"the objective's formal `{formal.name}` is no number")
            arguments.append(scripts.default_of(formal.spec))
        arguments += scripts.keywords(interface, self._dims, training="training")
        call = f"return objective({listed(arguments)})"
        return scripts.definition("loss_of(parameters, batch, training)", [call])

    def conformance_files(self, steps: int) -> dict[str, Content]:
        subject, tree = self._subject, self._tree
        if not self._pipeline.batches:
            raise error("E9003", "`take(n = 0)` leaves no batch to train on")
        if subject.has_weights:
            start = subject.weights(tree, self._dims)
        else:
            start = draw(tree.spec, keys.key(subject.request.flags["seed"]), self._dims)
        batches = [list(map(int, self._pipeline.at(t)[1])) for t in range(1, steps + 1)]
        documents = {"inputs": conformance.encoded_inputs((tree,), start), "batches": batches}
        for name, (backend, realize) in _RECORDS.items():
            documents[name] = self._trained(backend, realize, start, batches)
        test = conformance.test_file(
            subject, (tree,), tree.spec, "import train", "", template("test_training.py")
        )
        records = {f"conformance/{name}.json": as_json(each) for name, each in documents.items()}
        return {"test_conformance.py": test, **records}

    def _trained(
        self, backend: str, realize: str, start: dict[str, np.ndarray], batches: list[list[int]]
    ) -> Any:
        """Without dropout, whose masks PyTorch would draw otherwise."""
        options = replace(self._compilation.options, backend=backend, realize=realize)
        step = Step(self._compilation.path, options, drops=False)
        step.load(start)
        for t, numbers in enumerate(batches, 1):
            if not step.run(self._samples.read(numbers), keys.key(0), t, len(batches)).finite:
                raise error("E7001", f"step {t} has a loss or a gradient that is not finite")
        weights = [step.weights[leaf.name] for leaf in leaves(self._tree.spec)]
        return conformance.encoded(self._tree.spec, weights)


def _no_text(path: str) -> Any:
    raise error("E9002", f"{path} is no .psk.d file")
