"""Running blocks of replications on every core, device or host, and handing them back in order."""

import collections
import concurrent.futures
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .._numerics import control
from .._runtime.policy import core_count
from .._runtime.unstable import compiler_options
from .replication import Replication

# The first replication of a block, its length, and its results at each point of the grid.
Block = tuple[int, int, list[list[np.ndarray]]]

# Each compiled program holds hundreds of memory maps, of which a process may have 65,530.
MOST_PROGRAMS = 32


@functools.lru_cache(MOST_PROGRAMS)
def _block_runner(program: Replication) -> Any:
    return jax.jit(
        functools.partial(program.block), compiler_options=compiler_options(one_core=True)
    )


def _block_length(program: Replication, count: int, workers: int) -> int:
    """Whole chunks, and few enough that a short run still keeps every worker busy."""
    return min(program.capacity, program.chunk * -(-count // (4 * workers * program.chunk)))


def on_this_host(
    program: Replication, constants: Any, key: Any, points: list[Any], first: int, count: int
) -> Iterator[Block]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    workers = max(len(devices), core_count() if control.on_cpu() else 2 * len(devices))
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    with jax.core.eval_context():
        placed = [jax.device_put((constants, key), device) for device in devices]
    length, run_block = _block_length(program, count, workers), _block_runner(program)

    def run(number: int, start: int, size: int) -> Block:
        with jax.enable_x64(x64):
            shared, span = placed[number % len(devices)], (np.uint32(start), np.uint32(size))
            results = [run_block(*shared, point, *span) for point in points]
        return start, size, [[np.asarray(leaf)[:size] for leaf in leaves] for leaves in results]

    pool = concurrent.futures.ThreadPoolExecutor(workers)
    running: collections.deque[Any] = collections.deque()
    try:
        for number, start in enumerate(range(first, first + count, length)):
            running.append(pool.submit(run, number, start, min(length, first + count - start)))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@functools.lru_cache(MOST_PROGRAMS)
def _round_runner(program: Replication, mesh: Any) -> Any:
    """One block on each device of every host. The only communication gathers the results."""

    def on_device(shared: Any, spans: Any) -> list[Any]:
        first, count = spans[jax.lax.axis_index("blocks")]
        constants, key, point = shared
        return jax.lax.all_gather(program.block(constants, key, point, first, count), "blocks")

    everywhere = PartitionSpec()
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return jax.jit(run)


def on_all_hosts(
    program: Replication, constants: Any, key: Any, points: list[Any], first: int, count: int
) -> Iterator[Block]:
    """Every process must call this with the same arguments, and gets every block."""
    n_devices, stop = jax.device_count(), first + count
    mesh = jax.make_mesh((n_devices,), ("blocks",), axis_types=(AxisType.Auto,))
    length = _block_length(program, count, n_devices)
    with jax.core.eval_context():
        constants, key = jax.tree.map(
            lambda leaf: jax.make_array_from_callback(
                np.shape(leaf), NamedSharding(mesh, PartitionSpec()), lambda _: leaf
            ),
            (constants, key),
        )
    for round_start in range(first, stop, length * n_devices):
        starts = round_start + length * np.arange(n_devices)
        sizes = np.clip(stop - starts, 0, length)
        spans = np.stack([starts, sizes], axis=1).astype(np.uint32)
        with jax.core.eval_context():
            results = [
                [
                    np.asarray(leaf)
                    for leaf in _round_runner(program, mesh)((constants, key, point), spans)
                ]
                for point in points
            ]
        for device in np.flatnonzero(sizes):
            size = int(sizes[device])
            yield (
                int(starts[device]),
                size,
                [[v[device, :size] for v in leaves] for leaves in results],
            )
