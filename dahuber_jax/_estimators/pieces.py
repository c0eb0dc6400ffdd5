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

    def unflattened(leaf: AnyArray, skip: int) -> AnyArray:
        core = leaf.shape[skip:]
        return leaf.reshape(-1, *core)[:size].reshape(batch + core)

    def joined(*parts: AnyArray) -> AnyArray:
        return rearranged(lambda *arrays: unflattened(np.concatenate(arrays), 1), *parts)

    # Pieces of one length share a program, so the last is filled up with repeats.
    count = -(-size // length)
    positions = np.minimum(np.arange(count * -(-size // count)), size - 1).reshape(count, -1)
    if not any(map(is_off_host, fields.values())):
        return jax.tree.map(joined, *map(run_piece, positions))
    stacked = lax.map(jax.checkpoint(run_piece), jnp.asarray(positions))
    return jax.tree.map(lambda leaf: unflattened(leaf, 2), stacked)
