"""The host's loop, over anything that answers the five device calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from presk.engine import arithmetic as fp
from presk.engine.folder import Folder, require_token
from presk.engine.layout import Config
from presk.engine.simulator import Fault
from presk.engine.tables import LANES, Row, Table, encode


class Device(Protocol):
    def configure(self, config: Config) -> None: ...
    def write_table(self, table: int, first: int, data: bytes, context: int = 0) -> None: ...
    def write_memory(self, channel: int, line: int, data: bytes | np.ndarray) -> None: ...
    def run(self, first: int, count: int, rows: int = 1, context: int = 0) -> int: ...
    def read_store(self, first: int, count: int, context: int = 0) -> bytes: ...


class Host:
    def __init__(self, folder: Folder, device: Device) -> None:
        self.folder, self.device = folder, device
        device.configure(folder.program.config)
        for table, data in folder.tables.items():
            device.write_table(table, 0, data)
        for channel, image in enumerate(folder.images):
            device.write_memory(channel, 0, image)

    def step(self, tokens: Sequence[int], position: int) -> tuple[np.ndarray, int]:
        """The logits slot of each of the first sequences, given a token each; and the cycles."""
        program, device = self.folder.program, self.device
        slot, cycles = program.logits, 0
        results = np.empty((len(tokens), LANES * slot.beats), fp.F32)
        for context in range(min(program.contexts, len(tokens))):
            sequences = range(context, len(tokens), program.contexts)
            ring_index = position % program.ring_rows
            rows = [
                Row(program.regions + s * program.region, position, ring_index) for s in sequences
            ]
            embedded = np.zeros((len(rows), LANES * program.residual.beats), "<f4")
            embedded[:, : program.hidden] = self.folder.embedding[[tokens[s] for s in sequences]]
            device.write_table(Table.ROWS, 0, encode(rows), context)
            device.write_table(Table.STORE, program.residual.first, embedded.tobytes(), context)
            cycles += device.run(0, program.job_words, len(rows), context)
            data = device.read_store(slot.first, len(rows) * slot.beats, context)
            results[context :: program.contexts] = np.frombuffer(data, "<f4").reshape(len(rows), -1)
        return results[:, : 2 if program.greedy else program.vocab], cycles


@dataclass
class Decoded:
    prompts: Sequence[Sequence[int]]
    tokens: list[list[int]]
    """Of each sequence, its prompt included."""
    cycles: list[int] = field(default_factory=list)
    fault: Fault | None = None
    checks_failed: int = 0
    """The generated tokens whose logit was not finite."""

    def to_json(self) -> dict[str, Any]:
        each = [{"tokens": t, "prompt": len(p)} for t, p in zip(self.tokens, self.prompts)]
        faults = int(self.fault is not None)
        counts = {"cycles": self.cycles, "faults": faults, "checks_failed": self.checks_failed}
        return each[0] | counts | ({"sequences": each} if len(each) > 1 else {})


def generate(host: Host, prompts: Sequence[Sequence[int]], count: int) -> Decoded:
    """`count` tokens after each prompt. A sequence that is done repeats its last token."""
    program = host.folder.program
    decoded = Decoded(prompts, [list(prompt) for prompt in prompts])
    for position in range(max(map(len, prompts)) + count - 1):
        fed = [tokens[min(position, len(tokens) - 1)] for tokens in decoded.tokens]
        for token in fed:
            require_token(token, program)
        try:
            results, cycles = host.step(fed, position)
        except Fault as fault:
            decoded.fault = fault
            break
        decoded.cycles.append(cycles)
        for prompt, tokens, result in zip(prompts, decoded.tokens, results):
            if len(tokens) == position + 1 < len(prompt) + count:
                beat = result if program.greedy else fp.greedy_beat(result)
                tokens.append(int(fp.bits_of(beat)[0]))
                decoded.checks_failed += not np.isfinite(beat[1])
    return decoded
