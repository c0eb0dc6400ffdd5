"""Sums of the row terms: standard errors, degrees of freedom, bias and skewness.

The part of a residual beyond ±τ is left out of an estimate, which is a bias under skew. So each end
of an interval restores the clipped parts that point its way, in its centre and its standard error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._model.problem import PerRow
from .._numerics.control import when
from .._numerics.rows import cross_product, dot, weigh
from .ends import Spread
from .terms import Loadings, PerContrast, RowTerms, Terms

ByRow = Float[Array, "k n"]

# Exact degrees of freedom cost a Gram matrix for each contrast. A lower bound stands in past this
# many coefficients, and wherever it moves 1/df by under this much: 0.03% of a 95% interval.
_EXACT_WIDTH, _NEGLIGIBLE = 32, 2e-4


class _Sums(NamedTuple):
    """For each contrast. All variances but the first have the HC2 correction."""

    hc3_variance: PerContrast
    down: PerContrast
    up: PerContrast
    down_variance: PerContrast
    up_variance: PerContrast
    restored_variance: PerContrast
    restored_cubes: PerContrast


def _sums(terms: Terms, loadings: Loadings, rows: RowTerms) -> _Sums:
    pulls = loadings.pulls(rows)

    def summed(correction: Callable[[PerRow], PerRow]) -> ByRow:
        parts = zip(pulls, rows.steps, strict=True)
        return sum(pull * (step.score * correction(step.slack))[None, :] for pull, step in parts)

    hc3 = summed(jnp.reciprocal)
    pulls[-1] *= rows.unclipped_pull[None, :]
    kept, clipped = summed(lax.rsqrt), pulls[-1] * rows.clipped[None, :]
    down, up = jnp.minimum(clipped, 0), jnp.maximum(clipped, 0)
    # At zero scale the scores are the whole residuals already.
    share = jnp.where(terms.fitted.line.taus[-1] == 0, 0, lax.rsqrt(rows.steps[-1].slack))[None, :]
    restored = kept + share * clipped
    return _Sums(
        dot(hc3**2, rows.counts),
        dot(down, rows.counts),
        dot(up, rows.counts),
        dot((kept + share * down) ** 2, rows.counts),
        dot((kept + share * up) ** 2, rows.counts),
        dot(restored**2, rows.counts),
        dot(restored**3, jnp.where(rows.is_exact, 0, rows.counts)),
    )


def _even_variances(loadings: Loadings, rows: RowTerms) -> ByRow:
    """The variance of each row's term, if all residuals had a variance of 1."""
    return (
        weigh(sum(loadings.pulls(rows)), None if rows.weights is None else rows.weights[None, :])
        ** 2
    )


def degrees_of_freedom(terms: Terms, variances_of: Callable[[RowTerms], ByRow]) -> PerContrast:
    """Satterthwaite's, for the HC2 variance under normal noise of one size.

    R. Bell and D. McCaffrey, Survey Methodology 28 (2002). With v the rows' variances, h their
    leverages, b = v/(1 − h) and P the hat matrix, it is (Σ v)² / (Σ v² + Σᵢ≠ⱼ bᵢbⱼPᵢⱼ²).
    """

    def sums(rows: RowTerms) -> tuple[PerContrast, ...]:
        v, slack = variances_of(rows), rows.steps[0].slack
        exact = jnp.where(rows.is_exact, rows.counts, 0)
        # The last is at least the sum over pairs, since bᵢbⱼ ≤ (bᵢ² + bⱼ²)/2.
        return (
            dot(v, rows.counts),
            dot(v, exact),
            dot(v * v, rows.counts - exact),
            dot(v * v, rows.counts * (1 / slack - 1)),
        )

    whole, borrowed, squares, pairs = terms.reduce(sums)
    if 1 < terms.fitted.width <= _EXACT_WIDTH:
        matters = pairs > _NEGLIGIBLE * whole**2
        exact = when(jnp.any(matters), lambda: _sum_over_pairs(terms, variances_of), pairs)
        pairs = jnp.where(matters, jnp.clip(exact, 0, pairs), pairs)
    df = whole**2 / (squares + pairs + borrowed**2 / terms.residual_df)
    return jnp.maximum(jnp.fmin(df, terms.residual_df), 1)


def _sum_over_pairs(terms: Terms, variances_of: Callable[[RowTerms], ByRow]) -> PerContrast:
    """Σᵢ≠ⱼ bᵢbⱼPᵢⱼ², as the squared norm of a Gram matrix, less the terms with i = j."""

    def sums(rows: RowTerms) -> tuple[Float[Array, "k p p"], PerContrast]:
        whitened, _, curvature, slack = rows.steps[0]
        # Near leverage 1 the difference would be all rounding.
        slack_floor = jnp.finfo(slack.dtype).eps ** 0.25
        b = variances_of(rows) / jnp.maximum(slack, slack_floor)[None, :]
        grams = lax.map(lambda own: cross_product(whitened.T, own * curvature * rows.counts), b)
        return grams, dot(b * b, rows.counts * (1 - slack) ** 2)

    grams, own_pairs = terms.reduce(sums)
    return jnp.sum(grams * grams, axis=(1, 2)) - own_pairs


def spread(terms: Terms, loadings: Loadings) -> Spread:
    sums = terms.reduce(lambda rows: _sums(terms, loadings, rows))
    size, variance = loadings.size, sums.restored_variance
    skewness = sums.restored_cubes / variance / jnp.sqrt(variance)
    return Spread(
        stderr=jnp.where(loadings.is_unknown, jnp.inf, size * jnp.sqrt(sums.hc3_variance)),
        down=size * sums.down,
        down_stderr=size * jnp.sqrt(sums.down_variance),
        up=size * sums.up,
        up_stderr=size * jnp.sqrt(sums.up_variance),
        restored_stderr=size * jnp.sqrt(variance),
        skewness=jnp.where(variance > 0, skewness, 0),
        df=degrees_of_freedom(terms, lambda rows: _even_variances(loadings, rows)),
    )


def correlation(terms: Terms, loadings: Loadings) -> Float[Array, "k k"]:
    """That of the contrasts' estimates, by the HC3 sandwich."""

    def middle(rows: RowTerms) -> Array:
        parts = [step.whitened * (step.score / step.slack)[None, :] for step in rows.steps]
        return cross_product(jnp.vstack(parts).T, rows.counts)

    stacked = jnp.hstack(loadings.steps)
    product = dot(dot(stacked, terms.reduce(middle)), stacked.T)
    variances = jnp.diag(product)
    inverse = jnp.where(variances > 0, lax.rsqrt(variances), 0)
    scaled = (product + product.T) / 2 * inverse[:, None] * inverse[None, :]
    return jnp.where(jnp.eye(len(scaled), dtype=bool), 1, scaled)
