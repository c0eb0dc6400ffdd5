"""Bases in which a design is orthonormal, found from Gram matrices alone.

A basis is a matrix T with TᵀGT = I on the range of G, so TTᵀ is a pseudo-inverse of G. Gram
matrices are sums over rows, so the design is never copied or gathered from other devices.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from .._runtime.precision import namespace
from .factorizations import eigh, inverse_cholesky, right_singular
from .rows import dot


def cholesky_basis(gram: Array, used: Array) -> tuple[Array, Array]:
    """A basis for the `used` columns, and whether they are conditioned well enough to trust it."""
    xp, info = namespace(gram), np.finfo(gram.dtype)
    identity = xp.eye(len(gram), dtype=gram.dtype)
    gram = xp.where(used[:, None] & used[None, :], gram, identity)
    basis = inverse_cholesky(gram).T
    diagonal = xp.sum(gram * identity, axis=1)
    inflation = diagonal * xp.sum(basis * basis, axis=1)
    sound = (inflation < info.eps**-0.5) & (diagonal > info.tiny / info.eps)
    return xp.where(used[:, None], basis, 0), xp.all(sound)


def rank_revealing_basis(
    gram_in: Callable[[Array], Array], start: Array, coarseness: Array
) -> tuple[Array, Array]:
    """A basis for any design, with zero columns past its rank; and the rank.

    Args:
        gram_in: gives the Gram matrix of the design times a matrix.
        start: a matrix that brings the columns to one scale. Solutions have least norm there.
        coarseness: how many times eps each of those columns is uncertain by.
    """
    xp, eps, size = namespace(start), np.finfo(start.dtype).eps, len(start)

    def spectrum(transform: Array) -> tuple[Array, Array]:
        values, vectors = eigh(gram_in(transform))
        return xp.sqrt(xp.maximum(values, 0)), vectors

    # One Gram matrix resolves singular values down to √eps. A second, in the basis that the
    # first gives, resolves them down to eps, as a QR factorisation would.
    first, first_vectors = spectrum(start)
    largest = xp.where(first[-1] > 0, first[-1], 1)
    first = xp.maximum(first, 2 * eps**0.5 * largest)
    second, second_vectors = spectrum(dot(start, first_vectors / first[None, :]))
    root = dot(second[:, None] * second_vectors.T, first[:, None] * first_vectors.T)

    singular, directions = right_singular(root / coarseness[None, :])
    # The rounding of the steps above is a few tens of eps, and grows slowly with the size.
    kept = singular > (64 + size**0.5) * eps * largest
    inverse = xp.where(kept, 1 / xp.where(kept, singular, 1), 0)
    basis = dot(start, directions.T * inverse[None, :] / coarseness[:, None])
    return basis, xp.sum(kept.astype(start.dtype))
