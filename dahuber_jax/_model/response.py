"""The response about its median, and how much of a residual is only rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._numerics.median import median
from .._numerics.rows import count, largest, smallest, smallest_positive, total
from .equations import Equations
from .problem import Problem


def _twice_rank(n: Array, level: Array) -> Array:
    """For a quantile, half a row inward, so that a wild neighbour has no part in it."""
    twice = 2 * level * n + jnp.sign(0.5 - level)
    return jnp.clip(twice, jnp.minimum(2, n), jnp.maximum(2 * n - 2, n))


class Response(NamedTuple):
    """y about its median, so that neither an offset nor a wild value costs any digits."""

    y: Array
    origin: Array
    finest: Array  # The smallest nonzero |y|. Anything far below it is rounding.
    largest: Array

    @staticmethod
    def of(problem: Problem, equations: Equations, intercept: bool) -> "Response":
        """For a quantile, it is about that quantile of y instead."""
        votes, level, y = equations.votes, equations.quantile_level, problem.observed(problem.y)
        origin = jnp.zeros((), y.dtype)
        if intercept:
            guess = problem.typical(y)
            spread = 3 * total(jnp.abs(y - guess), problem.mass) / problem.n
            twice_rank = None if level is None else _twice_rank(problem.n, level)
            origin = median(y, votes, guess, spread, n=twice_rank)
        if intercept and problem.weights is not None:
            # Under a few heavy weights the median is a mean of rows, which a wild one may drag.
            distance = jnp.abs(y - origin)
            origin = largest(jnp.where(distance == smallest(distance), y, -jnp.inf))
        size = jnp.abs(y - origin)
        finest = smallest_positive(size)
        return Response(y - origin, origin, jnp.where(finest < jnp.inf, finest, 1), largest(size))

    def residuals(self, fitted: Array, magnitude: Array) -> tuple[Array, Array]:
        """The residuals, with those that are only rounding set to 0; and each one's rounding."""
        noise = jnp.finfo(fitted.dtype).eps * (jnp.abs(self.y) + magnitude)
        r = self.y - fitted
        return jnp.where(jnp.abs(r) <= noise, 0, r), noise

    def first_tau(self, equations: Equations, has_slopes: bool) -> Array:
        """The τ of the empty model.

        If that is 0, the median is already the mean's limit, but slopes must approach theirs from
        a τ at which Newton's method sees most of the rows.
        """
        spread = total(jnp.abs(self.y), equations.mass) / equations.n
        tau = equations.initial_tau(self.y, spread)
        return jnp.where((tau == 0) & has_slopes & (self.largest > 0), self.finest, tau)

    def least_tau(self, equations: Equations, noise: Array) -> Array:
        """The τ at which residuals are lost in the solver's rounding, or in that of y itself."""
        info = jnp.finfo(noise.dtype)
        # A geometric mean, because a wild row that is fitted exactly says nothing of the others.
        logs = jnp.log(jnp.maximum(noise + info.eps * self.finest, info.tiny))
        typical = jnp.exp(total(logs, equations.votes) / count(logs, equations.votes))
        level = jnp.maximum(8 * typical, info.eps * jnp.abs(self.origin) / 2)
        return jnp.maximum(level, 64 * info.tiny) * equations.tau_per_score
