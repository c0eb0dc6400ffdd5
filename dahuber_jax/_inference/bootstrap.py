"""The multiplier bootstrap: percentile intervals from refits under random counts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._model.problem import PerRow
from .._numerics.rows import cross_product, dot, total, weigh
from .dependence import Dependence
from .ends import Spread, hall_ends, hall_statistic, where_determined
from .fitted import Fitted
from .pairing import SingleFit, line_of
from .results import Inference
from .student import CriticalValue, two_sided_pvalue

Seed = Int[Array | np.ndarray, " 2"]

# A row whose count exceeds z is never clipped, so a wild value would throw some refits far out.
_REACH = 6.0  # In standard errors.


class Plan(NamedTuple):
    """What changes the compiled program.

    Attributes:
        rank: the place of each end among the sorted draws. Counting draws then gives a p-value
            that agrees with the interval.
        has_repeats: whether a row may count more than once.
    """

    n_boot: int
    rank: int
    has_repeats: bool

    @staticmethod
    def of(n_boot: int, level: float, has_repeats: bool) -> "Plan":
        if not isinstance(n_boot, int | np.integer):
            raise ValueError(f"`n_boot` must be a whole number, not {n_boot!r}.")
        rank = math.ceil((1 - level) / 2 * (n_boot + 1) - 1e-9) - 2
        if rank < 0:
            raise ValueError(f"`n_boot`={n_boot} is too few for a `level` of {level}.")
        return Plan(int(n_boot), rank, has_repeats)


def seed_numbers(seed: int) -> Seed:
    return np.random.SeedSequence(seed).generate_state(2).view(np.int32)


def _key(seed: Seed, stream: int) -> Array:
    key = jax.random.wrap_key_data(seed.view(jnp.uint32), impl="threefry2x32")
    return jax.random.fold_in(key, stream)


def refit_changes(
    plan: Plan, dependence: Dependence, fitted: Fitted, fit: SingleFit, seed: Seed
) -> Float[Array, "boot p"]:
    """How each refit differs from the fit, in the level at its centre and in the slopes."""
    fit, problem = lax.stop_gradient(fit), fitted.problem
    counts = weigh(jnp.ones_like(problem.y), problem.observed_counts)
    n = jnp.maximum(total(counts), 2.5)  # Fractional counts must sum to 2 or more.

    def draw(key: Array) -> PerRow:
        if slots := dependence.cluster_slots:
            shared = jax.random.exponential(key, (slots,), counts.dtype)
            return counts * shared[problem.cluster.astype(jnp.int32)]
        if plan.has_repeats:  # A row that counts c times takes the sum of c multipliers.
            return jnp.where(counts > 0, jax.random.gamma(key, counts, dtype=counts.dtype), 0)
        return counts * jax.random.exponential(key, counts.shape, counts.dtype)

    def change(key: Array) -> Array:
        drawn = draw(key)
        redrawn = problem._replace(counts=drawn * (n / total(drawn)), n_rows=None, cluster=None)
        return fitted.line.change_to(line_of(fit.refit(redrawn)))[-fitted.width :]

    return lax.map(change, jax.random.split(_key(seed, 0), plan.n_boot))


def _with_student_tails(z: Array, df: Array) -> Array:
    """The t with the tail probability of z, by D. Wallace, Ann. Math. Statist. 30 (1959)."""
    return jnp.sign(z) * jnp.sqrt(df * jnp.expm1((z * (8 * df + 3) / (8 * df + 1)) ** 2 / df))


def bootstrap(
    plan: Plan,
    changes: Float[Array, "boot p"],
    contrasts: Float[Array, "k p"],
    sandwich: Inference,
    s: Spread,
    critical: CriticalValue,
    seed: Seed,
) -> Inference:
    """The percentile interval, with the allowances of the sandwich.

    A refit cannot show the noise that a row's leverage hides. So where the refits vary less than
    HC2 says, normal noise makes up the difference. They then get Student's tails.
    """
    unit = jnp.where(s.stderr > 0, s.stderr, 1)
    draws = dot(changes, contrasts.T) / unit[None, :]
    draws = jnp.where(s.stderr[None, :] > 0, jnp.clip(draws, -_REACH, _REACH), 0)

    variance = jnp.var(draws, axis=0, ddof=1)
    least = jnp.minimum(jnp.minimum(s.down_stderr, s.up_stderr), s.stderr) / unit
    missing = jnp.sqrt(jnp.maximum(least**2 - variance, 0))
    deviation = jnp.sqrt(variance + missing**2)
    noise = jax.random.normal(_key(seed, 1), (plan.n_boot, 1), draws.dtype)
    z = (draws + noise * missing[None, :]) / jnp.where(deviation > 0, deviation, 1)[None, :]
    stderr = jnp.where(jnp.isinf(s.stderr), jnp.inf, unit * deviation)
    errors = jnp.sort(stderr[None, :] * _with_student_tails(z, jnp.asarray(s.df)[None, :]), axis=0)

    estimate = sandwich.estimate
    low, high = estimate + s.down, estimate + s.up
    lower, upper = hall_ends(estimate, s, critical(s.df))
    beyond = jnp.stack([errors <= -low[None, :], errors >= -high[None, :]]).sum(axis=1)
    counted = jnp.minimum(2 * (beyond.min(axis=0) + 1).astype(z.dtype) / (plan.n_boot + 1), 1)
    result = sandwich._replace(
        stderr=stderr,
        lower=jnp.minimum(lower, low + errors[plan.rank]),
        upper=jnp.maximum(upper, high + errors[-1 - plan.rank]),
        pvalue=jnp.maximum(counted, two_sided_pvalue(hall_statistic(estimate, s), s.df)),
    )
    if sandwich.cov is not None:
        centered = (draws - draws.mean(axis=0, keepdims=True)) * unit[None, :]
        cov = cross_product(centered, None) / (plan.n_boot - 1)
        cov += sandwich.cov * missing[:, None] * missing[None, :]
        result = result._replace(cov=jnp.where(jnp.isfinite(sandwich.cov), cov, sandwich.cov))
    return where_determined(result)
