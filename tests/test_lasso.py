"""Penalties, paths and their selection. The shape is 60 × 200 wherever it can be."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import KFold

import dahuber_jax as dh
from benchmarks import certificate

from .helpers import assert_close, assert_same_fit, data, silence, values


def wide(seed=0, batch=()):
    X, y = data(seed, batch, n=60, d=200)
    return X, y + 3 * X[..., :3].sum(-1)


@pytest.mark.parametrize(
    ("penalty", "ridge", "least"), [(0.5, 0, 3), (1e-3, 0, 55), (1e-3, 3.0, 190)]
)
def test_any_support_size_with_free_and_barred_columns(penalty, ridge, least):
    X, y = wide()
    X[:, 10] = 7
    factor = np.r_[np.ones(198), 0, np.inf]
    fit = dh.huber_lasso(X, y, penalty, penalty_factor=factor, ridge=ridge)
    assert np.count_nonzero(fit.coef) >= least
    assert fit.coef[10] == fit.coef[199] == 0 != fit.coef[198]
    factor[199] = 1e100
    assert certificate.certified(fit, X, y, penalty_factor=factor, ridge=ridge).all()


def test_squared_error_without_standardising_is_the_elastic_net(rng):
    X, y = wide()
    X *= rng.uniform(0.5, 2, 200)
    fit = dh.huber_lasso(X, y, 0.3, ridge=0.1, tau=np.inf, standardize=False)
    peer = ElasticNet(alpha=0.4, l1_ratio=0.75, tol=1e-12, max_iter=100_000).fit(X, y)
    assert_close(values(fit)[:-1], np.r_[peer.intercept_, peer.coef_])


@pytest.mark.parametrize("method", ["one_step", "two_step"])
@pytest.mark.exhaustive
def test_a_default_path_starts_where_the_first_slope_enters(rng, method):
    X, y = wide()
    options = {"method": method, "counts": rng.integers(1, 3, 60), "loss": "pseudo_huber_1"}
    path = dh.huber_lasso_path(X, y, **options)
    assert (np.diff(path.penalty) < 0).all()
    assert not path.coef[0].any()
    assert certificate.certified(path, X, y, options["counts"]).all()
    scores = options["counts"] * dh.pseudo_huber_1.score(y - path.first_intercept[0], path.tau[0])
    deviations = np.sqrt(np.cov(X.T, fweights=options["counts"], ddof=0).diagonal())
    assert_close(path.penalty[0], np.max(np.abs(scores @ X) / deviations) / options["counts"].sum())
    assert_close(path.predict(X)[20], path.at(20).predict(X))


def test_a_given_path_is_sorted_and_equals_single_fits():
    X, y = wide(batch=(2,))
    path = dh.huber_lasso_path(X, y, [0.1, 1.0, 0.4])
    assert path.coef.shape == (2, 3, 200)
    assert_close(values(path), values(dh.huber_lasso(X[:, None], y[:, None], [1.0, 0.4, 0.1])))


def test_cross_validation_scores_held_out_rows_at_one_tau():
    X, y = wide()
    splits = list(KFold(5).split(X))
    cv = dh.huber_lasso_cv(X, y, folds=splits)
    r = np.concatenate(
        [
            y[test] - dh.huber_lasso_path(X[train], y[train], cv.penalties).predict(X[test])
            for train, test in splits
        ],
        axis=1,
    )
    tau = dh.solve_tau(r, np.log(60 * 200), axis=1).min()
    assert_close(cv.scores, dh.huber(r, tau).mean(axis=1))
    assert cv.fit.penalty == cv.penalties[cv.scores.argmin()]
    assert certificate.certified(cv.fit, X, y).all()
    assert_close(dh.huber_lasso_cv(X, y, folds=np.arange(60) // 12).scores, cv.scores)


@pytest.mark.parametrize("rule", ["min", "1se"])
def test_one_wild_response_does_not_pick_the_empty_model(rule):
    X, y = wide()
    fits = [dh.huber_lasso_cv(X, np.r_[wild, y[1:]], rule=rule).fit for wild in (1e8, 1e15)]
    assert fits[0].coef[:3].all()
    assert_same_fit(*fits)
    assert fits[0].penalty >= dh.huber_lasso_cv(X, np.r_[1e8, y[1:]]).fit.penalty


@pytest.mark.exhaustive
def test_cross_validation_of_a_batch_with_a_failure():
    X, y = wide(batch=(3,))
    y[1, 0] = np.nan
    with pytest.warns(dh.FitWarning, match="1 of 3") as caught:
        cv = dh.huber_lasso_cv(X, y)
    assert len(caught) == 1
    assert cv.converged.tolist() == [True, False, True]
    assert_close(values(cv.fit)[2], values(dh.huber_lasso_cv(X[2], y[2]).fit))
    assert not np.allclose(cv.scores[2], dh.huber_lasso_cv(X[2], y[2], seed=1).scores)


def test_the_automatic_penalty_is_near_the_best_and_free_of_units():
    X, y = wide(batch=(20,))
    truth = np.r_[5, 2, 3, np.zeros(197)]
    fit = dh.huber_lasso(X, y)
    best = np.linalg.norm(dh.huber_lasso_path(X, y).coef - truth, axis=-1).min(axis=1)
    assert np.linalg.norm(fit.coef - truth, axis=-1).mean() < 1.35 * best.mean()
    assert certificate.certified(fit, X, y).all()
    assert_close(1e6 * dh.huber_lasso(X * 50, 1e-6 * y + 1).penalty, fit.penalty)


@pytest.mark.exhaustive
def test_the_automatic_penalty_with_no_signal_or_no_noise(rng):
    X = wide(batch=(20,))[0]
    fit = dh.huber_lasso(X, rng.standard_t(2, (20, 60)))
    assert np.count_nonzero(fit.coef) < 20
    many = dh.huber_lasso(wide(batch=(500,))[0], rng.standard_t(2, (500, 60)))
    assert np.count_nonzero(many.coef) < 250
    assert_close(dh.huber_lasso(X, 3 * X[..., 0]).coef[:, 0], 3, 1e-4)
    with silence():
        assert not dh.huber_lasso(X, np.ones((20, 60))).coef.any()


@pytest.mark.exhaustive
def test_float32_keeps_tau_when_a_wild_value_is_fitted_exactly():
    X, y = (np.float32(a) for a in wide())
    y[0] = 1e9
    narrow, full = (dh.huber_lasso(X.astype(t), y.astype(t), 1e-3) for t in (np.float32, float))
    assert narrow.tau.dtype == np.float32
    assert_same_fit(narrow, full, 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_saturated_float32_fit_has_the_right_gradient_or_says_not(transform):
    X, y = data(n=300, d=500)

    def held_out_loss(penalty, X, y):
        fit = dh.huber_lasso(X[:200], y[:200], penalty)
        return ((fit.predict(X[200:]) - y[200:]) ** 2).mean(), fit

    step = 1e-7
    expected = (
        (held_out_loss(1e-3 + step, X, y)[0] - held_out_loss(1e-3 - step, X, y)[0]) / 2 / step
    )
    gradient, fit = transform(jax.grad(held_out_loss, has_aux=True))(1e-3, *map(np.float32, (X, y)))
    assert fit.converged or transform is jax.jit
    if fit.converged:
        assert np.count_nonzero(fit.coef) < 200
        assert gradient == pytest.approx(expected, rel=0.05)


def test_a_large_x_is_not_copied():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(500, 20_000), (500,)])
    program = jax.jit(lambda X, y: dh.huber_lasso(X, y, 0.1).coef).lower(X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.75 * 4 * 500 * 20_000
