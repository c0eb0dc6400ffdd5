"""Data as users hold it, and the errors for what cannot be fitted."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dahuber_jax as dh

from .helpers import (
    assert_close,
    assert_same_fit,
    compilations,
    data,
    each_estimator,
    run_python,
    values,
)


def test_numeric_types(rng):
    X, y = rng.random((100, 2)) < 0.5, rng.integers(100, size=100) + 3_000_000_000
    expected = dh.huber_regression(X.astype(float), y.astype(float))
    frame = pd.DataFrame(
        {"a": pd.array(X[:, 0], "boolean"), "b": pd.array(X[:, 1].astype(int), "Int8")}
    )
    objects = pd.Series([decimal.Decimal(int(v)) for v in y])
    for given in [
        (X, y),
        (X.tolist(), y.tolist()),
        (frame, pd.Series(y, dtype="Int64")),
        (X, objects),
    ]:
        fit = dh.huber_regression(*given)
        assert type(fit.coef) is np.ndarray
        assert np.array_equal(values(fit), values(expected))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_is_fitted_in_float32(dtype):
    y = data()[1].astype(dtype)
    for given in (y, jnp.asarray(y)):
        fit = dh.huber_mean(given)
        assert fit.mean.dtype == np.float32
        assert fit.mean == dh.huber_mean(y.astype(np.float32)).mean


def test_layouts_and_untouched_input():
    X, y = data()
    expected, wide = values(dh.huber_regression(X, y)), np.repeat(X, 2, axis=1)
    X.flags.writeable = y.flags.writeable = False
    for given in [
        (X, y[:, None]),
        (np.asfortranarray(X), y),
        (wide[:, ::2], pd.DataFrame(y)),
        (X.astype(">f8"), y),
    ]:
        assert np.array_equal(values(dh.huber_regression(*given)), expected)
    assert np.array_equal(wide[:, ::2], data()[0])
    line = dh.huber_regression(X[:, 0], y)
    assert_close(line.predict(X[:, 0]), line.intercept + line.coef * X[:, 0])


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (1, 2)])
def test_axis_is_that_of_numpy(rng, axis):
    x = rng.normal(size=(4, 5, 4))
    assert_close(dh.huber_mean(x, axis=axis, tau=np.inf).mean, x.mean(axis))


def test_weights_along_an_axis(rng):
    x, weights = rng.normal(size=(5, 5)), np.arange(5)
    expected = np.average(x, axis=0, weights=weights)
    assert_close(dh.huber_mean(x, axis=0, weights=weights, tau=np.inf).mean, expected)
    assert_close(dh.huber_mean(x, axis=0, weights=weights[:, None], tau=np.inf).mean, expected)


def test_pandas_goes_by_labels(rng):
    X, y = data()
    frame, series, weights = (
        pd.DataFrame(X, columns=["a", "b"]),
        pd.Series(y),
        pd.Series(rng.integers(1, 4, 100)),
    )
    fit = dh.huber_regression(frame, series.sample(frac=1, random_state=0), weights=weights[::-1])
    assert_same_fit(fit, dh.huber_regression(X, y, weights=weights.to_numpy()))
    assert_close(fit.predict(frame[["b", "a"]]), fit.predict(X))
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        fit.predict(frame.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="index of `y`"):
        dh.huber_regression(frame, series.set_axis(range(1, 101)))


@each_estimator
def test_omitted_rows(estimator):
    X, y = data(n=103)
    expected, dropped = estimator(X[3:], y[3:]), np.arange(103) < 3
    holes, junk = np.where(dropped, np.nan, y), np.where(dropped[:, None], np.inf, X)
    assert_same_fit(estimator(junk, holes, nan_policy="omit"), expected)
    assert_same_fit(estimator(junk, np.ma.array(y, mask=dropped)), expected)
    assert_same_fit(estimator(junk, holes, weights=~dropped), expected)
    assert_same_fit(estimator(X, pd.Series(holes, dtype="Float64"), nan_policy="omit"), expected)
    if not isinstance(expected, dh.MeanFit):
        assert_same_fit(estimator(np.ma.masked_invalid(junk), y), expected)
    with pytest.raises(ValueError, match="holds NaN"):
        estimator(X, holes, nan_policy="raise")


def test_unequal_samples_share_a_batch():
    x = data(batch=(3,))[1]
    x[0, 5:], x[1] = np.nan, np.nan
    with pytest.warns(dh.FitWarning, match="1 of 3 fits ended as NONFINITE"):
        fit = dh.huber_mean(x, axis=1, nan_policy="omit")
    assert np.isnan(fit.mean[1])
    assert_close(fit.mean[::2], [dh.huber_mean(x[0, :5]).mean, dh.huber_mean(x[2]).mean])


X, Y = data()
FRAME = pd.DataFrame(X, columns=["a", "b"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": FRAME.assign(city="Oslo")}, "'city'.*get_dummies"),
        ({"X": FRAME.assign(kind=pd.Categorical([1, 2] * 50))}, "'kind'.*get_dummies"),
        ({"X": FRAME.assign(day=pd.Timestamp("2020-01-01"))}, "'day'.*dates"),
        ({"X": X + 1j}, "complex128"),
        ({"y": Y.astype(str)}, "`y` must hold real numbers"),
        ({"X": scipy.sparse.csr_array(X)}, "sparse.*toarray"),
        ({"X": [[1, 2], [3]]}, "unequal length"),
        ({"X": X[:0], "y": Y[:0]}, "must have rows"),
        ({"y": Y[1:]}, "`y` must have one value for each"),
        ({"X": np.stack([X] * 3), "y": np.stack([Y] * 2)}, "do not broadcast"),
        ({"weights": np.zeros(100)}, "No observation"),
        ({"weights": np.r_[-1, np.ones(99)]}, "negative"),
        ({"z": 0}, "`z`"),
        ({"z": 100}, "`z`"),
        ({"z": np.nan}, "`z`"),
        ({"tau": 0}, "`tau`"),
        ({"tol": -1}, "`tol`"),
        ({"max_iter": 0}, "`max_iter`"),
        ({"method": "three_step"}, "`method`"),
        ({"loss": "tukey"}, "`loss`"),
        ({"nan_policy": "drop"}, "`nan_policy`"),
        ({"method": "two_step", "fit_intercept": False}, "fit_intercept"),
    ],
)
def test_bad_input_is_named(changes, message):
    for estimator in (dh.huber_regression, dh.huber_lasso, dh.huber_lasso_path, dh.huber_lasso_cv):
        with pytest.raises(ValueError, match=message):
            estimator(**{"X": X, "y": Y} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dh.huber_mean([]), "no observations"),
        (lambda: dh.huber_mean(Y, axis=1), "`axis`"),
        (lambda: dh.huber_mean(Y, weights=[1, 2]), "`weights`"),
        (lambda: dh.solve_tau(Y, method="secant"), "`method`"),
        (lambda: dh.huber_regression(X[:3], Y[:3]), "huber_lasso"),
        (lambda: dh.huber_lasso(X, Y, -1), "`penalty`"),
        (lambda: dh.huber_lasso(X, Y, penalty_factor=[1]), "`penalty_factor`"),
        (lambda: dh.huber_lasso_cv(X, Y, folds=1), "`folds`"),
        (lambda: dh.huber_lasso_cv(X, Y, rule="best"), "`rule`"),
    ],
)
def test_more_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_jax_in_gives_jax_out_without_losing_digits():
    late, expected = X + np.array([1.7e9, 0]), dh.huber_regression(X, Y)

    def fitted(y):
        fit = dh.huber_regression(late, y)
        return fit.coef, fit.predict(late)

    for coef, predictions in (fitted(jnp.asarray(Y)), jax.jit(fitted)(Y)):
        assert isinstance(coef, jax.Array)
        assert coef.dtype == jnp.float32
        assert_close(coef, expected.coef, 1e-3)
        assert_close(predictions, expected.predict(X), 1e-3)


def test_traced_integers_keep_their_digits():
    ticks = np.int32(10 * X)
    slopes = jax.jit(lambda X: dh.huber_regression(X, Y).coef)(ticks + 1_700_000_000)
    assert_close(slopes, dh.huber_regression(ticks, Y).coef, 1e-4)


def test_concrete_data_inside_a_trace_keeps_its_precision():
    @jax.jit
    def centered(scale):
        return scale * float(dh.huber_mean(Y + 1e9).mean - 1e9)

    assert_close(centered(1.0), dh.huber_mean(Y).mean)


def test_repeated_calls_compile_once():
    X, y = data(batch=(50,), n=61)
    with compilations() as seen:
        for i in range(50):
            dh.huber_lasso(X[i], y[i], 0.01 * (i + 1), z=3 + i % 4)
    assert len(seen) == 1
    with compilations() as seen:
        for size in (2, 7, 50):
            dh.huber_mean(y[:size], axis=1)
    assert len(seen) == 1


def test_no_side_effects():
    script = """
import jax
before = dict(jax.config.values)
import dahuber_jax as dh
before["jax_num_cpu_devices"] = 1
jax.config.update("jax_num_cpu_devices", 1)  # This fails once a backend runs.
dh.huber_mean([1.0, 2.0, 4.0])
assert dict(jax.config.values) == before and jax.numpy.ones(1).dtype == "float32"
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
