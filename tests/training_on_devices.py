"""Training steps on four devices. `test_training.py` runs this in a process that has them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dahuber_jax as dh


def step(params, state, moments, X, y, weights, axis_name=None):
    def objective(params):
        return dh.adaptive_huber_loss(X @ params, y, state, weights=weights, axis_name=axis_name)

    (value, state), gradient = jax.value_and_grad(objective, has_aux=True)(params)
    if axis_name:
        gradient = jax.lax.pmean(gradient, axis_name)
    aggregate = dh.robust_aggregate(200, axis_name=axis_name)
    mean, moments = aggregate.update(X * y[:, :1], moments)
    return state, moments, value, gradient, mean


def split_step(*arguments):
    return step(*arguments, axis_name="data")


def by_leading_axis(mapping):
    mapped = mapping(split_step, axis_name="data", in_axes=(None, None, None, 0, 0, 0))

    def run(params, state, moments, *rows):
        each = mapped(params, state, moments, *(v.reshape(4, 8, -1) for v in rows))
        return jax.tree.map(lambda v: np.asarray(v)[3], each)

    return run


def on_mesh(axis_type, manual=False):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    specs = {"in_specs": (P(),) * 3 + (P("data"),) * 3, "out_specs": P()}
    compiled = jax.jit(jax.shard_map(split_step, mesh=mesh, **specs) if manual else step)

    def run(params, state, moments, *rows):
        with jax.set_mesh(mesh):
            return compiled(params, state, moments, *jax.device_put(rows, P("data")))

    return run


def results(run):
    rng, params = np.random.default_rng(0), np.ones((3, 2), np.float32)
    carry = dh.init_tau(200), jax.device_get(dh.robust_aggregate(200).init(jnp.zeros(3)))
    for _ in range(4):
        X, y = (
            rng.normal(size=(32, 3)),
            5 + rng.standard_t(1, (32, 2)) * (rng.random((32, 1)) < 0.2),
        )
        result = jax.device_get(run(params, *carry, X, y, rng.lognormal(size=(32, 1))))
        carry = result[:2]
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])


def main():
    expected = results(jax.jit(step))
    ways = {
        "vmap": by_leading_axis(lambda *a, **k: jax.jit(jax.vmap(*a, **k))),
        "pmap": by_leading_axis(jax.pmap),
        "shard_map": on_mesh(AxisType.Explicit, manual=True),
        "auto": on_mesh(AxisType.Auto),
        "explicit": on_mesh(AxisType.Explicit),
    }
    for name, run in ways.items():
        np.testing.assert_allclose(results(run), expected, rtol=1e-4, err_msg=name)

    y = np.random.default_rng(0).standard_t(2, 32).astype(np.float32)
    sharded = jax.device_put(y, NamedSharding(jax.make_mesh((4,), ("data",)), P("data")))
    np.testing.assert_allclose(dh.whole_sample_loss(sharded), dh.whole_sample_loss(y), rtol=1e-5)


if __name__ == "__main__":
    main()
