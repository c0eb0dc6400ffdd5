"""What every solver takes and gives, for one replication."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._numerics.rows import PerRow, Scalar, count, smallest, total, typical_row, weigh
from .._runtime.branches import choose
from .._runtime.groups import Groups
from .._runtime.policy import PORTABLE, Policy
from .._runtime.tasks import Fields
from .losses import Loss, huber
from .tails import SHORTFALL_SIGNS
from .weights import kish_scaled

Flag = Bool[Array, ""]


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


class Settings(NamedTuple):
    """The choices that change the compiled program."""

    loss: Loss = huber
    method: str = "one_step"  # Or "two_step", "expectile", "quantile", or a kind of shortfall.
    fit_intercept: bool = True
    standardize: bool = True
    kind: str | None = None  # Of the penalty, if there is one.
    grid_size: int = 0  # How many penalties a path has.
    policy: Policy = PORTABLE  # The runtime fills this in.

    @property
    def two_step(self) -> bool:
        return self.method == "two_step"

    @property
    def shortfall_sign(self) -> int:
        """−1 for the lower tail's shortfall, 1 for the upper's, and 0 for any other fit."""
        return SHORTFALL_SIGNS.get(self.method, 0)

    @property
    def penalized(self) -> bool:
        return self.kind is not None


class Problem(NamedTuple):
    """Data and numeric options. What is `None` takes its default and costs nothing.

    Outside a program the fields are NumPy or JAX arrays, with any batch axes before their `AXES`.

    Attributes:
        counts: how many times each row counts.
        weights: relative weights, which `normalized` brings to their one scale.
        n_rows: how many rows are data. The rest are filler, which repeats the first row.
        cluster: a number for each row, which solvers ignore.
        level: that of an expectile, a quantile or a shortfall.
        groups: of rows that are fitted apart. A program sees one group, and `None` here.
    """

    y: Any
    X: Any = None
    counts: Any = None
    weights: Any = None
    n_rows: Any = None
    cluster: Any = None
    z: Any = None
    tau: Any = None
    level: Any = None
    penalty: Any = None
    penalties: Any = None
    penalty_factor: Any = None
    ridge: Any = None
    tol: Any = None
    max_iter: Any = None
    groups: Groups | None = None

    @staticmethod
    def of(fields: Fields) -> "Problem":
        return Problem(**{"y": None} | fields)

    def fields(self) -> Fields:
        """The arrays that were given."""
        return {name: value for name, value in zip(AXES, self, strict=False) if value is not None}

    @property
    def dtype(self) -> np.dtype:
        return (self.y if self.X is None else self.X).dtype

    @property
    def size(self) -> tuple[int, int]:
        """One replication's rows, filler included, and its columns."""
        return (self.y.shape[-1], 0) if self.X is None else self.X.shape[-2:]

    def normalized(self) -> "Problem":
        """As solvers take it: filler rows count 0, and the weights sum to Kish's n.

        `n_rows` stays only if it says all that there is to say of the counts.
        """
        counts, weights, n_rows = self.counts, self.weights, self.n_rows
        if n_rows is not None:
            # XLA would store a comparison as bytes, which are slower to apply than floats.
            is_data = jnp.clip(n_rows - jnp.arange(self.size[0], dtype=n_rows.dtype), 0, 1)
            if counts is not None or weights is not None:
                n_rows = None
            counts = weigh(is_data.astype(self.dtype), counts)
        if weights is not None:
            weights = kish_scaled(weights, counts)
        return self._replace(counts=counts, weights=weights, n_rows=n_rows)

    @property
    def is_unweighted(self) -> bool:
        """Whether every row of a normalised problem counts once, but for any filler."""
        return self.n_rows is not None or (self.counts is None and self.weights is None)

    @property
    def mass(self) -> PerRow | None:
        """Each row's count times its weight: its weight in least squares."""
        return self.counts if self.weights is None else weigh(self.weights, self.counts)

    @property
    def n(self) -> Scalar:
        """The total mass. It is the number of observations, or Kish's n under relative weights."""
        if self.mass is None or self.is_unweighted:
            return jnp.asarray(self.size[0] if self.n_rows is None else self.n_rows, self.dtype)
        return total(self.mass)

    @property
    def observed_counts(self) -> PerRow | None:
        """The counts, with 0 wherever the weight is 0."""
        if self.weights is None:
            return self.counts
        return weigh((self.weights > 0).astype(self.weights.dtype), self.counts)

    @property
    def n_observed(self) -> Scalar:
        """The number of observations of positive weight."""
        return self.n if self.weights is None else count(self.weights, self.observed_counts)

    def typical(self, rows: Float[Array, "n *d"]) -> Float[Array, " *d"]:
        """`typical_row`, among the observed rows."""
        return typical_row(rows, self.mass, self.n_rows)

    def observed(self, rows: Float[Array, "n *d"]) -> Float[Array, "n *d"]:
        """Rows of mass 0 may hold anything, so this replaces them with a typical one."""
        if self.mass is None or self.is_unweighted:
            return rows
        is_observed = (self.mass != 0).reshape(-1, *(1,) * (rows.ndim - 1))
        return jnp.where(is_observed, rows, self.typical(rows)[None])

    @property
    def tolerance(self) -> Scalar:
        """Half of `tol`, which leaves room for rounding the result."""
        default = 1e-7 if self.y.dtype == jnp.float64 else 1e-4
        return jnp.asarray(default if self.tol is None else self.tol, self.y.dtype) / 2

    def iteration_limit(self, default: int) -> Int[Array, ""]:
        if self.max_iter is None:
            return jnp.int32(default)
        return jnp.minimum(self.max_iter, 2**30).astype(jnp.int32)

    def is_valid(self) -> Flag:
        """Whether y and all options are in range. X is checked where it is read."""
        valid = jnp.all(jnp.isfinite(self.observed(self.y))) & self.has_valid_options()
        if self.counts is None or self.is_unweighted:
            return valid
        # Fractions of fewer than two observations leave log n without meaning.
        return valid & ((self.n_observed >= 2) | jnp.all(self.counts == jnp.round(self.counts)))

    def has_valid_options(self) -> Flag:
        """Whether the counts, the weights and the numeric options are in range."""
        valid = (self.n_observed >= 1) & (self.n < jnp.inf)
        for name, value in self.fields().items():
            if name in RANGES and AXES[name] != "n":
                valid &= jnp.all(RANGES[name][0](value))
            elif name in RANGES and not self.is_unweighted:
                valid &= smallest(value) >= 0
        return valid if self.z is None else valid & (self.z < self.n_observed)


