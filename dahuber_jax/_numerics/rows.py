"""Sums over observations: weighted or not, and in cache-sized slices where the data is large."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from .._runtime.folds import fold
from .._runtime.policy import LARGE, PORTABLE, Policy, full_precision
from .._runtime.precision import namespace

T = TypeVar("T")
Scalar = Float[Array, ""]
PerRow = Float[Array, " n"]

_SLICE = 2**15  # Values that, with a few temporaries, fit the L2 cache.
_SHORT = 4096  # XLA vectorises a sum of fewer values than this only as a product.


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision: accelerators default to TF32."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision=full_precision())


def cross_product(
    rows: Float[Array, "n d"], weights: PerRow | None, policy: Policy = PORTABLE
) -> Float[Array, "d d"]:
    """rowsᵀ diag(weights) rows. A kernel has no library to call, so it sums one triangle."""
    columns = rows.T
    if not policy.in_kernel or not rows.size:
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


def total(values: PerRow, weights: PerRow | None = None) -> Scalar:
    """The weighted sum of a vector."""
    values = weigh(values, weights)
    is_product = values.size <= _SHORT and namespace(values) is jnp
    return dot(values, jnp.ones_like(values)) if is_product else values.sum()


def column_sums(rows: Float[Array, "n d"]) -> Float[Array, " d"]:
    # A few rows are added in one fused pass, where a reduction of wide rows is slow.
    return sum(rows[1:], rows[0]) if len(rows) <= 8 else jnp.sum(rows, axis=0)


def totals(terms: dict[str, PerRow], weights: PerRow | None, policy: Policy) -> dict[str, Scalar]:
    """Several weighted sums. An accelerator takes them in one pass, and so stores no term."""
    if not policy.is_one_accelerator:
        return {name: total(term, weights) for name, term in terms.items()}
    sums = fold(*((lax.add, weigh(term, weights)) for term in terms.values()))
    return dict(zip(terms, sums, strict=True))


def norm(values: PerRow, weights: PerRow | None = None) -> Scalar:
    return jnp.sqrt(total(values * values, weights))


def count(rows: Float[Array, "n *d"], weights: PerRow | None) -> Scalar:
    """n: the number of observations in `rows`."""
    return jnp.asarray(len(rows), rows.dtype) if weights is None else total(weights)


def largest(values: Array) -> Array:
    return jnp.max(values, axis=-1)


def smallest(values: Array) -> Array:
    return jnp.min(values, axis=-1)


def smallest_positive(values: PerRow) -> Scalar:
    return smallest(jnp.where(values > 0, values, jnp.inf))


def typical_row(
    rows: Float[Array, "n *d"], weights: PerRow | None, n_rows: Int[Array, ""] | None = None
) -> Float[Array, " *d"]:
    """The median of three observed rows: a cheap origin that one wild value cannot move.

    Being a data value, it leaves ties and constant columns exactly zero. `n_rows` says that the
    observed rows are the first so many.
    """
    n = len(rows)
    if weights is None or n_rows is not None:
        last = n - 1 if n_rows is None else jnp.maximum(n_rows.astype(jnp.int32) - 1, 0)
        a, b, c = rows[0], rows[last >> 1], rows[last]
    else:
        index = jnp.arange(n, dtype=jnp.int32)
        last = largest(jnp.where(weights > 0, index, 0))
        observed = jnp.where(weights > 0, index, last)
        middle = smallest(jnp.where(observed >= last >> 1, observed, last))
        a, b, c = rows[smallest(observed)], rows[middle], rows[last]
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


def _slice_length(rows: Array, least: int, policy: Policy) -> int:
    if rows.size <= LARGE or not policy.streams_rows:
        return len(rows)
    fitting = _SLICE // math.prod(rows.shape[1:])
    # Rows so wide that few fit are best added in the smallest groups.
    return min(len(rows), least if fitting <= 64 else max(least, fitting))


def _slice(arrays: Any, start: Any, length: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), arrays)


def reduce_rows(
    function: Callable[..., T],
    *arrays: Any,
    policy: Policy = PORTABLE,
    combine: Callable[[Array, Array], Array] = jnp.add,
    least: int = 16,
) -> T:
    """`function(*arrays)` for a function that sums over rows, with no temporary of full size."""
    n, length = len(arrays[0]), _slice_length(arrays[0], least, policy)
    if length == n:
        return function(*arrays)
    head = n % length or length

    def add_slice(i: Array, sums: T) -> T:
        return jax.tree.map(combine, sums, function(*_slice(arrays, head + i * length, length)))

    return lax.fori_loop(0, (n - head) // length, add_slice, function(*_slice(arrays, 0, head)))


def map_rows(
    function: Callable[[Array], Array], rows: Float[Array, "n d"], policy: Policy = PORTABLE
) -> PerRow:
    """`function(rows)` for a function that gives one number for each row, slice by slice."""
    n, length = len(rows), _slice_length(rows, 16, policy)
    if length == n:
        return function(rows)

    def write_slice(i: Array, result: Array) -> Array:
        start = jnp.minimum(i * length, n - length)
        return lax.dynamic_update_slice(result, function(_slice(rows, start, length)), (start,))

    return lax.fori_loop(0, -(-n // length), write_slice, jnp.zeros(n, rows.dtype))
