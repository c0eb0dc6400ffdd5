"""The degrees of freedom of a sandwich variance, where rows are independent."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array, Float

from .._numerics.rows import cross_product, dot, weigh
from .._runtime.control import each, rarely
from .terms import ByRow, PerContrast, RowTerms, Terms

# Exact degrees of freedom cost a Gram matrix for each contrast. A lower bound stands in past this
# many coefficients, and wherever it moves 1/df by under this much: 0.03% of a 95% interval.
_EXACT_WIDTH, _NEGLIGIBLE = 32, 2e-4


def bell_mccaffrey(terms: Terms, variances_of: Callable[[RowTerms], ByRow]) -> PerContrast:
    """Satterthwaite's, for the HC2 variance under normal noise of one size.

    R. Bell and D. McCaffrey, Survey Methodology 28 (2002). With v the rows' variances, h their
    leverages, b = v/(1 − h) and P the hat matrix, it is (Σ v)² / (Σ v² + Σᵢ≠ⱼ bᵢbⱼPᵢⱼ²).
    """
    xp = terms.fitted.xp

    def sums(rows: RowTerms) -> tuple[PerContrast, ...]:
        v, inflation = variances_of(rows), rows.steps[0].inflation
        exact = xp.where(rows.is_exact, rows.counts, 0)
        # The last is at least the sum over pairs, since bᵢbⱼ ≤ (bᵢ² + bⱼ²)/2.
        return (
            dot(v, rows.counts),
            dot(v, exact),
            dot(v * v, rows.counts - exact),
            dot(v * v, rows.counts * (inflation**2 - 1)),
        )

    whole, borrowed, squares, pairs = terms.reduce(sums)
    if 1 < terms.fitted.width <= _EXACT_WIDTH:
        matters = pairs > _NEGLIGIBLE * whole**2
        exact = rarely(
            xp.any(matters), lambda: _sum_over_pairs(terms, variances_of), pairs, terms.policy
        )
        pairs = xp.where(matters, xp.clip(exact, 0, pairs), pairs)
    df = whole**2 / (squares + pairs + borrowed**2 / terms.residual_df)
    return xp.maximum(weigh(xp.fmin(df, terms.residual_df), terms.fitted.telling_share), 1)


def _sum_over_pairs(terms: Terms, variances_of: Callable[[RowTerms], ByRow]) -> PerContrast:
    """Σᵢ≠ⱼ bᵢbⱼPᵢⱼ², as the squared norm of a Gram matrix, less the terms with i = j."""
    xp = terms.fitted.xp

    def sums(rows: RowTerms) -> tuple[Float[Array, "k p p"], PerContrast]:
        whitened, _, curvature, inflation = rows.steps[0]
        # Near leverage 1 the difference would be all rounding.
        most = np.finfo(inflation.dtype).eps ** -0.25
        b = variances_of(rows) * xp.minimum(inflation**2, most)[None, :]
        grams = each(
            lambda own: cross_product(whitened.T, own * curvature * rows.counts, terms.policy), b
        )
        return grams, dot(b * b, rows.counts * (1 - inflation**-2) ** 2)

    grams, own_pairs = terms.reduce(sums)
    return xp.sum(grams * grams, axis=(1, 2)) - own_pairs
