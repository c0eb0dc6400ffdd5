"""Pairing one input with another: by name where both have names, and else by position."""

from collections.abc import Mapping
from typing import Any

from .._runtime.precision import AnyArray
from .arrays import nan_filled, rearranged
from .frames import Index, Names, as_frame, column_names, has_index, is_table, row_labels


def aligned(value: Any, name: str, labels: Index | None, owner: str = "that of the data") -> Any:
    """`value`, or each of a list of them, with its rows in the order of `labels`."""
    if labels is None:
        return value
    if isinstance(value, list | tuple) and value and has_index(value[0]):
        return [aligned(item, name, labels, owner) for item in value]
    if not has_index(value) or len(value) != len(labels) or value.index.equals(labels):
        return value
    if value.index.is_unique and labels.is_unique and labels.isin(value.index).all():
        return value.reindex(labels)
    raise ValueError(
        f"The index of `{name}` does not match {owner}. Give them the same labels, or pass "
        f"`{name}.to_numpy()` to pair them by position."
    )


def _positions(found: Names, wanted: Names, name: str, owner: str) -> list[int]:
    """Where each wanted name is among those found."""
    places: dict[Any, list[int]] = {}
    for place, key in enumerate(found):
        places.setdefault(key, []).append(place)
    lacking = [key for key in wanted if key not in places]
    repeated = [key for key in wanted if len(places.get(key, ())) > 1]
    if lacking or repeated:
        raise ValueError(
            f"`{name}` must have each column of {owner} once; it lacks {lacking} and repeats "
            f"{repeated}. Pass a NumPy array to go by position."
        )
    return [places[key][0] for key in wanted]


def by_name(value: Any, names: Names | None, name: str, owner: str) -> Any:
    """Those columns of a table, or entries of a Series or dict, that have these names."""
    if names is None:
        return value
    if isinstance(value, Mapping):
        entries = list(value.values())
        return [entries[place] for place in _positions(tuple(value), names, name, owner)]
    found = column_names(value) if is_table(value) else row_labels(value)
    if found is None or tuple(found) == names:
        return value
    places = _positions(tuple(found), names, name, owner)
    if has_index(value):
        return value.take(places, axis=value.ndim - 1)
    return as_frame(value)[:, places].to_native()  # type: ignore[index, union-attr]


def like(value: Any, name: str, other: Any) -> Any:
    """`value` with its rows, and its columns if both have several, in the order of `other`'s."""
    if is_table(value) and is_table(other) and min(value.shape[1], other.shape[1]) > 1:
        value = by_name(value, column_names(other), name, "the data")
    return aligned(value, name, row_labels(other))


def rows_last(values: AnyArray, name: str, n: int, by_column: bool = False) -> AnyArray:
    """Values for each of n rows, on the last axis. `by_column` says that they came as a table."""
    if values.shape[-2:] == (n, 1) and (n > 1 or by_column):
        return rearranged(lambda column: column[..., 0], values)
    if by_column and len(values) == n:
        return values.T
    if by_column or values.shape[-1:] != (n,):
        is_transposed = values.shape[-2:-1] == (n,)
        hint = " Put the rows last, or pass a frame with a column for each fit." * is_transposed
        raise ValueError(
            f"`{name}` must have one value for each of the {n} rows of the data, but its shape is "
            f"{values.shape}.{hint}"
        )
    return values


def per_row(value: Any, name: str, n: int, *data: Any) -> AnyArray:
    """A number for each of the n rows of `data`, of shape (..., n); NaN where it is masked.

    `data` is the caller's own objects, whose index sets the order. A table's columns are a batch.
    """
    value = aligned(value, name, row_labels(*data))
    return rows_last(nan_filled(value, name), name, n, is_table(value))


def per_column(value: Any, name: str, X: Any) -> Any:
    """An option with an entry for each column of X, in X's order."""
    if value is None or not is_table(X):
        return value
    return by_name(value, column_names(X), name, "`X`")


def in_column_order(X: Any, names: Names | None) -> Any:
    """New predictors, with the columns of a fit in its order.

    A Series is one row, matched by its index; for a fit of one column it may be that column.
    """
    if isinstance(X, Mapping):
        return nan_filled(by_name(X, names, "X", "the fit"), "X").T
    if names and len(names) == 1 and not is_table(X):
        is_row = has_index(X) and isinstance(names[0], str) and names[0] in X.index
        if not is_row:
            _positions(column_names(X) or names, names, "X", "the fit")
            return X
    return by_name(X, names, "X", "the fit")


def new_rows(X: Any, names: Names | None) -> AnyArray:
    """Predictors for a fit whose columns have these names; NaN where they are masked."""
    return nan_filled(in_column_order(X, names), "X")
