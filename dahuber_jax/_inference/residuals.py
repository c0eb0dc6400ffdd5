"""The residuals of one fit in NumPy, for tables and plots."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._model.weights import kish_scaled
from .pairing import Pair

_TIE = 64  # At zero scale, a residual within this many units in the last place is a tie.


class Residuals(NamedTuple):
    """For the observed rows. With two steps, they are those of the first.

    Attributes:
        values: the residuals as ±τ clips them, which `is_weighted` says are times their weights.
    """

    values: Float[np.ndarray, " n"]
    fitted: Float[np.ndarray, " n"]
    counts: Float[np.ndarray, " n"]
    is_clipped: Bool[np.ndarray, " n"]
    is_weighted: bool

    @staticmethod
    def of(pair: Pair) -> "Residuals":
        if np.ndim(pair.fit.tau):
            raise ValueError(
                f"`fit` is a batch of shape {np.shape(pair.fit.tau)}. Pick one replication, with "
                "jax.tree.map(lambda leaf: leaf[i], fit), and pass its data."
            )
        fit, problem = jax.tree.map(np.asarray, pair)
        with np.errstate(invalid="ignore"):  # Rows that were omitted may hold anything.
            r = np.asarray(fit.residuals(problem), np.float64)
            fitted = problem.y - r
        counts = np.ones(len(r)) if problem.counts is None else problem.counts.astype(np.float64)
        observed = counts > 0 if problem.weights is None else problem.weights > 0
        r, fitted, counts = r[observed], fitted[observed], counts[observed]
        is_weighted = problem.weights is not None and not (
            fit.tau_is_fixed or fit.settings.two_step
        )
        if is_weighted:
            r = r * kish_scaled(problem.weights[observed].astype(np.float64))
        tie = _TIE * pair.model.eps * np.max(np.abs(fitted)) if fit.tau == 0 else 0
        return Residuals(r, fitted, counts, np.abs(r) > fit.tau + tie, is_weighted)
