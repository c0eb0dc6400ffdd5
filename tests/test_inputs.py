"""Data as users hold it, and the errors for what cannot be fitted."""

import datetime
import decimal
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import dahuber_jax as dh
from dahuber_jax._inputs.data import sample_problem
from dahuber_jax._inputs.labels import read_labels
from dahuber_jax._inputs.pairing import new_rows, per_column, per_row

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
        ({"X": scipy.sparse.coo_array((10**6, 10**5))}, "sparse.*100,000,000"),
        ({"X": pl.DataFrame({"day": [datetime.date(2020, 1, 1)] * 100, "a": Y})}, "'day'.*dates"),
        ({"X": pa.table({"city": ["Oslo"] * 100})}, "'city'.*get_dummies"),
        ({"X": pl.LazyFrame({"a": Y})}, "collect"),
        ({"y": pd.DataFrame([Y, Y])}, "`y` must have one value for each"),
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


TABLES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
each_table = pytest.mark.parametrize("table", TABLES, ids=["pandas", "polars", "arrow", "batch"])


@each_table
def test_every_table_goes_by_its_column_names(table):
    fit = dh.huber_regression(table({"a": X[:, 0], "b": X[:, 1]}), table({"y": Y})["y"])
    assert fit.feature_names == ("a", "b")
    assert_same_fit(fit, dh.huber_regression(X, Y))
    reordered = table({"b": X[:, 1], "city": ["Oslo"] * 100, "a": X[:, 0]})
    assert_close(fit.predict(reordered), fit.predict(X))
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        fit.predict(table({"a": X[:, 0], "c": X[:, 1]}))
    for factors in (pd.Series({"a": 1, "b": 2, "city": 3}), {"city": 3, "a": 1, "b": 2}):
        assert list(per_column(factors, "factor", reordered)) == [2, 3, 1]


def test_one_new_row_goes_by_its_labels():
    fit = dh.huber_regression(FRAME, Y)
    assert_close(fit.predict(FRAME.assign(city="Oslo").iloc[3, ::-1]), fit.predict(X[3]))
    with pytest.raises(ValueError, match="lacks"):
        fit.predict(pd.Series([1.0, 2.0]))
    line = dh.huber_regression(FRAME.a, Y)
    assert_close(line.predict(FRAME.a), line.predict(X[:, 0]))
    assert_close(line.predict(FRAME.iloc[3]), line.predict(X[3, :1]))
    with pytest.raises(ValueError, match="lacks"):
        line.predict(FRAME.b)
    assert np.array_equal(new_rows({"b": X[:, 1], "a": X[:, 0]}, ("a", "b")), X)


@each_table
@pytest.mark.parametrize("k", [3, 100])
def test_each_column_of_a_table_is_a_response(table, k):
    responses = Y[None] * np.arange(1, k + 1)[:, None]
    fit = dh.huber_regression(X, table({f"y{j}": y for j, y in enumerate(responses)}))
    assert_same_fit(fit, dh.huber_regression(X, responses))


def test_weights_follow_the_labels_of_a_square_table(rng):
    x, w = (pd.DataFrame(rng.random((5, 5)), list("vwxyz"), list("abcde")) for _ in range(2))
    for axis, weights, plain in [
        (0, w.a[::-1], w.values[:, :1]),
        (None, w.a[::-1], w.values[:, :1]),
        (1, w.loc["v"][::-1], w.values[:1]),
        (1, w.iloc[::-1, ::-1], w.values),
    ]:
        expected = np.average(x.values, axis, np.broadcast_to(plain, (5, 5)))
        assert_close(dh.huber_mean(x, axis=axis, weights=weights, tau=np.inf).mean, expected)


