"""The design matrix (1, X − center) as a linear operator."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .._numerics.rows import (
    column_sums,
    count,
    cross_product,
    dot,
    largest,
    map_rows,
    reduce_rows,
    total,
    typical_row,
    weigh,
)
from .._runtime.branches import in_any_member, stored, when
from .._runtime.policy import LARGE, PORTABLE, Policy
from .problem import Problem, Settings

_NARROW = 12  # Up to this many columns, products are twice as fast on a transposed copy.
_FEW_ROWS = 8  # As many as `column_sums` adds in one pass.
_GRAM_ROWS = 1024  # Fewer rows than this make a slow matrix product.


class Moments(NamedTuple):
    """Weighted means and standard deviations of the columns of X − center."""

    mean: Array
    deviation: Array


@dataclasses.dataclass(frozen=True)
class Design:
    """Coefficients θ are the fitted value at `center`, then the slopes.

    Without an intercept the first column is zero. A small design holds its centred copy; a large
    one centres slice by slice, or not at all where `near_origin` says that this loses nothing.
    """

    X: Array
    center: Array
    intercept: bool
    policy: Policy = PORTABLE
    centered: Array | None = None
    near_origin: Array | None = None

    @staticmethod
    def of(problem: Problem, settings: Settings) -> "Design":
        """The design about a typical row. That of a mean has no columns but the intercept's."""
        if problem.X is None:
            return Design.of_mean(problem.y)
        X, intercept = problem.observed(problem.X), settings.fit_intercept
        center = problem.typical(problem.X) if intercept else jnp.zeros(X.shape[1], X.dtype)
        return Design(X, lax.stop_gradient(center), intercept, settings.policy)

    @staticmethod
    def of_mean(y: Array) -> "Design":
        return Design(jnp.zeros((len(y), 0), y.dtype), jnp.zeros(0, y.dtype), True).copied()

    @staticmethod
    def for_many_passes(problem: Problem, settings: Settings) -> "Design":
        """The design with a centred copy, if it is small. In a kernel its unobserved rows are 0."""
        design, mass = Design.of(problem, settings), problem.mass

        def column(j: Array) -> Array:
            values = lax.dynamic_index_in_dim(problem.X, j, 1, keepdims=False) - design.center[j]
            return values if mass is None else jnp.where(mass != 0, values, 0)

        if problem.X is None:
            return design
        if design.policy.in_kernel:
            return dataclasses.replace(
                design, centered=lax.map(column, jnp.arange(design.width - 1))
            )
        if design.X.size > LARGE:
            return design
        if not design._transposed or design.policy.may_be_sharded:
            return design.copied()
        return design.stored()

    def stored(self) -> "Design":
        """`copied`, for a transposed copy. Left alone, XLA transposes again for each product."""
        flat = stored(lambda: self._centered().ravel(), after=self.X)
        flat = lax.optimization_barrier(flat) if self.policy.is_one_accelerator else flat
        return dataclasses.replace(self, centered=flat.reshape(self.X.shape[::-1]))

    def copied(self) -> "Design":
        return dataclasses.replace(self, centered=self._centered())

    def _centered(self) -> Array:
        if self._transposed:
            return self.X.T - self.center[:, None]
        return self.X - self.center[None, :]

    def with_spread(self, deviation: Array, tolerance: Array) -> "Design":
        """The design, free to skip centring if its offsets cost far less than `tolerance`."""
        if not self.policy.on_cpu:
            return self  # An accelerator centres as it reads, for nothing.
        # An offset costs a product its own size times eps. Keep that to a 64th of the tolerance.
        allowed = tolerance / (64 * jnp.finfo(self.X.dtype).eps)
        harmless = (jnp.abs(self.center) <= allowed * deviation) | (deviation == 0)
        return dataclasses.replace(self, near_origin=jnp.all(harmless))

    def select(self, columns: Array) -> "Design":
        return Design(
            self.X[:, columns], self.center[columns], self.intercept, self.policy
        ).copied()

    @property
    def width(self) -> int:
        return self.X.shape[1] + 1

    @property
    def present(self) -> Array:
        """Which of the columns exist: all, or all but the first."""
        return jnp.arange(self.width) >= int(not self.intercept)

    @property
    def _transposed(self) -> bool:
        return self.X.shape[1] <= _NARROW or self.policy.in_kernel

    def _either(self, uncentered: Any, by_slices: Any) -> Array:
        if self.near_origin is None:
            return by_slices()
        return lax.cond(in_any_member(~self.near_origin), by_slices, uncentered)

    def _reduce(self, function: Any, vector: Array | None, **options: Any) -> Any:
        """Sum `function(centred rows, their part of vector)` over slices."""
        if self.centered is not None:
            return function(self.centered.T if self._transposed else self.centered, vector)
        return reduce_rows(
            lambda X, part: function(X - self.center[None, :], part),
            self.X,
            vector,
            policy=self.policy,
            **options,
        )

    def fitted(self, theta: Array) -> Array:
        slopes = theta[1:]
        if self.centered is not None:
            values = dot(slopes, self.centered) if self._transposed else dot(self.centered, slopes)
        else:
            values = self._either(
                lambda: dot(self.X, slopes) - dot(self.center, slopes),
                lambda: map_rows(
                    lambda X: dot(X - self.center[None, :], slopes), self.X, self.policy
                ),
            )
        return values + theta[0] if self.intercept else values

    def crossprod(self, values: Array) -> Array:
        """The transpose of `fitted`."""
        level = total(values) if self.intercept else jnp.zeros((), values.dtype)
        if self.centered is not None:
            slopes = dot(self.centered, values) if self._transposed else dot(values, self.centered)
        else:
            slopes = self._either(
                lambda: dot(values, self.X) - level * self.center,
                lambda: self._reduce(lambda rows, part: dot(part, rows), values),
            )
        return jnp.concatenate([level[None], slopes])

    def magnitude(self, theta: Array) -> Array:
        """Each row's sum of absolute terms in `fitted`, which bounds its rounding error."""
        size = jnp.abs(theta)
        if self.centered is not None and self._transposed:
            return dot(size[1:], jnp.abs(self.centered)) + size[0]
        terms = map_rows(
            lambda X: dot(jnp.abs(X - self.center[None, :]), size[1:]), self.X, self.policy
        )
        return terms + size[0]

    def gram(
        self, weights: Array | None, basis: Array | None = None, dtype: DTypeLike | None = None
    ) -> Array:
        """The weighted Gram matrix of the design, or of the design times `basis`.

        A narrower `dtype` applies once the rows are centred, so an offset costs it no digits.
        """

        def in_basis(rows: Array, weights: Array | None) -> Array:
            assert basis is not None
            return cross_product(
                dot(rows, basis[1:]) + int(self.intercept) * basis[:1], weights, self.policy
            )

        def bordered(rows: Array, weights: Array | None) -> Array:
            ones = jnp.full(len(rows), self.intercept, rows.dtype)
            counts = weigh(ones, weights)
            sums = dot(rows.T, counts) if self._transposed else dot(counts, rows)
            top = jnp.concatenate([(int(self.intercept) * count(rows, weights))[None], sums])
            return jnp.vstack(
                [top, jnp.hstack([sums[:, None], cross_product(rows, weights, self.policy)])]
            )

        def of_slice(*arrays: Array | None) -> Array:
            rows, weights = jax.tree.map(lambda array: jnp.asarray(array, dtype), arrays)
            return (bordered if basis is None else in_basis)(rows, weights)

        return self._reduce(of_slice, weights, least=_GRAM_ROWS)

    def moments(self, weights: Array | None) -> Moments:
        """The columns' moments, at any scale. They are not finite if X is not."""
        n, info = count(self.X, weights), jnp.finfo(self.X.dtype)

        def moments_of(prepare: Callable[[Array], Array]) -> Moments:
            def sums(X: Array, weights: Array | None) -> tuple[Array, Array]:
                rows = prepare(X)
                if weights is not None and len(rows) > _FEW_ROWS and self.policy.on_cpu:
                    return dot(weights, rows), dot(weights, rows * rows)
                weighted = weigh(rows, None if weights is None else weights[:, None])
                return column_sums(weighted), column_sums(weighted * rows)

            first, second = reduce_rows(sums, self.X, weights, policy=self.policy, least=_FEW_ROWS)
            return Moments(first / n, jnp.sqrt(jnp.maximum(second / n - (first / n) ** 2, 0)))

        def centered_and_scaled() -> Moments:
            origin = (self.center if self.intercept else typical_row(self.X, weights))[None, :]
            unit = reduce_rows(
                lambda X: largest(jnp.abs(X - origin).T),
                self.X,
                policy=self.policy,
                combine=jnp.maximum,
            )
            unit = jnp.maximum(unit, info.tiny)
            mean, deviation = moments_of(lambda X: (X - origin) * (1 / unit)[None, :])
            return Moments(unit * mean + (origin[0] - self.center), unit * deviation)

        # Raw sums take half the time, and serve unless an offset or the range spoils them. Their
        # variance is wrong by eps·mean², which this bound keeps to √eps/362 of it.
        mean, deviation = moments_of(lambda X: X)
        least = jnp.maximum(
            jnp.abs(mean) * (2**17 * info.eps) ** 0.25, (info.tiny / info.eps) ** 0.5
        )
        is_spoiled = ~jnp.all((deviation > least) & (deviation < jnp.inf))
        return when(is_spoiled, centered_and_scaled, Moments(mean - self.center, deviation))


class Scaling(NamedTuple):
    """The change of coordinates that gives every column mean 0, if it may, and mean square 1."""

    shift: Array
    inverse: Array  # It is 0 for a column that carries nothing.

    @staticmethod
    def of(moments: Moments, intercept: bool) -> "Scaling":
        scale = moments.deviation if intercept else jnp.hypot(*moments)
        inverse = jnp.where(scale > 0, 1 / jnp.where(scale > 0, scale, 1), 0)
        first = jnp.full(1, intercept, scale.dtype)
        shift = jnp.concatenate([0 * first, int(intercept) * moments.mean * inverse])
        return Scaling(shift, jnp.concatenate([first, inverse]))

    def to_design(self, standard: Array) -> Array:
        """θ, from coefficients of the standardised columns."""
        is_first = jnp.arange(len(standard)) == 0
        return standard * self.inverse - jnp.where(is_first, total(self.shift * standard), 0)

    def from_design(self, pulled: Array) -> Array:
        """The transpose of `to_design`."""
        return pulled * self.inverse - self.shift * pulled[0]

    def matrix(self) -> Array:
        return jnp.diag(self.inverse).at[0].add(-self.shift)
