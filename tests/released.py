"""Writes `released.pickle`. Run it where `dahuber_jax` is release 0.1.0 (commit 0bf4d08):

python -c "from tests.released import main; main()"
"""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import dahuber_jax as dh
from dahuber_jax import sklearn

PATH = pathlib.Path(__file__).with_suffix(".pickle")


def fair(u):
    return jnp.abs(u) - jnp.log1p(jnp.abs(u))


def sample():
    """X, y and counts, from no generator, since NumPy may change its streams."""
    i = np.arange(30.0)
    X = np.column_stack([np.sin(i), np.cos(2 * i)])
    return X, 1 + X @ [2, -1] + np.tan(5 * i), 1 + np.arange(30) % 3


def results():
    """One of everything that a user could pickle."""
    X, y, _ = sample()
    regression = dh.huber_regression(X, y)
    estimators = [
        sklearn.DAHuberRegressor(loss=dh.pseudo_huber_2),
        sklearn.DAHuberLasso(0.1),
        sklearn.DAHuberLassoCV([0.5, 0.1], cv=3),
        sklearn.DAHuberCovariance(),
    ]
    return {
        "mean": dh.huber_mean(y),
        "truncated": dh.truncated_mean(y),
        "jax": dh.huber_mean(jnp.asarray(y)),
        "own loss": dh.huber_mean(y, loss=dh.Loss(fair)),
        "regression": regression,
        "batch": dh.huber_regression(X, np.stack([y, -y]), method="two_step"),
        "lasso": dh.huber_lasso(X, y, 0.1, penalty_factor=[1, 2], ridge=0.1),
        "path": dh.huber_lasso_path(X, y, [0.5, 0.1]),
        "cv": dh.huber_lasso_cv(X, y, [0.5, 0.1], folds=3),
        "covariance": dh.huber_cov(X),
        "inference": dh.inference(regression, X, y),
        "influence": dh.influence(regression, X, y),
        "summary": dh.summary(regression, X, y),
        "chunk": next(dh.simulate_chunks(jax.random.normal, jax.random.key(0), 3)),
        "status": dh.Status.ZERO_SCALE,
        "warning": dh.FitWarning("text"),
        "function": functools.partial(dh.huber_lasso, penalty=0.1),
        "unfitted": sklearn.DAHuberLasso(),
    } | {type(estimator).__name__: estimator.fit(X, y) for estimator in estimators}


def contents(value):
    """What a result holds and predicts, as plain dicts and arrays."""
    if isinstance(value, jax.Array):
        return np.asarray(value)
    if isinstance(value, dh.Loss):
        return value.name
    if isinstance(value, dh.Status):
        return int(value)
    if not type(value).__module__.startswith("dahuber_jax"):
        return None if callable(value) else value
    fields = value._asdict() if isinstance(value, tuple) else vars(value)
    if hasattr(value, "predict") and {"coef", "coef_", "fit"} & fields.keys():
        fields = fields | {"predictions": value.predict(sample()[0])}
    return {name: contents(field) for name, field in fields.items()}


def main():
    X, y, counts = sample()
    weighted = dh.huber_regression(X, y, weights=counts)
    stored = results() | {
        "weighted": weighted,
        "weighted inference": dh.inference(weighted, X, y, weights=counts),
        "weighted estimator": sklearn.DAHuberRegressor().fit(X, y, counts),
    }
    PATH.write_bytes(pickle.dumps({k: (v, contents(v)) for k, v in stored.items()}))
