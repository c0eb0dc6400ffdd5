"""The covariance whose entries are tuning-free means over all pairs of rows.

Arrays are as in `gram.py`.
"""

import math

import jax
import numpy as np

from .._model.losses import Loss
from .._model.problem import Problem
from .._numerics.rows import triangle_positions
from .._runtime.precision import AnyArray, namespace
from .gram import Columns, Outcome, robust_means, with_diagonal
from .pieces import map_pieces

_AT_ONCE = 2**20  # Products of differences: 8 MiB in float64.
_MARGIN = 0.5  # A blend's least eigenvalue is at least this share of the Gram matrix's.


def _pairs(rows: Problem) -> Problem:
    """Each column's differences over √2, with their counts or weights, and z."""
    xp, (d, n) = namespace(rows.y), rows.y.shape[-2:]
    first, second = np.triu_indices(n, 1)
    mass: AnyArray = rows.mass
    pairs, n_pairs = Problem(None), xp.asarray(len(first), rows.y.dtype)
    if rows.weights is not None:
        pairs = Problem(None, weights=mass[..., first] * mass[..., second])
        n_pairs = (pairs.weights > 0).sum(axis=-1, dtype=mass.dtype)
    elif rows.counts is not None:
        # A row that counts several times pairs with itself: one zero difference stands for all.
        repeats = xp.maximum(mass * (mass - 1) / 2, 0).sum(axis=-1, keepdims=True)
        counts = xp.concatenate([mass[..., first] * mass[..., second], repeats], -1)
        pairs, n_pairs = Problem(None, counts=counts), counts.sum(axis=-1)
        first, second = np.append(first, 0), np.append(second, 0)
    n = xp.asarray(n, rows.y.dtype) if mass is None else mass.sum(axis=-1)
    z = xp.maximum((n - 1) / 2 * (2 * math.log(d) + xp.log(xp.maximum(n, 2))), 0.5)
    # If z reaches the number of pairs, no τ exists. A tiny z gives the sample moment instead.
    z = xp.where(z < n_pairs, z, xp.finfo(z.dtype).eps)
    differences = (rows.y.take(first, axis=-1) - rows.y.take(second, axis=-1)) * 0.5**0.5
    return pairs._replace(y=differences, z=z)


def _moments(rows: Problem, loss: Loss) -> tuple[AnyArray, Outcome]:
    """For one axis of replications."""
    xp, d, pairs = namespace(rows.y), rows.y.shape[-2], _pairs(rows)

    first, second = np.triu_indices(d)

    def entries(chosen: AnyArray) -> tuple[AnyArray, Outcome]:
        products = pairs.y.take(xp.take(first, chosen), axis=-2)
        products *= pairs.y.take(xp.take(second, chosen), axis=-2)
        means, _, outcome = robust_means(pairs._replace(y=products), loss)
        return jax.tree.map(lambda leaf: leaf.T, (means, outcome))

    means, outcome = map_pieces(entries, len(first), _AT_ONCE * d // pairs.y.size, xp is np)
    return means.T[:, triangle_positions(first, second)], outcome.over(0)


def pairwise_moments(columns: Columns, loss: Loss) -> tuple[AnyArray, Outcome]:
    """The matrices of means of (x − x′)(x − x′)ᵀ/2, which may be indefinite."""
    xp, (*batch, d, n) = namespace(columns.deviations), columns.deviations.shape
    count = math.prod(batch)

    def flat(values: AnyArray) -> AnyArray:
        return xp.broadcast_to(values, (*batch, *values.shape[-2:])).reshape(count, -1, n)

    rows = Problem(columns.deviations, counts=columns.counts, weights=columns.weights)
    rows = jax.tree.map(flat, rows)

    def of_replications(chosen: AnyArray) -> tuple[AnyArray, Outcome]:
        return _moments(jax.tree.map(lambda values: values[chosen], rows), loss)

    moments, outcome = jax.tree.map(
        lambda leaf: leaf.reshape((*batch, *leaf.shape[1:])),
        map_pieces(of_replications, count, 4 * _AT_ONCE // (d * n) ** 2, xp is np),
    )
    return moments * (columns.units[..., :, None] * columns.units[..., None, :]), outcome


def blended(cov: AnyArray, correlations: AnyArray) -> AnyArray:
    """`cov` with its correlations moved toward these, just far enough to keep the margin.

    The least eigenvalue is concave, so that of a blend is at least the blend of the two.
    """
    xp = namespace(cov)
    variances = xp.diagonal(cov, axis1=-2, axis2=-1)
    scale = xp.sqrt(xp.where(variances > 0, variances, 1))
    scales = scale[..., :, None] * scale[..., None, :]

    def least_eigenvalue(matrices: AnyArray) -> AnyArray:
        finite = xp.where(xp.isfinite(matrices), matrices, 0)
        return xp.linalg.eigvalsh(with_diagonal(finite, xp.ones_like(scale)))[..., :1, None]

    own, target = least_eigenvalue(cov / scales), least_eigenvalue(correlations)
    is_short = own < _MARGIN * target
    share = xp.where(is_short, _MARGIN * target - own, 0) / xp.where(is_short, target - own, 1)
    # Where the target is singular, both eigenvalues may be only rounding.
    share = xp.where(target > 8 * cov.shape[-1] * xp.finfo(cov.dtype).eps, share, 1)
    return (1 - share) * cov + share * correlations * scales
