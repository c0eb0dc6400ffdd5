"""SCAD and MCP. The shape is 100 × 150 wherever it can be."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads

import dahuber_jax as dh
from benchmarks import certificate, selection, stress
from dahuber_jax import formula
from dahuber_jax.sklearn import DAHuberLasso, DAHuberLassoCV

from .helpers import assert_close, assert_same_fit, data, silence, values

SHAPE = (100, 150)
each_kind = pytest.mark.parametrize(
    "kind", ["mcp", pytest.param("scad", marks=pytest.mark.exhaustive)]
)


@pytest.mark.parametrize("kind", ["scad", "mcp"])
def test_orthonormal_columns_give_the_published_thresholding_rules(rng, kind):
    X = np.linalg.qr(np.c_[np.ones(100), rng.normal(size=(100, 12))])[0][:, 1:] * 10
    slopes = np.linspace(0.3, 4.7, 12) * (-1) ** np.arange(12)
    size, soft = np.abs(slopes), np.maximum(np.abs(slopes) - 1, 0)
    rules = {
        "mcp": np.where(size > 3, size, 1.5 * soft),
        "scad": np.select([size <= 2, size <= 3.7], [soft, (2.7 * size - 3.7) / 1.7], size),
    }
    fit = dh.huber_lasso(X, X @ slopes, 1.0, kind=kind, tau=np.inf)
    assert_close(fit.coef, np.sign(slopes) * rules[kind])
    assert fit.kind == kind


@each_kind
def test_a_batch_is_stationary_with_weights_factors_and_a_ridge(rng, kind):
    X, y, _ = selection.draw(20, SHAPE, 5, 0.7, "t(3)")
    options = {"penalty_factor": np.r_[0, rng.uniform(0.5, 2, 149)], "ridge": 0.01}
    weights, penalties = rng.lognormal(0, 0.5, 100), np.geomspace(0.1, 1, 20)
    fit = dh.huber_lasso(X, y, penalties, kind=kind, method="two_step", weights=weights, **options)
    assert certificate.certified(fit, X, y, weights, **options).all()
    as_lasso = dh.LassoFit(**vars(fit) | {"kind": "l1"})
    # At the largest penalty every slope is below its threshold, where SCAD is the Lasso.
    assert not certificate.certified(as_lasso, X, y, weights, **options)[:-1].any()


@each_kind
def test_the_automatic_penalty_recovers_the_true_columns_in_any_units(kind):
    X, y, slopes = selection.draw(40, SHAPE, 5, 0.5, "normal")
    fit = dh.huber_lasso(X, y, kind=kind)
    assert certificate.certified(fit, X, y).all()
    assert fit.coef[slopes != 0].all()
    assert np.count_nonzero(fit.coef[slopes == 0]) < 0.1 * np.count_nonzero(fit.coef)
    error = np.linalg.norm(fit.coef - slopes, axis=1).mean()
    assert error < 1.3 * selection.oracle_error(X, y, slopes)
    assert_close(dh.huber_lasso(X * 1e3, y * 1e-6 + 1, kind=kind).coef * 1e9, fit.coef, 1e-4)


@each_kind
def test_no_signal_no_noise_and_a_wild_value(kind):
    X, noise, _ = selection.draw(40, SHAPE, 0, 0, "lognormal")
    assert np.mean(dh.huber_lasso(X, noise, kind=kind).coef.any(axis=1)) <= 0.1
    with silence():
        exact = dh.huber_lasso(X[:8], 3 * X[:8, :, 0] - X[:8, :, 1], kind=kind)
    assert exact.converged.all()
    assert_close(exact.coef, np.broadcast_to(np.r_[3, -1, np.zeros(148)], (8, 150)))
    y = 3 * X[..., 0] + noise
    fits = [dh.huber_lasso(X, y + wild * (np.arange(100) == 0), kind=kind) for wild in (1e8, 1e15)]
    assert fits[0].coef[:, 0].all()
    assert_same_fit(*fits)


@pytest.mark.exhaustive
def test_a_path_and_cross_validation_give_the_single_fits():
    (X,), (y,), (slopes,) = selection.draw(1, SHAPE, 5, 0.5, "t(3)")
    cv = dh.huber_lasso_cv(X, y, kind="mcp")
    assert 0 < cv.scores.argmin() < 49
    assert cv.fit.coef[slopes != 0].all()
    path = dh.huber_lasso_path(X, y, kind="mcp")
    assert certificate.certified(path, X, y).all()
    assert_close(values(path)[:25], values(dh.huber_lasso(X, y, path.penalty[:25], kind="mcp")))


@pytest.mark.usefixtures("x64")
@each_kind
def test_derivatives_where_the_penalty_bends(kind):
    X, y = data(n=60, d=4)
    fit = functools.partial(dh.huber_lasso, kind=kind, tol=1e-12)
    bend = np.abs(fit(X, y, 0.55).coef) * X.std(axis=0) / 0.55
    assert np.any((bend > 1) & (bend < 3))

    def estimates(X, y, penalty, factor):
        return values(fit(X, y, penalty, penalty_factor=factor))

    check_grads(jax.jit(estimates), (X, y, 0.55, np.ones(4)), 1, ["rev"], eps=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "cell",
    [
        ("mcp_one_step", np.float32, (20, 30), "weights"),
        ("scad_two_step", np.float64, (20, 30), None),
    ],
    ids=lambda cell: cell[0],
)
def test_hard_problems_make_no_false_claim(rng, cell):
    fit, holds, _ = stress.run_cell(rng, cell[0], "huber", *cell[1:], 400)
    assert holds[fit.converged].all()
    assert fit.converged.mean() >= 0.95


def test_the_wrappers_the_formula_and_the_summary_take_the_kind():
    X, y = data(n=100, d=12)
    fit = dh.huber_lasso(X, y, 0.3, kind="mcp")
    assert np.array_equal(DAHuberLasso(0.3, kind="mcp").fit(X, y).coef_, fit.coef)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    by_formula = formula.huber_lasso("y ~ .", frame, 0.3, kind="mcp")
    assert_same_fit(by_formula, fit)
    assert "MCP" in dh.summary(by_formula, frame).title
    with pytest.raises(ValueError, match="`kind`"):
        DAHuberLassoCV(kind="l0").fit(X, y)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="`kind`"):
        dh.huber_lasso(*data(), kind="l0")
