"""Laying out a sample or a regression as a `Problem`: shapes, pairing, masks and weights."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._model.problem import AXES, Problem
from .._runtime.groups import Groups
from .._runtime.precision import AnyArray, namespace
from .arrays import as_array, mask_of, rearranged
from .frames import Index, has_index, is_table, row_labels
from .labels import read_labels
from .options import numeric_options
from .pairing import aligned, like, per_column, rows_last
from .weights import given_weights, observation_count, read_weights, without_dropped_rows

Axis = int | tuple[int, ...] | None


def broadcast_to(array: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    if array.shape == shape:
        return array
    return rearranged(lambda values: namespace(values).broadcast_to(values, shape), array)


def _observations_last(array: AnyArray, from_end: list[int]) -> AnyArray:
    """The array with these axes, counted from its end, merged into a last one."""

    def merged(values: AnyArray) -> AnyArray:
        moved = namespace(values).moveaxis(values, from_end, list(range(-len(from_end), 0)))
        n = math.prod(values.shape[index] for index in from_end)
        return moved.reshape(*moved.shape[: moved.ndim - len(from_end)], n)

    return array if from_end == [-1] else rearranged(merged, array)


def _sample_weights(
    value: Any, name: str, x: Any, shape: tuple[int, ...], from_end: list[int]
) -> AnyArray:
    """Weights that lie along the one axis of a sample, or that broadcast against it."""
    if has_index(value) and value.ndim == 1 and len(shape) == 2 and is_table(x):
        # A Series labels a table's rows, unless each row is a sample.
        if from_end == [-1]:
            weights = read_weights(per_column(value, name, x), name)
        else:
            weights = read_weights(like(value, name, x), name)[:, None]
    else:
        weights = read_weights(like(value, name, x), name)
    if len(from_end) == 1 and weights.shape == (shape[from_end[0]],):
        return weights
    try:
        whole = np.broadcast_shapes(weights.shape, shape)
    except ValueError:
        whole = None
    if whole is None or any(whole[index] != shape[index] for index in from_end):
        raise ValueError(
            f"`{name}` of shape {weights.shape} do not suit data of shape {shape}: give one for "
            "each observation."
        )
    return _observations_last(broadcast_to(weights, whole), from_end)


def sample_problem(
    x: Any,
    axis: Axis,
    weights: Any = None,
    counts: Any = None,
    nan_policy: str = "propagate",
    name: str = "x",
) -> Problem:
    """The samples along `axis`, as a problem whose last axis holds the observations."""
    array, mask = as_array(x, name), mask_of(x)
    shape = array.shape
    try:
        axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
    except (ValueError, TypeError):
        raise ValueError(f"`axis`={axis!r} does not suit `{name}`, of shape {shape}.") from None
    if 0 in shape:
        raise ValueError(f"`{name}` holds no observations: its shape is {shape}.")
    from_end = [index - len(shape) for index in axes]
    kind, given = given_weights(weights, counts)
    if given is not None:
        given = _sample_weights(given, kind, x, shape, from_end)
    problem = Problem(_observations_last(array, from_end), **{kind: given})
    masks = [None if mask is None else _observations_last(mask, from_end)]
    return without_dropped_rows(problem, masks, nan_policy)


def _matrix_problem(X: Any, weights: Any, counts: Any, labels: Index | None) -> tuple[Problem, Any]:
    """X and its weights; and which of its rows are masked."""
    design, mask = as_array(X, "X"), mask_of(X)
    if design.ndim == 1:
        design = rearranged(lambda column: column[:, None], design)
    elif mask is not None:
        mask = np.asarray(mask.any(axis=-1))
    if design.ndim == 0 or 0 in design.shape:
        raise ValueError(f"`X` must have rows and columns, but its shape is {design.shape}.")
    kind, given = given_weights(weights, counts)
    if given is None:
        return Problem(None, design), mask
    n, array = design.shape[-2], read_weights(aligned(given, kind, labels), kind)
    array = rows_last(array, kind, n, is_table(given)) if array.ndim else broadcast_to(array, (n,))
    return Problem(None, design, **{kind: array}), mask


def rows_problem(X: Any, weights: Any, counts: Any, nan_policy: str) -> Problem:
    """A matrix of observations with no response."""
    problem, mask = _matrix_problem(X, weights, counts, row_labels(X))
    check_batch_shapes(problem)
    return without_dropped_rows(problem, [mask], nan_policy)


def regression_problem(
    X: Any, y: Any, weights: Any = None, counts: Any = None, nan_policy: str = "propagate"
) -> Problem:
    """Predictors and responses. A table y holds one response in each column."""
    labels, by_column = row_labels(X, y), is_table(y)
    y = aligned(y, "y", labels, "that of `X`")
    if by_column:
        weights, counts = like(weights, "weights", y), like(counts, "counts", y)
    problem, X_mask = _matrix_problem(X, weights, counts, labels)
    n, y_mask = problem.X.shape[-2], mask_of(y)
    problem = Problem(rows_last(as_array(y, "y"), "y", n, by_column), *problem[1:])
    if 0 in problem.y.shape:
        raise ValueError(f"`y` holds no observations: its shape is {problem.y.shape}.")
    if problem.y.ndim > 1 or problem.X.ndim > 2:
        check_batch_shapes(problem)
    masks = [X_mask, None if y_mask is None else rows_last(y_mask, "y", n)]
    return without_dropped_rows(problem, masks, nan_policy)


def tail_problem(X: Any, y: Any, weights: Any, counts: Any, nan_policy: str) -> Problem:
    """`regression_problem`, where X may be `None` or a table of no columns."""
    if X is not None and not (is_table(X) and X.shape[1] == 0):
        return regression_problem(X, y, weights, counts, nan_policy)
    is_column = getattr(y, "shape", ())[1:] == (1,)
    axis = 0 if is_column or is_table(y) else -1
    problem = sample_problem(y, axis, weights, counts, nan_policy, name="y")
    if not is_column:
        return problem
    rows = problem.fields().items()
    return Problem.of({k: rearranged(lambda v: v[0], v) if v.ndim == 2 else v for k, v in rows})


def check_batch_shapes(problem: Problem) -> None:
    shapes = {
        name: value.shape[: value.ndim - len(AXES[name])]
        for name, value in problem.fields().items()
        if value.ndim > len(AXES[name])
    }
    if len(shapes) > 1:
        try:
            np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
            raise ValueError(f"The batch axes do not broadcast: {listed}.") from None


def with_groups(problem: Problem, groups: Any, *data: Any) -> Problem:
    """The problem, to be solved apart for each label. `data` is the caller's, for its index."""
    if groups is None:
        return problem
    return problem._replace(groups=Groups(*read_labels(groups, "groups", problem.size[0], *data)))


def with_options(problem: Problem, **options: Any) -> Problem:
    """The problem with those numeric options that were given."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return problem
    n = observation_count(problem) if "z" in given else None
    problem = problem._replace(**numeric_options(n, **given))
    check_batch_shapes(problem)
    return problem
