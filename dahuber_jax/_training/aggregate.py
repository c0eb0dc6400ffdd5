"""An optax transformation that averages per-example gradients, clipped at the data set's τ."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from .._inputs.arrays import as_array
from .._inputs.kinds import Numbers
from .._inputs.options import as_loss, numeric_options
from .._model.losses import FAR, Loss, clip
from .._numerics.rows import reduce_rows
from .._runtime.policy import policy_for
from .._runtime.precision import jax_dtype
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

if TYPE_CHECKING:
    import optax

Gradients = Float[Array, "examples *thresholds"]
_Leaf = tuple[Each, Each, Each]  # The update, the next τ and the next count.

# One outlier raises τ by about 1/(2z), so a step this long seldom needs a second pass.
_ONE_PASS = 0.2
_BLOCK = 8  # The most rows over which XLA's CPU code takes several sums in one vectorised pass.


class AggregateState(NamedTuple):
    """The state of `robust_aggregate`. Its counts forget old batches as τ does.

    Attributes:
        tau: each coordinate's threshold, or 0 until it has had a gradient.
        n_nonzero: each coordinate's count of nonzero gradients.
        n_seen: the count of examples.
    """

    tau: PyTree[Array]
    n_nonzero: PyTree[Array]
    n_seen: Float[Array, ""]


class _Step(NamedTuple):
    """What all coordinates share in one step."""

    n_examples: Each
    batch_size: Each
    keep: Each
    last_seen: Each
    n_seen: Each
    z: Each | None

    def z_of_all(self, n_nonzero: Each, n_seen: Each) -> Each:
        if self.z is not None:
            return self.z
        n = jnp.where(jnp.isinf(self.n_examples), n_seen, self.n_examples)
        return default_z(jnp.maximum(n, self.batch_size), n_nonzero, n_seen)


def _column_sums(loss: Loss, trial: Each, gradients: Gradients) -> tuple[Each, ...]:
    """A `Reading`'s three sums; and the two parts of Σ ψ/τ that fall with 1/τ and that do not."""
    # A block must not straddle two devices.
    n_devices = max(jax.typeof(gradients).sharding.mesh.size, 1)
    on_device = len(gradients) // math.gcd(len(gradients), n_devices)
    block = max(size for size in range(1, _BLOCK + 1) if on_device % size == 0)
    blocks = gradients.reshape(len(gradients) // block, block, *trial.shape)
    u = clip(blocks * (1 / trial)[None, None], FAR)
    is_outside, linear = jnp.abs(u) > 1, u * loss.unit_curvature(u)
    terms = (
        jnp.where(is_outside, 0, u * u),
        is_outside.astype(u.dtype),
        jnp.where(jnp.isfinite(blocks), (blocks != 0).astype(u.dtype), jnp.nan),
        linear,
        loss.unit_score(u) - linear,
    )
    zeros = (u.dtype.type(0),) * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), [1])
    return tuple(part.sum(axis=0) for part in sums)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _clipped_mean(
    loss: Loss, axis_name: AxisName, gradients: Gradients, tau: Each, n_nonzero: Each, step: _Step
) -> _Leaf:
    kept_z = step.keep * step.z_of_all(n_nonzero, step.last_seen)

    def read(trial: Each) -> Reading:
        of_rows = functools.partial(_column_sums, loss, trial)
        sums = reduce_rows(of_rows, gradients, policy=policy_for(), least=_BLOCK)
        inside, outside, nonzero, *scores = across_devices(sums, axis_name)
        z = step.z_of_all(step.keep * n_nonzero + nonzero, step.n_seen)
        z_of_batch = jnp.minimum(z, default_z(step.batch_size, nonzero, step.batch_size))
        z = jnp.where((tau == 0) & (step.keep > 0), z_of_batch, z)
        return Reading(inside, outside, nonzero, z, tuple(scores))

    tolerance = _ONE_PASS * (kept_z * tau > 0).astype(tau.dtype)
    found = next_tau(read, tau, kept_z, tolerance)
    # To first order in τ, which is exact for Huber's loss unless a value lies between the two.
    linear, saturated = found.reading.others
    mean = (found.trial * linear + found.tau * saturated) / step.batch_size
    counted = step.keep * n_nonzero + found.reading.nonzero
    failed = jnp.isnan(counted) | ~(found.reading.z > 0)
    return (
        jnp.where(failed, jnp.nan, jnp.where(found.tau > 0, mean, 0)),
        jnp.where(failed, tau, found.tau),
        jnp.where(failed, n_nonzero, counted),
    )


