"""Running a flat batch inside a program, chunk by chunk.

A vmapped loop runs as long as its slowest member and streams all of them through memory on every
step. So a CPU runs small replications one by one in a kernel, and others a cache's worth at a time.
An accelerator takes far more.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import kernels, stragglers
from .policy import Policy
from .precision import AnyArray
from .tasks import N_ROWS, Fields, Job, Packed, Shape

T = TypeVar("T")

ACCELERATOR_CHUNK_BYTES = 2**31  # With its scratch memory, this fits a GPU of 8 GB.
_WIDEST_CPU_CHUNK = 256  # Wider ones gain nothing, and wait longer for their slowest member.
_KERNEL_REPLICATIONS = 512  # With more, JAX 0.12 breaks the kernel up to share out its output.
# A short replication mostly waits on its own divisions and reads. Others can run in that time.
_INTERLEAVED, _SHORT = 4, 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strided:
    """A batched field of this `shape`, whose replications lie in a flat array without filler.

    Attributes:
        steps: where the first replication starts, and how far apart they are.
    """

    flat: AnyArray
    steps: AnyArray
    shape: Shape = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.flat.dtype

    def at(self, index: Array, n_rows: Array | None) -> Array:
        """One replication, with filler where the next one's rows lie."""
        core = self.shape[1:]
        start = self.steps[0] + index * self.steps[1]

        def read(*shape: int) -> Array:
            return lax.dynamic_slice_in_dim(self.flat, start, math.prod(shape)).reshape(shape)

        if n_rows is None:
            return read(*core)
        is_data = lax.broadcasted_iota(n_rows.dtype, core, 0) < n_rows
        return jnp.where(is_data, read(*core), read(1, *core[1:]))


def itemsize(fields: Fields) -> int:
    return max(value.dtype.itemsize for value in fields.values() if value.dtype.kind == "f")


def is_one_kernel(job: Job, fields: Fields) -> bool:
    """Whether the loop over replications is itself inside a kernel."""
    task = job.task
    return task.kernel == "all" and job.policy.allows_kernels and kernels.fits(*task.size(fields))


