"""One test of several contrasts at once."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float

from .._estimators.fits import STATIC
from .._inputs.arrays import nan_filled
from .._inputs.data import Axis
from .._inputs.kinds import Data, Numbers, RowLabels
from .._model.problem import Scalar
from .._numerics.factorizations import eigh, right_singular
from .._numerics.rows import dot
from .._runtime.control import constant
from .._runtime.precision import namespace
from .contrasts import Contrasts
from .dependence import Dependence
from .ends import least_statistic
from .fitted import Fitted
from .pairing import Pair, SingleFit
from .results import Labels, labelled_frame
from .sandwich import loading_covariance, spread
from .student import Values, f_pvalue
from .terms import Loadings, PerContrast, Terms

if TYPE_CHECKING:
    import pandas


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JointTest:
    """Each array has the fit's batch axes.

    Attributes:
        statistic: it has about an F distribution on `n_restrictions` and `df` degrees of freedom.
        pvalue: 1 if the data does not determine every contrast, or leaves no degree of freedom.
        n_restrictions: the rank of the contrasts.
        groups: the labels of a grouped fit.
    """

    statistic: Values
    pvalue: Values
    n_restrictions: Values
    df: Values
    groups: Labels | None = dataclasses.field(default=None, metadata=STATIC, repr=False)

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table of numbers, with a row for each replication or group."""
        columns = {name: value for name, value in vars(self).items() if name != "groups"}
        return labelled_frame(columns, None, self.groups)


def _orthonormal(loadings: Loadings) -> tuple[Float[Array, "k k"], Scalar]:
    """A matrix that makes the loadings orthonormal, and their rank. Its further rows are 0."""
    xp = namespace(loadings.size)
    stacked = xp.hstack(loadings.steps)
    k, p = stacked.shape
    singular, directions = right_singular(
        xp.pad(stacked.T, ((0, max(k - p, 0)), (0, max(p - k, 0))))
    )
    singular, directions = singular[:k], directions[:k, :k]
    is_kept = singular > np.finfo(singular.dtype).eps ** 0.75 * singular[0]
    inverse = xp.where(is_kept, 1 / singular, 0)
    return inverse[:, None] * directions, xp.sum(is_kept.astype(singular.dtype))


def _combined(loadings: Loadings, mixture: Float[Array, "m k"]) -> Loadings:
    steps, xp = tuple(dot(mixture, step) for step in loadings.steps), namespace(mixture)
    return Loadings(steps, xp.ones_like(mixture[:, 0]), xp.zeros(len(mixture), bool))


def _joint_test(
    dependence: Dependence,
    fitted: Fitted,
    arrays: tuple[Float[Array, "k p"], PerContrast],
    lags: Scalar | None,
) -> JointTest:
    """Wald's statistic is the largest t² of any combination of the contrasts.

    So this finds that combination, and takes its t with the allowances for bias and skewness.
    """
    (contrasts, null), terms, xp = constant(arrays), Terms.of(fitted), fitted.xp
    units, given = dependence.units(terms, lags), terms.loadings(contrasts)
    mixture, rank = _orthonormal(given)
    loadings, tiny = _combined(given, mixture), np.finfo(rank.dtype).tiny
    differences = fitted.line.values(contrasts) - null
    differences = dot(mixture, xp.where(given.size > 0, differences / given.size, 0))

    variances, axes = eigh(loading_covariance(units, loadings))
    floor = np.finfo(rank.dtype).eps * variances[-1] + tiny
    direction = dot(axes, dot(differences, axes) * (floor / xp.maximum(variances, floor)))
    direction = direction[None, :] / (xp.abs(direction).max() + tiny)
    t = least_statistic(dot(direction, differences), spread(units, _combined(loadings, direction)))

    hotelling_df = units.df(
        lambda rows: terms.even_variances(loadings, rows).sum(0, keepdims=True), rank
    )
    is_known = ~units.is_unknown(given).any() & (rank > 0) & (hotelling_df[0] > rank - 1)
    df = xp.where(is_known, hotelling_df[0] - rank + 1, 0)
    statistic = xp.where(is_known, t[0] ** 2 / rank * df / hotelling_df[0], 0)
    pvalue = f_pvalue(statistic, rank, df)
    return JointTest(statistic, xp.where(is_known, xp.maximum(pvalue, tiny), 1), rank, df)


def joint_test(
    fit: SingleFit,
    X: Data,
    y: Data | None = None,
    contrasts: Any = None,
    *,
    null: Numbers = 0.0,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    cluster: RowLabels | None = None,
    lags: int | str | None = None,
) -> JointTest:
    """Test that all the contrasts are 0. With one contrast, the p-value is that of `inference`.

    Args:
        contrasts: as in `inference`; rows act on the intercept and then the slopes. The default
            is every slope.
        null: the contrasts' values under the hypothesis.
        fit, X, y, axis, weights, counts, groups, cluster, lags: as in `inference`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3))
    >>> y = X[:, 0] + rng.standard_t(3, 200)
    >>> fit = dh.huber_regression(X, y)
    >>> print(dh.joint_test(fit, X, y, [[0, 0, 1, 0], [0, 0, 0, 1]]).pvalue > 0.05)
    True
    """
    if contrasts is None and getattr(fit, "formula", None) is not None:
        y, contrasts = None, y  # A formula's frame holds y.
    pair = Pair.of(fit, X, y, axis, weights, counts, groups, cluster, lags)
    pair.check_unshrunk()
    if contrasts is None:
        contrasts = np.eye(len(pair.names))[int(pair.model.intercept and not pair.is_mean) :]
    matrix, names = Contrasts.of(pair, contrasts)
    null = nan_filled(null, "null")
    null = pair.for_each(null[..., None] if null.ndim == 0 else null, 1, "null")
    if null.shape[-1] not in (1, len(names)):
        raise ValueError(f"`null` must have one value, or one for each of {len(names)} contrasts.")
    result = pair.run(_joint_test, pair.dependence, (matrix, null), pair.lags, takes_numpy=True)
    return dataclasses.replace(result, groups=pair.group_labels)
