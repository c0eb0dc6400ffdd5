"""Covariance matrices whose entries are tuning-free means."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._inputs.data import rows_problem
from .._inputs.narrowing import narrowed
from .._inputs.options import as_loss, check_choice
from .._model.losses import Loss, huber
from .._model.problem import Status
from .._numerics.factorizations import eigh
from .._numerics.rows import dot, triangle_positions
from .._runtime.host import is_off_host
from .._runtime.pieces import in_pieces, over_batch, piece_length
from .._runtime.precision import call_in_input_precision, host_dtype, jax_dtype, namespace
from .mean import huber_mean
from .reporting import quietly, warn_of

PAIRWISE_LIMIT = 25_000_000  # Differences: n(n − 1)/2 for each column.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CovarianceFit:
    """A covariance matrix.

    Attributes:
        mean: each column's tuning-free mean.
        cov: of shape (..., d, d).
        n_fallback: how many centres and distinct entries had τ = 0, and so took the sample moment.
        status, n_iter: the worst over the entries.
    """

    mean: Any
    cov: Any
    n_fallback: Any
    status: Any
    n_iter: Any

    @property
    def converged(self) -> Any:
        return self.status < int(Status.MAX_ITER)


@jax.custom_jvp
def _absolute(matrix: Array) -> Array:
    """The symmetric matrix with the same eigenvectors, and the absolute eigenvalues."""
    values, vectors = eigh(matrix)
    return dot(vectors * jnp.abs(values)[None, :], vectors.T)


@_absolute.defjvp
def _absolute_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Differentiating |M|² = M² holds at repeated eigenvalues, where eigenvectors have no slope.
    (matrix,), (tangent,) = primals, tangents
    absolute, (values, vectors) = _absolute(matrix), eigh(matrix)
    sums = jnp.abs(values)[:, None] + jnp.abs(values)[None, :]
    inverse = jnp.where(sums > len(matrix) * jnp.finfo(matrix.dtype).eps, 1 / sums, 0)

    def solve(_: Any, side: Array) -> Array:
        return dot(dot(vectors, inverse * dot(dot(vectors.T, side), vectors)), vectors.T)

    side = dot(matrix, tangent) + dot(tangent, matrix)
    return absolute, lax.custom_linear_solve(
        lambda v: dot(absolute, v) + dot(v, absolute), side, solve, symmetric=True
    )


@jax.jit
@functools.partial(jnp.vectorize, signature="(d,d)->(d,d)")
def _semidefinite(cov: Array) -> Array:
    """Drop the negative eigenvalues of the correlation matrix, and keep the variances."""
    is_diagonal, variances = jnp.eye(len(cov), dtype=bool), jnp.diagonal(cov)
    deviation = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    correlation = jnp.where(is_diagonal, 1, cov / deviation[:, None] / deviation[None, :])
    clipped = (correlation + _absolute(correlation)) / 2
    scale = jnp.where(variances > 0, deviation, 0) / jnp.sqrt(jnp.diagonal(clipped))
    return jnp.where(
        is_diagonal, cov, (clipped + clipped.T) / 2 * (scale[:, None] * scale[None, :])
    )


def _means(samples: Any, weights: Any, z: Any, loss: Loss) -> tuple[Any, Any, Any]:
    """Tuning-free means over the last axis, or sample means where τ is 0; status; iterations."""
    xp = namespace(samples)
    n = samples.shape[-1] if weights is None else weights.sum(axis=-1)
    usable = True if z is None else z < n
    fit = huber_mean(
        samples, axis=-1, counts=weights, loss=loss, z=z if z is None else xp.where(usable, z, 0.5)
    )
    status = xp.where(
        usable | (fit.status == Status.NONFINITE), fit.status, np.int32(Status.ZERO_SCALE)
    )
    tied = status == Status.ZERO_SCALE
    if xp is np and not tied.any():
        return fit.mean, status, fit.n_iter
    about = xp.where(tied[..., None], samples - fit.mean[..., None], 0)
    plain = (about if weights is None else about * weights).sum(axis=-1) / xp.maximum(n, 1)
    return fit.mean + plain.astype(samples.dtype), status, fit.n_iter


def _pairs(columns: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Each column's differences over √2, their weights, and z."""
    xp, (d, n) = namespace(columns), columns.shape[-2:]
    first, second = np.triu_indices(n, 1)
    if weights is not None:
        # A row that counts several times pairs with itself: one zero difference stands for all.
        first, second = np.append(first, 0), np.append(second, 0)
        repeats = xp.maximum(weights * (weights - 1) / 2, 0).sum(axis=-1, keepdims=True)
        n = weights.sum(axis=-1)
        weights = xp.concatenate(
            [(weights[..., first] * weights[..., second])[..., :-1], repeats], -1
        )
    z = (n - 1) / 2 * (2 * float(np.log(d)) + xp.log(xp.maximum(n, 2.0)))
    differences = (columns.take(first, axis=-1) - columns.take(second, axis=-1)) * 0.5**0.5
    return differences, weights, xp.maximum(z, 0.5)


