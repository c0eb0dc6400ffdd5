"""Sums over observations: weighted or not, and in cache-sized blocks where the data is large."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime import kernels
from . import control

T = TypeVar("T")

LARGE = 2**19  # Elements in an array that is too large to copy freely.
_BLOCK = 2**15


def _dot_in_kernel(a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return total(a * jnp.broadcast_to(b, a.shape))
    if a.ndim == 2:
        return lax.map(lambda column: dot(column, a.T), b.T).T
    if len(a) > 32:
        return dot(b.T, a)
    return sum((a[k] * b[k] for k in range(len(a))), jnp.zeros(b.shape[1], b.dtype))


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision: accelerators default to TF32."""
    if kernels.is_inside():
        return _dot_in_kernel(a, b)
    # A CPU always gives full precision, and newer JAX is ten times slower there if asked for it.
    implied = control.on_cpu() and jax.__version_info__ >= (0, 11)
    return jnp.matmul(a, b, precision="default" if implied else "highest")


def cross_product(rows: Array, weights: Array | None) -> Array:
    """rowsᵀ diag(weights) rows."""
    columns = rows.T
    if not kernels.is_inside() or not rows.size:
        return dot(weigh(columns, None if weights is None else weights[None, :]), rows)
    first, second = (index.astype(np.int32) for index in np.tril_indices(len(columns)))
    sums = lax.map(lambda ij: total(columns[ij[0]] * columns[ij[1]], weights), (first, second))
    return sums[triangle_positions(first, second)]


def triangle_positions(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each entry of a symmetric matrix, its place in this list of one triangle's entries."""
    positions = np.empty((rows[-1] + 1,) * 2, np.int32)
    positions[rows, columns] = positions[columns, rows] = np.arange(len(rows))
    return positions


def weigh(values: Array, weights: Array | None) -> Array:
    return values if weights is None else values * weights


def total(values: Array, weights: Array | None = None) -> Array:
    """The weighted sum of a vector."""
    values = weigh(values, weights)
    if kernels.is_inside():
        return kernels.fold((lax.add, values))[0]
    if control.on_cpu() and values.size <= 4096:
        return dot(values, jnp.ones_like(values))  # XLA vectorises this, but not a short sum.
    return jnp.sum(values)


def column_sums(rows: Array) -> Array:
    if control.on_cpu() and len(rows) <= 8:
        return sum(rows[1:], rows[0])  # One fused pass, where a reduction of wide rows is slow.
    return total(rows.T) if kernels.is_inside() else jnp.sum(rows, axis=0)


def product_total(a: Array, b: Array, weights: Array | None) -> Array:
    """`total(a * b, weights)`, in the form that XLA sums over a batch without storing it."""
    return total(a * b, weights) if kernels.is_inside() else jnp.sum(weigh(a * b, weights))


def norm(values: Array, weights: Array | None = None) -> Array:
    return jnp.sqrt(total(values * values, weights))


def count(rows: Array, weights: Array | None) -> Array:
    """n: the number of observations in `rows`."""
    return jnp.asarray(len(rows), rows.dtype) if weights is None else total(weights)


def largest(values: Array) -> Array:
    return kernels.fold((lax.max, values))[0] if kernels.is_inside() else jnp.max(values, axis=-1)


def smallest(values: Array) -> Array:
    return kernels.fold((lax.min, values))[0] if kernels.is_inside() else jnp.min(values, axis=-1)


def smallest_positive(values: Array) -> Array:
    return smallest(jnp.where(values > 0, values, jnp.inf))


def typical_row(rows: Array, weights: Array | None, n_rows: Array | None = None) -> Array:
    """The median of three observed rows: a cheap origin that one wild value cannot move.

    Being a data value, it leaves ties and constant columns exactly zero. `n_rows` says that the
    observed rows are the first so many.
    """
    n = len(rows)
    if weights is None or n_rows is not None:
        last = n - 1 if n_rows is None else jnp.maximum(n_rows.astype(jnp.int32) - 1, 0)
        a, b, c = rows[0], rows[last // 2], rows[last]
    else:
        index = jnp.arange(n, dtype=jnp.int32)
        last = largest(jnp.where(weights > 0, index, 0))
        observed = jnp.where(weights > 0, index, last)
        middle = smallest(jnp.where(observed >= last // 2, observed, last))
        a, b, c = rows[smallest(observed)], rows[middle], rows[last]
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


def _block_length(rows: Array, least: int) -> int:
    if rows.size <= LARGE or not control.on_cpu() or control.may_be_sharded():
        return len(rows)
    fitting = _BLOCK // math.prod(rows.shape[1:])
    return min(len(rows), least if fitting <= 64 else max(least, fitting))


def _slice(arrays: Any, start: Any, length: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), arrays)


def reduce_rows(
    function: Callable[..., T],
    *arrays: Any,
    combine: Callable[[Array, Array], Array] = jnp.add,
    least: int = 16,
) -> T:
    """`function(*arrays)` for a function that sums over rows, with no temporary of full size."""
    n, length = len(arrays[0]), _block_length(arrays[0], least)
    if length == n:
        return function(*arrays)
    head = n % length or length

    def add_block(i: Array, sums: T) -> T:
        return jax.tree.map(combine, sums, function(*_slice(arrays, head + i * length, length)))

    return lax.fori_loop(0, (n - head) // length, add_block, function(*_slice(arrays, 0, head)))


def map_rows(function: Callable[[Array], Array], rows: Array) -> Array:
    """`function(rows)` for a function that gives one number for each row, block by block."""
    n, length = len(rows), _block_length(rows, 16)
    if length == n:
        return function(rows)

    def write_block(i: Array, result: Array) -> Array:
        start = jnp.minimum(i * length, n - length)
        return lax.dynamic_update_slice(result, function(_slice(rows, start, length)), (start,))

    return lax.fori_loop(0, -(-n // length), write_block, jnp.zeros(n, rows.dtype))
