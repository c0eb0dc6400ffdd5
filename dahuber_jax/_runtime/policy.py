"""Where a program will run. Only this file asks; code tuned to a machine takes a `Policy`."""

import functools
import math
import os
import pathlib
from typing import Any, NamedTuple

import jax

from . import unstable
from .precision import is_traced

LARGE = 2**19  # Values in an array that is too large for the L2 cache, or to copy freely.


class Policy(NamedTuple):
    """It changes how fast a program runs, and never what it computes.

    Attributes:
        platform: "cpu", "gpu" or "tpu"; "any" is tuned to none.
        may_be_sharded: whether rows may lie on several devices, where a slice would gather them.
        allows_kernels: whether code may start a CPU kernel. It may not inside one, or under `vmap`.
        in_kernel: whether the code is inside one.
    """

    platform: str = "any"
    may_be_sharded: bool = True
    allows_kernels: bool = False
    in_kernel: bool = False

    @staticmethod
    @functools.cache
    def on_one_device(platform: str) -> "Policy":
        return Policy(platform, False, platform == "cpu" and unstable.IS_ADMITTED)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def streams_rows(self) -> bool:
        """Whether to work through a large array in slices that fit the cache."""
        return self.on_cpu and not self.may_be_sharded

    @property
    def is_one_accelerator(self) -> bool:
        """Whether thousands run in lockstep, and the time goes in passes over memory."""
        return not self.on_cpu and not self.may_be_sharded

    @property
    def threads(self) -> int:
        """How many threads should run programs at once."""
        return core_count() if self.on_cpu else 2  # One moves data while the other's is solved.

    def without_kernels(self) -> "Policy":
        return self._replace(allows_kernels=False)


PORTABLE = Policy()


def default_device() -> Any:
    """The device or platform that `jax.default_device` has chosen, or `None`."""
    return jax.default_device.value


def default_platform() -> str:
    chosen = default_device()
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def is_off_host(array: Any) -> bool:
    """Whether the array is traced, or lives anywhere but in one CPU device's memory."""
    if not isinstance(array, jax.Array):
        return False
    return is_traced(array) or [device.platform for device in array.devices()] != ["cpu"]


def policy_for(*arrays: Any) -> Policy:
    """The policy of a program that JAX runs on these arrays, or on its default device."""
    if arrays and not is_traced(*arrays):
        devices = {d for array in arrays if isinstance(array, jax.Array) for d in array.devices()}
        if devices:
            platform = min(device.platform for device in devices)
            return Policy(platform) if len(devices) > 1 else Policy.on_one_device(platform)
    platform = default_platform()
    return Policy(platform) if jax.device_count() > 1 else Policy.on_one_device(platform)


def full_precision() -> str:
    """How to ask for a product at full precision."""
    return unstable.CPU_PRECISION if default_platform() == "cpu" else "highest"


def core_count() -> int:
    """The cores that this process may use, within its container's quota and `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # joblib sets this in each worker. A list gives the threads at each level of nesting.
    wanted = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    limits = [cores, int(wanted) if wanted.isdigit() else None, _cpu_quota()]
    return min(filter(None, limits), default=1)


@functools.cache
def _cpu_quota(cgroup: pathlib.Path = pathlib.Path("/sys/fs/cgroup")) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, then v1.
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None
