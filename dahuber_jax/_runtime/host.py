"""Solving concrete data from the host: in blocks, on every core, in the data's own precision.

Blocks have one shape, so a batch of any size reuses one compiled program. The safe solver is
compiled only if some replication needs it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._model.problem import Problem, Settings
from .._numerics import control
from .._numerics.rows import LARGE
from .._solvers.catalog import Pass, Solver
from .chunks import Packed, batch_shapes, bytes_per_replication, chunk_size, sweep
from .pool import COMPILER_OPTIONS, ONE_CORE_OPTIONS, core_count, in_calling_thread, in_threads
from .precision import is_traced, on_concrete_data
from .staging import Feed, staged

_BLOCK_BYTES = 2**21

_sweep, _sweep_on_one_core = (
    jax.jit(sweep, static_argnums=(0, 1), compiler_options=options)
    for options in (COMPILER_OPTIONS, ONE_CORE_OPTIONS)
)


def is_off_host(array: Any) -> bool:
    """Whether the array is traced, or lives anywhere but in one CPU device's memory."""
    if not isinstance(array, jax.Array):
        return False
    return is_traced(array) or [device.platform for device in array.devices()] != ["cpu"]


def _is_long(problem: Problem) -> bool:
    return math.prod(problem.size) > LARGE


def _solve_blocks(
    step: Pass,
    settings: Settings,
    problem: Problem,
    batch: tuple[int, ...],
    dtype: np.dtype,
    chosen: np.ndarray | None,
) -> Packed:
    """Solve the whole batch, or the `chosen` positions of it, as rows of one NumPy array."""
    size = math.prod(batch) if chosen is None else len(chosen)
    chunk = chunk_size(step, problem, dtype.itemsize)
    own_bytes, shared_bytes = bytes_per_replication(problem, dtype.itemsize)
    if control.on_cpu():
        capacity = chunk * max(1, max(_BLOCK_BYTES, shared_bytes) // (own_bytes * chunk))
        # Smaller blocks than fit keep every core busy when the batch is small.
        length = min(capacity, chunk * -(-size // (chunk * core_count())))
        threads = min(core_count(), -(-size // length))
    else:
        capacity = length = min(chunk, 1 << (size - 1).bit_length())
        threads = 1
    edges = [*range(0, size, length), size]
    if chosen is None and chunk < capacity < size - 2 * chunk:
        # The array's two ends cannot be read in place, so they make small blocks.
        edges = [0, *range(chunk, size - chunk, length), size - chunk, size]
    blocks: dict[int, Packed] = {}
    run = _sweep if _is_long(problem) else _sweep_on_one_core

    def work(spans: Iterator[tuple[int, int]]) -> None:
        feeds = {}
        for name, own in batch_shapes(problem).items():
            value = getattr(problem, name)
            feeds[name] = Feed(value, value.shape[len(own) :], batch, dtype, capacity, chunk)
        for start, stop in spans:
            count, part = stop - start, slice(start, stop)
            block = {k: v.block(part if chosen is None else chosen[part]) for k, v in feeds.items()}
            solved = run(step, settings, problem._replace(**block), np.int32(count))
            blocks[start] = Packed(np.asarray(solved.rows)[:count], solved.layout)

    in_threads(work, itertools.pairwise(edges), threads)
    rows = np.concatenate([blocks[start].rows for start in sorted(blocks)])
    return Packed(rows, blocks[0].layout)


def solve_on_host(solver: Solver, settings: Settings, problem: Problem, dtype: np.dtype) -> Packed:
    """Solve a problem of concrete arrays of any numeric type, in `dtype`."""
    shapes = batch_shapes(problem)
    batch = np.broadcast_shapes(*shapes.values()) if shapes else ()

    def ready(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
        value, own = np.asarray(value), shapes.get(name)
        if own is None:
            return staged(value, dtype)
        return (
            value if math.prod(own) > 1 else staged(value.reshape(value.shape[len(own) :]), dtype)
        )

    def solve(step: Pass, dtype: np.dtype, chosen: np.ndarray | None = None) -> Packed:
        fields = zip(problem._fields, problem, strict=True)
        given = Problem(*[v if v is None else ready(name, v, dtype) for name, v in fields])
        if math.prod(batch) > 1:
            return _solve_blocks(step, settings, given, batch, dtype, chosen)
        solved = _sweep(step, settings, given)
        return Packed(np.array(solved.rows)[None], solved.layout)

    # Only a fit that another thread runs can be interrupted.
    with on_concrete_data(), contextlib.nullcontext() if _is_long(problem) else in_calling_thread():
        packed = solve(solver.first, dtype)
        if solver.rescue and len(pending := packed.uncertified().nonzero()[0]):
            wide = np.dtype(np.float64) if solver.rescue_may_widen else dtype
            packed.rows[pending] = solve(solver.rescue, wide, pending).rows
    return Packed(packed.rows.reshape(*batch, -1), packed.layout)
