"""A loss and a gradient transformation for training with optax."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._estimators.mean import huber_mean
from .._estimators.reporting import quietly
from .._inputs.arrays import as_array
from .._inputs.data import Axis, observation_count, sample_problem
from .._inputs.options import as_loss, numeric_options
from .._model.losses import Loss, huber
from .._model.tau import find_tau
from .._numerics.rows import count, smallest_positive, total
from .._runtime.precision import call_in_input_precision, namespace

if TYPE_CHECKING:
    import optax


def _mean_loss(loss: Loss, predictions: Array, targets: Array, weights: Any, z: Any) -> Array:
    r = predictions - targets
    if weights is not None:
        r = jnp.where(weights != 0, r, 0)
    frozen, counts, z = lax.stop_gradient((r, weights, z))
    size = jnp.abs(frozen)
    size = jnp.where(
        size <= 4 * jnp.finfo(r.dtype).eps * jnp.abs(lax.stop_gradient(targets)), 0, size
    )
    tau = find_tau(size, jnp.log(count(r, counts)) if z is None else z, counts)[0]
    # With at most z rows left to fit, τ = 0 would stop training. This is τ's limit from above.
    tau = jnp.where(tau > 0, tau, smallest_positive(size))
    return total(loss(r, tau), weights) / count(r, weights)


@functools.partial(jax.jit, static_argnums=0)
def _mean_losses(loss: Loss, predictions: Array, targets: Array, weights: Any, z: Any) -> Array:
    absent = {index for index, value in ((2, weights), (3, z)) if value is None}
    cores = [core for index, core in enumerate(["(n)", "(n)", "(n)", "()"]) if index not in absent]
    one = functools.partial(_mean_loss, loss)
    with jax.numpy_rank_promotion("allow"):
        each = jnp.vectorize(one, excluded=absent, signature=",".join(cores) + "->()")
        return each(predictions, targets, weights, z)


def adaptive_huber_loss(
    predictions: Any,
    targets: Any = None,
    *,
    axis: Axis = None,
    weights: Any = None,
    z: Any = None,
    loss: Loss | str = huber,
) -> Any:
    """The mean of ℓ_τ(predictions − targets), with τ found on the batch and held constant.

    It replaces `optax.l2_loss(predictions, targets).mean()`. A constant prediction is stationary
    at `huber_mean(targets)`. If no more than z residuals are nonzero, τ is the smallest of them.

    Args:
        predictions, targets: arrays of one shape, or one that broadcasts to the other's.
        axis: the batch axes to average over, as in `jnp.mean`. Every remaining position, such as
            one output of a network, gets its own τ and its own loss.
        weights, z, loss: as in `huber_mean`.

    >>> import jax, jax.numpy as jnp, dahuber_jax as dh
    >>> targets = jnp.array([0.0, 1, 2, 3, 100])
    >>> print(abs(jax.grad(dh.adaptive_huber_loss)(2.432423, targets)) < 1e-5)
    True
    """
    predictions = as_array(predictions, "predictions")
    targets = np.zeros((), predictions.dtype) if targets is None else as_array(targets, "targets")
    shape = max(predictions.shape, targets.shape, key=lambda shape: (np.prod(shape), len(shape)))
    smaller = targets.shape if shape == predictions.shape else predictions.shape
    pairs = itertools.zip_longest(smaller[::-1], shape[::-1], fillvalue=1)
    if any(small not in (1, large) for small, large in pairs):
        raise ValueError(
            f"`predictions` of shape {predictions.shape} and `targets` of shape {targets.shape} do "
            "not pair up one to one. Give them the same shape, for example with `.squeeze(-1)`."
        )
    first, second = (
        sample_problem(namespace(v).broadcast_to(v, shape), axis, None, weights, name="predictions")
        for v in (predictions, targets)
    )
    z = numeric_options(observation_count(first), z=z).get("z")
    mean_losses = functools.partial(_mean_losses, as_loss(loss))
    return call_in_input_precision(mean_losses, first.y, second.y, options=(first.counts, z))


def robust_aggregate(*, z: Any = None, loss: Loss | str = huber) -> "optax.GradientTransformation":
    """Turn per-example gradients into their coordinate-wise tuning-free mean.

    Every leaf of the updates must have the examples on its first axis, as from
    `jax.vmap(jax.grad(...))`. Put this first in an `optax.chain`. A coordinate that is nonzero in
    no more than z examples, such as a rare word's embedding, gets 0.

    >>> import jax.numpy as jnp, optax, dahuber_jax as dh
    >>> optimizer = optax.chain(dh.robust_aggregate(), optax.sgd(1.0))
    >>> gradients = jnp.array([0.0, 1, 2, 3, 100])
    >>> print(f"{optimizer.update(gradients, optimizer.init(0.0))[0]:.3f}")
    -2.432
    """
    import optax  # It takes as long to import as JAX itself.

    loss = as_loss(loss)

    def aggregate(updates: Any, params: Any = None) -> Any:
        leaves, structure = jax.tree.flatten(updates)
        shapes = [jnp.shape(leaf) for leaf in leaves]
        wanted = shapes if params is None else [jnp.shape(p) for p in jax.tree.leaves(params)]
        stacked = params is None or [shape[1:] for shape in shapes] == wanted
        if () in shapes or len({shape[0] for shape in shapes}) != 1 or not stacked:
            raise ValueError(
                "`robust_aggregate` needs per-example gradients, with the examples on the first "
                f"axis of every leaf, but the shapes are {shapes}. Use jax.vmap(jax.grad(...))."
            )
        # One call for all leaves compiles once.
        with jax.numpy_dtype_promotion("standard"), quietly():
            columns = jnp.concatenate([jnp.reshape(leaf, (len(leaf), -1)) for leaf in leaves], 1)
            means = huber_mean(columns, axis=0, z=z, loss=loss).mean
        parts = jnp.split(means, np.cumsum([leaf[0].size for leaf in leaves])[:-1])
        pairs = zip(parts, leaves, strict=True)
        return jax.tree.unflatten(
            structure, [part.reshape(v.shape[1:]).astype(v.dtype) for part, v in pairs]
        )

    return optax.stateless(aggregate)
