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
from .chunks import sweep
from .plans import Plan, plan_for
from .policy import core_count
from .pool import in_threads
from .programs import program, refuse_if_forked
from .staging import BatchedField, staged
from .tasks import Fields, Packed, Task

_on_all_cores, _on_one_core = (
    program(sweep, compiler_options=unstable.compiler_options(one_core))
    for one_core in (False, True)
)
_on_accelerator = program(sweep)


def _call(plan: Plan, *arguments: Any) -> Packed:
    run = _on_one_core if plan.job.policy.on_cpu else _on_accelerator
    if plan.is_large and plan.job.policy.on_cpu and core_count() > math.prod(plan.shape):
        run = _on_all_cores
    if plan.device is not unstable.synchronous_cpu():
        refuse_if_forked()
    with jax.enable_x64(True), unstable.outside_traces(), jax.default_device(plan.device):
        packed = run(plan.job, *arguments)
    return Packed(np.asarray(packed.rows), packed.layout)


def _in_blocks(plan: Plan, shared: Fields, fields: Fields, chosen: np.ndarray | None) -> Packed:
    batched = {k: BatchedField(fields[k], plan.shape, *plan.batched[k]) for k in plan.batched}

    def run_block(span: tuple[int, int]) -> Packed:
        start, stop = span
        if plan.capacity == 1:
            position = start if chosen is None else chosen[start]
            packed = _call(plan, shared | {k: field.one(position) for k, field in batched.items()})
            return Packed(packed.rows[None], packed.layout)
        positions = slice(start, stop) if chosen is None else chosen[start:stop]
        block = {name: field.block(positions, plan.capacity) for name, field in batched.items()}
        packed = _call(plan, shared | block, np.int32(stop - start))
        return Packed(packed.rows[: stop - start], packed.layout)

    threads = plan.job.policy.threads
    edges = plan.block_edges(math.prod(plan.shape) if chosen is None else len(chosen), threads)
    blocks = list(in_threads(run_block, itertools.pairwise(edges), min(threads, len(edges) - 1)))
    return Packed(np.concatenate([block.rows for block in blocks]), blocks[0].layout)


def _run(plan: Plan, fields: Fields, chosen: np.ndarray | None = None) -> Packed:
    """The results of the whole batch, or of its `chosen` positions, as rows of one NumPy array."""
    shared = plan.implied.copy()
    for name, (core, length, dtype) in plan.shared.items():
        shared[name] = staged(fields[name].reshape(core), length, dtype)
    if plan.batched:
        return _in_blocks(plan, shared, fields, chosen)
    packed = _call(plan, shared)
    return Packed(packed.rows[None].copy(), packed.layout)


def run_on_host(task: Task, settings: Hashable, fields: Fields, dtype: np.dtype) -> Packed:
    """Run concrete fields of any numeric type, in `dtype`."""
    fields = {name: np.asarray(value) for name, value in fields.items()}
    plan = plan_for(task, settings, fields, dtype)
    packed = _run(plan, fields)
    while task.rescue and len(pending := packed.pending().nonzero()[0]):
        task = task.rescue
        wide = np.dtype(np.float64) if task.widens else dtype
        packed.rows[pending] = _run(plan_for(task, settings, fields, wide), fields, pending).rows
    return Packed(packed.rows.reshape(*plan.shape, -1), packed.layout)
