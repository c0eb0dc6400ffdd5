"""Fits against reference values, their own equations, and the invariances that they promise."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dahuber_jax as dh
from benchmarks import certificate, stress

from .helpers import (
    ESTIMATORS,
    LOSSES,
    assert_close,
    assert_same_fit,
    data,
    design_of,
    each_estimator,
    each_linear,
    shared_file,
    silence,
    values,
)

seeds = st.integers(0, 2**31)


def load(name):
    table = np.loadtxt(shared_file(f"{name}.csv"), delimiter=",", skiprows=1)
    return table[:, 1:], table[:, 0], json.loads(shared_file("reference.json").read_text())[name]


@pytest.mark.parametrize("name", ["creatinine", "boston_crime", "medical_expenditure"])
def test_reference_values(name):
    X, y, reference = load(name)
    for estimator, expected in reference.items():
        fit = ESTIMATORS[estimator](X, y)
        for field, value in expected.items():
            np.testing.assert_allclose(getattr(fit, field), value, rtol=1e-5)


def test_reference_lasso():
    X, y, reference = load("rat_eye")
    expected = reference["lasso_one_step"]
    fit, coef = dh.huber_lasso(X, y, expected["penalty"]), np.zeros(X.shape[1])
    coef[list(map(int, expected["nonzero_coef"]))] = list(expected["nonzero_coef"].values())
    assert_close(values(fit), [expected["intercept"], *coef, expected["tau"]])
    assert np.array_equal(fit.coef != 0, coef != 0)


def grid():
    """Every estimator, loss and precision. Each pair of them is in the default run."""
    for i, name in enumerate(ESTIMATORS):
        for j, loss in enumerate(LOSSES):
            for k, dtype in enumerate([np.float64, np.float32]):
                marks = () if (j == 0 or (i + j + k) % 2 == 0) else pytest.mark.exhaustive
                yield pytest.param(
                    name, loss, dtype, marks=marks, id=f"{name}-{loss.name}-{dtype.__name__}"
                )


@pytest.mark.parametrize(("name", "loss", "dtype"), list(grid()))
def test_equations_hold(name, loss, dtype):
    X, y = (a.astype(dtype) for a in data(batch=(40,)))
    fit = ESTIMATORS[name](X, y, loss=loss)
    assert fit.tau.dtype == dtype
    assert not fit.status.any()
    for errors in certificate.fit_errors(fit, design_of(fit, X), y):
        assert errors.largest() <= (1e-7 if dtype == np.float64 else 1e-4)


@each_estimator
def test_the_certificate_rejects_a_wrong_fit(estimator):
    X, y = data()
    fit = estimator(X, y)
    y[:50] += 1e-4
    assert not certificate.certified(fit, design_of(fit, X), y).any()


@each_estimator
def test_given_z_and_tau(estimator):
    X, y = data()
    fit = estimator(X, y, z=12.0)
    assert certificate.certified(fit, design_of(fit, X), y, z=12.0).all()
    for tau in (0.5, 1e-4):
        fit = estimator(X, y, tau=tau)
        assert fit.tau == tau
        assert certificate.certified(fit, design_of(fit, X), y).all()


@pytest.mark.parametrize("name", ["one_step", "lasso"])
def test_through_the_origin(name):
    X, y = data()
    fit = ESTIMATORS[name](X + 3, y, fit_intercept=False)
    assert fit.intercept == 0
    assert certificate.certified(fit, X + 3, y).all()


@each_estimator
@given(seeds, st.floats(-12, 12), st.sampled_from([-1, 1]), st.floats(-1e4, 1e4))
def test_equivariance_in_y(estimator, seed, exponent, sign, shift):
    X, y = data(seed)
    scale, fit = 10**exponent, estimator(X, y)
    options = {"penalty": 0.05 * scale} if isinstance(fit, dh.LassoFit) else {}
    moved = values(estimator(X, sign * scale * (y + shift), **options)) / scale
    moved[:-1] *= sign
    moved[0] -= shift
    assert_close(moved, values(fit))


@each_linear
@given(seeds, st.floats(-12, 12), st.floats(-1e4, 1e4))
def test_equivariance_in_a_column(estimator, seed, exponent, shift):
    X, y = data(seed)
    changed = (X + np.array([shift, 0])) * [10**exponent, 1]
    fit, moved = estimator(X, y), estimator(changed, y)
    assert_close(moved.predict(changed), fit.predict(X))
    assert_close(moved.tau, fit.tau)


@each_estimator
def test_units_do_not_change_the_work(estimator):
    X, y = data()
    fit = estimator(X, y)
    options = {"penalty": 0.05e9} if isinstance(fit, dh.LassoFit) else {}
    assert estimator(1e-6 * (X + 1e5), 1e9 * (y + 1e4), **options).n_iter == fit.n_iter


@each_estimator
@given(seeds)
def test_row_order(estimator, seed):
    X, y = data(seed)
    order = np.random.default_rng(seed).permutation(len(y))
    assert_same_fit(estimator(X[order], y[order]), estimator(X, y))


@each_estimator
@given(seeds)
def test_counts_are_repeated_rows(estimator, seed):
    X, y = data(seed)
    rows = np.random.default_rng(seed).integers(len(y), size=len(y))
    counts = np.bincount(rows, minlength=len(y))
    assert_same_fit(estimator(X, y, counts=counts), estimator(X[rows], y[rows]))


@pytest.mark.parametrize(
    "cell",
    [
        ("mean", "pseudo_huber_1", np.float32, (7, 0), "counts", 3000),
        ("mean", "huber", np.float64, (2, 0), None, 1000),
        ("one_step", "huber", np.float64, (8, 2), None, 1500),
        ("one_step", "huber", np.float32, (8, 2), "weights", 1500),
        ("two_step", "smoothed_huber_2", np.float32, (20, 9), "counts", 500),
        ("lasso_one_step", "huber", np.float64, (20, 30), None, 300),
    ],
    ids=lambda cell: f"{cell[0]}-{cell[1]}",
)
def test_a_slice_of_the_stress_test(rng, cell):
    with silence():
        fit, holds, _ = stress.run_cell(rng, *cell)
    assert fit.converged.all()
    assert holds.all()
