"""Getting NumPy data to JAX with as little copying as its layout allows."""

import gc
import math

import numpy as np

from .chunks import Strided
from .ladder import fill
from .policy import LARGE, core_count
from .pool import in_threads
from .tasks import Shape

_ALIGNMENT = 64  # JAX reads a CPU array in place only at this alignment.
_SMALL = 2**13  # JAX copies this many values sooner than they can be aligned.


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _is_plain(value: np.ndarray, dtype: np.dtype) -> bool:
    return value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned


def staged(rows: np.ndarray, length: int | None, dtype: np.dtype) -> np.ndarray:
    """One replication's values, with any rows filled up to `length`, as JAX takes them fastest."""
    if length is None:
        return np.asarray(rows, dtype)
    shape = (length, *rows.shape[1:])
    if rows.size <= _SMALL:
        return fill(np.empty(shape, dtype), rows)
    if len(rows) == length and _is_plain(rows, dtype) and rows.ctypes.data % _ALIGNMENT == 0:
        return rows
    if rows.size <= LARGE:
        return fill(aligned_empty(shape, dtype), rows)
    gc.collect(0)  # JAX lets go of the last call's copy only at a collection.
    result, step = aligned_empty(shape, dtype), max(1, len(rows) * LARGE // rows.size)

    def copy(start: int) -> None:
        result[: len(rows)][start : start + step] = rows[start : start + step]

    list(in_threads(copy, range(0, len(rows), step), core_count()))
    result[len(rows) :] = rows[0]
    return result


class BatchedField:
    """A field of a batch, from which blocks of one shape are cut. It has a plan's `Layout`."""

    def __init__(
        self, value: np.ndarray, batch: Shape, core: Shape, length: int | None, dtype: np.dtype
    ) -> None:
        self.core, self.batch, self.dtype, self.length = core, batch, dtype, length
        self.whole = np.broadcast_to(value, batch + core)
        if self.whole.flags.c_contiguous:
            self.whole = self.whole.reshape(math.prod(batch), *core)
        self.flat = self.whole.reshape(-1) if _is_plain(self.whole, dtype) else None

    def _at(self, positions: int | slice | np.ndarray) -> np.ndarray:
        if self.whole.ndim == len(self.core) + 1:
            return self.whole[positions]
        listed = np.r_[positions] if isinstance(positions, slice) else positions
        return self.whole[np.unravel_index(listed, self.batch)]

    def one(self, position: int) -> np.ndarray:
        """The replication at this position of the flattened batch."""
        return staged(self._at(position), self.length, self.dtype)

    def block(self, positions: slice | np.ndarray, capacity: int) -> np.ndarray | Strided:
        """The replications at these positions, in room for `capacity`. Rows are read in place."""
        if self.length is None:
            return fill(np.empty((capacity, *self.core), self.dtype), self._at(positions))
        shape, stride = (capacity, self.length, *self.core[1:]), math.prod(self.core)
        room = math.prod(shape) + _ALIGNMENT
        if self.flat is not None and isinstance(positions, slice):
            first, itemsize = positions.start * stride, self.dtype.itemsize
            start = min(first, len(self.flat) - room)
            start -= (self.flat.ctypes.data + start * itemsize) % _ALIGNMENT // itemsize
            # A replication is read up to its rung, so the last one needs room beyond it.
            stop = (positions.stop - 1) * stride + math.prod(shape[1:])
            if start >= 0 and stop <= start + room:
                steps = np.array([first - start, stride], np.int32)
                return Strided(self.flat[start : start + room], steps, shape)
        values, copy = self._at(positions), aligned_empty((room,), self.dtype)
        copy[: values.size].reshape(values.shape)[...] = values
        return Strided(copy, np.array([0, stride], np.int32), shape)
