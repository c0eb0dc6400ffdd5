"""Checks of a user's loss, made once so that a wrong one cannot give a wrong fit or interval."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from .._runtime.precision import is_traced, on_concrete_data

UnitFunction = Callable[[Array], Array]

# Close enough for a secant to stand for a derivative, and near enough that cosh does not overflow.
_POSITIVE = np.geomspace(1e-2, 30, 400)
_POINTS = np.concatenate([-_POSITIVE[::-1], [0.0], _POSITIVE])
_ZERO = len(_POSITIVE)
_SLACK = 1e-4  # Relative. It admits constants that were rounded to float32.


def _require(holds: np.bool_ | bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"This is not a usable loss: {fault}.")


def _constants_of(name: str, function: UnitFunction) -> list[Array]:
    """What the function closes over, once its program is seen to be pure and of the right shape."""
    try:
        program, result = jax.make_jaxpr(function, return_shape=True)(_POINTS)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a differentiable `jax.numpy` function of an array, but: {error}"
        ) from error
    _require(not program.effects, f"`{name}` has a side effect, such as `jax.debug.print`")
    _require(
        getattr(result, "shape", None) == _POINTS.shape,
        f"`{name}` must give one value for each residual. Leave out any `.sum()` or `.mean()`",
    )
    return program.consts


def _check_values(value: np.ndarray, score: np.ndarray, curvature: np.ndarray) -> None:
    _require(
        np.isfinite([value, score, curvature]).all(),
        "it or a derivative is not finite. If autodiff is at fault, pass `score` and `curvature`",
    )
    slack = _SLACK * np.abs(score).max()
    _require(abs(value[_ZERO]) <= _SLACK * slack, "ℓ(0) must be 0")
    _require(np.allclose(value, value[::-1], _SLACK, 0), "it must be even, so ℓ(−u) = ℓ(u)")
    secants = np.diff(value) / np.diff(_POINTS)
    _require(np.all(np.diff(secants) >= -slack), "it must be convex")
    _require(
        np.all((score[:-1] - slack <= secants) & (secants <= score[1:] + slack)),
        "`score` is not the derivative of `mother`",
    )
    _require(
        0 < curvature[_ZERO] <= 2 * score[_ZERO + 1] / _POSITIVE[0] and abs(score[_ZERO]) <= slack,
        "it must be quadratic near 0. If autodiff fails at 0, pass `score` and `curvature`",
    )
    error = np.abs(np.diff(score) / np.diff(_POINTS) - (curvature[:-1] + curvature[1:]) / 2)
    # A few of the intervals hold a knot, where the curvature jumps.
    _require(
        np.mean(error > 0.01 * curvature[_ZERO]) <= 0.02,
        "`curvature` is not the derivative of the score. Leave it out to use autodiff",
    )


def check_loss(mother: UnitFunction, score: UnitFunction, curvature: UnitFunction) -> None:
    """Raise `ValueError` unless these are an even, convex loss and its two derivatives."""
    functions = {"mother": mother, "score": score, "curvature": curvature}
    with on_concrete_data(), jax.numpy_dtype_promotion("standard"):
        constants = [v for item in functions.items() for v in _constants_of(*item)]
        if is_traced(*constants):  # The loss closes over a traced parameter, so it has no values.
            return
        evaluate = jax.jit(lambda u: [function(u) for function in functions.values()])
        values, among_others = np.array(evaluate(_POINTS)), np.array(evaluate(_POINTS.clip(0)))
    _require(
        np.allclose(values[:, _ZERO:], among_others[:, _ZERO:], equal_nan=True),
        "its value at one residual depends on the others",
    )
    _check_values(*values)
