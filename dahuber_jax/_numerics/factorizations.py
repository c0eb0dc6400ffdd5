"""Every matrix factorisation that the package uses. None of them is differentiated.

On a CPU each takes one matrix at a time: jaxlib 0.10 spreads a batch over the thread pool that it
is running on and then waits, which deadlocks when as many run at once as there are cores.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import control

_SMALL = 96


def _never_batched_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    sequential = jax.custom_batching.sequential_vmap(function)

    @functools.wraps(function)
    def call(*arrays: Array) -> Any:
        return (sequential if control.on_cpu() else function)(*lax.stop_gradient(arrays))

    return call


@_never_batched_on_cpu
def _library_inverse_cholesky(matrix: Array) -> Array:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


def inverse_cholesky(matrix: Array) -> Array:
    """L⁻¹, where LLᵀ is `matrix`; not finite unless that is positive definite."""
    size = len(matrix)
    if size > _SMALL or not control.on_cpu():
        return _library_inverse_cholesky(matrix)
    # On small matrices LAPACK wakes threads that then spin on the cores that a batch needs.
    index = jnp.arange(size, dtype=jnp.int32)

    def eliminate(k: Array, both: Array) -> Array:
        row = both[k] * lax.rsqrt(both[k, k])
        below = jnp.where(index > k, row[:size], 0)
        return jnp.where((index == k)[:, None], row[None, :], both - below[:, None] * row[None, :])

    both = jnp.hstack([lax.stop_gradient(matrix), jnp.eye(size, dtype=matrix.dtype)])
    return lax.fori_loop(jnp.int32(0), jnp.int32(size), eliminate, both)[:, size:]


@_never_batched_on_cpu
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, and eigenvectors as columns. What is not finite counts as 0."""
    values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(matrix), matrix, 0))
    return values, vectors


@_never_batched_on_cpu
def right_singular(matrix: Array) -> tuple[Array, Array]:
    """Falling singular values, and right singular vectors as rows."""
    _, values, vectors = jnp.linalg.svd(jnp.where(jnp.isfinite(matrix), matrix, 0))
    return values, vectors
