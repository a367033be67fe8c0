"""Ends the command soon after Ctrl-C, even within machine code that Python cannot interrupt."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress

INTERRUPTED = 130

_PATIENCE = 2.0
"""Seconds for Python to stop in its own way, which also removes unfinished files."""


def watch(prefix: str) -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    with suppress(RuntimeError):  # the system allows no more threads
        threading.Thread(None, _wait, "interrupts", (reader, prefix), daemon=True).start()


def _wait(reader: int, prefix: str) -> None:
    """Training and the server have handlers of their own, and take as long as they need."""
    while True:
        is_interrupt = os.read(reader, 1)[0] == signal.SIGINT
        if is_interrupt and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            time.sleep(_PATIENCE)
            with suppress(OSError):
                os.write(2, f"{prefix}: interrupted\n".encode())
            os._exit(INTERRUPTED)
