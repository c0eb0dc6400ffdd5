import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import dahuber_jax as dh

from .helpers import ESTIMATORS, LOSSES, assert_close, data, silence, values

pytestmark = pytest.mark.usefixtures("x64")
check = functools.partial(check_grads, modes=("fwd", "rev"), eps=1e-6, atol=2e-4, rtol=2e-4)


def grid():
    """Every estimator with every loss. Second order compiles slowly, so most are optional."""
    default = {("mean", 0), ("one_step", 3), ("lasso", 4)}
    for name in ESTIMATORS:
        for j, loss in enumerate(LOSSES):
            marks = () if (name, j) in default else pytest.mark.exhaustive
            yield pytest.param(name, loss, marks=marks, id=f"{name}-{loss.name}")


@pytest.mark.parametrize(("name", "loss"), list(grid()))
def test_second_order(rng, name, loss):
    X, y = data(n=30, d=3)
    arguments = {"X": X, "y": y, "weights": rng.uniform(0.5, 2, 30), "z": 5.3}
    if name.startswith("lasso"):
        arguments |= {"penalty": 0.2, "penalty_factor": np.array([0.5, 1, 2]), "ridge": 0.1}

    def fit(arguments):
        return values(ESTIMATORS[name](**arguments, loss=loss, tol=1e-13))

    check(fit, (jax.tree.map(jnp.asarray, arguments),), order=2)


@pytest.mark.exhaustive
def test_second_order_of_tau_and_the_truncated_mean(rng):
    def both(x, weights, z):
        return dh.solve_tau(x, z, weights=weights), dh.truncated_mean(x, weights=weights).mean

    check(both, (jnp.asarray(data(n=30)[1]), jnp.asarray(rng.uniform(0.5, 2, 30)), 4.2), order=2)


@pytest.mark.exhaustive
def test_second_order_of_a_batch_with_fixed_tau():
    def means(y, tau):
        return values(dh.huber_mean(y, axis=1, tau=tau, loss="pseudo_huber_1", tol=1e-13))

    check(means, (jnp.asarray(data(batch=(4,), n=30)[1]), 1.5), order=2)


@pytest.mark.parametrize(
    "name", ["one_step", pytest.param("two_step", marks=pytest.mark.exhaustive)]
)
def test_default_z_follows_the_weights_under_one_x(rng, name):
    X, y = data(n=30)[0], data(batch=(3,), n=30)[1]

    def fits(X, y, weights):
        return values(ESTIMATORS[name](X, y, weights=weights, tol=1e-13))

    check(fits, tuple(map(jnp.asarray, (X, y, rng.uniform(0.5, 2, 30)))), order=1)


@pytest.mark.parametrize(
    "estimator",
    [
        dh.huber_lasso,
        pytest.param(
            functools.partial(dh.huber_lasso_path, n_penalties=5), marks=pytest.mark.exhaustive
        ),
        pytest.param(
            lambda *a, **k: dh.huber_lasso_cv(*a, n_penalties=5, **k).fit,
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["automatic", "path", "cv"],
)
def test_a_penalty_that_follows_the_data(estimator):
    X, y = data(n=30, d=3)

    def fit(y):
        fit = estimator(X, y, tol=1e-13)
        return values(fit), fit.penalty

    check(fit, (jnp.asarray(y),), order=1, modes=("rev",))


@pytest.mark.parametrize("ridge", [0.0, 30.0])
def test_a_wide_lasso_differentiates_on_its_support(rng, ridge):
    X, y = data(n=20, d=500)
    tangent, penalty = rng.normal(size=20), 0.3 if ridge == 0 else 0.01

    def coef(y):
        return dh.huber_lasso(X, y, penalty, ridge=ridge, tol=1e-12).coef

    value, slope = jax.jvp(coef, (y,), (tangent,))
    assert (np.count_nonzero(value) > 400) == (ridge > 0)
    assert not slope[value == 0].any()
    assert_close(slope, (coef(y + 1e-6 * tangent) - coef(y - 1e-6 * tangent)) / 2e-6)
    assert "500,500" not in str(jax.make_jaxpr(jax.grad(lambda y: coef(y).sum()))(y)).replace(
        "501", "500"
    )


def test_jit_and_vmap_in_any_order_with_failures_masked():
    y = data(batch=(5,), n=30)[1]
    y[1, 0], y[2], y[3, :28] = np.nan, 4.0, 0

    def mean(shift, y):
        fit = dh.huber_mean(y + shift, axis=-1)
        return jnp.where(fit.converged, fit.mean, 0).sum()

    assert_close(jax.jit(jax.grad(mean))(0.0, y), 4)
    assert_close(jax.grad(lambda s: jax.vmap(jax.jit(mean), (None, 0))(s, y).sum())(0.0), 4)
    assert_close(jax.vmap(jax.grad(mean), (None, 0))(0.0, y), [1, 0, 1, 1, 1])
    with silence():
        assert_close(jax.hessian(mean)(0.0, y), 0)


@pytest.mark.parametrize("name", ["one_step", "two_step", "lasso"])
def test_degenerate_fits_have_the_gradient_of_a_shift(name):
    X, y = data(batch=(6,), n=30, d=3)
    y[0] = 1 + X[0] @ [1, 2, 3]
    y[0, 0] += 50
    y[1] = 2.0
    X[2, :, 2] = X[2, :, 1]
    X[3, :, 2] = 1
    X[4, :, 2], y[4, :2] = np.arange(30) < 2, (100, -100)
    X[5, 0, 0] = np.nan

    def predictions(X, y):
        fit = ESTIMATORS[name](X, y)
        return jnp.where(fit.converged, fit.level, 0).sum()

    with silence():
        by_X, by_y = jax.grad(predictions, (0, 1))(X, y)
    assert np.isfinite(by_X).all()
    assert_close(by_y.sum(axis=1)[:4], 1)
    assert np.isfinite(by_y).all()
    assert not by_y[5].any()


def test_float32_gradients_at_any_scale():
    X, y = data(n=30)
    expected = jax.grad(lambda y: dh.huber_regression(X, y).coef[0])(y)
    with jax.enable_x64(False):
        for scale in (1.0, 1e20, 1e-25):
            slope = jax.grad(lambda y: dh.huber_regression(np.float32(X), y).coef[0])
            assert_close(slope(jnp.asarray(y * scale)), expected, 1e-3)


def test_influence_matches_the_closed_forms(rng):
    half = rng.standard_t(3, 5000)
    x = np.r_[half, -half]
    fit = dh.huber_mean(x)
    result, u = dh.influence(fit, x), x / fit.tau
    inside = np.abs(u) <= 1
    assert_close(result.estimate, fit.tau * np.clip(u, -1, 1) / inside.mean())
    chi = np.minimum(u**2, 1) / 2 - np.log(len(x)) / (2 * len(x))
    assert_close(result.tau, fit.tau * chi / np.mean(u**2 * inside))


def test_influence_on_a_batch_of_regressions():
    X, y = data(batch=(3,), n=30)
    fit, step = dh.huber_regression(X, y, tol=1e-13), 1e-7
    weights = 1 - step + 30 * step * (np.arange(30) == 4)
    moved = dh.huber_regression(X, y, counts=weights, z=fit.z, tol=1e-13)
    result = dh.influence(fit, X, y)
    assert_close(
        np.c_[result.estimate[:, 4], result.tau[:, 4]], (values(moved) - values(fit)) / step, 1e-3
    )