# The trailing axes of each field that belong to one replication: rows, columns or penalties.
AXES = dict.fromkeys(Problem._fields[:-1], "") | {
    "y": "n",
    "X": "nd",
    "counts": "n",
    "weights": "n",
    "cluster": "n",
    "penalties": "k",
    "penalty_factor": "d",
}
REAL_FIELDS = frozenset(AXES) - {"n_rows", "cluster"}

# A test of each field's values, for NumPy or JAX; and the same in words.
RANGES = {
    "counts": (lambda v: (v >= 0) & (v < jnp.inf), "finite, and not negative"),
    "weights": (lambda v: (v >= 0) & (v < jnp.inf), "finite, and not negative"),
    "z": (lambda v: (v > 0) & (v < jnp.inf), "positive and finite"),
    "tau": (lambda v: v > 0, "positive (inf gives least squares)"),
    "level": (lambda v: (v > 0) & (v < 1), "between 0 and 1"),
    "tol": (lambda v: (v > 0) & (v < 1), "between 0 and 1"),
    "max_iter": (lambda v: (v >= 1) & (v == v.round()), "a whole number, 1 or more"),
    "penalty": (lambda v: v >= 0, "0 or more"),
    "penalties": (lambda v: v >= 0, "0 or more"),
    "penalty_factor": (lambda v: v >= 0, "0 or more"),
    "ridge": (lambda v: (v >= 0) & (v < jnp.inf), "0 or more, and finite"),
}


class Stage(NamedTuple):
    """One solved pair of equations."""

    theta: Float[Array, " p"]  # The fitted value at the design's centre, then the slopes.
    tau: Scalar
    working_tau: Scalar  # The finite, positive τ that stood in for 0 or ∞, else τ itself.
    z: Scalar
    size: Scalar  # What the default z counts: the rank, or for the Lasso the columns that vary.
    status: Int[Array, ""]
    n_iter: Int[Array, ""]

    def shifted(self, level: Scalar) -> "Stage":
        """The same fit to y + `level`."""
        return self._replace(theta=jnp.concatenate([self.theta[:1] + level, self.theta[1:]]))

    def voided_unless(self, valid: Flag) -> "Stage":
        nan = jnp.asarray(jnp.nan, self.tau.dtype)
        failed = self._replace(theta=nan, tau=nan, status=jnp.int32(Status.NONFINITE))
        return choose(valid & jnp.all(jnp.isfinite(self.theta)), self, failed)


class Solution(NamedTuple):
    first: Stage
    second: Stage | None = None  # The intercept of a two-step fit.
    center: Float[Array, " d"] | None = None
    penalty: Scalar | None = None
    empty: Stage | None = None  # The fit with no slopes, which an automatic penalty depends on.
    deviation: Float[Array, " d"] | None = None  # Of the columns, for the plot of a path.
    quantile: Stage | None = None  # The fit that a shortfall lies beyond.

    @property
    def status(self) -> Int[Array, " *batch"]:
        first = self.first.status
        xp = first.__array_namespace__()
        if self.quantile is not None:  # Zero scale only makes a quantile exact.
            own = self.quantile.status
            return xp.where(own >= int(Status.MAX_ITER), xp.maximum(first, own), first)
        return first if self.second is None else xp.maximum(first, self.second.status)
