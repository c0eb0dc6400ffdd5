"""The Lasso at a fixed τ on a given set of columns: accelerated proximal gradient, then Newton.

Coefficients, thresholds and residuals are all in units of τ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._math.control import choose
from .._math.rows import dot, total, weigh
from .descent import damped_curvatures, line_search, newton_direction
from .equations import Equations

_CYCLES = 8


class Columns(NamedTuple):
    """Standardised columns, the intercept's first, as a linear operator."""

    fitted: Callable[[Array], Array]
    pull: Callable[[Array], Array]

    gram: Callable[[Array], Array] | None  # Absent where that matrix would outgrow the data.

    @staticmethod
    def of(rows: Array) -> "Columns":
        """From a matrix that holds each column as a row."""
        return Columns(
            lambda x: dot(x, rows),
            lambda values: dot(rows, values),
            lambda weights: dot(rows * weights[None, :], rows.T),
        )


class Penalty(NamedTuple):
    threshold: Array
    ridge: Array

    def violation(self, x: Array, gradient: Array) -> Array:
        """Each column's distance from its subgradient; `gradient` is its mean(ψ u)."""
        pushed = gradient - self.ridge * x
        at_zero = jnp.maximum(jnp.abs(pushed) - self.threshold, 0)
        return jnp.where(x == 0, at_zero, jnp.abs(pushed - jnp.sign(x) * self.threshold))

    def prox(self, x: Array, step: Array) -> Array:
        bound = step * self.threshold
        return (x - jnp.clip(x, -bound, bound)) / (1 + step * self.ridge)


class _Momentum(NamedTuple):
    x: Array
    u: Array
    ahead: Array
    u_ahead: Array
    run: Array  # Steps since the last restart.
    curvature: Array
    error: Array
    steps: Array


def _accelerate(
    columns: Columns,
    equations: Equations,
    penalty: Penalty,
    start: _Momentum,
    goal: Array,
    stop: Array,
) -> _Momentum:
    """Proximal gradient steps with restarts, sized by the curvature that each one meets."""
    n, score = equations.n, equations.loss.unit_score

    def step(s: _Momentum) -> _Momentum:
        scores = score(s.u_ahead)
        gradient = columns.pull(weigh(scores, equations.weights)) / n
        x = penalty.prox(s.ahead + gradient / s.curvature, 1 / s.curvature)
        move = x - s.ahead
        change = columns.fitted(x - start.x)
        u = start.u - change

        length = total(move * move)
        bend = total((score(u) - scores) * (u - s.u_ahead), equations.weights) / n
        met = jnp.clip(bend / jnp.where(length > 0, length, 1), 0, len(x))
        accepted = met <= s.curvature
        run = jnp.where(total(move * (x - s.x)) < 0, 0, s.run + 1)
        push = run / (run + 3)
        error = jnp.max(jnp.abs(move)) * s.curvature
        advanced = _Momentum(
            x, u, x + push * (x - s.x), u + push * (u - s.u), run, s.curvature, error, s.steps
        )
        curvature = jnp.maximum(jnp.maximum(1.2 * met, 0.9 * s.curvature), 1e-6)
        return choose(accepted, advanced, s)._replace(curvature=curvature, steps=s.steps + 1)

    return lax.while_loop(lambda s: (s.error > goal) & (s.steps < stop), step, start)


