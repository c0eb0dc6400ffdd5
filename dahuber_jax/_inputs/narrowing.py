"""Bringing data down to float32 without losing its digits to an offset, such as a timestamp's."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._numerics.rows import typical_row
from .._runtime.precision import host_dtype, jax_dtype, namespace


def narrowed(array: Any, axis: int, dtype: np.dtype) -> tuple[Any, Any]:
    """`array` in `dtype`, less a typical value along `axis`; and that origin, exact in `dtype`.

    The origin is `None` where the plain conversion loses nothing.
    """
    is_long_integer = array.dtype.kind in "iu" and array.dtype.itemsize >= dtype.itemsize
    if isinstance(array, np.ndarray) and host_dtype(array).itemsize > dtype.itemsize:
        sample = np.moveaxis(array, axis, 0)[:: max(1, array.shape[axis] // 101)]
        with warnings.catch_warnings(action="ignore"):  # A slice may be all NaN.
            origin = np.nanmedian(sample.astype(np.float64), axis=0).astype(dtype)
        origin = np.where(np.isfinite(origin), origin, 0)
        return jnp.asarray(array - np.expand_dims(origin, axis).astype(np.float64), dtype), origin
    if is_long_integer and not isinstance(array, np.ndarray):
        # The high and the low bits each fit a float exactly.
        high, low = ((array >> 8) << 8).astype(dtype), (array & 255).astype(dtype)
        top = typical_row(jnp.moveaxis(high, axis, 0), None)
        return (high - jnp.expand_dims(top, axis)) + low, top
    return jnp.asarray(array, dtype), None


def offsets(X: Any, center: Any) -> Any:
    """X − center, in the precision that the two call for and with no digits lost on the way."""
    if namespace(X, center) is np:
        return X - center[..., None, :]
    dtype = jax_dtype(X, center)
    X, origin = narrowed(X, -2, dtype)
    center = jnp.asarray(center, dtype)
    if origin is not None:
        center = jnp.subtract(*jnp.broadcast_arrays(center, origin))
    return jnp.subtract(*jnp.broadcast_arrays(X, center[..., None, :]))
