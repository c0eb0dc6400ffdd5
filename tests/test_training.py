import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dahuber_jax as dh

from .helpers import assert_close, data, each_loss


@each_loss
def test_a_constant_is_stationary_at_the_mean(loss, x64):
    y = data()[1]
    mean = dh.huber_mean(y, loss=loss).mean
    assert abs(jax.grad(lambda c: dh.adaptive_huber_loss(c, y, loss=loss))(mean)) < 1e-6


def test_value_and_gradient_hold_tau_constant():
    r = jnp.asarray(data()[1])
    tau = dh.solve_tau(r)
    value, gradient = jax.value_and_grad(dh.adaptive_huber_loss)(r)
    assert_close(value, optax.huber_loss(r, delta=tau).mean())
    assert_close(gradient, jnp.clip(r, -tau, tau) / 100)


def test_weights_and_axis(rng):
    r, weights = rng.standard_t(2, (30, 3)), rng.integers(3, size=30)
    expected = [dh.adaptive_huber_loss(np.repeat(column, weights)) for column in r.T]
    r[weights == 0] = np.nan
    assert_close(dh.adaptive_huber_loss(r, axis=0, weights=weights), expected)


@pytest.mark.parametrize("r", [[3.0], [3.0, -1.0], [0.0] * 50 + [2.0], [0.0] * 4])
def test_tiny_or_exact_batches_keep_their_gradient(r):
    r = jnp.array(r)
    assert_close(jax.grad(dh.adaptive_huber_loss)(r), r / len(r))


def test_shapes_that_would_square_are_refused():
    with pytest.raises(ValueError, match="pair up"):
        dh.adaptive_huber_loss(jnp.zeros((8, 1)), jnp.zeros(8))


def test_robust_aggregate_chains_with_an_optimiser(rng):
    params = {"w": jnp.zeros((2, 3)), "b": jnp.zeros(())}
    gradients = {"w": rng.standard_t(2, (100, 2, 3)), "b": rng.lognormal(size=100)}
    optimizer = optax.chain(dh.robust_aggregate(), optax.sgd(0.5))
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    for name, leaf in gradients.items():
        assert_close(updates[name], -0.5 * dh.huber_mean(leaf, axis=0).mean, 1e-4)
    with pytest.raises(ValueError, match="per-example"):
        optimizer.update(params, optimizer.init(params), params)
