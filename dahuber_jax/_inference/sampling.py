"""Reading what the caller says of how the rows were sampled: in clusters, or in time order."""

from typing import Any

import numpy as np

from .._inputs.labels import read_labels
from .._model.problem import Problem
from .dependence import Dependence

_FEWEST_SLOTS = 64  # So that all small numbers of clusters share a program.


def has_repeats(problem: Problem) -> bool:
    """Whether a row may count more than once. Omitted rows alone give boolean counts."""
    return problem.counts is not None and problem.counts.dtype != bool


def with_dependence(
    problem: Problem, cluster: Any, lags: int | str | None, *data: Any
) -> tuple[Problem, Dependence, np.ndarray | None]:
    """The problem with its clusters' codes; the kind of dependence; and any given lags.

    `data` is the caller's own objects, whose index sets the order of the labels.
    """
    if cluster is not None and lags is not None:
        raise ValueError("Pass `cluster` or `lags`, not both. A cluster allows any lags within it.")
    if cluster is not None:
        codes = _cluster_codes(problem, cluster, data)
        slots = max(_FEWEST_SLOTS, 1 << int(codes.max()).bit_length())
        return problem._replace(cluster=codes), Dependence(cluster_slots=slots), None
    if lags is None:
        return problem, Dependence(), None

    n, is_automatic = problem.size[0], isinstance(lags, str) and lags == "auto"
    is_whole = isinstance(lags, int | np.integer) and not isinstance(lags, bool)
    if not (is_automatic or (is_whole and 0 <= int(lags) < n)):
        raise ValueError(
            f"`lags` must be 'auto' or a whole number from 0 to {n - 1}, not {lags!r}."
        )
    if has_repeats(problem):
        raise ValueError("`lags` needs one row for each time, so it does not go with `counts`.")
    return problem, Dependence(is_serial=True), None if is_automatic else np.asarray(lags, float)


def _cluster_codes(problem: Problem, cluster: Any, data: tuple[Any, ...]) -> np.ndarray:
    names, codes = read_labels(cluster, "cluster", problem.size[0], *data)
    if len(names) < 2:
        raise ValueError("`cluster` has one label, but a standard error needs 2 clusters or more.")
    if problem.groups is None:
        return codes
    # Each group numbers its own clusters from 0.
    group_codes = problem.groups.codes.astype(np.int64)
    pairs, codes = np.unique(group_codes * len(names) + codes, return_inverse=True)
    return codes - np.searchsorted(pairs, group_codes * len(names))
