"""What a program needs of a build, and where its modelled cycles go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from presk.engine.build import Build
from presk.engine.cycles import Cost, CycleModel, bandwidth_share
from presk.engine.program import EngineProgram, needs
from presk.engine.tables import LINE, Block, Job, Op, Table, Tensor, TensorFormat, decode
from presk.support.diagnostics import UsageError
from presk.support.wording import counted

USUAL_POSITIONS = 512


class Report:
    """Of one step of all sequences, each with `positions` in its cache, the new one included."""

    def __init__(
        self,
        program: EngineProgram,
        build: Build,
        tables: Mapping[Table, bytes],
        positions: int | None = None,
    ) -> None:
        self.program, self.build = program, build
        self.positions = positions or min(program.ctx, USUAL_POSITIONS)
        self.needs: list[tuple[str, Any, Any]] = [
            ("streaming unit", program.streaming or "none", build.streaming),
            ("contexts", program.contexts, build.contexts),
            ("multiplier", program.fp_unit, build.fp),
            *needs(program, build),
        ]
        for table, data in tables.items():
            if table != Table.JOBS:
                what = f"entries of table {table.value}"
                self.needs.append((what, len(data) // LINE, build.table_entries))
        tensors = decode(Tensor, tables[Table.TENSORS])
        model = CycleModel(build, tensors, decode(Block, tables[Table.BLOCKS]))
        kinds: dict[tuple[int, str], list[Cost]] = defaultdict(list)
        for word, job in enumerate(decode(Job, tables[Table.JOBS])):
            try:
                name = Op(job.op).name.capitalize()
                if job.op == Op.MATVEC:
                    name += f" {TensorFormat(tensors[job.entry].format).name.lower()}"
                kinds[job.op, name].append(model.cost(job, self.positions - 1))
            except (ValueError, ArithmeticError):
                raise UsageError(f"job word {word} has an unknown code, or a size of 0") from None
        self.kinds = {name: costs for (_, name), costs in sorted(kinds.items())}
        self.total = self._summed([cost for costs in kinds.values() for cost in costs])

    def _summed(self, costs: Sequence[Cost]) -> dict[str, Any]:
        rows = self.program.sequences
        cost = Cost(rows * sum(c.cycles for c in costs), rows * sum(c.lines for c in costs))
        share = bandwidth_share(cost, self.build)
        return {"jobs": len(costs), **cost._asdict(), "bandwidth_share": share}

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "needs": {what: {"program": need, "build": has} for what, need, has in self.needs},
            "positions": self.positions,
            "modelled": self.total,
            "kinds": {name: self._summed(costs) for name, costs in self.kinds.items()},
        }

    def __str__(self) -> str:
        program, each = self.program, self.to_json()["kinds"] | {"all": self.total}
        sequences = counted(program.sequences, "sequence")
        result = "the arg-max" if program.greedy else "logits"
        rows = [
            (
                name,
                *(f"{kind[key]:,}" for key in ("jobs", "cycles")),
                f"{kind['cycles'] / max(self.total['cycles'], 1):.1%}",
                f"{kind['lines']:,}",
                f"{kind['bandwidth_share']:.1%}",
            )
            for name, kind in each.items()
        ]
        return "\n".join(
            [
                f"{sequences} of {program.ctx} positions, knobs {program.knobs},"
                f" giving {result} of {program.vocab} tokens\n",
                _table([("", "program", "build"), *self.needs]),
                f"\nOne step at {self.positions} cached positions, modelled:\n",
                _table(
                    [("kind", "jobs", "cycles", "of cycles", "lines", "bandwidth share"), *rows]
                ),
            ]
        )


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[f"{x:,}" if isinstance(x, int) else str(x) for x in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, others)]) for name, *rest in cells
    )
