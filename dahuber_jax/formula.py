"""Regressions from a formula and a frame, by formulaic. Install the extra `formula`.

`predict`, `inference`, `joint_test`, `summary` and `influence` take a frame in place of X and y.

>>> import numpy as np, pandas as pd, dahuber_jax as dh
>>> from dahuber_jax import formula
>>> data = pd.DataFrame({"x": np.arange(60) % 7, "g": list("abc") * 20})
>>> data["y"] = data.x + 5 * (data.g == "c") + np.random.default_rng(0).normal(0, 0.1, 60)
>>> fit = formula.huber_regression("y ~ x + C(g)", data)
>>> print(fit.predict(pd.DataFrame({"x": [2], "g": ["c"]})).round())
[7.]
>>> print(dh.joint_test(fit, data, "C(g)").pvalue < 0.05)
True
"""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import formulaic
import jax
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.context import capture_context
from jaxtyping import Bool

from ._estimators import lasso, regression, tails
from ._estimators.fits import STATIC
from ._inputs.frames import as_frame, is_table
from ._inputs.pairing import aligned, per_row
from ._runtime.precision import AnyArray

__all__ = [
    "Formula",
    "LassoFit",
    "RegressionFit",
    "ShortfallFit",
    "TailFit",
    "expectile_regression",
    "huber_lasso",
    "huber_regression",
    "quantile_regression",
    "shortfall_regression",
]

Rows = Bool[np.ndarray, " n"]


def _as_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame | Mapping):
        return pd.DataFrame(data)
    if not is_table(data):
        raise ValueError(
            f"`data` must be a frame or a dict of columns, not a {type(data).__name__}."
        )
    return as_frame(data).to_pandas()  # type: ignore[union-attr]


def _columns(data: pd.DataFrame, per_row_options: Mapping[str, Any]) -> dict[str, Any]:
    """Each option's values in the frame's order. Text names a column."""
    names = {name: value for name, value in per_row_options.items() if isinstance(value, str)}
    for name, column in names.items():
        if column not in data:
            raise ValueError(f"`{name}` names the column {column!r}, which the data lacks.")
    return {
        name: data[value] if name in names else aligned(value, name, data.index)
        for name, value in per_row_options.items()
    }


def _complete_rows(data: pd.DataFrame, variables: set[str], options: Mapping[str, Any]) -> Rows:
    """Those with every variable, and with a positive weight."""
    is_kept = data[[name for name in data if name in variables]].notna().all(axis=1).to_numpy()
    for name in ("weights", "counts"):
        if options.get(name) is not None and np.ndim(options[name]):
            weights = np.asarray(per_row(options[name], name, len(data))).reshape(-1, len(data))
            is_kept = is_kept & (np.nan_to_num(weights) != 0).any(axis=0)
    return is_kept


def _evaluated(spec: Any, data: pd.DataFrame, is_kept: Rows, context: Mapping[str, Any]) -> Any:
    """The model matrices of the kept rows, whose index is their positions."""
    rows = data.reset_index(drop=True)[is_kept]
    for name in rows.select_dtypes("category"):
        rows[name] = rows[name].cat.remove_unused_categories()
    with warnings.catch_warnings():
        # formulaic would count a new category as the first one.
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            return formulaic.model_matrix(spec, rows, context=context)
        except DataMismatchWarning as warning:
            found = str(warning).partition(". They")[0]
            raise ValueError(f"The data has a category that the fit has not. {found}.") from None
        except FormulaicError as error:
            raise ValueError(f"The formula does not suit the data: {error}") from error


def _in_every_row(matrix: Any, data: pd.DataFrame) -> pd.DataFrame:
    """A model matrix without its intercept, and with NaN in the rows that it left out."""
    table = pd.DataFrame(matrix).drop(columns="Intercept", errors="ignore")
    return table.reindex(range(len(data))).set_axis(data.index)


def _arrays(matrices: Any, data: pd.DataFrame, options: Mapping[str, Any]) -> dict[str, Any]:
    """X, y and the options, each with all of the data's rows, so that they stay paired."""
    X, y = _in_every_row(matrices.rhs, data), _in_every_row(matrices.lhs, data)
    arrays = {"X": X, "y": y, **options}
    is_kept = y.notna().all(axis=1).to_numpy()
    for name in {"groups", "cluster"} & options.keys():
        if isinstance(labels := options[name], pd.Series) and len(labels) == len(data):
            # A row that is left out may lack its label too.
            is_lacking = ~is_kept & labels.isna().to_numpy()
            arrays[name] = labels.mask(is_lacking, labels.iloc[is_kept.argmax()])
    return arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A formula, with the categories and the transforms' constants that the fitted data gave it.

    Attributes:
        spec: formulaic's, for both sides.
        context: the caller's own functions and values that the formula names.
        columns: those that the fit took its `weights`, `counts` or `groups` from.
    """

    text: str
    spec: Any = dataclasses.field(repr=False)
    context: dict[str, Any] = dataclasses.field(repr=False)
    columns: dict[str, str] = dataclasses.field(repr=False)

    @property
    def columns_of_terms(self) -> dict[str, list[str]]:
        """The names of each term's coefficients."""
        return {str(part.term): list(part.columns) for part in self.spec.rhs.structure}

    def predictors(self, data: Any) -> pd.DataFrame:
        """X for these rows; NaN where a variable is missing."""
        data, spec = _as_pandas(data), self.spec.rhs
        is_kept = _complete_rows(data, spec.required_variables, {})
        return _in_every_row(_evaluated(spec, data, is_kept, self.context), data)

    def arrays(self, data: Any, **per_row_options: Any) -> dict[str, Any]:
        """X, y and the options, as the fit had them."""
        data = _as_pandas(data)
        given = {name: value for name, value in per_row_options.items() if value is not None}
        options = _columns(data, per_row_options | self.columns | given)
        is_kept = _complete_rows(data, self.spec.required_variables, options)
        return _arrays(_evaluated(self.spec, data, is_kept, self.context), data, options)


