"""A penalised fit at a fixed τ on given columns: accelerated proximal gradient, then Newton.

Coefficients x, thresholds and residuals u are all in units of τ.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._model.equations import Equations
from .._model.penalty import Penalty, PerCoefficient, Positions
from .._model.problem import Flag, PerRow, Scalar
from .._numerics.rows import dot, total
from .._runtime.branches import choose
from .._runtime.kernels import in_kernel
from .columns import Columns, Count
from .descent import damped_curvatures, line_search, newton_direction

# These two bound the work between checks of τ and of the columns that were left out.
_CYCLES = 4
_LONG_BURST = 512
_SHORT_BURST = 64  # With one more for each column, about the cost of a few Newton steps.
# A step assumes this much more curvature than the last one met, or this share of what it assumed.
_CURVATURE_MARGIN = 1.2
_CURVATURE_DECAY = 0.9
_LEAST_CURVATURE = 1e-6  # Keeps steps finite where every row is clipped.
# After this many bursts at one penalty the columns count as ill-conditioned. Proximal steps then
# give hundreds of them tiny slopes, so runs of at least this many Newton steps go first.
_PATIENCE = 3
_NEWTON_RUN = 32
_ENTRY_LEAD = 4  # A column joins a Newton step if its error is this many times the others'.
_ROUNDING_MARGIN = 0.95  # So that the caller's reading of the same error also meets the target.


class Descent(NamedTuple):
    x: PerCoefficient
    u: PerRow
    curvature: Scalar  # What the last step met, for the next to start from.
    is_ill_conditioned: Flag
    steps: Count


class _Momentum(NamedTuple):
    point: Float[Array, " p+n"]  # The coefficients and then the residuals, which move together.
    ahead: Float[Array, " p+n"]
    run: Scalar  # Steps since the last restart.
    curvature: Scalar
    error: Scalar
    steps: Count


class _Polish(NamedTuple):
    descent: Descent
    error: Scalar  # Before the last step.
    stalls: Count  # How many steps in a row have not moved.


class _Cycle(NamedTuple):
    descent: Descent
    is_short: Flag
    is_stalled: Flag
    number: Count


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss on these columns, plus the penalty."""

    columns: Columns
    equations: Equations
    penalty: Penalty

    def minimize(self, start: Descent, target: Scalar, limit: Count) -> Descent:
        """Descend toward a relative error of `target`, or until step number `limit`."""
        equations = self.equations

        def goal_at(u: PerRow) -> Scalar:
            return target * equations.scores(u)[1] / jnp.sqrt(equations.n)

        if self.columns.with_gram is None:
            stop = jnp.minimum(start.steps + _LONG_BURST, limit)
            return self._accelerate(start, goal_at(start.u), stop)
        burst = _SHORT_BURST + self.columns.size

        def is_short(now: Descent) -> Flag:
            gradient = self.columns.transposed(equations.row_scores(now.u)) / equations.n
            violation = jnp.max(self.penalty.violation(now.x, gradient))
            return (violation > _ROUNDING_MARGIN * goal_at(now.u)) & (now.steps < limit)

        def cycle(last: _Cycle) -> _Cycle:
            now = last.descent
            is_hard = now.is_ill_conditioned | (now.steps > _PATIENCE * burst)
            bursts = ~is_hard | last.is_stalled | (last.number == _CYCLES - 1)
            stop = jnp.minimum(now.steps + jnp.where(bursts, burst, 0), limit)
            now = self._accelerate(now._replace(is_ill_conditioned=is_hard), goal_at(now.u), stop)
            # Each Newton step can pass only one kink, so a fit that drags on gets more of them.
            allowed = jnp.where(is_hard, _NEWTON_RUN, 1) + (now.steps // burst) ** 2
            unfinished = is_short(now)
            allowed = jnp.where(unfinished, jnp.minimum(allowed, 2 * self.columns.size), 0)
            end = self._polish(now, target, jnp.minimum(now.steps + allowed, limit))
            return _Cycle(end.descent, unfinished, end.stalls > 0, last.number + 1)

        first = _Cycle(start, is_short(start), jnp.asarray(False), jnp.int32(0))
        return lax.while_loop(lambda s: s.is_short & (s.number < _CYCLES), cycle, first).descent

    def _accelerate(self, start: Descent, goal: Scalar, stop: Count) -> Descent:
        """FISTA with O'Donoghue and Candès's restarts. Steps follow the curvature they meet."""
        columns, n, size = self.columns, self.equations.n, len(start.x)
        if columns.inlined is not None:
            inlined = dataclasses.replace(self, columns=columns.inlined)
            policy = self.equations.policy
            return in_kernel(lambda _: inlined._accelerate(start, goal, stop), policy, True)

        def step(s: _Momentum) -> _Momentum:
            x_ahead, scores = s.ahead[:size], self.equations.row_scores(s.ahead[size:])
            gradient = columns.transposed(scores) / n
            x = self.penalty.prox(x_ahead + gradient / s.curvature, 1 / s.curvature, x_ahead)
            point = jnp.concatenate([x, start.u - columns.fitted(x - start.x)])
            move = point - s.ahead

            # One product gives three sums, for the price of one.
            bent = (self.equations.row_scores(point[size:]) - scores) / n
            against = [jnp.pad(v, (0, len(bent))) for v in (move[:size], x - s.point[:size])]
            length, turn, bend = dot(jnp.stack([*against, jnp.pad(bent, (size, 0))]), move)
            met = jnp.clip(bend / jnp.where(length > 0, length, 1), 0, size)
            run = jnp.where(turn < 0, 0, s.run + 1)
            ahead = point + run / (run + 3) * (point - s.point)  # Nesterov's momentum.
            advanced = s._replace(
                point=point, ahead=ahead, run=run, error=jnp.sqrt(length) * s.curvature
            )
            curvature = jnp.maximum(_CURVATURE_MARGIN * met, _CURVATURE_DECAY * s.curvature)
            return choose(met <= s.curvature, advanced, s)._replace(
                curvature=jnp.maximum(curvature, _LEAST_CURVATURE), steps=s.steps + 1
            )

        point, zero = jnp.concatenate([start.x, start.u]), jnp.zeros_like(goal)
        end = lax.while_loop(
            lambda s: (s.error > goal) & (s.steps < stop),
            step,
            _Momentum(point, point, zero, start.curvature, zero + jnp.inf, start.steps),
        )
        x, u = end.point[:size], end.point[size:]
        return start._replace(x=x, u=u, curvature=end.curvature, steps=end.steps)

    def _polish(self, start: Descent, target: Scalar, stop: Count) -> _Polish:
        """Newton steps until the fit is right or stalls, or until step number `stop`."""
        return lax.while_loop(
            lambda s: (s.error > target) & (s.stalls < 2) & (s.descent.steps < stop),
            self._newton,
            _Polish(start, jnp.full_like(target, jnp.inf), jnp.int32(0)),
        )

    def _newton(self, state: _Polish) -> _Polish:
        """A step on the nonzero coefficients and, once they are about right, on one more."""
        columns, equations, penalty = self.columns, self.equations, self.penalty
        assert columns.with_gram is not None
        last, n = state.descent, equations.n
        x, u, active = last.x, last.u, penalty.is_active(last.x)
        scores, size = equations.scores(u)
        gradient = columns.transposed(scores) / n
        violation = penalty.violation(x, gradient)
        error = jnp.max(violation) * jnp.sqrt(n) / jnp.where(size > 0, size, 1)
        leads = violation > _ENTRY_LEAD * jnp.max(jnp.where(active, violation, 0))
        active |= (
            leads
            & (jnp.zeros_like(active).at[jnp.argmax(violation)].set(True))
            & (state.stalls == 0)
        )
        gradient = jnp.where(active, jnp.sign(gradient - penalty.derivative(x)) * violation, 0)
        # A concave penalty can make the Hessian indefinite, so every other step takes its tangent.
        curvature = jnp.where(last.steps % 2 == 0, penalty.curvature(x), penalty.ridge)
        diagonal = jnp.where(active, curvature * penalty.scale**2, 1)

        def solve(gram: Float[Array, "k k"], at: Positions) -> Float[Array, " k"]:
            hessian = jnp.where(active[at, None] & active[None, at], gram / n, 0)
            return newton_direction(hessian + jnp.diag(diagonal[at]), gradient[at])

        direction = columns.with_gram(damped_curvatures(equations, u, error), active, solve)
        change = columns.fitted(direction)

        def slope_at(length: Scalar) -> Scalar:
            of_penalty = total(penalty.derivative(x + length * direction) * direction)
            return of_penalty - total(equations.row_scores(u - length * change) * change) / n

        length, past = line_search(slope_at, -total(gradient * direction))
        moved = x + jnp.where(length > 0, length * direction, 0)
        on_kink = (penalty.threshold > 0) & (jnp.sign(moved) != jnp.sign(x + past * direction))
        moved = jnp.where(on_kink, 0, moved)
        now = last._replace(x=moved, u=u - columns.fitted(moved - x), steps=last.steps + 1)
        return _Polish(now, error, jnp.where(length > 0, 0, state.stalls + 1))
