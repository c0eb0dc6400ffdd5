import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dahuber_jax as dh
from dahuber_jax.sklearn import DAHuberCovariance, DAHuberLasso, DAHuberLassoCV, DAHuberRegressor

from .helpers import assert_close, compilations, data

X, Y = data(d=4)
FRAME = pd.DataFrame(X, columns=list("abcd"))


@pytest.mark.filterwarnings("ignore::dahuber_jax.FitWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        DAHuberRegressor(),
        DAHuberCovariance(),
        DAHuberCovariance(weight_type="counts"),
        pytest.param(DAHuberLasso(weight_type="counts"), marks=pytest.mark.exhaustive),
        pytest.param(DAHuberLassoCV(), marks=pytest.mark.exhaustive),
    ],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator):
    reason = "relative weights do not repeat rows" if estimator.weight_type == "relative" else None
    if isinstance(estimator, DAHuberRegressor):
        reason = "its data has more columns than rows"
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    expected = dict.fromkeys(checks, reason) if reason else {}
    check_estimator(estimator, expected_failed_checks=expected, on_skip=None)


@pytest.mark.parametrize("keyword", [None, "weights", "counts"])
def test_the_wrappers_equal_the_functions(rng, keyword):
    weights = keyword and rng.integers(3, size=100)
    given = {keyword: weights} if keyword else {}
    kind = {"weight_type": "counts"} if keyword == "counts" else {}
    fitted = DAHuberRegressor(**kind).fit(X, Y, weights)
    assert_close(fitted.predict(X), dh.huber_regression(X, Y, **given).predict(X))
    fitted = DAHuberCovariance(shrinkage="auto", **kind).fit(X, sample_weight=weights)
    assert np.array_equal(fitted.covariance_, dh.huber_cov(X, shrinkage="auto", **given).cov)


def test_cross_validation_chooses_as_the_function_does():
    for seed in range(20):
        X, y = data(seed, d=4)
        assert DAHuberLassoCV().fit(X, y).penalty_ == dh.huber_lasso_cv(X, y).fit.penalty


def test_labels_pair_as_in_the_functions(rng):
    weights, factors = rng.random(100), pd.Series({"d": 0, "c": 1, "b": 50, "a": 2})
    backward = pd.Series(Y)[::-1], pd.Series(weights)[::-1]
    fitted = DAHuberLasso(0.1, penalty_factor=factors).fit(FRAME, *backward)
    plain = dh.huber_lasso(X, Y, 0.1, penalty_factor=[2, 50, 1, 0], weights=weights)
    assert np.array_equal(fitted.coef_, plain.coef)
    assert fitted.result_.feature_names == tuple("abcd")
    assert_close(
        fitted.score(FRAME, *backward), r2_score(Y, plain.predict(X), sample_weight=weights)
    )
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(pl.from_pandas(FRAME).select(*"dcba"))
    numbered = DAHuberRegressor().fit(pd.DataFrame(X), Y)
    assert_close(numbered.predict(pd.DataFrame(X).iloc[:, ::-1]), numbered.predict(X))


def test_masked_rows_are_omitted():
    holes = np.ma.masked_invalid(np.r_[np.nan, Y[1:]])
    fitted, expected = DAHuberRegressor().fit(X, holes), DAHuberRegressor().fit(X[1:], Y[1:])
    assert_close(fitted.coef_, expected.coef_)
    assert_close(fitted.score(X, holes), expected.score(X[1:], Y[1:]))


def test_folds_of_whole_groups(rng):
    groups = rng.choice(list("abcdefghij"), 100)
    expected = dh.huber_lasso_cv(X, Y, folds=list(GroupKFold().split(X, Y, groups))).scores
    for cv in (GroupKFold(), 5):
        fitted = DAHuberLassoCV(cv=cv).fit(FRAME, Y, groups=pd.Series(groups)[::-1])
        assert_close(fitted.scores_, expected)


def test_the_precision_ignores_units():
    scaled = X * [[1e8, 1, 1, 1e-8]]
    expected = DAHuberCovariance().fit(X).mahalanobis(X)
    for is_stored in (True, False):
        fitted = DAHuberCovariance(store_precision=is_stored).fit(scaled)
        assert_close(fitted.mahalanobis(scaled), expected)


def test_a_search_over_uneven_folds_compiles_once_and_pickles():
    X, y = data(n=203)
    frame = pd.DataFrame(X, columns=["a", "b"])
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), DAHuberRegressor())
    search = GridSearchCV(pipeline, {"dahuberregressor__z": [4.0, 20.0]}, cv=5)
    with compilations() as seen:
        search.fit(frame, y)
    assert len(seen) <= 2  # The folds, and the refit on all rows.
    restored = pickle.loads(pickle.dumps(search))
    assert restored.best_estimator_[-1].feature_names_in_.tolist() == ["a", "b"]
    assert np.array_equal(restored.predict(frame), search.predict(frame))
