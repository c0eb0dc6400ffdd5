"""Operations on a few long rows, in the forms that are fast inside a CPU kernel."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.rows import PerRow, dot
from .._runtime.branches import in_branch, stored
from .._runtime.policy import Policy
from .._runtime.precision import namespace

T = TypeVar("T")


def in_memory(arrays: T, policy: Policy) -> T:
    """The same arrays. XLA would otherwise work them out again inside each sum that reads them."""
    if not policy.in_kernel:
        return arrays
    return in_branch(lambda: arrays, arrays, jax.tree.leaves(arrays)[0])


def centered_columns(
    X: Float[Array, "n d"], center: Float[Array, " d"], counts: PerRow, policy: Policy
) -> Float[Array, "d n"]:
    """The columns of X − center, with 0 wherever the count is 0."""

    def column(j: Array) -> PerRow:
        return jnp.where(counts > 0, lax.dynamic_index_in_dim(X, j, 1, False) - center[j], 0)

    if policy.in_kernel:
        return lax.map(column, jnp.arange(len(center)))
    return namespace(X).where(counts[None, :] > 0, X.T - center[:, None], 0)


def mixed(
    matrix: Float[Array, "k p"], rows: Float[Array, "p n"], policy: Policy
) -> Float[Array, "k n"]:
    """matrix @ rows."""
    if len(rows) == 1:
        return matrix * rows
    if not policy.in_kernel:
        return dot(matrix, rows)
    if len(matrix) == 1:  # XLA would unroll a loop of one step, and fuse it into each reader.
        return stored(lambda: dot(matrix[0], rows), rows)[None]
    return lax.map(lambda own: dot(own, rows), matrix)
