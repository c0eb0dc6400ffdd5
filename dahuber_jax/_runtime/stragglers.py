"""Loops and branches for a large batch in lockstep, which work only on the members that need it.

Under `vmap` a loop makes every member wait for the slowest, and a branch runs for all if one takes
it. On an accelerator each such pass reads the whole batch. Here the few are gathered instead.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from . import unstable
from .branches import choose, when
from .policy import Policy

T = TypeVar("T")
Flag = Bool[Array, ""]

# An accelerator reads this much in about the time that it takes to start a few kernels.
FEW_BYTES = 2**25
_SHRINK = 8  # Gathering an eighth of a batch costs a quarter of one pass over it.


def _members(ranks: Int[Array, " batch"], skipped: Any, count: int) -> Int[Array, " count"]:
    """The next `count` members after those `skipped`, from the running count of a mask.

    Past the last member, that one repeats.
    """
    wanted = jnp.minimum(skipped + jnp.arange(1, count + 1, dtype=jnp.int32), ranks[-1])
    return jnp.searchsorted(ranks, wanted, method="scan_unrolled").astype(jnp.int32)


def _take(tree: Any, indices: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="promise_in_bounds"), tree)


def _put(tree: T, indices: Array, part: T) -> T:
    return jax.tree.map(lambda a, b: a.at[indices].set(b, mode="promise_in_bounds"), tree, part)


class _Closure:
    """A function, apart from the arrays that it closes over."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._structure, self.constants = jax.tree.structure(shapes), list(self._traced.consts)

    def __call__(self, constants: list[Any], *arguments: Any) -> Any:
        leaves = unstable.evaluate(self._traced, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self._structure, leaves)


def _separated(constants: Any, is_batched: Any) -> tuple[list[Array], Callable[[list[Array]], Any]]:
    """The batched constants; and a function that puts one member's among the shared ones."""
    leaves, structure = jax.tree.flatten(constants)
    places = [i for i, batched in enumerate(jax.tree.leaves(is_batched)) if batched]

    def merged(own: list[Array]) -> Any:
        mine = dict(zip(places, own, strict=True))
        return jax.tree.unflatten(structure, [mine.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], merged


def _for_every_member(tree: T, is_batched: Any, size: int) -> T:
    return jax.tree.map(lambda v, own: v if own else lax.broadcast(v, (size,)), tree, is_batched)


def _bytes(arrays: Any) -> int:
    return sum(math.prod(v.shape) * v.dtype.itemsize for v in jax.tree.leaves(arrays))


def while_loop(
    continues: Callable[[T], Flag], step: Callable[[T], T], state: T, policy: Policy
) -> T:
    """`lax.while_loop`. In a large batch, the last members to finish go on by themselves."""
    if not policy.is_one_accelerator:
        return lax.while_loop(continues, step, state)
    test, body = _Closure(continues, state), _Closure(step, state)

    @jax.custom_batching.custom_vmap
    def loop(constants: Any, state: T) -> T:
        return lax.while_loop(
            lambda s: test(constants[0], s), lambda s: body(constants[1], s), state
        )

    @loop.def_vmap
    def batched_loop(size: int, is_batched: Any, constants: Any, state: T) -> tuple[T, Any]:
        own, merged = _separated(constants, is_batched[0])
        are_active = jax.vmap(lambda own, s: test(merged(own)[0], s))
        advance = jax.vmap(lambda own, s, active: choose(active, body(merged(own)[1], s), s))

        def finish(own: list[Array], state: T, size: int) -> T:
            few = size // _SHRINK if _bytes(own) > 4 * FEW_BYTES else 0

            def advanced(pair: tuple[T, Array]) -> tuple[T, Array]:
                state = advance(own, *pair)
                return state, are_active(own, state)

            state, active = lax.while_loop(
                lambda pair: jnp.sum(pair[1]) > few, advanced, (state, are_active(own, state))
            )
            if not few:
                return state
            rest = _members(jnp.cumsum(active, dtype=jnp.int32), 0, few)
            return _put(state, rest, finish(_take(own, rest), _take(state, rest), few))

        end = finish(own, _for_every_member(state, is_batched[1], size), size)
        return end, jax.tree.map(lambda _: True, end)

    return loop((test.constants, body.constants), state)


def rarely(condition: Flag, compute: Callable[[], T], otherwise: T, policy: Policy) -> T:
    """`when`, for costly work that few members of a batch need. It is a constant under `grad`."""
    if not policy.is_one_accelerator:
        return when(condition, compute, otherwise)
    work = _Closure(compute)

    @jax.custom_batching.custom_vmap
    def branch(constants: Any, given: tuple[Flag, T]) -> T:
        return lax.cond(given[0], lambda: work(constants), lambda: given[1])

    @branch.def_vmap
    def batched_branch(size: int, is_batched: Any, constants: Any, given: Any) -> tuple[T, Any]:
        own, merged = _separated(constants, is_batched[0])
        pending, result = _for_every_member(given, is_batched[1], size)
        chunk = max(1, min(size, size * FEW_BYTES // max(_bytes(own), 1)))
        run = jax.vmap(lambda own: work(merged(own)), axis_size=chunk)
        result = redo(pending, result, lambda indices: run(_take(own, indices)), chunk)
        return result, jax.tree.map(lambda _: True, result)

    return branch(*lax.stop_gradient((work.constants, (condition, otherwise))))


def redo(pending: Bool[Array, " batch"], results: T, run: Callable[[Array], T], chunk: int) -> T:
    """The results, with `run(indices)` for the pending members, `chunk` of them at a time."""
    ranks = jnp.cumsum(pending, dtype=jnp.int32)

    def write(i: Array, results: T) -> T:
        chosen = _members(ranks, i * chunk, chunk)
        return _put(results, chosen, run(chosen))

    return lax.fori_loop(jnp.int32(0), -(-ranks[-1] // chunk), write, results)
