"""Reading the samples and covariates of a comparison."""

from typing import Any

import numpy as np

from .._inputs.arrays import as_array, rearranged
from .._inputs.data import Axis, rows_problem, sample_problem
from .._inputs.frames import column_names, is_table, row_labels
from .._inputs.pairing import aligned, by_name
from .._inputs.weights import without_dropped_rows
from .._model.problem import Problem
from .._runtime.precision import AnyArray
from .moments import Sample


def _for_each_sample(value: Any, name: str, count: int) -> list[Any]:
    if value is None or count == 1:
        return [value] * count
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"`{name}` must be a pair, with one entry for each sample.")
    return list(value)


def _covariates_of(value: Any, name: str, sizes: list[int]) -> list[Any]:
    """Each sample's covariates, from a pair or from the rows of the first and then the second."""
    if len(sizes) == 1 or value is None or (isinstance(value, tuple | list) and len(value) == 2):
        return _for_each_sample(value, name, len(sizes))
    rows = as_array(value, name) if not isinstance(value, np.ma.MaskedArray) else value
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.shape[-2:-1] != (sum(sizes),):
        raise ValueError(
            f"`{name}` must be a pair, with one entry for each sample, or have their {sum(sizes)} "
            f"rows in turn; but its shape is {rows.shape}."
        )
    return [rows[..., : sizes[0], :], rows[..., sizes[0] :, :]]


def _in_order_of(value: Any, first: Any, name: str) -> Any:
    """A table with the columns of the first sample's, in their order."""
    if not (is_table(value) and is_table(first)) or first.shape[1] == 1:
        return value
    return by_name(value, column_names(first), name, "the first sample")


def _with_covariates(
    problem: Problem, value: Any, name: str, nan_policy: str, by_column: bool
) -> Sample:
    covariates = rows_problem(value, None, None, nan_policy)
    X, counts = covariates.X, covariates.counts
    if X.shape[-2] != problem.size[0]:
        raise ValueError(f"`{name}` has {X.shape[-2]} rows for a sample of {problem.size[0]}.")
    if by_column and X.ndim > 2:
        X = rearranged(lambda v: v[..., None, :, :], X)
    if counts is not None:
        dropped = rearranged(lambda v: ~v[..., None, :] if by_column else ~v, counts)
        problem = without_dropped_rows(problem, [dropped], "propagate")
    return Sample(problem.y, problem.counts, X)


def read_samples(
    given: dict[str, Any],
    axis: Axis,
    covariates: tuple[str, Any],
    counts: Any,
    nan_policy: str,
    by_column: bool = False,
) -> tuple[Sample, ...]:
    """One or two named samples. `by_column` says that all columns share their rows' covariates."""
    (name, extra), first = covariates, next(iter(given.values()))
    problems = [
        sample_problem(_in_order_of(value, first, key), axis, None, own, nan_policy, key)
        for (key, value), own in zip(
            given.items(), _for_each_sample(counts, "counts", len(given)), strict=True
        )
    ]
    samples = [Sample(problem.y, problem.counts) for problem in problems]
    if extra is not None:
        tables = _covariates_of(extra, name, [problem.size[0] for problem in problems])
        samples = [
            _with_covariates(
                problem,
                aligned(_in_order_of(table, tables[0], name), name, row_labels(value)),
                name,
                nan_policy,
                by_column,
            )
            for problem, table, value in zip(problems, tables, given.values(), strict=True)
        ]
        if len({np.shape(sample.X)[-1] for sample in samples if sample.X is not None}) > 1:
            raise ValueError(f"`{name}` must have the same columns for both samples.")
    _check_batches(samples)
    return tuple(samples)


def _check_batches(samples: list[Sample]) -> None:
    shapes = [sample.y.shape[:-1] for sample in samples]
    shapes += [sample.X.shape[:-2] for sample in samples if sample.X is not None]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The samples, and any covariates, must agree in the axes that do not hold the "
            f"observations, but these have the shapes {shapes}."
        ) from None


def data_of(samples: tuple[Sample, ...]) -> list[AnyArray]:
    """The arrays that set the precision."""
    return [v for sample in samples for v in (sample.y, sample.X) if v is not None]