def test_decimals_nulls_repeated_names_and_sparse_matrices():
    cents, flags = np.round(X[:, 0], 2), X[:, 1] > 0
    plain = np.column_stack([cents, flags])
    columns = {"a": [decimal.Decimal(f"{v:.2f}") for v in cents], "b": [None, *flags.tolist()[1:]]}
    arrow = pa.table(columns)
    expected = dh.huber_regression(plain[1:], Y[1:])
    for table in (arrow, pl.DataFrame(columns), arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_same_fit(dh.huber_regression(table, Y, nan_policy="omit"), expected)
    repeated = pd.DataFrame(plain[1:], columns=["a", "a"])
    for matrix in (scipy.sparse.csr_matrix(plain[1:]), scipy.sparse.coo_array(plain[1:]), repeated):
        fit = dh.huber_regression(matrix, Y[1:])
        assert_close(fit.predict(matrix), expected.predict(plain[1:]))


def test_masks_inside_lists():
    wild = np.ma.masked_greater(np.r_[1e6, Y[1:]], 1e5)
    expected = dh.huber_mean(Y[1:]).mean
    for given in ([wild, wild], ([wild], [wild]), list(wild), [list(wild)]):
        assert_close(dh.huber_mean(given, axis=-1).mean, expected)
    assert_close(dh.huber_regression(X, [wild]).coef[0], dh.huber_regression(X[1:], Y[1:]).coef)


def test_further_arrays_are_paired_with_the_rows():
    backward = pd.Series(Y)[::-1]
    assert np.array_equal(per_row(backward, "v", 100, X, FRAME), Y)
    assert np.array_equal(per_row([backward, backward], "v", 100, FRAME), [Y, Y])
    assert np.array_equal(per_row(FRAME[::-1], "v", 100, FRAME), X.T)
    assert np.isnan(per_row(np.ma.masked_all(100), "v", 100)).all()


@pytest.mark.parametrize(
    "names",
    [
        ["a", "b", "c"],
        [-100, 3, 100],
        [-(2**62), 0, 2**62],
        [0.5, 1.5, 2.5],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    ],
    ids=["text", "integers", "wide", "floats", "dates"],
)
def test_labels_of_every_kind(names, rng):
    codes = rng.integers(3, size=100)
    items = [names[code] for code in codes]
    series = pd.Series(items)
    holders = [items, np.array(items), series[::-1], series.astype("category"), series.to_frame()]
    holders += [pl.Series(items), pa.array(items), pa.chunked_array([items])]
    for given in [*holders, np.int8(items)] if names[0] == -100 else holders:
        labels = read_labels(given, "groups", 100, FRAME)
        assert (labels.names.tolist(), labels.codes.tolist()) == (names, codes.tolist())


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", np.nan], "missing"),
        ([1, None], "missing"),
        ([1, pd.NA], "missing"),
        (np.array(["2020", "NaT"], "M8[D]"), "missing"),
        (np.ma.masked_equal([1, 2], 2), "missing"),
        (pd.Series(["a", None], dtype="category"), "missing"),
        (pl.Series([1.0, np.nan]), "missing"),
        (pa.chunked_array([["a", None]]), "missing"),
        ([1, "1"], "one kind"),
        ([1, 2, 3], "one label for each"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        read_labels(labels, "groups", 2)


def test_laying_out_jax_arrays_compiles_nothing():
    x = jax.device_put(np.float32([[1, 2, np.nan]] * 7))
    with compilations() as seen:
        problem = sample_problem(x, 0, jax.device_put(np.ones((7, 1))), nan_policy="omit")
    assert not seen
    assert isinstance(problem.y, jax.Array)
    assert np.asarray(problem.weights).sum(axis=1).tolist() == [7, 7, 0]


def test_weights_on_devices_stay_there():
    script = """
import tracemalloc, jax, numpy as np, pytest
jax.config.update("jax_num_cpu_devices", 2)
from dahuber_jax._inputs.data import sample_problem, with_options
rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
def read(w):
    return with_options(sample_problem(w, None, w, nan_policy="omit"), z=3)
read(jax.device_put(np.ones(2**22, np.float32), rows))
w = jax.device_put(np.ones(2**22, np.float32), rows)
tracemalloc.start()
read(w)
assert tracemalloc.get_traced_memory()[1] < 2**20
with pytest.raises(ValueError, match="negative"):
    read(-w)
"""
    result = run_python("-c", script, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr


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
