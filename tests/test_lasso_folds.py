"""Cross-validation's folds, weights and derivatives, on 60 × 4 data."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import dahuber_jax as dh
from dahuber_jax._estimators import cross_validation

from .helpers import assert_close, assert_same_fit, compilations, data, values

N, D = 60, 4
LABELS = np.arange(N) % 5
SPLITS = list(KFold(5).split(np.arange(N)))


@pytest.mark.exhaustive
def test_repeated_indices_count_as_repeated_rows():
    X, y = data(n=N, d=D)
    splits = [(np.r_[train, train[:9]], np.r_[test, test[:2]]) for train, test in SPLITS]
    cv = dh.huber_lasso_cv(X, y, folds=iter(splits))
    paths = [dh.huber_lasso_path(X[train], y[train], cv.penalties) for train, _ in splits]
    r = np.hstack([y[t] - path.predict(X[t]) for path, (_, t) in zip(paths, splits, strict=True)])
    tau = dh.solve_tau(r, np.log(70 * D), axis=1).min()
    assert_close(cv.scores, dh.huber(r, tau).mean(axis=1))


def test_labels_of_any_kind_and_masks_agree(rng):
    X, y = data(n=N, d=D)
    expected = dh.huber_lasso_cv(X, y, folds=LABELS)
    text = pd.Series(np.array(list("abcde"))[LABELS]).iloc[rng.permutation(N)]
    assert_close(dh.huber_lasso_cv(pd.DataFrame(X), y, folds=text).scores, expected.scores)
    masks = [(fold != LABELS, fold == LABELS) for fold in range(5)]
    assert_close(dh.huber_lasso_cv(X, y, folds=masks).stderr, expected.stderr)


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        (np.where(LABELS == 0, np.nan, LABELS), "missing labels"),
        ([None, *LABELS[1:]], "missing labels"),
        (LABELS[1:], "each of the 60 rows"),
        (np.zeros(N), "at least two"),
        (1, "from 2"),
        (2.5, "number of folds"),
        (KFold(5), "split"),
        ([], "number of folds"),
        ([([0, 1, N], [2])], "whole positions"),
        ([([0.5, 1], [2])], "whole positions"),
        ([([0, 1], [])], "no test rows"),
    ],
)
def test_bad_folds_are_refused(folds, message):
    with pytest.raises(ValueError, match=message):
        dh.huber_lasso_cv(*data(n=N, d=D), folds=folds)


def test_relative_weights_clip_the_weighted_held_out_residuals(rng):
    X, y = data(n=N, d=D)
    w = rng.lognormal(size=N)
    cv = dh.huber_lasso_cv(X, y, folds=SPLITS, weights=1e5 * w)
    paths = [dh.huber_lasso_path(X[t], y[t], cv.penalties, weights=w[t]) for t, _ in SPLITS]
    r = np.hstack([y[t] - path.predict(X[t]) for path, (_, t) in zip(paths, SPLITS, strict=True)])
    w *= w.sum() / np.sum(w**2)
    tau = dh.solve_tau(w * r, np.log(w.sum() * D), axis=1).min()
    assert_close(cv.scores, (dh.huber(w * r, tau) / w).sum(axis=1) / w.sum())
    assert cv.fit.weighting == "weights"


def test_counts_repeat_rows_and_rows_of_count_zero_count_nowhere(rng):
    X, y = data(n=N, d=D)
    counts = rng.integers(3, size=N)
    X[counts == 0], y[counts == 0] = np.nan, np.inf
    cv = dh.huber_lasso_cv(X, y, folds=LABELS, counts=counts)
    rows = np.arange(N).repeat(counts)
    repeated = dh.huber_lasso_cv(X[rows], y[rows], folds=LABELS[rows])
    assert_close([cv.scores, cv.stderr], [repeated.scores, repeated.stderr])
    kept = counts > 0
    assert_same_fit(
        dh.huber_lasso_cv(X, y, counts=kept).fit, dh.huber_lasso_cv(X[kept], y[kept]).fit
    )


def test_other_sizes_share_the_programs():
    dh.huber_lasso_cv(*data(n=N, d=D))
    with compilations() as seen:
        for n in (41, 77, 100):
            dh.huber_lasso_cv(*data(n=n, d=D))
    assert not seen


def test_a_batch_in_pieces(monkeypatch):
    X, y = data(batch=(2, 3), n=N, d=D)
    whole = dh.huber_lasso_cv(X[:, :1], y)
    monkeypatch.setattr(cross_validation, "_PIECE_VALUES", 4 * 5 * (N + 50 * D))
    pieces = dh.huber_lasso_cv(X[:, :1], y)
    assert_close(values(pieces.fit), values(whole.fit))
    assert_close(pieces.scores[1, 2], dh.huber_lasso_cv(X[1, 0], y[1, 2]).scores)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("grid", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_the_scores_have_derivatives(rng, grid):
    X, y = data(n=N, d=D)
    point = {"X": X, "y": y, "weights": rng.uniform(1, 2, N)}
    point |= {"penalties": np.array([0.5, 0.1, 0.02])} if grid else {}
    direction = {name: rng.normal(size=value.shape) for name, value in point.items()}

    def total(step):
        moved = {name: value + step * direction[name] for name, value in point.items()}
        cv = dh.huber_lasso_cv(**moved, tol=1e-12)
        return cv.scores.sum() + cv.stderr.sum()

    assert_close(jax.grad(total)(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, 1e-4)
