"""An encoded `engine.program`, with its weights, as the files of a folder."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import BinaryIO

from xdsl.dialects.builtin import ModuleOp

from presk.dialects import engine
from presk.engine.folder import BUILD_FILE, Folder
from presk.engine.program import EngineProgram
from presk.engine.tables import Slot, Table, encode
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.support.signature import Formal, Signature
from presk.targets.engine.images import Images

Files = dict[str, str | bytes | Callable[[BinaryIO], object]]


def weights_formal(module: ModuleOp) -> tuple[Formal, dict[str, int]]:
    """The type of the program's weights, and the values of the dimensions in it."""
    try:
        facts = json.loads(engine.only_program(module)["signature"] or "")
        return Signature.from_json(facts["signature"]).formals[0], facts["dims"]
    except (ValueError, LookupError, TypeError):
        raise UsageError("the program has no `signature` that says how to read weights") from None


def describe(module: ModuleOp) -> tuple[EngineProgram, dict[Table, bytes]]:
    """`engine.txt` and the tables, which need no weights."""
    op = engine.only_program(module)
    build, embed, output = op.target, op.ops[0], op.ops[-1]
    slots, jobs = op.needed("slots", "engine-encode"), op.all(engine.JobOp)
    program = EngineProgram(
        knobs=op["knobs"],
        space=0,
        base=op.needed("base", "engine-layout-memory"),
        granule_log2=0,
        job_words=len(jobs),
        residual=Slot(*engine.place_of(embed.result)[:2]),
        logits=Slot(*engine.place_of(output.operands[0])[:2]),
        tokens=embed["tokens"],
        hidden=engine.size_of(embed.result),
        vocab=output["vocab"],
        ring_rows=op["ring_rows"],
        regions=op["regions"],
        region=op["region"],
        sequences=op["sequences"],
        ctx=op["ctx"],
        channel_lines=(op.channel_lines,) * build.channels,
        store_beats=op["store"],
        streaming=build.streaming,
        greedy=output["kind"] == "greedy",
        contexts=build.contexts,
        fp_unit=build.fp,
    )
    return program, {
        Table.JOBS: encode(job.needed("word", "engine-encode") for job in jobs),
        Table.SLOTS: encode(zip(slots[0::2], slots[1::2])),
        Table.TENSORS: encode(each.entry for each in op.all(engine.TensorOp)),
        Table.VECTORS: encode(each.entry for each in op.all(engine.VectorOp)),
        Table.BLOCKS: encode(each.entry for each in op.all(engine.BlockOp)),
    }


def make_folder(module: ModuleOp, weights: Weights) -> Folder:
    program, tables = describe(module)
    images = Images(module, program, weights)
    build = engine.only_program(module).target
    return Folder(program, build, tables, images.channels(), images.embedding())


def emit_engine(module: ModuleOp, weights: Weights, certificate: object = None) -> Files:
    """`engine.txt` comes last, so a new folder whose writing was cut short has none."""
    folder, files = make_folder(module, weights), Files()
    for channel, image in enumerate(folder.images):
        files[f"channel{channel}.bin"] = lambda file, image=image: file.write(image.data)
    files["embed.bin"] = lambda file: file.write(folder.embedding.data)
    files |= {f"table{table.value}.bin": data for table, data in folder.tables.items()}
    # Even without one, so that none is left over from an earlier program.
    files["certificate.json"] = json.dumps(certificate, indent=2) + "\n"
    files["jobs.txt"] = _listing(engine.only_program(module))
    return files | {BUILD_FILE: folder.build.to_toml(), "engine.txt": folder.program.to_text()}


def _listing(program: engine.ProgramOp) -> str:
    from presk.dialects.syntax import site_of

    lines = ["job 0 word 0 Embed"]
    for word, job in enumerate(program.all(engine.JobOp)):
        entry = job.operands[0].owner
        words = [job.name.removeprefix("engine.").capitalize(), job["kind"]]
        if isinstance(entry, engine.TensorOp):
            words += [entry["kind"], f"{entry['n']}x{entry['k']}"]
        elif isinstance(entry, engine.BlockOp):
            words += [entry["kind"], f"{entry['heads']}x{entry['width']}"]
        else:
            words.append(
                str(engine.size_of(job.result if job["kind"] is None else job.operands[0]))
            )
        described = " ".join(filter(None, [*words, *site_of(job).split()]))
        lines.append(f"job {word + 1} word {word} {described}")
    return "\n".join(lines) + "\n"
