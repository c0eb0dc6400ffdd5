"""Relative weights, counts, and the cap on z that keeps the mean of rare events."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dahuber_jax as dh
from benchmarks import certificate

from .helpers import assert_close, assert_same_fit, data, design_of, each_estimator, silence


@each_estimator
@given(st.integers(0, 2**31), st.floats(-100, 100))
def test_any_multiple_of_the_weights_gives_the_same_certified_fit(estimator, seed, exponent):
    X, y = data(seed)
    weights = np.random.default_rng(seed).lognormal(size=100) * (np.arange(100) % 7 > 0)
    fit = estimator(X, y, weights=weights)
    assert fit.weighting == "weights"
    assert certificate.certified(fit, design_of(fit, X), y, weights).all()
    assert_same_fit(estimator(X, y, weights=weights * 10**exponent), fit)


def test_the_weighted_residual_is_clipped(rng):
    x, w = rng.standard_t(2, 100), rng.lognormal(size=100)
    fit, n = dh.huber_mean(x, weights=w), w.sum() ** 2 / np.sum(w**2)
    u = np.clip(w * n / w.sum() * (x - fit.mean) / fit.tau, -1, 1)
    assert_close([u.sum(), np.sum(u**2)], [0, np.log(n)])
    fixed = dh.huber_mean(x, weights=w, tau=0.5)
    assert_close(np.sum(w * np.clip(x - fixed.mean, -0.5, 0.5)), 0)


@each_estimator
def test_a_wild_value_in_the_heaviest_row_is_clipped(rng, estimator):
    X, y = data()
    weights = np.r_[10_000, rng.uniform(500, 1500, 99)]
    fits = [estimator(X, np.r_[wild, y[1:]], weights=weights) for wild in (1e4, 1e12)]
    assert_same_fit(*fits)
    assert_close(fits[0].estimates, estimator(X, y).estimates, 0.7)


@each_estimator
def test_weights_of_0_and_1_leave_rows_out(estimator):
    X, y = data()
    kept = np.arange(100) % 3 > 0
    assert_same_fit(estimator(X, y, weights=kept), estimator(X, y, counts=kept))


def test_float32_data_takes_weights_beyond_its_range(rng):
    x, w = np.float32(data()[1]), rng.uniform(1, 2, 100)
    for scale in (1e-60, 1e60):
        assert_same_fit(dh.huber_mean(x, weights=w * scale), dh.huber_mean(x, weights=w), 1e-4)


def test_misuse_of_the_two_keywords_is_named():
    with pytest.raises(ValueError, match="not both"):
        dh.huber_mean([1, 2], weights=[1, 1], counts=[1, 1])
    with pytest.raises(ValueError, match="as `weights`"):
        dh.huber_mean([1, 2], counts=[0.5, 0.5])


@pytest.mark.parametrize(
    ("events", "n", "mean"),
    [
        ([1, 2, 3], 100, 0.06),
        ([1] * 5, 2000, 0.0025),
        ([25, 20, 35, 50, 80, 120, 400], 1000, 0.514815),
    ],
)
def test_rare_events_keep_their_mean(events, n, mean):
    x = np.r_[events, np.zeros(n - len(events))]
    for sample in (x, np.roll(x, -2), np.float32(x)):
        assert dh.huber_mean(sample).mean == pytest.approx(mean, rel=2e-5)
    values, counts = np.unique(x, return_counts=True)
    assert dh.huber_mean(values + 5, counts=counts).mean == pytest.approx(mean + 5)


@given(
    arrays(float, 12, elements=st.sampled_from([0, 0, 0, 1, 2])),
    arrays(float, 12, elements=st.integers(0, 3)),
)
def test_the_cap_matches_a_count_by_sorting(x, counts):
    counts[0] += 2
    with silence():
        z = dh.huber_mean(x, counts=counts).z
    cap = certificate.rare_event_cap(x[None], counts[None])[0]
    assert z == pytest.approx(min(np.log(counts.sum()), cap))


def test_every_default_z_is_capped(rng):
    X, y = data()[0], np.zeros(100)
    y[[3, 50, 51, 77]] = 1
    least_squares = np.linalg.lstsq(np.c_[np.ones(100), X], y)[0]
    assert_close(dh.huber_regression(X, y).estimates, least_squares)
    assert dh.huber_lasso(X, y, 0.05).z == 1
    assert_close(dh.truncated_mean(y).mean, 0.04)
    with silence():
        assert_close(dh.huber_regression(X, y, method="two_step").intercept, 0.04)


@pytest.mark.parametrize("keyword", ["weights", "counts"])
def test_derivatives_at_a_weight_of_0_and_of_z(x64, keyword):
    x, weights, step = data(n=30)[1], np.r_[0, np.ones(29)], 1e-7

    def mean_and_z(weights):
        fit = dh.huber_mean(x, **{keyword: weights}, tol=1e-13)
        return jnp.stack([fit.mean, fit.z])

    moved = mean_and_z(weights + step * (np.arange(30) == 0))
    assert_close(jax.jacfwd(mean_and_z)(weights)[:, 0], (moved - mean_and_z(weights)) / step)
    assert jax.grad(lambda z: dh.huber_mean(x, z=z).z)(3.0) == 1


@pytest.mark.exhaustive
def test_a_wild_value_of_heavy_weight_costs_no_digits():
    y = np.r_[1e-7 * np.array([-0.8, -1.7, -0.8, 4, 0.5, 3.4]), 7e4]
    X, weights = np.ones((7, 1)), np.r_[np.full(5, 0.1), 1, 1]
    with pytest.warns(dh.FitWarning, match="RANK_DEFICIENT"):  # So that the safe solver runs.
        fit = dh.huber_regression(X, y, weights=weights)
    assert certificate.certified(fit, X, y, weights).all()


@pytest.mark.exhaustive
def test_two_steps_hold_under_geometric_weights(rng):
    """Every other one of an odd number sums to exactly the edge of the median's middle unit."""
    X, y = data(batch=(2000,), n=7)
    weights = rng.uniform(0.8, 1, (2000, 1)) ** np.arange(7)
    with silence():
        fit = dh.huber_regression(X, y, weights=weights, method="two_step")
    assert certificate.certified(fit, X, y, weights).all()


def test_a_wild_row_with_most_of_the_weight_costs_no_digits():
    X, y = data()
    weights, y[0] = np.r_[200.0, np.ones(99)], 1e12
    repeated = np.c_[X[:, 0], X[:, 0]]  # This sends it to the safe solver.
    with pytest.warns(dh.FitWarning, match="RANK_DEFICIENT"):
        narrow = dh.huber_regression(np.float32(repeated), np.float32(y), weights=weights)
    wide = dh.huber_regression(X[:, 0], y, weights=weights)
    assert_close(narrow.predict(repeated), wide.predict(X[:, 0]), 1e-3)
