"""The τ equation, C(τ) = Σ min(r²/τ², 1) = z, and its two solvers.

Everything is computed from r/τ, so that no square overflows or underflows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from .._numerics.rows import (
    Scalar,
    count,
    largest,
    reduce_rows,
    smallest_positive,
    total,
    totals,
    weigh,
)
from .._runtime.branches import choose
from .._runtime.policy import PORTABLE, Policy
from .._runtime.stragglers import while_loop
from .losses import clip


def censored_sum(u: Array, weights: Array | None) -> Array:
    """C(τ), from u = r/τ."""
    return total(clip(u, 1.0) ** 2, weights)


def split_sums(
    r: Array, tau: Array, weights: Array | None, policy: Policy = PORTABLE
) -> tuple[Array, Array]:
    """The two parts of C(τ): the sum of (r/τ)² inside ±τ, and the count outside."""

    def sums(r: Array, weights: Array | None) -> dict[str, Array]:
        outside = jnp.abs(r) > tau
        inside = jnp.where(outside, 0, r * (1 / tau))
        return totals({"inside": inside**2, "outside": outside.astype(r.dtype)}, weights, policy)

    both = reduce_rows(sums, r, weights, policy=policy)
    return both["inside"], both["outside"]


def longest_fall(dtype: np.dtype) -> float:
    """A factor by which τ may safely fall even if the squares inside ±τ have underflowed."""
    return float(jnp.finfo(dtype).tiny) ** 0.25


def newton_step(
    r: Array, tau: Array, z: Array, weights: Array | None, policy: Policy = PORTABLE
) -> tuple[Array, Array]:
    """The root of C = z if no residual crossed τ on the way, and whether there is such a root.

    In t = τ², Σ min(r², t) − zt is concave and piecewise linear, so this is Newton's step. It
    never lands below the root.
    """
    inside, outside = split_sums(r, tau, weights, policy)
    fall = longest_fall(r.dtype)
    return tau * jnp.maximum(jnp.sqrt(inside / (z - outside)), fall), outside < z


def band_count(u: Array, weights: Array | None) -> Array:
    """n − C(τ), which counts the rows near 0, without the digits that subtracting would lose."""
    return total(1 - clip(u, 1.0) ** 2, weights)


def band_step(
    r: Array, tau: Array, z: Array, weights: Array | None, policy: Policy = PORTABLE
) -> Array:
    """Newton's step on `band_count` = z, which is nearly linear in τ; by a factor of 2 at most."""

    def sums(r: Array, weights: Array | None) -> dict[str, Array]:
        u = r * (1 / tau)
        is_inside = jnp.abs(u) < 1
        terms = {"squares": jnp.where(is_inside, u * u, 0), "rows": is_inside.astype(r.dtype)}
        return totals(terms, weights, policy)

    inside = reduce_rows(sums, r, weights, policy=policy)
    missing = z - (inside["rows"] - inside["squares"])
    return tau * jnp.clip(1 + missing / (2 * inside["squares"]), 0.5, 2)


class _Newton(NamedTuple):
    tau: Scalar
    is_falling: Bool[Array, ""]
    passes: Int[Array, ""]


class _Bisection(NamedTuple):
    low: Scalar
    high: Scalar
    passes: Int[Array, ""]

    @property
    def middle(self) -> Scalar:
        """Geometric while the ends are far apart, so that any range of scales takes few passes."""
        low, high = self.low, self.high
        return jnp.where(high > 2 * low, jnp.sqrt(low) * jnp.sqrt(high), low + (high - low) / 2)


def _by_newton(
    r: Array, z: Array, weights: Array | None, start: Array, policy: Policy
) -> tuple[Array, Array]:
    def step(at: _Newton) -> _Newton:
        proposal, exists = newton_step(r, at.tau, z, weights, policy)
        is_falling = exists & (proposal < at.tau * (1 - 4 * jnp.finfo(r.dtype).eps))
        return _Newton(jnp.where(is_falling, proposal, at.tau), is_falling, at.passes + 1)

    end = while_loop(
        lambda at: at.is_falling, step, _Newton(start, start > 0, jnp.int32(0)), policy
    )
    return end.tau, end.passes


def _by_bisection(
    r: Array, z: Array, weights: Array | None, start: Array, policy: Policy
) -> tuple[Array, Array]:
    def halve(at: _Bisection) -> _Bisection:
        inside, outside = split_sums(r, at.middle, weights, policy)
        low, high = choose(inside > z - outside, (at.middle, at.high), (at.low, at.middle))
        return _Bisection(low, high, at.passes + 1)

    first = _Bisection(smallest_positive(jnp.abs(r)), start, jnp.int32(0))
    end = lax.while_loop(lambda at: (at.low < at.middle) & (at.middle < at.high), halve, first)
    return end.high, end.passes


TAU_METHODS = {"newton": _by_newton, "bisection": _by_bisection}


def find_tau(
    r: Array, z: Array, weights: Array | None, method: str = "newton", policy: Policy = PORTABLE
) -> tuple[Array, Array]:
    """The root of C(τ) = z, or 0 if at most z residuals are nonzero; and the passes taken."""
    size = weigh(jnp.abs(r), None if weights is None else jnp.sign(weights))
    nonzero = total((size > 0).astype(r.dtype), weights)
    above = largest(size) * jnp.sqrt(count(r, weights) / z)
    above = jnp.minimum(above, jnp.finfo(r.dtype).max / 8)  # 1/τ must stay a normal number.
    return TAU_METHODS[method](r, z, weights, jnp.where((nonzero > z) & (z > 0), above, 0), policy)
