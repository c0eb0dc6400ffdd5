"""Whether the size of the noise depends on X, which two-step slopes assume it does not."""

import numpy as np

from .pairing import Pair
from .residuals import Residuals

_REACH = 3.0  # Residuals count up to this many τ, about 4 standard deviations of normal noise.


def even_noise_pvalue(pair: Pair, residuals: Residuals) -> float:
    """The score test of regressing the clipped sizes of the first step's residuals on X.

    It is Glejser's test, with the correction for skewed noise of J. Machado and J. Santos Silva,
    J. Econometrics 97 (2000). With clusters, the scores are summed within each.
    """
    from scipy.special import chdtrc

    r, counts, tau = residuals.values, residuals.counts, float(pair.fit.tau)
    # At zero scale the residuals are mostly ties, so the test is of where they are not.
    sizes = residuals.is_clipped.astype(float)
    if tau > 0:
        sizes, is_inside = np.minimum(np.abs(r), _REACH * tau), np.abs(r) <= tau
        tilt = counts @ (np.sign(r) * (np.abs(r) < _REACH * tau)) / max(counts @ is_inside, 1)
        sizes = (sizes - tilt * np.clip(r, -tau, tau)) / (sizes.max() or 1)
    sizes -= np.average(sizes, weights=counts)

    X = np.asarray(pair.problem.X)[residuals.rows].astype(np.float64, copy=False)
    X -= X[0].copy()  # So that a constant column is exactly 0.
    X -= counts @ X / counts.sum()
    X /= np.maximum(np.maximum(X.max(axis=0), -X.min(axis=0)), np.finfo(float).tiny)
    if pair.problem.cluster is None:
        variance = (X.T * counts) @ X * np.average(sizes**2, weights=counts)
    else:
        codes = pair.problem.cluster[residuals.rows]
        sums = np.stack([np.bincount(codes, counts * sizes * column) for column in X.T])
        variance = sums @ sums.T
    score = (counts * sizes) @ X
    solution, _, rank, _ = np.linalg.lstsq(variance, score, rcond=1e-12)
    return float(chdtrc(rank, score @ solution)) if rank else 1.0