class _TakesFrames(regression.RegressionFit):
    formula: Formula | None

    def unlabelled(self) -> Self:
        return dataclasses.replace(super().unlabelled(), formula=None)  # type: ignore[call-arg]

    def predict(self, X: Any) -> AnyArray:
        """The fitted values at the rows of a frame; NaN where a variable is missing."""
        return super().predict(X if self.formula is None else self.formula.predictors(X))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegressionFit(_TakesFrames, regression.RegressionFit):
    """A regression that knows its `formula`. `feature_names` are those of the model's columns."""

    formula: Formula | None = dataclasses.field(metadata=STATIC, kw_only=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoFit(_TakesFrames, lasso.LassoFit):
    """A Lasso fit that knows its `formula`."""

    formula: Formula | None = dataclasses.field(metadata=STATIC, kw_only=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TailFit(_TakesFrames, tails.TailFit):
    """An expectile or a quantile that knows its `formula`."""

    formula: Formula | None = dataclasses.field(metadata=STATIC, kw_only=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShortfallFit(_TakesFrames, tails.ShortfallFit):
    """An expected shortfall that knows its `formula`, as its `quantile` does."""

    formula: Formula | None = dataclasses.field(metadata=STATIC, kw_only=True)


def _fitted(
    estimator: Callable[..., regression.RegressionFit],
    text: str,
    data: Any,
    scope: Mapping[str, Any],
    options: dict[str, Any],
) -> dict[str, Any]:
    """The fields of the fit, with its formula."""
    if fixed := options.keys() & {"fit_intercept", "nan_policy"}:
        raise ValueError(
            f"A formula takes no `{fixed.pop()}`. It omits rows with missing values, and has an "
            "intercept unless it says '+ 0'."
        )
    data = _as_pandas(data)
    given = {name: options.pop(name) for name in options.keys() & {"weights", "counts", "groups"}}
    per_row_options = _columns(data, given)
    is_kept = _complete_rows(data, set(), per_row_options)
    matrices = _evaluated(text, data, is_kept, scope)
    if not hasattr(matrices, "lhs") or not isinstance(matrices.rhs, formulaic.ModelMatrix):
        raise ValueError(f"The formula must have the form 'y ~ x', but it is {text!r}.")
    if len(matrices.lhs) < is_kept.sum():
        # Categories and transforms must learn only from the rows that are fitted.
        is_kept = _complete_rows(data, matrices.model_spec.required_variables, per_row_options)
        matrices = _evaluated(text, data, is_kept, scope)
    spec, arrays = matrices.model_spec, _arrays(matrices, data, per_row_options)
    if arrays["y"].shape[1] != 1:
        raise ValueError(f"The response must be one column of numbers, not {list(arrays['y'])}.")
    if not arrays["X"].shape[1] and "level" not in options:
        raise ValueError("The formula has no predictors. Use `huber_mean`.")

    intercept = "Intercept" in spec.rhs.column_names
    fit = estimator(**arrays, **options, fit_intercept=intercept, nan_policy="omit")
    names = {
        v.partition(".")[0]
        for side in (spec.lhs, spec.rhs)
        for v in side.variables
        if v.source == "context"
    }
    # A module cannot be pickled, and formulaic has NumPy already.
    context = {name: scope[name] for name in names if scope[name] is not TRANSFORMS.get(name)}
    columns = {name: value for name, value in given.items() if isinstance(value, str)}
    return vars(fit) | {"formula": Formula(text, spec, context, columns)}


def huber_regression(formula: str, data: Any, **options: Any) -> RegressionFit:
    """`dahuber_jax.huber_regression` from a formula, such as "log(y) ~ x * C(g) + bs(t, df=4)".

    Rows that lack a variable of the formula are omitted.

    Args:
        data: a pandas, polars or Arrow frame, or a dict of columns.
        options: those of that function. `weights`, `counts` and `groups` may name a column, which
            `inference` then reads by itself.
    """
    scope = capture_context(1) or {}
    return RegressionFit(**_fitted(regression.huber_regression, formula, data, scope, options))


def huber_lasso(formula: str, data: Any, penalty: Any = None, **options: Any) -> LassoFit:
    """`dahuber_jax.huber_lasso` from a formula. The arguments are as in `huber_regression`."""
    scope, options["penalty"] = capture_context(1) or {}, penalty
    return LassoFit(**_fitted(lasso.huber_lasso, formula, data, scope, options))


def expectile_regression(formula: str, data: Any, level: Any, **options: Any) -> TailFit:
    """`dahuber_jax.expectile_regression` from a formula, as in `huber_regression`."""
    scope, options["level"] = capture_context(1) or {}, level
    return TailFit(**_fitted(tails.expectile_regression, formula, data, scope, options))


def quantile_regression(formula: str, data: Any, level: Any, **options: Any) -> TailFit:
    """`dahuber_jax.quantile_regression` from a formula, as in `huber_regression`."""
    scope, options["level"] = capture_context(1) or {}, level
    return TailFit(**_fitted(tails.quantile_regression, formula, data, scope, options))


def shortfall_regression(formula: str, data: Any, level: Any, **options: Any) -> ShortfallFit:
    """`dahuber_jax.shortfall_regression` from a formula, as in `huber_regression`."""
    scope, options["level"] = capture_context(1) or {}, level
    fields = _fitted(tails.shortfall_regression, formula, data, scope, options)
    fields["quantile"] = TailFit(**vars(fields["quantile"]), formula=fields["formula"])
    return ShortfallFit(**fields)
