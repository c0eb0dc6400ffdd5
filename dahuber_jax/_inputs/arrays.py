"""Turning what users hold into plain numeric arrays, or saying why that cannot be done."""

import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_REMEDIES = {
    "M": "Convert dates to numbers, such as days since the first one.",
    "m": "Convert durations to numbers, such as seconds.",
    "c": "Pass its real and imaginary parts separately.",
}
_TEXT_REMEDY = "Convert numbers with pandas.to_numeric, and categories with pandas.get_dummies."


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _not_numbers(name: str, dtype: Any) -> ValueError:
    remedy = _REMEDIES.get(dtype.kind, _TEXT_REMEDY)
    return ValueError(f"{name} must hold real numbers, but its type is {dtype}. {remedy}")


def _numeric(array: Any, name: str) -> Any:
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind != "O":
        raise _not_numbers(name, array.dtype)
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"{name} must hold real numbers, but it holds text. {_TEXT_REMEDY}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}.") from None


def _from_series(series: Any, name: str) -> np.ndarray:
    if series.dtype.kind in "fiub":
        if isinstance(series.dtype, np.dtype):
            return series.to_numpy()
        narrow = series.dtype.kind == "f" and getattr(series.dtype, "itemsize", 8) <= 4
        return series.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)
    if series.dtype != object:
        raise _not_numbers(name, series.dtype)
    return _numeric(series.to_numpy(object, na_value=np.nan), name)


def _from_frame(frame: Any, name: str) -> np.ndarray:
    dtypes = set(frame.dtypes)
    if len(dtypes) <= 1 and all(isinstance(t, np.dtype) and t.kind in "fiub" for t in dtypes):
        return frame.to_numpy()
    columns = [_from_series(column, f"Column {key!r} of {name}") for key, column in frame.items()]
    narrow = all(column.dtype.kind == "f" and column.itemsize <= 4 for column in columns)
    return np.stack(columns, axis=1, dtype=np.float32 if narrow else np.float64)


def as_array(value: Any, name: str) -> Any:
    """A JAX array as it is, and anything else as a NumPy array, uncopied where possible.

    A masked array gives its data; `mask_of` gives the rest.
    """
    name = f"`{name}`"
    if isinstance(value, np.ndarray):
        return _numeric(np.asarray(value), name)
    if isinstance(value, jax.Array):
        return _numeric(value, name)
    if is_pandas(value):
        return _from_series(value, name) if value.ndim == 1 else _from_frame(value, name)
    if hasattr(value, "todense"):
        raise ValueError(
            f"{name} is a sparse matrix ({type(value).__name__}), but the fits need dense data. "
            "Convert it with .toarray() or .todense()."
        )
    if isinstance(value, list | tuple) and value and isinstance(value[0], jax.Array):
        return _numeric(jnp.asarray(value), name)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(value)  # type: ignore[assignment]
    except ValueError:
        raise ValueError(
            f"{name} has rows of unequal length. Pad them with NaN and pass nan_policy='omit'."
        ) from None
    return _numeric(array, name)


def mask_of(value: Any) -> np.ndarray | None:
    """Where a masked array is masked; `None` if nowhere."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.getmaskarray(value)
    return None


def column_names(X: Any) -> tuple[Hashable, ...] | None:
    if is_pandas(X) and X.ndim == 2:
        return tuple(X.columns)
    return (X.name,) if is_pandas(X) and X.name is not None else None


def aligned(value: Any, name: str, labels: Any, owner: str) -> Any:
    """A pandas object with its rows in the order of `labels`. Anything else passes through."""
    if labels is None or not is_pandas(value) or len(value) != len(labels):
        return value
    if value.index.equals(labels):
        return value
    if value.index.is_unique and labels.is_unique and labels.isin(value.index).all():
        return value.reindex(labels)
    raise ValueError(
        f"The index of `{name}` does not match {owner}. Give them the same labels, or pass "
        f"`{name}.to_numpy()` to pair them by position."
    )


def in_column_order(X: Any, names: tuple[Hashable, ...] | None) -> Any:
    """A DataFrame with the columns that a fit was made on, in that order."""
    if names is None or not is_pandas(X) or X.ndim != 2 or tuple(X.columns) == names:
        return X
    missing = [name for name in names if name not in X.columns]
    if missing or not X.columns.is_unique:
        raise ValueError(
            f"`X` must have each column of the fit once; it lacks {missing} and repeats "
            f"{list(X.columns[X.columns.duplicated()])}. Pass `X.to_numpy()` to go by position."
        )
    return X[list(names)]
