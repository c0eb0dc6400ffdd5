"""The result of `inference`, and how results become labelled tables."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

from .student import Values

if TYPE_CHECKING:
    import pandas

Labels = tuple[Hashable, ...]


def labelled_frame(
    columns: Mapping[str, Values], names: Labels | None, groups: Labels | None = None
) -> "pandas.DataFrame":
    """A row for each entry of the columns, which share a shape.

    `names` labels the last axis, or the one value of each replication. `groups` labels the last
    batch axis.
    """
    import pandas

    shape = np.shape(next(iter(columns.values())))
    levels: dict[str, Sequence[Hashable]] = {}
    batch = shape[:-1] if names is not None and shape[-1:] == (len(names),) else shape
    for axis, size in enumerate(batch):
        if groups is not None and (axis, size) == (len(batch) - 1, len(groups)):
            levels["group"] = groups
        else:
            levels["replication" if len(batch) == 1 else f"axis {axis}"] = range(size)
    if names is not None:
        levels["term"] = names
    indexes = [pandas.Index(v, name=key, tupleize_cols=False) for key, v in levels.items()]
    index = pandas.MultiIndex.from_product(indexes) if len(indexes) > 1 else None
    values = {name: np.ravel(np.asarray(column)) for name, column in columns.items()}
    return pandas.DataFrame(values, index=indexes[0] if len(indexes) == 1 else index)


def matrix_frame(matrix: Values, names: Labels, groups: Labels | None = None) -> "pandas.DataFrame":
    """A square matrix with labelled rows and columns. Those of a batch are stacked."""
    values = np.asarray(matrix)
    rows = labelled_frame({"first": values[..., 0]}, names, groups)
    columns = rows.index.get_level_values(-1)[: len(names)].rename(None)
    return type(rows)(values.reshape(-1, len(names)), rows.index, columns, copy=True)


_EXTRAS = {"df", "cov", "names", "groups"}


class _Intervals(NamedTuple):
    estimate: Values
    stderr: Values
    lower: Values
    upper: Values
    pvalue: Values


class Inference(_Intervals):
    """Estimates with their intervals. As a tuple it is the first five attributes.

    Each array has the fit's batch axes, and then an axis for the coefficients or the contrasts.
    A mean has no such axis.

    Attributes:
        estimate: the fit's own.
        stderr: its standard error; infinite if the data does not determine it.
        lower, upper: the interval, which is longer on the side of any bias or skew.
        pvalue: two-sided, for a true value of 0. It is below 1 − level exactly when the interval
            leaves out 0.
        df: the degrees of freedom of each interval.
        cov: the estimates' covariance matrix, whose diagonal is `stderr` squared. It is `None` for
            more than 1,024 contrasts or new rows, or more than 64 in a batch.
        names: what each estimate is of.
        groups: the labels of a grouped fit.
    """

    df: Values | None = None
    cov: Values | None = None
    names: Labels | None = None
    groups: Labels | None = None

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        extras = {key: named.pop(key) for key in named.keys() & _EXTRAS}
        self = super().__new__(cls, *fields, **named)
        vars(self).update(extras)
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**(self._asdict() | vars(self) | changes))

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table of numbers, with a labelled row for each estimate."""
        columns = self._asdict() | ({} if self.df is None else {"df": self.df})
        return labelled_frame(columns, self.names, self.groups)

    def cov_frame(self) -> "pandas.DataFrame":
        """`cov` as a pandas table, with labelled rows and columns."""
        if self.cov is None or self.names is None:
            raise ValueError("This result has no `cov`. That needs fewer contrasts or new rows.")
        cov = np.asarray(self.cov)
        is_mean = cov.shape == np.shape(self.estimate)
        return matrix_frame(cov[..., None, None] if is_mean else cov, self.names, self.groups)


_ARRAYS = (*Inference._fields, "df", "cov")

jax.tree_util.register_pytree_with_keys(
    Inference,
    lambda result: (
        [(jax.tree_util.GetAttrKey(name), getattr(result, name)) for name in _ARRAYS],
        (result.names, result.groups),
    ),
    lambda labels, arrays: Inference(
        **dict(zip(_ARRAYS, arrays, strict=True)), names=labels[0], groups=labels[1]
    ),
)
