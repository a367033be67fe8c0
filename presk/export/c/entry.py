"""One entry at fixed dimensions, with a `main` that runs it on files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from presk.api.entry import Program
from presk.api.trees import python_value
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.export import Request
from presk.export.c.calls import TYPES, Call, arena_macros, function, refusal
from presk.export.c.code import Code
from presk.export.c.project import project, realization_name
from presk.export.c.tensors import Leaf, PackedFile, at, leaf_table
from presk.export.folder import Content
from presk.io.pskd.header import read_header
from presk.io.results import write_result
from presk.io.values import atoms, is_tree, paths
from presk.models.supplied import first_argument, supply
from presk.numerics.buffers import SCALES, Buffer
from presk.numerics.formats import GUARDED
from presk.numerics.realization import GroupedQuantizer, parse_realization
from presk.runtime.executable import CheckFailed
from presk.runtime.threads import default_threads
from presk.runtime.weights import Weights
from presk.serve.source import Settings
from presk.support.diagnostics import UsageError, error
from presk.support.seeded import Values, draw_inputs
from presk.support.shapes import describe
from presk.support.signature import NumberSpec, Spec, TensorSpec, TupleSpec, leaves
from presk.targets.c import runtime_file
from presk.targets.c.names import Names, comment, real, string
from presk.tune.budget import budget_of


class EntryExport:
    def __init__(self, request: Request, code: Code) -> None:
        self._request, self._code, flags, target = request, code, request.flags, request.target
        if (entry := flags["entry"] or target.entry) is None:
            raise UsageError("name a function with --entry, or give --serve")
        if flags["tokenizer"] is not None:
            raise UsageError("--tokenizer is for --serve")
        self._options = Options(
            entry,
            flags["dims"],
            consts=target.consts,
            remat=flags["remat"],
            realize=flags["realize"] or "f32",
            unroll=flags["straight_line"],
            inserted=flags["inserted"],
            chip=code.chip or "cpu",
        )
        compilation = Compilation(target.path, self._options)
        self._signature = compilation.signature
        request.warn(compilation.warnings)
        self._refuse_result()
        self._values: Values = {}
        self._dims: dict[str, int] = {}
        self._weights: Weights | None = None
        self._read_arguments()
        weights = self._weights or first_argument(self._signature, self._values)
        request.warn(weights.uncertified(self._options.realize))
        self._options = replace(self._options, realize=self._solved())
        self._choose_packed()
        formats = self._weights.formats(self._options.realize) if self._weights else ()
        code.begin(self._signature.entry)
        given = tuple(a.name for a in self._signature.arguments if a.name not in dict(formats))
        changes = {"realize": self._options.realize, "weights": formats, "row_major": given}
        self._call = Call(code, compilation.with_options(**changes))
        self._call.place([self._dims])
        buffers = self._call.artifact.with_role("parameter", "input")
        self._buffers = {buffer.name: at(buffer, self._dims) for buffer in buffers}
        formals = [formal.spec for formal in self._signature.formals]
        has_weights = self._weights is not None or any(map(is_tree, formals[:1]))
        self._first = formals[0] if has_weights else TupleSpec(())
        others = [leaf for spec in formals[has_weights:] for leaf in leaves(spec)]
        self._inputs = [leaf for leaf in others if leaf.kind != "key"]
        names, ours = Names(["weights"] * (self._weights is not None)), formals[bool(formats) :]
        self._atoms = [
            atom for spec in ours for atom in atoms(spec) if atom.kind in (*_KINDS, "f64")
        ]
        self._fields = {atom.name: names.new(atom.name) for atom in self._atoms}

    def _refuse_result(self) -> None:
        entry = self._signature.entry
        if self._signature.kind == "initializer":
            advice = f"save what it draws with `presk run --entry {entry} -o W.psk.d`"
            raise error("E8004", f"`{entry}` only draws numbers, and has no kernels", help=advice)
        if any(isinstance(atom, NumberSpec) for atom in atoms(self._signature.result)):
            message = f"the result of `{entry}` holds a hyperparameter, and C returns only tensors"
            raise error("E8008", message, help="make it a real with `real(…)`")

    def _read_arguments(self) -> None:
        """As `presk run` finds them: in `--weights`, and else from the seed."""
        signature = self._signature
        supplied = supply(self._request.target, signature, {})
        self._weights, self._dims = supplied.weights, supplied.dims
        for name in (name for name in signature.run_time_dims if name not in self._dims):
            message = f"the dimension `{name}` of `{signature.entry}` has no value"
            raise error("E8003", message, help=f"an export fixes it: give --dim {name}=N")
        signature.check_dims(self._dims)
        drawn = draw_inputs(signature, self._request.flags["seed"], self._dims, supplied.names)
        self._values = supplied.values | drawn

    def _solved(self) -> str:
        request, options = self._request, self._options
        if (budget := budget_of(request.flags)) is None or request.solve is None:
            return options.realize
        from presk.tune.subjects import subject_of

        settings = Settings(
            options.entry,
            chip=self._code.native_chip or "cpu",
            threads=request.flags["threads"],
            inserted=options.inserted,
        )
        seed, data = request.flags["seed"], budget.calibration
        subject = subject_of(request.target, settings, seed=seed, data=data, options=options)
        return request.solve(subject, budget)

    def _choose_packed(self) -> None:
        """Only presk can make grouped or calibrated codes, so such weights are shipped packed."""
        realization, formals = parse_realization(self._options.realize), self._signature.formals
        first = atoms(formals[0].spec) if formals else []
        grouped = [
            spec.name
            for spec in self._signature.arguments
            if spec.kind == "real" and isinstance(realization.at_rest(spec.name), GroupedQuantizer)
        ]
        if not grouped and not realization.codes:
            return
        reals = {atom.name for atom in first if atom.kind == "real"}
        if len(reals) < len(first) or not reals.issuperset(grouped):
            message = "grouped integer weights must be in the first argument, with reals only"
            raise error("E8007", message, help="quantize the others by rows, without a `group`")
        self._weights = self._weights or Weights({a.name: self._values[a.name] for a in first})

    # The interface

    @property
    def _can_fail(self) -> bool:
        has_indices = any(atom.kind == "idx" for atom in self._atoms)
        realization = parse_realization(self._options.realize)
        named = realization.storage, realization.functions, realization.params
        stored = realization.default, *(format for each in named for format in each.values())
        may_overflow = any(format in GUARDED for format in stored)
        return has_indices or may_overflow or bool(self._call.artifact.with_role("check"))

    def _member(self, atom: TensorSpec | NumberSpec) -> str:
        field = self._fields[atom.name]
        if isinstance(atom, NumberSpec) or atom.kind == "key":
            return f"{'presk_key' if atom.kind == 'key' else 'double'} {field};"
        buffer, note = self._buffers[atom.name], describe(atom, self._dims)
        if buffer.role == "parameter":
            note += f", as {buffer.values or buffer.format}"
        kind = f"const {TYPES[buffer.format]} *"
        if atom.name + SCALES in self._buffers:
            kind = "presk_q4 " if buffer.has_nibbles else "presk_q8 "
        return f"{kind}{field}; {comment(f'{atom.name} : {note}')}"

    def _results(self) -> Iterator[tuple[str, TensorSpec, Buffer, str]]:
        """Each one's field, type, buffer and address."""
        names, result = Names(), self._signature.result
        found = paths(result, "" if is_tree(result) else "result")
        for (path, spec), (buffer, address) in zip(found, self._call.results, strict=True):
            assert isinstance(spec, TensorSpec)
            yield names.new(path), spec, replace(at(buffer, self._dims), name=path), address

    def _types(self) -> str:
        name, workers = self._code.name, self._request.flags["threads"] or default_threads()
        packed = ["const void *weights; /* from presk_packed_map */"] * (self._weights is not None)
        members = {
            "in": [*packed, *map(self._member, self._atoms)],
            "out": [
                f"{_pointee(buffer)} *{field}; {comment(describe(spec, self._dims))}"
                for field, spec, buffer, _ in self._results()
            ],
        }
        structs = (
            function(f"typedef struct presk_{name}_{end}", lines or ["char nothing;"]).rstrip()
            + f" presk_{name}_{end};\n"
            for end, lines in members.items()
        )
        macros = arena_macros(name, [self._call], workers)
        return "\n".join(['#include "presk_rt.h"\n', macros, *structs])

    def _head(self) -> str:
        name = f"presk_{self._code.name}"
        formals = f"presk_arena *arena, const {name}_in *in, {name}_out *out"
        return f"{'int' if self._can_fail else 'void'} {name}({formals})"

    def _entry(self, places: dict[str, int]) -> str:
        call, fails = self._call, self._can_fail
        inexact = refusal("PSK_CONTRACTED", fails)
        lines = ["(void)in, (void)out;", f"if (!presk_{self._code.name}_is_exact()) {inexact}"]
        addresses = {name: f"(const char *)in->weights + {at}" for name, at in places.items()}
        for atom in self._atoms:
            field = f"in->{self._fields[atom.name]}"
            addresses[atom.name] = f"&{field}" if atom.kind == "key" else field
            if atom.name + SCALES in self._buffers:
                addresses |= {atom.name: f"{field}.q", atom.name + SCALES: f"{field}.s"}
            if atom.kind == "idx":
                buffer = self._buffers[atom.name]
                message = f"`{atom.name}` holds an index that is out of range for {buffer.bound}"
                test = f"psk_all_below({field}, {buffer.size({}) // 4}, {buffer.bound})"
                lines += [f"if (!{test})", f"  {refusal(string(message))}"]
        doubles = {a.name: addresses[a.name] for a in self._atoms if a.kind == "f64"}
        lines += call.numbers(self._values, doubles)
        lines += call.run({name: str(n) for name, n in self._dims.items()}, addresses, fails)
        for field, _, buffer, address in self._results():
            lines.append(f"out->{field} = ({_pointee(buffer)} *)(void *){address};")
        return function(self._code.linkage + self._head(), lines + ["return PRESK_OK;"] * fails)

    def _leaves(self, specs: Sequence[TensorSpec]) -> list[Leaf]:
        def leaf(name: str) -> Leaf:
            place = f"offsetof(presk_{self._code.name}_in, {self._fields[name]})"
            scales = self._buffers.get(name + SCALES)
            return Leaf(self._buffers[name], place, scales, f"{place} + offsetof(presk_q8, s)")

        return [leaf(spec.name) for spec in specs]

    def _model(self, packed: PackedFile, result_header: bytes) -> dict[str, Content]:
        name, call, linkage = self._code.name, self._call, self._code.linkage
        results = [
            Leaf(buffer, f"offsetof(presk_{name}_out, {field})")
            for field, _, buffer, _ in self._results()
        ]
        tables = {
            "inputs": leaf_table(f"psk_{name}_inputs", self._leaves(self._inputs)),
            "results": leaf_table(f"psk_{name}_results", results, result_header),
        }
        kinds, places = dict.fromkeys(("weights", *tables), "presk_file"), {}
        if self._weights is None:
            tables["weights"] = leaf_table(f"psk_{name}_weights", self._leaves(leaves(self._first)))
        else:
            places = packed.add(call.artifact, self._weights, self._dims, {})
            tables["weights"], kinds["weights"] = ("", packed.finish()), "presk_packed"
        heads = {role: f"const {kind} presk_{name}_{role}" for role, kind in kinds.items()}
        data = [
            f"{array}{linkage and 'PSK_LOCAL_DATA '}{heads[role]} = {value};\n"
            for role, (array, value) in tables.items()
        ]
        publics = [
            f"{self._head()};",
            "\n".join(["/* What its files hold. */", *(f"extern {h};" for h in heads.values())]),
        ]
        title = f"{self._signature.entry}, exported by presk"
        body = "\n".join([call.definition, self._entry(places), *data])
        return self._code.files(title, self._types(), publics, body)

    def _main(self) -> str:
        name = f"presk_{self._code.name}"
        settings = ["(void)in, (void)root;"]
        for n, formal in enumerate(self._signature.formals):
            for atom, key in _with_keys(formal.spec, f"presk_key_split(root, {n})"):
                if atom.kind in ("key", "f64"):
                    value = key if atom.kind == "key" else real(self._values[atom.name])
                    settings.append(f"in->{self._fields[atom.name]} = {value};")
        call = f"{name}(arena, in, out)"
        is_packed = self._weights is not None
        macros = {
            "ARENA": f"{name.upper()}_ARENA",
            "SEED": f"UINT64_C({self._request.flags['seed']})",
            "HAS_WEIGHTS": int(bool(leaves(self._first))),
            "OWN_WEIGHTS": '"weights.bin"' if is_packed else '"conformance/weights.psk.d"',
            "PACKED" if is_packed else "WEIGHTS": f"{name}_weights",
            "INPUTS": f"{name}_inputs",
            "RESULTS": f"{name}_results",
        }
        return "\n".join(
            [
                '#include "model.h"\n',
                f"typedef {name}_in model_in;\ntypedef {name}_out model_out;\n",
                function(
                    "static void set_numbers_and_keys(model_in *in, presk_key root)", settings
                ),
                function(
                    "static int run(presk_arena *arena, const model_in *in, model_out *out)",
                    [f"return {call};"] if self._can_fail else [f"{call};", "return PRESK_OK;"],
                ),
                f"static int is_exact(void) {{ return {name}_is_exact(); }}\n",
                "".join(f"#define {macro} {value}\n" for macro, value in macros.items()),
                runtime_file("main.c"),
            ]
        )

    # The conformance files

    def _computed(self, backend: str) -> list[Any]:
        options = replace(self._options, chip=self._code.native_chip or "cpu")
        program = Program(
            self._request.target.path, options, backend, self._request.flags["threads"]
        )
        entry = program.entry(None)
        entry.prepare(self._weights, self._dims)
        entry.admit(self._dims)
        values = iter(entry.run(self._values, self._dims).values)
        return [_one_nan(python_value(atom, values)) for atom in atoms(self._signature.result)]

    def _pskd(self, spec: Spec, values: Sequence[Any]) -> tuple[bytes, int]:
        """A file's bytes, and how many of them are its header."""
        with TemporaryDirectory() as folder:
            write_result(path := os.path.join(folder, "file.psk.d"), spec, values, self._dims)
            return Path(path).read_bytes(), read_header(path).offset

    def _conformance(self) -> tuple[dict[str, bytes], bytes]:
        """The files by their stems, and the header of a result's file."""
        files, result = dict[str, bytes](), self._signature.result
        inputs = self._inputs[0] if len(self._inputs) == 1 else TupleSpec(tuple(self._inputs))
        for stem, spec in {"weights": self._first, "inputs": inputs}.items():
            if leaves(spec) and not (stem == "weights" and self._weights is not None):
                files[stem], _ = self._pskd(spec, [self._values[s.name] for s in leaves(spec)])
        try:
            files["native"], header = self._pskd(result, self._computed("native"))
        except CheckFailed as failure:
            reason = failure.diagnostics[0].message
            self._request.note(f"`make check` expects the run to fail, as presk's did: {reason}")
            zeros, header = self._pskd(result, [_zeros(each[2]) for each in self._results()])
            return files, zeros[:header]
        if not self._request.flags["no_exact"] and self._request.target.model is None:
            if parse_realization(self._options.realize).codes:
                self._options = replace(self._options, realize="f64")
            files["exact"], _ = self._pskd(result, self._computed("interp"))
        return files, files["native"][:header]

    def files(self) -> dict[str, Content]:
        facts = {
            "Program": os.path.basename(self._request.program),
            "Entry": self._signature.entry,
            "Dimensions": ", ".join(
                f"{name} = {n}" for name, n in (*self._options.dims, *self._dims.items())
            )
            or "none",
            "Realization": realization_name(self._options.realize),
            "Tiles for": self._call.artifact.cpu,
            "Seed": self._request.flags["seed"],
        }
        packed, (conformance, header) = PackedFile(), self._conformance()
        own = self._model(packed, header) | {"main.c": self._main()}
        own |= {} if self._weights is None else {"weights.bin": packed.write}
        check = "$RUN ./model conformance/computed.psk.d"
        if "native" in conformance:
            check += "\nsame conformance/computed.psk.d conformance/native.psk.d\n"
        else:
            check = f'if {check}; then fail "the run of presk failed, and this one did not"; fi\n'
        name = self._code.name
        files = project("model", own, check + "passed\n", facts, name=name, upper=name.upper())
        return files | {f"conformance/{stem}.psk.d": data for stem, data in conformance.items()}


_KINDS = ("real", "idx", "mask", "key")


def _pointee(buffer: Buffer) -> str:
    return "presk_key" if buffer.kind == "key" else TYPES[buffer.format]


def _with_keys(spec: Spec, key: str) -> Iterator[tuple[TensorSpec | NumberSpec, str]]:
    """Each atom outside a tree, with the key that `presk.support.seeded` draws it from."""
    if isinstance(spec, TupleSpec):
        for n, item in enumerate(spec.items):
            yield from _with_keys(item, f"presk_key_split({key}, {n})")
    elif isinstance(spec, TensorSpec | NumberSpec):
        yield spec, key


def _one_nan(value: Any) -> Any:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return np.where(np.isnan(value), value.dtype.type("nan"), value) if is_real else value


def _zeros(buffer: Buffer) -> Any:
    dtype = {"f64": "f8", "f32": "f4", "i32": "i4", "i8": "?"}[buffer.format]
    return bytes(32) if buffer.kind == "key" else np.zeros(buffer.lengths({}), dtype)
