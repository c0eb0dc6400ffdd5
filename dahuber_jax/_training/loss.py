"""Mean Huber losses for training, with a τ that comes from the residuals."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._estimators.dispatch import for_each_replication
from .._inputs.arrays import as_array, for_reading, mask_of, rearranged
from .._inputs.data import Axis, broadcast_to, sample_problem
from .._inputs.kinds import Data, Numbers
from .._inputs.options import as_loss, numeric_options
from .._inputs.pairing import like
from .._inputs.weights import observation_count, without_dropped_rows
from .._model.losses import Loss, huber
from .._model.problem import Problem
from .._runtime.branches import choose
from .._runtime.precision import AnyArray, is_traced, jax_dtype
from .._runtime.programs import program
from .state import Batch, TauState, init_tau, scales, updated
from .threshold import AxisName, Each

_UPGRADE = (
    "`adaptive_huber_loss` carries τ from batch to batch. Make `state = init_tau(n_examples)` "
    "once, and call `loss, state = adaptive_huber_loss(predictions, targets, state)`, with "
    "`has_aux=True` under `jax.grad`. If the batch is the whole sample, call `whole_sample_loss`."
)


class _Options(NamedTuple):
    loss: Loss
    axis_name: AxisName


def _step(
    options: _Options, problem: Problem, extras: tuple[TauState, Each]
) -> tuple[Each, TauState]:
    """The mean loss and the next state, for a problem that `_paired` has laid out."""
    (state, n_examples), targets = extras, problem.y
    counts = jnp.ones_like(targets) * (1 if problem.counts is None else problem.counts)
    is_observed = counts != 0
    residuals, targets, weights = jax.tree.map(
        lambda values: jnp.where(is_observed, values, 0),
        (problem.X[..., 0] - targets, targets, problem.cluster),
    )
    for values in (problem.counts, weights):
        if values is not None:  # A traced one that is out of range makes the loss NaN.
            residuals = jnp.where((values >= 0) & (values < jnp.inf), residuals, jnp.nan)
    batch = Batch(residuals, targets, counts, weights, n_examples, options.axis_name)
    frozen = Batch(*lax.stop_gradient(batch[:-1]), options.axis_name)
    new = updated(lax.stop_gradient(state), frozen, lax.stop_gradient(problem.z))

    tau, size = new.tau[..., None], batch.sum(jnp.ones_like(counts))
    if frozen.weights is None:
        value = batch.sum(options.loss(residuals, tau)) / size
    else:
        # The score of a · ℓ(r) at τ/a is that of a · r at τ: the weighted residual is clipped.
        each = options.loss(residuals, tau / jnp.where(is_observed, scales(new, frozen.weights), 1))
        change = batch.sum(weights - frozen.weights) / new.n_seen  # 0, but for its gradient.
        value = batch.sum(weights * each) / (size * (new.mean_weight + change))
    failed = jnp.isnan(new.tau)
    return value * jnp.where(failed, new.tau, 1), choose(failed, state, new)


_compiled_step = program(_step)


def _common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    smaller, larger = sorted((first, second), key=lambda shape: (math.prod(shape), len(shape)))
    pairs = itertools.zip_longest(smaller[::-1], larger[::-1], fillvalue=1)
    if any(small not in (1, large) for small, large in pairs):
        raise ValueError(
            f"`predictions` of shape {first} and `targets` of shape {second} do not pair up one "
            "to one. Give them the same shape, for example with `.squeeze(-1)`."
        )
    return np.broadcast_shapes(smaller, larger)


def _paired(
    predictions: Any, targets: Any, axis: Axis, weights: Any, counts: Any, nan_policy: str
) -> tuple[Problem, AnyArray]:
    """The observations on the last axis, and the number of examples.

    y holds the targets, and X the predictions as one column. The relative weights are in
    `cluster`, since a problem's `weights` are rescaled by themselves and not by the data set's.
    """
    targets = like(targets, "targets", predictions)
    weights, counts = like(weights, "weights", predictions), like(counts, "counts", predictions)
    fitted, observed = as_array(predictions, "predictions"), as_array(targets, "targets")
    shape = _common_shape(fitted.shape, observed.shape)

    def laid_out(array: AnyArray) -> AnyArray:
        return sample_problem(broadcast_to(array, shape), axis, name="predictions").y

    masks = [laid_out(mask) for mask in map(mask_of, (predictions, targets)) if mask is not None]
    whole = targets if observed.shape == shape else np.broadcast_to(False, shape)
    problem = sample_problem(whole, axis, weights, counts, name="targets")
    problem = problem if observed.shape == shape else problem._replace(y=laid_out(observed))
    problem = without_dropped_rows(problem, masks, nan_policy)
    problem = problem._replace(X=rearranged(lambda values: values[..., None], laid_out(fitted)))
    if weights is not None:
        is_observed = rearranged(lambda values: values != 0, problem.weights)
        as_floats = rearranged(lambda values: values.astype(float), problem.weights)
        problem = problem._replace(counts=is_observed, weights=None, cluster=as_floats)

    axes = range(len(shape)) if axis is None else np.atleast_1d(axis)
    return problem, _count_examples(problem, shape[axes[0]] if len(axes) else 1)


def _count_examples(problem: Problem, n_rows: int) -> AnyArray:
    """B: the rows of the first averaged axis, each as often as any of its targets counts."""
    if problem.counts is None:
        return np.float64(n_rows)
    by_row = for_reading(problem.counts).reshape(*problem.counts.shape[:-1], n_rows, -1)
    return by_row.max(axis=-1).sum(axis=-1, dtype=float)


def _mean_loss(
    options: _Options, problem: Problem, state: TauState, n_examples: AnyArray
) -> tuple[AnyArray, TauState]:
    rows = [v.shape[:-1] for v in (problem.y, problem.counts) if v is not None]
    shape = np.broadcast_shapes(*rows, np.shape(problem.z), np.shape(state.tau))
    extras = jax.tree.map(functools.partial(broadcast_to, shape=shape), (state, n_examples))
    if options.axis_name is None and not is_traced(*jax.tree.leaves((problem, extras))):
        return for_each_replication(_step, options, problem, extras)

    dtype = jax_dtype(problem.X, problem.y)

    def widened(rows: AnyArray) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(rows, dtype), (*shape, rows.shape[-1]))

    y, counts, cluster = jax.tree.map(widened, (problem.y, problem.counts, problem.cluster))
    z, extras = jax.tree.map(
        lambda v: jnp.broadcast_to(jnp.asarray(v, dtype), shape), (problem.z, extras)
    )
    problem = Problem(y, widened(problem.X[..., 0])[..., None], counts, cluster=cluster, z=z)
    value, new = _compiled_step(options, problem, extras)
    # A loop's state must keep its type.
    return value, jax.tree.map(lambda now, before: now.astype(jax_dtype(before)), new, state)


def adaptive_huber_loss(
    predictions: Data,
    targets: Data | None = None,
    state: TauState | None = None,
    *,
    axis_name: AxisName = None,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    z: Numbers | None = None,
    loss: Loss | str = huber,
    nan_policy: str = "propagate",
) -> tuple[AnyArray, TauState]:
    """The batch's mean of ℓ_τ(predictions − targets) at the data set's τ, and the next state.

    It replaces `optax.l2_loss(predictions, targets).mean()`. τ is a constant under `jax.grad`. A
    batch with NaN or infinity has a loss and gradients of NaN, and leaves the state as it was.

    Args:
        predictions, targets: arrays of one shape, or one that broadcasts to the other's. The
            examples lie along the first axis that is averaged over.
        state: from `init_tau`, and then from the last step.
        axis_name: the axis of `shard_map`, `pmap` or `vmap` over which the batch is split. Every
            device then gets the whole batch's loss and state. Sharded arrays need none.
        axis: the axes to average over, as in `jnp.mean`. Every remaining position, such as one
            output of a network, gets its own τ and its own loss.
        weights: relative weights, on one scale for all batches.
        z: about how many targets of the data set may be clipped.
        nan_policy: as in `huber_mean`, for the targets. Masked values are always omitted.
        counts, loss: as in `huber_mean`.

    >>> import jax, jax.numpy as jnp, dahuber_jax as dh
    >>> state, targets = dh.init_tau(1000), jnp.array([0.0, 1, 2, 3, 100])
    >>> gradient, state = jax.grad(dh.adaptive_huber_loss, has_aux=True)(2.0, targets, state)
    >>> print(f"{gradient:.2f} {state.tau:.2f}")
    -0.23 3.14
    """
    if not isinstance(state, TauState):
        raise TypeError(_UPGRADE)
    if targets is None:
        targets = np.float32(0)
    problem, n_examples = _paired(predictions, targets, axis, weights, counts, nan_policy)
    problem = problem._replace(**numeric_options(None, z=z))
    return _mean_loss(_Options(as_loss(loss), axis_name), problem, state, n_examples)


def whole_sample_loss(
    predictions: Data,
    targets: Data | None = None,
    *,
    axis_name: AxisName = None,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    z: Numbers | None = None,
    loss: Loss | str = huber,
    nan_policy: str = "propagate",
) -> AnyArray:
    """The mean of ℓ_τ(predictions − targets), with τ found on these values and held constant.

    A constant prediction is stationary at `huber_mean(targets)`. If no more than z residuals are
    nonzero, τ is the smallest of them. On minibatches it would clip too much, so train on those
    with `adaptive_huber_loss`, whose arguments these are.

    >>> import jax, jax.numpy as jnp, dahuber_jax as dh
    >>> targets = jnp.array([0.0, 1, 2, 3, 100])
    >>> print(abs(jax.grad(dh.whole_sample_loss)(2.432423, targets)) < 1e-5)
    True
    """
    if targets is None:
        predictions, targets = np.float32(0), predictions  # The loss is even.
    problem, n_examples = _paired(predictions, targets, axis, weights, counts, nan_policy)
    n = observation_count(problem) if axis_name is None else None
    problem = problem._replace(**numeric_options(n, z=z))
    # Any batch holds all of a data set of one example.
    return _mean_loss(_Options(as_loss(loss), axis_name), problem, init_tau(1), n_examples)[0]
