import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dahuber_jax as dh
from dahuber_jax.sklearn import DAHuberCovariance, DAHuberLasso, DAHuberLassoCV, DAHuberRegressor

from .helpers import assert_close, compilations, data


@pytest.mark.filterwarnings("ignore::dahuber_jax.FitWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        DAHuberLasso(),
        DAHuberCovariance(),
        *(
            pytest.param(e, marks=pytest.mark.exhaustive)
            for e in (DAHuberRegressor(), DAHuberLassoCV())
        ),
    ],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator):
    too_wide = {"check_sample_weight_equivalence_on_dense_data": "it has more columns than rows"}
    expected = too_wide if isinstance(estimator, DAHuberRegressor) else {}
    check_estimator(estimator, expected_failed_checks=expected, on_skip=None)


def test_the_wrappers_equal_the_functions(rng):
    X, y = data()
    weights = rng.integers(3, size=100)
    repeated = dh.huber_regression(np.repeat(X, weights, 0), np.repeat(y, weights))
    assert_close(DAHuberRegressor().fit(X, y, weights).predict(X), repeated.predict(X))
    assert_close(DAHuberLasso().fit(X, y).predict(X), dh.huber_lasso(X, y).predict(X))
    assert_close(DAHuberLassoCV().fit(X, y).predict(X), dh.huber_lasso_cv(X, y).predict(X))
    assert_close(DAHuberCovariance().fit(X).covariance_, dh.huber_cov(X).cov)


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