@_clipped_mean.defjvp
def _clipped_mean_jvp(
    loss: Loss, axis_name: AxisName, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[_Leaf, _Leaf]:
    gradients, *_, step = primals
    mean, tau, n_nonzero = _clipped_mean(loss, axis_name, *primals)
    slopes = loss.curvature(gradients, lax.stop_gradient(tau)[None])
    change = across_devices((slopes * tangents[0]).sum(axis=0), axis_name) / step.batch_size
    return (mean, tau, n_nonzero), (change, jnp.zeros_like(tau), jnp.zeros_like(tau))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _aggregated(
    loss: Loss, axis_name: AxisName, gradients: Gradients, tau: Each, n_nonzero: Each, step: _Step
) -> _Leaf:
    dtype = jax_dtype(gradients)
    arrays = jax.tree.map(lambda v: jnp.asarray(v, dtype), (gradients, tau, n_nonzero, step))
    mean, new_tau, counted = _clipped_mean(loss, axis_name, *arrays)
    mean = mean.astype(gradients.dtype) if jnp.issubdtype(gradients.dtype, jnp.floating) else mean
    return mean, new_tau.astype(tau.dtype), counted.astype(tau.dtype)


def _count_examples(gradients: list[Gradients], taus: list[Each]) -> int:
    shapes = [leaf.shape for leaf in gradients]
    are_stacked = [shape[1:] for shape in shapes] == [jnp.shape(tau) for tau in taus]
    if not are_stacked or len({shape[:1] for shape in shapes}) > 1 or shapes[0][:1] in [(), (0,)]:
        raise ValueError(
            "`robust_aggregate` needs per-example gradients, with the examples on the first axis "
            f"of every leaf, but the shapes are {shapes}. Use jax.vmap(jax.grad(...))."
        )
    return shapes[0][0]


def robust_aggregate(
    n_examples: Any = None,
    *,
    axis_name: AxisName = None,
    z: Numbers | None = None,
    loss: Loss | str = "huber",
) -> "optax.GradientTransformation":
    """Average per-example gradients, with each coordinate clipped at its own τ for the data set.

    Every leaf of the updates must have the examples on its first axis, as from
    `jax.vmap(jax.grad(...))`. Put this first in an `optax.chain`. A coordinate with NaN or
    infinity gets NaN, and keeps its τ.

    Args:
        n_examples: as in `init_tau`.
        axis_name, z, loss: as in `adaptive_huber_loss`. Give `optax.inject_hyperparams` the loss
            by name, since it takes anything callable for a schedule.

    >>> import jax.numpy as jnp, optax, dahuber_jax as dh
    >>> optimizer = optax.chain(dh.robust_aggregate(5), optax.sgd(1.0))
    >>> gradients = jnp.array([0.0, 1, 2, 3, 100])
    >>> print(f"{optimizer.update(gradients, optimizer.init(0.0))[0]:.3f}")
    -2.159
    """
    import optax  # It takes as long to import as JAX itself.

    if n_examples is None:
        raise TypeError(
            "`robust_aggregate` carries τ from batch to batch, so it needs the size of the data "
            "set: call `robust_aggregate(n_examples)`, with math.inf for a stream."
        )
    n_examples, loss = read_n_examples(n_examples), as_loss(loss)
    z = numeric_options(None, z=z).get("z")

    def init(params: PyTree[Array]) -> AggregateState:
        def zeros(leaf: Array) -> Array:
            return jnp.zeros_like(leaf, jax_dtype(leaf))

        n_seen = jnp.zeros((), float)
        return AggregateState(jax.tree.map(zeros, params), jax.tree.map(zeros, params), n_seen)

    def update(
        updates: PyTree[Gradients], state: AggregateState, params: PyTree[Array] = None
    ) -> tuple[PyTree[Array], AggregateState]:
        leaves, structure = jax.tree.flatten(updates)
        if not leaves:
            return updates, state
        leaves = [as_array(leaf, "updates") for leaf in leaves]
        taus, counts = jax.tree.leaves(state.tau), jax.tree.leaves(state.n_nonzero)
        rows = across_devices(_count_examples(leaves, taus), axis_name)
        n, size = (jnp.asarray(v, state.n_seen.dtype) for v in (n_examples, rows))
        keep = kept_share(size, n)
        step = _Step(n, size, keep, state.n_seen, keep * state.n_seen + size, z)
        each = [
            _aggregated(loss, axis_name, *arrays, step)
            for arrays in zip(leaves, taus, counts, strict=True)
        ]
        means, taus, counts = (jax.tree.unflatten(structure, v) for v in zip(*each, strict=True))
        return means, AggregateState(taus, counts, step.n_seen)

    return optax.GradientTransformation(init, update)
