"""The weighted median, by counting passes instead of a sort.

It is the mean of the quantile function over the middle unit of weight, (n − 1)/2 to (n + 1)/2.
That is the usual median of repeated rows for integer weights, and continuous between them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._runtime.branches import choose
from .._runtime.folds import fold
from .rows import count, smallest_positive, total, weigh

_INTERPOLATED_PASSES = 8  # Smooth data needs fewer. After these, every other pass halves the range.
_ROUGH_PASSES = 2  # One at the guess, and one at its correction.
_MARGIN = (
    0.05  # An interpolated pivot stays this share of the range from its ends, to make progress.
)


class _Range(NamedTuple):
    """Data values that enclose one order statistic, and the weight up to each."""

    low: Array
    high: Array
    low_mass: Array
    high_mass: Array


class _Search(NamedTuple):
    ranges: _Range
    passes: Array


def _float_midpoint(low: Array, high: Array) -> Array:
    """The float with as many floats below it as above it in the range, whatever the scale."""
    integer = jnp.dtype(f"int{8 * low.dtype.itemsize}")
    small, large = (lax.bitcast_convert_type(jnp.abs(v), integer) for v in (low, high))
    size = lax.bitcast_convert_type(small // 2 + large // 2, low.dtype)
    return jnp.where(low >= 0, size, jnp.where(high <= 0, -size, 0))


def _split(x: Array, weights: Array | None, pivot: Array) -> list[Array]:
    """The weight up to `pivot`, and the data values next to it on each side."""
    left = x <= pivot
    counted = weigh(left.astype(x.dtype), weights)
    below, above = jnp.where(left, x, -jnp.inf), jnp.where(left, jnp.inf, x)
    return fold((lax.add, counted), (lax.max, below), (lax.min, above))


def _middle_values(
    x: Array, weights: Array | None, guess: Array, spread: Array, n: Array, rough: Array | bool
) -> Array:
    """The first and last data values in the middle unit of weight."""
    lightest = 1 if weights is None else smallest_positive(weights)
    if weights is not None:
        x = jnp.where(weights > 0, x, jnp.inf)
    marks = (n + jnp.asarray([-1, 1], x.dtype)) / 2
    is_first = jnp.asarray([True, False])

    def reaches(mass: Array) -> Array:
        return jnp.where(is_first, mass > marks, mass >= marks)

    def next_pivot(ranges: _Range, passes: Array) -> Array:
        first_is_open = ranges.low[0] < ranges.high[0]
        low, high, low_mass, high_mass = (jnp.where(first_is_open, v[0], v[1]) for v in ranges)
        missing, excess = n / 2 - low_mass, high_mass - n / 2
        stride = spread / n * (1 + passes * passes).astype(x.dtype)
        pivot = low + (high - low) * jnp.clip(missing / (missing + excess), _MARGIN, 1 - _MARGIN)
        pivot = jnp.where(high == jnp.inf, low + (missing - 0.5) * stride, pivot)
        pivot = jnp.where(low == -jnp.inf, high - jnp.maximum(excess - 0.5, 0.5) * stride, pivot)
        halve = (passes >= _INTERPOLATED_PASSES) & (passes % 2 == 0)
        pivot = jnp.where(halve, _float_midpoint(low, high), pivot)
        pivot = jnp.where((low <= pivot) & (pivot < high), pivot, low)
        return jnp.where(passes == 0, guess, pivot)

    def narrow(last: _Search) -> _Search:
        old, passes = last
        mass, below, above = _split(x, weights, next_pivot(old, passes))
        high, high_mass = choose(reaches(mass) & (below < old.high), (below, mass), old[1::2])
        low, low_mass = choose(~reaches(mass) & ~(above <= old.low), (above, mass), old[::2])
        # One observation from the mark, the pivot's neighbour is the answer.
        low = jnp.where(reaches(mass) & ~reaches(mass - lightest), below, low)
        high = jnp.where(~reaches(mass) & reaches(mass + lightest), above, high)
        return _Search(_Range(low, high, low_mass, high_mass), passes + 1)

    def is_open(last: _Search) -> Array:
        return jnp.any(last.ranges.low < last.ranges.high) & (last.passes < limit)

    # Two ends, each halved once for every bit of a float, on every other pass; and some to spare.
    limit, ones = jnp.where(rough, _ROUGH_PASSES, 32 * x.dtype.itemsize + 32), jnp.ones(2, x.dtype)
    everything = _Range(-jnp.inf * ones, jnp.inf * ones, 0 * ones, n * ones)
    ranges, passes = lax.while_loop(is_open, narrow, _Search(everything, jnp.int32(0)))
    if rough is False:
        return ranges.low
    return jnp.where(ranges.low < ranges.high, next_pivot(ranges, passes), ranges.low)


def _first_equal(x: Array, values: Array) -> Array:
    """Where x first holds each of the values."""
    places = jnp.where(
        x[None, :] == values[:, None], jnp.arange(len(x), dtype=jnp.int32), len(x) - 1
    )
    return fold((lax.min, places))[0]


def median(
    x: Array,
    weights: Array | None,
    guess: Array,
    spread: Array,
    differentiable: bool = False,
    rough: Array | bool = False,
    n: Array | None = None,
) -> Array:
    """The weighted median.

    Args:
        guess, spread: affect the speed alone. A guess next to the median costs one pass.
        differentiable: whether the result carries the tangents of x and the weights.
        rough: whether an estimate from a couple of passes will do.
        n: without weights, how many values are data. The rest must be +∞. Any other n gives a
            value at about rank n/2.
    """
    n = count(x, weights) if n is None else n
    ends = _middle_values(*lax.stop_gradient((x, weights, guess, spread, n)), rough)
    if differentiable:
        observed = x if weights is None else jnp.where(weights > 0, x, jnp.inf)
        # One at a time, since a kernel can hold the transpose of only one index.
        ends = jnp.stack([x[place] for place in _first_equal(observed, ends)])
    first, last = ends
    if weights is None:
        return first + (last - first) / 2
    upper = total((x >= last).astype(x.dtype), weights) - (total(weights) - 1) / 2
    between = total(jnp.where((first < x) & (x < last), x - first, 0), weights)
    # Rounding can put a mark on either side of a row's edge, which geometric weights hit exactly.
    return first + between + jnp.clip(upper, 0, 1) * (last - first)
