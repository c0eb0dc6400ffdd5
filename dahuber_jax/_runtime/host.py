"""Running concrete data from the host: in blocks, on every core, in the data's own precision.

Rows are filled up to a rung of the ladder and blocks have one shape, so data of any size reuses a
few programs. A rescue is compiled only if some replication needs it.
"""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from . import unstable
from .chunks import chunk_size, sweep
from .ladder import is_on_ladder, rung
from .policy import LARGE, Policy, core_count, default_device, default_platform
from .pool import in_threads
from .precision import on_concrete_data
from .programs import program, refuse_if_forked
from .staging import BatchedField, staged
from .tasks import N_ROWS, Fields, Job, Packed, Shape, Task

_CPU_BLOCK_BYTES = 2**21  # A millisecond of means, which dwarfs a call and is soon interrupted.
# Less work than this is done on the CPU, before an accelerator would have received the data.
_ACCELERATOR_BLOCK_BYTES = 2**26
_SHARED_WORK = 8  # A shared matrix stays in the cache, so each use costs about an eighth as much.

_on_all_cores, _on_one_core = (
    program(sweep, compiler_options=unstable.compiler_options(one_core))
    for one_core in (False, True)
)
_on_accelerator = program(sweep)


class _Batch:
    """Concrete fields, with the rung that their rows are filled up to."""

    def __init__(self, task: Task, fields: Fields) -> None:
        shapes = task.batch_shapes(fields)
        self.shape: Shape = np.broadcast_shapes(*shapes.values()) if shapes else ()
        self.size = math.prod(self.shape)
        self.batched = [name for name, shape in shapes.items() if math.prod(shape) > 1]
        for name in shapes.keys() - self.batched:
            fields[name] = fields[name].reshape(task.core_shape(name, fields[name]))
        n, width = task.size(fields)
        self.length = rung(n, width, self.size)
        self.values = self.length * width
        if is_on_ladder(n, width):
            fields.setdefault(N_ROWS, np.asarray(n, np.int32))
        self.fields = fields


def _device_for(task: Task, batch: _Batch, dtype: np.dtype) -> Any:
    platform, chosen = default_platform(), default_device()
    work = batch.size * batch.values * dtype.itemsize * task.effort
    if platform != "cpu" and (chosen is not None or work >= _ACCELERATOR_BLOCK_BYTES):
        return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=platform)[0]
    if batch.size > 1 or (batch.values <= LARGE and task.effort == 1):
        return unstable.synchronous_cpu()
    refuse_if_forked()
    return jax.local_devices(backend="cpu")[0]  # Only a call on another thread can be interrupted.


def _capacity(job: Job, fields: Fields, dtype: np.dtype) -> tuple[int, int]:
    """The replications in a chunk, and the most in a block."""
    own, shared = job.task.footprint(fields)
    if not job.policy.on_cpu:
        most = max(1, _ACCELERATOR_BLOCK_BYTES // (own * dtype.itemsize))
        return most, most
    chunk = chunk_size(job, fields, dtype.itemsize)
    work = (own + shared // _SHARED_WORK) * dtype.itemsize * job.task.effort
    return chunk, chunk * max(1, _CPU_BLOCK_BYTES // (work * chunk))


def _block_edges(size: int, chunk: int, capacity: int, threads: int) -> list[int]:
    if size > capacity + 2 * chunk:
        # The array's two ends cannot be read in place, so they make small blocks.
        return [0, *range(chunk, size - chunk, capacity), size - chunk, size]
    # Smaller blocks than fit keep every core busy when the batch is small.
    return [*range(0, size, min(capacity, chunk * -(-size // (chunk * threads)))), size]


def _run(
    task: Task, settings: Hashable, batch: _Batch, dtype: np.dtype, chosen: np.ndarray | None
) -> Packed:
    """The results of the whole batch, or of its `chosen` positions, as rows of one NumPy array."""
    device = _device_for(task, batch, dtype)
    job = Job(task, settings, Policy.on_one_device(device.platform))
    run = _on_one_core if job.policy.on_cpu else _on_accelerator
    if job.policy.on_cpu and batch.values > LARGE and core_count() > batch.size:
        run = _on_all_cores

    shared, batched = {}, {}
    for name, value in batch.fields.items():
        own_dtype = task.dtype_of(name, value, dtype)
        length = batch.length if task.has_rows(name) else None
        if name in batch.batched:
            core = task.core_shape(name, value)
            batched[name] = BatchedField(value, core, batch.shape, own_dtype, length)
        else:
            shared[name] = staged(value, length, own_dtype) if length else value.astype(own_dtype)

    def call(*arguments: Any) -> Packed:
        with on_concrete_data(), jax.default_device(device):
            packed = run(job, *arguments)
        return Packed(np.asarray(packed.rows), packed.layout)

    if not batched:
        packed = call(shared)
        return Packed(packed.rows[None].copy(), packed.layout)

    blank = {name: field.blank() for name, field in batched.items()}
    chunk, capacity = _capacity(job, shared | blank, dtype)

    def run_block(span: tuple[int, int]) -> Packed:
        start, stop = span
        if capacity == 1:
            position = start if chosen is None else chosen[start]
            packed = call(shared | {name: field.one(position) for name, field in batched.items()})
            return Packed(packed.rows[None], packed.layout)
        positions = slice(start, stop) if chosen is None else chosen[start:stop]
        block = {name: field.block(positions, capacity) for name, field in batched.items()}
        packed = call(shared | block, np.int32(stop - start))
        return Packed(packed.rows[: stop - start], packed.layout)

    threads = job.policy.threads
    edges = _block_edges(batch.size if chosen is None else len(chosen), chunk, capacity, threads)
    blocks = list(in_threads(run_block, itertools.pairwise(edges), min(threads, len(edges) - 1)))
    return Packed(np.concatenate([block.rows for block in blocks]), blocks[0].layout)


def run_on_host(task: Task, settings: Hashable, fields: Fields, dtype: np.dtype) -> Packed:
    """Run concrete fields of any numeric type, in `dtype`."""
    batch = _Batch(task, {name: np.asarray(value) for name, value in fields.items()})
    packed = _run(task, settings, batch, dtype, None)
    while task.rescue and len(pending := packed.pending().nonzero()[0]):
        task = task.rescue
        wide = np.dtype(np.float64) if task.widens else dtype
        packed.rows[pending] = _run(task, settings, batch, wide, pending).rows
    return Packed(packed.rows.reshape(*batch.shape, -1), packed.layout)
