"""The response about its median, and how much of a residual is only rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._numerics.median import median
from .._numerics.rows import largest, smallest_positive, total
from .equations import Equations
from .problem import Problem


class Response(NamedTuple):
    """y about its median, so that neither an offset nor a wild value costs any digits."""

    y: Array
    origin: Array
    finest: Array  # The smallest nonzero |y|. Anything far below it is rounding.
    largest: Array

    @staticmethod
    def of(problem: Problem, intercept: bool) -> "Response":
        weights, y = problem.mass, problem.observed(problem.y)
        origin = jnp.zeros((), y.dtype)
        if intercept:
            guess = problem.typical(y)
            origin = median(y, weights, guess, 3 * total(jnp.abs(y - guess), weights) / problem.n)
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

        If that is 0, the median is already the mean's limit, but slopes and quantiles must approach
        theirs from a τ at which Newton's method sees most of the rows.
        """
        spread = total(jnp.abs(self.y), equations.mass) / equations.n
        tau = equations.initial_tau(self.y, spread)
        must_move = has_slopes or equations.quantile_level is not None
        return jnp.where((tau == 0) & must_move & (self.largest > 0), self.finest, tau)

    def least_tau(self, equations: Equations, noise: Array) -> Array:
        """The τ at which residuals are lost in the solver's rounding, or in that of y itself."""
        info = jnp.finfo(noise.dtype)
        # A geometric mean, because a wild row that is fitted exactly says nothing of the others.
        logs = jnp.log(jnp.maximum(noise + info.eps * self.finest, info.tiny))
        typical = jnp.exp(total(logs, equations.mass) / equations.n)
        level = jnp.maximum(8 * typical, info.eps * jnp.abs(self.origin) / 2)
        return jnp.maximum(level, 64 * info.tiny) * equations.tau_per_score
