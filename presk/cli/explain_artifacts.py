"""The folder `artifacts` of `presk explain`: each file as its own command writes it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from presk.cli import export
from presk.cli.explain_flags import shown
from presk.export import Request, exporter_for
from presk.export.folder import Content
from presk.io.records import write_object
from presk.numerics.realization import plain_record, with_layouts
from presk.reports.explanation import Explanation
from presk.runtime.codes import digest_of
from presk.support.files import write_atomically
from presk.tune.machine import planner
from presk.tune.solving import Solution


def exports(program: str, explained: Explanation, flags: Mapping[str, Any]) -> dict[str, Content]:
    files: dict[str, Content] = {}
    given = explained.options
    for target in (name for name in explained.request.targets if name != "native"):
        exporter = exporter_for(target, None)
        usual = export.command.make_context(
            "export", ["-o.", f"--target={target}", "--", program]
        ).params
        names = {p.name for p in export.command.params if p.opts[-1] in exporter.flags.split()}
        ours = {
            name: value for name, value in flags.items() if name in names and "budget" not in name
        }
        ours |= {"dims": given.dims, "calibration": None, "minimize": None}
        ours |= (
            {"realize": given.realize, "no_exact": flags["exact"] is False} if target == "c" else {}
        )
        made = exporter(Request(program, explained.reported.target, exporter.mode, usual | ours))
        files |= {f"artifacts/{target}/{name}": content for name, content in made.items()}
    return files


def write_records(folder: Path, explained: Explanation, exported: Mapping[str, Content]) -> None:
    folder.mkdir(exist_ok=True)
    realize, names = with_layouts(explained.options.realize, {}), ["realization.json", "plan.json"]
    plan = planner.record("@realization.json", explained.realization.layout)
    write_object(str(folder / "plan.json"), plan)
    record = json.loads(realize) if realize.startswith("{") else plain_record(realize)
    if "certificate" in record or record.get("codes"):
        Solution(record).save(folder / names[0])
        if codes := record.get("codes"):
            names += [path.name for path in folder.glob(f"realization.{codes['sha256'][:8]}.*")]
    else:
        write_object(str(folder / names[0]), record)
    if (envelope := explained.errors.envelope) is not None:
        inputs = envelope.inputs
        inputs = replace(
            inputs,
            weights=inputs.weights and shown(inputs.weights),
            data=inputs.data and shown(inputs.data),
        )
        sent = replace(envelope, program=shown(envelope.program), inputs=inputs)
        write_object(str(folder / "envelope.json"), sent.to_record())
        names.append("envelope.json")
    names += [name.removeprefix("artifacts/") for name in exported]
    sums = "".join(f"{digest_of(str(folder / name))}  {name}\n" for name in sorted(names))
    write_atomically(folder / "SHA256SUMS", sums)
