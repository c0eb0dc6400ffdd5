"""Every route to a batch gives the fits that single calls give."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks import certificate
from dahuber_jax._estimators import dispatch
from dahuber_jax._runtime import policy, stragglers, traced

from .helpers import ESTIMATORS, assert_close, compilations, data, design_of, silence, values


def hard_batch():
    X, y = data(batch=(300,))
    y[7, 0], y[150], y[299, 1] = 1e12, 2.0, np.nan
    return np.float32(X), np.float32(y)


def assert_same_batch(fit, expected):
    assert np.array_equal(fit.status, expected.status)
    np.testing.assert_allclose(values(fit), values(expected), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["mean", "two_step", "lasso"])
def test_under_jit_and_vmap(name):
    X, y = hard_batch()
    with silence():
        assert_same_batch(jax.jit(jax.vmap(ESTIMATORS[name]))(X, y), ESTIMATORS[name](X, y))


def test_leading_axes_broadcast():
    X, y = data(batch=(3, 1))[0], data(1, batch=(4,))[1]
    expected = [[values(dh.huber_regression(A[0], b)) for b in y] for A in X]
    fit = dh.huber_regression(X, y)
    assert_close(values(fit), expected)
    assert_close(fit.predict(X)[2, 1], dh.huber_regression(X[2, 0], y[1]).predict(X[2, 0]))
    assert_close(values(dh.huber_regression(X[0, 0], y)), expected[0])
    nested = jax.vmap(jax.vmap(dh.huber_regression, (None, 0)), (0, None))
    assert_close(values(jax.jit(nested)(X[:, 0], y)), expected, 1e-3)


def test_options_broadcast_and_fail_alone_when_traced():
    y = data()[1]
    expected = [dh.huber_mean(y, z=z).mean for z in (2.0, 9.0)]
    assert_close(dh.huber_mean(y, z=[2, 9]).mean, expected)
    fit = jax.vmap(lambda z: dh.huber_mean(y, z=z))(jnp.array([2.0, 9.0, -1.0, 100.0]))
    assert_close(fit.mean[:2], expected, 1e-4)
    assert np.isnan(fit.mean[2:]).all()
    assert (fit.status[2:] == dh.Status.NONFINITE).all()


@pytest.mark.parametrize("name", ["mean", "one_step", "lasso"])
@pytest.mark.parametrize("wild", [False, True])
def test_large_data_is_streamed(name, wild):
    n, d = (policy.LARGE + 77, 1) if name == "mean" else (policy.LARGE // 60 + 77, 70)
    X, y = data(n=n, d=d)
    if wild:
        X[:, 0] += 1e9
        y[[0, -1]] = 1e15
    fit = ESTIMATORS[name](X, y)
    assert fit.status == dh.Status.CONVERGED
    assert certificate.certified(fit, design_of(fit, X), y).all()


@pytest.fixture
def accelerator_layout(monkeypatch):
    return lambda: monkeypatch.setattr(policy, "default_platform", lambda: "gpu")


@pytest.mark.exhaustive
def test_the_accelerator_layout_gives_the_same_fits(accelerator_layout):
    X, y = hard_batch()
    X, y = X[5:9], y[5:9]
    estimators = [ESTIMATORS[name] for name in ("mean", "one_step", "lasso")]
    expected = [estimator(X, y) for estimator in estimators]
    accelerator_layout()
    for estimator, fit in zip(estimators, expected, strict=True):
        assert_same_batch(jax.jit(estimator)(X, y), fit)

    def everything(X, y):
        fits = [ESTIMATORS["two_step"](X, y), dh.huber_lasso_cv(X, y).fit]
        interval = dh.inference(fits[0], X, y).upper
        return (
            sum(fit.predict(X).sum() for fit in fits) + interval.sum() + dh.huber_cov(X).cov.sum()
        )

    traced = jax.jit(jax.value_and_grad(everything, (0, 1))).trace(X, y)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert "callback" not in text
    assert "xla_cpu_small_call" not in text


def test_a_program_exported_from_a_cpu_is_laid_out_for_its_own_platform():
    traced = jax.jit(dh.huber_regression).trace(*hard_batch())
    assert "xla_cpu_small_call" in traced.lower().as_text()
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu_small_call" not in text
    assert all("HIGHEST" in product for product in re.findall(r"stablehlo\.dot_general.*", text))


@pytest.mark.parametrize("name", ["mean", "one_step"])
def test_stragglers_and_rescues_are_gathered_on_an_accelerator(
    name, accelerator_layout, monkeypatch
):
    X, y = hard_batch()
    y[20, [0, -1]], y[21, :97] = 1e12, 0
    with silence():
        expected = ESTIMATORS[name](X, y)
    accelerator_layout()
    monkeypatch.setattr(stragglers, "FEW_BYTES", 2000)
    fit = jax.jit(lambda X, y: ESTIMATORS[name](X, y))(X, y)
    assert_same_batch(fit, expected)


def test_sizes_on_an_accelerator_share_a_solver(monkeypatch):
    monkeypatch.setattr(dispatch, "is_off_host", lambda array: True)
    monkeypatch.setattr(traced, "is_off_host", lambda array: True)
    monkeypatch.setattr(traced, "policy_for", lambda *arrays: policy.Policy("gpu", False))
    y = np.float32(data(batch=(3,))[1])
    with compilations() as seen:
        means = [dh.huber_mean(jnp.asarray(y[:, :n]), axis=1).mean for n in (50, 70, 90)]
    assert sum("_values" in program["fun_name"] for program in seen) == 1
    monkeypatch.undo()
    assert_close(means[1], dh.huber_mean(y[:, :70], axis=1).mean, 1e-3)


def test_a_rare_branch_runs_only_for_its_members(monkeypatch):
    monkeypatch.setattr(stragglers, "FEW_BYTES", 12)

    def root(x):
        return stragglers.rarely(x > 5, lambda: jnp.sqrt(x), -x, policy.Policy("gpu", False))

    x = jnp.arange(10.0)
    assert_close(jax.vmap(root)(x), np.where(x > 5, np.sqrt(x), -x))
    assert_close(root(x[9]), 3)


def test_an_empty_vmap_is_refused():
    with pytest.raises(ValueError, match="nothing to fit"):
        jax.vmap(dh.huber_mean)(jnp.ones((0, 10)))
