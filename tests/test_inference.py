import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm

import dahuber_jax as dh
from benchmarks.coverage import coverage, fitted_inference, wage_surveys

from .helpers import assert_close, data, shared_file, silence


def least_squares(X, y, **options):
    return dh.inference(dh.huber_regression(X, y, tau=np.inf, **options), X, y, **options)


def textbook_interval(design, y, j):
    """Bell and McCaffrey's degrees of freedom, and the union of Student's and Hall's intervals."""
    pulls = np.linalg.pinv(design)
    residual_maker = np.eye(len(y)) - design @ pulls
    scaled = pulls[j] / np.sqrt(np.diag(residual_maker))
    eigenvalues = np.linalg.eigvalsh(scaled[:, None] * residual_maker * scaled)
    df = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    terms, q = scaled * (residual_maker @ y), scipy.stats.t(df).ppf(0.975)
    stderr = np.linalg.norm(terms)
    most = max(abs(np.sum(pulls[j] ** 3)) / np.sum(abs(pulls[j]) ** 3), 0.25)
    g = np.clip(np.sum(terms**3) / stderr**3, -most, most)

    def root(x):
        return scipy.optimize.brentq(
            lambda t: t + g * t**2 / 3 + g**2 * t**3 / 27 + g / 6 - x, -99, 99
        )

    return df, pulls[j] @ y - stderr * max(q, root(q)), pulls[j] @ y - stderr * min(-q, root(-q))


def test_least_squares_gives_the_textbook_results(rng):
    X, y = data()
    design, weights = sm.add_constant(X + 50), rng.lognormal(size=100)
    result = least_squares(X + 50, y)
    assert_close(result.cov, sm.OLS(y, design).fit(cov_type="HC3").cov_params(), 1e-8)
    assert_close(np.diag(result.cov), result.stderr**2, 1e-12)
    expected = [textbook_interval(design, y, j) for j in range(3)]
    assert_close(np.c_[result.df, result.lower, result.upper], expected)
    weighted = sm.WLS(y, design, weights).fit(cov_type="HC3")
    assert_close(least_squares(X + 50, y, weights=1e3 * weights).cov, weighted.cov_params(), 1e-7)


def test_the_result_is_still_a_tuple_of_five():
    X, y = data()
    result = pickle.loads(pickle.dumps(least_squares(X, y)))
    estimate, _, _, upper, _ = result
    assert estimate is result.estimate
    assert upper is result[3]
    assert jax.tree.map(lambda leaf: leaf[1:], result).df.shape == (2,)


def test_one_wild_row_does_not_hide_a_plain_slope():
    X, y = data()  # One residual is −15, and the slope is 9 standard errors from 0.
    assert fitted_inference(X, y).lower[1] > 0.5


def test_a_skewed_mean_is_covered(rng):
    x = rng.lognormal(0, 1.5, (4000, 100)) - np.exp(1.125)
    result = dh.inference(dh.huber_mean(x, axis=1), x, axis=1)
    assert coverage(result.lower, result.upper) > 91.5  # The t interval covers 85%.
    assert np.array_equal((result.lower < 0) & (result.upper > 0), result.pvalue > 0.05)
    assert_close(result.df, 99, 0.01)


@pytest.mark.exhaustive
def test_survey_weights_are_covered(rng):
    _, y, weights, (_, wages) = wage_surveys(rng, 1000)
    result = dh.inference(dh.huber_mean(y, axis=1, weights=weights), y, axis=1, weights=weights)
    assert 92.5 < coverage(result.lower, result.upper, wages.mean()) < 96.5


@pytest.mark.exhaustive
def test_small_groups_and_wide_designs_keep_their_size(rng):
    y = rng.normal(size=(20_000, 64))
    ours = fitted_inference(np.arange(64) < 8, y).pvalue[:, 1]
    welch = scipy.stats.ttest_ind(y[:, :8], y[:, 8:], axis=1, equal_var=False).pvalue
    assert 0 < np.mean(ours < 0.001) <= np.mean(welch < 0.001)
    X, y = rng.normal(size=(500, 50, 20)), rng.normal(size=(500, 50))
    assert 0.03 < np.mean(fitted_inference(X, y).pvalue < 0.05) < 0.06


@pytest.mark.parametrize(
    ("method", "options", "count"),
    [("two_step", {}, 1000), ("one_step", {"method": "bootstrap", "n_boot": 99}, 150)],
)
@pytest.mark.exhaustive
def test_rows_of_leverage_1_borrow_the_typical_noise(rng, method, options, count):
    X, y = np.c_[rng.normal(size=(100, 2)), np.eye(100, 3)], rng.standard_t(2, (count, 100))
    result = dh.inference(dh.huber_regression(X, y, method=method), X, y, **options)
    assert 0.02 < np.mean(result.pvalue[:, 3:] < 0.05) < 0.07


