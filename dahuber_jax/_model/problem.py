"""What every solver takes and gives, for one replication."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._numerics.control import choose
from .._numerics.rows import count, typical_row
from .losses import Loss, huber


class Status(enum.IntEnum):
    """How a fit ended. Where several apply, the one with the highest number is reported."""

    CONVERGED = 0
    """The estimating equations hold."""
    RANK_DEFICIENT = 1
    """Some columns are constant or dependent. The fitted values are right."""
    ZERO_SCALE = 2
    """No positive τ exists. The fit is the limit as τ → 0, which minimises Σ|r|."""
    MAX_ITER = 3
    """The iterations ran out. The fit is the last iterate."""
    NONFINITE = 4
    """The data holds NaN or infinity, or a traced option is out of range. The fit is NaN."""


UNCERTIFIED = 5  # A quick solver gave up. Callers never see this: the safe solver takes over.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The choices that change the compiled program."""

    loss: Loss = huber
    method: str = "one_step"
    fit_intercept: bool = True
    standardize: bool = True
    penalized: bool = False
    grid_size: int = 0  # How many penalties a default path has.

    @property
    def two_step(self) -> bool:
        return self.method == "two_step"


class Problem(NamedTuple):
    """Data and numeric options. What is `None` takes its default and costs nothing."""

    y: Any
    X: Any = None
    weights: Any = None
    z: Any = None
    tau: Any = None
    penalty: Any = None
    penalties: Any = None
    penalty_factor: Any = None
    ridge: Any = None
    tol: Any = None
    max_iter: Any = None

    @property
    def n(self) -> Array:
        return count(self.y, self.weights)

    @property
    def size(self) -> tuple[int, int]:
        """One replication's rows and columns."""
        return self.y.shape[-1], 0 if self.X is None else self.X.shape[-1]

    @property
    def tolerance(self) -> Array:
        """Half of `tol`, which leaves room for rounding the result."""
        default = 1e-7 if self.y.dtype == jnp.float64 else 1e-4
        return jnp.asarray(default if self.tol is None else self.tol, self.y.dtype) / 2

    def iteration_limit(self, default: int) -> Array:
        if self.max_iter is None:
            return jnp.int32(default)
        return jnp.minimum(self.max_iter, 2**30).astype(jnp.int32)

    def is_valid(self) -> Array:
        """Whether y, the weights and the options are in range. X is checked where it is read."""
        checks = [jnp.isfinite(without_dropped_rows(self.y, self.weights))]
        if self.weights is not None:
            whole = jnp.all(self.weights == jnp.round(self.weights))
            checks += [self.weights >= 0, self.n < jnp.inf, self.n >= jnp.where(whole, 1, 2.0)]
        return jnp.all(jnp.stack([jnp.all(check) for check in checks])) & self.has_valid_options()

    def has_valid_options(self) -> Array:
        checks = [jnp.asarray(True)]
        checks += [v > 0 for v in (self.z, self.tau, self.tol, self.max_iter) if v is not None]
        for value in (self.penalty, self.penalties, self.penalty_factor, self.ridge):
            if value is not None:
                checks.append(jnp.all(value >= 0))
        if self.z is not None:
            checks.append(self.z < self.n)
        if self.ridge is not None:
            checks.append(self.ridge < jnp.inf)
        return jnp.all(jnp.stack(checks))

    def second_step(self, residuals: Array) -> "Problem":
        """The mean that gives a two-step fit its intercept."""
        return Problem(residuals, None, self.weights, self.z, tol=self.tol, max_iter=self.max_iter)


# How many trailing axes of each field belong to one replication.
CORE_NDIM = Problem(1, 2, 1, 0, 0, 0, 1, 1, 0, 0, 0)


def without_dropped_rows(rows: Array, weights: Array | None) -> Array:
    """Rows of weight 0 may hold anything, so replace them with a typical one."""
    if weights is None:
        return rows
    observed = (weights != 0).reshape(-1, *(1,) * (rows.ndim - 1))
    return jnp.where(observed, rows, typical_row(rows, weights)[None])


class Stage(NamedTuple):
    """One solved pair of equations."""

    theta: Array  # The fitted value at the design's centre, then the slopes.
    tau: Array
    working_tau: Array  # The finite, positive τ that stood in for 0 or ∞, else τ itself.
    z: Array
    size: Array  # What the default z counts: the rank, or for the Lasso the columns that vary.
    status: Array
    n_iter: Array

    def shifted(self, level: Array) -> "Stage":
        """The same fit to y + `level`."""
        return self._replace(theta=jnp.concatenate([self.theta[:1] + level, self.theta[1:]]))

    def voided_unless(self, valid: Array) -> "Stage":
        nan = jnp.asarray(jnp.nan, self.tau.dtype)
        failed = self._replace(theta=nan, tau=nan, status=jnp.int32(Status.NONFINITE))
        return choose(valid & jnp.all(jnp.isfinite(self.theta)), self, failed)


class Solution(NamedTuple):
    first: Stage
    second: Stage | None = None  # The intercept of a two-step fit.
    center: Array | None = None
    penalty: Array | None = None
    empty: Stage | None = None  # The fit with no slopes, which an automatic penalty depends on.

    @property
    def status(self) -> Any:
        if self.second is None:
            return self.first.status
        first, second = self.first.status, self.second.status
        return first + (second > first).astype(first.dtype) * (second - first)  # NumPy or JAX.
