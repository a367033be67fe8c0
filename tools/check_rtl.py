"""Runs an exported program on the circuit and on the simulator, and compares bits and cycles.

    python tools/check_rtl.py DIR --work rtl-build --positions 0 1 511

After each step the whole store and the whole memory must be equal. A position that is skipped
leaves zeros in the cache, which changes the text but not the cycles.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import rtl_device
from random_jobs import require_equal

from presk.engine import arithmetic
from presk.engine.decoding import Host
from presk.engine.folder import open_folder
from presk.engine.simulator import Simulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--work", type=Path, required=True, help="where the circuit is built")
    parser.add_argument("--positions", type=int, nargs="+", default=[0])
    parser.add_argument("--token", type=int, default=1, help="the first token")
    arguments = parser.parse_args()

    folder = open_folder(arguments.folder)
    rtl_device.make(folder.build, arguments.work, "device.so")
    circuit, simulator = rtl_device.Circuit(folder.build, arguments.work), Simulator(folder.build)
    on_circuit, on_simulator, token = (
        Host(folder, circuit),
        Host(folder, simulator),
        arguments.token,
    )
    for position in arguments.positions:
        started = time.process_time()
        _, cycles = on_circuit.step([token], position)
        rate = cycles / (time.process_time() - started)
        (logits,), modelled = on_simulator.step([token], position)
        stores = (each.read_store(0, folder.program.store_beats) for each in (circuit, simulator))
        require_equal(*stores, "the store")
        for channel, memories in enumerate(zip(circuit.memory, simulator.memory)):
            require_equal(*memories, f"channel {channel}")
        best = logits if folder.program.greedy else arithmetic.greedy_beat(logits)
        token = int(arithmetic.bits_of(best)[0])
        print(
            f"position {position}: equal bits, next token {token}; {cycles:,} cycles simulated, "
            f"{modelled:,} modelled ({modelled / cycles - 1:+.3%}); {rate:,.0f} cycles a second"
        )


if __name__ == "__main__":
    main()
