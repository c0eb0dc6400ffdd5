"""Cross-validation's folds, from a number, a label for each row, or pairs of row indices."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from .._model.problem import Problem
from .._runtime.precision import AnyArray, is_traced, namespace
from .arrays import for_reading
from .labels import read_labels

_FORMS = (
    "`folds` must be a number of folds, a fold label for each row, or a list of (train, test) row "
    "indices, such as a scikit-learn splitter's `split` gives"
)


class Folds(NamedTuple):
    """Which rows each fold is fitted to, and scored on.

    Attributes:
        training: how many times each fold trains on each row.
        held_out: the rows to score, with any repeats. `None` stands for every row once.
        scored_by: the fold that predicts each of those rows.
    """

    training: Shaped[AnyArray, "*batch folds n"]
    held_out: Int[np.ndarray, " m"] | None
    scored_by: Int[AnyArray, "*batch m"]


def _partition(codes: Int[AnyArray, "*batch n"], count: int) -> Folds:
    folds = np.arange(count, dtype=np.int32).reshape((1,) * (codes.ndim - 1) + (-1, 1))
    codes = codes.astype(np.int32)
    return Folds(codes[..., None, :] != folds, None, codes)


def _shuffled(count: int, problem: Problem, seed: int) -> Folds:
    """Folds of equal size, which are the same as if the rows of weight 0 were not there."""
    n = problem.size[0]
    given = problem.weights if problem.counts is None else problem.counts
    observed = np.ones(n, bool) if given is None else for_reading(given) != 0
    most = n if is_traced(observed) else int(observed.sum(axis=-1).max())
    if not 2 <= count <= most:
        raise ValueError(f"`folds` must be from 2 to the number of rows, {most}, not {count}.")
    xp = namespace(observed)
    lots = xp.asarray(np.random.default_rng(seed).random(n))[xp.cumsum(observed, axis=-1) - 1]
    ranks = xp.argsort(xp.argsort(xp.where(observed, lots, 2), axis=-1), axis=-1)
    return _partition(ranks % count, count)


def _row_indices(rows: Any, n: int, name: str) -> Int[np.ndarray, " m"]:
    if is_traced(rows):
        raise ValueError("`folds` sets shapes, so it cannot be traced. Close over it instead.")
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (n,):
        rows = np.flatnonzero(rows)
    if rows.size == 0:
        raise ValueError(f"One of `folds` has no {name} rows.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < -n or rows.max() >= n:
        raise ValueError(
            f"The {name} rows in `folds` must be whole positions among the {n} rows, or a mask."
        )
    return rows.astype(np.intp) % n


def _of_pairs(pairs: list[Any], n: int) -> Folds:
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{_FORMS}.")
    training = [np.bincount(_row_indices(rows, n, "training"), minlength=n) for rows, _ in pairs]
    tests = [_row_indices(rows, n, "test") for _, rows in pairs]
    scored_by = np.repeat(np.arange(len(tests), dtype=np.int32), list(map(len, tests)))
    return Folds(np.array(training, np.int32), np.concatenate(tests), scored_by)


def read_folds(folds: Any, problem: Problem, seed: int, *data: Any) -> Folds:
    """The folds of `problem`, whose rows are in the order of the caller's `data`."""
    if isinstance(folds, int | np.integer):
        return _shuffled(int(folds), problem, seed)
    if not hasattr(folds, "shape"):
        if isinstance(folds, str) or not isinstance(folds, Iterable):
            raise ValueError(f"{_FORMS}, not {folds!r}.")
        if not hasattr(folds, "__array__"):
            folds = list(folds)
            if not folds or isinstance(folds[0], tuple | list):
                return _of_pairs(folds or [None], problem.size[0])
    names, codes = read_labels(folds, "folds", problem.size[0], *data)
    if len(names) < 2:
        raise ValueError(f"{_FORMS}. Labels must make at least two folds.")
    return _partition(codes, len(names))
