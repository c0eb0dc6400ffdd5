"""Pairing a fit with its data again, and running a program on the pair if they belong together."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._estimators.dispatch import for_each_replication
from .._estimators.lasso import LassoPath
from .._estimators.mean import MeanFit
from .._estimators.regression import RegressionFit
from .._inputs.data import Axis, regression_problem, sample_problem
from .._inputs.narrowing import narrowed
from .._inputs.pairing import in_column_order
from .._model.problem import Flag, Problem
from .._runtime.precision import AnyArray, is_traced, jax_dtype, namespace
from .belonging import belongs
from .fitted import Fitted, Line, Model
from .results import Labels

T = TypeVar("T")
SingleFit = MeanFit | RegressionFit
Program = Callable[[Any, Fitted, Any], T]  # Of a static option, one replication, and arrays.


def slope_names(fit: RegressionFit) -> Labels:
    return fit.feature_names or tuple(f"x{j}" for j in range(fit.coef.shape[-1]))


def line_of(fit: SingleFit) -> Line:
    if isinstance(fit, MeanFit):
        estimates = fit.estimates
        coef = center = estimates[..., :0]
        # A truncated mean clips about 0.
        levels, taus = (0 * fit.mean if fit.loss is None else fit.mean,), (fit.tau,)
    else:
        estimates, coef, center = fit.estimates, fit.coef, fit.center
        steps = slice(1 + fit.settings.two_step)
        levels, taus = (fit.first_level, fit.level)[steps], (fit.tau, fit.intercept_tau)[steps]
    return Line(estimates, coef, center, levels, taus, fit.z, fit.status, fit.tol)


def _checked(
    static: tuple[Program[T], Model, Hashable], problem: Problem, extras: tuple[Line, Any]
) -> tuple[T, Flag]:
    (program, model, option), (line, arrays) = static, extras
    fitted = Fitted.of(model, line, problem)
    is_own = belongs(fitted)
    is_sound = is_own & ~jnp.isnan(line.taus[0])
    result = program(option, fitted, arrays)
    return jax.tree.map(lambda leaf: jnp.where(is_sound, leaf, jnp.nan), result), is_own


class Pair(NamedTuple):
    """A fit, and the data that it is said to have been made on."""

    fit: SingleFit
    problem: Problem

    @staticmethod
    def of(fit: SingleFit, X: Any, y: Any, axis: Axis, weights: Any, counts: Any) -> "Pair":
        """Rows with NaN are omitted: they were in the fit, or it is NaN itself."""
        if isinstance(fit, LassoPath) or not isinstance(fit, SingleFit):
            raise ValueError(
                f"`fit` must be a single mean, regression or Lasso fit, not a "
                f"{type(fit).__name__}. Take `.at(index)` of a path, or `.fit` of a "
                "cross-validation."
            )
        if isinstance(fit, MeanFit) != (y is None):
            raise ValueError(
                "Pass the data that was fitted: x for a mean, or X and y for a regression."
            )
        if fit.weighting == "weights" and counts is not None:
            raise ValueError("The fit was made with relative `weights`. Pass those, not `counts`.")
        if fit.weighting == "counts" and counts is None:
            weights, counts = None, weights  # The fit knows what they meant.

        if isinstance(fit, MeanFit):
            problem = sample_problem(X, axis, weights, counts, "omit")
        else:
            X = in_column_order(X, fit.feature_names)
            problem = regression_problem(X, y, weights, counts, "omit")
            if problem.size[1] != fit.coef.shape[-1]:
                raise ValueError(
                    f"`X` has {problem.size[1]} columns, but the fit has {fit.coef.shape[-1]}."
                )
        batch, own = np.shape(fit.tau), problem.y.shape[:-1]
        pairs = zip(own[::-1], batch[::-1], strict=False)
        if len(own) > len(batch) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(
                f"The data has batch shape {own}, but the fit has {batch}. Check `axis`."
            )
        return Pair(fit, problem)

    @property
    def is_mean(self) -> bool:
        return self.problem.X is None

    @property
    def model(self) -> Model:
        fit, settings = self.fit, self.fit.settings
        return Model(
            settings.loss,
            settings.fit_intercept,
            settings.two_step,
            fit.tau_is_fixed,
            settings.penalized,
            truncated=fit.loss is None,
            eps=float(np.finfo(fit.tau.dtype).eps),
        )

    @property
    def names(self) -> Labels:
        """What the fit's `estimates` are of."""
        if isinstance(self.fit, MeanFit):
            return ("mean",)
        return ("intercept",) * self.fit.fit_intercept + slope_names(self.fit)

    @property
    def unlabelled_fit(self) -> SingleFit:
        """The fit without its names, which would each compile a program."""
        if isinstance(self.fit, MeanFit):
            return self.fit
        return dataclasses.replace(self.fit, feature_names=None)

    def for_each(self, shared: AnyArray, core_ndim: int = 1) -> AnyArray:
        """An array with the fit's batch axes before its last `core_ndim`."""
        core = shared.shape[shared.ndim - core_ndim :]
        shape = np.shape(self.fit.tau) + core
        return shared if shared.shape == shape else namespace(shared).broadcast_to(shared, shape)

    def run(self, program: Program[T], option: Hashable = None, arrays: Any = None) -> T:
        """`program(option, fitted, arrays)` for each replication. `arrays` have the batch axes.

        Data that the fit was not made on is refused, or under a trace gives NaN.
        """
        line, problem = self._in_one_precision()
        static = program, self.model, option
        result, is_own = for_each_replication(_checked, static, problem, (line, arrays))
        if not is_traced(is_own) and not np.all(is_own := np.asarray(is_own)):
            where = f" in {np.sum(~is_own)} of {is_own.size} replications" * (is_own.size > 1)
            raise ValueError(
                f"The fit's equations do not hold on this data{where}, so it is not the data that "
                "was fitted. Pass the same rows of the same X and y, with the same `weights` or "
                "`counts`" + (" and `axis`." if self.is_mean else ".")
            )
        return result

    def check(self) -> None:
        """Refuse data that the fit was not made on."""
        self.run(_nothing)

    def _in_one_precision(self) -> tuple[Line, Problem]:
        """Where JAX sets the precision, wider data is centred before it is narrowed."""
        line, problem = line_of(self.fit), self.problem
        if namespace(*problem) is np and not is_traced(*jax.tree.leaves(line)):
            return line, problem
        dtype = jax_dtype(*(data for data in (problem.y, problem.X) if data is not None))
        if not self.model.intercept or self.model.truncated:
            return line, problem
        y, y_origin = narrowed(problem.y, -1, dtype)
        X, X_origin = (None, None) if self.is_mean else narrowed(problem.X, -2, dtype)
        origins = (
            None if X_origin is None else self.for_each(X_origin),
            None if y_origin is None else self.for_each(y_origin, 0),
        )
        return line._replace(origins=origins), problem._replace(y=y, X=X)


def _nothing(option: None, fitted: Fitted, arrays: None) -> None:
    return None
