"""The public estimators without a penalty."""

from typing import Any

import numpy as np

from .._inputs.arrays import column_names
from .._inputs.data import Axis, observation_count, regression_problem, sample_problem, with_options
from .._inputs.options import as_loss, check_choice, linear_settings
from .._model.losses import Loss, huber
from .._model.problem import Settings
from .._model.tau import TAU_METHODS
from .._solvers.catalog import MEAN, REGRESSION, TRUNCATION
from .dispatch import fit
from .fits import MeanFit, RegressionFit


def solve_tau(
    r: Any,
    z: Any = None,
    *,
    axis: Axis = None,
    method: str = "newton",
    weights: Any = None,
    nan_policy: str = "propagate",
) -> Any:
    """The τ at which Σ min(r²/τ², 1) = z; 0 if no more than z residuals are nonzero.

    Args:
        r: the residuals.
        z: the right side, between 0 and n. The default is log n.
        axis: the axes that hold one sample, as in `jnp.mean`.
        method: "newton", which is exact in a few passes, or "bisection".
        weights, nan_policy: as in `huber_mean`.

    >>> import dahuber_jax as dh
    >>> print(round(dh.solve_tau([-1, 1] * 50), 6))
    4.659906
    """
    check_choice("method", method, TAU_METHODS)
    problem = with_options(sample_problem(r, axis, weights, nan_policy, name="r"), z=z)
    return fit(TRUNCATION, Settings(method=method), problem, lambda solved: solved.first.tau)


def truncated_mean(
    x: Any, *, axis: Axis = None, z: Any = None, weights: Any = None, nan_policy: str = "propagate"
) -> MeanFit:
    """The mean of x clipped to ±τ, where τ is `solve_tau(x, z)`.

    It shrinks toward 0, so it suits data whose mean is small beside its spread. Otherwise use
    `huber_mean`, whose arguments these are.

    >>> import dahuber_jax as dh
    >>> print(round(dh.truncated_mean([0, 1, 2, 3, 100]).mean, 4))
    2.1586
    """
    problem = with_options(sample_problem(x, axis, weights, nan_policy), z=z)
    return fit(TRUNCATION, Settings(method="newton"), problem, lambda s: MeanFit.of(s, None))


def huber_mean(
    x: Any,
    *,
    axis: Axis = None,
    z: Any = None,
    tau: Any = None,
    loss: Loss | str = huber,
    weights: Any = None,
    nan_policy: str = "propagate",
    tol: Any = None,
    max_iter: Any = None,
) -> MeanFit:
    """The tuning-free mean: Σ ψ_τ(x − μ) = 0 and Σ min((x − μ)²/τ², 1) = z.

    Numeric options may be arrays, which broadcast over the batch.

    Args:
        x: the data.
        axis: the axes that hold one sample, as in `jnp.mean`. The others are a batch.
        z: about how many observations may be clipped. The default is log n.
        tau: a fixed threshold, in place of the τ equation.
        loss: a `Loss` or its name.
        weights: how many times each observation counts. They broadcast against x, or lie along
            the one `axis`.
        nan_policy: "propagate" gives a NaN fit, "omit" drops the observation, "raise" raises.
        tol: the relative error allowed in the equations; 1e-7 in float64, 1e-4 in float32.
        max_iter: the most iterations to take.

    >>> import dahuber_jax as dh
    >>> fit = dh.huber_mean([0, 1, 2, 3, 100])
    >>> print(round(fit.mean, 6), round(fit.tau, 6))
    2.432423 3.729693
    """
    settings, problem = Settings(as_loss(loss)), sample_problem(x, axis, weights, nan_policy)
    problem = with_options(problem, z=z, tau=tau, tol=tol, max_iter=max_iter)
    return fit(MEAN, settings, problem, lambda s: MeanFit.of(s, settings.loss, tau is not None))


def huber_regression(
    X: Any,
    y: Any,
    *,
    method: str = "one_step",
    fit_intercept: bool = True,
    z: Any = None,
    tau: Any = None,
    loss: Loss | str = huber,
    weights: Any = None,
    nan_policy: str = "propagate",
    tol: Any = None,
    max_iter: Any = None,
) -> RegressionFit:
    """Linear regression with a threshold τ that comes from the residuals.

    Args:
        X: the predictors, of shape (..., n, d), without a column of ones.
        y: the response, of shape (..., n). The leading axes broadcast against X's.
        method: "one_step" estimates the conditional mean under any noise. "two_step" fits the
            slopes at τ = 1.345 robust standard deviations and then the intercept; it is more
            accurate if the noise is independent of X, and biased if not.
        fit_intercept: whether the model has an intercept.
        z: the right side of the τ equation. With one step the default is
            min(p + log n, (n − p)/2), for a design of rank p; with two, log n for the intercept.
        tau: a fixed threshold; with two steps, that of the slopes.
        loss, weights, nan_policy, tol, max_iter: as in `huber_mean`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(2000, 2))
    >>> y = 1 + X @ [2, -1] + rng.standard_t(2, 2000)
    >>> print(dh.huber_regression(X, y).coef.round())
    [ 2. -1.]
    """
    settings = linear_settings(loss, method, fit_intercept)
    problem = regression_problem(X, y, weights, nan_policy)
    n, p = observation_count(problem), problem.X.shape[-1] + settings.fit_intercept
    most = n.max() if isinstance(n, np.ndarray | np.generic) else problem.y.shape[-1]
    if most <= p:
        raise ValueError(
            f"`X` has {most:g} rows for {p} coefficients, which any data would fit exactly. "
            "Use `huber_lasso`, or fewer columns."
        )
    problem = with_options(problem, z=z, tau=tau, tol=tol, max_iter=max_iter)
    names = column_names(X)
    return fit(
        REGRESSION,
        settings,
        problem,
        lambda s: RegressionFit.of(s, settings, tau is not None, names),
    )
