"""Working through a large job in pieces, so that memory stays flat."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._numerics import control


def piece_length(item_bytes: int, cpu_bytes: int = 2**24) -> int:
    """How many items of this size to hold at once."""
    return max(1, (cpu_bytes if control.on_cpu() else 2**29) // max(item_bytes, 1))


def in_pieces(
    function: Callable[[Any], Any], count: int, length: int, xp: Any, threaded: bool = False
) -> Any:
    """`function(arange(count))`, for a function of each index alone, `length` indices at a time.

    `threaded` shares NumPy pieces among the cores, for a function that does not use them itself.
    """
    if count <= length:
        return function(xp.arange(count))
    if xp is np:
        parts = [function(np.arange(i, min(i + length, count))) for i in range(0, count, length)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)
    n_pieces = -(-count // length)
    length = -(-count // n_pieces)
    indices = jnp.minimum(jnp.arange(n_pieces * length), count - 1).reshape(n_pieces, length)
    parts = lax.map(jax.checkpoint(function), indices)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], parts)


def over_batch(
    function: Callable[..., Any],
    fields: list[tuple[Any, int]],
    length: int,
    xp: Any,
    threaded: bool = False,
) -> Any:
    """Apply `function` to pieces of a broadcast batch.

    Each field is an array, or `None`, with the number of its axes that belong to one replication.
    In a piece, a field has one batch axis, or none if all replications share it.
    """
    shapes = [() if v is None else v.shape[: v.ndim - core] for v, core in fields]
    batch = np.broadcast_shapes(*shapes)
    if not batch:
        return function(*(value for value, _ in fields))

    def on_piece(positions: Any) -> Any:
        where = xp.unravel_index(positions, batch)

        def take(value: Any, shape: tuple[int, ...]) -> Any:
            if not shape:
                return value
            own = zip(where[-len(shape) :], shape, strict=True)
            return xp.asarray(value)[tuple(index * int(size > 1) for index, size in own)]

        return function(*(take(v, shape) for (v, _), shape in zip(fields, shapes, strict=True)))

    flat = in_pieces(on_piece, math.prod(batch), length, xp, threaded)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), flat)
