"""A safeguarded secant search for a sign change on the positive axis, over any range of scales."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_FIRST_STRIDE = 8  # It is squared at each miss, so any scale is reached in a few moves.


class Bracket(NamedTuple):
    """What is known of a function that is negative below its root and positive above it."""

    low: Array
    high: Array
    last_x: Array
    last_value: Array
    stride: Array  # The largest factor to move by while one end is unknown.
    last_move: Array
    older_move: Array

    @staticmethod
    def open(last_x: Array, last_value: Array) -> "Bracket":
        """No end is known yet. The given point sets the slope of the first secant."""
        zero = jnp.zeros_like(last_x)
        far = zero + jnp.inf
        return Bracket(zero, far, last_x, last_value, zero + _FIRST_STRIDE, far, far)

    def is_closed(self) -> Array:
        return (self.low > 0) & (self.high < jnp.inf)

    def advance(self, x: Array, value: Array, max_stride: float) -> tuple["Bracket", Array]:
        """Record the value at x, and propose the next point.

        Once both ends are known, a secant that does not halve the move before last gives way to
        bisection, as in Brent's method. So the search ends on any continuous function.
        """
        below = value < 0
        known = self._replace(
            low=jnp.where(below, x, self.low), high=jnp.where(below, self.high, x)
        )
        secant = x - value / (value - self.last_value) * (x - self.last_x)

        limit = jnp.where(below, x * self.stride, x / self.stride)
        within = jnp.where(below, (x < secant) & (secant < limit), (limit < secant) & (secant < x))
        outward = jnp.where(within, secant, limit)
        stride = jnp.where(within, self.stride, jnp.minimum(self.stride**2, max_stride))

        def move(to: Array) -> Array:
            return jnp.abs(to - x) / jnp.minimum(to, x)

        trusted = (
            (known.low < secant) & (secant < known.high) & (move(secant) < self.older_move / 2)
        )
        inward = jnp.where(trusted, secant, jnp.sqrt(known.low) * jnp.sqrt(known.high))

        proposal = jnp.where(known.is_closed(), inward, outward)
        last_move = jnp.where(known.is_closed(), move(proposal), jnp.inf)
        return Bracket(known.low, known.high, x, value, stride, last_move, self.last_move), proposal
