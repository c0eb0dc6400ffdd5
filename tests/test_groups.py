"""`groups=` gives the fits that a loop over the groups gives."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dahuber_jax as dh

from .helpers import ESTIMATORS, assert_close, data, silence, values

LABELS = np.random.default_rng(0).permutation(np.repeat(["oak", "ash", "elm"], [120, 70, 10]))


@pytest.mark.parametrize("name", ["mean", "one_step", "two_step"])
def test_groups_equal_a_loop(rng, name):
    (X, y), weights = data(n=200), rng.uniform(1, 2, 200)
    fit = ESTIMATORS[name](X, y, weights=weights, groups=LABELS)
    assert fit.groups.tolist() == ["ash", "elm", "oak"]
    for position, label in enumerate(fit.groups):
        rows = label == LABELS
        alone = ESTIMATORS[name](X[rows], y[rows], weights=weights[rows])
        assert_close(values(fit)[position], values(alone))


def test_a_group_too_small_to_fit_fails_alone():
    X, y = data(n=200)
    labels = np.where(np.arange(200) < 3, "few", LABELS)
    y[labels == "elm"] = np.nan
    with pytest.warns(dh.FitWarning, match="2 of 4 fits ended as NONFINITE"):
        fit = dh.huber_regression(X, y, groups=labels, nan_policy="omit")
    assert fit.converged.tolist() == [True, False, False, True]
    assert np.isnan(fit.coef[1:3]).all()


def test_labels_pair_by_index_and_options_by_group():
    y = pd.Series(data(n=200)[1])
    fit = dh.huber_mean(y, groups=pd.Series(LABELS)[::-1], z=[2, 3, 4])
    assert_close(fit.mean[2], dh.huber_mean(y[LABELS == "oak"], z=4).mean)
    with pytest.raises(ValueError, match="3 groups"):
        dh.huber_mean(y, groups=LABELS, z=[2, 3])


def test_groups_follow_any_other_batch_axes():
    y = data(batch=(2,), n=200)[1]
    fit = dh.huber_mean(y, axis=1, groups=LABELS)
    assert_close(fit.mean[1], dh.huber_mean(y[1], groups=LABELS).mean)


def test_under_jit_and_grad():
    y, labels = data(n=200)[1], np.arange(200) % 3

    def second_mean(y):
        return dh.huber_mean(y, groups=labels).mean[1]

    value, gradient = jax.jit(jax.value_and_grad(second_mean))(jnp.asarray(y))
    assert_close(value, second_mean(y), 1e-3)
    assert_close(np.bincount(labels, gradient), [0, 1, 0], 1e-3)


def test_memory_follows_the_rows_however_unequal_the_groups(rng):
    labels = np.r_[np.zeros(100_000, int), np.arange(100_000) // 5]
    x = rng.normal(size=len(labels))
    with silence():
        dh.huber_mean(x, groups=labels)
        tracemalloc.start()
        dh.huber_mean(x, groups=labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * x.nbytes