def _newton(columns: Columns, equations: Equations, penalty: Penalty, x: Array, u: Array) -> Any:
    """A Newton step on the nonzero coefficients, with an exact line search. Gives x, u and the error before it."""
    assert columns.gram is not None
    n = equations.n
    active = (x != 0) | (penalty.threshold == 0)
    threshold = jnp.where(active, penalty.threshold, 0)
    scores, size = equations.scores(u)
    gradient = columns.pull(scores) / n - penalty.ridge * x - threshold * jnp.sign(x)
    gradient = jnp.where(active, gradient, 0)
    error = jnp.max(jnp.abs(gradient)) * jnp.sqrt(n) / jnp.where(size > 0, size, 1)
    hessian = columns.gram(damped_curvatures(equations, u, error)) / n
    hessian = jnp.where(active[:, None] & active[None, :], hessian, 0)
    direction = newton_direction(hessian + jnp.diag(jnp.where(active, penalty.ridge, 1)), gradient)
    change = columns.fitted(direction)

    def slope_at(length: Array) -> Array:
        moved = x + length * direction
        of_penalty = total((threshold * jnp.sign(moved) + penalty.ridge * moved) * direction)
        return of_penalty - total(equations.scores(u - length * change)[0] * change) / n

    length, past = line_search(slope_at, -total(gradient * direction))
    moved = x + jnp.where(length > 0, length * direction, 0)
    on_kink = (threshold > 0) & (jnp.sign(moved) != jnp.sign(x + past * direction))
    moved = jnp.where(on_kink, 0, moved)
    return moved, u - columns.fitted(moved - x), jnp.where(length > 0, error, 0)


def _polish(
    columns: Columns,
    equations: Equations,
    penalty: Penalty,
    s: _Momentum,
    target: Array,
    stop: Array,
) -> _Momentum:
    """Newton steps until the nonzero coefficients are right, or step number `stop`."""

    def step(state: Any) -> Any:
        x, u, _, steps = state
        return *_newton(columns, equations, penalty, x, u), steps + 1

    x, u, _, steps = lax.while_loop(
        lambda state: (state[2] > target) & (state[3] < stop),
        step,
        (s.x, s.u, jnp.full_like(target, jnp.inf), s.steps),
    )
    return s._replace(x=x, u=u, ahead=x, u_ahead=u, run=jnp.zeros_like(s.run), steps=steps)


def minimize(
    columns: Columns,
    equations: Equations,
    penalty: Penalty,
    x: Array,
    u: Array,
    curvature: Array,
    target: Array,
    steps: Array,
    limit: Array,
) -> tuple[Array, Array, Array]:
    """Descend from x, with residuals u, toward an error of `target`, or step number `limit`.

    Gives the coefficients, the curvature to start from next time, and the new count of steps.
    """
    # A Newton step costs about this many proximal steps, and ends what they only approach.
    burst = 24 + len(x) // 4 if columns.gram else 64

    def goal_at(u: Array) -> Array:
        return target * equations.scores(u)[1] / jnp.sqrt(equations.n)

    def is_short(x: Array, u: Array) -> Array:
        gradient = columns.pull(equations.scores(u)[0]) / equations.n
        return jnp.max(penalty.violation(x, gradient)) > 0.95 * goal_at(u)

    def cycle(state: Any) -> Any:
        s, _, cycles = state
        stop = jnp.minimum(s.steps + burst, limit)
        s = s._replace(error=zero + jnp.inf)
        s = _accelerate(columns, equations, penalty, s, goal_at(s.u) / 2, stop)
        unfinished = is_short(s.x, s.u) & (s.steps < limit)
        if columns.gram:
            # Each Newton step can pass only one kink, so a fit that drags on gets more of them.
            allowed = jnp.where(unfinished, 1 + (s.steps // (2 * burst)) ** 2, 0)
            stop = jnp.minimum(s.steps + jnp.minimum(allowed, 2 * len(x)), limit)
            s = choose(unfinished, _polish(columns, equations, penalty, s, target, stop), s)
        return s, unfinished, cycles + 1

    zero = jnp.zeros_like(curvature)
    start = _Momentum(x, u, x, u, zero, curvature, zero + jnp.inf, steps)

    end = lax.while_loop(
        lambda state: state[1] & (state[2] < _CYCLES),
        cycle,
        (start, is_short(x, u), jnp.int32(0)),
    )[0]
    return end.x, end.curvature, jnp.maximum(end.steps, steps + 1)
