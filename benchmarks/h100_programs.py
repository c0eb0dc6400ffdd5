"""Compiling for H100s on a machine that has none, and reading what the programs would do.

It needs `pip install ".[cuda-compiler]"`. There is no autotuning, so a real GPU may choose other
kernels for its products.
"""

import collections
import contextlib
import math
import os
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

# The CUDA plugin only compiles here, so it needs neither a driver nor its libraries.
jax.config.update("jax_platforms", "cpu")
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

# NVIDIA's published figures for the H100 SXM, in the form that XLA reads.
H100 = """
gpu_device_info {
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_core: 233472 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "12.8.0" compile_time_toolkit_version: "12.8.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""

# The estimate's constants: three quarters of the peak bandwidth, a kernel's launch, and the copy
# of a predicate to the host that each trip of a loop, and each branch, waits for.
BYTES_PER_SECOND, LAUNCH_SECONDS, TRIP_SECONDS = 2.5e12, 4e-6, 15e-6


@contextlib.contextmanager
def as_on_gpus(count=1):
    """A scope where JAX answers as it would on a machine with this many GPUs."""
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jax.device_count", lambda: count),
    ):
        yield


def placed(shapes, gpus=1, shared=()):
    """float32 arguments of these shapes, split among the GPUs on their first axis unless shared."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology=f"1x1x{gpus}"
    )
    mesh = jax.sharding.Mesh(np.array(topology.devices), ("batch",))
    specs = [jax.P() if i in shared else jax.P("batch") for i in range(len(shapes))]
    return [
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]


def compiled(function, shapes, gpus=1, shared=()):
    arguments = placed(shapes, gpus, shared)
    with as_on_gpus(gpus):
        return jax.jit(lambda *arrays: function(*arrays)).lower(*arguments).compile()


class Instruction(NamedTuple):
    name: str
    size: int  # Of its result, in bytes.
    operation: str
    operands: list[str]
    text: str

    def attribute(self, pattern):
        found = re.search(pattern, self.text)
        return found and found[1]


def _size(shape):
    arrays = re.findall(r"(pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in dims.split(",") if n)
        for _, bits, dims in arrays
    )


def computations(text):
    """The instructions of each computation of an HLO module. The entry's are under `None`."""
    found = {}
    for entry, name, body in re.findall(
        r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M
    ):
        lines = re.findall(
            r"^\s*(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", body, re.M
        )
        found[None if entry else name] = {
            own: Instruction(
                own,
                _size(shape),
                operation,
                re.findall(r"%([\w.-]+)", operands),
                f"{shape} ({operands}){rest}",
            )
            for own, shape, operation, operands, rest in lines
        }
    return found


_NO_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "partition-id",
    "after-all",
}
_READS_PART = {"slice", "dynamic-slice", "gather"}
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # Which operand is written.
_COLLECTIVES = ("all-", "collective-", "reduce-scatter")


def _bytes_read(fused, name):
    """How much of an array the instructions of a fusion read."""
    whole, read = fused[name].size, 0
    for user in (i for i in fused.values() if name in i.operands):
        is_first = user.operands[0] == name
        if user.operation == "bitcast":
            read += _bytes_read(fused, user.name)
        elif is_first and user.operation in _READS_PART:
            read += user.size
        elif not (is_first and user.operation in _IN_PLACE):
            return whole
    return min(read, whole)


def _bytes_moved(instruction, siblings, module):
    if instruction.operation != "fusion":
        read = sum(siblings[name].size for name in instruction.operands)
        return (
            2 * instruction.size
            if instruction.operation in _READS_PART
            else read + instruction.size
        )
    fused = module[instruction.attribute(r"calls=%([\w.-]+)")]
    read = sum(_bytes_read(fused, i.name) for i in fused.values() if i.operation == "parameter")
    updates = [i for i in fused.values() if i.operation in _IN_PLACE and i.size == instruction.size]
    if updates:
        return read + fused[updates[0].operands[_IN_PLACE[updates[0].operation]]].size
    return read + instruction.size


class Cost(collections.Counter):
    """Counts of "kernels", "bytes" and "trips"."""

    @property
    def seconds(self):
        return (
            self["bytes"] / BYTES_PER_SECOND
            + self["kernels"] * LAUNCH_SECONDS
            + self["trips"] * TRIP_SECONDS
        )


def exchanges(text):
    """The operations of a compiled program that pass data between devices."""
    everything = (i for instructions in computations(text).values() for i in instructions.values())
    return [i for i in everything if i.operation.startswith(_COLLECTIVES)]


def costs(text, visits):
    """Each instruction of a compiled program that runs, with its `Cost` over the whole run.

    `visits` counts the runs of each (site, part), as `trips.py` names and counts them.
    """
    module = computations(text)

    def walk(name, times):
        for instruction in module[name].values() if times else ():
            operation = instruction.operation
            site = (
                re.findall(r"site\d+", instruction.attribute(r'op_name="(.*?)"') or "") or [None]
            )[-1]

            def mean_runs(part, site=site):
                return visits[site, part] / max(visits[site, "entry"], 1)

            if operation == "while":
                known = instruction.attribute(r'known_trip_count":\{"n":"(\d+)')
                trips = times * (int(known) if known else mean_runs("body"))
                yield from walk(instruction.attribute(r"body=%([\w.-]+)"), trips)
                if not known:
                    yield instruction, Cost(trips=trips + times)
                    yield from walk(instruction.attribute(r"condition=%([\w.-]+)"), trips + times)
            elif operation == "conditional":
                yield instruction, Cost(trips=times)
                listed = instruction.attribute(r"branch_computations=\{(.*?)\}") or " ".join(
                    instruction.attribute(rf"{side}_computation=(%[\w.-]+)")
                    for side in ("false", "true")
                )
                branches = re.findall(r"%([\w.-]+)", listed)
                for index, branch in enumerate(branches):
                    yield from walk(branch, times * mean_runs(index))
            elif operation == "call":
                yield from walk(instruction.attribute(r"to_apply=%([\w.-]+)"), times)
            elif operation not in _NO_KERNEL and not operation.endswith("-done"):
                moved = _bytes_moved(instruction, module[name], module)
                yield instruction, Cost(kernels=times, bytes=times * moved)

    return list(walk(None, 1))