def _products(factors: Any, rows: Any, others: Any) -> Any:
    """The products of these pairs of factors, which run along the upper triangle."""
    if namespace(factors) is jnp:
        return factors[..., rows, :] * factors[..., others, :]
    # Row by row, NumPy needs no gathered copies.
    products = np.empty((*factors.shape[:-2], len(rows), factors.shape[-1]), factors.dtype)
    for row, start, count in zip(
        *np.unique(rows, return_index=True, return_counts=True), strict=True
    ):
        partners = factors[..., others[start] : others[start] + count, :]
        np.multiply(
            factors[..., row, None, :], partners, out=products[..., start : start + count, :]
        )
    return products


def _covariances(X: Any, weights: Any, method: str, psd: bool, loss: Loss) -> CovarianceFit:
    xp, d = namespace(X), X.shape[-1]
    columns = X.swapaxes(-1, -2)
    if weights is not None:
        weights = weights[..., None, :]
        columns = xp.where(weights != 0, columns, 0)
    mean, mean_status, _ = _means(columns, weights, None, loss)
    if method == "pairwise":
        factors, weights, z = _pairs(columns, weights)
    else:
        factors, z = (columns - mean[..., None]).copy(), None
    factors = xp.where(xp.isfinite(mean)[..., None], factors, 0)
    rows, others = (xp.asarray(index) for index in np.triu_indices(d))

    def entries(chosen: Any) -> Any:
        products = _products(factors, rows[chosen], others[chosen])
        return [xp.moveaxis(leaf, -1, 0) for leaf in _means(products, weights, z, loss)]

    length = piece_length(factors.itemsize * factors.size // d)
    values, status, n_iter = in_pieces(entries, len(rows), length, xp)
    cov = xp.moveaxis(values, 0, -1)[..., triangle_positions(*np.triu_indices(d))]
    if psd:
        cov = call_in_input_precision(_semidefinite, cov)

    status = xp.concatenate([xp.moveaxis(mean_status, -1, 0), status])
    tied = status == Status.ZERO_SCALE
    worst = xp.where(tied, 0, status).max(axis=0)
    failed = (worst == Status.NONFINITE)[..., None]
    mean, cov = xp.where(failed, xp.nan, mean), xp.where(failed[..., None], xp.nan, cov)
    return CovarianceFit(mean, cov, tied.sum(axis=0, dtype=np.int32), worst, n_iter.max(axis=0))


def _in_pieces(X: Any, weights: Any, method: str, psd: bool, loss: Loss) -> CovarianceFit:
    n, d = X.shape[-2:]
    length = piece_length(
        X.itemsize * (n * n // 2 + 1 if method == "pairwise" else n) * d * (d + 1) // 2
    )
    one = functools.partial(_covariances, method=method, psd=psd, loss=loss)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return over_batch(one, [(X, 2), (weights, 1)], length, namespace(X))


_in_jax = jax.jit(_in_pieces, static_argnums=(2, 3, 4))


def huber_cov(
    X: Any,
    *,
    method: str = "centered",
    psd: bool = True,
    loss: Loss | str = huber,
    weights: Any = None,
    nan_policy: str = "propagate",
) -> CovarianceFit:
    """A covariance matrix for heavy tails: each entry is a tuning-free mean of products.

    Args:
        X: the data, of shape (..., n, d).
        method: "centered" multiplies deviations from the tuning-free means. "pairwise" multiplies
            differences of rows; it runs low on normal data, and n(n − 1)d/2 may not exceed
            25 million.
        psd: whether to make the result positive semidefinite. The variances stay as they are.
        loss, weights, nan_policy: as in `huber_mean`, for each row.

    >>> import numpy as np, dahuber_jax as dh
    >>> X = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 1], [0, 1]]
    >>> print(dh.huber_cov(X).cov.round())
    [[1. 1.]
     [1. 2.]]
    """
    check_choice("method", method, ("centered", "pairwise"))
    problem, options = (
        rows_problem(X, None, weights, nan_policy),
        (method, bool(psd), as_loss(loss)),
    )
    X, weights = problem.X, problem.counts
    n, d = X.shape[-2:]
    if method == "pairwise" and not 0 < n * (n - 1) // 2 * d <= PAIRWISE_LIMIT:
        raise ValueError(
            f"`method='pairwise'` takes from 1 to {PAIRWISE_LIMIT:,} differences, but {n} rows and "
            f"{d} columns give {n * (n - 1) // 2 * d:,}. Use method='centered'."
        )

    if is_off_host(X) or is_off_host(weights):
        dtype = jax_dtype(X)
        X, origin = narrowed(X, -2, dtype)
        fit = _in_jax(X, None if weights is None else jnp.asarray(weights, dtype), *options)
        if origin is not None:
            fit = dataclasses.replace(fit, mean=fit.mean + jnp.broadcast_to(origin, fit.mean.shape))
    else:
        with quietly(), np.errstate(all="ignore"):
            dtype = host_dtype(X)
            rows, counts = jax.tree.map(lambda v: np.asarray(v, dtype), (X, weights))
            fit = _in_pieces(rows, counts, *options)
        fit = jax.tree.map(jnp.asarray if namespace(X, weights) is jnp else lambda v: v[()], fit)
    warn_of(fit.status)
    return fit
