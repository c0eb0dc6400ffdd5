"""Counting the rows that differ from a value which most rows share, without a sort."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._runtime.branches import when
from .rows import total

Tally = tuple[Array, Array]  # A value, and its lead over all the others.


def _vote(a: Tally, b: Tally) -> Tally:
    """Boyer and Moore's vote: unlike values cancel, so a majority is left, in any order."""
    lead = jnp.where(a[0] == b[0], a[1] + b[1], jnp.abs(a[1] - b[1]))
    return jnp.where(a[1] >= b[1], a[0], b[0]), lead


def tally(values: Float[Array, "*batch n"], counts: Float[Array, "*batch n"] | None) -> Tally:
    """The one value that can be a majority along the last axis, and its lead."""
    zero = values.dtype.type(0)
    ballots = (values, jnp.ones_like(values) if counts is None else counts)
    return lax.reduce(ballots, (zero, zero), _vote, [values.ndim - 1])


def minority_count(
    y: Float[Array, " n"],
    counts: Float[Array, " n"] | None,
    n: Float[Array, ""],
    most: Float[Array, ""],
    screened: int | None = None,
) -> Float[Array, ""]:
    """How many of the n observations differ from a value that over half of them share.

    It is infinite if there is no such value, and may be so if the answer exceeds `most`.

    Args:
        screened: how many rows should be enough to see that more than `most` differ.
    """
    values, frozen = lax.stop_gradient((y, counts))
    # Pair the first rows with their mirror images. Of two that differ, one is in the minority.
    head = values[:screened]
    lighter = None if frozen is None else jnp.minimum(frozen[:screened], frozen[:screened][::-1])
    at_least = total((head != head[::-1]).astype(y.dtype), lighter) / 2

    def by_vote() -> Array:
        winner = tally(values, frozen)[0]
        others = total((values != winner).astype(y.dtype), counts)
        return jnp.where(others < n / 2, others, jnp.inf)

    return when(at_least <= jnp.minimum(most, n / 2), by_vote, jnp.full_like(n, jnp.inf))
