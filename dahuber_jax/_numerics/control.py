"""Branches that stay branches under `vmap`, where `lax.cond` would run both sides."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

_NEWEST_TESTED_JAX = (0, 12, 2)


def on_cpu() -> bool:
    """Whether to lay work out for caches, or in the large pieces that an accelerator wants."""
    return jax.default_backend() == "cpu"


def may_be_sharded() -> bool:
    """Whether rows may lie on several devices, where slicing or flattening would gather them."""
    return jax.device_count() > 1


def on_one_tested_cpu() -> bool:
    """Whether to use what XLA offers a single CPU but does not promise to keep."""
    return jax.__version_info__ <= _NEWEST_TESTED_JAX and on_cpu() and not may_be_sharded()


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The largest `value` in any enclosing `vmap`, as one unbatched scalar."""
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(value, initial=0)), False


def choose(condition: Any, if_true: T, if_false: T) -> T:
    """`jnp.where` over pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def in_any_member(condition: Array) -> Array:
    """Whether `condition` holds anywhere in the enclosing batch."""
    return batch_max(condition.astype(jnp.int32)) > 0


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `condition` holds. It runs only if some member of the batch needs it."""
    return lax.cond(
        in_any_member(condition), lambda: choose(condition, compute(), otherwise), lambda: otherwise
    )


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
    if not on_cpu() or after.size == 0:
        return compute()
    return in_branch(compute, jax.eval_shape(compute), after)


def equations_of(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced program, those inside its loops and branches too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations_of(inner)
