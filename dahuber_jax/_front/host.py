"""Solving concrete data from the host: in blocks, on every core, in the data's own precision.

Blocks have one shape, so a batch of any size reuses one compiled program. The safe solver is
compiled only if some replication needs it.
"""

import concurrent.futures
import gc
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._math import control
from .._math.precision import is_traced, on_concrete_data
from .._math.rows import LARGE
from .._solvers.problem import Problem, Settings
from .chunks import Packed, batch_shapes, batched_fields, bytes_per_replication, chunk_size, sweep
from .solvers import Pass, Solver

_BLOCK_BYTES = 2**21
_ALIGNMENT = 64  # JAX reads a CPU array in place only at this alignment.

# JAX 0.10 still has its older code generator, which compiles in 60% of the time.
COMPILER_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
_sweep = jax.jit(sweep, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)


def is_off_host(array: Any) -> bool:
    """Whether the array is traced, or lives anywhere but in one CPU device's memory."""
    if not isinstance(array, jax.Array):
        return False
    return is_traced(array) or [device.platform for device in array.devices()] != ["cpu"]


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_threads(work: Callable[[Iterator[Any]], None], tasks: Iterable[Any], threads: int) -> None:
    """Run `work` in several threads, each drawing on the same tasks."""
    queue = iter(list(tasks))
    if threads <= 1:
        return work(queue)
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def helper() -> None:
        with jax.default_device(device), on_concrete_data():
            work(queue)

    with concurrent.futures.ThreadPoolExecutor(threads - 1) as pool:
        helpers = [pool.submit(helper) for _ in range(threads - 1)]
        try:
            work(queue)
        finally:
            list(queue)  # After an interrupt, the helpers stop at once.
        for future in helpers:
            future.result()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _staged(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` as JAX can take it fastest. NumPy copies large arrays several times faster."""
    if value.size <= LARGE // 8 or not control.on_cpu():
        return np.asarray(value, dtype)
    if value.dtype == dtype and value.flags.c_contiguous and value.ctypes.data % _ALIGNMENT == 0:
        return value
    if value.size > LARGE:
        gc.collect(0)  # JAX lets go of the last call's copy only at a collection.
    staged = aligned_empty(value.shape, dtype)
    step = max(1, len(value) * LARGE // value.size)

    def copy(starts: Iterator[int]) -> None:
        for start in starts:
            staged[start : start + step] = value[start : start + step]

    _in_threads(copy, range(0, len(value), step), min(core_count(), value.size // LARGE))
    return staged


def _reader(
    value: np.ndarray, own: tuple[int, ...], batch: tuple[int, ...]
) -> Callable[[Any], Any]:
    """A function from positions in the flattened batch to the field's values there."""
    core = value.shape[len(own) :]
    if own == batch and (len(batch) == 1 or value.flags.c_contiguous):
        return value.reshape(-1, *core).__getitem__
    whole, everything = np.broadcast_to(value, batch + core), np.arange(math.prod(batch))
    return lambda positions: whole[np.unravel_index(everything[positions], batch)]


def _solve_blocks(
    step: Pass,
    settings: Settings,
    problem: Problem,
    batch: tuple[int, ...],
    dtype: np.dtype,
    chosen: np.ndarray | None = None,
) -> Packed:
    """Solve the whole batch, or the `chosen` positions of it, as rows of one NumPy array."""
    fields, size = batched_fields(problem), math.prod(batch) if chosen is None else len(chosen)
    readers = {k: _reader(fields[k], own, batch) for k, own in batch_shapes(problem).items()}
    cores = {k: fields[k].shape[len(own) :] for k, own in batch_shapes(problem).items()}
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
    blocks: dict[int, Packed] = {}

    def work(starts: Iterator[int]) -> None:
        buffers = {k: aligned_empty((capacity, *core), dtype) for k, core in cores.items()}
        for start in starts:
            count = min(length, size - start)
            part = slice(start, start + count)
            for name, buffer in buffers.items():
                buffer[:count] = readers[name](part if chosen is None else chosen[part])
                buffer[count : -(-count // chunk) * chunk] = buffer[0]
            solved = _sweep(step, settings, problem._replace(**buffers), np.int32(count))
            blocks[start] = Packed(np.asarray(solved.rows)[:count], solved.layout)

    _in_threads(work, range(0, size, length), threads)
    return Packed(
        np.concatenate([blocks[start].rows for start in sorted(blocks)]), blocks[0].layout
    )


def solve_on_host(solver: Solver, settings: Settings, problem: Problem, dtype: np.dtype) -> Packed:
    """Solve a problem of concrete arrays of any numeric type, in `dtype`."""
    problem = Problem(*(value if value is None else np.asarray(value) for value in problem))
    shapes = batch_shapes(problem)
    batch = np.broadcast_shapes(*shapes.values()) if shapes else ()

    def solve(step: Pass, dtype: np.dtype, chosen: np.ndarray | None = None) -> Packed:
        shared = {
            name: _staged(value.reshape(value.shape[len(shapes.get(name, ())) :]), dtype)
            for name, value in zip(problem._fields, problem, strict=True)
            if value is not None and math.prod(shapes.get(name, ())) == 1
        }
        staged = problem._replace(**shared)
        if math.prod(batch) > 1:
            return _solve_blocks(step, settings, staged, batch, dtype, chosen)
        solved = _sweep(step, settings, staged)
        return Packed(np.array(solved.rows)[None], solved.layout)

    with on_concrete_data():
        packed = solve(solver.first, dtype)
        if solver.rescue and (uncertified := packed.uncertified()).any():
            pending = np.flatnonzero(uncertified)
            wide = np.dtype(np.float64) if solver.rescue_may_widen else dtype
            packed.rows[pending] = solve(solver.rescue, wide, pending).rows
    return Packed(packed.rows.reshape(*batch, -1), packed.layout)
