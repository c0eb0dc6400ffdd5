"""Data on which robust estimators tend to go wrong in silence."""

import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks import certificate

from .helpers import (
    LINEAR,
    assert_close,
    assert_same_fit,
    data,
    design_of,
    each_estimator,
    each_linear,
    silence,
    values,
)

each_method = pytest.mark.parametrize("method", ["one_step", "two_step"])


def warns(status):
    return pytest.warns(dh.FitWarning, match=status.name)


@each_estimator
def test_offsets(estimator):
    X, y = data()
    moved = values(estimator(X + np.array([1.7e9, 0]), y + 1e9))
    assert_close(moved[1:], values(estimator(X, y))[1:])


@each_linear
def test_residuals_under_offsets(estimator):
    X, y = data()
    late = X + np.array([1.7e9, 0])
    assert_close(estimator(late, y + 1e9).predict(late) - 1e9, estimator(X, y).predict(X))


@each_estimator
@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_float32_range(estimator, scale):
    X, y = data(batch=(40,))
    fit = estimator(X, y)
    options = {"penalty": 0.05 * scale} if isinstance(fit, dh.LassoFit) else {}
    scaled = values(estimator(np.float32(X * scale), np.float32(y * scale), **options))
    scaled[:, [0, -1]] /= scale
    assert_close(scaled, values(fit), 2e-3)


@each_estimator
def test_one_wild_value(estimator):
    X, y = data()
    fits = [estimator(X, np.r_[wild, y[1:]]) for wild in (1e8, 1e15, 1e300)]
    for fit in fits:
        assert fit.status == dh.Status.CONVERGED
        assert_same_fit(fit, fits[0])


@each_estimator
def test_wild_values_on_the_rows_that_give_the_origin(estimator):
    X, y = data()
    fits = [estimator(X, np.r_[wild, y[1:-1], wild]) for wild in (1e6, 1e15)]
    assert_same_fit(*fits)


def test_tiny_samples():
    assert_close(values(dh.huber_mean([0, 1, 2, 3, 100])), [2.432423, 3.729693], 1e-6)
    assert dh.huber_mean([1, 2]).mean == 1.5
    with warns(dh.Status.ZERO_SCALE):
        assert dh.huber_mean([5]).mean == 5


def test_exact_hit():
    assert_close(values(dh.huber_mean([-1, 1] * 50)), [0, 4.659906], 1e-6)


@pytest.mark.parametrize(
    ("x", "mean"),
    [
        ([0] * 97 + [1, 2, 3], 0),
        ([1] + [0] * 97 + [2, 3], 0),
        ([0.1] * 100, 0.1),
        ([7] + [0.1] * 98 + [7], 0.1),
    ],
)
def test_ties(x, mean):
    with warns(dh.Status.ZERO_SCALE):
        fit = dh.huber_mean(x, z=np.log(100))
    assert (fit.mean, fit.tau, fit.status, fit.converged) == (mean, 0, dh.Status.ZERO_SCALE, True)
    assert fit.n_iter <= 5


def test_nearly_too_many_ties_keep_a_positive_tau():
    x = np.r_[np.zeros(2992), np.arange(1, 9)]  # Eight others, against z = 8.006.
    fit = dh.huber_mean(x, z=np.log(3000))
    assert fit.tau > 0
    assert certificate.certified(fit, None, x, z=np.log(3000)).all()


@each_linear
def test_constant_response(estimator):
    with warns(dh.Status.ZERO_SCALE):
        fit = estimator(data()[0], np.full(100, 0.7))
    assert values(fit).tolist() == [0.7, 0, 0, 0]
    assert fit.n_iter <= 5


@each_method
def test_exact_fit(method):
    x = np.arange(20)
    with warns(dh.Status.ZERO_SCALE):
        fit = dh.huber_regression(x, np.r_[3 + 2 * x[:-1], 1e4], method=method)
    assert_close(values(fit), [3, 2, 0], 1e-11)


def test_clusters(rng):
    x = np.repeat([1, 5, 9], [55, 28, 17]) + 0.1 * rng.normal(size=100)
    assert certificate.certified(dh.huber_mean(x), None, x).all()
    x = rng.lognormal(0, 1.5, (300, 25))
    assert certificate.certified(dh.huber_mean(x, axis=1), None, x).all()


def test_mostly_zero(rng):
    x = rng.normal(size=5000)
    y = 5 * x * (rng.random(5000) < 0.2)
    assert dh.huber_regression(x, y).coef == pytest.approx(1, abs=0.15)
    with warns(dh.Status.ZERO_SCALE):
        assert dh.huber_regression(x, y, method="two_step").coef == 0


@each_method
def test_dependent_columns(rng, method):
    X, y = data()
    dummies = rng.integers(3, size=(100, 1)) == np.arange(3)
    extra = np.c_[X[:, 0], np.ones(100), np.zeros(100), X @ [0.3, 0.7] + 1000]
    full, reduced = np.c_[X, extra, dummies], np.c_[X, dummies[:, 1:]]
    with warns(dh.Status.RANK_DEFICIENT):
        fit = dh.huber_regression(full, y, method=method)
    assert_close(fit.predict(full), dh.huber_regression(reduced, y, method=method).predict(reduced))
    assert fit.coef[3] == fit.coef[4] == 0


