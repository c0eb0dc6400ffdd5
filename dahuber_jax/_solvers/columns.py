"""The standardised columns that a penalised descent works on, as a linear operator."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._model.design import Design, Scaling
from .._model.penalty import PerCoefficient, Positions
from .._model.problem import PerRow
from .._numerics.rows import LARGE, dot, total
from .._runtime.kernels import fits, in_kernel
from .._runtime.policy import Policy
from .working_set import SMALLEST_SET, Indices, on_working_set, with_intercept

T = TypeVar("T")
Count = Int[Array, ""]
Mask = Bool[Array, " p"]
Rows = Float[Array, "p n"]  # Each scaled column as a row, the intercept's first.
# From a Gram matrix, and the positions in θ that it covers, to a step at those positions.
Solve = Callable[[Float[Array, "k k"], Positions], Float[Array, " k"]]

_BLOCK = 8  # Listed columns are summed this many at a time, to pass over the sum less often.
_WIDEST = 8  # Columns for each row. Past this, steps on a whole θ cost more than gathering a set.
_BISECTIONS = 16


class Columns(NamedTuple):
    """Products take standardised coefficients, and so columns of mean 0.

    Attributes:
        terms: θ's fitted values and `Design.magnitude`, where a rare dummy's zeros stay zeros.
        with_gram: `solve`, on a weighted Gram matrix that covers the masked columns. Without it
            there are no Newton steps.
        size: how many columns there are, with the intercept's.
        inlined: the same columns inside a kernel, if a descent on them should be one.
    """

    fitted: Callable[[PerCoefficient], PerRow]
    transposed: Callable[[PerRow], PerCoefficient]
    terms: Callable[[PerCoefficient], tuple[PerRow, PerRow]]
    with_gram: Callable[[PerRow, Mask, Solve], PerCoefficient] | None
    size: Count | int
    inlined: "Columns | None" = None


def scaled_rows(design: Design, scaling: Scaling, indices: Indices = None) -> Rows:
    chosen = slice(None) if indices is None else indices
    rows = (design.X[:, chosen].T - design.center[chosen, None]) * scaling.inverse[1:][chosen, None]
    return jnp.pad(rows, ((1, 0), (0, 0)), constant_values=design.intercept)


def _gram(standard: Rows, weights: PerRow) -> Float[Array, "p p"]:
    return dot(standard * weights[None, :], standard.T)


def _suits_newton(n: int, d: int) -> bool:
    return d <= 2 * n + SMALLEST_SET


def gathered(design: Design, scaling: Scaling, indices: Indices) -> Columns:
    """A copy of some columns. All those of a large X are read in place instead."""
    n, d = design.X.shape
    if indices is None and not (n * d <= LARGE and _suits_newton(n, d)):

        def with_gram(weights: PerRow, _: Mask, solve: Solve) -> PerCoefficient:
            return solve(design.gram(weights, scaling.matrix()), slice(None))

        return Columns(
            lambda x: design.fitted(scaling.to_design(x)),
            lambda values: scaling.from_design(design.crossprod(values)),
            lambda x: (design.fitted(x * scaling.inverse), design.magnitude(x * scaling.inverse)),
            with_gram if d <= 2 * n else None,
            d + 1,
        )
    rows = scaled_rows(design, scaling, indices)
    standard = rows - scaling.shift[with_intercept(indices)][:, None]
    return Columns(
        lambda x: dot(x, standard),
        lambda values: dot(standard, values),
        lambda theta: (dot(theta, rows), dot(jnp.abs(theta), jnp.abs(rows))),
        lambda weights, _, solve: solve(_gram(standard, weights), slice(None)),
        len(rows),
    )


def can_list(design: Design, policy: Policy) -> bool:
    """Whether `listed` is the faster. It needs a kernel, and a transposed copy of X."""
    n, d = design.X.shape
    is_small = fits(n) and n * d <= 4 * LARGE
    return policy.allows_kernels and is_small and d <= _WIDEST * n


class Listing(NamedTuple):
    """Some positions in θ, in rising order. Entries past `size` mean nothing."""

    positions: Int[Array, " room"]
    size: Count
    is_in: Mask

    @staticmethod
    def of(priority: PerCoefficient, least: Count, bound: Float[Array, ""]) -> "Listing":
        """At least `least` positions of highest priority, or all that are above −`bound`."""

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            is_enough = total((priority >= middle).astype(bound.dtype)) >= least.astype(bound.dtype)
            return jnp.where(is_enough, middle, ends[0]), jnp.where(is_enough, ends[1], middle)

        is_in = priority >= lax.fori_loop(0, _BISECTIONS, halve, (-bound, bound))[0]

        def append(j: Array, last: tuple[Array, Count]) -> tuple[Array, Count]:
            positions, size = last
            return _with_entry(positions, size, j), size + _entry(is_in, j).astype(jnp.int32)

        empty = jnp.zeros(len(priority) + _BLOCK, jnp.int32), jnp.int32(0)
        positions, size = lax.fori_loop(jnp.int32(0), jnp.int32(len(priority)), append, empty)
        return Listing(positions, size, is_in)

    def products(self, rows: Rows, values: PerRow) -> PerCoefficient:
        """`rows @ values` at the listed positions, and 0 elsewhere."""

        def one(i: Array, result: PerCoefficient) -> PerCoefficient:
            j = _entry(self.positions, i)
            return _with_entry(result, j, dot(_entry(rows, j), values))

        return lax.fori_loop(jnp.int32(0), self.size, one, jnp.zeros(len(rows), rows.dtype))

    def sum(self, rows: Rows, x: PerCoefficient, of: Callable[[Array], Array]) -> PerRow:
        """The sum of `of(x[j] * rows[j])` over the listed positions."""

        def add_block(block: Array, result: PerRow) -> PerRow:
            for i in (block * _BLOCK + offset for offset in range(_BLOCK)):
                j = _entry(self.positions, i)
                result += of(jnp.where(i < self.size, _entry(x, j), 0) * _entry(rows, j))
            return result

        blocks = lax.div(self.size + (_BLOCK - 1), jnp.int32(_BLOCK))
        return lax.fori_loop(jnp.int32(0), blocks, add_block, jnp.zeros(rows.shape[1], rows.dtype))


def _entry(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _with_entry(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def listed(
    design: Design, scaling: Scaling, rows: Rows, listing: Listing, policy: Policy
) -> Columns:
    """The listed columns, in a θ of full length. One program serves lists of every size."""

    def fitted(x: PerCoefficient) -> PerRow:
        return listing.sum(rows, x, lambda term: term) - total(scaling.shift * x)

    def transposed(values: PerRow) -> PerCoefficient:
        products = listing.products(rows, values)
        return jnp.where(listing.is_in, products - scaling.shift * products[0], 0)

    def terms(theta: PerCoefficient) -> tuple[PerRow, PerRow]:
        return listing.sum(rows, theta, lambda term: term), listing.sum(rows, theta, jnp.abs)

    def with_gram(weights: PerRow, used: Mask, solve: Solve) -> PerCoefficient:
        def solve_on(indices: Indices) -> PerCoefficient:
            step, at = jnp.zeros_like(scaling.shift), with_intercept(indices)
            if indices is None and not _suits_newton(*design.X.shape):
                return step
            return step.at[at].set(solve(_gram(rows[at] - scaling.shift[at, None], weights), at))

        size = jnp.sum(used[1:], dtype=jnp.int32)
        return on_working_set(design, used[1:], size, solve_on, reach=4)

    def as_kernel(product: Callable[[Array], T]) -> Callable[[Array], T]:
        return lambda vector: in_kernel(lambda _: product(vector), policy, True)

    inlined = Columns(fitted, transposed, terms, None, listing.size)
    return Columns(
        as_kernel(fitted), as_kernel(transposed), as_kernel(terms), with_gram, listing.size, inlined
    )
