"""Several reductions in one pass over the data."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Operation = Callable[[Array, Array], Array]


def _ordered(bits: Array) -> Array:
    """Turns the bits of floats into integers that sort as they do, and back again."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _start(operation: Operation, dtype: np.dtype) -> Any:
    if operation is lax.add:
        return dtype.type(0)
    return dtype.type(np.iinfo(dtype).min if operation is lax.max else np.iinfo(dtype).max)


def fold(*jobs: tuple[Operation, Array]) -> list[Array]:
    """Reduce the last axis of each array by its `lax.add`, `lax.max` or `lax.min`, in one pass.

    XLA vectorises this only if at most one job is a sum of floats. An extreme may ignore a NaN.
    """

    def operand(operation: Operation, values: Array) -> Array:
        if operation is lax.add or values.dtype.kind != "f":
            return values
        return _ordered(values.view(f"int{8 * values.itemsize}"))  # Extremes of floats are slow.

    operations, operands = [job[0] for job in jobs], [operand(*job) for job in jobs]
    # A reduction with two results in use stays the plain loop that it is, so add one.
    operations.append(lax.add)
    operands.append(lax.full_like(operands[0], 0, np.int32))
    *folded, zero = lax.reduce(
        operands,
        [_start(op, values.dtype) for op, values in zip(operations, operands, strict=True)],
        lambda a, b: [op(x, y) for op, x, y in zip(operations, a, b, strict=True)],
        [operands[0].ndim - 1],
    )
    folded[0] += zero.astype(folded[0].dtype)
    return [
        result if result.dtype == values.dtype else _ordered(result).view(values.dtype)
        for result, (_, values) in zip(folded, jobs, strict=True)
    ]
