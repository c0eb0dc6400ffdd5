import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
import pytest

import dahuber_jax as dh
from benchmarks import certificate

from .helpers import assert_close, assert_same_fit, data, design_of, each_estimator, each_loss

MOTHERS = {
    "huber": lambda u: u**2 / 2 if abs(u) <= 1 else abs(u) - mp.mpf(1) / 2,
    "pseudo_huber_1": lambda u: mp.sqrt(1 + u**2) - 1,
    "pseudo_huber_2": lambda u: mp.log(mp.cosh(u)),
    "smoothed_huber_1": lambda u: (
        u**2 / 2 - abs(u) ** 3 / 6 if abs(u) <= 1 else abs(u) / 2 - mp.mpf(1) / 6
    ),
    "smoothed_huber_2": lambda u: (
        u**2 / 2 - u**4 / 24 if u**2 <= 2 else mp.sqrt(8) / 3 * abs(u) - mp.mpf(1) / 2
    ),
}
FAIR = dh.Loss(lambda u: jnp.abs(u) - jnp.log1p(jnp.abs(u)), name="fair")


@each_loss
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accurate_over_24_decades(loss, dtype):
    tau = 4.0
    r = (tau * 0.97 * np.logspace(-12, 12, 97) * np.resize([1, -1], 97)).astype(dtype)
    with mp.workdps(120):
        exact = [
            [
                float(tau ** (2 - k) * mp.diff(MOTHERS[loss.name], mp.mpf(float(v)) / tau, k))
                for v in r
            ]
            for k in range(3)
        ]
    eps = np.finfo(dtype).eps
    assert loss(r, tau).dtype == dtype
    np.testing.assert_allclose(loss(r, tau), exact[0], rtol=16 * eps)
    np.testing.assert_allclose(loss.score(r, tau), exact[1], rtol=16 * eps)
    np.testing.assert_allclose(loss.curvature(r, tau), exact[2], rtol=64 * eps, atol=1e-30)


@each_loss
@pytest.mark.parametrize("tau", [np.inf, 1e30, 1e8])
def test_is_squared_error_at_large_tau(loss, tau):
    r = jnp.array([0.0, 0.5, -3.0])
    assert_close(loss(r, tau), r**2 / 2, 1e-6)
    assert_close(jax.grad(lambda r: loss(r, tau).sum())(r), r, 1e-6)
    assert_close(jax.grad(jax.grad(loss))(0.5, tau), 1, 1e-6)
    assert_close(loss.curvature(r, tau), 1, 1e-6)


@each_loss
def test_derivatives_in_tau_and_limit_at_zero(loss, x64):
    step = 1e-6
    for r in (0.3, -5.0):
        slope = (loss(r, 2 + step) - loss(r, 2 - step)) / (2 * step)
        assert_close(jax.grad(loss, 1)(r, 2.0), slope)
    assert np.all(loss([0.0, 2.0], 0.0) == 0)
    assert np.isnan(loss(np.nan, 1.0))
    assert pickle.loads(pickle.dumps(loss)) is loss


@each_estimator
def test_a_loss_of_ones_own(estimator):
    X, y = data()
    fit = estimator(X, y, loss=FAIR)
    assert certificate.certified(fit, design_of(fit, X), y, score=lambda u: u / (1 + abs(u))).all()


def test_a_mother_function_that_overflows_still_fits_a_wild_value():
    naive = dh.Loss(lambda u: jnp.log(jnp.cosh(u)))
    y = data()[1]
    y[5] = 1e12
    assert_same_fit(dh.huber_mean(y, loss=naive), dh.huber_mean(y, loss="pseudo_huber_2"))
    assert_close(naive(1e6, 1.0), dh.pseudo_huber_2(1e6, 1.0))


def _printing(u):
    jax.debug.print("{}", u)
    return FAIR._mother(u)


def _hyperbola(u):
    return jnp.sqrt(1 + u * u) - 1


@pytest.mark.parametrize(
    ("functions", "fault"),
    [
        ({"mother": lambda u: jnp.where(u > 0, 1.5, 0.5) * _hyperbola(u)}, "even"),
        ({"mother": lambda u: _hyperbola(u).sum()}, "one value for each"),
        ({"mother": lambda u: _hyperbola(u / u.std())}, "depends on the others"),
        ({"mother": _printing}, "side effect"),
        ({"mother": lambda u: np.sqrt(1 + u * u) - 1}, "jax.numpy"),
        ({"mother": lambda u: u * u / 2 if abs(u) < 1 else abs(u) - 0.5}, "jax.numpy"),
        ({"mother": lambda u: jnp.log1p(u * u) / 2}, "convex"),
        ({"mother": lambda u: jnp.sqrt(1 + u * u)}, "must be 0"),
        ({"mother": jnp.abs}, "quadratic"),
        ({"mother": lambda u: jnp.abs(u) ** 1.5}, "not finite"),
        ({"mother": _hyperbola, "score": jnp.tanh}, "`score` is not"),
        ({"mother": _hyperbola, "curvature": lambda u: 1.0}, "`curvature` is not"),
        ({"mother": _hyperbola, "curvature": 1.0}, "`curvature` must be a function"),
    ],
)
def test_a_wrong_loss_is_refused_when_it_is_made(functions, fault):
    with pytest.raises(ValueError, match=fault):
        dh.Loss(**functions)


@each_loss
def test_the_built_in_losses_pass_the_checks(loss):
    dh.Loss(loss._mother, loss._score, loss._curvature)
    dh.Loss(lambda u: loss(u, 1.0))


def test_other_ways_to_write_a_loss_work():
    assert_close(dh.Loss(optax.huber_loss).score([0.5, 3.0], 1.0), [0.5, 1])
    assert_close(dh.Loss(optax.log_cosh).score(0.5, 1.0), np.tanh(0.5))
    squared = dh.Loss(lambda u: u * u / 2, curvature=lambda u: 1)
    assert_close(squared.curvature([0.5, 3.0], 1.0), [1, 1])
    assert_close(jax.jit(lambda r: dh.Loss(_hyperbola).score(r, 1.0))(0.75), 0.6)
    by_width = jax.jit(
        lambda c: dh.Loss(lambda u: c * c * _hyperbola(u / c)).score(1.5 + 0 * c, 1.0)
    )
    assert_close(by_width(2.0), 1.2)
