"""Standard errors, intervals and p-values for means and regressions."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from .._inputs.arrays import rearranged
from .._inputs.data import Axis
from .._inputs.kinds import Data, Numbers, RowLabels
from .._inputs.options import check_choice
from .._runtime.control import constant
from .._runtime.precision import AnyArray
from .bootstrap import Plan, Seed, bootstrap, refit_changes, seed_numbers
from .contrasts import Contrasts
from .dependence import Dependence
from .ends import intervals
from .fitted import Fitted
from .pairing import Pair, SingleFit
from .results import Inference
from .sampling import has_repeats
from .sandwich import covariance, spread
from .student import CriticalValue, critical_value
from .terms import Terms

# The covariance of more contrasts than this would outgrow all else, so it is left out.
_LARGEST_COV, _LARGEST_BATCH_COV = 1024, 64


class _Option(NamedTuple):
    dependence: Dependence
    plan: Plan | None
    has_cov: bool = True


class _Own(NamedTuple):
    contrasts: AnyArray | None  # Of shape (k, p).
    fit: SingleFit | None  # For the bootstrap.


class _Shared(NamedTuple):
    critical: CriticalValue
    lags: AnyArray | None
    seed: Seed | None


def _inference(option: _Option, fitted: Fitted, own: _Own, shared: _Shared) -> Inference:
    (dependence, plan, has_cov), line, terms = option, fitted.live_line, Terms.of(fitted)
    if own.contrasts is None:
        contrasts, estimate = fitted.coefficients, line.estimates
    else:
        contrasts, estimate = constant(own.contrasts), line.values(own.contrasts)
    units, loadings = dependence.units(terms, shared.lags), terms.loadings(contrasts)
    s = spread(units, loadings)
    result = intervals(estimate, s, shared.critical)
    if has_cov:
        result = result._replace(cov=covariance(units, loadings, s.stderr))
    if plan is not None and own.fit is not None and shared.seed is not None:
        changes = refit_changes(plan, dependence, fitted, own.fit, shared.seed)
        result = bootstrap(plan, changes, contrasts, result, s, shared.critical, shared.seed)
    if fitted.problem.X is None and own.contrasts is None:
        return jax.tree.map(lambda leaf: leaf.reshape(()), result)
    return result


def inference_on(
    pair: Pair,
    contrasts: Any = None,
    at: Any = None,
    level: float = 0.95,
    method: str = "sandwich",
    n_boot: int = 1000,
    seed: int = 0,
) -> Inference:
    check_choice("method", method, ("sandwich", "bootstrap"))
    pair.check_unshrunk()
    plan, own = None, _Own(None, None)
    shared = _Shared(critical_value(float(level)), pair.lags, None)
    if method == "bootstrap":
        if pair.dependence.is_serial:
            raise ValueError(
                "The bootstrap takes `cluster`, such as blocks of time, but not `lags`."
            )
        plan = Plan.of(n_boot, level, has_repeats(pair.problem))
        own, shared = own._replace(fit=pair.fit), shared._replace(seed=seed_numbers(seed))
    if contrasts is None and at is None:
        fits_kernel = plan is None and pair.dependence == Dependence()
        option = _Option(pair.dependence, plan)
        result = pair.run(_inference, option, own, shared, fits_kernel, takes_numpy=plan is None)
        return result._replace(names=pair.names, groups=pair.group_labels)

    if contrasts is not None and at is not None:
        raise ValueError("Pass `contrasts` or `at`, not both.")
    wanted = Contrasts.of(pair, contrasts) if at is None else Contrasts.at(pair, at)
    own = own._replace(contrasts=wanted.padded())
    batch_ndim, count = wanted.matrix.ndim - 2, len(wanted.names)
    has_cov = count <= max(_LARGEST_BATCH_COV if batch_ndim else _LARGEST_COV, len(pair.names))
    option = _Option(pair.dependence, plan, has_cov)
    result = pair.run(_inference, option, own, shared, takes_numpy=plan is None and has_cov)

    def without_padding(leaf: Array) -> Array:
        return leaf[(..., *[slice(count)] * (leaf.ndim - batch_ndim))]

    result = jax.tree.map(lambda leaf: rearranged(without_padding, leaf), result)
    return result._replace(names=wanted.names, groups=pair.group_labels)


def inference(
    fit: SingleFit,
    X: Data,
    y: Data | None = None,
    *,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    cluster: RowLabels | None = None,
    lags: int | str | None = None,
    contrasts: Any = None,
    at: Any = None,
    level: float = 0.95,
    method: str = "sandwich",
    n_boot: int = 1000,
    seed: int = 0,
) -> Inference:
    """Standard errors, intervals and p-values that allow for skewness and the bias of clipping.

    The standard errors are constants under `jax.grad`.

    Args:
        fit: from `huber_mean` or `huber_regression`.
        X, y, axis, weights, counts, groups: the data that it was made on; for a mean or a formula,
            X alone. Other data is refused.
        cluster: a label for each row. Rows with one label may depend on each other.
        lags: how many rows apart the noise may be correlated, for rows in time order. "auto" is
            ⌊4(n/100)^(2/9)⌋.
        contrasts: what to estimate in place of the coefficients. A matrix whose rows act on the
            intercept and then the slopes; names of coefficients; or a dict or a table of rows
            by name, such as {"gap": {"a": 1, "b": -1}}.
        at: new rows of X, at which to estimate the mean of y.
        level: the intervals' coverage.
        method: "sandwich", or "bootstrap" to refit under `n_boot` sets of exponential counts.
        seed: of those counts.

    >>> import numpy as np, dahuber_jax as dh
    >>> x = np.random.default_rng(0).lognormal(size=200)
    >>> result = dh.inference(dh.huber_mean(x), x)
    >>> print(result.lower < np.exp(0.5) < result.upper)
    True
    """
    pair = Pair.of(fit, X, y, axis, weights, counts, groups, cluster, lags)
    return inference_on(pair, contrasts, at, level, method, n_boot, seed)
