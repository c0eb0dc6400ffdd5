"""Every matrix factorisation that the package uses. None of them is differentiated.

On a CPU each takes one matrix at a time: jaxlib 0.10 spreads a batch over the thread pool that it
is running on and then waits, which deadlocks when as many run at once as there are cores.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._runtime.precision import namespace

T = TypeVar("T")
Square = Float[Array, "p p"]

_UNROLLED = 8  # Up to this size an accelerator's launches cost more than elimination itself.
_TINY = 32  # Up to this size elimination is as fast as a library anywhere, and fits in a kernel.
_SMALL = 96  # Up to this size LAPACK wakes threads that then spin on the cores that a batch needs.


def _never_batched_on_cpu(function: Callable[[Square], T]) -> Callable[[Square], T]:
    sequential = jax.custom_batching.sequential_vmap(function)

    @functools.wraps(function)
    def call(matrix: Square) -> T:
        if namespace(matrix) is np:
            return function(matrix)
        return lax.platform_dependent(lax.stop_gradient(matrix), cpu=sequential, default=function)

    return call


def _by_library(matrix: Square) -> Square:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


def _by_elimination(matrix: Square, unroll: bool = False) -> Square:
    size = len(matrix)
    index = jnp.arange(size, dtype=jnp.int32)

    def eliminate(k: Array, both: Array) -> Array:
        row = both[k] * lax.rsqrt(both[k, k])
        below = jnp.where(index > k, row[:size], 0)
        return jnp.where((index == k)[:, None], row[None, :], both - below[:, None] * row[None, :])

    both = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)])
    return lax.fori_loop(np.int32(0), np.int32(size), eliminate, both, unroll=unroll)[:, size:]


def inverse_cholesky(matrix: Square) -> Square:
    """L⁻¹, where LLᵀ is `matrix`; not finite unless that is positive definite."""
    if (xp := namespace(matrix)) is np:
        try:
            return xp.linalg.inv(xp.linalg.cholesky(matrix))
        except np.linalg.LinAlgError:
            return matrix * np.nan
    matrix = lax.stop_gradient(matrix)
    if len(matrix) == 1:
        return lax.rsqrt(matrix)
    if len(matrix) <= _UNROLLED:
        unrolled = functools.partial(_by_elimination, unroll=True)
        return lax.platform_dependent(matrix, cpu=_by_elimination, default=unrolled)
    if len(matrix) <= _TINY:
        return _by_elimination(matrix)
    if len(matrix) <= _SMALL:
        return lax.platform_dependent(matrix, cpu=_by_elimination, default=_by_library)
    return _never_batched_on_cpu(_by_library)(matrix)


@_never_batched_on_cpu
def eigh(matrix: Square) -> tuple[Float[Array, " p"], Square]:
    """Rising eigenvalues, and eigenvectors as columns. What is not finite counts as 0."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
    return values, vectors


def right_singular(matrix: Square) -> tuple[Float[Array, " p"], Square]:
    """Falling singular values, and right singular vectors as rows, where those values are not 0.

    They come from Jordan and Wielandt's matrix [[0, A], [Aᵀ, 0]], whose eigenvalues are ± them, to
    the same accuracy. On a GPU jaxlib batches `eigh` at any size, but an SVD only up to 32.
    """
    xp = namespace(matrix)
    size, zero = len(matrix), xp.zeros_like(matrix)
    values, vectors = eigh(xp.block([[zero, matrix], [matrix.T, zero]]))
    right = vectors[size:, size:].T[::-1]
    lengths = xp.sqrt(xp.sum(right * right, axis=1, keepdims=True))
    return xp.maximum(values[size:][::-1], 0), right / xp.where(lengths > 0, lengths, 1)
