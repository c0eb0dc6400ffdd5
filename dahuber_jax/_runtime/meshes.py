"""Running sharded fields where they lie."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from . import unstable
from .policy import Policy
from .tasks import Fields, Job, Packed

T = TypeVar("T")


def _mesh_of(arrays: Any) -> Any:
    """The abstract mesh that the types of the arrays name. It is empty if they name none."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return max(meshes, key=lambda mesh: len(mesh.axis_names))


def _on_this_shard(function: Callable[..., T], varying: frozenset[Hashable], *arguments: Any) -> T:
    """Inside `shard_map`, run `function` as on one device.

    Its loops start from constants, which JAX would refuse to join with values that vary.
    """

    def local(value: Array) -> Array:
        value = lax.pcast(value, tuple(varying - unstable.varying_axes(value)), to="varying")
        return unstable.retyped(value, frozenset())

    @jax.checkpoint  # A value that is typed as constant must not leave as a gradient's residual.
    def run(arguments: Any) -> T:
        results = with_automatic_axes(function, *jax.tree.map(local, arguments))
        return jax.tree.map(lambda value: unstable.retyped(value, varying), results)

    return run(arguments)


def with_automatic_axes(function: Callable[[Any, Any], T], own: Any, shared: Any) -> T:
    """`function(own, shared)`, with explicit mesh axes left to the compiler.

    The leaves of `own` and of the result start with the one batch axis, which stays sharded.
    """
    mesh = _mesh_of((own, shared))
    if varying := frozenset().union(*map(unstable.varying_axes, jax.tree.leaves((own, shared)))):
        return _on_this_shard(function, varying, own, shared)
    if not mesh.explicit_axes:
        return function(own, shared)
    axes = [jax.typeof(leaf).sharding.spec[0] for leaf in jax.tree.leaves(own)]
    sharding = NamedSharding(mesh, PartitionSpec(*[axis for axis in axes if axis][:1]))
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
    return automatic(own, shared)


def on_each_device(
    function: Callable[[Job, Fields], Packed], job: Job, own: Fields, shared: Fields
) -> Packed:
    """`function(job, fields)`, where each device runs the part of a flat batch that it holds.

    Left to the compiler, a loop over chunks would gather the batch on every device.
    """
    is_split = bool(own) and job.policy.may_be_sharded and not _mesh_of(own).manual_axes
    if is_split:
        job = job._replace(policy=Policy(job.policy.platform, may_be_sharded=False))

    def run(own: Fields, shared: Fields) -> Packed:
        return function(job, own | shared)

    return with_automatic_axes(unstable.partitioned(run) if is_split else run, own, shared)