def chunk_size(job: Job, fields: Fields, value_bytes: int) -> int:
    own, shared = (value_bytes * count for count in job.task.footprint(fields))
    if not job.policy.on_cpu:
        return max(1, ACCELERATOR_CHUNK_BYTES // (own + shared))
    # A large shared matrix is read once for each chunk, so there a chunk should be wide.
    budget = max(job.task.chunk_bytes, shared // 4 if job.task.shares_products else 0)
    return max(1, min(_WIDEST_CPU_CHUNK, budget // own))


def _runner(job: Job, fields: Fields) -> Callable[[Fields, Policy], Packed]:
    """A function of one replication's own fields, which does the shared work only once."""
    task, settings, policy = job
    batched = task.batch_shapes(fields)
    shared = {name: value for name, value in fields.items() if name not in batched}
    is_prepared = task.prepare is None or task.prepared_from.isdisjoint(batched)
    prepared = task.prepare(settings, policy, shared) if task.prepare and is_prepared else None

    def run(own: Fields, policy: Policy) -> Packed:
        one = shared | own
        ready = (
            task.prepare(settings, policy, one) if task.prepare and not is_prepared else prepared
        )

        def packed(policy: Policy) -> Packed:
            result = task.run(settings, policy, one, ready)
            return Packed.of(result, task.gave_up(result) if task.gave_up else False)

        if task.kernel != "run":
            return packed(policy)
        return kernels.long_code_in_kernel(packed, policy, *task.size(one))

    return run


def _in_lockstep(function: Callable[[Any, Policy], Packed], items: Any, policy: Policy) -> Packed:
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.vmap(lambda item: function(item, policy.without_kernels()))(items)
    # Alone, a replication's branches are real branches.
    alone = function(jax.tree.map(lambda leaf: leaf[0], items), policy)
    return Packed(alone.rows[None], alone.layout)


def _chosen_runner(job: Job, fields: Fields) -> Callable[[Array], Packed]:
    """A function that runs the replications with the given indices, as one chunk."""
    run, batched = _runner(job, fields), job.task.batch_shapes(fields)

    def run_one(index: Array, policy: Policy) -> Packed:
        own = {k: fields[k][index] for k in batched if not isinstance(fields[k], Strided)}
        n_rows = (fields | own).get(N_ROWS)
        for name in batched.keys() - own.keys():
            is_left = policy.in_kernel and name in job.task.masked_in_kernel
            own[name] = fields[name].at(index, None if is_left else n_rows)
        return run(own, policy)

    return lambda indices: _in_lockstep(run_one, indices, job.policy)


def _stacked(run_from: Callable[[Any], Packed], size: int, most: int, count: Any) -> Packed:
    """Results for a batch of `size`, found up to `most` at a time until `count` are done."""
    if size <= most:
        return run_from(0)
    run_from = jax.jit(run_from)  # So that the shape and the loop share one trace.

    def write(i: Array, rows: Array) -> Array:
        start = jnp.minimum(i * most, size - most).astype(jnp.int32)  # The last may overlap.
        return lax.dynamic_update_slice_in_dim(rows, run_from(start).rows, start, 0)

    one = jax.eval_shape(run_from, jnp.int32(0))
    rows = jnp.zeros((size, one.rows.shape[1]), one.rows.dtype)
    return Packed(lax.fori_loop(0, -(-count // most), write, rows), one.layout)


def _evenly(size: int, most: int) -> int:
    """The length of the fewest equal parts, so that the last one overlaps little."""
    return math.ceil(size / math.ceil(size / most))


def sweep(job: Job, fields: Fields, count: Array | None = None) -> Packed:
    """Run fields with at most one batch axis, or only their first `count` replications."""
    batched = job.task.batch_shapes(fields)
    if not batched:
        return kernels.in_kernel(
            lambda policy: _runner(job._replace(policy=policy), fields)({}, policy),
            job.policy,
            # A single pullback would compile for longer than its kernel could ever save.
            is_one_kernel(job, fields) and not job.task.gives_rows,
        )
    (size,) = next(iter(batched.values()))
    last = size - 1 if count is None else count - 1

    def in_chunks(policy: Policy, first: Any, length: int, chunk: int) -> Packed:
        inner = job._replace(policy=policy)
        wanted = jnp.minimum(last + 1 - first, length)
        if count is not None:
            run_chosen, steps = _chosen_runner(inner, fields), jnp.arange(chunk, dtype=jnp.int32)
            return _stacked(
                lambda start: run_chosen(jnp.minimum(first + start + steps, last)),
                length,
                chunk,
                wanted,
            )
        run = _runner(inner, fields)

        def run_from(start: Any) -> Packed:
            own = {k: lax.dynamic_slice_in_dim(fields[k], first + start, chunk) for k in batched}
            return _in_lockstep(run, own, policy)

        return _stacked(run_from, length, chunk, length)

    if not is_one_kernel(job, fields):
        return in_chunks(
            job.policy, 0, size, _evenly(size, chunk_size(job, fields, itemsize(fields)))
        )
    length, n = _evenly(size, _KERNEL_REPLICATIONS), job.task.size(fields)[0]
    chunk = min(length, _INTERLEAVED) if job.task.interleaves and n <= _SHORT else 1

    def kernel_from(first: Any) -> Packed:
        return kernels.in_kernel(
            lambda inside: in_chunks(inside, first, length, chunk), job.policy, True
        )

    return _stacked(kernel_from, size, length, last + 1)


def rescued(job: Job, fields: Fields, packed: Packed) -> Packed:
    """`packed`, after this job has run again the replications that are pending there."""
    pending, value_bytes = packed.pending(), itemsize(fields)
    if not pending.ndim:
        rows = lax.cond(pending, lambda: sweep(job, fields).rows, lambda: packed.rows)
        return Packed(rows, packed.layout)
    own, shared = job.task.footprint(fields)
    few = max(1, stragglers.FEW_BYTES // (value_bytes * own))
    chunk = min(len(pending), chunk_size(job, fields, value_bytes), few)

    def redone() -> Array:
        return stragglers.redo(
            pending, packed.rows, lambda chosen: _chosen_runner(job, fields)(chosen).rows, chunk
        )

    if not shared and len(pending) > 1:
        return Packed(redone(), packed.layout)
    # XLA lifts what all steps share out of a loop, even one of no steps, but not out of a branch.
    return Packed(lax.cond(pending.any(), redone, lambda: packed.rows), packed.layout)


def map_chunks(function: Callable[[Any], T], own: Any, job: Job, fields: Fields) -> T:
    """`vmap(function)(own)`, in chunks that suit these fields, in a form that JAX can transpose."""
    leaves = jax.tree.leaves(own)
    if not leaves:
        return function(own)
    size, chunk = len(leaves[0]), chunk_size(job, fields, itemsize(fields))
    if job.policy.may_be_sharded or 1 < size <= chunk:
        return jax.vmap(function)(own)  # A loop would gather a sharded batch.
    # A chunk that divides the batch leaves no remainder to compile apart.
    divisors = (c for c in range(min(size, 2 * chunk), chunk // 2, -1) if size % c == 0)
    chunk = next(divisors, chunk)
    # Recomputing each chunk in the backward pass is faster than storing the whole batch's.
    return lax.map(jax.checkpoint(function), own, batch_size=chunk if chunk > 1 else None)


def differentiable_sweep(job: Job, fields: Fields) -> Packed:
    """`sweep`, for a task that JAX differentiates as it is written."""
    policy = job.policy.without_kernels()
    run = _runner(job._replace(policy=policy), fields)
    own = {name: fields[name] for name in job.task.batch_shapes(fields)}
    return map_chunks(lambda one: run(one, policy), own, job, fields)
