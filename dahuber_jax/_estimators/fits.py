"""The results: small pytrees that do not hold the data."""

import dataclasses
from collections.abc import Hashable
from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.arrays import as_array, in_column_order, mask_of, namespace
from .._inputs.narrowing import narrowed
from .._model.losses import Loss
from .._model.problem import Settings, Solution, Status
from .._numerics.rows import dot
from .._runtime.precision import jax_dtype

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Fit:
    """What every fit has. Each array starts with the batch axes.

    Attributes:
        tau: the threshold; with two steps, that of the slopes.
        z: the right side of the τ equation.
        status: a `Status` for each replication.
        n_iter: the iterations of the solver that gave the result.
    """

    tau: Any
    z: Any = field(repr=False)
    status: Any
    n_iter: Any

    @property
    def converged(self) -> Any:
        """Whether the result solves the problem: any status but `MAX_ITER` and `NONFINITE`."""
        return self.status < int(Status.MAX_ITER)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeanFit(Fit):
    """A tuning-free or a truncated mean.

    Attributes:
        mean: the estimate.
        loss: the loss; `None` for a truncated mean.
        tau_is_fixed: whether the caller gave τ.
    """

    mean: Any
    loss: Loss | None = field(metadata=_STATIC, repr=False)
    tau_is_fixed: bool = field(metadata=_STATIC, repr=False)

    @classmethod
    def of(cls, solution: Solution, loss: Loss | None, tau_is_fixed: bool = False) -> Self:
        stage = solution.first
        mean = stage.theta[..., 0]
        return cls(stage.tau, stage.z, stage.status, stage.n_iter, mean, loss, tau_is_fixed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegressionFit(Fit):
    """A linear fit.

    Attributes:
        coef: the slopes, in the caller's units, of shape (..., d).
        intercept: 0 without `fit_intercept`.
        intercept_tau: the threshold of the intercept; with one step, `tau`.
        center: a point among the rows of X. Predictions from there lose no digits to an offset.
        level: the fitted value at `center`.
        first_level: the same for the first of two steps, whose residuals give the slopes.
        feature_names: the columns' names, if X was a DataFrame.
    """

    coef: Any
    intercept: Any
    intercept_tau: Any
    center: Any = field(repr=False)
    level: Any = field(repr=False)
    first_level: Any = field(repr=False)
    loss: Loss = field(metadata=_STATIC, repr=False)
    method: str = field(metadata=_STATIC, repr=False)
    fit_intercept: bool = field(metadata=_STATIC, repr=False)
    tau_is_fixed: bool = field(metadata=_STATIC, repr=False)
    feature_names: tuple[Hashable, ...] | None = field(metadata=_STATIC, repr=False)

    @classmethod
    def of(
        cls, solution: Solution, settings: Settings, tau_is_fixed: bool, names: Any, **rest: Any
    ) -> Self:
        first, last = solution.first, solution.second or solution.first
        center: Any = solution.center
        coef, level = first.theta[..., 1:], last.theta[..., 0]
        return cls(
            tau=first.tau,
            z=last.z,
            status=solution.status,
            n_iter=first.n_iter,
            coef=coef,
            intercept=level - (center * coef).sum(axis=-1),
            intercept_tau=last.tau,
            center=center,
            level=level,
            first_level=first.theta[..., 0],
            loss=settings.loss,
            method=settings.method,
            fit_intercept=settings.fit_intercept,
            tau_is_fixed=tau_is_fixed,
            feature_names=names,
            **rest,
        )

    @property
    def first_intercept(self) -> Any:
        """The intercept of the first of two steps; with one step, `intercept`."""
        return self.first_level - (self.center * self.coef).sum(axis=-1)

    def predict(self, X: Any) -> Any:
        """The fitted values at the rows of X, of shape (..., m, d). Batch axes broadcast.

        A DataFrame's columns are matched by name. A 1-D X is one predictor, or one row if the fit
        has several.
        """
        X = in_column_order(X, self.feature_names)
        rows, mask, d = as_array(X, "X"), mask_of(X), self.coef.shape[-1]
        rows = rows if mask is None else np.where(mask, np.nan, rows)
        if rows.ndim == 1 and (d == 1 or len(rows) == d):
            return self._predict(rows[:, None]) if d == 1 else self._predict(rows[None])[..., 0]
        if rows.ndim < 2 or rows.shape[-1] != d:
            raise ValueError(f"`X` must have the fit's {d} columns, but its shape is {rows.shape}.")
        return self._predict(rows)

    def _predict(self, X: Any) -> Any:
        return _linear(X, self.center, self.coef[..., None], self.level[..., None, None])[..., 0]


def offsets(X: Any, center: Any) -> Any:
    """X − center, in the precision that the two call for and with no digits lost on the way."""
    if namespace(X, center) is np:
        return X - center[..., None, :]
    dtype = jax_dtype(X, center)
    X, origin = narrowed(X, -2, dtype)
    center = jnp.asarray(center, dtype)
    if origin is not None:
        center = jnp.subtract(*jnp.broadcast_arrays(center, origin))
    return jnp.subtract(*jnp.broadcast_arrays(X, center[..., None, :]))


def _linear(X: Any, center: Any, coef: Any, level: Any) -> Any:
    """level + (X − center) @ coef."""
    if namespace(X, coef) is np:
        if X.ndim == 2 and center.ndim > 1:
            # One X for many fits: centre it once.
            origin = np.nan_to_num(center.reshape(-1, center.shape[-1])[0])
            return level + (origin - center)[..., None, :] @ coef + (X - origin) @ coef
        return level + offsets(X, center) @ coef
    rows = offsets(X, center)
    return jnp.asarray(level, rows.dtype) + dot(rows, jnp.asarray(coef, rows.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoFit(RegressionFit):
    """A linear fit with a `penalty`, given or chosen. The other fields repeat the call's."""

    penalty: Any
    penalty_factor: Any = field(repr=False)
    ridge: Any = field(repr=False)
    standardize: bool = field(metadata=_STATIC, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoPath(LassoFit):
    """Lasso fits at falling penalties, which are the last batch axis.

    `coef` has shape (..., penalties, d), and `predict` gives (..., penalties, m).
    """

    @property
    def penalties(self) -> Any:
        return self.penalty

    def at(self, index: Any) -> LassoFit:
        """The fit at one position of the grid, which may differ between replications."""
        xp, axis = namespace(self.penalty, index), self.penalty.ndim - 1
        index = xp.broadcast_to(index, self.penalty.shape[:-1])

        def pick(leaf: Any) -> Any:
            at = index.reshape(index.shape + (1,) * (leaf.ndim - axis))
            return xp.take_along_axis(leaf, at, axis).squeeze(axis)[()]

        return LassoFit(**vars(jax.tree.map(pick, self)))

    def _predict(self, X: Any) -> Any:
        center, coef = self.center[..., 0, :], self.coef.swapaxes(-1, -2)
        return _linear(X, center, coef, self.level[..., None, :]).swapaxes(-1, -2)
