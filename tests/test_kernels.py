"""Small fits compile to single CPU kernels, whatever surrounds them, and read NumPy in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks import certificate
from dahuber_jax._numerics import control
from dahuber_jax._runtime import staging

from .helpers import ESTIMATORS, assert_close, assert_same_fit, data, design_of, values

needs_kernels = pytest.mark.skipif(not control.on_one_tested_cpu(), reason="there are no kernels")


def kernel_count(function, *arguments):
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    return sum("xla_cpu_small_call" in line for line in lines)


@needs_kernels
@pytest.mark.parametrize(("name", "count"), [("mean", 2), ("two_step", 3)])
def test_no_barred_operation_creeps_into_a_solver(name, count):
    X, y = data(n=5000, d=20)
    found = kernel_count(lambda X, y, w: ESTIMATORS[name](X, y, weights=w), X, y, y * y)
    assert found >= count


def test_constant_and_unused_inputs():
    y = np.float32(data()[1])
    fit = jax.jit(lambda: dh.huber_mean(jnp.asarray(y), z=3.0, tau=jnp.float32(2), max_iter=50))()
    assert_same_fit(fit, dh.huber_mean(y, tau=2.0), 1e-4)


def test_a_loss_that_no_kernel_can_hold():
    def score(u):
        return jnp.sort(jnp.stack([u, jnp.ones_like(u), -jnp.ones_like(u)]), axis=0)[1]

    X, y = data()
    loss = dh.Loss(lambda u: dh.huber(u, 1.0), score, lambda u: jnp.abs(u) <= 1)
    assert_same_fit(dh.huber_regression(X, y, loss=loss), dh.huber_regression(X, y))


@pytest.mark.parametrize(("name", "n", "d"), [("mean", 2**15, 1), ("two_step", 4099, 24)])
def test_the_largest_kernels_hold_float32_accuracy(name, n, d):
    X, y = map(np.float32, data(n=n, d=d))
    weights = np.full(n, 0.7, np.float32)
    expected = ESTIMATORS[name](np.float64(X), np.float64(y), weights=np.float64(weights))
    assert_same_fit(ESTIMATORS[name](X, y, weights=weights), expected, 5e-4)


def test_fits_are_the_same_without_kernels(monkeypatch):
    X, y = data(batch=(20,))
    y[3, 0] = 1e15
    expected = ESTIMATORS["two_step"](X, y)
    monkeypatch.setattr(control, "on_one_tested_cpu", lambda: False)
    jax.clear_caches()
    assert_same_fit(ESTIMATORS["two_step"](X, y), expected)
    jax.clear_caches()


@pytest.mark.parametrize("offset", [0, 1, 7])
@pytest.mark.parametrize(("name", "n", "d"), [("mean", 101, 1), ("one_step", 61, 26)])
def test_a_batch_of_many_blocks_at_any_alignment(name, n, d, offset):
    def placed(array):
        flat = staging.aligned_empty((offset + array.size,), array.dtype)[offset:]
        flat[:] = array.ravel()
        flat.flags.writeable = False
        return flat.reshape(array.shape)

    X, y = data(batch=(900_000 // (n * d),), n=n, d=d)
    z = np.linspace(3, 9, len(y))
    fit = ESTIMATORS[name](placed(X), placed(y), z=placed(z))
    assert_close(fit.z, z)
    assert certificate.certified(fit, design_of(fit, X), y, z=z).all()
    assert_close(values(ESTIMATORS[name](X[::-1], y[::-1], z=z[::-1]))[::-1], values(fit), 1e-12)
