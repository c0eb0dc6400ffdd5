"""What the training loss remembers of earlier batches, and how a batch updates it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._numerics.majority import tally
from .._runtime.precision import AnyArray, namespace
from .threshold import (
    AxisName,
    Each,
    Reading,
    across_devices,
    default_z,
    kept_share,
    next_tau,
    read_n_examples,
)

Values = Float[Array, "*thresholds n"]


class TauState(NamedTuple):
    """The state of `adaptive_huber_loss`. Its counts forget old batches as τ does.

    Attributes:
        tau: the threshold of the last step, or 0 before the first.
        z: the right side that goes with it.
        n_examples: the size of the data set.
        n_seen: the count of targets.
        common: the value that over half of the targets share, if there is one.
        n_events: the count of targets that differ from it.
        mean_weight: the mean of the relative weights.
        kish_share: Kish's (Σw)²/Σw², as a share of `n_seen`.
    """

    tau: AnyArray
    z: AnyArray
    n_examples: AnyArray
    n_seen: AnyArray
    common: AnyArray
    n_events: AnyArray
    mean_weight: AnyArray
    kish_share: AnyArray


def init_tau(n_examples: Any, *, shape: int | tuple[int, ...] = ()) -> TauState:
    """The state for the first step of `adaptive_huber_loss`.

    Args:
        n_examples: how many examples the data set has, on all devices together. `math.inf` means
            a stream that never repeats.
        shape: that of the losses, if `axis` leaves several.
    """
    n = read_n_examples(n_examples)
    zero = namespace(n).zeros(shape)[()]
    n = (zero + n.astype(zero.dtype))[()]
    # Each field is its own array, since a donated state may not hold one buffer twice.
    return TauState(zero, zero + 0, n, zero + 0, zero + 0, zero + 0, zero + 1, zero + 1)


class Batch(NamedTuple):
    """One device's observations, on the last axis. Where `counts` is 0, the others are 0 too.

    Attributes:
        n_examples: B. It is less than the count of targets if an example has several.
    """

    residuals: Values
    targets: Values
    counts: Values
    weights: Values | None
    n_examples: Each
    axis_name: AxisName

    def sum(self, values: Array) -> Each:
        """The sum over the observations on all devices."""
        terms = self.counts * values.astype(self.counts.dtype)
        return across_devices(terms.sum(axis=-1), self.axis_name)


def _majority_candidate(batch: Batch) -> Each:
    """The value that over half of the targets share. If there is none, it is any of them."""
    own = tally(batch.targets, batch.counts)
    if batch.axis_name is None:
        return own[0]
    winner = tally(*lax.all_gather(own, batch.axis_name, axis=own[0].ndim))[0]
    return lax.pmax(winner, batch.axis_name)  # This tells `shard_map` that the devices agree.


def _with_events(past: TauState, batch: Batch, size: Each) -> tuple[TauState, Each]:
    """The state after counting the batch's targets; and the batch's own count of events."""
    candidate = _majority_candidate(batch)
    is_majority = 2 * batch.sum(batch.targets == candidate[..., None]) > size
    common = jnp.where(is_majority & (2 * past.n_events >= past.n_seen), candidate, past.common)
    n_events = batch.sum(batch.targets != common[..., None])
    counted = {"n_seen": past.n_seen + size, "n_events": past.n_events + n_events}
    return past._replace(common=common, **counted), n_events


def _with_weights(past: TauState, batch: Batch, weights: Values, n_seen: Each) -> TauState:
    """The state with the batch's weights in its two moments, and τ on their new scale.

    To rescale each batch by itself would pull a fit toward the unweighted one, by about 1/B.
    """
    old_share = past.n_seen / n_seen
    mean = old_share * past.mean_weight + batch.sum(weights) / n_seen
    growth = jnp.where(old_share > 0, past.mean_weight / mean, 0)
    squares = batch.sum((weights / mean[..., None]) ** 2) / n_seen
    kish_share = 1 / (old_share * growth**2 / past.kish_share + squares)
    tau = past.tau * growth * kish_share / past.kish_share
    return past._replace(tau=tau, mean_weight=mean, kish_share=kish_share)


def scales(state: TauState, weights: Values) -> Values:
    """The weights on the scale at which those of the data set sum to Kish's n."""
    return weights / state.mean_weight[..., None] * state.kish_share[..., None]


def updated(state: TauState, batch: Batch, z: Each | None) -> TauState:
    """The state after this batch, which has NaN for τ if the batch is empty or not finite."""
    size = batch.sum(jnp.ones_like(batch.counts))
    n_examples = across_devices(batch.n_examples, batch.axis_name)
    keep = kept_share(n_examples, state.n_examples)
    past = state._replace(n_seen=keep * state.n_seen, n_events=keep * state.n_events)
    sizes = jnp.abs(batch.residuals)
    # Rounding error is no residual: τ would follow it down once most rows are fitted exactly.
    sizes = jnp.where(sizes <= 4 * jnp.finfo(sizes.dtype).eps * jnp.abs(batch.targets), 0, sizes)
    if batch.weights is not None:
        past = _with_weights(past, batch, batch.weights, past.n_seen + size)
        sizes = sizes * scales(past, batch.weights)
    now, n_events = _with_events(past, batch, size)

    in_epoch = size * jnp.maximum(state.n_examples / n_examples, 1)
    n = jnp.where(jnp.isinf(in_epoch), now.n_seen, in_epoch)
    z_of_all = default_z(n * now.kish_share, now.n_events, now.n_seen) if z is None else z
    z_of_batch = jnp.minimum(z_of_all, default_z(size * now.kish_share, n_events, size))
    z_now = jnp.where((state.tau == 0) & (keep > 0), z_of_batch, z_of_all)
    nonzero = batch.sum(jnp.where(jnp.isfinite(batch.residuals), jnp.sign(sizes), jnp.nan))

    def read(trial: Each) -> Reading:
        is_outside = sizes > trial[..., None]
        inside = jnp.where(is_outside, 0, sizes * (1 / trial)[..., None])
        return Reading(batch.sum(inside * inside), batch.sum(is_outside), nonzero, z_now)

    tau = next_tau(read, now.tau, keep * state.z).tau
    # With at most z rows left to fit, τ = 0 would stop training. This is τ's limit from above.
    least = jnp.where(sizes > 0, sizes, jnp.inf).min(axis=-1)
    least = least if batch.axis_name is None else lax.pmin(least, batch.axis_name)
    tau = jnp.where((tau == 0) & (nonzero > 0), least, tau)
    is_valid = (nonzero >= 0) & (size > 0) & (z_of_all > 0) & jnp.isfinite(now.n_seen)
    return now._replace(tau=jnp.where(is_valid, tau, jnp.nan), z=z_of_all + jnp.zeros_like(tau))
