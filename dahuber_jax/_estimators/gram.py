"""Columns clipped at the bounds that their variances imply, and their Gram matrix.

Everything here takes NumPy or JAX arrays with any batch axes, under free rank promotion.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._model.losses import FAR, Loss
from .._model.problem import Problem, Settings, Status
from .._model.weights import kish_scaled
from .._numerics.rows import dot, weigh
from .._runtime.precision import AnyArray, namespace
from .mean import fit_mean


class Outcome(NamedTuple):
    """How several means ended: the count with τ = 0, and the worst status and iterations."""

    n_fallback: AnyArray
    status: AnyArray
    n_iter: AnyArray

    @staticmethod
    def of_both(first: "Outcome", second: "Outcome") -> "Outcome":
        xp = namespace(*first)
        worst = (xp.maximum(a, b) for a, b in zip(first[1:], second[1:], strict=True))
        return Outcome(first.n_fallback + second.n_fallback, *worst)

    def over(self, axis: int) -> "Outcome":
        n_fallback = self.n_fallback.sum(axis, dtype=np.int32)
        return Outcome(n_fallback, self.status.max(axis), self.n_iter.max(axis))


class Columns(NamedTuple):
    """The data with the observations on the last axis, and an axis of columns before it.

    Attributes:
        deviations: from the means, in `units`.
        clipped: the same, within their bounds.
        rms: the root mean square of those, or 1 for a constant column.
        counts, weights: of shape (..., 1, n). The weights sum to Kish's n.
        shares: each row's share of a mean, or `None` for equal ones.
    """

    means: AnyArray
    variances: AnyArray
    units: AnyArray
    deviations: AnyArray
    clipped: AnyArray
    rms: AnyArray
    counts: AnyArray | None
    weights: AnyArray | None
    shares: AnyArray | None
    outcome_of_means: Outcome
    outcome: Outcome


def _average(values: AnyArray, mass: AnyArray | None) -> AnyArray:
    return values.mean(axis=-1) if mass is None else (values * mass).sum(axis=-1) / mass.sum(-1)


def _inner(a: AnyArray, b: AnyArray) -> AnyArray:
    # NumPy would store the products, and JAX's `vecdot` rounds to TF32 on a GPU.
    return np.vecdot(a, b) if namespace(a, b) is np else (a * b).sum(axis=-1)


def robust_means(problem: Problem, loss: Loss) -> tuple[AnyArray, AnyArray, Outcome]:
    """Tuning-free means and their τ. Where τ is 0 that would be a median, so this is the mean."""
    xp, fit = namespace(problem.y), fit_mean(problem, Settings(loss))
    is_tied, means = fit.status == Status.ZERO_SCALE, fit.mean
    if xp is jnp or is_tied.any():
        rest = xp.where(
            is_tied[..., None] & xp.isfinite(problem.y), problem.y - means[..., None], 0
        )
        means = means + xp.where(is_tied, _average(rest, problem.mass), 0)
    status = xp.where(is_tied, np.int32(Status.CONVERGED), fit.status)
    return means, fit.tau, Outcome(is_tied.astype(np.int32), status, fit.n_iter)


def clipped_columns(problem: Problem, loss: Loss) -> Columns:
    """Clip each deviation at ±√(v + τ), where v and τ are the fit of the squared deviations."""
    xp, columns = namespace(problem.X), problem.X.swapaxes(-1, -2).copy()
    counts, weights = (
        v if v is None else v[..., None, :] for v in (problem.counts, problem.weights)
    )
    rows = Problem(None, counts=counts, weights=None if weights is None else kish_scaled(weights))
    mass = rows.mass
    means, tau, of_means = robust_means(rows._replace(y=columns), loss)

    # In units of τ, no square leaves the range of float32, however wild a value is.
    units = xp.where((tau > 0) & (tau < xp.inf), tau, 1)
    deviations = columns - means[..., None]
    deviations *= (1 / units)[..., None]
    deviations = xp.clip(deviations, -FAR, FAR, **({"out": deviations} if xp is np else {}))
    if mass is not None or xp is jnp:
        # A row of weight 0 keeps its values if it can: the derivative in its weight needs them.
        deviations = xp.where(xp.isnan(deviations), 0, deviations)
    variances, tau, of_squares = robust_means(rows._replace(y=deviations**2), loss)
    excess = xp.where(tau > 0, tau, FAR)[..., None]
    if weights is not None:
        # It is the weighted deviation of a square that is clipped at τ.
        excess = excess / xp.maximum(rows.weights, 1 / FAR)
    bounds = xp.sqrt(variances[..., None] + excess)
    clipped = xp.clip(deviations, -bounds, bounds)

    shares = None if mass is None else mass / mass.sum(axis=-1, keepdims=True)
    squares = _inner(clipped, weigh(clipped, shares))
    squares /= clipped.shape[-1] if shares is None else 1
    rms = xp.sqrt(xp.where(squares > 0, squares, 1))
    of_means = of_means.over(-1)
    outcome = Outcome.of_both(of_means, of_squares.over(-1))
    variances = variances * units * units
    return Columns(
        means,
        variances,
        units,
        deviations,
        clipped,
        rms,
        counts,
        rows.weights,
        shares,
        of_means,
        outcome,
    )


def gram(columns: Columns, scale: AnyArray = 1) -> AnyArray:
    """The correlations of the clipped columns, times each column's `scale`; exactly symmetric."""
    factors, shares = (scale / columns.rms)[..., None], columns.shares
    shares = 1 / columns.clipped.shape[-1] if shares is None else shares
    if namespace(factors) is np:
        scaled = columns.clipped * (factors * shares**0.5)
        return scaled @ scaled.swapaxes(-1, -2)  # BLAS computes one triangle of this.
    scaled = columns.clipped * factors  # The root of a share of 0 would have no derivative.
    products = dot(scaled * shares, scaled.swapaxes(-1, -2))
    return (products + products.swapaxes(-1, -2)) / 2


def with_diagonal(matrices: AnyArray, diagonal: AnyArray) -> AnyArray:
    """The matrices with this diagonal. A NumPy array is overwritten."""
    if namespace(matrices) is np:
        np.einsum("...ii->...i", matrices)[...] = diagonal
        return matrices
    return jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), diagonal[..., None], matrices)


def ledoit_wolf(columns: Columns) -> AnyArray:
    """The share that moves the correlations S nearest to the truth, on the way to the identity.

    It is Ledoit and Wolf's (2004): the variance of S over ‖S − I‖².
    """
    u, shares = columns.clipped / columns.rms[..., None], columns.shares
    xp, correlations = namespace(u), gram(columns)
    size = _inner(correlations, correlations).sum(axis=-1)
    fourths = (u * u).sum(axis=-2, keepdims=True) ** 2
    mass = columns.counts if columns.weights is None else columns.weights
    n = u.shape[-1] if mass is None else mass.sum(axis=(-2, -1))
    # The variance is the mean of ‖uuᵀ − S‖²/n, in which relative weights count twice.
    cross = size
    if columns.weights is not None:
        shares = shares * columns.weights
        cross = _inner(gram(columns._replace(shares=shares)), correlations).sum(axis=-1)
    variance = (_average(fourths, shares)[..., 0] - 2 * cross + size) / n
    distance = size - xp.trace(correlations, axis1=-2, axis2=-1)
    is_partial = distance > xp.maximum(variance, 0)
    return xp.where(is_partial, xp.maximum(variance, 0) / xp.where(is_partial, distance, 1), 1)
