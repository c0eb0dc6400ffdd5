"""Quasi-Newton steps, for losses whose Hessian is far from a multiple of the Gram matrix."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._model.problem import Flag
from .._numerics.rows import Scalar, dot, norm

Vector = Float[Array, " p"]

# Powell's damping: a step is taken to have met at least this share of the expected curvature. So
# steps triple along a flat direction, where BFGS would learn nothing.
_LEAST_CURVATURE = 1 / 3


class Secant(NamedTuple):
    """The BFGS estimate of an inverse Hessian, in a basis where the design is orthonormal.

    Attributes:
        shape: that inverse, over the stride which would suit rows of equal curvature.
        step, descent: the last step, and the negative gradient that it was taken from.
        expected: how much that step should shorten the descent, times the stride.
        was_cut: whether it was shortened.
    """

    shape: Float[Array, "p p"]
    step: Vector
    descent: Vector
    expected: Vector
    was_cut: Flag

    @staticmethod
    def first(like: Vector) -> "Secant":
        zero = jnp.zeros_like(like)
        return Secant(jnp.eye(len(like), dtype=like.dtype), zero, zero, zero, jnp.asarray(False))

    def stepped(self, descent: Vector, stride: Scalar, longest: Scalar, learns: Flag) -> "Secant":
        """With the next step, after learning from how the last one changed the descent."""
        length = norm(self.step)  # All are divided by this, so that no product leaves the range.
        step, expected = self.step / length, self.expected / length
        change = (self.descent - descent) * (stride / length)
        met, wanted = dot(step, change), dot(step, expected)
        curvature = jnp.maximum(met, _LEAST_CURVATURE * wanted)
        change += jnp.where(curvature > met, (curvature - met) / (wanted - met), 0) * (
            expected - change
        )

        predicted = dot(self.shape, change)
        half = (step * (1 + dot(change, predicted) / curvature) / 2 - predicted) / curvature
        update = half[:, None] * step[None, :] + step[:, None] * half[None, :]
        shape = self.shape + jnp.where(learns & (curvature > 0), update, 0)
        step = stride * dot(shape, descent)
        share = jnp.minimum(longest / norm(step), 1)
        return Secant(shape, share * step, descent, share * stride * descent, share < 1)
