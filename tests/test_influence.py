import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh

from .helpers import assert_close, data, values


@pytest.mark.exhaustive
def test_a_timestamp_beside_a_jax_response_keeps_its_digits():
    X, y = data()
    late, narrow = X + np.array([1.7e9, 0]), jnp.asarray(y)
    expected = dh.influence(dh.huber_regression(late, y), late, y)
    result = dh.influence(dh.huber_regression(late, narrow), late, narrow)
    assert_close(
        result.estimate / np.array([[1.7e9, 1, 1]], np.float32),
        expected.estimate / [1.7e9, 1, 1],
        2e-3,
    )
    assert_close(result.tau, expected.tau, 2e-3)


@pytest.mark.exhaustive
def test_with_relative_weights_it_is_the_effect_of_leaving_a_row_out(rng):
    x, weights = rng.standard_t(4, 400), rng.uniform(500, 1500, 400)
    fit = dh.huber_mean(x, weights=weights)
    without = dh.huber_mean(x, weights=weights * (1 - np.eye(400)), axis=-1, z=fit.z)
    result = dh.influence(fit, x, weights=weights)
    assert_close(result.estimate, 399 * (fit.mean - without.mean), 0.05)


@pytest.mark.exhaustive
def test_a_wide_lasso_needs_little_memory():
    X, y = data(n=60, d=3000)
    fit, step = dh.huber_lasso(X, y, 0.5, tol=1e-12), 1e-6
    result = dh.influence(fit, X, y)
    counts = 1 - step + 60 * step * (np.arange(60) == 4)
    moved = dh.huber_lasso(X, y, 0.5, counts=counts, z=fit.z, tol=1e-12)
    assert_close(
        np.r_[result.estimate[4], result.tau[4]], (values(moved) - values(fit)) / step, 1e-3
    )
    program = jax.jit(dh.influence).lower(fit, X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * 4 * X.size
