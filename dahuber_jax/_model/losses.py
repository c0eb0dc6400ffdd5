"""The Huber family of losses, each a mother function ℓ scaled as ℓ_τ(r) = τ²ℓ(r/τ)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .._runtime.precision import elementwise, namespace
from .loss_checks import UnitFunction, check_loss

# Every bounded score is flat beyond this, and its square still fits in float32.
FAR = 2.0**50


def clip(u: Array, bound: Array | float) -> Array:
    """`u` limited to ±bound. Unlike `jnp.clip`, its slope on the bound is 1, as inside."""
    xp = namespace(u, bound)
    return xp.where(u > bound, bound, xp.where(u < -bound, -bound, u))


class Loss:
    """A convex, even loss that is quadratic near 0 and has a bounded slope.

    Args:
        mother: ℓ, an elementwise JAX function with ℓ(0) = 0 and ℓ″(0) = 1.
        score: ℓ′. By default it comes from autodiff.
        curvature: ℓ″. By default it comes from autodiff.
        name: what summaries and plots call the loss.

    The functions are checked here: a loss that is not even, convex and elementwise, has a side
    effect, or disagrees with its given derivatives raises `ValueError`. Make a loss once and reuse
    it: each new object compiles the estimators again.

    >>> import jax.numpy as jnp, dahuber_jax as dh
    >>> fair = dh.Loss(lambda u: jnp.abs(u) - jnp.log1p(jnp.abs(u)), name="fair")
    >>> print(fair.score(3.0, 1.0), dh.huber(3.0, 1.0))
    0.75 2.5
    """

    def __init__(
        self,
        mother: UnitFunction,
        score: UnitFunction | None = None,
        curvature: UnitFunction | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not callable(mother):
            raise TypeError(f"`mother` must be a function of one array, not {mother!r}.")
        for argument, given in (("score", score), ("curvature", curvature)):
            if given is not None and not callable(given):
                raise ValueError(f"`{argument}` must be a function of one array, not {given!r}.")
        self.name = name or getattr(mother, "__name__", "custom")
        self._mother, self._score, self._curvature = mother, score, curvature
        self._check()

    def _check(self) -> None:
        check_loss(self._mother, self._raw_score, self._raw_curvature)

    def __call__(self, r: Any, tau: Any) -> Any:
        """ℓ_τ(r). It is r²/2 at τ = ∞ and 0 at τ = 0."""
        return elementwise(functools.partial(_jit_value, self), r, tau)

    def score(self, r: Any, tau: Any) -> Any:
        """ψ_τ(r), the derivative of the loss in r."""
        return elementwise(functools.partial(_score, self), r, tau)

    def curvature(self, r: Any, tau: Any) -> Any:
        """The second derivative of the loss in r."""
        return elementwise(functools.partial(_curvature, self), r, tau)

    def unit_score(self, u: Array) -> Array:
        """ℓ′(u), for u of any size."""
        return self._raw_score(clip(u, self._reach(u.dtype)))

    def unit_curvature(self, u: Array) -> Array:
        """ℓ″(u), for u of any size."""
        reach = self._reach(u.dtype)
        return jnp.where(jnp.abs(u) > reach, 0, self._raw_curvature(clip(u, reach)))

    def _raw_score(self, u: Array) -> Array:
        return jnp.asarray(self._score(u) if self._score else _slope(self._mother, u), u.dtype)

    def _raw_curvature(self, u: Array) -> Array:
        slope = self._curvature(u) if self._curvature else _slope(self._raw_score, u)
        return jnp.broadcast_to(jnp.asarray(slope, u.dtype), jnp.shape(slope) or u.shape)

    def _reach(self, dtype: DTypeLike) -> Array | float:
        """How far out the formulas hold: one such as log(cosh(u)) overflows early."""
        u = jnp.asarray([2.0**k for k in range(1, 51)], dtype)
        score, curvature = self._raw_score(u), self._raw_curvature(u)
        sound = jnp.isfinite(self._mother(u) + score) & (curvature * u <= 4 * score)
        return jnp.min(jnp.where(sound, FAR, u / 2))

    def __repr__(self) -> str:
        return f"Loss({self.name})"


class _BuiltIn(Loss):
    """A loss whose formulas hold everywhere."""

    def _check(self) -> None:
        """The tests check these losses, since importing the package must start no backend."""

    def unit_score(self, u: Array) -> Array:
        return self._raw_score(u)

    def unit_curvature(self, u: Array) -> Array:
        return self._raw_curvature(u)

    def _reach(self, dtype: DTypeLike) -> Array | float:
        return FAR

    def __reduce__(self) -> str:
        return self.name  # Copies and pickles stay the one object, and share its compiled code.


class _LogCosh(_BuiltIn):
    def unit_curvature(self, u: Array) -> Array:
        return 1 - jnp.tanh(u) ** 2  # Solvers have the tanh at hand, and need no digits far out.


def _slope(function: UnitFunction, u: Array) -> Array:
    return jax.jvp(function, (u,), (jnp.ones_like(u),))[1]


def _ratio(r: Array, tau: Array) -> tuple[Array, Array, Array]:
    """r/τ; a τ that is safe to multiply by; and where the loss is r²/2 to rounding."""
    quadratic = (jnp.abs(r) <= jnp.finfo(r.dtype).eps * tau) & (tau > 0)
    safe_tau = jnp.where(quadratic, 1, tau)
    u = jnp.where(quadratic, 0, r) / jnp.where(safe_tau == 0, 1, safe_tau)
    u = jnp.where(tau == 0, jnp.sign(r) * FAR, u)
    return jnp.where(tau < 0, jnp.nan, clip(u, FAR)), safe_tau, quadratic


@functools.partial(jax.jit, static_argnums=0)
def _score(loss: Loss, r: Array, tau: Array) -> Array:
    u, tau, quadratic = _ratio(r, tau)
    at_zero = loss.unit_curvature(jnp.zeros((), r.dtype))
    return jnp.where(quadratic, at_zero * r, tau * loss.unit_score(u))


@functools.partial(jax.jit, static_argnums=0)
def _curvature(loss: Loss, r: Array, tau: Array) -> Array:
    u = _ratio(r, tau)[0]
    return jnp.where(jnp.isnan(u), u, Loss.unit_curvature(loss, u))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(loss: Loss, r: Array, tau: Array) -> Array:
    u, safe_tau, quadratic = _ratio(r, tau)
    reach = loss._reach(r.dtype)
    near = clip(u, reach)
    beyond = jnp.where(jnp.abs(u) >= reach, loss.unit_score(near) * (r - safe_tau * near), 0)
    general = safe_tau * (safe_tau * loss._mother(near) + beyond)
    return jnp.where(quadratic, r / 2 * _score(loss, r, tau), general)


@_value.defjvp
def _value_jvp(
    loss: Loss, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Autodiff would multiply by τ² and divide by τ, which overflows as τ grows.
    (r, tau), (r_dot, tau_dot) = primals, tangents
    value, score = _value(loss, r, tau), _score(loss, r, tau)
    _, safe_tau, quadratic = _ratio(r, tau)
    by_tau = jnp.where(quadratic, 0, 2 * value - r * score) / jnp.where(tau == 0, 1, safe_tau)
    return value, score * r_dot + by_tau * tau_dot


_jit_value = jax.jit(_value, static_argnums=0)


def _spliced(
    name: str, knot: float, mother: UnitFunction, score: UnitFunction, curvature: UnitFunction
) -> Loss:
    """The loss that follows these formulas up to ±knot, and is linear beyond."""
    return _BuiltIn(
        lambda u: mother(clip(u, knot)) + score(clip(u, knot)) * (u - clip(u, knot)),
        lambda u: score(clip(u, knot)),
        lambda u: jnp.where(jnp.abs(u) > knot, 0, jnp.maximum(curvature(clip(u, knot)), 0)),
        name=name,
    )


def _inverse_hypot(u: Array) -> Array:
    return lax.rsqrt(1 + clip(u, FAR) ** 2)


def _log_cosh(u: Array) -> Array:
    near = clip(u, 20.0)
    return jnp.log1p(2 * jnp.sinh(near / 2) ** 2) + jnp.abs(u - near)


def _squared_sech(u: Array) -> Array:
    decay = jnp.exp(-2 * jnp.abs(u))
    return 4 * decay / (1 + decay) ** 2


huber = _spliced("huber", 1.0, lambda u: u * u / 2, lambda u: u, jnp.ones_like)
pseudo_huber_1 = _BuiltIn(
    lambda u: u * u / (1 + jnp.sqrt(1 + u * u)),
    lambda u: clip(u, FAR) * _inverse_hypot(u),
    lambda u: _inverse_hypot(u) ** 3,
    name="pseudo_huber_1",
)
pseudo_huber_2 = _LogCosh(_log_cosh, jnp.tanh, _squared_sech, name="pseudo_huber_2")
smoothed_huber_1 = _spliced(
    "smoothed_huber_1",
    1.0,
    lambda u: u * u * (3 - jnp.abs(u)) / 6,
    lambda u: u * (1 - jnp.abs(u) / 2),
    lambda u: 1 - jnp.abs(u),
)
smoothed_huber_2 = _spliced(
    "smoothed_huber_2",
    math.sqrt(2),
    lambda u: u * u * (12 - u * u) / 24,
    lambda u: u * (1 - u * u / 6),
    lambda u: 1 - u * u / 2,
)

LOSSES = {
    loss.name: loss
    for loss in (huber, pseudo_huber_1, pseudo_huber_2, smoothed_huber_1, smoothed_huber_2)
}
