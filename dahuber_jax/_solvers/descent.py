"""The parts of a Newton step that make it descend from any point."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.equations import Equations
from .._numerics.bracket import Bracket
from .._numerics.factorizations import inverse_cholesky
from .._numerics.rows import dot, weigh

_TRIALS = 40  # Enough to bracket a step of any scale, and then to halve it down to rounding.
_LONGEST_STRIDE = 2.0**24  # Between two trials, which keeps a step within float32's range.
# A length is good once the slope is within these shares of the first: nearly flat, and not uphill.
_STILL_FALLING, _BARELY_RISING = 0.05, 1e-3
_RIDGE_GROWTH = 64  # So that a few attempts reach from rounding to the Hessian's own scale.
_CLIPPED_SHARE = 1 / 16  # Of the curvature that iteratively reweighted least squares would give.


def damped_curvatures(equations: Equations, u: Array, error: Array) -> Array:
    """Row weights for the Hessian. Clipped rows keep a share that vanishes with the error."""
    u = equations.scaled(u)
    share = _CLIPPED_SHARE * jnp.minimum(error, 1) / jnp.maximum(jnp.abs(u), 1)
    curvatures = jnp.maximum(equations.loss.unit_curvature(u), share)
    return weigh(equations.by_side(curvatures, u), equations.mass)


class _Attempt(NamedTuple):
    step: Array
    ridge: Array  # For the next attempt.
    descends: Array


def newton_direction(hessian: Array, gradient: Array) -> Array:
    """Solve with a Hessian whose natural scale is 1. Flat directions get long, finite steps."""
    eps, size = jnp.finfo(gradient.dtype).eps, len(gradient)
    identity = jnp.eye(size, dtype=gradient.dtype)

    def attempt(last: _Attempt) -> _Attempt:
        root = inverse_cholesky(hessian + last.ridge * identity)
        step = dot(dot(root, gradient), root)
        return _Attempt(step, _RIDGE_GROWTH * last.ridge, dot(step, gradient) >= 0)

    # The rounding of a long sum can make the Hessian indefinite. A larger ridge then covers it.
    ridge = 8 * eps * jnp.max(jnp.sum(jnp.abs(hessian), axis=1)) + eps**2
    first = _Attempt(gradient, ridge, jnp.asarray(False))
    end = lax.while_loop(lambda last: ~last.descends & (last.ridge < 1), attempt, first)
    return jnp.where(end.descends, end.step, gradient)


class _Trial(NamedTuple):
    bracket: Bracket
    length: Array
    is_found: Array
    tries: Array


def line_search(slope_at: Callable[[Array], Array], first_slope: Array) -> tuple[Array, Array]:
    """Where a convex function of the step length stops falling: a length, and one just past it.

    It uses slopes alone, since one wild value would drown every change in the function itself.
    The two lengths are equal unless the minimum is a kink.
    """

    def trial(last: _Trial) -> _Trial:
        slope = slope_at(last.length) / -first_slope
        is_found = (slope > -_STILL_FALLING) & (slope < _BARELY_RISING)
        bracket, proposal = last.bracket.advance(last.length, slope, _LONGEST_STRIDE)
        return _Trial(bracket, jnp.where(is_found, last.length, proposal), is_found, last.tries + 1)

    def continues(last: _Trial) -> Array:
        is_wide = last.bracket.high > last.bracket.low * (1 + 4 * jnp.finfo(first_slope.dtype).eps)
        return ~last.is_found & is_wide & (last.tries < _TRIALS) & (first_slope < 0)

    zero = jnp.zeros_like(first_slope)
    first = _Trial(Bracket.open(zero, zero - 1), zero + 1, jnp.asarray(False), jnp.int32(0))
    bracket, length, found, _ = lax.while_loop(continues, trial, first)
    past = jnp.where(bracket.is_closed(), bracket.high, bracket.low)
    return jnp.where(found, length, bracket.low), jnp.where(found, length, past)
