"""Sums of the row terms: standard errors, degrees of freedom, bias and skewness.

The part of a residual beyond ±τ is left out of an estimate, which is a bias under skew. So each end
of an interval restores the clipped parts that point its way, in its centre and its standard error.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from .._model.tails import SHORTFALL_SIGNS
from .._numerics.rows import cross_product, dot
from .._runtime.control import each
from .dependence import Independent
from .ends import Spread
from .student import Values
from .terms import Loadings, PerContrast, RowTerms

_CHUNK = 16  # Contrasts that are worked on at once, unless there are more coefficients than this.
# Skewed noise skews an estimate as far as the rows' effects on it have one sign, as for a mean.
# Where they balance, as for most slopes, a larger skewness than this mostly comes from one wild
# row, and past 0.5 Hall's interval would reach 8 standard errors out.
_BALANCED_SKEWNESS = 0.25


class _Sums(NamedTuple):
    """For each contrast. All variances but the first are those for intervals."""

    variance: PerContrast
    down: PerContrast
    up: PerContrast
    down_variance: PerContrast
    up_variance: PerContrast
    restored_variance: PerContrast
    restored_cubes: PerContrast
    effect_cubes: PerContrast
    absolute_effect_cubes: PerContrast


def _cubed(values: Array) -> Array:
    return values * values * values  # NumPy's power of a negative number is 100 times as slow.


def _restored_share(units: Independent, loadings: Loadings) -> PerContrast | None:
    """For a shortfall, how much of the clipped parts each contrast restores.

    They all lie in one tail, so they bias a contrast only as far as the large residuals pull it one
    way: wholly for a level, and little for most slopes. Restoring all made the slopes' intervals
    40% wider on t(2.5) noise.
    """
    fitted = units.terms.fitted
    if fitted.model.method not in SHORTFALL_SIGNS:
        return None

    def sums(rows: RowTerms) -> tuple[PerContrast, PerContrast]:
        (pull,), sizes = units.terms.pulls(loadings, rows), rows.counts * rows.steps[0].score ** 2
        return dot(pull, sizes), dot(abs(pull), sizes)

    net, gross = units.reduce(sums)
    return (net / fitted.xp.where(gross > 0, gross, 1)) ** 2


def _sums(
    units: Independent, loadings: Loadings, rows: RowTerms, restored_share: PerContrast | None
) -> _Sums:
    pulls, xp = units.terms.pulls(loadings, rows), units.xp
    plain, kept = units.unit_terms(loadings, pulls, rows)
    clipped = pulls[-1] * (rows.clipped * rows.unclipped_pull)[None, :]
    clipped = clipped if restored_share is None else clipped * restored_share[:, None]
    down, up = xp.minimum(clipped, 0), xp.maximum(clipped, 0)
    # At zero scale the scores are the whole residuals already.
    is_collapsed = units.terms.fitted.line.taus[-1] == 0
    share = xp.where(is_collapsed, 0, rows.steps[-1].inflation)[None, :]
    lowered, raised = kept + units.pooled(share * down), kept + units.pooled(share * up)
    restored, counts = lowered + raised - kept, units.counts(rows)
    # Borrowed noise has no sign, so it says nothing of skewness.
    is_borrowed = units.pooled(rows.is_exact.astype(counts.dtype)[None, :])[0] > 0
    effect_cubes = _cubed(rows.effects(pulls))
    return _Sums(
        dot(plain**2, counts),
        dot(down, rows.counts),
        dot(up, rows.counts),
        dot(lowered**2, counts),
        dot(raised**2, counts),
        dot(restored**2, counts),
        dot(_cubed(restored), xp.where(is_borrowed, 0, counts)),
        dot(effect_cubes, rows.counts),
        dot(abs(effect_cubes), rows.counts),
    )


def _spread(units: Independent, loadings: Loadings) -> Spread:
    share = _restored_share(units, loadings)
    sums = units.reduce(lambda rows: _sums(units, loadings, rows, share))
    size, variance, xp = loadings.size, sums.restored_variance, units.xp
    most = xp.maximum(abs(sums.effect_cubes) / sums.absolute_effect_cubes, _BALANCED_SKEWNESS)
    skewness = xp.clip(sums.restored_cubes / variance / xp.sqrt(variance), -most, most)
    return Spread(
        stderr=xp.where(units.is_unknown(loadings), np.inf, size * xp.sqrt(sums.variance)),
        down=size * sums.down,
        down_stderr=size * xp.sqrt(sums.down_variance),
        up=size * sums.up,
        up_stderr=size * xp.sqrt(sums.up_variance),
        restored_stderr=size * xp.sqrt(variance),
        skewness=xp.where(xp.isfinite(skewness), skewness, 0),
        df=units.df(lambda rows: units.terms.even_variances(loadings, rows)),
    )


def spread(units: Independent, loadings: Loadings) -> Spread:
    """Contrasts that outnumber the coefficients are taken in chunks, and must be 2ᵐ in number."""
    chunk = max(_CHUNK, 1 << (units.terms.fitted.width - 1).bit_length())
    chunk = 1 if units.terms.policy.in_kernel else chunk  # There a loop compiles sooner.
    if len(loadings.size) <= chunk:
        return _spread(units, loadings)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(-1, chunk, *leaf.shape[1:]), loadings)
    return jax.tree.map(units.xp.ravel, each(lambda part: _spread(units, part), chunks))


def loading_covariance(units: Independent, loadings: Loadings) -> Float[Array, "k k"]:
    """The sandwich covariance of the contrasts, each in multiples of its `size`."""

    def middle(rows: RowTerms) -> Array:
        return cross_product(
            units.xp.vstack(units.whitened_terms(rows)).T, units.counts(rows), units.terms.policy
        )

    stacked = units.xp.hstack(loadings.steps)
    product = dot(dot(stacked, units.reduce(middle)), stacked.T)
    return (product + product.T) / 2


def covariance(units: Independent, loadings: Loadings, stderr: Values) -> Float[Array, "k k"]:
    """The diagonal is `stderr` squared, whose sum of squares has lost no digits."""
    product, xp = loading_covariance(units, loadings), units.xp
    variances = xp.diag(product)
    inverse = xp.where(variances > 0, 1 / xp.sqrt(variances), 0)
    correlation = product * (inverse[:, None] * inverse[None, :])
    correlation = xp.where(xp.eye(len(product), dtype=bool), 1, correlation)
    return correlation * (stderr[:, None] * stderr[None, :])
