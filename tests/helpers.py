"""Shared data and estimators. Tests keep to a few shapes, since each new one compiles."""

import contextlib
import functools
import pathlib
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import dahuber_jax as dh

ROOT = pathlib.Path(__file__).parent.parent
LOSSES = [dh.huber, dh.pseudo_huber_1, dh.pseudo_huber_2, dh.smoothed_huber_1, dh.smoothed_huber_2]
LINEAR = {
    "one_step": dh.huber_regression,
    "two_step": functools.partial(dh.huber_regression, method="two_step"),
    "lasso": functools.partial(dh.huber_lasso, penalty=0.05),
    "lasso_two_step": functools.partial(dh.huber_lasso, penalty=0.05, method="two_step"),
}
ESTIMATORS = {"mean": lambda X, y, **options: dh.huber_mean(y, axis=-1, **options)} | LINEAR

each_linear = pytest.mark.parametrize("estimator", LINEAR.values(), ids=LINEAR)
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)


def data(seed=0, batch=(), n=100, d=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(*batch, n, d))
    slopes = np.r_[2, -1, np.zeros(d)][:d]
    return X, 1 + X @ slopes + rng.standard_t(2, (*batch, n))


def values(fit):
    """The estimates and then τ, on the last axis."""
    xp = jax.numpy if isinstance(fit.tau, jax.Array) else np
    if isinstance(fit, dh.MeanFit):
        return xp.stack([fit.mean, fit.tau], axis=-1)
    return xp.concatenate([fit.intercept[..., None], fit.coef, fit.tau[..., None]], axis=-1)


def assert_close(actual, expected, tol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol, equal_nan=False)


def assert_same_fit(actual, expected, tol=1e-5):
    assert_close(values(actual), values(expected), tol)


def design_of(fit, X):
    """X as the certificate wants it."""
    return None if isinstance(fit, dh.MeanFit) else X


def silence():
    return warnings.catch_warnings(action="ignore", category=dh.FitWarning)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program compiled in the scope."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the reference data is not beside this checkout")
    return path
