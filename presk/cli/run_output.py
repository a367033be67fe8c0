"""What `presk run` prints and saves, as its flags say."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from presk.cli.output import note, print_json, warn
from presk.driver.options import Pairs
from presk.support.signature import Formal, TensorSpec

if TYPE_CHECKING:
    from presk.api.entry import Entry, Outcome
    from presk.models import Target
    from presk.models.pictures import Label

_SHOWN_UNPROVED = 8
_SHOWN_LABELS = 5


@dataclass(frozen=True)
class Flags:
    program: str
    entry: str | None
    dims: Pairs
    consts: Pairs
    seed: int
    bits: int | None
    backend: str | None
    realize: str | None
    chip: str | None
    threads: int | None
    remat: str
    weights: str | None
    texts: tuple[str, ...]
    images: tuple[str, ...]
    top: int | None
    data: str | None
    samples: int | None
    start: int | None
    digits: int
    certify: bool
    out: str | None
    as_json: bool
    verbose: bool
    result_only: bool
    codes: bool
    unroll_stack: bool
    inserted: tuple[str, ...]


class Output:
    """`shown` are the formals whose `values` may be printed."""

    def __init__(
        self,
        flags: Flags,
        target: Target,
        entry: Entry,
        shown: Sequence[Formal],
        values: Mapping[str, Any],
        dims: Mapping[str, int],
    ) -> None:
        self._flags, self._target, self._entry = flags, target, entry
        self._shown, self._values, self._dims = shown, values, dims
        self.signature = entry.signature

    def report(self, outcome: Outcome, bits: int, realization: str | None) -> None:
        from presk.api.printing import Printer

        flags, signature = self._flags, self.signature
        bits = outcome.certificate.bits if outcome.certificate else bits
        printer = Printer(flags.digits, self._dims)
        known = ((d, self._dims.get(d.name, d.value)) for d in signature.dims)
        dims = {d.name: n for d, n in known if d.role != "prefix" and n is not None}
        if flags.out is not None:
            self._save(flags.out, outcome)
        if flags.codes:
            result = printer.codes(signature.result, outcome.values, self._entry.formats())
            print_json({"dims": dims, "entry": signature.entry, "result": result})
        elif flags.as_json:
            document = {"bits": bits, "dims": dims, "entry": signature.entry, "seed": flags.seed}
            document["result"] = printer.json(signature.result, outcome.values)
            if flags.images:
                document["labels"] = [[x._asdict() for x in row] for row in self._labels(outcome)]
            elif not flags.result_only:
                document["inputs"] = {f.name: printer.json(f.spec, v) for f, v in self._inputs()}
            if flags.certify:
                document["certified"] = not self._unproved(outcome)
                document["unproved"] = self._unproved(outcome)
            print_json(document)
        elif flags.images and not flags.verbose:
            self._print_labels(outcome)
        elif flags.verbose or flags.out is None:
            if flags.verbose:
                bound = ", ".join(f"{name} = {length}" for name, length in dims.items())
                how = f"in {realization}" if realization else f"at {bits} bits"
                what = signature.entry + (bound and f" with {bound}")
                print(f"-- entry {what} {how}, seed {flags.seed}")
                for formal, values in self._inputs():
                    print(f"{formal.name} : {printer.text(formal.spec, values)}")
                print("-- result")
            print(printer.text(signature.result, outcome.values))
        sys.stdout.flush()
        if outcome.warning is not None:
            warn([outcome.warning])
        if flags.certify:
            self._report_proof(outcome, bits)

    def _labels(self, outcome: Outcome) -> list[list[Label]]:
        from presk.api.trees import python_value

        assert self._target.vision is not None
        logits = python_value(self.signature.result, iter(outcome.values))
        return self._target.vision.likeliest(logits, self._flags.top or _SHOWN_LABELS)

    def _print_labels(self, outcome: Outcome) -> None:
        for path, labels in zip(self._flags.images, self._labels(outcome)):
            if len(self._flags.images) > 1:
                print(f"{click.format_filename(path)}:")
            for label in labels:
                name = "".join(c if c.isprintable() else " " for c in label.name)
                print(f"{label.probability:6.1%}  {name}")

    def _inputs(self) -> list[tuple[Formal, list[Any]]]:
        from presk.io.values import atoms

        if self._flags.result_only:
            return []
        return [(f, [self._values[a.name] for a in atoms(f.spec)]) for f in self._shown]

    def _save(self, path: str, outcome: Outcome) -> None:
        from presk.api.trees import python_value
        from presk.io.results import write_result
        from presk.io.values import atoms

        result, exact = self.signature.result, iter(outcome.values)
        write_result(
            path, result, [python_value(atom, exact) for atom in atoms(result)], self._dims
        )
        note(f"wrote {path}")

    def _unproved(self, outcome: Outcome) -> list[str]:
        from presk.io.values import paths

        if (certificate := outcome.certificate) is None:
            return []
        if certificate.undecided is not None:
            operation, origin = certificate.undecided
            place = f" at {origin.span}" if origin else ""
            return [f"any digit: a comparison in `{operation}`{place} could go either way"]
        names = [n for n, a in paths(self.signature.result, "result") if isinstance(a, TensorSpec)]
        return [
            f"{names[each.result]}{list(each.index) or ''} lies between {each.low} and {each.high}"
            for each in certificate.unproved
        ]

    def _report_proof(self, outcome: Outcome, bits: int) -> None:
        if not (unproved := self._unproved(outcome)):
            note(f"every printed digit is proved, at {bits} bits")
        for line in unproved[:_SHOWN_UNPROVED]:
            note(f"not proved at {bits} bits: {line}")
        if len(unproved) > _SHOWN_UNPROVED:
            note(f"{len(unproved) - _SHOWN_UNPROVED} more are not proved; --json lists them all")
