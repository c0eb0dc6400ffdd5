"""Expectiles, quantiles and expected shortfall."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dahuber_jax as dh
from benchmarks import certificate, stress, tails
from dahuber_jax import formula

from .helpers import assert_close, assert_same_fit, compilations, data, silence, values
from .test_pickles import private_paths

X, Y = data()
LEVELS = np.array([0.1, 0.3, 0.5])
COUNTS = np.random.default_rng(1).poisson(1.5, len(Y))
each_tail = pytest.mark.parametrize("estimator", tails.ESTIMATORS.values(), ids=tails.ESTIMATORS)
exhaustive = pytest.mark.exhaustive


def pick(fit, index):
    return jax.tree.map(lambda leaf: leaf[index], fit)


@each_tail
def test_the_equations_hold_in_any_units(estimator):
    fit = estimator(X, Y, 0.2)
    assert fit.status == dh.Status.CONVERGED and certificate.certified(fit, X, Y).all()
    moved = estimator(1e8 * X + 1.7e9, 1e-12 * (Y + 1e3), 0.2)
    assert_close(1e20 * moved.coef, fit.coef)
    assert_close(1e12 * moved.predict(1e8 * X + 1.7e9) - 1e3, fit.predict(X))
    assert_close(1e12 * moved.tau, fit.tau)


def test_the_middle_expectile_is_the_mean():
    for n in (100, 12):  # At 12 rows, a quarter of the tail's would be a smaller z.
        assert_same_fit(
            dh.expectile_regression(X[:n], Y[:n], 0.5), dh.huber_regression(X[:n], Y[:n])
        )
    assert_close(dh.expectile_regression(None, Y, 0.5).intercept, dh.huber_mean(Y).mean)


def test_an_expectile_that_clips_nothing_is_scipys():
    assert_close(
        dh.expectile_regression(None, Y, 0.9, tau=np.inf).intercept, stats.expectile(Y, 0.9)
    )


def test_a_shortfall_is_the_regression_of_its_surrogate():
    fit = dh.shortfall_regression(X, Y, 0.2)
    assert_same_fit(fit.quantile, dh.quantile_regression(X, Y, 0.2))
    q = fit.quantile.predict(X)
    assert fit.z == np.sum(q > Y) / 4 and fit.tail == "lower"
    assert_same_fit(fit, dh.huber_regression(X, q + np.minimum(Y - q, 0) / 0.2, z=fit.z))
    upper = dh.shortfall_regression(X, -Y, 0.8, tail="upper")
    assert_close(upper.estimates, -fit.estimates)


def test_quantile_slopes_are_near_the_exact_ones():
    from statsmodels.api import QuantReg, datasets

    engel = datasets.engel.load_pandas().data
    gaps = []
    for level in (0.1, 0.25, 0.5, 0.75, 0.9):
        exact = QuantReg(engel.foodexp, engel[["income"]].assign(one=1)).fit(level)
        slope = dh.quantile_regression(engel.income, engel.foodexp, level).coef[0]
        gaps.append(abs(slope - exact.params["income"]) / exact.bse["income"])
    assert np.mean(gaps) < 1 / 3


def test_ties_give_the_exact_quantile_without_a_warning():
    y = np.repeat([0.0, 1, 2, 3, 50], [55, 20, 15, 7, 3])
    fit = dh.quantile_regression(None, y, 0.82)
    assert (fit.intercept, fit.tau, fit.status) == (2, 0, dh.Status.ZERO_SCALE)
    result = dh.inference(fit, y)
    assert 0.1 < result.stderr < 1 and 1 < result.lower < 2 < result.upper < 3
    with pytest.raises(ValueError, match="not the data"):
        dh.inference(fit, y + 0.5)


@pytest.mark.parametrize("estimator", [dh.expectile_regression, dh.shortfall_regression])
def test_a_wild_value_in_the_tail_is_clipped(estimator):
    near, far = (estimator(X, np.r_[wild, Y[1:]], 0.3) for wild in (-1e8, -1e15))
    assert_same_fit(near, far)
    assert near.status == far.status == dh.Status.CONVERGED


@exhaustive
@each_tail
@pytest.mark.parametrize("n", [12_000, 45_000])  # In a kernel, and in slices.
def test_large_fits_are_certified_and_have_intervals(estimator, n):
    X, y = data(n=n, d=12)
    fit = estimator(X, y, 0.05)
    assert certificate.certified(fit, X, y).all()
    result = dh.inference(fit, X, y)
    assert np.all(abs(result.estimate[1:] - np.r_[2, -1, np.zeros(10)]) < 4 * result.stderr[1:])


@exhaustive
@each_tail
def test_an_exact_fit_is_found(estimator, rng):
    X = rng.uniform(0, 1.5, (20, 100, 2))
    with silence():
        fit = estimator(X, X[..., 0] - X[..., 1], 0.1)
    assert fit.converged.all()
    assert_close(fit.estimates, np.tile([0, 1, -1], (20, 1)), 1e-12)


@each_tail
def test_levels_batch_and_have_intervals(estimator):
    fit = estimator(X, Y, LEVELS)
    assert fit.tail_level.tolist() == LEVELS.tolist() and np.all(np.diff(fit.intercept) > 0)
    single = estimator(X, Y, LEVELS[1])
    assert_same_fit(pick(fit, 1), single)
    assert_close(dh.inference(fit, X, Y).upper[1], dh.inference(single, X, Y).upper, 1e-4)
    with pytest.raises(ValueError, match="not the data"):
        dh.inference(single, X, Y + X[:, 0] / 10)
    assert "regression at level 0.3" in dh.summary(single, X, Y).title


@each_tail
def test_a_level_with_too_few_rows_is_refused(estimator):
    with pytest.raises(ValueError, match=r"leaves 2 of the 100 rows.*at least 4.*0\.04 to 0\.96"):
        estimator(X, Y, [0.5, 0.98])
    with pytest.raises(ValueError, match="leaves 1 of the 10 rows"):
        estimator(None, Y, 0.1, weights=np.arange(100) < 10)
    for level in (0, 1, 95, np.nan, None):
        with pytest.raises(ValueError, match="between 0 and 1"):
            estimator(X, Y, level)
    with pytest.raises(ValueError, match="fit_intercept"):
        estimator(None, Y, 0.5, fit_intercept=False)
    assert estimator(X, Y, 0.04).converged


def test_a_band_wider_than_the_tail_is_refused():
    for options, reason in (({"z": 21}, "twice the number"), ({"tau": np.inf}, "finite")):
        with pytest.raises(ValueError, match=reason):
            dh.quantile_regression(X, Y, 0.1, **options)


def test_a_shortfall_over_most_of_the_rows_says_so():
    with pytest.warns(UserWarning, match="lower 90% of y"):
        dh.shortfall_regression(X, Y, 0.9)
    with pytest.raises(ValueError, match="`tail` must be"):
        dh.shortfall_regression(X, Y, 0.9, tail="right")


def test_formulas_and_pickles():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
    for name in tails.ESTIMATORS:
        fit = getattr(formula, f"{name}_regression")("y ~ a + b", frame, 0.2)
        plain = tails.ESTIMATORS[name](X, Y, 0.2)
        assert not private_paths([fit, plain])
        copy = pickle.loads(pickle.dumps(fit))
        assert_close(copy.predict(frame), plain.predict(X))
        assert_close(dh.summary(copy, frame).to_frame().stderr, dh.inference(plain, X, Y).stderr)
    assert_close(fit.quantile.predict(frame), plain.quantile.predict(X))
    alone, plain = (
        formula.quantile_regression("y ~ 1", frame, 0.2),
        dh.quantile_regression(None, Y[:, None], 0.2),
    )
    assert_close(alone.predict(frame), np.full(len(Y), plain.intercept))
    assert_close(dh.inference(alone, frame).upper, dh.inference(plain, Y).upper)


@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(dh.expectile_regression, marks=exhaustive),
        pytest.param(dh.quantile_regression, marks=exhaustive),
        dh.shortfall_regression,
    ],
)
def test_derivatives_are_the_finite_differences(estimator, x64):
    def fitted(X, y, level, weights):
        return values(estimator(X, y, level, weights=weights, tol=1e-12))

    rng = np.random.default_rng(0)
    point = (X, Y, np.float64(0.22), rng.uniform(0.5, 2, len(Y)))
    way = [rng.normal(size=np.shape(value)) for value in point]
    ends = [
        fitted(*(v + step * d for v, d in zip(point, way, strict=True))) for step in (1e-7, -1e-7)
    ]
    mixture = rng.normal(size=4)
    pulled = jax.grad(lambda point: fitted(*point) @ mixture)(jax.tree.map(jnp.asarray, point))
    slope = sum(np.sum(g * d) for g, d in zip(pulled, way, strict=True))
    assert_close(slope, (ends[0] - ends[1]) @ mixture / 2e-7, 1e-4)


@exhaustive
@each_tail
def test_a_traced_level_batches_in_float32_and_fails_alone(estimator):
    def first_slope(level):
        fit = estimator(X, Y, level)
        return fit.coef[0], (fit, dh.inference(fit, X, Y).stderr)

    levels = jnp.array([0.2, 0.01, 1.5])
    slopes, (fit, stderr) = jax.jit(jax.vmap(jax.grad(first_slope, has_aux=True)))(levels)
    plain = estimator(X, Y, 0.2)
    assert fit.status.tolist() == [0, 4, 4] and fit.coef.dtype == np.float32
    assert_same_fit(pick(fit, 0), plain, 2e-3)
    assert_close(stderr[0], dh.inference(plain, X, Y).stderr, 1e-2)
    assert np.isfinite(slopes).all() and slopes[0] != 0


@exhaustive
@each_tail
def test_counts_weights_missing_rows_and_groups(estimator):
    fit = functools.partial(estimator, level=0.2)
    counted, repeated = fit(X, Y, counts=COUNTS), (X.repeat(COUNTS, 0), Y.repeat(COUNTS))
    assert_same_fit(counted, fit(*repeated))
    weighted = fit(X, Y, weights=COUNTS)
    assert_same_fit(weighted, fit(X, Y, weights=1e6 * COUNTS))
    assert certificate.certified(weighted, X, Y, COUNTS).all()
    assert np.isfinite(dh.inference(weighted, X, Y, weights=COUNTS).upper).all()

    holed = np.r_[np.nan, Y[1:]]
    assert_same_fit(fit(X, holed, nan_policy="omit"), fit(X[1:], Y[1:]))
    with pytest.warns(dh.FitWarning, match="NONFINITE"):
        assert fit(X, np.stack([Y, holed])).status.tolist() == [0, 4]

    labels = np.repeat(["a", "b", "short"], [45, 45, 10])
    with pytest.warns(dh.FitWarning, match="too few rows"):
        grouped = fit(X, Y, groups=labels)
    assert grouped.status.tolist() == [0, 0, 4]
    assert_same_fit(pick(grouped, 1), fit(X[45:90], Y[45:90]))
    table = dh.summary(grouped, X, Y, groups=labels).to_frame()
    assert_close(table.stderr["b"], dh.inference(pick(grouped, 1), X[45:90], Y[45:90]).stderr, 1e-4)


@exhaustive
@each_tail
def test_one_sample_in_a_table_and_every_kind_of_inference(estimator):
    table = pd.DataFrame({"a": Y, "b": 2 * Y})
    both = estimator(None, table, 0.2)
    assert_close(both.intercept, estimator(None, Y, 0.2).intercept * np.array([1, 2]))
    stderr = dh.inference(both, table).stderr
    assert_close(stderr[1], 2 * stderr[0], 1e-4)

    fit = estimator(X, Y, 0.3)
    plain = dh.inference(fit, X, Y).stderr
    for options in ({"cluster": np.arange(100) // 2}, {"lags": 2}, {"method": "bootstrap"}):
        assert np.all(abs(np.log(dh.inference(fit, X, Y, **options).stderr / plain)) < np.log(2))
    assert_close(dh.joint_test(fit, X, Y, "x1").pvalue, dh.inference(fit, X, Y).pvalue[2])
    assert_close(dh.influence(fit, X, Y).estimate.mean(axis=0), 0, 1e-4)


@exhaustive
@pytest.mark.parametrize("name", tails.ESTIMATORS)
def test_intervals_cover(name, rng):
    X = rng.uniform(0, 1.5, (600, 2000, 2))
    y, truth = (
        (1 + X[..., 0]) * rng.standard_t(2.5, (600, 2000)),
        tails.true_value(name, "t(2.5)", 0.1),
    )
    result = dh.inference(tails.ESTIMATORS[name](X, y, 0.1), X, y)
    assert 0.93 < tails.covers(result, [truth, truth, 0]).mean() < 0.97


@exhaustive
@pytest.mark.parametrize("name", stress.TAILS)
@pytest.mark.parametrize("cell", [(np.float64, (40, 3), None), (np.float32, (150, 0), "weights")])
def test_hard_problems_are_certified_and_have_intervals(name, cell, rng):
    fit, holds, (X, y, weights) = stress.run_cell(rng, name, "huber", *cell, 300)
    assert holds.all()
    assert not np.isnan(dh.inference(fit, X, y, weights=weights).stderr).any()


def test_the_certificate_rejects_another_level():
    for estimator in tails.ESTIMATORS.values():
        fit = estimator(X, Y, 0.2)
        wrong = jax.tree.map(lambda leaf: leaf + 0.01 * np.all(leaf == 0.2), fit)
        assert not certificate.certified(wrong, X, Y).any()


def test_a_new_level_compiles_nothing():
    dh.quantile_regression(X, Y, 0.2)
    with compilations() as seen, silence():
        dh.quantile_regression(X, Y, 0.7)
    assert not seen
