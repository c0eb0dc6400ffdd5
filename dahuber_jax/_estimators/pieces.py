"""Working through a batch in pieces, where what one replication needs on the way is large."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.arrays import rearranged
from .._runtime.policy import is_off_host
from .._runtime.precision import AnyArray, namespace
from .._runtime.tasks import Fields

T = TypeVar("T")


def map_pieces(function: Callable[[AnyArray], T], size: int, length: int, is_on_host: bool) -> T:
    """`function(arange(size))`, for at most `length` positions at a time."""
    # Pieces of one length share a program, so the last is filled up with repeats.
    count = -(-size // max(length, 1))
    positions = np.minimum(np.arange(count * -(-size // count)), size - 1).reshape(count, -1)
    if not is_on_host:
        stacked = lax.map(jax.checkpoint(function), jnp.asarray(positions))
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:size], stacked)

    def joined(*parts: AnyArray) -> AnyArray:
        return rearranged(lambda *arrays: np.concatenate(arrays)[:size], *parts)

    return jax.tree.map(joined, *map(function, positions))


def in_pieces(run: Callable[[Fields], T], fields: Fields, axes: dict[str, str], length: int) -> T:
    """`run(fields)`, for at most `length` replications at a time. `axes` is like `AXES`."""
    shapes = {name: value.shape[: value.ndim - len(axes[name])] for name, value in fields.items()}
    batch = np.broadcast_shapes(*shapes.values())
    size = math.prod(batch)
    if size <= length:
        return run(fields)

    def run_piece(positions: AnyArray) -> T:
        xp = namespace(positions)
        where = xp.unravel_index(positions, batch)

        def take(value: AnyArray, shape: tuple[int, ...]) -> AnyArray:
            own = zip(where[-len(shape) :], shape, strict=True)
            index = tuple(position * int(extent > 1) for position, extent in own)
            return rearranged(lambda array: xp.asarray(array)[index], value)

        return run(
            {name: take(v, shapes[name]) if shapes[name] else v for name, v in fields.items()}
        )

    is_on_host = not any(map(is_off_host, fields.values()))
    stacked = map_pieces(run_piece, size, length, is_on_host)
    return jax.tree.map(
        lambda leaf: rearranged(lambda array: array.reshape(batch + leaf.shape[1:]), leaf), stacked
    )
