"""Pairing a fit with its data again, and running a program on the pair if they belong together."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._estimators.dispatch import for_each_replication, in_numpy
from .._estimators.lasso import LassoPath
from .._estimators.mean import MeanFit
from .._estimators.regression import RegressionFit
from .._estimators.tails import ShortfallFit, TailFit
from .._inputs.arrays import for_reading
from .._inputs.data import Axis, sample_problem, tail_problem, with_groups
from .._inputs.narrowing import narrowed
from .._inputs.pairing import in_column_order
from .._model.problem import Flag, Problem
from .._runtime.policy import PORTABLE, Policy, is_off_host
from .._runtime.precision import AnyArray, is_traced, jax_dtype, namespace
from .belonging import belongs
from .dependence import Dependence
from .fitted import Fitted, Line, Model, is_small
from .results import Labels
from .sampling import with_dependence
from .tails import Tail

T = TypeVar("T")
SingleFit = MeanFit | RegressionFit
# Of a static option, one replication, arrays of its own, and arrays that the batch shares.
Program = Callable[[Any, Fitted, Any, Any], T]

_KERNEL_BATCH = 64  # A kernel runs three times as fast, but takes twice as long to compile.


class Formula(Protocol):
    """What a fit from `dahuber_jax.formula` holds as its `formula`."""

    @property
    def columns_of_terms(self) -> Mapping[str, list[str]]: ...

    def predictors(self, data: Any) -> Any: ...

    def arrays(self, data: Any, **per_row: Any) -> dict[str, Any]: ...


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
    tail = Tail(fit.tail_level) if isinstance(fit, TailFit) else None
    if isinstance(fit, ShortfallFit):
        tail = Tail(fit.tail_level, fit.quantile.level - fit.level, fit.quantile.coef - coef)
    return Line(estimates, coef, center, levels, taus, fit.z, fit.status, fit.tol, tail=tail)


class _Static(NamedTuple):
    program: Program[Any]
    model: Model
    option: Hashable
    policy: Policy = PORTABLE  # The runtime fills this in.


def _checked(
    static: _Static, problem: Problem, extras: tuple[Line, Any], shared: tuple[Any]
) -> tuple[Any, Flag]:
    """The program's result, and whether the data is the fit's own."""
    line, own = extras
    fitted = Fitted.of(static.model._replace(policy=static.policy), line, problem)
    is_own = belongs(fitted)
    is_sound = is_own & ~fitted.xp.isnan(line.taus[0])
    result = static.program(static.option, fitted, own, *shared)
    return jax.tree.map(lambda leaf: fitted.xp.where(is_sound, leaf, jnp.nan), result), is_own


def _quickly_checked(static: _Static, problem: Problem, *arrays: Any) -> tuple[Any, Flag]:
    """Also whether it gave up, which a quick program says with NaN."""
    quick = static._replace(model=static.model._replace(is_quick=True))
    result, is_own = _checked(quick, problem, *arrays)
    has_nan = jnp.isnan(jnp.concatenate(list(map(jnp.ravel, jax.tree.leaves(result))))).any()
    line, _ = arrays[0]
    return (result, is_own), has_nan & ~jnp.isnan(line.taus[0])


def _nothing(*_: Any) -> None:
    return None


def _problem(fit: SingleFit, X: Any, y: Any, axis: Axis, weights: Any, counts: Any) -> Problem:
    """Rows with NaN are omitted: they were in the fit, or it is NaN itself."""
    if isinstance(fit, MeanFit) != (y is None):
        raise ValueError(
            "Pass the data that was fitted: x for a mean, or X and y for a regression."
        )
    if fit.weighting == "weights" and counts is not None:
        raise ValueError("The fit was made with relative `weights`. Pass those, not `counts`.")
    if fit.weighting == "counts" and counts is None:
        weights, counts = None, weights  # The fit knows what they meant.
    if isinstance(fit, MeanFit):
        return sample_problem(X, axis, weights, counts, "omit")
    X = None if X is None else in_column_order(X, fit.feature_names)
    problem = tail_problem(X, y, weights, counts, "omit")
    if problem.size[1] != fit.coef.shape[-1]:
        raise ValueError(
            f"`X` has {problem.size[1]} columns, but the fit has {fit.coef.shape[-1]}."
        )
    return problem


def _check_batch(fit: SingleFit, problem: Problem) -> None:
    batch, own, labels = np.shape(fit.tau), problem.y.shape[:-1], fit.group_labels
    if problem.groups is not None:
        if labels != tuple(problem.groups.labels) or batch[-1:] != (len(labels),):
            raise ValueError("`groups` must have the labels that the fit was made with.")
        batch = batch[:-1]
    elif labels is not None and batch[-1:] == (len(labels),):
        raise ValueError(
            "The fit was made with `groups`. Pass them to `inference`, `joint_test` or `summary`; "
            "or pick one group, with jax.tree.map(lambda leaf: leaf[i], fit), and pass its rows."
        )
    sizes = zip(own[::-1], batch[::-1], strict=False)
    if len(own) > len(batch) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"The data has batch shape {own}, but the fit has {batch}. Check `axis`.")


class Pair(NamedTuple):
    """A fit, and the data that it is said to have been made on."""

    fit: SingleFit
    problem: Problem
    dependence: Dependence
    lags: np.ndarray | None

    @staticmethod
    def of(
        fit: SingleFit,
        X: Any,
        y: Any,
        axis: Axis,
        weights: Any,
        counts: Any,
        groups: Any = None,
        cluster: Any = None,
        lags: int | str | None = None,
    ) -> "Pair":
        """From the arguments of `inference`."""
        if isinstance(fit, LassoPath) or not isinstance(fit, SingleFit):
            raise ValueError(
                f"`fit` must be a single mean, regression or Lasso fit, not a "
                f"{type(fit).__name__}. Take `.at(index)` of a path, or `.fit` of a "
                "cross-validation."
            )
        if y is None and (formula := getattr(fit, "formula", None)):
            given = formula.arrays(
                X, weights=weights, counts=counts, groups=groups, cluster=cluster
            )
            return Pair.of(fit, axis=axis, lags=lags, **given)
        if y is None and isinstance(fit, TailFit) and not fit.coef.shape[-1]:
            X, y = None, X  # One sample may come first, as a mean's does.
        problem = with_groups(_problem(fit, X, y, axis, weights, counts), groups, X, y)
        _check_batch(fit, problem)
        return Pair(jax.tree.map(for_reading, fit), *with_dependence(problem, cluster, lags, X, y))

    @property
    def is_mean(self) -> bool:
        return self.problem.X is None

    @property
    def formula(self) -> Formula | None:
        return getattr(self.fit, "formula", None)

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
            method=settings.method,
        )

    @property
    def names(self) -> Labels:
        """What the fit's `estimates` are of."""
        if isinstance(self.fit, MeanFit):
            return ("mean",)
        return ("intercept",) * self.fit.fit_intercept + slope_names(self.fit)

    @property
    def group_labels(self) -> Labels | None:
        return self.problem.groups and self.fit.group_labels  # type: ignore[return-value]

    def for_each(self, array: AnyArray, core_ndim: int, name: str) -> AnyArray:
        """The array with the fit's batch axes before its last `core_ndim`."""
        batch, split = np.shape(self.fit.tau), array.ndim - core_ndim
        try:
            return namespace(array).broadcast_to(array, batch + array.shape[split:])
        except ValueError:
            raise ValueError(
                f"`{name}` has batch shape {array.shape[:split]}, but the fit has {batch}."
            ) from None

    def run(
        self,
        program: Program[T],
        option: Hashable = None,
        own: Any = None,
        shared: Any = None,
        fits_kernel: bool = False,
        takes_numpy: bool = False,
    ) -> T:
        """`program(option, fitted, own, shared)` for each replication. `own` has the batch axes.

        Data that the fit was not made on is refused, or under a trace gives NaN.
        `fits_kernel` says that the program has no sort, scatter or factorisation of its own,
        and `takes_numpy` that it also runs on NumPy arrays.
        """
        line, problem = line_of(self.fit), self.problem
        quick = _quickly_checked if fits_kernel and np.size(line.z) >= _KERNEL_BATCH else None
        run: Callable[..., Any] = functools.partial(for_each_replication, quick=quick)
        if any(map(is_off_host, jax.tree.leaves((line, problem.fields(), own)))):
            (line, problem), run = (
                self._centered(line),
                for_each_replication,
            )  # A kernel has no derivatives.
        elif takes_numpy and line.z.ndim == 0 and is_small(problem.size[0], len(line.estimates)):
            run = in_numpy
        static = _Static(program, self.model, option)
        result, is_own = run(_checked, static, problem, (line, own), (shared,))
        if not is_traced(is_own) and (count := np.count_nonzero(~np.asarray(is_own))):
            where = f" in {count} of {is_own.size} fits" * (is_own.size > 1)
            raise ValueError(
                f"The fit's equations do not hold on this data{where}, so it is not the data that "
                "was fitted. Pass the same rows of the same X and y, with the same `weights` or "
                "`counts`" + (" and `axis`." if self.is_mean else ".")
            )
        return result

    def check(self) -> None:
        """Refuse data that the fit was not made on."""
        self.run(_nothing, takes_numpy=True)

    def check_unshrunk(self) -> None:
        if self.model.is_shrunk:
            raise ValueError(
                "`fit` is shrunk toward 0, so intervals and tests would be wrong. Use a fit from "
                "`huber_mean` or `huber_regression`."
            )

    def _centered(self, line: Line) -> tuple[Line, Problem]:
        """Inside a JAX program, wider data is centred before it is narrowed."""
        problem = self.problem
        if not self.model.intercept or self.model.truncated:
            return line, problem
        dtype = jax_dtype(*(data for data in (problem.y, problem.X) if data is not None))
        y, y_origin = narrowed(problem.y, -1, dtype)
        X, X_origin = (None, None) if self.is_mean else narrowed(problem.X, -2, dtype)

        def for_each_fit(origin: AnyArray | None, core_ndim: int) -> AnyArray | None:
            if origin is not None and problem.groups is not None:
                origin = namespace(origin).expand_dims(origin, -1 - core_ndim)
            return None if origin is None else self.for_each(origin, core_ndim, "X")

        origins = for_each_fit(X_origin, 1), for_each_fit(y_origin, 0)
        return line._replace(origins=origins), problem._replace(y=y, X=X)
