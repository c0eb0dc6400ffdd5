"""Operations on a few long rows, in the forms that are fast inside a CPU kernel."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.rows import dot
from .._runtime.branches import in_branch
from .._runtime.policy import Policy

T = TypeVar("T")


def in_memory(arrays: T, policy: Policy) -> T:
    """The same arrays. XLA would otherwise work them out again inside each sum that reads them."""
    if not policy.in_kernel:
        return arrays
    return in_branch(lambda: arrays, arrays, jax.tree.leaves(arrays)[0])


def by_column(X: Float[Array, "n d"], policy: Policy) -> Float[Array, "d n"]:
    if not policy.in_kernel:
        return X.T
    return lax.map(lambda j: lax.dynamic_index_in_dim(X, j, 1, False), jnp.arange(X.shape[1]))


def mixed(
    matrix: Float[Array, "k p"], rows: Float[Array, "p n"], policy: Policy
) -> Float[Array, "k n"]:
    """matrix @ rows."""
    if len(rows) == 1:
        return matrix * rows
    return lax.map(lambda own: dot(own, rows), matrix) if policy.in_kernel else dot(matrix, rows)
