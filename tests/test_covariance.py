import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import dahuber_jax as dh
from dahuber_jax._estimators import covariance

from .helpers import assert_close

each_method = pytest.mark.parametrize("method", ["centered", "pairwise"])


@pytest.fixture
def X(rng):
    return rng.standard_t(2, (30, 4)) @ rng.normal(size=(4, 4))


def test_entries_are_tuning_free_means(X):
    centered = X - dh.huber_mean(X, axis=0).mean
    expected = dh.huber_mean(centered[:, :, None] * centered[:, None, :], axis=0).mean
    assert_close(dh.huber_cov(X, psd=False).cov, expected)
    gaps = np.array([a - b for a, b in itertools.combinations(X, 2)])
    z = len(gaps) * (2 * np.log(4) + np.log(30)) / 30
    expected = dh.huber_mean(gaps[:, :, None] * gaps[:, None, :] / 2, axis=0, z=z).mean
    assert_close(dh.huber_cov(X, method="pairwise", psd=False).cov, expected)


@each_method
def test_order_shifts_units_and_weights(rng, X, method):
    expected, units = dh.huber_cov(X, method=method).cov, np.array([1e-8, 1, -3, 1e8])
    moved = dh.huber_cov((rng.permutation(X) + 1e6) * units, method=method).cov
    assert_close(moved / np.outer(units, units), expected)
    rows = rng.integers(30, size=30)
    weighted = dh.huber_cov(X, method=method, weights=np.bincount(rows, minlength=30))
    assert_close(weighted.cov, dh.huber_cov(X[rows], method=method).cov)


def test_the_projection_keeps_the_variances(rng):
    X = rng.standard_t(2, (30, 40)) * np.logspace(-6, 6, 40)
    raw, fit = dh.huber_cov(X, psd=False).cov, dh.huber_cov(X).cov
    scale = np.sqrt(np.outer(raw.diagonal(), raw.diagonal()))
    assert np.linalg.eigvalsh(raw / scale)[0] < -0.01
    assert np.linalg.eigvalsh(fit / scale)[0] > -1e-12
    assert np.array_equal(fit.diagonal(), raw.diagonal())
    assert np.array_equal(fit, fit.T)


@each_method
def test_rare_dummies_and_constants(X, method):
    X[:, 0], X[:, 1] = np.arange(30) == 3, 0.1
    fit = dh.huber_cov(X, method=method)
    assert_close(fit.mean[:2], [1 / 30, 0.1])
    assert_close(fit.cov[0, 0], X[:, 0].var(ddof=method == "pairwise"))
    assert not fit.cov[1].any()
    assert fit.n_fallback >= 3
    assert fit.status == dh.Status.CONVERGED


def test_batches_in_small_pieces_and_under_jit(X, monkeypatch):
    expected = dh.huber_cov(X).cov
    batch = np.stack([X + 1e9, np.where(X > 2, np.nan, X), 2 * X])
    monkeypatch.setattr(covariance, "piece_length", lambda size: 2)
    with pytest.warns(dh.FitWarning, match="1 of 3"):
        fit = dh.huber_cov(batch)
    for result in (fit, jax.jit(lambda w: dh.huber_cov(batch, weights=w))(jnp.ones(30))):
        assert_close(result.cov[::2], [expected, 4 * expected], 1e-3)
        assert np.isnan(result.cov[1]).all()


def test_derivatives_through_the_projection(rng, x64):
    X = jnp.asarray(rng.standard_t(1.5, (8, 7)))
    assert np.linalg.eigvalsh(dh.huber_cov(X, psd=False).cov)[0] < 0
    check_grads(
        lambda X: dh.huber_cov(X).cov, (X,), order=1, modes=("rev",), eps=1e-6, atol=1e-3, rtol=1e-3
    )


def test_pairwise_refuses_what_is_too_large():
    with pytest.raises(ValueError, match="centered"):
        dh.huber_cov(np.zeros((10_000, 2)), method="pairwise")
