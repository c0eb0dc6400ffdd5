"""Laying out a sample or a regression as a `Problem`: shapes, alignment, masks and weights."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._model.problem import Problem
from .._runtime.chunks import batch_shapes
from .._runtime.precision import is_traced, namespace
from .arrays import aligned, as_array, is_pandas, mask_of
from .options import check_choice, numeric_options

Axis = int | tuple[int, ...] | None


def _either(weights: Any, counts: Any, labels: Any, owner: str) -> tuple[str, Any]:
    """Which of the two keywords was given, and its values. With neither, "counts" and `None`."""
    if weights is not None and counts is not None:
        raise ValueError("Pass `weights`, which are relative, or `counts` of each row; not both.")
    name, given = ("counts", counts) if weights is None else ("weights", weights)
    if given is None:
        return name, None
    given = aligned(given, name, labels, owner)
    array, mask = as_array(given, name), mask_of(given)
    array = array if mask is None else np.where(mask, 0, array)
    if not is_traced(array) and np.any(np.asarray(array) < 0):
        raise ValueError(f"`{name}` must not be negative.")
    return name, array


def _check_sums(name: str, weights: Any) -> None:
    if weights is None or is_traced(weights):
        return
    weights = np.asarray(weights)
    sums = weights.sum(axis=-1, dtype=np.float64)
    if np.all(sums == 0):
        raise ValueError("No observation is left: every row has weight 0 or is missing.")
    few = weights[sums < 2]
    if name == "counts" and weights.dtype.kind not in "biu" and np.any(few != np.round(few)):
        raise ValueError(
            f"`counts` count observations, but these sum to {sums[sums > 0].min():.3g}. Pass "
            "shares or probabilities as `weights`."
        )


def _with_weights(problem: Problem, masked: list[Any], nan_policy: str) -> Problem:
    """Give masked rows weight 0, and so too the missing ones if `nan_policy` says so."""
    check_choice("nan_policy", nan_policy, ("propagate", "omit", "raise"))
    name = "counts" if problem.weights is None else "weights"
    weights = getattr(problem, name)
    dropped = [mask for mask in masked if mask is not None]
    if weights is None and not dropped and nan_policy == "propagate":
        return problem
    if nan_policy != "propagate":
        missing = [] if problem.y is None else [problem.y != problem.y]
        if problem.X is not None:
            missing.append((problem.X != problem.X).any(axis=-1))
        if weights is not None:
            missing.append(weights != weights)
        if nan_policy == "omit":
            # Complete data keeps the unweighted program, and a shared X stays shared.
            dropped += [rows for rows in missing if is_traced(rows) or np.any(np.asarray(rows))]
    for rows in dropped:
        if weights is None:
            weights = ~rows
        else:
            weights = namespace(rows, weights).where(rows, np.zeros((), weights.dtype), weights)
    if nan_policy == "raise":
        if is_traced(weights, *missing):
            raise ValueError("`nan_policy='raise'` needs concrete data. Check `.status` instead.")
        counted = True if weights is None else np.asarray(weights) != 0
        if any(np.any(np.asarray(rows) & counted) for rows in missing):
            raise ValueError(
                "The data holds NaN. Pass nan_policy='omit' to fit without those rows."
            )
    _check_sums(name, weights)
    return problem._replace(**{name: weights})


def sample_problem(
    x: Any,
    axis: Axis,
    weights: Any = None,
    counts: Any = None,
    nan_policy: str = "propagate",
    name: str = "x",
) -> Problem:
    """The samples along `axis`, as a problem whose last axis holds the observations."""
    kind, weights = _either(weights, counts, x.index if is_pandas(x) else None, f"`{name}`'s")
    array, mask = as_array(x, name), mask_of(x)
    shape = array.shape
    try:
        axes = tuple(range(len(shape))) if axis is None else normalize_axis_tuple(axis, len(shape))
    except (ValueError, TypeError):
        raise ValueError(f"`axis`={axis!r} does not suit `{name}`, of shape {shape}.") from None
    if 0 in shape:
        raise ValueError(f"`{name}` holds no observations: its shape is {shape}.")
    from_end = [index - len(shape) for index in axes]
    n = math.prod(shape[index] for index in axes)

    def observations_last(values: Any) -> Any:
        if from_end == [-1]:
            return values
        moved = namespace(values).moveaxis(values, from_end, list(range(-len(axes), 0)))
        return moved.reshape(*moved.shape[: moved.ndim - len(axes)], n)

    if weights is not None and not (len(axes) == 1 and weights.shape == (n,)):
        try:
            whole = np.broadcast_shapes(weights.shape, shape)
        except ValueError:
            whole = None
        if whole is None or any(whole[index] != shape[index] for index in from_end):
            raise ValueError(
                f"`{kind}` of shape {weights.shape} do not suit `{name}`, of shape {shape}: give "
                "one weight for each observation."
            )
        weights = observations_last(namespace(weights).broadcast_to(weights, whole))
    masks = [None if mask is None else observations_last(mask)]
    return _with_weights(Problem(observations_last(array), **{kind: weights}), masks, nan_policy)


def _per_row(values: Any, name: str, n: int) -> Any:
    if values.shape[-2:] == (n, 1) and n > 1:
        return values[..., 0]
    if values.shape[-1:] != (n,):
        hint = " Put several responses on the first axis." if values.shape[-2:-1] == (n,) else ""
        raise ValueError(
            f"`{name}` must have one value for each of the {n} rows of `X` on its last axis, but "
            f"its shape is {values.shape}.{hint}"
        )
    return values


def _matrix_problem(X: Any, weights: Any, counts: Any, labels: Any) -> tuple[Problem, Any]:
    """X and its weights; and which of its rows are masked."""
    kind, weights = _either(weights, counts, labels, "that of the data")
    design = as_array(X, "X")
    mask: Any = mask_of(X)
    if design.ndim == 1:
        design = design[:, None]
    elif mask is not None:
        mask = mask.any(axis=-1)
    if design.ndim == 0 or 0 in design.shape:
        raise ValueError(f"`X` must have rows and columns, but its shape is {design.shape}.")
    if weights is not None:
        n = design.shape[-2]
        weights = namespace(weights).full(n, weights) if weights.ndim == 0 else weights
        weights = _per_row(weights, kind, n)
    return Problem(None, design, **{kind: weights}), mask


def rows_problem(X: Any, weights: Any, counts: Any, nan_policy: str) -> Problem:
    """A matrix of observations with no response."""
    problem, mask = _matrix_problem(X, weights, counts, X.index if is_pandas(X) else None)
    check_batch_shapes(problem)
    return _with_weights(problem, [mask], nan_policy)


def regression_problem(
    X: Any, y: Any, weights: Any = None, counts: Any = None, nan_policy: str = "propagate"
) -> Problem:
    labels = X.index if is_pandas(X) else y.index if is_pandas(y) else None
    y = aligned(y, "y", labels, "that of `X`")
    problem, X_mask = _matrix_problem(X, weights, counts, labels)
    n, y_mask = problem.X.shape[-2], mask_of(y)
    problem = problem._replace(y=_per_row(as_array(y, "y"), "y", n))
    if 0 in problem.y.shape:
        raise ValueError(f"`y` holds no observations: its shape is {problem.y.shape}.")
    check_batch_shapes(problem)
    masks = [X_mask, None if y_mask is None else _per_row(y_mask, "y", n)]
    return _with_weights(problem, masks, nan_policy)


def check_batch_shapes(problem: Problem) -> None:
    shapes = batch_shapes(problem)
    if len(set(shapes.values())) > 1:
        try:
            np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
            raise ValueError(f"The batch axes do not broadcast: {listed}.") from None


def with_options(problem: Problem, **options: Any) -> Problem:
    """The problem with those numeric options that were given."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return problem
    problem = problem._replace(**numeric_options(observation_count(problem), **given))
    check_batch_shapes(problem)
    return problem


def observation_count(problem: Problem) -> Any:
    """n for each replication, where that is known before tracing; else `None`."""
    counts = problem.counts
    if is_traced(counts, problem.weights):
        return None
    if problem.weights is not None:
        counts = (np.asarray(problem.weights) > 0) * (1 if counts is None else np.asarray(counts))
    return problem.size[0] if counts is None else np.asarray(counts).sum(axis=-1, dtype=np.float64)
