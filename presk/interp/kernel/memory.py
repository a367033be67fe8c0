"""A buffer as the interpreter sees it. A pointer is a region and an offset in bytes."""

from __future__ import annotations

import ctypes

import numpy as np

from presk.interp.kernel.arithmetic import DTYPES, Lanes
from presk.numerics.buffers import Buffer
from presk.support.diagnostics import PreskError

POISON = 0xFF
"""As bytes of a float a NaN, and of an index −1."""


class KernelFault(PreskError):
    """A kernel did what machine code may not. The compiler or a plug-in is to blame."""


class AccessError(Exception):
    """Becomes a `KernelFault` where the launch is known."""


class Region:
    """Only the bytes from `low` to below `high` may be touched."""

    def __init__(self, buffer: Buffer, number: int, address: int, size: int) -> None:
        self.buffer, self.low, self.high = buffer, 0, size
        self.name = f"the {buffer.role} " + (f"`{buffer.name}`" if buffer.name else f"#{number}")
        memory = memoryview((ctypes.c_uint8 * size).from_address(address))
        self._bytes = np.frombuffer(memory, np.uint8)
        self._views = {
            format: (self._bytes[: size - size % dtype.itemsize].view(dtype), dtype.itemsize)
            for format, dtype in DTYPES.items()
        }
        self._is_constant = buffer.role in ("parameter", "input")

    def poison(self) -> None:
        self._bytes[self.low : self.high] = POISON

    def _span(self, verb: str, at: int, format: str, lanes: int) -> np.ndarray:
        view, item = self._views[format]
        if at < self.low or at + item * lanes > self.high:
            what = f"bytes {at - self.low} to {at - self.low + item * lanes - 1}"
            raise AccessError(f"{verb} {what} of {self.name}, which has {self.high - self.low}")
        if at % item:
            raise AccessError(f"{verb} an {format} at byte {at} of {self.name}: it is not aligned")
        return view[at // item : at // item + lanes]

    def _live_span(self, verb: str, at: int, format: str, mask: Lanes) -> tuple[slice, np.ndarray]:
        """From the first live lane to the last."""
        if not len(live := mask.nonzero()[0]):
            return slice(0), self._views[format][0][:0]
        first, end, item = int(live[0]), int(live[-1]) + 1, self._views[format][1]
        return slice(first, end), self._span(verb, at + first * item, format, end - first)

    def element(self, at: int, format: str) -> Lanes:
        return self._span("reads", at, format, 1)[0]

    def load(self, at: int, format: str, lanes: int) -> Lanes:
        return self._span("reads", at, format, lanes).copy()

    def load_some(self, at: int, format: str, mask: Lanes) -> Lanes:
        lanes, span = self._live_span("reads", at, format, mask)
        result = np.zeros(len(mask), span.dtype)
        np.copyto(result[lanes], span, where=mask[lanes])
        return result

    def gather(self, at: int, format: str, offsets: Lanes) -> Lanes:
        view, item = self._views[format]
        places = offsets + at
        for place in (places.min(), places.max(), places[(places % item).argmax()]):
            self._span("reads", int(place), format, 1)
        return view[places // item]

    def store(self, at: int, format: str, value: Lanes, mask: Lanes | None = None) -> None:
        if self._is_constant:
            raise AccessError(f"writes to {self.name}")
        if mask is None:
            self._span("writes", at, format, value.size)[:] = value
        else:
            lanes, span = self._live_span("writes", at, format, mask)
            np.copyto(span, value[lanes], where=mask[lanes])
