"""Turning what users hold into plain numeric arrays, or saying why that cannot be done."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jaxtyping import Bool

from .._runtime.policy import is_off_host
from .._runtime.precision import AnyArray, host_dtype, namespace
from .frames import as_frame, has_index

SPARSE_LIMIT = 100_000_000  # Entries of the dense copy: 800 MB in float64.

_DATE_REMEDY = "Convert dates to numbers, such as days since the first one."
_DURATION_REMEDY = "Convert durations to numbers, such as seconds."
_TEXT_REMEDY = "Convert numbers with pandas.to_numeric, and categories with pandas.get_dummies."
_REMEDIES = {  # By NumPy's kind of type, or by narwhals's class.
    "M": _DATE_REMEDY,
    "m": _DURATION_REMEDY,
    "c": "Pass its real and imaginary parts separately.",
    nw.Date: _DATE_REMEDY,
    nw.Datetime: _DATE_REMEDY,
    nw.Duration: _DURATION_REMEDY,
}


def _not_numbers(name: str, dtype: Any, kind: Any) -> ValueError:
    remedy = _REMEDIES.get(kind, _TEXT_REMEDY)
    return ValueError(f"{name} must hold real numbers, but its type is {dtype}. {remedy}")


def _numeric(array: Any, name: str) -> AnyArray:
    if array.dtype.kind in "fiub" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind != "O":
        raise _not_numbers(name, array.dtype, array.dtype.kind)
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"{name} must hold real numbers, but it holds text. {_TEXT_REMEDY}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}.") from None


def _from_column(column: nw.Series[Any], name: str) -> AnyArray:
    """A column's numbers, with NaN for its nulls."""
    dtype = column.dtype
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128) or (
        dtype == nw.Boolean and column.null_count()
    ):
        column = column.cast(nw.Float64)
    elif not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
        raise _not_numbers(name, dtype, type(dtype))
    array = column.to_numpy()
    if array.dtype == object:
        array = np.where(column.is_null().to_numpy(), np.nan, array)
    return _numeric(array, name)


def _from_table(table: nw.DataFrame[Any], name: str) -> np.ndarray:
    columns = [_from_column(c, f"Column {c.name!r} of {name}") for c in table.iter_columns()]
    if not columns:
        return np.empty(table.shape)
    return np.stack(columns, dtype=host_dtype(*columns)).T


def _from_sparse(matrix: Any, name: str) -> AnyArray:
    if math.prod(matrix.shape) > SPARSE_LIMIT:
        raise ValueError(
            f"{name} is a sparse matrix of shape {matrix.shape}. The fits need a dense copy, and "
            f"make none of over {SPARSE_LIMIT:,} entries. Pass .toarray() if you have the memory."
        )
    dense = matrix.todense()
    return _numeric(namespace(dense).asarray(dense), name)


def _holds_masks(items: Any) -> bool:
    """Whether a list has a masked array or value in it, at any depth."""
    if not isinstance(items, list | tuple):
        return False
    kinds = set(map(type, items)) - {float, int}
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return bool(kinds & {list, tuple}) and any(map(_holds_masks, items))


def _as_masked(items: Any) -> np.ma.MaskedArray:
    return np.ma.stack(list(map(_as_masked, items))) if _holds_masks(items) else np.ma.array(items)


def as_array(value: Any, name: str) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array, uncopied where possible.

    Nulls become NaN. A masked array gives its data, and `mask_of` gives the rest.
    """
    name = f"`{name}`"
    if isinstance(value, np.ndarray):
        return _numeric(np.asarray(value), name)
    if isinstance(value, jax.Array):
        return _numeric(value, name)
    if has_index(value):
        # narwhals takes longer than a small fit to read types that are NumPy's already.
        dtypes = set(value.dtypes) if value.ndim == 2 else {value.dtype}
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes):
            return value.to_numpy(host_dtype(*(np.empty(0, dtype) for dtype in dtypes)))
    if (frame := as_frame(value)) is not None:
        return (
            _from_column(frame, name) if isinstance(frame, nw.Series) else _from_table(frame, name)
        )
    if hasattr(value, "todense"):
        return _from_sparse(value, name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], jax.Array):
        return _numeric(jnp.asarray(value), name)
    try:
        array: AnyArray = np.asarray(_as_masked(value) if _holds_masks(value) else value)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} has rows of unequal length. Pad them with NaN and pass nan_policy='omit'."
        ) from None
    return _numeric(array, name)


def mask_of(value: Any) -> Bool[np.ndarray, "..."] | None:
    """Where a masked array, or a list of them, is masked; `None` if nowhere."""
    if type(value) is np.ndarray:
        return None
    if _holds_masks(value):
        value = _as_masked(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.getmaskarray(value)
    return None


def filled(value: Any, name: str, filler: float) -> AnyArray:
    """`as_array`, with `filler` in place of what is masked."""
    array, mask = as_array(value, name), mask_of(value)
    return array if mask is None else np.where(mask, filler, array)


def nan_filled(value: Any, name: str) -> AnyArray:
    return filled(value, name, np.nan)


def for_reading(array: AnyArray) -> AnyArray:
    """The array as NumPy's if that copies nothing. JAX would compile for each new shape."""
    return array if isinstance(array, np.ndarray) or is_off_host(array) else np.asarray(array)


def rearranged(function: Callable[..., AnyArray], *arrays: AnyArray) -> AnyArray:
    """`function(*arrays)`, run by NumPy where it can be. It is JAX's if the first array is."""
    first, result = arrays[0], function(*map(for_reading, arrays))
    if isinstance(first, jax.Array) and not isinstance(result, jax.Array):
        return jax.device_put(result, *first.devices() if first.committed else ())
    return result
