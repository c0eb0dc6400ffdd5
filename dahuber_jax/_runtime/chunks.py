"""Solving a flat batch in chunks.

A vmapped loop runs as long as its slowest member and streams all of them through memory on every
step. So a CPU solves small problems one by one in a kernel, and others a cache's worth at a time.
An accelerator takes far more.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._model.problem import AXES, UNCERTIFIED, Problem, Settings, Solution
from .._numerics import control
from .._solvers.catalog import Pass
from . import kernels

_ACCELERATOR_CHUNK_BYTES = 2**30
_KERNEL_REPLICATIONS = 512  # With more, JAX 0.12 breaks the kernel up to share out its output.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Solutions as the rows of one float array, which is far cheaper to move than many."""

    rows: Any
    layout: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(solution: Solution, dtype: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(solution)
        parts, start = [], 0
        for leaf in leaves:
            parts.append((start, start + leaf.size, leaf.shape, leaf.dtype.kind == "i"))
            start += leaf.size
        gave_up = jnp.any(solution.status == UNCERTIFIED)
        row = jnp.concatenate([leaf.astype(dtype).ravel() for leaf in (*leaves, gave_up)])
        return Packed(row, (structure, tuple(parts)))

    def uncertified(self) -> Any:
        """For each row, whether a quick solver gave up on any part of it."""
        return self.rows[..., -1] > 0

    def unpack(self) -> Solution:
        structure, parts = self.layout
        leaves, rows = [], self.rows
        for start, stop, shape, is_integer in parts:
            leaf = rows[..., start:stop] if shape else rows[..., start]
            leaf = leaf.reshape(rows.shape[:-1] + shape) if len(shape) > 1 else leaf
            leaves.append(leaf.astype(np.int32) if is_integer else leaf)
        return structure.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A batched field of this `shape`, which starts `offset` values into a flat array."""

    flat: Any
    offset: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.flat.dtype


def _replications(field: Any, start: Array, count: int) -> Array:
    if not isinstance(field, Window):
        return lax.dynamic_slice_in_dim(field, start, count)
    size = math.prod(field.shape[1:])
    values = lax.dynamic_slice_in_dim(field.flat, field.offset + start * size, count * size)
    return values.reshape(count, *field.shape[1:])


def batch_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """For each field that has batch axes, their sizes. All replications share the other fields."""
    return {
        name: value.shape[: value.ndim - len(axes)]
        for (name, axes), value in zip(AXES.items(), problem, strict=True)
        if value is not None and value.ndim > len(axes)
    }


def batched_fields(problem: Problem) -> dict[str, Any]:
    return {name: getattr(problem, name) for name in batch_shapes(problem)}


def bytes_per_replication(problem: Problem, itemsize: int) -> tuple[int, int]:
    """The data that each replication has to itself, and the size of a shared X."""
    (n, d), batched = problem.size, batch_shapes(problem)
    design = n * d
    if {"X", "counts", "weights"} & batched.keys():
        return itemsize * (n + design), 0
    return itemsize * n, itemsize * design


def chunk_size(step: Pass, problem: Problem, itemsize: int) -> int:
    own, shared = bytes_per_replication(problem, itemsize)
    if not control.on_cpu():
        return max(1, _ACCELERATOR_CHUNK_BYTES // (own + shared))
    # A large shared X is read once for each chunk, so there a chunk should be wide.
    budget = max(step.chunk_bytes, shared // 4 if step.shares_products else 0)
    return max(1, min(256, budget // own))


def chunk_solver(
    step: Pass, settings: Settings, problem: Problem
) -> Callable[[dict[str, Array]], Packed]:
    """A function that solves for some rows of the batched fields; or for none, if none are."""
    shared = None
    if step.prepare and not {"X", "counts", "weights"} & batched_fields(problem).keys():
        shared = step.prepare(problem.normalized(), settings)

    def solve_one(fields: dict[str, Array]) -> Packed:
        one = problem._replace(**fields).normalized()
        prepared = [shared or step.prepare(one, settings)] if step.prepare else []
        return Packed.of(step.solve(one, settings, *prepared), problem.y.dtype)

    def solve(fields: dict[str, Array]) -> Packed:
        if not fields:
            return solve_one({})
        if len(next(iter(fields.values()))) > 1:
            with kernels.in_lockstep():
                return jax.vmap(solve_one)(fields)
        # Alone, a replication's branches are real branches.
        solved = solve_one({name: value[0] for name, value in fields.items()})
        return Packed(solved.rows[None], solved.layout)

    return solve


def _stacked(solve_from: Callable[[Any], Packed], size: int, length: int, count: Any) -> Packed:
    """Solutions for a batch of `size`, found `length` at a time until `count` are done."""
    if size <= length:
        return solve_from(0)
    solve_from = jax.jit(solve_from)  # So that the shape and the loop share one trace.

    def fill(i: Array, rows: Array) -> Array:
        start = jnp.minimum(i * length, size - length).astype(jnp.int32)  # The last may overlap.
        return lax.dynamic_update_slice_in_dim(rows, solve_from(start).rows, start, 0)

    one = jax.eval_shape(solve_from, jnp.int32(0))
    rows = jnp.zeros((size, one.rows.shape[1]), one.rows.dtype)
    return Packed(lax.fori_loop(0, -(-count // length), fill, rows), one.layout)


def sweep(step: Pass, settings: Settings, problem: Problem, count: Any = None) -> Packed:
    """Solve a problem with at most one batch axis, or only its first `count` replications."""
    fields = batched_fields(problem)
    size = next(iter(fields.values())).shape[0] if fields else 1
    count = size if count is None else count

    def in_chunks(first: Any, size: int, chunk: int, count: Any) -> Packed:
        solve = chunk_solver(step, settings, problem)

        def solve_from(start: Any) -> Packed:
            return solve({k: _replications(v, first + start, chunk) for k, v in fields.items()})

        return _stacked(solve_from, size, chunk, count)

    if not (step.is_kernel and kernels.suit(*problem.size)):
        chunk = chunk_size(step, problem, problem.y.dtype.itemsize)
        return in_chunks(0, size, min(chunk, size), count)
    length = math.ceil(size / math.ceil(size / _KERNEL_REPLICATIONS))

    def kernel_from(first: Any) -> Packed:
        return kernels.run(lambda: in_chunks(first, length, 1, jnp.minimum(count - first, length)))

    return _stacked(kernel_from, size, length, count)
