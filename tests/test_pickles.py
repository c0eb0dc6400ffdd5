"""What users have pickled keeps loading."""

import pickle
import pickletools

import jax
import numpy as np
import pytest
from sklearn.base import clone

import dahuber_jax as dh

from . import released
from .helpers import assert_close, run_python

X, Y, COUNTS = released.sample()
STORED = pickle.loads(released.PATH.read_bytes())


def assert_holds(actual, expected):
    """Everything that was there is unchanged. There may be more."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(actual[name], value)
    elif isinstance(expected, np.ndarray | np.number):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)
    else:
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize("name", STORED)
def test_released_pickles_load_whole_and_predict(name):
    value, expected = STORED[name]
    leaves, structure = jax.tree.flatten(value)
    for copy in (value, structure.unflatten(leaves), pickle.loads(pickle.dumps(value))):
        assert_holds(released.contents(copy), expected)
        assert repr(copy)


def test_released_weights_were_counts():
    fit, interval, estimator = (STORED[f"weighted{k}"][0] for k in ("", " inference", " estimator"))
    assert fit.weighting == "counts"
    assert_close(dh.inference(fit, X, Y, weights=COUNTS).stderr, interval.stderr, 1e-3)
    assert_close(clone(estimator).fit(X, Y, COUNTS).coef_, estimator.coef_)


def test_released_results_still_work():
    assert STORED["mean"][0].loss is dh.huber
    assert STORED["batch"][0].tol.tolist() == [0.05, 0.05]
    assert pickle.loads(pickle.dumps(dh.huber_mean(Y))).tol is None
    own = STORED["own loss"][0]
    assert_close(dh.huber_mean(Y, loss=own.loss).mean, own.mean)
    assert_close(STORED["path"][0].at(1).predict(X), STORED["path"][1]["predictions"][1])
    assert "nonzero" in repr(dh.summary(STORED["lasso"][0], X, Y))


def test_they_load_before_the_package_is_imported():
    result = run_python("-c", f"import pickle; pickle.load(open({str(released.PATH)!r}, 'rb'))")
    assert result.returncode == 0, result.stderr


def private_paths(value):
    words = (word for _, word, _ in pickletools.genops(pickle.dumps(value)))
    return {word for word in words if isinstance(word, str) and "dahuber_jax._" in word}


def test_pickles_name_only_public_paths():
    public = [getattr(dh, name) for name in dh.__all__]
    assert not private_paths([value for value in public if callable(value)])
    assert not private_paths(STORED)


@pytest.mark.exhaustive
def test_new_results_name_only_public_paths():
    assert not private_paths(released.results())
