"""Standard errors of a fit, and how far its clipping may have biased it each way.

To first order an estimate's error is a sum of one term for each row. The part of a residual
beyond ±τ is left out of that sum, which is a bias under skew. So each end of an interval restores
the clipped parts that point its way, in its centre and in its standard error.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._model.design import Design
from .._model.losses import Loss, clip
from .._numerics.rows import column_sums, count, dot, norm, weigh
from .._solvers.implicit import hessian_basis

_RESTORED = 4.0  # At most this many τ of a residual, so that one wild value has a bounded effect.


class Spread(NamedTuple):
    """For each coefficient: the sandwich standard error; and each end's shift and error."""

    stderr: Array
    down: Array
    down_stderr: Array
    up: Array
    up_stderr: Array
    df: Array


class _Terms(NamedTuple):
    """Each row's terms in θ's error, as (p, n) arrays in units of the typical score."""

    kept: Array
    clipped: Array
    inflation: Array  # 1/(1 − leverage), which makes up for a row's pull on its own residual.
    identified: Array  # The projection onto the directions that the rows determine.


def _terms(design: Design, loss: Loss, r: Array, tau: Array, weights: Any, unit: Array) -> _Terms:
    # At zero scale nothing is kept, and the interval is that of least squares.
    collapsed = tau == 0
    curvatures = jnp.where(collapsed, 1, loss.curvature(r, tau))
    scores = loss.score(r, tau)
    clipped = jnp.where(collapsed, r, clip(r - scores, _RESTORED * tau))

    basis = hessian_basis(design, weights, weigh(curvatures, weights), design.present)
    columns = jnp.pad(design.X.T, ((1, 0), (0, 0)), constant_values=design.intercept)
    whitened = dot(basis.T, columns)
    pulls = dot(basis, whitened)
    slack = 1 - curvatures * column_sums(whitened**2)
    # A row that is fitted exactly shows no noise of its own, so it borrows the typical one.
    exact = slack < jnp.finfo(r.dtype).eps ** 0.4
    kept = pulls * jnp.where(exact, 1, scores / unit)[None, :]
    identified = dot(pulls * weigh(curvatures, weights)[None, :], columns.T)
    inflation = 1 / jnp.where(exact, 1, slack)[None, :]
    return _Terms(kept, pulls * (clipped / unit)[None, :], inflation, identified)


def spread(
    loss: Loss,
    intercept: bool,
    two_step: bool,
    X: Array,
    center: Array,
    r: Array,
    weights: Any,
    tau: Array,
    second_shift: Array,
    second_tau: Array,
) -> Spread:
    """For one fit, intercept first. X is about `center`, and r is the first step's residuals."""
    if weights is not None:
        X, r = jnp.where(weights[:, None] != 0, X, 0), jnp.where(weights != 0, r, 0)
    design, n = Design(X, jnp.zeros_like(center), intercept).copied(), count(r, weights)
    sizes = jnp.abs(jnp.where(tau > 0, loss.score(r, tau), r))
    largest = jnp.maximum(jnp.max(sizes), jnp.finfo(r.dtype).tiny)
    unit = jnp.maximum(
        largest * norm(sizes / largest, weights) / jnp.sqrt(n), jnp.finfo(r.dtype).tiny
    )
    kept, clipped, inflation, identified = _terms(design, loss, r, tau, weights, unit)

    if two_step:
        # The slopes are unbiased by assumption. The level is a mean, moved by their errors.
        mean = _terms(Design.of_mean(r), loss, r - second_shift, second_tau, weights, unit)
        kept = kept + jnp.where(tau == 0, clipped, 0)
        mean_row = dot(weigh(jnp.ones_like(r), weights), X) / n
        kept = jnp.vstack([mean.kept[0] - dot(mean_row, kept[1:]), kept[1:]])
        clipped = jnp.vstack([mean.clipped, jnp.zeros_like(clipped[1:])])

    # The intercept is the level less center · slopes.
    to_origin = jnp.eye(design.width, dtype=r.dtype).at[1:, 0].set(-center)
    kept, clipped = (jnp.vstack([v[0] - dot(center, v[1:]), v[1:]]) for v in (kept, clipped))
    counts = weigh(jnp.ones_like(r), weights)

    # A coefficient is identified if the projection leaves it alone, in standardised terms.
    scale = jnp.concatenate([jnp.ones(1, r.dtype), jnp.max(jnp.abs(X), axis=0)])
    scale = jnp.where(scale > 0, scale, 1)[:, None]
    lost = jnp.max(jnp.abs(dot(identified.T, to_origin) - to_origin) / scale, axis=0)
    unknown = lost > 0.01 * jnp.max(jnp.abs(to_origin) / scale, axis=0)

    def error(terms: Array) -> Array:
        terms = terms * inflation
        size = jnp.maximum(jnp.max(jnp.abs(terms), axis=1), jnp.finfo(r.dtype).tiny)
        length = jnp.sqrt(dot((terms * (1 / size)[:, None]) ** 2, counts))
        return jnp.where(unknown, jnp.inf, unit * size * length)

    down, up = jnp.minimum(clipped, 0), jnp.maximum(clipped, 0)
    all_clipped = (tau == 0) | ((second_tau == 0) & (jnp.arange(design.width) == 0))
    return Spread(
        error(kept + jnp.where(all_clipped[:, None], clipped, 0)),
        unit * dot(down, counts),
        error(kept + down),
        unit * dot(up, counts),
        error(kept + up),
        jnp.broadcast_to(n - jnp.round(jnp.trace(identified)), unknown.shape),
    )
