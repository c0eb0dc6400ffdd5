"""Walks on tall data run on a few hundred rows that have the same equations. It is 6,000 × 6."""

import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks import certificate
from dahuber_jax._estimators import lasso
from dahuber_jax._model.problem import Problem, Settings
from dahuber_jax._solvers.condensed import condensed

from .helpers import assert_close, assert_same_fit

N, D = 6000, 6


def tall(rng, df=2):
    """A timestamp, a constant, a dummy of three rows and a repeated column are among X."""
    X = rng.normal(size=(N, D))
    X[:, 2], X[:, 3], X[:, 4] = 0.1, np.arange(N) < 3, X[:, 0]
    y = X @ [2, -1, 0, 30, 0, 0.01] + rng.standard_t(df, N)
    X[:, 1] += 1.7e9
    return X, y


def short_form(X, y, counts=None):
    return condensed(Problem(y, X, counts), Settings(kind="l1"))


@pytest.mark.parametrize("df", [1, 2, 30])
def test_a_path_solves_the_equations_of_all_the_rows(rng, df):
    X, y = tall(rng, df)
    y[5:8], counts = [1e15, 1e8, -1e4], rng.integers(3, size=N) + (np.arange(N) < 8)
    X[counts == 0] = np.nan
    assert len(short_form(X, y, counts).problem.y) < N / 4
    path = dh.huber_lasso_path(X, y, counts=counts)
    assert certificate.certified(path, np.nan_to_num(X), y, counts).all()
    assert_close(path.z, np.log(counts.sum() * (D - 1)))
    assert not path.coef[:, 2].any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["l1", "mcp"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_choice_is_that_on_all_the_rows(rng, monkeypatch, kind, fit_intercept):
    X = rng.normal(1, size=(3, N, D))
    y = X @ [2, -1, 0.1, 0, 0, 0] + rng.standard_t(2, (3, N))
    options = {"kind": kind, "fit_intercept": fit_intercept}
    fit, cv = dh.huber_lasso(X, y, **options), dh.huber_lasso_cv(X[0], y[0], **options)
    monkeypatch.setattr(lasso, "condensed", lambda *_: None)
    assert_same_fit(fit, dh.huber_lasso(X, y, **options))
    assert_close(cv.scores, dh.huber_lasso_cv(X[0], y[0], **options).scores)


@pytest.mark.exhaustive
def test_float32_jax_arrays_come_back_as_such(rng):
    X = np.float32(rng.normal(2000, 5, (N, D)))
    y = np.float32(X[:, 0] + rng.standard_t(2, N))
    fit = dh.huber_lasso(jnp.asarray(X), jnp.asarray(y))
    assert isinstance(fit.coef, jnp.ndarray)
    assert fit.coef.dtype == np.float32
    assert certificate.certified(fit, X, y).all()


def test_exact_fits_rare_events_and_missing_values_keep_their_rows(rng):
    X, y = tall(rng)
    assert short_form(X, y) is not None
    events = np.where(np.arange(N) % 200 == 0, rng.lognormal(0, 3, N), 0)
    for other in (np.r_[1e4, 3 * X[1:, 0]], events, np.ones(N), np.r_[np.nan, y[1:]]):
        assert short_form(X, other) is None
