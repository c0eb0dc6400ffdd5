"""Latent factors that the columns share, as in FarmTest (Fan, Ke, Sun and Zhou, 2019).

Arrays are NumPy's or JAX's, of shape (..., columns, rows), under free rank promotion.
"""

import math

import numpy as np

from .._runtime.precision import AnyArray, namespace
from .evidence import ratio
from .moments import Clipped, Sample, joined, least_squares, product

MOST_FACTORS = 10
_HUBER = 1.345  # Standard errors: Huber's threshold for 95% efficiency.
_ROUNDS = 12  # Of reweighting. Each cuts the error by about the share of columns that are clipped.
_SIGNAL = 3.0  # A column this many standard errors off the factors is taken for a true effect.


def _count_factors(values: AnyArray, most: int, size: int) -> AnyArray:
    """Where the ratio of falling eigenvalues is largest.

    Ahn and Horenstein's (2013) mock first eigenvalue, their sum over log min(n, d), allows for 0.
    """
    xp, total = namespace(values), values.sum(axis=-1, keepdims=True)
    top = xp.concatenate([total / math.log(size), values[..., : most + 1]], axis=-1)
    top = xp.maximum(top, total * xp.finfo(values.dtype).eps ** 0.5)  # The rest is rounding.
    return ratio(top[..., :-1], top[..., 1:]).argmax(axis=-1)


def _scores(columns: AnyArray, most: int) -> tuple[AnyArray, AnyArray]:
    """The leading principal components of the rows, of length 1 or else 0; and their number."""
    xp, (d, n), rows = namespace(columns), columns.shape[-2:], columns.swapaxes(-1, -2)
    gram = product(rows, columns) if n <= d else product(columns, rows)
    values, vectors = (part[..., ::-1] for part in xp.linalg.eigh(gram))
    count = _count_factors(values, most, min(n, d))
    width = int(count.max()) if xp is np else most
    vectors = vectors[..., :width]
    if n > d:
        vectors = ratio(product(rows, vectors), xp.sqrt(abs(values[..., None, :width])))
    return xp.where(xp.arange(width) < count[..., None, None], vectors, 0), count


def _common_part(loadings: AnyArray, means: AnyArray, stderr: AnyArray) -> AnyArray:
    """The factors' mean: the slopes of the columns' means on their loadings, as most are null."""
    xp = namespace(means)
    columns, y = ratio(loadings, stderr[..., None]).swapaxes(-1, -2), ratio(means, stderr)
    residuals = y
    for _ in range(_ROUNDS):
        weights = _HUBER / xp.maximum(abs(residuals), _HUBER)
        residuals = least_squares(columns, y, weights)[1]
    # True effects of one sign still pull a Huber fit, so the last round nearly drops them.
    return least_squares(columns, y, xp.where(abs(residuals) < _SIGNAL, weights, weights / 100))[0]


def with_latent_factors(data: Clipped) -> tuple[tuple[Sample, ...], AnyArray]:
    """The samples with their factors as covariates, and the number of factors."""
    xp, samples = namespace(data.center), data.samples
    deviations, means = zip(*(data.deviations(i, 1.0) for i in range(len(samples))), strict=True)
    columns = xp.nan_to_num(joined(list(deviations), -1))  # A column with NaN fails alone.
    most = min(MOST_FACTORS, min(columns.shape[-2:]) // 3)
    if most == 0:
        return samples, xp.zeros(columns.shape[:-2], np.int32)
    lengths = xp.sqrt((columns * columns).sum(axis=-1))
    columns = ratio(columns, lengths[..., None])
    scores, count = _scores(columns, most)
    if scores.shape[-1] == 0:
        return samples, count

    loadings = product(columns, scores)
    estimates = means[0] - means[1] if len(means) == 2 else means[0] + data.center / data.unit
    # The floor keeps a column that is nearly a factor from having all the weight.
    noise = xp.maximum(1 - (loadings * loadings).sum(axis=-1), 0.01)
    spread = sum(1 / sample.n for sample in samples) / sum(sample.n for sample in samples)
    stderr = xp.where(lengths > 0, xp.sqrt(noise * spread), 0)
    shift = _common_part(loadings, xp.nan_to_num(ratio(estimates, lengths)), stderr)

    first = samples[0].y.shape[-1]
    factors = (scores[..., :first, :] + shift[..., None, :], scores[..., first:, :])
    pairs = zip(samples, factors, strict=False)
    return tuple(sample._replace(X=X[..., None, :, :]) for sample, X in pairs), count
