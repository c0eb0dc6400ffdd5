"""τ for a whole data set, carried from batch to batch.

With N examples and batches of B, each step solves

    z τ² = (1 − B/N) S + Σ min(r², τ²),

where S is the last step's z τ². Every function here is elementwise over any number of thresholds.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .._inputs.arrays import as_array
from .._model.equations import EVENT_SHARE
from .._runtime.precision import AnyArray, is_traced

T = TypeVar("T")
Each = Float[Array, " *thresholds"]
AxisName = Hashable | None


def read_n_examples(n_examples: Any) -> AnyArray:
    """N as a scalar array. A traced one cannot be checked here: below 1, it gives NaN."""
    if is_traced(n_examples):
        return n_examples
    n = np.asarray(as_array(n_examples, "n_examples"), np.float64)
    if n.ndim or not n >= 1:
        raise ValueError(
            "`n_examples` must be the number of examples in the data set, or math.inf for a "
            f"stream that never repeats, not {n_examples!r}."
        )
    return n


def across_devices(sums: T, axis_name: AxisName) -> T:
    return sums if axis_name is None else lax.psum(sums, axis_name)


def kept_share(batch_size: Each | int, n_examples: Each) -> Each:
    """1 − B/N, which forgets about an epoch in an epoch. It is NaN for an invalid N."""
    return jnp.where(n_examples >= 1, jnp.maximum(1 - batch_size / n_examples, 0), jnp.nan)


def default_z(n: Each, n_events: Each, n_seen: Each) -> Each:
    """log n; but at most a quarter of the events, if they are under half of the values seen."""
    # One observation has log n = 0. It gets the z of one event, which clips nothing.
    z = jnp.maximum(jnp.log(n), EVENT_SHARE)
    # A count that is never renewed decays to 0, and must not take z with it.
    are_rare = (n_events > jnp.finfo(z.dtype).eps) & (2 * n_events < n_seen)
    return jnp.where(are_rare, jnp.minimum(z, EVENT_SHARE * n_events), z)


class Reading(NamedTuple):
    """One pass over the batch at a trial τ.

    Attributes:
        inside: Σ (r/τ)² over the values within ±τ.
        outside: how many lie beyond.
        nonzero: how many are not 0; NaN if any is not finite.
        z: the right side, which may depend on that count.
        others: any further sums that the caller wants from the last pass.
    """

    inside: Each
    outside: Each
    nonzero: Each
    z: Each
    others: tuple[Each, ...] = ()


class Search(NamedTuple):
    """The last pass, and the τ that Newton's method makes of it."""

    trial: Each
    reading: Reading
    tau: Each
    is_above: Bool[Array, " *thresholds"]  # Whether `tau` is known to be no less than the root.
    is_done: Bool[Array, " *thresholds"]


def next_tau(
    read: Callable[[Each], Reading], last_tau: Each, kept_z: Each, tolerance: Each | float = 0.0
) -> Search:
    """Solve the equation, in which (1 − B/N) S is `kept_z` · `last_tau`².

    In τ², the right side is concave and piecewise linear. So a Newton step never lands below the
    root, and is exact unless a value lies between its two ends. The search ends with a step of at
    most `tolerance`, relative to its start. τ is 0 if there is no positive root.
    """
    info = jnp.finfo(last_tau.dtype)
    stride = float(info.tiny) ** -0.25  # No longer a step can trust the squares that it came from.
    highest = float(info.max) / 8  # 1/τ must stay a normal number.

    def step(trial: Each, was_above: Array | bool) -> Search:
        reading = read(trial)
        room = reading.z - reading.outside
        squares = kept_z * (last_tau / trial) ** 2 + reading.inside
        ratio = jnp.where(room > 0, jnp.maximum(jnp.sqrt(squares / room), 1 / stride), stride)
        at_rounding = was_above & (ratio >= 1)
        tau = jnp.where(at_rounding, trial, jnp.minimum(trial * ratio, highest))
        has_root = ((kept_z * last_tau > 0) | (reading.nonzero > reading.z)) & (tau > info.tiny)
        moves = jnp.abs(tau - trial) > (tolerance + 4 * info.eps) * trial
        return Search(trial, reading, jnp.where(has_root, tau, 0), room > 0, ~(has_root & moves))

    def again(last: Search) -> Search:
        # A finished threshold repeats its last pass, so that it does not depend on the others.
        new = step(jnp.where(last.is_done, last.trial, last.tau), last.is_above)
        return new._replace(
            tau=jnp.where(last.is_done, last.tau, new.tau), is_done=last.is_done | new.is_done
        )

    first = step(jnp.where(last_tau > 0, last_tau, 1), False)
    return lax.while_loop(lambda search: ~jnp.all(search.is_done), again, first)
