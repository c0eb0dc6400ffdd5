"""How much each row counts: the caller's weights or counts, less masked and missing rows.

Arrays on an accelerator are checked there, so that only the answers reach the host.
"""

import contextlib
from typing import Any

import jax
import numpy as np

from .._model.problem import Problem
from .._runtime.precision import AnyArray, is_traced, namespace
from .arrays import filled, for_reading, rearranged
from .options import check_choice


def _at_once(*arrays: AnyArray | None) -> contextlib.AbstractContextManager[None]:
    """A scope where checks of concrete JAX arrays give answers, even inside a trace."""
    is_plain = all(array is None or type(array) is np.ndarray for array in arrays)
    return contextlib.nullcontext() if is_plain else jax.ensure_compile_time_eval()


def given_weights(weights: Any, counts: Any) -> tuple[str, Any]:
    """Which of the two keywords was given, and its value. With neither, "counts" and `None`."""
    if weights is not None and counts is not None:
        raise ValueError("Pass `weights`, which are relative, or `counts` of each row; not both.")
    return ("counts", counts) if weights is None else ("weights", weights)


def read_weights(value: Any, name: str) -> AnyArray:
    """Weights or counts as an array. A masked one is 0."""
    array = filled(value, name, 0)
    if not is_traced(array):
        with _at_once(array):
            if (for_reading(array) < array.dtype.type(0)).any():
                raise ValueError(f"`{name}` must not be negative.")
    return array


def _sums(weights: AnyArray) -> AnyArray:
    return weights.sum(axis=-1, dtype=np.float64 if namespace(weights) is np else float)


def _check_sums(name: str, weights: AnyArray) -> None:
    sums = _sums(weights)
    if (sums >= 2).all():
        return
    if (sums == 0).all():
        raise ValueError("No observation is left: every row has weight 0 or is missing.")
    if name == "counts" and weights.dtype.kind not in "biu":
        are_shares = (sums < 2) & (weights != weights.round()).any(axis=-1)
        if are_shares.any():
            raise ValueError(
                f"`counts` count observations, but these sum to {sums[are_shares].min():.3g}. Pass "
                "shares or probabilities as `weights`."
            )


def _within_float32(weights: np.ndarray) -> np.ndarray:
    """A multiple of relative weights that survives a cast to the data's precision."""
    # The bound leaves room for weights 1e28 times smaller, and spares ordinary ones a copy.
    exponents = np.frexp(weights.max(axis=-1, keepdims=True))[1]
    return np.ldexp(weights, -exponents) if abs(exponents).max() > 32 else weights


def _rows_with_nan(problem: Problem, weights: AnyArray | None) -> list[AnyArray]:
    """One mask for each input that holds NaN, or that may, being traced."""
    masks = []
    for values, is_matrix in ((problem.y, False), (problem.X, True), (weights, False)):
        if values is not None:
            values = for_reading(values)
            if isinstance(values, np.ndarray) and values.size and not np.isnan(values.max()):
                continue  # That scan is seven times as fast as the next.
            rows = (values != values).any(axis=-1) if is_matrix else values != values
            # Complete data keeps the unweighted program, and a shared X stays shared.
            masks += [rows] if is_traced(rows) or rows.any() else []
    return masks


def _zeroed(weights: AnyArray | None, rows: AnyArray) -> AnyArray:
    if weights is None:
        return ~rows

    def zeroed(weights: AnyArray, rows: AnyArray) -> AnyArray:
        return namespace(weights, rows).where(rows, np.zeros((), weights.dtype), weights)

    return rearranged(zeroed, weights, rows)


def without_dropped_rows(problem: Problem, masks: list[Any], nan_policy: str) -> Problem:
    """Give masked rows weight 0, and so too the missing ones if `nan_policy` says so."""
    check_choice("nan_policy", nan_policy, ("propagate", "omit", "raise"))
    name, weights = given_weights(problem.weights, problem.counts)
    dropped = [mask for mask in masks if mask is not None]
    if weights is None and not dropped and nan_policy == "propagate":
        return problem
    with _at_once(weights, problem.y, problem.X):
        missing = [] if nan_policy == "propagate" else _rows_with_nan(problem, weights)
        for rows in dropped + missing if nan_policy == "omit" else dropped:
            weights = _zeroed(weights, rows)
        if nan_policy == "raise":
            _refuse_nan(missing, weights)
        if weights is not None and not is_traced(weights):
            _check_sums(name, for_reading(weights))
    if name == "weights" and isinstance(weights, np.ndarray) and weights.dtype == np.float64:
        weights = _within_float32(weights)
    return problem._replace(**{name: weights})


def _refuse_nan(missing: list[AnyArray], weights: AnyArray | None) -> None:
    if is_traced(weights, *missing):
        raise ValueError("`nan_policy='raise'` needs concrete data. Check `.status` instead.")
    if any(_zeroed(weights, ~rows).any() for rows in missing):
        raise ValueError("The data holds NaN. Pass nan_policy='omit' to fit without those rows.")


def observation_count(problem: Problem) -> int | np.float64 | None:
    """The most observations in any replication, where that is known before tracing."""
    counts, weights = problem.counts, problem.weights
    if counts is None and weights is None:
        return problem.size[0]
    if is_traced(counts, weights):
        return None
    with _at_once(counts, weights):
        if weights is not None:
            counts = _zeroed(counts, for_reading(weights) == weights.dtype.type(0))
        return np.float64(_sums(for_reading(counts)).max())
