"""Warm-started walks down the penalty: along a grid, or as far as the search needs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._model.penalty import PerCoefficient
from .._model.problem import Scalar, Solution
from .._runtime.branches import choose
from .calibration import Calibrated
from .lasso import Lasso
from .proximal import Count
from .risk import LeaveOneOut, whitening
from .search import MOST_STEPS, RATIO, Candidate, Search, largest_score

_LONGEST_LEAD = 1.5  # A start is extrapolated by at most this many of the last step.
_FEWEST_GRID_STEPS = 8  # Of `RATIO`: a default grid falls tenfold or more.
# A default grid goes on until no score exceeds this share of a standard error. The second is for
# data with as many columns as rows, where smaller penalties only interpolate the noise.
_LAST_SCORE = (0.1, 0.45)


class _Walk(NamedTuple):
    """The last fit, and enough of the one before it to extrapolate."""

    fit: Calibrated
    penalty: Scalar
    theta_before: PerCoefficient
    tau_before: Scalar
    penalty_before: Scalar

    @staticmethod
    def begin(start: Calibrated) -> "_Walk":
        far = jnp.full_like(start.tau, jnp.inf)
        return _Walk(start, far, start.progress.theta, start.working_tau, far)

    def to(self, lasso: Lasso, penalty: Scalar) -> "_Walk":
        """Fit at the next penalty. Between kinks the path is a line, so start on that line."""
        theta, tau = self.fit.progress.theta, self.fit.working_tau
        lead = (penalty - self.penalty) / (self.penalty - self.penalty_before)
        lead = jnp.where(jnp.abs(lead) <= _LONGEST_LEAD, lead, 0)
        ahead = theta + lead * (theta - self.theta_before)
        ahead = jnp.where(jnp.sign(ahead) == jnp.sign(theta), ahead, 0).at[0].set(ahead[0])
        start = self.fit._replace(
            progress=self.fit.progress._replace(theta=ahead),
            working_tau=jnp.maximum(tau + lead * (tau - self.tau_before), tau / 2),
        )
        return _Walk(lasso.solve(penalty, start), penalty, theta, tau, self.penalty)


class _Searching(NamedTuple):
    walk: _Walk
    search: Search


def solve_automatic(lasso: Lasso) -> Solution:
    """The fit at the penalty that the search chooses."""
    start, basis = lasso.cold_start(), whitening(lasso)

    def step(state: _Searching) -> _Searching:
        search = state.search
        walk = state.walk.to(lasso, search.penalty_to_fit(search.power))
        now = Candidate(walk.fit, LeaveOneOut.of(lasso, walk.fit), search.power)
        return _Searching(walk, search.after(lasso, now, basis, for_grid=False))

    first = _Searching(_Walk.begin(start), Search.begin(lasso, start))
    search = lax.while_loop(lambda state: ~state.search.finished, step, first).search
    chosen = search.choice(lasso)
    solution = lasso.solution(chosen.fit, search.penalty(chosen.power))
    return solution._replace(empty=lasso.stage(search.empty.fit))


class _Grid(NamedTuple):
    """A default grid, spaced evenly over the search's steps, so that it skips what they skip.

    Attributes:
        powers: of `RATIO` at each step that moved the fit, and then as if the steps went on.
        length: how many steps the grid spans.
    """

    powers: Float[Array, " steps"]
    length: Scalar

    def after(self, lasso: Lasso, now: Candidate, search: Search) -> "_Grid":
        index, step = jnp.arange(MOST_STEPS, dtype=now.power.dtype), search.steps - 1
        powers = jnp.where(index >= step, now.power + index - step, self.powers)
        tall, wide = _LAST_SCORE
        share = tall + (wide - tall) * jnp.minimum(lasso.varying / lasso.equations.n, 1)
        fall = share * now.left_out.standard_error / largest_score(lasso, now.fit)
        more = jnp.where(fall < 1, jnp.ceil(jnp.log(fall) / math.log(RATIO)), 0)
        length = step + jnp.minimum(more, _FEWEST_GRID_STEPS)
        is_idle = search.is_still & (more == 0)
        return _Grid(powers, jnp.where(is_idle, self.length, length))

    def power(self, share: Scalar) -> Scalar:
        position = share * jnp.maximum(self.length, _FEWEST_GRID_STEPS)
        below = jnp.floor(position).astype(jnp.int32)
        return self.powers[below] + position % 1 * (self.powers[below + 1] - self.powers[below])


class _Pathing(NamedTuple):
    walk: _Walk
    search: Search
    grid: _Grid
    solutions: Solution
    done: Count  # How many of `solutions` are filled in.


def _default_path(lasso: Lasso) -> Solution:
    """Search, and then walk the grid from its top. One loop does both, to compile one solver."""
    start, basis, size = lasso.cold_start(), whitening(lasso), lasso.settings.grid_size
    dtype = start.tau.dtype

    def step(state: _Pathing) -> _Pathing:
        search, on_grid = state.search, state.search.finished
        power = state.grid.power(state.done.astype(dtype) / max(size - 1, 1))
        power = jnp.where(on_grid, power, search.power)
        # The quick solver keeps a failed search's last fit, so that it gives up the grid too.
        restarts = (power == 0) & (~search.failed | lasso.thorough)
        walk = choose(restarts, _Walk.begin(start), state.walk)
        walk = walk.to(lasso, search.penalty_to_fit(power))

        def record() -> _Pathing:
            solution = lasso.solution(walk.fit, search.penalty(power))
            filled = jax.tree.map(lambda a, b: a.at[state.done].set(b), state.solutions, solution)
            return state._replace(walk=walk, solutions=filled, done=state.done + 1)

        def go_on() -> _Pathing:
            now = Candidate(walk.fit, LeaveOneOut.of(lasso, walk.fit), power)
            after = search.after(lasso, now, basis, for_grid=True)
            return state._replace(walk=walk, search=after, grid=state.grid.after(lasso, now, after))

        return lax.cond(on_grid, record, go_on)

    shapes = jax.eval_shape(lasso.solution, start, start.tau)
    first = _Pathing(
        _Walk.begin(start),
        Search.begin(lasso, start),
        _Grid(jnp.arange(MOST_STEPS, dtype=dtype), jnp.zeros((), dtype)),
        jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes),
        jnp.int32(0),
    )
    return lax.while_loop(lambda state: state.done < size, step, first).solutions


def solve_path(lasso: Lasso) -> Solution:
    if lasso.problem.penalties is None:
        return _default_path(lasso)

    def step(walk: _Walk, penalty: Scalar) -> tuple[_Walk, Solution]:
        walk = walk.to(lasso, penalty)
        return walk, lasso.solution(walk.fit, penalty)

    return lax.scan(step, _Walk.begin(lasso.cold_start()), lasso.problem.penalties)[1]
