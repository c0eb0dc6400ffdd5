"""A label for each row, such as its group, cluster or fold, as an integer code."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Int, Shaped

from .._runtime.precision import is_traced
from .arrays import mask_of
from .frames import as_frame, has_index, is_table, row_labels
from .pairing import aligned


class Labels(NamedTuple):
    """The distinct labels in sorted order, and each row's position among them."""

    names: Shaped[np.ndarray, " labels"]
    codes: Int[np.ndarray, " n"]


def _of_array(values: np.ndarray) -> Labels:
    """Sorting a million rows takes longer than fitting them, so this counts or hashes instead."""
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) < 4 * len(values):
        steps = np.subtract(values, values.min(), dtype=np.intp, casting="unsafe")
        is_used = np.bincount(steps) > 0
        names = np.flatnonzero(is_used).astype(values.dtype) + values.min()
        return Labels(names, (np.cumsum(is_used) - 1)[steps])
    if values.dtype.kind in "OSTU":
        items = values.tolist()
        code_of = {item: code for code, item in enumerate(dict.fromkeys(items))}
        codes = np.fromiter(map(code_of.__getitem__, items), np.intp, len(items))
        return Labels(np.fromiter(code_of, values.dtype, len(code_of)), codes)
    return Labels(*np.unique(values, return_inverse=True))


def _of_column(column: nw.Series[Any]) -> Labels | None:
    """`None` if a label is null. Each library codes its own text fastest."""
    if has_index(native := column.to_native()):
        codes, names = native.factorize()
        return None if codes.min() < 0 else Labels(names.to_numpy(), codes)
    if column.null_count():
        return None
    if column.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _of_array(column.to_numpy())
    column = column.cast(nw.String)
    names = column.unique().to_list()
    codes = column.replace_strict(names, range(len(names)), return_dtype=nw.Int64)
    return Labels(np.array(names, object), codes.to_numpy())


def _is_missing(label: Any) -> bool:
    # pandas' NA is neither equal nor unequal to itself.
    return label is None or str(label == label) != "True"


def _as_given(value: Any, name: str) -> Any:
    """A column, or a NumPy array whose labels keep their types."""
    if is_traced(value):
        raise ValueError(f"`{name}` sets shapes, so it cannot be traced. Close over it instead.")
    if (frame := as_frame(value)) is not None:
        return frame[:, 0] if is_table(value) and frame.shape[1] == 1 else frame  # type: ignore[index, misc]
    array = np.asarray(value)
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        array = np.asarray(value, object)  # NumPy would turn a NaN among text into "nan".
    return array[:, 0] if array.shape[1:] == (1,) else array


def read_labels(value: Any, name: str, n: int, *data: Any) -> Labels:
    """Text, dates, categories or numbers for the n rows of `data`, whose index sets the order."""
    missing = ValueError(f"`{name}` has missing labels. Drop those rows, or give them a label.")
    if mask_of(value) is not None:
        raise missing
    given = _as_given(aligned(value, name, row_labels(*data)), name)
    if given.shape != (n,):
        raise ValueError(
            f"`{name}` must have one label for each of the {n} rows, not the shape {given.shape}."
        )
    try:
        labels = _of_column(given) if isinstance(given, nw.Series) else _of_array(given)
        if labels is None:
            raise missing
        names = labels.names
        if any(map(_is_missing, names) if names.dtype == object else names != names):
            raise missing
        order = np.argsort(names, kind="stable")
    except TypeError as error:
        raise ValueError(f"`{name}` must hold labels of one kind, which sort: {error}.") from None
    return Labels(names[order], np.argsort(order)[labels.codes])
