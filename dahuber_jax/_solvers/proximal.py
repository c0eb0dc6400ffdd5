"""The Lasso at a fixed τ on a given set of columns: accelerated proximal gradient, then Newton.

Coefficients, thresholds and residuals are all in units of τ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.equations import Equations
from .._numerics.rows import dot, total
from .._runtime.branches import choose
from .descent import damped_curvatures, line_search, newton_direction

_CYCLES = 4
_LONG_BURST = 512


class Columns(NamedTuple):
    """Standardised columns, the intercept's first, as a linear operator."""

    fitted: Callable[[Array], Array]
    pull: Callable[[Array], Array]
    gram: Callable[[Array], Array] | None  # Without it there are no Newton steps.

    @staticmethod
    def of(rows: Array) -> "Columns":
        """From a matrix that holds each column as a row."""
        return Columns(
            lambda x: dot(x, rows),
            lambda values: dot(rows, values),
            lambda weights: dot(rows * weights[None, :], rows.T),
        )


class Descent(NamedTuple):
    x: Array
    u: Array
    curvature: Array  # What the last step met, for the next to start from.
    steps: Array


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
    point: Array  # The coefficients and then the residuals, which move together.
    ahead: Array
    run: Array  # Steps since the last restart.
    curvature: Array
    error: Array
    steps: Array


def _accelerate(
    columns: Columns,
    equations: Equations,
    penalty: Penalty,
    start: Descent,
    goal: Array,
    stop: Array,
) -> Descent:
    """Proximal gradient steps with restarts, sized by the curvature that each one meets."""
    size, score = len(start.x), equations.row_scores

    def step(s: _Momentum) -> _Momentum:
        x_ahead, u_ahead = s.ahead[:size], s.ahead[size:]
        scores = score(u_ahead)
        gradient = columns.pull(scores) / equations.n
        x = penalty.prox(x_ahead + gradient / s.curvature, 1 / s.curvature)
        point = jnp.concatenate([x, start.u - columns.fitted(x - start.x)])
        move = point - s.ahead

        # One product gives three sums, for the price of one.
        bent = (score(point[size:]) - scores) / equations.n
        against = [jnp.pad(v, (0, len(bent))) for v in (move[:size], x - s.point[:size])]
        length, turn, bend = dot(jnp.stack([*against, jnp.pad(bent, (size, 0))]), move)
        met = jnp.clip(bend / jnp.where(length > 0, length, 1), 0, size)
        run = jnp.where(turn < 0, 0, s.run + 1)
        ahead = point + run / (run + 3) * (point - s.point)
        advanced = s._replace(
            point=point, ahead=ahead, run=run, error=jnp.sqrt(length) * s.curvature
        )
        curvature = jnp.maximum(jnp.maximum(1.2 * met, 0.9 * s.curvature), 1e-6)
        return choose(met <= s.curvature, advanced, s)._replace(
            curvature=curvature, steps=s.steps + 1
        )

    point, zero = jnp.concatenate([start.x, start.u]), jnp.zeros_like(goal)
    end = lax.while_loop(
        lambda s: (s.error > goal) & (s.steps < stop),
        step,
        _Momentum(point, point, zero, start.curvature, zero + jnp.inf, start.steps),
    )
    return Descent(end.point[:size], end.point[size:], end.curvature, end.steps)


def _newton(columns: Columns, equations: Equations, penalty: Penalty, x: Array, u: Array) -> Any:
    """A Newton step on the nonzero coefficients. Gives x, u and the error before the step."""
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
    start: Descent,
    target: Array,
    stop: Array,
) -> Descent:
    """Newton steps until the nonzero coefficients are right, or step number `stop`."""

    def step(state: tuple[Descent, Array]) -> tuple[Descent, Array]:
        last = state[0]
        x, u, error = _newton(columns, equations, penalty, last.x, last.u)
        return Descent(x, u, last.curvature, last.steps + 1), error

    def continues(state: tuple[Descent, Array]) -> Array:
        return (state[1] > target) & (state[0].steps < stop)

    return lax.while_loop(continues, step, (start, jnp.full_like(target, jnp.inf)))[0]


def minimize(
    columns: Columns,
    equations: Equations,
    penalty: Penalty,
    start: Descent,
    target: Array,
    limit: Array,
) -> Descent:
    """Descend toward an error of `target`, or until step number `limit`."""

    def goal_at(u: Array) -> Array:
        return target * equations.scores(u)[1] / jnp.sqrt(equations.n)

    if columns.gram is None:
        stop = jnp.minimum(start.steps + _LONG_BURST, limit)
        return _accelerate(columns, equations, penalty, start, goal_at(start.u), stop)
    # Newton steps cost dozens of proximal ones, and finish what those only approach.
    burst = 64 + len(start.x)

    def is_short(now: Descent) -> Array:
        gradient = columns.pull(equations.scores(now.u)[0]) / equations.n
        violation = jnp.max(penalty.violation(now.x, gradient))
        return (violation > 0.95 * goal_at(now.u)) & (now.steps < limit)

    def cycle(state: Any) -> Any:
        now, _, cycles = state
        stop = jnp.minimum(now.steps + burst, limit)
        now = _accelerate(columns, equations, penalty, now, goal_at(now.u), stop)
        # Each Newton step can pass only one kink, so a fit that drags on gets more of them.
        allowed = jnp.minimum(1 + (now.steps // burst) ** 2, 2 * len(now.x))
        unfinished = is_short(now)
        stop = jnp.minimum(now.steps + jnp.where(unfinished, allowed, 0), limit)
        return _polish(columns, equations, penalty, now, target, stop), unfinished, cycles + 1

    first = (start, is_short(start), jnp.int32(0))
    return lax.while_loop(lambda state: state[1] & (state[2] < _CYCLES), cycle, first)[0]
