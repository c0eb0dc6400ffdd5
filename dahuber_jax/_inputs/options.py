"""Checks of options. A traced value cannot be checked here; out of range, it fails its fit."""

from collections.abc import Collection
from typing import Any

import numpy as np

from .._model.losses import LOSSES, Loss
from .._model.problem import RANGES, Settings
from .._runtime.precision import is_traced
from .arrays import nan_filled


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_loss(loss: Loss | str) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        raise ValueError("`loss` must be a Loss or its name. Wrap a function as Loss(function).")
    check_choice("loss", loss, LOSSES)
    return LOSSES[loss]


def linear_settings(loss: Loss | str, method: str, fit_intercept: bool, **rest: Any) -> Settings:
    check_choice("method", method, ("one_step", "two_step"))
    if method == "two_step" and not fit_intercept:
        raise ValueError(
            "`method='two_step'` refits the intercept, so it needs `fit_intercept=True`. "
            "Use method='one_step' for a fit through the origin."
        )
    return Settings(as_loss(loss), method, bool(fit_intercept), **rest)


def numeric_options(n: Any, **options: Any) -> dict[str, Any]:
    """The given options as arrays. `n` is the number of observations, if it is known."""
    arrays = {name: nan_filled(value, name) for name, value in options.items() if value is not None}
    for name, array in arrays.items():
        if is_traced(array):
            continue
        values, (in_range, wanted) = np.asarray(array), RANGES[name]
        if not np.all(in_range(values)):
            raise ValueError(f"`{name}` must be {wanted}, not {values[~in_range(values)][0]}.")
        if name == "z" and n is not None and np.max(values) >= np.max(n):
            raise ValueError(
                f"`z` must be below the number of observations, {np.max(n):g}, not "
                f"{np.max(values):g}: it is about how many of them may be clipped."
            )
    return arrays
