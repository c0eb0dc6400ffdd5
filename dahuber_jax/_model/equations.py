"""The estimating equations, stated once for stopping rules, derivatives and standard errors.

With r the residuals, A the design, c the rows' counts and a their scales, a fit solves

    Aᵀ(c ℓ′(a r/τ)) = the penalty's subgradient / τ      and      τ = implied_tau(r, τ).

An expectile's scales also depend on the signs of r. A quantile adds level − ½ to ℓ′, and its τ is
a bandwidth.
"""

import dataclasses
import math
import statistics

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from .._numerics.majority import minority_count
from .._numerics.median import median
from .._numerics.rows import norm, total, weigh
from .._runtime.policy import Policy
from .losses import Loss
from .problem import PerRow, Problem, Scalar, Settings, Stage, Status
from .tails import CHECK_LOSS, band_rows, excesses, leaves_enough, side_scales, tail_rows
from .tau import band_count, band_step, censored_sum, find_tau, newton_step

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
    if settings.method == "quantile":
        return band_rows(n, problem.level, size)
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
    if settings.shortfall_sign:  # Here y holds the excesses.
        events = total((problem.y != 0).astype(z.dtype), problem.observed_counts)
    else:
        screened = _screened_rows(*problem.size, settings.policy)
        events = minority_count(problem.y, problem.observed_counts, rows, z / EVENT_SHARE, screened)
    if problem.level is not None:
        in_tail = tail_rows(rows, problem.level)
        events = jnp.where(
            problem.level == 0.5,
            events,
            jnp.where((events > 0) & (events < in_tail), events, in_tail),
        )
    return jnp.where((events > 0) & (EVENT_SHARE * events < z), EVENT_SHARE * events, z)


def _screened_rows(n: int, d: int, policy: Policy) -> int:
    """Distinct values show themselves in 8z rows. This is half as many again, in whole vectors."""
    if policy.is_one_accelerator:
        return n  # Whole rows share a pass with the solver's first sums.
    return 8 * math.ceil(1.5 * (d + 1 + math.log(n)))


def _solves_for_z(problem: Problem, settings: Settings) -> bool:
    """Whether τ solves C(τ) = z, and is not fixed, a multiple of the MAD or a bandwidth."""
    by_mad = settings.two_step and problem.X is not None
    return problem.tau is None and not by_mad and settings.method != "quantile"


def has_enough_rows(problem: Problem, settings: Settings) -> Bool[Array, ""]:
    """Whether a regression has more rows than coefficients. If not, any y is fitted exactly."""
    if problem.X is None or settings.penalized:
        return jnp.asarray(True)
    return problem.n_observed > problem.size[1] + settings.fit_intercept


def has_enough_tail(problem: Problem, settings: Settings) -> Bool[Array, ""]:
    """`leaves_enough`, for a problem with a level."""
    p = problem.size[1] + settings.fit_intercept
    return jnp.asarray(leaves_enough(problem.n_observed, problem.level, p, settings.method))


def quantile_step(problem: Problem, settings: Settings) -> tuple[Problem, Settings]:
    """The first step of a shortfall. The caller's loss, z and τ are for the second."""
    return problem._replace(z=None, tau=None), settings._replace(loss=CHECK_LOSS, method="quantile")


