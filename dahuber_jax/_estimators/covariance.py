"""Covariance matrices for heavy tails: the public function and its result."""

import dataclasses
import math
from collections.abc import Hashable
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.arrays import as_array
from .._inputs.data import rows_problem
from .._inputs.frames import column_names
from .._inputs.kinds import Data, Numbers
from .._inputs.narrowing import narrowed
from .._inputs.options import as_loss, check_choice
from .._model.losses import Loss, huber
from .._model.problem import Problem, Status
from .._runtime.precision import AnyArray, is_traced, jax_dtype, namespace
from .array_functions import needs_jax, run_on_arrays
from .fits import STATIC
from .gram import Outcome, clipped_columns, gram, ledoit_wolf, with_diagonal
from .pairwise import blended, pairwise_moments
from .reporting import reported

if TYPE_CHECKING:
    import pandas

RESULT_LIMIT = 400_000_000  # Entries: one matrix of 20,000 columns, or 3.2 GB in float64.
PAIRWISE_LIMIT = 25_000_000  # Differences: n(n − 1)/2 for each column.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CovarianceFit:
    """A covariance matrix.

    Attributes:
        mean: each column's tuning-free mean.
        cov: of shape (..., d, d).
        n_fallback: how many of the means that went into it had τ = 0, and so are sample means.
        status, n_iter: the worst over those means.
        shrinkage: the share by which the correlations were moved toward 0.
        feature_names: the columns' names, if X had any.
    """

    mean: AnyArray
    cov: AnyArray
    n_fallback: AnyArray
    status: AnyArray
    n_iter: AnyArray
    shrinkage: AnyArray = 0.0
    feature_names: tuple[Hashable, ...] | None = field(default=None, metadata=STATIC)

    @property
    def converged(self) -> AnyArray:
        return self.status < int(Status.MAX_ITER)

    def to_frame(self) -> "pandas.DataFrame":
        """The matrix with labelled rows and columns. Those of a batch are stacked."""
        from .._inference.results import matrix_frame  # That package imports this one.

        return matrix_frame(self.cov, self.feature_names or tuple(range(self.cov.shape[-1])))


class _Options(NamedTuple):
    method: str
    psd: bool
    loss: Loss
    shrinks_itself: bool


def _covariance(options: _Options, problem: Problem, share: AnyArray) -> CovarianceFit:
    """For NumPy or JAX arrays of one type, with any batch axes."""
    xp = namespace(problem.X)
    columns = clipped_columns(problem, options.loss)
    variances, outcome = columns.variances, columns.outcome
    if options.shrinks_itself:
        share = ledoit_wolf(columns)
    if options.method == "centered":
        # Scaling the columns first leaves the product as the only work of size d².
        scale = xp.sqrt(xp.where(variances > 0, variances, 1))
        cov = gram(columns, scale)
    else:
        cov, of_pairs = pairwise_moments(columns, options.loss)
        variances = xp.diagonal(cov, axis1=-2, axis2=-1).copy()
        outcome = Outcome.of_both(columns.outcome_of_means, of_pairs)
        if options.psd:
            cov = blended(cov, gram(columns))

    is_valid = (outcome.status != Status.NONFINITE) & (share >= 0) & (share <= 1)
    is_valid &= xp.isfinite(variances).all(axis=-1)
    one = xp.where(is_valid, xp.ones_like(share), xp.nan)
    if xp is jnp or np.any(one - share != 1):
        cov = cov * (one - share)[..., None, None]
    return CovarianceFit(
        mean=columns.means * one[..., None],
        cov=with_diagonal(cov, variances * one[..., None]),
        n_fallback=xp.broadcast_to(outcome.n_fallback, one.shape).copy(),
        status=xp.where(is_valid, outcome.status, np.int32(Status.NONFINITE)),
        n_iter=xp.broadcast_to(outcome.n_iter, one.shape).copy(),
        shrinkage=share * one,
    )


def _read_share(shrinkage: Any) -> AnyArray:
    share = as_array(shrinkage, "shrinkage")
    if not is_traced(share) and not np.all((np.asarray(share) >= 0) & (np.asarray(share) <= 1)):
        raise ValueError(f"`shrinkage` must be a share from 0 to 1, or 'auto', not {shrinkage}.")
    return share


def _check_size(problem: Problem, share: AnyArray, method: str) -> None:
    n, d = problem.size
    rows = [v.shape[:-1] for v in (problem.counts, problem.weights) if v is not None]
    count = math.prod(np.broadcast_shapes(problem.X.shape[:-2], share.shape, *rows))
    if count * d * d > max(RESULT_LIMIT, problem.X.size):
        raise ValueError(
            f"`X` has {n:,} rows and {d:,} columns, so the result would have {count * d * d:,} "
            f"entries, and the limit is {RESULT_LIMIT:,}. Rows are observations: is X transposed?"
        )
    if method == "pairwise" and not 0 < n * (n - 1) // 2 * d <= PAIRWISE_LIMIT:
        raise ValueError(
            f"`method='pairwise'` takes from 1 to {PAIRWISE_LIMIT:,} differences, but {n} rows and "
            f"{d} columns give {n * (n - 1) // 2 * d:,}. Use method='centered'."
        )


def huber_cov(
    X: Data,
    *,
    method: str = "centered",
    shrinkage: Any = 0,
    psd: bool = True,
    loss: Loss | str = huber,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
) -> CovarianceFit:
    """A positive semidefinite covariance matrix for heavy tails.

    Args:
        X: the data, of shape (..., n, d). The result may not exceed 400 million entries, unless
            X does.
        method: "centered" has tuning-free means and variances, and the correlations of the
            clipped deviations. "pairwise" takes each entry as a tuning-free mean over differences
            of rows; it runs low on normal data, and n(n − 1)d/2 may not exceed 25 million.
        shrinkage: the share by which to move the correlations toward 0, or "auto" for Ledoit and
            Wolf's. Use it if the matrix will be inverted and n is not far above d.
        psd: for "pairwise", whether to blend the correlations with those of "centered", just far
            enough to keep the matrix invertible. The variances stay as they are.
        loss, weights, counts, nan_policy: as in `huber_mean`, for each row.

    >>> import numpy as np, dahuber_jax as dh
    >>> X = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 1], [0, 1]]
    >>> print(dh.huber_cov(X).cov.round())
    [[1. 1.]
     [1. 2.]]
    """
    check_choice("method", method, ("centered", "pairwise"))
    shrinks_itself = isinstance(shrinkage, str)
    if shrinks_itself:
        check_choice("shrinkage", shrinkage, ("auto",))
    options = _Options(method, bool(psd), as_loss(loss), shrinks_itself)
    problem = rows_problem(X, weights, counts, nan_policy)
    share = _read_share(0 if shrinks_itself else shrinkage)
    _check_size(problem, share, method)
    data, origin = problem.X, None
    if needs_jax(problem, share):
        data, origin = narrowed(data, -2, jax_dtype(data))
    fit = run_on_arrays(_covariance, options, [data], problem._replace(X=data), share)
    if origin is not None:
        fit = dataclasses.replace(fit, mean=fit.mean + jnp.broadcast_to(origin, fit.mean.shape))
    return reported(dataclasses.replace(fit, feature_names=column_names(X)))
