"""How much each observation moves a fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._inputs.arrays import rearranged
from .._inputs.data import Axis
from .._inputs.kinds import Data, Numbers
from .._model.problem import PerRow
from .._numerics.rows import dot, total, weigh
from .._runtime.branches import when
from .._runtime.policy import LARGE, is_off_host
from .fitted import Fitted
from .pairing import Pair, SingleFit, line_of
from .student import Values


class Influence(NamedTuple):
    """Empirical influence functions, with the observations after the batch axes.

    Attributes:
        estimate: of shape (..., n) for a mean; else (..., n, p), with the intercept first.
        tau: of shape (..., n).
    """

    estimate: Values
    tau: Values


def _influence(option: None, fitted: Fitted, fit: SingleFit, shared: None) -> Influence:
    problem, line = fitted.live_problem, fitted.line
    counts = weigh(jnp.ones_like(problem.y), problem.observed_counts)

    def outputs(step: PerRow) -> Float[Array, " d+2"]:
        """The level at the fit's centre, the slopes and τ."""
        # Mixing in a point mass keeps the total count, and so z/n.
        mixed = counts * (1 - total(step)) + total(counts) * step
        again = fit.refit(problem._replace(counts=mixed, n_rows=None))
        return jnp.append(line.change_to(line_of(again)), again.tau)

    values, pull_back = jax.vjp(outputs, jnp.zeros_like(counts))
    # A Lasso's zeros stay zero, so only its support needs a pass over the data.
    moves = jnp.pad((line.coef != 0) | (not fitted.model.is_shrunk), 1, constant_values=True)

    def gradient(index: Int[Array, ""]) -> PerRow:
        return when(
            moves[index],
            lambda: pull_back(jax.nn.one_hot(index, len(values), dtype=values.dtype))[0],
            jnp.zeros_like(counts),
        )

    # Each pass holds temporaries as large as X, so only small problems take all passes at once.
    indices = jnp.arange(len(values), dtype=jnp.int32)
    is_small = len(counts) * len(values) ** 2 <= 8 * LARGE
    rows = jax.vmap(gradient)(indices) if is_small else lax.map(gradient, indices)
    level, slopes, tau = rows[0], rows[1:-1], rows[-1]
    if problem.X is None:
        return Influence(level, tau)
    intercept = [(level - dot(line.center, slopes))[None]] * fitted.model.intercept
    return Influence(jnp.concatenate([*intercept, slopes]).T, tau)


def _influence_of(pair: Pair) -> Influence:
    result = pair.run(_influence, own=pair.fit)
    rows = (slice(None),) * np.ndim(pair.fit.tau) + (slice(pair.problem.size[0]),)
    return Influence(*(rearranged(lambda padded: padded[rows], leaf) for leaf in result))


def _on_support(pair: Pair) -> Influence:
    """A Lasso is also the fit to its nonzero columns alone, so a wide X need not be copied."""
    fit, X, first = pair.fit, pair.problem.X, int(pair.model.intercept)
    d = X.shape[-1]
    is_zero = ~line_of(fit).coef.reshape(-1, d).any(axis=0)
    # A few of the others make up a power of two, so that any support shares a few programs.
    columns = np.argsort(is_zero, kind="stable")[: max(32, 1 << int(np.sum(~is_zero)).bit_length())]
    fit = jax.tree.map(lambda leaf: leaf[..., columns] if leaf.ndim > fit.tau.ndim else leaf, fit)
    problem = pair.problem._replace(X=rearranged(lambda X: X[..., columns], X))
    narrow = _influence_of(pair._replace(fit=fit, problem=problem))

    def widened(estimate: np.ndarray) -> np.ndarray:
        wide = np.zeros((*estimate.shape[:-1], first + d), estimate.dtype)
        wide[np.isnan(estimate[..., 0])] = np.nan
        wide[..., np.r_[:first, first + columns]] = estimate
        return wide

    return Influence(rearranged(widened, narrow.estimate), narrow.tau)


def influence(
    fit: SingleFit,
    X: Data,
    y: Data | None = None,
    *,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
) -> Influence:
    """Each observation's influence on the estimate and on τ.

    It is the derivative of the fit as a share of the weight moves to that observation. Leaving
    the observation out changes the fit by about −1/n times this. A Lasso's penalty stays fixed.

    Args:
        fit: a mean, regression or Lasso fit.
        X, y, axis, weights, counts: as in `inference`.

    >>> import dahuber_jax as dh
    >>> x = [0, 1, 2, 3, 100]
    >>> print(dh.influence(dh.huber_mean(x), x).estimate.round(1))
    [-4.5 -4.2 -2.9 -0.7 12.3]
    """
    pair = Pair.of(fit, X, y, axis, weights, counts)
    if fit.settings.kind == "l1" and not any(map(is_off_host, jax.tree.leaves(pair[:2]))):
        return _on_support(pair)
    return _influence_of(pair)
