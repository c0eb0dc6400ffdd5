import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import dahuber_jax as dh
from dahuber_jax import formula, plots

from .helpers import assert_close, assert_same_fit

MODEL = "np.log(y) ~ center(x) + C(g)"


@pytest.fixture
def frame(rng):
    columns = {"x": rng.normal(size=100), "g": rng.choice(list("ab"), 100)}
    columns |= {"w": rng.uniform(1, 3, 100), "firm": rng.choice(list("uvwxyz"), 100)}
    columns["y"] = np.exp(columns["x"] + (columns["g"] == "b") + rng.standard_t(3, 100))
    return pd.DataFrame(columns, index=rng.permutation(100) + 1000)


@pytest.fixture
def holes(frame):
    """Rows that must be left out, among them the only ones of two categories."""
    extra = frame.iloc[:3].assign(g=["c", "d", "a"], firm=[None, "u", "u"]).set_axis([1, 2, 3])
    extra.loc[1, "y"] = extra.loc[2, "w"] = extra.loc[3, "x"] = np.nan
    return pd.concat([frame.iloc[:50], extra, frame.iloc[50:]]).astype({"g": "category"})


def test_least_squares_matches_statsmodels(frame):
    text = "np.log(y) ~ 0 + x:C(g) + I(x**2)"
    fit, peer = (
        formula.huber_regression(text, frame, tau=np.inf),
        smf.ols(text, frame).fit(cov_type="HC3"),
    )
    assert_close(fit.predict(frame), peer.predict(frame))
    table = dh.inference(fit, frame).to_frame()
    assert_close(table.stderr[peer.bse.index], peer.bse)


def test_missing_rows_stay_paired_with_their_weights_and_clusters(frame, holes):
    X = np.c_[frame.x - frame.x.mean(), frame.g == "b"]
    y, weights = np.log(frame.y.to_numpy()), frame.w.to_numpy()
    plain = dh.huber_regression(X, y, weights=weights)
    expected = dh.inference(plain, X, y, weights=weights, cluster=frame.firm.to_numpy())

    fit = formula.huber_regression(MODEL, holes, weights="w")
    assert_same_fit(fit, plain)
    assert_close(dh.inference(fit, holes, cluster="firm"), expected)
    shuffled = holes.sample(frac=1, random_state=0)
    fit = formula.huber_regression(MODEL, holes, weights=shuffled.w)
    assert_close(dh.inference(fit, holes, weights=shuffled.w, cluster=shuffled.firm), expected)
    with pytest.raises(ValueError, match="not the data that was fitted"):
        dh.inference(fit, frame, weights=np.ones(100))


def test_new_rows_use_the_fitted_categories_and_constants(frame):
    def doubled(x):
        return 2 * x

    fit = formula.huber_regression("y ~ doubled(center(x)) + g", pl.from_pandas(frame))
    new = pd.DataFrame({"g": ["b", "b"], "x": [frame.x.mean(), np.nan]}, index=["p", "q"])
    np.testing.assert_allclose(fit.predict(new), [fit.intercept + fit.coef[1], np.nan])
    table = dh.inference(fit, frame, at=new).to_frame()
    np.testing.assert_allclose(table.estimate[["p", "q"]], fit.predict(new))
    assert table.stderr.isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="category that the fit has not"):
        fit.predict({"g": ["z"], "x": [0.0]})


def test_the_fit_is_a_pytree_that_pickles(frame):
    fit = formula.huber_regression(MODEL, frame)
    copy = jax.tree.map(np.copy, pickle.loads(pickle.dumps(fit)))
    assert_close(copy.predict(frame), fit.predict(frame))
    assert dh.summary(copy, frame).to_frame().index.tolist() == [
        "intercept",
        "center(x)",
        "C(g)[T.b]",
    ]
    assert dh.joint_test(copy, frame, "C(g)").pvalue == pytest.approx(
        dh.inference(fit, frame).pvalue[2], 1e-4
    )
    assert plots.residuals(copy, frame).get_xlabel() == "fitted value"


def test_a_lasso_takes_a_formula(frame):
    fit = formula.huber_lasso("np.log(y) ~ .", frame[["y", "x", "w"]], 0.5)
    assert_same_fit(fit, dh.huber_lasso(frame[["x", "w"]], np.log(frame.y), 0.5))
    assert dh.summary(fit, frame).names == ("intercept", "x")


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("x + g", {}, "form 'y ~ x'"),
        ("y ~ x | g", {}, "form 'y ~ x'"),
        ("y ~ 1", {}, "huber_mean"),
        ("g ~ x", {}, "one column of numbers"),
        ("y ~ absent", {}, "absent"),
        ("y ~ x +* (", {}, "formula"),
        ("y ~ x", {"weights": "absent"}, "column 'absent'"),
        ("y ~ x", {"fit_intercept": False}, "fit_intercept"),
    ],
)
def test_misuse_is_named(frame, text, options, cause):
    with pytest.raises(ValueError, match=cause):
        formula.huber_regression(text, frame, **options)
