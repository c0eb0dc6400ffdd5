"""The short ladder of lengths that programs are compiled for. Data is filled up to the next one."""

import numpy as np

_SHORTEST = 128
_FREE_FILLER = 2**15  # This many values take about as long to solve as a call's own overhead.
_STEPS_PER_DOUBLING = 8  # Where filler is not free, it is then at most an eighth of the rows.
_LONGEST = 2**22  # Past this many values, filler would cost more memory than a program does.
# Columns that lie a multiple of 4 KiB apart compete for the same few places in the cache.
_ALIASED, _CACHE_LINE = 256, 16


def is_on_ladder(n: int, width: int) -> bool:
    return n * width <= _LONGEST


def rung(n: int, width: int = 1, batch: int = 1) -> int:
    """The length that holds n rows of `width` values each, in a batch of this size."""
    if not is_on_ladder(n, width):
        return n
    if width > 1 and n > _ALIASED:
        return _round_up(n - _CACHE_LINE, width * batch) + _CACHE_LINE
    return _round_up(n, width * batch)


def _round_up(n: int, values_per_row: int) -> int:
    power = 1 << (n - 1).bit_length()
    if (max(power, _SHORTEST) - n) * values_per_row <= _FREE_FILLER:
        return max(power, _SHORTEST)
    step = max(power // (2 * _STEPS_PER_DOUBLING), min(power, 8))  # A vector holds 8 doubles.
    return -(-n // step) * step


def fill(padded: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Write `rows` and then filler, which repeats the first row and so is as harmless as it."""
    padded[: len(rows)] = rows
    padded[len(rows) :] = rows[0]
    return padded
