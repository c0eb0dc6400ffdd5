"""The estimating equations, stated once for stopping rules, derivatives and standard errors.

With r the residuals, A the design, c the rows' counts and a their scales, a fit solves

    Aᵀ(c ℓ′(a r/τ)) = the penalty's subgradient / τ      and      τ = implied_tau(r, τ).
"""

import dataclasses
import statistics

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from .._numerics.majority import minority_count
from .._numerics.median import median
from .._numerics.rows import norm, weigh
from .._runtime.policy import Policy
from .losses import Loss
from .problem import PerRow, Problem, Scalar, Settings
from .tau import censored_sum, find_tau, newton_step

# Huber's 1.345 standard deviations, which keep 95% efficiency on normal noise.
MAD_TO_TAU = 1.345 / statistics.NormalDist().inv_cdf(0.75)
# The default z is at most this share of the rare events. At ½ a conversion rate is still biased.
EVENT_SHARE = 0.25
# Stands in for a default z of 0, which one observation or no degree of freedom gives.
_LEAST_Z = 0.25


def right_side(problem: Problem, settings: Settings, size: Scalar) -> Scalar:
    """z: the caller's, or the estimator's default. `size` is as in `Stage`."""
    if problem.z is not None:
        return problem.z
    n, rows = problem.n, problem.n_observed
    if problem.X is None or settings.two_step:
        z = jnp.log(n)
    elif settings.penalized:
        z = jnp.log(n * jnp.maximum(size, 1))
        z = jnp.where(z < rows, z, rows / 2)  # Else no positive τ exists.
    else:
        # Without the cap, τ collapses to 0 on clean data once p nears n/2.
        z = jnp.minimum(size + jnp.log(n), (rows - size) / 2)
    if not _solves_for_z(problem, settings):
        return z
    # Distinct values show themselves in 8z rows. This is twice that, for z up to d + 16.
    screened = 16 * (problem.size[1] + 16)
    events = minority_count(problem.y, problem.observed_counts, rows, z / EVENT_SHARE, screened)
    return jnp.where((events > 0) & (EVENT_SHARE * events < z), EVENT_SHARE * events, z)


def _solves_for_z(problem: Problem, settings: Settings) -> bool:
    """Whether τ solves C(τ) = z, and is neither fixed nor a multiple of the MAD."""
    return problem.tau is None and not (settings.two_step and problem.X is not None)


def has_enough_rows(problem: Problem, settings: Settings) -> Bool[Array, ""]:
    """Whether a regression has more rows than coefficients. If not, any y is fitted exactly."""
    if problem.X is None or settings.penalized:
        return jnp.asarray(True)
    return problem.n_observed > problem.size[1] + settings.fit_intercept


def second_step(problem: Problem, residuals: PerRow) -> Problem:
    """The mean that gives a two-step fit its intercept. Its default z is that of y's own mean."""
    mean = Problem(problem.y, None, problem.counts, problem.weights, problem.n_rows, z=problem.z)
    z = Equations.of(mean, Settings(), jnp.ones_like(problem.n)).z
    return mean._replace(y=residuals, z=z, tol=problem.tol, max_iter=problem.max_iter)


