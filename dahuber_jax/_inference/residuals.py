"""The residuals of one fit, or of grouped fits, in NumPy, for tables and plots."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from .._estimators.tails import ShortfallFit, TailFit
from .._model.problem import Problem
from .._model.tails import side_scales
from .pairing import Pair

_TIE = 64  # At zero scale, a residual within this many units in the last place is a tie.


class Residuals(NamedTuple):
    """For the observed rows. With two steps, they are those of the first.

    Attributes:
        values: the residuals as ±τ clips them, which `is_weighted` says are times their weights.
        rows: their positions in the data.
    """

    values: Float[np.ndarray, " n"]
    fitted: Float[np.ndarray, " n"]
    counts: Float[np.ndarray, " n"]
    is_clipped: Bool[np.ndarray, " n"]
    rows: Int[np.ndarray, " n"]
    is_weighted: bool

    @staticmethod
    def of(pair: Pair) -> "Residuals":
        fit, groups = jax.tree.map(np.asarray, pair.fit), pair.problem.groups
        if fit.tau.ndim > (groups is not None):
            raise ValueError(
                f"`fit` is a batch of shape {fit.tau.shape}. Pick one replication, with "
                "jax.tree.map(lambda leaf: leaf[i], fit), and pass its data."
            )
        data = Problem.of(jax.tree.map(np.asarray, pair.problem.fields()))
        counts = np.ones(data.size[0]) if data.counts is None else data.counts.astype(np.float64)
        rows = np.flatnonzero(counts if data.weights is None else data.weights)
        codes = np.zeros(len(rows), int) if groups is None else groups.codes[rows]
        with np.errstate(invalid="ignore"):  # Rows that were omitted may hold anything.
            if groups is None:
                r = fit.residuals(data)
            else:  # Each row is a data set of its own, for its group's fit.
                alone = Problem(data.y[:, None], None if data.X is None else data.X[:, None])
                r = jax.tree.map(lambda leaf: leaf[groups.codes], fit).residuals(alone)[:, 0]
            r = r[rows].astype(np.float64)
            fitted, tau = data.y[rows] - r, fit.tau.reshape(-1)[codes]
            if isinstance(fit, ShortfallFit) and groups is None:  # Its r are not those of y.
                fitted = data.y[rows] - TailFit.residuals(fit, data)[rows]

        if isinstance(fit, TailFit) and fit.method == "expectile":
            r *= side_scales(r, fit.tail_level.reshape(-1)[codes])
        is_weighted = data.weights is not None and pair.model.solves_for_z(0)
        if is_weighted:  # At Kish's scale, within each group.
            weights = data.weights[rows] / np.float64(data.weights.max())
            r *= (
                weights * np.bincount(codes, weights)[codes] / np.bincount(codes, weights**2)[codes]
            )
        tie = _TIE * pair.model.eps * np.nanmax(np.abs(fitted), initial=0)
        is_clipped = np.abs(r) > np.where(tau == 0, tie, tau)
        return Residuals(r, fitted, counts[rows], is_clipped, rows, is_weighted)
