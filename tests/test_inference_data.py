"""A function that takes a fit and its data refuses other data, and never the fit's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks.stress import run_cell
from dahuber_jax import plots

from .helpers import ESTIMATORS, data, silence

X, Y = data()
WEIGHTS = np.random.default_rng(1).uniform(500, 1500, 100)
FITS = ESTIMATORS | {"truncated": lambda X, y, **options: dh.truncated_mean(y, **options)}


def summary(fit, X, y, **options):
    return dh.summary(fit, *((y,) if isinstance(fit, dh.MeanFit) else (X, y)), **options)


def refused():
    return pytest.raises(ValueError, match="not the data that was fitted")


@pytest.mark.parametrize("name", ["mean", "truncated", "one_step", "two_step", "lasso"])
def test_other_data_is_refused(name):
    fit = FITS[name](X, Y, weights=WEIGHTS)
    assert summary(fit, X, Y, weights=WEIGHTS / 1000).facts["n"] == "100"
    for y, weights in [
        (Y, np.ones(100)),
        (Y, WEIGHTS * (np.arange(100) > 0)),
        (data(1)[1], WEIGHTS),
        (np.r_[np.inf, Y[1:]], WEIGHTS),
    ]:
        with refused():
            summary(fit, X, y, weights=weights)


@pytest.mark.parametrize("function", [dh.inference, dh.summary, dh.influence, plots.residuals])
def test_every_function_checks(function):
    with refused():
        function(dh.huber_mean(Y), Y[::-1] * 1.01)
    with pytest.raises(ValueError, match="relative `weights`"):
        function(dh.huber_mean(Y, weights=WEIGHTS), Y, counts=WEIGHTS)


def test_under_a_trace_the_other_data_alone_is_nan():
    y = np.stack([Y, Y])
    fit, y[1, 0] = dh.huber_mean(y, axis=1), 0
    result = jax.jit(lambda fit, y: dh.inference(fit, y, axis=1))(fit, y)
    assert np.isnan(np.array(result)).tolist() == [[False, True]] * 5


def test_loose_and_unfinished_fits_pass():
    with silence():
        for options in ({"tol": 0.3}, {"max_iter": 1}):
            assert summary(dh.huber_regression(X, Y, **options), X, Y).rows


@pytest.mark.exhaustive
def test_data_that_jit_rounded_passes():
    late, high = X + np.array([1e4, 0]), Y + 1e4
    assert summary(jax.jit(dh.huber_regression)(late, high), late, high).rows


def test_zero_scale_checks_the_ties():
    x = np.r_[np.zeros(97), 1, 2, 3]
    with silence():
        fit = dh.huber_mean(x, z=5)
    assert dh.summary(fit, x).facts["clipped rows"] == "3.0%"
    with refused():
        dh.inference(fit, Y)


def test_a_timestamp_beside_a_jax_response_keeps_its_digits():
    late, y = X + np.array([1.7e9, 0]), jnp.asarray(Y)
    expected = dh.inference(dh.huber_regression(X, Y), X, Y).stderr[1:]
    result = dh.inference(dh.huber_regression(late, y), late, y).stderr[1:]
    np.testing.assert_allclose(result, expected, 1e-3)


@pytest.mark.parametrize(
    "cell",
    [
        ("mean", "pseudo_huber_2", np.float32, (7, 0), "weights"),
        pytest.param(
            ("one_step", "smoothed_huber_1", np.float64, (8, 2), "counts"),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            ("one_step", "huber", np.float32, (20, 9), "weights"), marks=pytest.mark.exhaustive
        ),
        pytest.param(
            ("two_step", "huber", np.float32, (8, 2), "counts"), marks=pytest.mark.exhaustive
        ),
    ],
)
def test_hard_problems_pass_and_give_numbers(rng, cell):
    fit, _, (X, y, weights) = run_cell(rng, *cell, 500)
    options = {cell[-1]: weights}
    result = (
        dh.inference(fit, y, axis=1, **options) if X is None else dh.inference(fit, X, y, **options)
    )
    assert np.all((result.lower <= result.estimate) & (result.estimate <= result.upper))
    assert np.all((result.pvalue > 0) & (result.pvalue <= 1))
