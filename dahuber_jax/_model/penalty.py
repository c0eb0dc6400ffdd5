"""The penalty, with its optimality condition stated once.

Let g be each column's mean score. A coefficient x is optimal if g = `derivative(x)`, or if x = 0
and |g| is at most its `threshold`. The stopping rule, the derivative rule and the top of a path
all read that condition from here.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .problem import Problem, Scalar, Settings

PerCoefficient = Float[Array, " p"]  # The intercept's entry comes first.
Positions = Int[Array, " chosen"] | slice


class Taper(NamedTuple):
    """A concave penalty's slope is whole up to `start` thresholds, and 0 after `length` more."""

    start: float
    length: float


# Fan and Li's (2001) SCAD with their a = 3.7, and Zhang's (2010) MCP with the usual γ = 3.
KINDS = {"l1": None, "scad": Taper(1, 2.7), "mcp": Taper(0, 3)}


@dataclasses.dataclass(frozen=True)
class Penalty:
    """Σ threshold·|x| + ridge/2 · Σ (scale·x)², where the first term may level off.

    Attributes:
        threshold: λ f s. It is 0 for a free coefficient, and infinite for a barred one.
        scale: s, the column's standard deviation or 1.
        taper: how the first term's slope falls with s|x|/(λf); `None` for the Lasso.
        tapers: whether `taper` applies now, so that one program can also fit a tangent.
    """

    threshold: PerCoefficient
    scale: PerCoefficient
    ridge: Scalar
    taper: Taper | None
    tapers: Bool[Array, ""] | bool = True

    @staticmethod
    def of(problem: Problem, settings: Settings, deviation: Float[Array, " d"]) -> "Penalty":
        """The penalty at λ = 1, on columns with these standard deviations."""
        scale = deviation if settings.standardize else jnp.ones_like(deviation)
        threshold = scale
        if problem.penalty_factor is not None:
            barred = problem.penalty_factor == jnp.inf
            factor = jnp.where(barred, 0, problem.penalty_factor)
            threshold = jnp.where(barred, jnp.inf, factor * scale)
        ridge = jnp.zeros((), scale.dtype) if problem.ridge is None else problem.ridge
        taper = KINDS[settings.kind or "l1"]
        return Penalty(jnp.pad(threshold, (1, 0)), jnp.pad(scale, (1, 0)), ridge, taper)

    def on_scaled_columns(self, multiplier: PerCoefficient) -> "Penalty":
        """The same penalty, once the columns are multiplied by this. A multiplier of 0 bars."""
        threshold = jnp.where(multiplier > 0, self.threshold * multiplier, jnp.inf)
        return dataclasses.replace(self, threshold=threshold, scale=self.scale * multiplier)

    def times(self, factor: Scalar) -> "Penalty":
        """The penalty at `factor` times λ. That is also this one, in units of 1/`factor`."""
        scaled = self.is_penalized & (factor < jnp.inf)
        product = jnp.where(scaled, factor, 0) * jnp.where(scaled, self.threshold, 0)
        limit = jnp.where(self.threshold > 0, jnp.inf, product)
        return dataclasses.replace(self, threshold=jnp.where(scaled, product, limit))

    def tangent_unless(self, tapers: Bool[Array, ""], x: PerCoefficient) -> "Penalty":
        """This penalty if it `tapers`; else the convex one that has its slopes at x."""
        threshold = jnp.where(tapers, self.threshold, self.shrinkage(x))
        return dataclasses.replace(self, threshold=threshold, tapers=tapers)

    def at(self, positions: Positions) -> "Penalty":
        return dataclasses.replace(
            self, threshold=self.threshold[positions], scale=self.scale[positions]
        )

    @property
    def is_penalized(self) -> Bool[Array, " p"]:
        """Which coefficients are neither free nor barred."""
        return (self.threshold > 0) & (self.threshold < jnp.inf)

    def is_active(self, x: PerCoefficient) -> Bool[Array, " p"]:
        """Which coefficients are off their kink, so that their condition is an equation."""
        return (x != 0) | (self.threshold == 0)

    def _relief(self, x: PerCoefficient, taper: Taper) -> PerCoefficient:
        """What the taper takes off the threshold, before that is limited to (0, threshold)."""
        start = taper.start * jnp.where(self.is_penalized, self.threshold, 0)
        relief = (self.scale * (self.scale * jnp.abs(x)) - start) / taper.length
        return jnp.where(self.tapers, relief, 0)

    def shrinkage(self, x: PerCoefficient) -> PerCoefficient:
        """The first term's slope in |x|."""
        if self.taper is None:
            return self.threshold
        return jnp.maximum(self.threshold - jnp.maximum(self._relief(x, self.taper), 0), 0)

    def curvature(self, x: PerCoefficient) -> PerCoefficient:
        """The slope of `derivative`, in units of scale²."""
        ridge = jnp.full_like(x, self.ridge)
        if self.taper is None:
            return ridge
        relief = self._relief(x, self.taper)
        return jnp.where(
            (relief > 0) & (relief < self.threshold), ridge - 1 / self.taper.length, ridge
        )

    def derivative(self, x: PerCoefficient) -> PerCoefficient:
        """The penalty's slope in each coefficient, and 0 on a kink."""
        return jnp.where(x == 0, 0, self.shrinkage(x)) * jnp.sign(x) + self.ridge_derivative(x)

    def ridge_derivative(self, x: PerCoefficient) -> PerCoefficient:
        return self.ridge * self.scale * (self.scale * x)

    def excess(self, gradient: PerCoefficient) -> PerCoefficient:
        """How far each mean score is past what would keep its coefficient at 0."""
        return jnp.abs(gradient) - self.threshold

    def violation(self, x: PerCoefficient, gradient: PerCoefficient) -> PerCoefficient:
        """How far each coefficient is from its optimality condition."""
        at_zero = jnp.maximum(self.excess(gradient), 0)
        return jnp.where(x == 0, at_zero, jnp.abs(gradient - self.derivative(x)))

    def entry(self, gradient: PerCoefficient) -> Scalar:
        """The multiple of λ at which the first of these mean scores has an `excess`."""
        divisor = jnp.where(self.is_penalized, self.threshold, 1)
        return jnp.max(jnp.where(self.is_penalized, jnp.abs(gradient) / divisor, 0))

    def prox(self, x: PerCoefficient, step: Scalar, near: PerCoefficient) -> PerCoefficient:
        """The minimiser of step · penalty + half the squared distance from x.

        A concave penalty is replaced by its tangent at `near`, which lies above it.
        """
        bound = step * self.shrinkage(near)
        return (x - jnp.clip(x, -bound, bound)) / (1 + step * self.ridge * self.scale**2)
