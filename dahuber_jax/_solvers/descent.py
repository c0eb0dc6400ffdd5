"""The parts of a Newton step that make it descend from any point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.equations import Equations
from .._numerics.bracket import Bracket
from .._numerics.factorizations import inverse_cholesky
from .._numerics.rows import dot, weigh

_TRIALS = 40
_RIDGE_GROWTH = 64


def damped_curvatures(equations: Equations, u: Array, error: Array) -> Array:
    """Row weights for the Hessian. Clipped rows keep a share that vanishes with the error."""
    u = equations.scaled(u)
    share = jnp.minimum(error, 1) / (16 * jnp.maximum(jnp.abs(u), 1))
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


def line_search(slope_at: Callable[[Array], Array], first_slope: Array) -> tuple[Array, Array]:
    """Where a convex function of the step length stops falling: a length, and one just past it.

    It uses slopes alone, since one wild value would drown every change in the function itself.
    The two lengths are equal unless the minimum is a kink.
    """

    def trial(state: Any) -> Any:
        bracket, length, _, trials = state
        slope = slope_at(length) / -first_slope
        found = (slope > -0.05) & (slope < 1e-3)
        bracket, proposal = bracket.advance(length, slope, 2.0**24)
        return bracket, jnp.where(found, length, proposal), found, trials + 1

    def continues(state: Any) -> Array:
        bracket, _, found, trials = state
        is_wide = bracket.high > bracket.low * (1 + 4 * jnp.finfo(first_slope.dtype).eps)
        return ~found & is_wide & (trials < _TRIALS) & (first_slope < 0)

    zero = jnp.zeros_like(first_slope)
    start = (Bracket.open(zero, zero - 1), zero + 1, jnp.asarray(False), jnp.int32(0))
    bracket, length, found, _ = lax.while_loop(continues, trial, start)
    past = jnp.where(bracket.is_closed(), bracket.high, bracket.low)
    return jnp.where(found, length, bracket.low), jnp.where(found, length, past)
