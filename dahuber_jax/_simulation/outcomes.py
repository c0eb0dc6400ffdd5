"""Reading what replications returned: estimates, intervals or selections, beside the truth."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._inputs.arrays import nan_filled
from .fingerprints import is_key

# A result with one of these fields is one estimator's. The first that it has is the estimate.
_ESTIMATES = ("coef", "estimate", "cov", "mean")
_INTERVAL = ("lower", "upper")


class Outcome(NamedTuple):
    """One estimator's results, a row for each replication that did not fail.

    Attributes:
        n_reps: how many replications there were, failures included.
        lower, upper: the ends of its intervals.
        selected: the entries that it declares to be nonzero.
    """

    n_reps: int
    truth: Float[np.ndarray, "reps k"]
    estimate: Float[np.ndarray, "reps k"] | None = None
    lower: Float[np.ndarray, "reps k"] | None = None
    upper: Float[np.ndarray, "reps k"] | None = None
    selected: Bool[np.ndarray, "reps k"] | None = None


def _fields(result: Any) -> Mapping[Hashable, Any]:
    """The named parts of a dict, a named tuple or a dataclass; none for anything else."""
    if isinstance(result, Mapping):
        return result
    if hasattr(result, "_asdict"):
        return result._asdict()
    return {name: getattr(result, name) for name in getattr(result, "__dataclass_fields__", ())}


def _is_one_estimator(result: Any) -> bool:
    fields = _fields(result).keys()
    is_fit = hasattr(result, "converged") and not isinstance(result, Mapping)
    return is_fit or "rejected" in fields or fields >= set(_INTERVAL)


def by_estimator(
    results: Any, name: Hashable = None, is_stacked: bool = False
) -> Iterator[tuple[Hashable, Any]]:
    """Each estimator's name and results. Nested names are joined, as in "outer/inner".

    `is_stacked` says that replications lie within arrays, so that a list's items are estimators.
    """
    parts = _fields(results)
    if isinstance(results, tuple | list) and not parts and is_stacked:
        parts = dict(enumerate(results))
    elif isinstance(results, tuple) and not parts and not all(map(np.isscalar, results)):
        raise ValueError(
            "A tuple of results could hold estimators or replications. Name the estimators in a "
            "dict, or stack the replications in an array."
        )
    if parts and not _is_one_estimator(results):
        for key, part in parts.items():
            if part is not None and not (isinstance(part, jax.Array) and is_key(part)):
                yield from by_estimator(part, key if name is None else f"{name}/{key}", is_stacked)
    else:
        yield name, results


def _floats(values: Any, name: str) -> np.ndarray:
    return np.asarray(nan_filled(values, name), np.float64)


def _arrays(result: Any) -> dict[str, np.ndarray]:
    """Those fields of an `Outcome` that the result gives, with NaN where a fit failed."""
    if not _is_one_estimator(result):
        return {"estimate": _floats(result, "estimates")}
    fields = _fields(result)
    if "fit" in fields:
        return _arrays(fields["fit"])
    if hasattr(result, "at"):
        raise ValueError("A path holds a fit for each penalty. Pick one with `path.at(index)`.")
    arrays = {name: _floats(fields[name], name) for name in _INTERVAL if name in fields}
    for name in [name for name in _ESTIMATES if name in fields][:1]:
        arrays["estimate"] = _floats(fields[name], name)
    if "rejected" in fields:
        arrays["selected"] = _floats(fields["rejected"], "rejected")
    elif "penalty" in fields:
        arrays["selected"] = np.abs(np.sign(arrays["estimate"]))
    solved = np.asarray(getattr(result, "converged", True))
    return {name: np.where(solved.T, values.T, np.nan).T for name, values in arrays.items()}


def outcomes(result: Any, truth: Any, axis: int = 0) -> list[Outcome]:
    """One estimator's `Outcome`; with `axis=1`, one for each point of a grid."""
    arrays, truth = _arrays(result), _floats(truth, "truth")
    shape = np.broadcast_shapes(*(values.shape for values in arrays.values()))
    if len(shape) <= axis or 0 in shape:
        raise ValueError(f"`estimates` of shape {shape} have no replications on axis {axis}.")
    if "lower" in arrays and len(shape) > axis + 1 and truth.shape[-1:] == (shape[-1] - 1,):
        # The truth is that of the slopes, and a regression's intervals start with the intercept.
        arrays = {name: values[..., 1:] for name, values in arrays.items()}
        shape = (*shape[:-1], shape[-1] - 1)
    try:
        arrays["truth"] = np.broadcast_to(truth, shape)
    except ValueError:
        raise ValueError(
            f"`truth` of shape {truth.shape} does not suit estimates of shape {shape}."
        ) from None
    tables = {
        name: np.broadcast_to(values, shape).reshape(shape[0] if axis else 1, shape[axis], -1)
        for name, values in arrays.items()
    }
    return [
        _without_failures({name: table[point] for name, table in tables.items()})
        for point in range(len(tables["truth"]))
    ]


def _without_failures(tables: dict[str, np.ndarray]) -> Outcome:
    # An interval without an end is useless, but it is an answer.
    sound = [~np.isnan(v) if name in _INTERVAL else np.isfinite(v) for name, v in tables.items()]
    kept = np.all(sound, axis=(0, 2))
    rows = {name: values[kept] for name, values in tables.items()}
    if "selected" in rows:
        rows["selected"] = rows["selected"] != 0
    return Outcome(len(kept), **rows)