@pytest.mark.parametrize(
    ("degree", "dtype", "tol"),
    [(2, np.float32, 0.01), pytest.param(4, np.float64, 1e-4, marks=pytest.mark.exhaustive)],
)
def test_a_polynomial_in_years_has_the_errors_of_the_centred_one(rng, degree, dtype, tol):
    years, y = np.arange(1990.0, 2020), rng.normal(size=30)
    powers = np.arange(1, degree + 1)
    raw = fitted_inference((years[:, None] ** powers).astype(dtype), y.astype(dtype))
    centered = fitted_inference((years[:, None] - 2005) ** powers, y)
    assert np.isfinite(raw.stderr).all()
    assert raw.stderr[-1] == pytest.approx(centered.stderr[-1], rel=tol)


@pytest.mark.exhaustive
def test_filip_has_the_errors_of_the_centred_polynomial():
    y, x = np.array(json.loads(shared_file("nist.json").read_text())["filip"]["rows"]).T
    raw, centered = (least_squares(v[:, None] ** np.arange(1, 11), y) for v in (x, x - x.mean()))
    assert np.isfinite(raw.stderr).all()
    assert raw.stderr[-1] == pytest.approx(centered.stderr[-1], rel=1e-4)


@pytest.mark.parametrize(
    "method", ["one_step", pytest.param("two_step", marks=pytest.mark.exhaustive)]
)
def test_standard_errors_match_the_spread_of_the_estimates(rng, method):
    X = rng.normal(size=(100, 2)) + 1
    y = rng.standard_t(4, (2000, 100))
    result = dh.inference(dh.huber_regression(X, y, method=method), X, y)
    assert_close(result.stderr.mean(axis=0) / result.estimate.std(axis=0), 1, 0.08)
    assert_close(np.mean(result.pvalue > 0.05, axis=0), 0.955, 0.012)


def test_the_bootstrap_is_near_the_sandwich_and_agrees_with_its_pvalue():
    def bootstrap(X, y):
        return dh.inference(dh.huber_regression(X, y), X, y, method="bootstrap", n_boot=399)

    samples = [(X, y - X @ [1.7, -0.7]) for X, y in map(data, range(8))]
    results = [bootstrap(*sample) for sample in samples]
    ratios = [a.stderr / fitted_inference(*b).stderr for a, b in zip(results, samples, strict=True)]
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
    for result in results:
        assert_close(np.diag(result.cov), result.stderr**2)
        assert np.array_equal((result.lower > 0) | (result.upper < 0), result.pvalue < 0.05 - 1e-9)
    X, y = samples[0]
    wild = bootstrap(X, np.r_[1e12, y[1:]])
    assert np.max(wild.upper - wild.lower) < 20


def test_counts_missing_rows_offsets_and_wild_values(rng):
    X, y = data()
    rows = rng.integers(100, size=100)
    expected = dh.inference(dh.huber_regression(X[rows], y[rows]), X[rows], y[rows])
    weights = np.bincount(rows, minlength=100)
    late, holes = X + 1.7e9, np.where(weights == 0, np.nan, y)
    result = dh.inference(
        dh.huber_regression(late, holes, counts=weights), late, holes, counts=weights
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
        assert dh.inference(dh.huber_mean(tied, z=5), tied).upper > tied.mean()
    assert np.isinf(result.stderr).tolist() == [True, False, True]
    assert result.pvalue[2] == 1


def test_under_jit_in_float32_at_any_scale():
    X, y = data()
    traced, expected = jax.jit(fitted_inference), fitted_inference(X, y)
    for unit in (1, 1e20, 1e-25):
        result = traced(X * unit, y * unit)
        assert_close(np.array(result[:4]) / [unit, 1, 1], expected[:4], 1e-3)
        assert_close(result.df, expected.df, 1e-3)


@pytest.mark.exhaustive
def test_no_temporary_is_as_large_as_the_data():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4_000_000, 5), (4_000_000,)))
    fit = jax.tree.map(jax.numpy.asarray, dh.huber_regression(*data(d=5)))
    program = jax.jit(dh.inference).lower(fit, X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * X.size / 2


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


def test_in_a_large_batch_each_member_gets_its_own_result():
    X, y = data(batch=(64,))
    y[1, 0], X[3, :, 1] = np.nan, X[3, :, 0]
    X[5], X[7], y[9] = 1e200 * X[5], 1e-200 * X[7], y[9] + 1e12
    with silence():
        fit = dh.huber_regression(X, y)
    batch = dh.inference(fit, X, y)
    assert np.isnan(batch.stderr).any(axis=1).tolist() == [i == 1 for i in range(64)]
    for i in (0, 2, 3, 5, 7, 9):
        one = dh.inference(jax.tree.map(lambda leaf, i=i: leaf[i], fit), X[i], y[i])
        np.testing.assert_allclose(np.array(batch)[:, i], one, 1e-5)
