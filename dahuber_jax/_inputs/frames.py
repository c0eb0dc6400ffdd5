"""Recognising pandas, polars and Arrow data, and reading the names of its rows and columns."""

from collections.abc import Hashable
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

Frame = nw.DataFrame[Any] | nw.Series[Any]
Names = tuple[Hashable, ...]
Index = Any  # A pandas index. pandas itself is optional.

# Most calls pass one of these, and should not wait for narwhals to rule out each library.
_UNLABELLED = (np.ndarray, np.generic, jax.Array, list, tuple, float, int, type(None))


def has_index(value: Any) -> bool:
    """Whether the rows have labels, as only those of pandas and its likes do."""
    if isinstance(value, _UNLABELLED):
        return False
    return is_pandas_like_dataframe(value) or is_pandas_like_series(value)


def as_frame(value: Any) -> Frame | None:
    """A table or a column of any library that narwhals knows; `None` for anything else."""
    if isinstance(value, _UNLABELLED):
        return None
    if is_pandas_like_dataframe(value) and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis=1)  # narwhals refuses repeated names.
    elif type(value).__name__ == "RecordBatch":
        return nw.from_arrow(value, backend="pyarrow")
    frame = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError("A lazy frame holds no data yet. Call its .collect() first.")
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def is_table(value: Any) -> bool:
    if isinstance(value, _UNLABELLED):
        return False
    return value.ndim == 2 if has_index(value) else isinstance(as_frame(value), nw.DataFrame)


def row_labels(*data: Any) -> Index | None:
    """The index of the first of `data` that has one. It sets the order of the rows."""
    for value in data:
        if type(value) is not np.ndarray and has_index(value):
            return value.index
    return None


def column_names(X: Any) -> Names | None:
    """The names of a table's columns, or that of a named column."""
    frame = X if has_index(X) else as_frame(X)
    if frame is None:
        return None
    if len(frame.shape) == 2:
        return tuple(frame.columns)  # type: ignore[union-attr]
    return None if frame.name in (None, "") else (frame.name,)  # type: ignore[union-attr]
