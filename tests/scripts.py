"""Checks that need a process of their own: `python -m tests.scripts NAME [ARGUMENTS]`."""

import atexit
import functools
import os
import re
import sys
import threading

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


def meshes():
    """Sharded batches and rows, on either kind of mesh axes, eagerly and under transformations."""
    jax.config.update("jax_num_cpu_devices", 4)
    X, y = (np.float32(a) for a in data(batch=(8,), n=40))
    y[3, 0] = 1e12
    expected = dh.huber_regression(X, y)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("part",), axis_types=(kind,))
        split = NamedSharding(mesh, PartitionSpec("part"))
        batch, rows = jax.device_put(((X, y), (X[3], y[3])), split)
        fit = dh.huber_regression(*batch)
        assert_same_fit(jax.device_get(fit), expected, 1e-3)
        assert fit.coef.sharding.is_equivalent_to(split, 2)
        program = jax.jit(jax.vmap(lambda y: dh.huber_mean(y).mean)).lower(batch[1]).compile()
        assert_close(program(batch[1]), dh.huber_mean(y, axis=1).mean, 1e-3)
        assert not re.search("all-gather|all-reduce|all-to-all|permute", program.as_text())
        assert_close(dh.huber_mean(rows[1]).mean, dh.huber_mean(y[3]).mean, 1e-3)
        by_keyword = jax.jit(lambda y: dh.huber_mean(y, axis=1).mean, in_shardings=split).lower(y)
        assert "all-gather" not in by_keyword.compile().as_text()
        with jax.set_mesh(mesh):
            slope = jax.jit(jax.grad(lambda y: dh.huber_mean(y, axis=1).mean.sum()))(batch[1])
        assert_close(np.sum(np.asarray(slope), axis=1), 1, 1e-3)

    def squares(y, z):
        return dh.huber_mean(y, axis=1, z=z).mean ** 2

    by_shard = jax.shard_map(
        squares, mesh=mesh, in_specs=(split.spec, jax.P()), out_specs=split.spec
    )
    with jax.set_mesh(mesh):
        pulled = jax.jit(jax.grad(lambda *a: by_shard(*a).sum(), (0, 1)))(batch[1], 4.0)
    jax.tree.map(
        functools.partial(assert_close, tol=1e-3),
        jax.device_get(pulled),
        jax.grad(lambda *a: squares(*a).sum(), (0, 1))(y, 4.0),
    )

    one = NamedSharding(jax.make_mesh((1,), ("part",)), PartitionSpec("part"))
    assert_close(dh.huber_mean(jax.device_put(y[0], one)).mean, dh.huber_mean(y[0]).mean)


def late_calls():
    """A fork, a thread that outlives the main one, and an exit handler."""
    x = data(batch=(6000,))[1]
    expected = dh.huber_mean(x, axis=1).mean

    def check(place):
        assert np.array_equal(dh.huber_mean(x, axis=1).mean, expected)
        print(place, flush=True)

    if os.fork() == 0:
        check("fork")
        try:
            dh.huber_mean(x[0, :7], z=2.0)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    atexit.register(check, "exit")
    threading.Thread(target=lambda: (threading.main_thread().join(), check("thread"))).start()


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

    y = np.float32(data(batch=(6,), n=40)[1])
    split = NamedSharding(jax.make_mesh((2,), ("part",)), PartitionSpec("part"))
    batch = jax.make_array_from_callback(y.shape, split, lambda index: y[index])
    for mean in (dh.huber_mean, jax.jit(dh.huber_mean, static_argnames="axis")):
        (shard,) = mean(batch, axis=1).mean.addressable_shards
        assert_close(shard.data, dh.huber_mean(y, axis=1).mean[shard.index], 1e-3)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
