"""Eigenvalues of a small symmetric matrix by Jacobi's method, for kernels, which have no LAPACK."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

Square = Float[Array, "p p"]

_MOST_SWEEPS = 50  # Ten are typical, and 20 for 50 eigenvalues that span all of float64's digits.


class _Rotated(NamedTuple):
    matrix: Square
    vectors: Square  # As rows.
    rounds: Int[Array, ""]


def _round(at: _Rotated) -> _Rotated:
    """Rotate each row i of the first half with row i of the second, and then change partners."""
    matrix = at.matrix
    half = len(matrix) // 2
    diagonal, between = jnp.diagonal(matrix), jnp.diagonal(matrix, half)
    gap = (diagonal[half:] - diagonal[:half]) / 2
    reach = gap + jnp.copysign(jnp.hypot(gap, between), gap)
    tangent = jnp.where(reach == 0, 0, between / reach)[:, None]
    cosine = lax.rsqrt(1 + tangent * tangent)

    # As in a round-robin tournament, the first row stays and the others move round one ring.
    ring, order = np.r_[1:half, 2 * half - 1 : half - 1 : -1], np.arange(2 * half, dtype=np.int32)
    order[ring] = np.roll(ring, 1)

    def rotated(rows: Square) -> Square:
        top, bottom = cosine * rows[:half], cosine * rows[half:]
        return jnp.concatenate([top - tangent * bottom, bottom + tangent * top])[order]

    return _Rotated(rotated(rotated(matrix).T), rotated(at.vectors), at.rounds + 1)


def _continues(at: _Rotated) -> Bool[Array, ""]:
    """After each whole sweep the rows are back in their order, and the loop may end."""
    size, sweep = jnp.abs(at.matrix), len(at.matrix) - 1
    off_diagonal = jnp.where(jnp.eye(len(size), dtype=bool), 0, size)
    is_rough = jnp.max(off_diagonal) > 2 * jnp.finfo(size.dtype).eps * jnp.max(size)
    return (at.rounds % sweep > 0) | (is_rough & (at.rounds < _MOST_SWEEPS * sweep))


def eigh(matrix: Square) -> tuple[Square, Float[Array, " p"]]:
    """As `lax.linalg.eigh`: the eigenvectors as columns, and the rising eigenvalues."""
    size = len(matrix)
    even = jnp.pad(matrix, (0, size % 2))
    start = _Rotated(even, jnp.eye(len(even), dtype=matrix.dtype), jnp.int32(0))
    even, vectors, _ = lax.while_loop(_continues, _round, start)
    values, index = jnp.diagonal(even)[:size], jnp.arange(size, dtype=jnp.int32)
    is_earlier = (values[None, :] == values[:, None]) & (index[None, :] < index[:, None])
    ranks = jnp.sum((values[None, :] < values[:, None]) | is_earlier, axis=1, dtype=jnp.int32)
    order = jnp.argmax(ranks[None, :] == index[:, None], axis=1)
    return vectors[order, :size].T, values[order]
