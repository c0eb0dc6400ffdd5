"""Every public function beside the plain tool that its user would otherwise call.

    python -m benchmarks.functions [WORD ...]

One warm call on float64 NumPy data with lognormal noise, at a small size and a large one.
Studies are timed by `benchmarks.simulation`, and training steps by `benchmarks.training`.
"""

import sys
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import scipy.special
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import covariance, linear_model

import dahuber_jax as dh
from dahuber_jax import baselines, formula
from dahuber_jax import sklearn as wrappers

from .timing import Table, describe_machine, duration, interleaved, regressions

SIZES = (730, 61_000)
COLUMNS = 6


def samples(X, y):
    labels, half = np.arange(len(y)) % 20, len(y) // 2
    yield "huber(r, τ)", partial(dh.huber, y, 2.0), "SciPy's", partial(scipy.special.huber, 2.0, y)
    for function in (dh.solve_tau, dh.truncated_mean, dh.huber_mean, dh.whole_sample_loss):
        yield function.__name__, partial(function, y), "np.median", partial(np.median, y)
    yield (
        "huber_mean, 20 groups",
        partial(dh.huber_mean, y, groups=labels),
        "pandas' median",
        lambda: pd.Series(y).groupby(labels).median(),
    )
    for function in (baselines.median_of_means, baselines.trimmed_mean, baselines.catoni_mean):
        yield function.__name__, partial(function, y), "np.median", partial(np.median, y)
    welch = partial(scipy.stats.ttest_ind, equal_var=False)
    arms, tables = (y[:half], y[half:]), np.reshape(X[: len(X) // 10 * 10], (2, 30, -1))
    yield "compare", partial(dh.compare, *arms), "Welch's test", partial(welch, *arms)
    yield (
        "multiple_tests, 60 rows",
        partial(dh.multiple_tests, *tables),
        "Welch's tests",
        lambda: scipy.stats.false_discovery_control(welch(*tables).pvalue),
    )
    yield "huber_cov", partial(dh.huber_cov, X), "np.cov", partial(np.cov, X.T)
    yield (
        "summarize_errors",
        partial(dh.summarize_errors, y, 0),
        "np.quantile",
        partial(np.quantile, y, [0.5, 0.9, 0.99]),
    )


def linear(X, y):
    design, fit = sm.add_constant(X), dh.huber_regression(X, y)
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(y=y)
    lstsq, exact = partial(np.linalg.lstsq, design, y), sm.QuantReg(y, design)

    def robust():
        return sm.OLS(y, design).fit(cov_type="HC3")

    yield "huber_regression", partial(dh.huber_regression, X, y), "lstsq", lstsq
    yield "predict", partial(fit.predict, X), "X @ coef", lambda: X @ fit.coef
    yield "inference", partial(dh.inference, fit, X, y), "OLS, HC3", lambda: robust().conf_int()
    yield "summary", partial(dh.summary, fit, X, y), "OLS, HC3", lambda: robust().summary()
    yield "joint_test", partial(dh.joint_test, fit, X, y), "OLS, HC3", lambda: robust().f_pvalue
    yield (
        "influence",
        partial(dh.influence, fit, X, y),
        "OLS, Cook's",
        lambda: sm.OLS(y, design).fit().get_influence().cooks_distance,
    )
    yield (
        "formula.huber_regression",
        partial(formula.huber_regression, "y ~ a * b", frame),
        "statsmodels' ols",
        lambda: smf.ols("y ~ a * b", frame).fit(),
    )
    yield "expectile_regression", partial(dh.expectile_regression, X, y, 0.2), "lstsq", lstsq
    for function in (dh.quantile_regression, dh.shortfall_regression):
        yield function.__name__, partial(function, X, y, 0.2), "QuantReg", partial(exact.fit, 0.2)


def penalized(X, y):
    searched = partial(linear_model.LassoCV().fit, X, y)
    given = partial(linear_model.Lasso(0.1).fit, X, y)
    yield "huber_lasso, given", partial(dh.huber_lasso, X, y, 0.1), "Lasso", given
    yield "huber_lasso", partial(dh.huber_lasso, X, y), "LassoCV", searched
    yield "huber_lasso, MCP", partial(dh.huber_lasso, X, y, kind="mcp"), "LassoCV", searched
    yield "huber_lasso_cv", partial(dh.huber_lasso_cv, X, y), "LassoCV", searched
    path = partial(linear_model.lasso_path, X, y, alphas=50)
    yield "huber_lasso_path", partial(dh.huber_lasso_path, X, y), "lasso_path", path


def estimators(X, y):
    for ours, plain in [
        (wrappers.DAHuberRegressor(), linear_model.LinearRegression()),
        (wrappers.DAHuberLasso(penalty=0.1), linear_model.Lasso(0.1)),
        (wrappers.DAHuberLassoCV(), linear_model.LassoCV()),
        (wrappers.DAHuberCovariance(), covariance.LedoitWolf()),
    ]:
        names = type(ours).__name__, type(plain).__name__
        yield names[0], partial(ours.fit, X, y), names[1], partial(plain.fit, X, y)


def draws(X, y):
    key, rng = jax.random.key(0), np.random.default_rng(0)
    for name, arguments in [
        *[(name, ()) for name in ("normal", "lognormal", "pareto")],
        *[(name, (3.0,)) for name in ("student_t", "multivariate_t")],
        *[(name, (0.5,)) for name in ("ar1", "equicorrelated")],
        ("skewed_t", ()),
    ]:
        sampler = getattr(dh.distributions, name)
        draw = jax.jit(lambda key, sampler=sampler, rest=arguments: sampler(key, X.shape, *rest))
        yield name, partial(draw, key), "NumPy's normal", partial(rng.normal, size=X.shape)


def main():
    describe_machine()
    columns = [text for n in SIZES for text in (f"{n:,} × {COLUMNS}", "over the plain")]
    table = Table("call", "plain tool", *columns, first=26, width=16)
    data = [[part[0] for part in regressions(1, n, COLUMNS)] for n in SIZES]
    for topic in (samples, linear, penalized, estimators, draws):
        if sys.argv[1:] and topic.__name__ not in sys.argv[1:]:
            continue
        for rows in zip(*(topic(X, y) for X, y in data), strict=True):
            times = [interleaved(ours, plain, budget=0.2, least=3) for _, ours, _, plain in rows]
            cells = [text for a, b in times for text in (duration(a), f"{a / b:.2g}")]
            table.row(rows[0][0], rows[0][2], *cells)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
