"""How much each observation moves a fit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._estimators.mean import MeanFit
from .._inputs.data import Axis
from .._model.problem import Problem
from .._runtime.precision import call_in_input_precision
from .refitting import estimates, problem_of, refit


class Influence(NamedTuple):
    """Empirical influence functions, with the observations after the batch axes.

    Attributes:
        estimate: of shape (..., n) for a mean; else (..., n, p), with the intercept first.
        tau: of shape (..., n).
    """

    estimate: Any
    tau: Any


@functools.partial(jax.jit, static_argnums=0)
def _influence(structure: Any, y: Array, X: Any, weights: Any, *leaves: Any) -> Influence:
    fit = structure.unflatten(leaves)
    shape = fit.tau.shape + y.shape[-1:]
    weights = jnp.broadcast_to(jnp.ones((), y.dtype) if weights is None else weights, shape)
    n = weights.sum(axis=-1)

    def outputs(step: Array) -> Array:
        # Mixing in a point mass keeps the total weight, and so z/n.
        mixed = weights * (1 - step.sum(axis=-1, keepdims=True)) + n[..., None] * step
        again = refit(fit, Problem(y, X), mixed, jnp.where(fit.z > 0, fit.z, 0.5))
        both = jnp.concatenate([estimates(again, jnp), again.tau[..., None]], axis=-1)
        return both.reshape(-1, both.shape[-1]).sum(axis=0)  # Replications do not interact.

    rows = jnp.moveaxis(jax.jacrev(outputs)(jnp.zeros_like(weights)), 0, -1)
    rows = jnp.where(jnp.isnan(fit.tau)[..., None, None], jnp.nan, rows)
    return Influence(rows[..., 0] if isinstance(fit, MeanFit) else rows[..., :-1], rows[..., -1])


def influence(
    fit: Any, X: Any, y: Any = None, *, axis: Axis = None, weights: Any = None
) -> Influence:
    """Each observation's influence on the estimate and on τ.

    It is the derivative of the fit as a share of the weight moves to that observation. Leaving
    the observation out changes the fit by about −1/n times this. A Lasso's penalty stays fixed.

    Args:
        fit: a mean, regression or Lasso fit.
        X, y, axis, weights: the data that it was made on; for a mean, X alone.

    >>> import dahuber_jax as dh
    >>> x = [0, 1, 2, 3, 100]
    >>> print(dh.influence(dh.huber_mean(x), x).estimate.round(1))
    [-4.5 -4.2 -2.9 -0.7 12.3]
    """
    problem = problem_of(fit, X, y, axis, weights)
    leaves, structure = jax.tree.flatten(fit)
    return call_in_input_precision(
        functools.partial(_influence, structure),
        problem.y,
        problem.X,
        options=(problem.counts, *leaves),
    )
