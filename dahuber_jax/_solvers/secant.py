"""Quasi-Newton steps, for losses whose Hessian is far from a multiple of the Gram matrix."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._model.problem import Flag
from .._numerics.rows import Scalar, dot, norm

Vector = Float[Array, " p"]


class Secant(NamedTuple):
    """The BFGS estimate of an inverse Hessian, in a basis where the design is orthonormal.

    Attributes:
        shape: that inverse, over the stride which would suit rows of equal curvature.
        step, pull: the last step, and the negative gradient that it was taken from.
    """

    shape: Float[Array, "p p"]
    step: Vector
    pull: Vector

    @staticmethod
    def first(like: Vector) -> "Secant":
        zero = jnp.zeros_like(like)
        return Secant(jnp.eye(len(like), dtype=like.dtype), zero, zero)

    def stepped(self, pull: Vector, stride: Scalar, longest: Scalar, learns: Flag) -> "Secant":
        """With the next step, after learning from how the last one changed the pull."""
        length = norm(self.step)  # Both are divided by this, so that no product leaves the range.
        step, change = self.step / length, (self.pull - pull) * (stride / length)
        curvature, predicted = dot(step, change), dot(self.shape, change)
        half = (step * (1 + dot(change, predicted) / curvature) / 2 - predicted) / curvature
        update = half[:, None] * step[None, :] + step[:, None] * half[None, :]
        shape = self.shape + jnp.where(learns & (curvature > 0), update, 0)
        step = stride * dot(shape, pull)
        return Secant(shape, step * jnp.minimum(longest / norm(step), 1), pull)
