"""The estimating equations, stated once for stopping rules, derivatives and standard errors.

With r the residuals and A the design, a fit solves

    Aᵀ(w ℓ′(r/τ)) = the penalty's subgradient / τ      and      τ = implied_tau(r, τ).
"""

import dataclasses
import statistics
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._numerics.median import median
from .._numerics.rows import norm, weigh
from .losses import Loss
from .problem import Problem, Settings
from .tau import censored_sum, find_tau

MAD_TO_TAU = 1.345 / statistics.NormalDist().inv_cdf(0.75)


def right_side(problem: Problem, settings: Settings, size: Array) -> Array:
    """z: the caller's, or the estimator's default. `size` is as in `Stage`."""
    if problem.z is not None:
        return problem.z
    n = problem.n
    if problem.X is None or settings.two_step:
        return jnp.log(n)
    if settings.penalized:
        return jnp.log(n * jnp.maximum(size, 1))
    # Without the cap, τ collapses to 0 on clean data once p nears n/2.
    return jnp.minimum(size + jnp.log(n), (n - size) / 2)


@dataclasses.dataclass(frozen=True)
class Equations:
    loss: Loss
    weights: Array | None
    n: Array
    z: Array
    fixed_tau: Array | None
    by_mad: bool

    @staticmethod
    def of(problem: Problem, settings: Settings, size: Array) -> "Equations":
        # The default z is 0 or less only where no degree of freedom is left.
        z = right_side(problem, settings, size)
        z = jnp.where(z > 0, z, 0.25)
        by_mad = settings.two_step and problem.X is not None and problem.tau is None
        return Equations(settings.loss, problem.weights, problem.n, z, problem.tau, by_mad)

    def scores(self, u: Array) -> tuple[Array, Array]:
        """Each row's weighted score at u = r/τ, and the norm that certificates divide by."""
        scores = self.loss.unit_score(u)
        return weigh(scores, self.weights), norm(scores, self.weights)

    def curvatures(self, u: Array) -> Array:
        return weigh(self.loss.unit_curvature(u), self.weights)

    def implied_tau(self, r: Array, tau: Array, middle: Array, **how: Any) -> tuple[Array, Array]:
        """The right side of the τ equation; and the median of r, for which `middle` is a guess.

        `how` is passed on to `median`.
        """
        if self.fixed_tau is not None:
            return self.fixed_tau, middle
        if not self.by_mad:
            return tau * jnp.sqrt(censored_sum(r * (1 / tau), self.weights) / self.z), middle
        middle = median(r, self.weights, middle, 1.5 * tau, **how)
        mad = median(jnp.abs(r - middle), self.weights, tau / MAD_TO_TAU, tau, **how)
        return MAD_TO_TAU * mad, middle

    def tau_error(self, implied: Array, tau: Array) -> Array:
        """The relative error of the τ equation. C = z is quadratic in τ, so it counts twice."""
        return jnp.abs(implied / tau - 1) * (1 if self.by_mad else 2)

    def initial_tau(self, r: Array, spread: Array) -> Array:
        """The τ that residuals near 0 would have if they did not move. It may be 0."""
        if self.by_mad:
            return MAD_TO_TAU * median(jnp.abs(r), self.weights, spread, spread)
        return find_tau(r, self.z, self.weights)[0]

    @property
    def tau_per_score(self) -> Array:
        """About how many times τ exceeds a typical clipped residual."""
        if self.by_mad or self.fixed_tau is not None:
            return jnp.ones_like(self.n)
        return jnp.sqrt(jnp.maximum(self.n / self.z, 1))


def finite_tau(tau: Array, largest: Array) -> Array:
    """`tau`, lowered to where every loss is quadratic to rounding on residuals up to `largest`."""
    info = jnp.finfo(largest.dtype)
    return jnp.minimum(tau, jnp.clip(largest / info.eps, info.tiny / info.eps, info.max / 8))