def excess_step(problem: Problem, settings: Settings, quantile: Stage, r: PerRow) -> Problem:
    """The regression that gives a shortfall less its quantile, whose residuals are r."""
    # Rows that the quantile fitted exactly are ties, whatever rounding is left in them.
    rounding = quantile.working_tau + jnp.finfo(r.dtype).eps * jnp.abs(problem.y)
    tie = jnp.where(quantile.status == Status.ZERO_SCALE, 4 * rounding, 0)
    return problem._replace(y=excesses(r, problem.level, settings.shortfall_sign, tie), level=None)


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
        expectile_level, quantile_level: `None` for any other fit.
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
    expectile_level: Scalar | None
    quantile_level: Scalar | None

    @staticmethod
    def of(problem: Problem, settings: Settings, size: Scalar) -> "Equations":
        z, mass = right_side(problem, settings, size), problem.mass
        # A fixed τ or a MAD is in the units of the residuals, so there the weights stay outside.
        solves_for_z = _solves_for_z(problem, settings)
        is_quantile = settings.method == "quantile"
        return Equations(
            loss=settings.loss,
            counts=problem.counts if solves_for_z else mass,
            scales=problem.weights if solves_for_z else None,
            mass=mass,
            n=problem.n,
            z=jnp.where(z > 0, z, _LEAST_Z),
            fixed_tau=problem.tau,
            by_mad=problem.tau is None and not solves_for_z and not is_quantile,
            is_unweighted=problem.is_unweighted,
            policy=settings.policy,
            expectile_level=problem.level if settings.method == "expectile" else None,
            quantile_level=problem.level if is_quantile else None,
        )

    @property
    def has_band(self) -> bool:
        """Whether τ is a quantile's bandwidth, which makes `band_count` equal z."""
        return self.quantile_level is not None and self.fixed_tau is None

    @property
    def votes(self) -> PerRow | None:
        """Each row's weight as τ → 0. A scale only says how soon a row is clipped."""
        if self.scales is None:
            return self.mass
        return weigh((self.scales > 0).astype(self.scales.dtype), self.counts)

    def by_side(self, values: PerRow, r: PerRow) -> PerRow:
        """The values, times an expectile's scales for these residuals."""
        level = self.expectile_level
        return values if level is None else values * side_scales(r, level)

    def scaled(self, r: PerRow, signs: PerRow | None = None) -> PerRow:
        """The residuals as they are clipped. A scale of 0 gives 0, even if r/τ has overflowed.

        `signs` are those of the residuals, if r is something else in their units.
        """
        r = self.by_side(r, r if signs is None else signs)
        if self.scales is None:
            return r
        largest = jnp.finfo(r.dtype).max
        return self.scales * jnp.clip(r, -largest, largest)

    def _unit_scores(self, u: PerRow) -> PerRow:
        scores = self.loss.unit_score(self.scaled(u))
        return scores if self.quantile_level is None else scores + (self.quantile_level - 0.5)

    def row_scores(self, u: PerRow) -> PerRow:
        return weigh(self._unit_scores(u), self.counts)

    def scores(self, u: PerRow) -> tuple[PerRow, Scalar]:
        """`row_scores`, and the norm that certificates divide by."""
        scores = self._unit_scores(u)
        return weigh(scores, self.counts), norm(scores, self.counts)

    def curvatures(self, u: PerRow) -> PerRow:
        """The slopes of `row_scores`."""
        return weigh(self.by_side(self.loss.unit_curvature(self.scaled(u)), u), self.mass)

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
        if self.has_band:  # The count is about proportional to τ, but may be 0.
            return tau * (self.z + 1) / (band_count(r * (1 / tau), self.counts) + 1), middle
        if not self.by_mad:
            censored = censored_sum(self.scaled(r * (1 / tau)), self.counts)
            return tau * jnp.sqrt(censored / self.z), middle
        # The guesses are those of normal residuals, whose middle half spans about τ.
        middle = self.median(r, middle, 1.5 * tau, differentiable, rough)
        mad = self.median(jnp.abs(r - middle), tau / MAD_TO_TAU, tau, differentiable, rough)
        return MAD_TO_TAU * mad, middle

    def tau_step(self, r: PerRow, tau: Scalar) -> tuple[Scalar, Bool[Array, ""]]:
        """`newton_step` on C(τ) = z, or `band_step`."""
        if self.has_band:
            return band_step(r, tau, self.z, self.counts, self.policy), jnp.asarray(True)
        return newton_step(self.scaled(r), tau, self.z, self.counts, self.policy)

    def tau_error(self, implied: Scalar, tau: Scalar) -> Scalar:
        """The relative error of the τ equation. C = z is quadratic in τ, so it counts twice."""
        return jnp.abs(implied / tau - 1) * (1 if self.by_mad else 2)

    def initial_tau(self, r: PerRow, spread: Scalar) -> Scalar:
        """The τ that residuals near 0 would have if they did not move. It may be 0."""
        if self.quantile_level is not None:
            return spread  # A band is best approached from above.
        if self.by_mad:
            return MAD_TO_TAU * self.median(jnp.abs(r), spread, spread)
        return find_tau(self.scaled(r), self.z, self.counts, policy=self.policy)[0]

    @property
    def tau_per_score(self) -> Scalar:
        """About how many times τ exceeds a typical clipped residual."""
        if self.by_mad or self.has_band or self.fixed_tau is not None:
            return jnp.ones_like(self.n)
        return jnp.sqrt(jnp.maximum(self.n / self.z, 1))


def finite_tau(tau: Scalar, largest: Scalar) -> Scalar:
    """`tau`, lowered to where every loss is quadratic to rounding on residuals up to `largest`."""
    info = jnp.finfo(largest.dtype)
    return jnp.minimum(tau, jnp.clip(largest / info.eps, info.tiny / info.eps, info.max / 8))
