"""Getting NumPy data to JAX with as little copying as its layout allows."""

import gc
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._numerics import control
from .._numerics.rows import LARGE
from .chunks import Window
from .pool import core_count, in_threads

_ALIGNMENT = 64  # JAX reads a CPU array in place only at this alignment.


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _is_plain(value: np.ndarray, dtype: np.dtype) -> bool:
    return value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned


def staged(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` as JAX can take it fastest. NumPy copies large arrays several times faster."""
    if value.size <= LARGE // 8 or not control.on_cpu():
        return np.asarray(value, dtype)
    if _is_plain(value, dtype) and value.ctypes.data % _ALIGNMENT == 0:
        return value
    if value.size > LARGE:
        gc.collect(0)  # JAX lets go of the last call's copy only at a collection.
    result = aligned_empty(value.shape, dtype)
    step = max(1, len(value) * LARGE // value.size)

    def copy(starts: Iterator[int]) -> None:
        for start in starts:
            result[start : start + step] = value[start : start + step]

    in_threads(copy, range(0, len(value), step), min(core_count(), value.size // LARGE))
    return result


class Feed:
    """One thread's supply of a batched field, in blocks of `capacity` replications.

    A block of several chunks is a `Window`, which can lie in the caller's own array.
    """

    def __init__(
        self,
        value: np.ndarray,
        core: tuple[int, ...],
        batch: tuple[int, ...],
        dtype: np.dtype,
        capacity: int,
        chunk: int,
    ) -> None:
        self.batch, self.chunk, self.shape = batch, chunk, (capacity, *core)
        self.whole = np.broadcast_to(value, batch + core)
        if self.whole.flags.c_contiguous:
            self.whole = self.whole.reshape(-1, *core)
        self.is_flat = self.whole.ndim == len(self.shape)
        self.source = self.whole.reshape(-1) if _is_plain(self.whole, dtype) else None
        self.address = self.whole.ctypes.data
        self.buffer = aligned_empty((math.prod(self.shape) + _ALIGNMENT,), dtype)

    def block(self, positions: slice | np.ndarray) -> Any:
        """The replications at these positions of the flattened batch, and then filler."""
        is_window = self.shape[0] > self.chunk
        if is_window and self.source is not None and isinstance(positions, slice):
            size, length = math.prod(self.shape[1:]), len(self.buffer)
            start = min(positions.start * size, len(self.source) - length)
            itemsize = self.source.itemsize
            start -= (self.address + start * itemsize) % _ALIGNMENT // itemsize
            # Every chunk is read whole, even past the last position.
            stop = positions.stop + (positions.start - positions.stop) % self.chunk
            if start >= 0 and stop * size <= start + length:
                offset = np.int32(positions.start * size - start)
                return Window(self.source[start : start + length], offset, self.shape)
        at = positions if self.is_flat else np.unravel_index(np.r_[positions], self.batch)
        values, rows = self.whole[at], self.buffer[:-_ALIGNMENT].reshape(self.shape)
        rows[: len(values)] = values
        rows[len(values) : -(-len(values) // self.chunk) * self.chunk] = rows[0]
        return Window(self.buffer, np.int32(0), self.shape) if is_window else rows
