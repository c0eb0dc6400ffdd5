"""Running inside a JAX program: under the caller's `jit`, `vmap` and `grad`, or on a device."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import unstable
from .chunks import differentiable_sweep, is_one_kernel, itemsize, map_chunks, rescued, sweep
from .host import run_on_host
from .ladder import is_on_ladder, rung
from .meshes import on_each_device, with_automatic_axes
from .policy import Policy, is_off_host, policy_for
from .precision import is_traced
from .programs import program
from .pullbacks import pair_name, pullback_of
from .tasks import N_ROWS, Fields, Job, Packed, Task


def _over_batch_axes(run_flat: Callable[[Job, Fields], Packed], job: Job, fields: Fields) -> Packed:
    """Apply `run_flat`, which takes at most one batch axis, to any that broadcast."""
    task, shapes = job.task, job.task.batch_shapes(fields)
    batch = jnp.broadcast_shapes(*shapes.values())
    if not batch:
        return run_flat(job, fields)
    size = math.prod(batch)
    if size == 0:
        raise ValueError(f"There is nothing to fit: the batch has shape {batch}.")

    if any(len(task.axes[name]) > 1 and 1 < math.prod(shapes[name]) < size for name in shapes):
        # Broadcasting a matrix would copy it, so loop over the first axis instead.
        leading = {name: fields[name] for name in shapes if len(shapes[name]) == len(batch)}
        looped = {name: value for name, value in leading.items() if len(value) == batch[0]}
        rest = fields | {name: value[0] for name, value in leading.items()}
        return lax.map(lambda part: _over_batch_axes(run_flat, job, rest | part), looped)

    flat = dict(fields)
    for name, shape in shapes.items():
        core = task.core_shape(name, fields[name])
        if math.prod(shape) == 1 and size != 1:
            flat[name] = fields[name].reshape(core)
        else:
            flat[name] = jnp.broadcast_to(fields[name], batch + core).reshape(size, *core)
    packed = run_flat(job, flat)
    return Packed(packed.rows.reshape(*batch, packed.rows.shape[-1]), packed.layout)


def _split(job: Job, fields: Fields) -> tuple[Fields, Fields]:
    """The batched fields, and the shared ones."""
    batched = job.task.batch_shapes(fields)
    return {k: fields[k] for k in batched}, {k: v for k, v in fields.items() if k not in batched}


def _with_rescues(job: Job, fields: Fields) -> Packed:
    task = job.task
    if task.rescue and task.rescue_is_quick:
        task = task.rescue
    packed = sweep(job._replace(task=task), fields)
    while task.rescue:
        task = task.rescue
        packed = rescued(job._replace(task=task), fields, packed)
    return packed


def _for_its_platform(job: Job, fields: Fields) -> Packed:
    """A program may be exported for a platform other than the one that it is traced on."""

    def run(platform: str, fields: Fields) -> Packed:
        policy = job.policy
        if platform != policy.platform:
            policy = Policy(platform, policy.may_be_sharded)
        return _with_rescues(job._replace(policy=policy), fields)

    return unstable.by_platform(run, job.policy.platform, fields)


@program
def _values(job: Job, fields: Fields) -> Packed:
    """The results of a flat batch. A caller's `vmap` joins it, and so runs in chunks too."""

    @jax.custom_batching.custom_vmap
    def run(fields: Fields) -> Packed:
        return on_each_device(_for_its_platform, job, *_split(job, fields))

    @run.def_vmap
    def run_mapped(size: int, mapped: Any, fields: Fields) -> tuple[Packed, Packed]:
        (is_mapped,), axes = mapped, job.task.axes
        inner = {k: value.ndim - len(axes[k]) - is_mapped[k] for k, value in fields.items()}
        aligned = {
            k: value[:, None] if is_mapped[k] and inner[k] < max(inner.values()) else value
            for k, value in fields.items()
        }
        packed = _over_batch_axes(_values, job, aligned)
        return packed, Packed(True, packed.layout)

    return run(fields)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_own_rule(job: Job, fields: Fields) -> Packed:
    if job.task.gives_rows or any(map(is_off_host, fields.values())):
        return _values(job, fields)
    # Outside `jit`, derivatives start from concrete values, which the host solves sooner.
    dtype = jnp.dtype(f"float{8 * itemsize(fields)}")
    return jax.tree.map(jnp.asarray, run_on_host(job.task, job.settings, fields, dtype))


