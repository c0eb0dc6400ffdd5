"""A penalised fit at a fixed τ on given columns: proximal and conjugate steps, then Newton.

Coefficients x, thresholds and residuals u are all in units of τ.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._model.equations import Equations
from .._model.penalty import Penalty, PerCoefficient, Positions
from .._model.problem import Flag, PerRow, Scalar
from .._numerics.rows import norm, total
from .._runtime.branches import choose, when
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
_LONGEST_STEP = 256  # Of a conjugate step, in proximal ones.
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


class _Conjugate(NamedTuple):
    descent: Descent
    direction: PerCoefficient
    move: PerCoefficient  # What the last proximal step would have been.
    slope: Scalar  # How fast the objective fell along that; infinite if the next step restarts.
    error: Scalar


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
            # The steps' own running residuals miss the rounding of x.
            now = now._replace(u=start.u - self.columns.fitted(now.x - start.x))
            # Each Newton step can pass only one kink, so a fit that drags on gets more of them.
            allowed = jnp.where(is_hard, _NEWTON_RUN, 1) + (now.steps // burst) ** 2
            unfinished = is_short(now)
            allowed = jnp.where(unfinished, jnp.minimum(allowed, 2 * self.columns.size), 0)
            end = self._polish(now, target, jnp.minimum(now.steps + allowed, limit))
            return _Cycle(end.descent, unfinished, end.stalls > 0, last.number + 1)

        first = _Cycle(start, is_short(start), jnp.asarray(False), jnp.int32(0))
        return lax.while_loop(lambda s: s.is_short & (s.number < _CYCLES), cycle, first).descent

    def _accelerate(self, start: Descent, goal: Scalar, stop: Count) -> Descent:
        """Proximal steps, and Polak and Ribière's conjugate ones while those change no sign."""
        columns, equations, penalty = self.columns, self.equations, self.penalty
        if columns.inlined is not None:
            inlined = dataclasses.replace(self, columns=columns.inlined)
            return in_kernel(
                lambda _: inlined._accelerate(start, goal, stop), equations.policy, True
            )

        def step(last: _Conjugate) -> _Conjugate:
            x, u, curvature, _, steps = last.descent
            scores = equations.row_scores(u)
            gradient = columns.transposed(scores) / equations.n
            proximal = penalty.prox(x + gradient / curvature, 1 / curvature, x)
            move = proximal - x
            downhill = move * (curvature + penalty.ridge * penalty.scale**2)
            slope, overlap = total(downhill * move), total(downhill * last.move)
            error = norm(move) * curvature
            flips = (
                ((proximal > 0) != (x > 0)) | ((proximal < 0) != (x < 0))
            ) & penalty.is_penalized
            # The last step is proximal too, which leaves exact zeros.
            is_plain = (total(flips.astype(x.dtype)) > 0) | (error <= goal) | (steps + 1 >= stop)
            kept = jnp.maximum(slope - overlap, 0) / last.slope
            fall = slope + kept * total(downhill * last.direction)
            kept, fall = choose(is_plain | ~(fall > 0), (0 * slope, slope), (kept, fall))
            direction = move + kept * last.direction
            change = columns.fitted(direction)

            def bend_over(length: Scalar) -> Scalar:
                lost = scores - equations.row_scores(u - length * change)
                return total(lost * change) / (length * equations.n)

            size = total(direction * direction)
            bend = bend_over(jnp.ones_like(size))
            met = jnp.clip(bend / jnp.where(size > 0, size, 1), 0, len(x))
            assumed = jnp.maximum(_CURVATURE_MARGIN * met, _CURVATURE_DECAY * curvature)
            length, conjugate, is_cut = self._conjugate_step(x, direction, fall, bend, bend_over)
            length = jnp.where(is_plain, (met <= curvature).astype(x.dtype), length)
            now = last.descent._replace(
                x=jnp.where(is_plain, jnp.where(length > 0, proximal, x), conjugate),
                u=u - length * change,
                curvature=jnp.where(is_plain, jnp.maximum(assumed, _LEAST_CURVATURE), curvature),
                steps=steps + 1,
            )
            slope = jnp.where(is_plain | is_cut, jnp.inf, slope)
            error = jnp.where(is_plain & (length == 0), jnp.inf, error)
            return _Conjugate(now, direction, move, slope, error)

        zeros, far = jnp.zeros_like(start.x), jnp.full_like(goal, jnp.inf)
        return lax.while_loop(
            lambda s: (s.error > goal) & (s.descent.steps < stop),
            step,
            _Conjugate(start, zeros, zeros, far, far),
        ).descent

    def _conjugate_step(
        self,
        x: PerCoefficient,
        direction: PerCoefficient,
        fall: Scalar,
        bend: Scalar,
        bend_over: Callable[[Scalar], Scalar],
    ) -> tuple[Scalar, PerCoefficient, Flag]:
        """A step's length, where it ends, and whether a kink cut it short.

        `fall` and `bend` are the objective's first derivative along it, and the loss's second.
        """
        penalty = self.penalty
        of_penalty = total(penalty.curvature(x) * (penalty.scale * direction) ** 2)

        def length_at(of_loss: Scalar) -> Scalar:
            bend = jnp.maximum(of_loss + of_penalty, of_loss / 2)
            return jnp.where(fall < _LONGEST_STEP * bend, fall / bend, _LONGEST_STEP)

        # Clipped rows may come within τ on the way, so the curvature is measured again.
        length = length_at(jnp.maximum(bend, bend_over(length_at(bend))))
        # Slopes may pass through 0 if that costs under half the gain. Else the first stops there.
        reached = x + length * direction
        passes = (x * reached < 0) & penalty.is_penalized
        cost = 2 * total(jnp.where(passes, penalty.threshold * jnp.abs(reached), 0))
        stops = cost > length * fall / 4

        def to_first_kink() -> tuple[Scalar, PerCoefficient]:
            kinks = jnp.where(passes, -x / direction, jnp.inf)
            first = jnp.min(kinks)
            return first, jnp.where(kinks == first, 0, x + first * direction)

        if not self.equations.policy.on_cpu:  # An accelerator waits for the host at a branch.
            return *choose(stops, to_first_kink(), (length, reached)), stops
        return *when(stops, to_first_kink, (length, reached)), stops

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
