"""The one warning that a call on concrete data gives when a fit did not simply converge."""

import os
import sys
import traceback
import warnings
from typing import Any, Protocol, TypeVar

import numpy as np

from .._model.problem import Status
from .._runtime.precision import is_traced


class _HasStatus(Protocol):
    @property
    def status(self) -> Any: ...


F = TypeVar("F", bound=_HasStatus)

_EXPLANATIONS = {
    Status.NONFINITE: (
        "the data holds NaN or infinity, or has too few rows, so the result is NaN. Clean "
        "the data, or pass nan_policy='omit' to drop the rows with NaN."
    ),
    Status.MAX_ITER: (
        "the iterations ran out, so the result is the last iterate. Raise `max_iter` or `tol`, "
        "or pass float64 data if this was float32."
    ),
    Status.ZERO_SCALE: (
        "so many values are tied, or fitted exactly, that no positive τ exists. The result is the "
        "limit as τ → 0, which follows the median and not the mean. Pass a smaller `z` or a fixed "
        "`tau`, or use method='one_step', if that is not what you want."
    ),
    Status.RANK_DEFICIENT: (
        "some columns of X are constant or depend on others. The fitted values are right, but the "
        "coefficients are one choice of many. Drop the redundant columns, such as a column of "
        "ones or one dummy of a full set."
    ),
}


class FitWarning(UserWarning):
    """Some fits ended with a status other than `CONVERGED`."""


def warn_of(status: Any, besides: Status | None = None) -> None:
    if is_traced(status):
        return
    if not getattr(status, "is_fully_addressable", True):  # Each host reports its own fits.
        status = np.concatenate([np.ravel(shard.data) for shard in status.addressable_shards])
    status = (
        np.asarray(status)
        if besides is None
        else np.where(np.asarray(status) == besides, 0, status)
    )
    if not np.count_nonzero(status):
        return

    lines = [
        f"{np.count_nonzero(status == code)} of {status.size} fits ended as {code.name}: {text}"
        for code, text in _EXPLANATIONS.items()
        if np.any(status == code)
    ]
    warnings.warn("\n".join(lines), FitWarning, stacklevel=frames_to_caller())


def reported(fit: F) -> F:
    """`fit`, after any warning that its status calls for."""
    warn_of(fit.status)
    return fit


def frames_to_caller() -> int:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = (i for i, f in enumerate(frames, 1) if not f.f_code.co_filename.startswith(package))
    return next(outside, 1)
