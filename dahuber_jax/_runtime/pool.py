"""The threads that run compiled programs for the host, and the device that they run them on."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from .._numerics import control
from .precision import on_concrete_data

# Samplers and kernels are arithmetic, which the widest vectors speed up by half.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 11):
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False  # It compiles in 60% of the time.


# For a program that each core runs by itself.
ONE_CORE_OPTIONS = COMPILER_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _synchronous_cpu() -> Any:
    if not control.on_one_tested_cpu():
        return None
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0]


def in_calling_thread() -> contextlib.AbstractContextManager[Any]:
    """A scope where programs run in the thread that calls them. Results must leave it as NumPy.

    JAX's own CPU device hands each call to another thread, which costs more than a small fit.
    """
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_device(chosen or _synchronous_cpu())


def in_threads(work: Callable[[Iterator[Any]], None], tasks: Iterable[Any], threads: int) -> None:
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