@dataclasses.dataclass(frozen=True)
class Equations:
    """Methods take u = r/τ, and apply the counts and scales themselves.

    Attributes:
        counts: multiply the rows' scores.
        scales: multiply the residuals before they are clipped. They are the relative weights.
        mass: the product of the two, which sums to n.
    """

    loss: Loss
    counts: PerRow | None
    scales: PerRow | None
    mass: PerRow | None
    n: Scalar
    z: Scalar
    fixed_tau: Scalar | None
    by_mad: bool
    is_unweighted: bool
    policy: Policy

    @staticmethod
    def of(problem: Problem, settings: Settings, size: Scalar) -> "Equations":
        z, mass = right_side(problem, settings, size), problem.mass
        # A fixed τ or a MAD is in the units of the residuals, so there the weights stay outside.
        solves_for_z = _solves_for_z(problem, settings)
        return Equations(
            loss=settings.loss,
            counts=problem.counts if solves_for_z else mass,
            scales=problem.weights if solves_for_z else None,
            mass=mass,
            n=problem.n,
            z=jnp.where(z > 0, z, _LEAST_Z),
            fixed_tau=problem.tau,
            by_mad=problem.tau is None and not solves_for_z,
            is_unweighted=problem.is_unweighted,
            policy=settings.policy,
        )

    def scaled(self, r: PerRow) -> PerRow:
        """The residuals as they are clipped. A scale of 0 gives 0, even if r/τ has overflowed."""
        if self.scales is None:
            return r
        largest = jnp.finfo(r.dtype).max
        return self.scales * jnp.clip(r, -largest, largest)

    def row_scores(self, u: PerRow) -> PerRow:
        return weigh(self.loss.unit_score(self.scaled(u)), self.counts)

    def scores(self, u: PerRow) -> tuple[PerRow, Scalar]:
        """`row_scores`, and the norm that certificates divide by."""
        scores = self.loss.unit_score(self.scaled(u))
        return weigh(scores, self.counts), norm(scores, self.counts)

    def curvatures(self, u: PerRow) -> PerRow:
        """The slopes of `row_scores`."""
        return weigh(self.loss.unit_curvature(self.scaled(u)), self.mass)

    def median(
        self,
        x: PerRow,
        guess: Scalar,
        spread: Scalar,
        differentiable: bool = False,
        rough: Bool[Array, ""] | bool = False,
    ) -> Scalar:
        """The weighted median. The arguments are those of `median`."""
        if self.mass is None or not self.is_unweighted:
            return median(x, self.mass, guess, spread, differentiable, rough)
        data = jnp.where(self.mass > 0, x, jnp.inf)
        return median(data, None, guess, spread, differentiable, rough, self.n)

    def implied_tau(
        self,
        r: PerRow,
        tau: Scalar,
        middle: Scalar,
        differentiable: bool = False,
        rough: Bool[Array, ""] | bool = False,
    ) -> tuple[Scalar, Scalar]:
        """The right side of the τ equation; and the median of r, for which `middle` is a guess.

        `differentiable` and `rough` are as in `median`.
        """
        if self.fixed_tau is not None:
            return self.fixed_tau, middle
        if not self.by_mad:
            censored = censored_sum(self.scaled(r * (1 / tau)), self.counts)
            return tau * jnp.sqrt(censored / self.z), middle
        # The guesses are those of normal residuals, whose middle half spans about τ.
        middle = self.median(r, middle, 1.5 * tau, differentiable, rough)
        mad = self.median(jnp.abs(r - middle), tau / MAD_TO_TAU, tau, differentiable, rough)
        return MAD_TO_TAU * mad, middle

    def tau_step(self, r: PerRow, tau: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        """`newton_step` on C(τ) = z."""
        return newton_step(self.scaled(r), tau, self.z, self.counts, self.policy)

    def tau_error(self, implied: Scalar, tau: Scalar) -> Scalar:
        """The relative error of the τ equation. C = z is quadratic in τ, so it counts twice."""
        return jnp.abs(implied / tau - 1) * (1 if self.by_mad else 2)

    def initial_tau(self, r: PerRow, spread: Scalar) -> Scalar:
        """The τ that residuals near 0 would have if they did not move. It may be 0."""
        if self.by_mad:
            return MAD_TO_TAU * self.median(jnp.abs(r), spread, spread)
        return find_tau(self.scaled(r), self.z, self.counts, policy=self.policy)[0]

    @property
    def tau_per_score(self) -> Scalar:
        """About how many times τ exceeds a typical clipped residual."""
        if self.by_mad or self.fixed_tau is not None:
            return jnp.ones_like(self.n)
        return jnp.sqrt(jnp.maximum(self.n / self.z, 1))


def finite_tau(tau: Scalar, largest: Scalar) -> Scalar:
    """`tau`, lowered to where every loss is quadratic to rounding on residuals up to `largest`."""
    info = jnp.finfo(largest.dtype)
    return jnp.minimum(tau, jnp.clip(largest / info.eps, info.tiny / info.eps, info.max / 8))
