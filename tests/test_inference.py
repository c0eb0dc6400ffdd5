import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import dahuber_jax as dh
from benchmarks.coverage import classical_interval

from .helpers import assert_close, data, silence


def test_least_squares_gives_the_hc3_interval():
    X, y = data()
    result = dh.inference(dh.huber_regression(X + 50, y, tau=np.inf), X + 50, y)
    assert_close([result.lower, result.upper], classical_interval(X + 50, y), 1e-3)
    expected = 2 * scipy.stats.t(97).sf(np.abs(result.estimate) / result.stderr)
    assert_close(result.pvalue, expected, 1e-3)


def test_a_skewed_mean_is_covered_like_the_t_interval(rng):
    x = rng.lognormal(0, 1.5, (4000, 100)) - np.exp(1.125)
    result = dh.inference(dh.huber_mean(x, axis=1), x, axis=1)
    covered = (result.lower < 0) & (result.upper > 0)
    assert covered.mean() > np.mean(scipy.stats.ttest_1samp(x, 0, axis=1).pvalue > 0.05) - 0.02
    assert np.mean(np.abs(result.estimate) < 1.98 * result.stderr) < 0.8
    assert np.array_equal(covered, result.pvalue > 0.05)


@pytest.mark.parametrize("method", ["one_step", "two_step"])
def test_standard_errors_match_the_spread_of_the_estimates(rng, method):
    X = rng.normal(size=(100, 2)) + 1
    y = rng.standard_t(4, (2000, 100))
    result = dh.inference(dh.huber_regression(X, y, method=method), X, y)
    assert_close(result.stderr.mean(axis=0) / result.estimate.std(axis=0), 1, 0.08)
    assert_close(np.mean(result.pvalue > 0.05, axis=0), 0.955, 0.012)


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_the_bootstrap_is_near_the_sandwich_and_agrees_with_its_pvalue(level):
    X, y = data(batch=(8,))
    y = y - X @ [1.8, -1]
    fit = dh.huber_regression(X, y)
    result = dh.inference(fit, X, y, method="bootstrap", n_boot=399, level=level)
    assert np.median(result.stderr / dh.inference(fit, X, y).stderr) == pytest.approx(1, abs=0.15)
    assert np.array_equal((result.lower > 0) | (result.upper < 0), result.pvalue < 1 - level - 1e-9)


def test_weights_missing_rows_offsets_and_wild_values(rng):
    X, y = data()
    rows = rng.integers(100, size=100)
    expected = dh.inference(dh.huber_regression(X[rows], y[rows]), X[rows], y[rows])
    weights = np.bincount(rows, minlength=100)
    late, holes = X + 1.7e9, np.where(weights == 0, np.nan, y)
    result = dh.inference(
        dh.huber_regression(late, holes, counts=weights), late, holes, weights=weights
    )
    assert_close(np.array(result)[:, 1:], np.array(expected)[:, 1:])
    wild = [np.r_[value, y[1:]] for value in (1e8, 1e15)]
    assert_close(*(dh.inference(dh.huber_regression(X, y), X, y) for y in wild))


def test_degenerate_fits_claim_no_false_precision():
    X, y = data()
    X[:, 1] = 1
    tied = np.r_[np.zeros(97), 1, 2, 3]
    with silence():
        result = dh.inference(dh.huber_regression(X, y), X, y)
        assert dh.inference(dh.huber_mean(tied), tied).upper > tied.mean()
    assert np.isinf(result.stderr).tolist() == [True, False, True]
    assert result.pvalue[2] == 1


def test_under_jit_in_float32():
    y = data()[1]
    result = jax.jit(lambda y: dh.inference(dh.huber_mean(y), y))(y)
    assert_close(result, dh.inference(dh.huber_mean(y), y), 1e-3)


def test_misuse_is_named():
    X, y = data()
    with pytest.raises(ValueError, match="shrunk"):
        dh.inference(dh.huber_lasso(X, y, 0.05), X, y)
    with pytest.raises(ValueError, match="X and y"):
        dh.inference(dh.huber_regression(X, y), X)
    with pytest.raises(ValueError, match="axis"):
        dh.inference(dh.huber_mean(X, axis=0), X)
    with pytest.raises(ValueError, match="level"):
        dh.inference(dh.huber_mean(y), y, level=95)


def test_summary_shows_names_as_text():
    X, y = data()
    frame = pd.DataFrame(X, columns=["<script>", "age"])
    fit = dh.huber_regression(frame, y)
    table = dh.summary(fit, frame, y)
    assert "<script>" not in table._repr_html_()
    assert "&lt;script&gt;" in table._repr_html_()
    assert f"{fit.coef[1]:.4g}" in str(table).splitlines()[-1]
    assert table.facts["clipped rows"] == f"{np.mean(np.abs(y - fit.predict(X)) > fit.tau):.1%}"
    sparse = dh.summary(dh.huber_lasso(frame, y, 1.2), frame, y)
    assert [row[0] for row in sparse.rows] == ["intercept", "<script>"]