@each_method
def test_nearly_dependent_columns(rng, method):
    x, y = rng.uniform(1, 2, 100), data()[1]
    powers = x[:, None] ** np.arange(1, 10)
    twins = x[:, None] + 4e-4 * rng.normal(size=(100, 9))
    for X in (powers, twins):
        Q = np.linalg.qr(X - X.mean(0))[0]
        fitted = [dh.huber_regression(A, y, method=method).predict(A) for A in (X, Q)]
        assert_close(*fitted, 1e-4)


@pytest.mark.parametrize(("n", "d"), [(20, 9), (30, 15), (100, 60)])
def test_few_rows(rng, n, d):
    X, y = rng.normal(size=(100, n, d)), rng.normal(size=(100, n))
    fit = dh.huber_regression(X, y)
    ones = np.ones((100, n, 1))
    least_squares = (np.linalg.pinv(np.concatenate([X, ones], -1)) @ y[..., None])[:, :-1, 0]
    assert (fit.tau > 0).all()
    assert (
        np.linalg.norm(fit.coef, axis=1).mean()
        < 1.08 * np.linalg.norm(least_squares, axis=1).mean()
    )


@each_method
def test_a_fit_that_is_not_unique(method):
    X, y = data(d=4)
    X = np.c_[X, np.arange(100)[:, None] // 2 == np.arange(5)]
    y[:10] += np.resize([100, -100], 10)
    fit = dh.huber_regression(X, y, method=method, z=20)
    assert certificate.certified(fit, X, y, z=20).all()
    assert np.array_equal(fit.coef, dh.huber_regression(X, y, method=method, z=20).coef)


@pytest.mark.parametrize("name", ["one_step", "two_step", "lasso"])
def test_rare_dummies_in_float32(rng, name):
    X = np.c_[rng.random((10_000, 4)) < 0.02, np.arange(10_000) == 17]
    y = X @ [1, 2, 3, 4, 1e6] + rng.standard_t(2, 10_000)
    X, y = np.float32(X), np.float32(y)
    options = {"penalty": 1e-3} if name == "lasso" else {}
    narrow, wide = (LINEAR[name](X.astype(t), y.astype(t), **options) for t in (np.float32, float))
    assert_same_fit(narrow, wide, 5e-3)


@each_estimator
def test_hard_rows_of_a_batch_fail_or_succeed_alone(estimator):
    X, y = data(batch=(40,))
    clean = estimator(X, y)
    y[0, 3], y[1, 3], y[2], y[3, 0] = np.nan, np.inf, 1.0, 1e15
    X[4, 5, 0], y[5, :97] = np.nan, 0
    with pytest.warns(dh.FitWarning, match="[23] of 40 fits ended as NONFINITE") as caught:
        fit = estimator(X, y)
    failed = [0, 1] if isinstance(fit, dh.MeanFit) else [0, 1, 4]
    assert len(caught) == 1
    assert caught[0].filename.endswith(("test_hard_inputs.py", "helpers.py"))
    assert np.flatnonzero(fit.status == dh.Status.NONFINITE).tolist() == failed
    assert np.isnan(values(fit)[failed]).all()
    assert np.array_equal(values(fit)[6:], values(clean)[6:])
    for row in (2, 3, 5):
        with silence():
            alone = estimator(X[row], y[row])
        assert alone.status == fit.status[row]
        assert_close(values(fit)[row], values(alone))


@each_estimator
def test_out_of_iterations(estimator):
    X, y = data()
    y[:3] = 50, 500, 5000
    with warns(dh.Status.MAX_ITER) as caught:
        fit = estimator(X, y, max_iter=1)
    assert (len(caught), fit.status, fit.converged) == (1, dh.Status.MAX_ITER, False)
    assert np.isfinite(values(fit)).all()
    assert not certificate.certified(fit, design_of(fit, X), y).any()


def test_an_exact_fit_of_one_event_has_zero_scale():
    X, y = np.zeros((8, 2)), np.zeros(8)
    X[1, 0], X[:, 1], X[5, 1], y[5] = 1.05e9, 0.34794, 0.35142, 398.0867
    with warns(dh.Status.ZERO_SCALE):
        fit = dh.huber_regression(X, y, method="two_step", loss="pseudo_huber_1")
    assert certificate.certified(fit, X, y).all()


def test_infinite_tau_is_least_squares():
    X, y = data()
    expected = np.linalg.lstsq(np.c_[np.ones(100), X], y)[0]
    assert_close(values(dh.huber_regression(X, y, tau=np.inf))[:-1], expected, 1e-10)
    assert_close(dh.huber_mean(y, tau=np.inf).mean, y.mean(), 1e-12)


def test_zero_penalty_is_the_regression():
    X, y = data()
    expected = dh.huber_regression(X, y, z=np.log(200))
    assert_same_fit(dh.huber_lasso(X, y, 0), expected)
    assert_same_fit(dh.huber_lasso(X, y, 1e-12), expected)


def test_a_collapse_follows_a_nearly_flat_ridge_to_its_end():
    X = np.array([[-0.69029954], [-4.66174565], [-0.69035354]])
    y, weights = np.array([0, 46.25063097, 0]), np.array([1.0, 3, 1])
    with silence():
        fit = dh.huber_regression(X, y, counts=weights, method="two_step")
    assert fit.status == dh.Status.ZERO_SCALE
    assert certificate.certified(fit, X, y, weights).all()