@program
def _tangents(job: Job, fields: Fields, packed: Packed, dots: Fields) -> Array:
    task, settings, policy = job

    def of_all(own: Any, shared: Any) -> Array:
        def of_one(own: Any) -> Array:
            assert task.tangent is not None
            one, one_dots, rows = (mine | common for mine, common in zip(own, shared, strict=True))
            result = Packed(rows["rows"], packed.layout).unpack()
            moved = task.tangent(settings, policy.without_kernels(), one, result, one_dots)
            return Packed.of(moved).rows

        return map_chunks(of_one, own, job, fields)

    results = {"rows": packed.rows}
    parts = [
        _split(job, fields),
        _split(job, dots),
        (results, {}) if packed.rows.ndim > 1 else ({}, results),
    ]
    return with_automatic_axes(of_all, *zip(*parts, strict=True))


def _tangents_with_pullback(job: Job, fields: Fields, packed: Packed, dots: Fields) -> Array:
    """`_tangents`, whose transpose is a task of its own, and so runs in a kernel."""
    layout = packed.layout
    pullback = Job(pullback_of(job.task), (job.settings, layout, tuple(dots)), job.policy)

    def forward(point: tuple[Array, Fields], dots: Fields) -> Array:
        return _tangents(job, point[1], Packed(point[0], layout), dots)

    def backward(point: tuple[Array, Fields], cotangent: Array) -> Fields:
        pair = {pair_name(job.task): jnp.stack([point[0], cotangent], axis=-2)}
        pulled = _by_own_rule(pullback, point[1] | pair)
        return _unpack(pulled.layout, pulled.rows)

    return unstable.with_transpose(forward, backward, (packed.rows, fields), dots)


def _own_rule(job: Job, primals: Any, tangents: Any) -> tuple[Packed, Packed]:
    (fields,), (all_dots,) = primals, tangents
    packed = _by_own_rule(job, fields)
    dots = {
        name: dot
        for name, dot in all_dots.items()
        if not isinstance(dot, jax.custom_derivatives.SymbolicZero)
        and fields[name].dtype.kind == "f"
    }
    if not dots:
        return packed, Packed(jnp.zeros_like(packed.rows), packed.layout)
    # A shared field's cotangent is a sum over the batch, which a task cannot give. A matrix's is
    # faster from JAX's own transpose.
    own = job.task.batch_shapes(fields) or fields
    vectors = {name for name in own if len(job.task.axes[name]) < 2}
    fits_kernel = is_one_kernel(job, fields) and dots.keys() <= vectors
    rows = (_tangents_with_pullback if fits_kernel else _tangents)(job, fields, packed, dots)
    return packed, Packed(rows, packed.layout)


_by_own_rule.defjvp(_own_rule, symbolic_zeros=True)


@program
def _by_autodiff(job: Job, fields: Fields) -> Packed:
    def run(own: Fields, shared: Fields) -> Packed:
        return differentiable_sweep(job, own | shared)

    return with_automatic_axes(run, *_split(job, fields))


_unpack = program(lambda layout, rows: Packed(rows, layout).unpack())


@program
def _filled(static: tuple[Task, int], fields: Fields) -> Fields:
    task, length = static
    places = np.arange(length) * (np.arange(length) < task.size(fields)[0])
    return {
        name: value.take(places, -len(task.axes[name])) if task.has_rows(name) else value
        for name, value in fields.items()
    }


def _on_ladder(task: Task, fields: Fields) -> Fields:
    """Concrete fields on a device, with their rows filled up to a rung if that copies little."""
    n, width = task.size(fields)
    size = math.prod(jnp.broadcast_shapes(*task.batch_shapes(fields).values()))
    if not is_on_ladder(n, width * size):
        return fields
    return {N_ROWS: np.int32(n)} | _filled((task, rung(n, width, size)), fields)


def run_traced(task: Task, settings: Hashable, fields: Fields) -> Any:
    """The results for fields that are JAX arrays, whose floats have one type."""
    job = Job(task, settings, policy_for(*fields.values()))
    if job.policy.is_one_accelerator and not is_traced(*fields.values()):
        fields = _on_ladder(task, fields)
    packed = _over_batch_axes(_by_own_rule if task.tangent else _by_autodiff, job, fields)
    return _unpack(packed.layout, packed.rows)
