"""Deciding how concrete data of given shapes runs: on what device, at what rung, in what blocks."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from . import unstable
from .chunks import chunk_size
from .ladder import is_on_ladder, rung
from .policy import LARGE, Policy, default_device, default_platform
from .tasks import N_ROWS, Fields, Job, Shape, Task

_CPU_BLOCK_BYTES = (
    2**23
)  # Three milliseconds of means, which dwarf a call and are soon interrupted.
_CPU_BLOCK_REPLICATIONS = 2**13  # Every call clears room for this many results, however few it has.
# Less work than this is done on the CPU, before an accelerator would have received the data.
_ACCELERATOR_BLOCK_BYTES = 2**26
_SHARED_WORK = 8  # A shared matrix stays in the cache, so each use costs about an eighth as much.


class Layout(NamedTuple):
    """One field, as a program takes it.

    Attributes:
        core: the shape of one replication's values, as they were given.
        length: the rung that its rows are filled up to, or `None` if it has no rows.
    """

    core: Shape
    length: int | None
    dtype: np.dtype

    def stand_in(self, *batch: int) -> np.ndarray:
        core = self.core if self.length is None else (self.length, *self.core[1:])
        return _stand_in((*batch, *core), self.dtype)


class Plan(NamedTuple):
    """All that follows from the shapes alone.

    Attributes:
        shape: of the batch.
        implied: the field that gives the number of rows, if there is filler and it was not given.
        is_large: whether one replication is worth sharing among cores.
        chunk, capacity: the replications in a chunk, and the most in a block.
    """

    job: Job
    device: Any
    shape: Shape
    shared: dict[str, Layout]
    batched: dict[str, Layout]
    implied: Fields
    is_large: bool
    chunk: int
    capacity: int

    def block_edges(self, size: int, threads: int) -> list[int]:
        """Where blocks start and end. Each thread gets as many, of one size."""
        # A long array is read in place, but for its two ends, which make small blocks.
        end = self.chunk * (size > self.capacity + 2 * self.chunk)
        middle = size - 2 * end
        count = threads * math.ceil(middle / (threads * self.capacity))
        length = self.chunk * math.ceil(middle / (count * self.chunk))
        return sorted({0, *range(end, size - end, length), size - end, size})


def _stand_in(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _device_for(work: int, is_brief: bool, platform: str, chosen: Any) -> Any:
    if platform != "cpu" and (chosen is not None or work >= _ACCELERATOR_BLOCK_BYTES):
        return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=platform)[0]
    # Only a call that runs on another thread can be interrupted.
    return unstable.synchronous_cpu() if is_brief else jax.local_devices(backend="cpu")[0]


def _capacity(job: Job, fields: Fields, dtype: np.dtype) -> tuple[int, int]:
    own, shared = job.task.footprint(fields)
    if not job.policy.on_cpu:
        most = max(1, _ACCELERATOR_BLOCK_BYTES // (own * dtype.itemsize))
        return most, most
    chunk = chunk_size(job, fields, dtype.itemsize)
    work = (own + shared // _SHARED_WORK) * dtype.itemsize * job.task.effort
    return chunk, chunk * max(1, min(_CPU_BLOCK_BYTES // work, _CPU_BLOCK_REPLICATIONS) // chunk)


@functools.lru_cache(1024)  # Planning takes twice as long as solving a small problem.
def _plan(
    task: Task,
    settings: Hashable,
    signature: tuple[tuple[str, Shape, np.dtype], ...],
    dtype: np.dtype,
    platform: str,
    chosen: Any,
) -> Plan:
    fields = {name: _stand_in(shape, own) for name, shape, own in signature}
    shapes = task.batch_shapes(fields)
    shape = np.broadcast_shapes(*shapes.values())
    (n, width), size = task.size(fields), math.prod(shape)
    length = rung(n, width, size)
    is_large = length * width > LARGE

    shared: dict[str, Layout] = {}
    batched: dict[str, Layout] = {}
    for name, value in fields.items():
        (batched if math.prod(shapes.get(name, ())) > 1 else shared)[name] = Layout(
            task.core_shape(name, value),
            length if task.has_rows(name) else None,
            task.dtype_of(name, value, dtype),
        )
    has_filler = is_on_ladder(n, width) and N_ROWS not in fields
    implied = {N_ROWS: np.asarray(n, np.int32)} if has_filler else {}

    work = size * length * width * dtype.itemsize * task.effort
    device = _device_for(work, size > 1 or (not is_large and task.effort == 1), platform, chosen)
    job = Job(task, settings, Policy.on_one_device(device.platform))
    block = {name: layout.stand_in() for name, layout in shared.items()}
    block |= {name: layout.stand_in(1) for name, layout in batched.items()}
    capacity = _capacity(job, block, dtype)
    return Plan(job, device, shape, shared, batched, implied, is_large, *capacity)


def plan_for(task: Task, settings: Hashable, fields: Fields, dtype: np.dtype) -> Plan:
    signature = tuple([(name, value.shape, value.dtype) for name, value in fields.items()])
    return _plan(task, settings, signature, dtype, default_platform(), default_device())
