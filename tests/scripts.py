"""Checks that need a process of their own: `python -m tests.scripts NAME [ARGUMENTS]`."""

import os
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import dahuber_jax as dh

from .helpers import assert_close, assert_same_fit, data


def replicate(key):
    return dh.distributions.student_t(key, (20,), 3.0).sum()


def check_simulation(n_reps=1003):
    key = jax.random.key(0)
    expected = jax.vmap(lambda i: replicate(jax.random.fold_in(key, i)))(np.arange(5, 5 + n_reps))
    assert_close(dh.simulate(replicate, key, n_reps, start=5, chunk_size=16), expected, 1e-4)


def devices():
    jax.config.update("jax_num_cpu_devices", 4)
    check_simulation()

    X, y = (np.float32(a) for a in data(n=400, d=3))
    rows = NamedSharding(
        jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,)), PartitionSpec("rows")
    )
    program = jax.jit(dh.huber_regression).lower(*jax.device_put((X, y), rows)).compile()
    for response in (y, np.r_[np.float32(1e12), y[1:]]):
        assert_same_fit(
            program(*jax.device_put((X, response), rows)), dh.huber_regression(X, response), 1e-3
        )
    assert "all-reduce" in program.as_text()
    assert not re.search(r"f32\[(400,3|3,400)\]", program.as_text())


def host(address, rank, fate):
    jax.distributed.initialize(
        address, 2, int(rank), heartbeat_timeout_seconds=10, shutdown_timeout_seconds=20
    )
    chunks = dh.simulate_chunks(replicate, jax.random.key(0), 1003, chunk_size=16)
    next(chunks)
    print("first chunk", flush=True)
    if fate == "dies" and rank == "1":
        os._exit(1)
    assert [chunk.stop for chunk in chunks][-1] == 1003
    check_simulation()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
