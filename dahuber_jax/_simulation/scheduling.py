"""Running blocks of replications on every core, device or host, and handing them back in order."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tqdm import tqdm

from .._runtime import unstable
from .._runtime.policy import core_count, default_device, policy_for
from .._runtime.pool import in_threads
from .._runtime.programs import program, refuse_if_forked
from .replication import Replication, Stage, as_stored

_BLOCKS_PER_WORKER = 4  # At least, so that none waits long for the last.
_MOST_COMPILERS = 4  # More would wait for the one thread that traces.

# By whether the replication is split.
_run_stage = {
    quick: program(Stage.block, compiler_options=unstable.compiler_options(True, quick=quick))
    for quick in (False, True)
}


class Block(NamedTuple):
    """The leaves of the results of replications `start` to `stop` − 1, at each point of a grid."""

    start: int
    stop: int
    results: list[list[np.ndarray]]


def progress_bar(total: int, progress: bool | str | None) -> tqdm:
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    label = progress if isinstance(progress, str) else None
    is_off = not progress or jax.process_index() > 0
    return tqdm(total=total, desc=label, unit=" reps", leave=False, disable=is_off)


def _block_length(replication: Replication, count: int, workers: int) -> int:
    chunk, capacity = replication.chunk, replication.stages[0].capacity
    return min(capacity, chunk * -(-count // (_BLOCKS_PER_WORKER * workers * chunk)))


def _through_stages(
    run: Any, stages: tuple[Stage, ...], shared: Any, point: Any, indices: Any, count: Any
) -> list[Array]:
    own = run(stages[0], [*shared[0], *jax.tree.leaves(point)], [indices], count)
    for stage, values in zip(stages[1:], shared[1:], strict=True):
        own = run(stage, values, own, count)
    return own


class ThisHost:
    """The caller's devices and precision, which other threads must be told."""

    def __init__(self) -> None:
        refuse_if_forked()
        chosen, policy = default_device(), policy_for()
        is_one = isinstance(chosen, jax.Device)
        self.devices = [chosen] if is_one else jax.local_devices(backend=chosen)
        self.workers = max(len(self.devices), policy.threads * (policy.on_cpu or len(self.devices)))
        self.compilers = min(core_count(), _MOST_COMPILERS)
        self.x64 = jax.enable_x64.value

    @contextlib.contextmanager
    def _on(self, device: Any) -> Iterator[None]:
        with jax.enable_x64(self.x64), jax.default_device(device), unstable.outside_traces():
            yield

    def compile(self, replication: Replication, wanted: Collection[Stage]) -> None:
        """Compile these stages, by running them on no replications."""

        def on_device(device: Any) -> None:
            for stage, shared in zip(replication.stages, replication.shared, strict=True):
                if stage in wanted:
                    shapes = [as_stored(shape, stage.capacity) for shape in stage.own_shapes]
                    own = [np.zeros(shape.shape, shape.dtype) for shape in shapes]
                    with self._on(device):
                        inputs = jax.device_put((shared, own), device)
                        _run_stage[replication.is_split](stage, *inputs, np.uint32(0))

        list(in_threads(on_device, self.devices, min(len(self.devices), core_count())))

    def blocks(
        self, replication: Replication, points: list[Any], first: int, stop: int
    ) -> Iterator[Block]:
        with self._on(self.devices[0]):
            placed = [jax.device_put(replication.shared, device) for device in self.devices]
        length = _block_length(replication, stop - first, self.workers)
        steps = np.arange(replication.stages[0].capacity, dtype=np.uint32)
        work = (_run_stage[replication.is_split], replication.stages)

        def run(start: int) -> Block:
            size, turn = min(length, stop - start), (start - first) // length % len(self.devices)
            count = np.uint32(size + -size % replication.chunk)  # Every stage's chunks are full.
            with self._on(self.devices[turn]):
                indices = jax.device_put(steps + np.uint32(start), self.devices[turn])
                at = [_through_stages(*work, placed[turn], p, indices, count) for p in points]
            return Block(start, start + size, [[np.asarray(v)[:size] for v in r] for r in at])

        starts = range(first, stop, length)
        return in_threads(run, starts, min(self.workers, len(starts)))


def _round(static: tuple[tuple[Stage, ...], Any], shared: Any, point: Any, spans: Array) -> Any:
    """One block on each device of every host. The only communication gathers the results."""
    stages, mesh = static

    def on_device(shared: Any, point: Any, spans: Array) -> list[Array]:
        first, count = spans[jax.lax.axis_index("blocks")]
        indices = first + jnp.arange(stages[0].capacity, dtype=jnp.uint32)
        results = _through_stages(Stage.block, stages, shared, point, indices, count)
        return jax.lax.all_gather(results, "blocks")

    everywhere = PartitionSpec()
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return run(shared, point, spans)


_run_round = program(_round)


class AllHosts:
    """Every process must make the same calls, and gets every block."""

    compilers = 1

    def __init__(self) -> None:
        self.mesh = jax.make_mesh((jax.device_count(),), ("blocks",), axis_types=(AxisType.Auto,))

    def _inputs(self, replication: Replication) -> tuple[Any, Any]:
        def everywhere(leaf: Any) -> Array:
            sharding = NamedSharding(self.mesh, PartitionSpec())
            return jax.make_array_from_callback(np.shape(leaf), sharding, lambda _: leaf)

        with unstable.outside_traces():
            return (replication.stages, self.mesh), jax.tree.map(everywhere, replication.shared)

    def compile(self, replication: Replication, wanted: Collection[Stage]) -> None:
        """Nothing: hosts must call a shared program in one order, so it compiles when it runs."""

    def blocks(
        self, replication: Replication, points: list[Any], first: int, stop: int
    ) -> Iterator[Block]:
        inputs, n_devices = self._inputs(replication), self.mesh.size
        length = _block_length(replication, stop - first, n_devices)
        for round_start in range(first, stop, length * n_devices):
            starts = round_start + length * np.arange(n_devices)
            sizes = np.clip(stop - starts, 0, length)
            spans = np.stack([starts, sizes + -sizes % replication.chunk], 1).astype(np.uint32)
            with unstable.outside_traces():
                at = [jax.device_get(_run_round(*inputs, point, spans)) for point in points]
            for device in np.flatnonzero(sizes):
                start, size = int(starts[device]), int(sizes[device])
                yield Block(start, start + size, [[v[device, :size] for v in r] for r in at])


def scheduler() -> ThisHost | AllHosts:
    return AllHosts() if jax.process_count() > 1 else ThisHost()
