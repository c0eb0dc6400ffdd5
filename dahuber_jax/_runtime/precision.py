"""The rule that precision follows the input, whatever JAX's x64 flag says."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import unstable
from .ladder import fill, rung

AnyArray = Any  # An array of NumPy or of JAX. The two have no common type that does arithmetic.


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of `arrays` is JAX's, else NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def host_dtype(*arrays: Any) -> np.dtype:
    """float32 if every array is a float of at most 32 bits, else float64."""
    for array in arrays:
        if array.dtype.itemsize > 4 or array.dtype.kind not in "fV":  # V is bfloat16's kind.
            return np.dtype(np.float64)
    return np.dtype(np.float32)


def jax_dtype(*arrays: Any) -> np.dtype:
    """The float type that JAX's promotion gives `arrays`, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *arrays), jnp.float32)


@contextlib.contextmanager
def on_concrete_data() -> Iterator[None]:
    """A scope where float64 stays float64 and jitted calls run at once, even inside a trace."""
    with jax.enable_x64(True), unstable.outside_traces():
        yield


def _on_ladder(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """An elementwise `function` of NumPy arrays, through one program for each rung of sizes."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    size = math.prod(shape)
    if size == 0:
        return np.empty(shape, arrays[0].dtype)
    flat = [
        fill(np.empty(rung(size), v.dtype), np.broadcast_to(v, shape).ravel()) if v.ndim else v
        for v in arrays
    ]
    with on_concrete_data(), jax.default_device(unstable.synchronous_cpu()):
        return np.asarray(function(*flat)).reshape(-1)[:size].reshape(shape).copy()[()]


def elementwise(function: Callable[..., Any], *values: Any) -> AnyArray:
    """Call `function` on floats of one type: NumPy in gives NumPy out, and JAX in gives JAX out.

    The arrays among `values` set the type, and Python scalars take it.
    """
    held = [v if isinstance(v, jax.Array | int | float) else np.asarray(v) for v in values]
    arrays = [v for v in held if isinstance(v, jax.Array | np.ndarray | np.generic)]
    if namespace(*arrays) is jnp:
        return function(*(jnp.asarray(v, jax_dtype(*arrays)) for v in held))
    dtype = host_dtype(*arrays) if arrays else np.dtype(np.float64)
    return _on_ladder(function, *(np.asarray(v, dtype) for v in held))
