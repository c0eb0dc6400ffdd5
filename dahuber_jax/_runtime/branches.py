"""Branches that stay branches under `vmap`, where `lax.cond` would run both sides."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The largest `value` in any enclosing `vmap`, as one unbatched scalar."""
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(value, initial=0)), False


def choose(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` over pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def in_any_member(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `condition` holds anywhere in the enclosing batch."""
    return batch_max(condition.astype(jnp.int32)) > 0


def when(condition: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `condition` holds. It runs only if some member of the batch needs it."""

    def taken() -> T:
        # Without the barrier, XLA takes sums for cheap, and works them out on both sides.
        return choose(lax.optimization_barrier(condition), compute(), otherwise)

    return lax.cond(in_any_member(condition), taken, lambda: otherwise)


def in_branch(compute: Callable[[], T], shapes: Any, *reading: Array) -> T:
    """`compute()`, whose results have these `shapes`, behind a test that XLA cannot see through."""
    is_taken = jnp.asarray(True)
    for array in reading:
        first = array.ravel()[0].astype(jnp.float32)
        is_taken &= jnp.isnan(first) | (first == first)
    return lax.cond(in_any_member(is_taken), compute, lambda: jax.tree.map(jnp.zeros_like, shapes))


def stored(compute: Callable[[], Array], after: Array) -> Array:
    """`compute()`, written to memory once. `after` is any array that it reads.

    On a CPU, XLA would repeat long arithmetic inside every operation that reads the result. It
    cannot move work out of a branch, so this puts it in one that is always taken.
    """
    if after.size == 0:
        return compute()
    return lax.platform_dependent(
        cpu=lambda: in_branch(compute, jax.eval_shape(compute), after), default=compute
    )
