"""Warm-started walks down the penalty: along a grid, or as far as the search needs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._model.penalty import PerCoefficient
from .._model.problem import Flag, Scalar, Solution, Status
from .._runtime.branches import choose
from .calibration import Calibrated
from .columns import Count
from .lasso import Fits, Lasso
from .risk import has_uneven_rows, whitening
from .search import MOST_STEPS, RATIO, Candidate, Search, largest_score
from .selection import Scored, Selection

_LONGEST_LEAD = 1.5  # A start is extrapolated by at most this many of the last step.
_FEWEST_GRID_STEPS = 8  # Of `RATIO`: a default grid falls tenfold or more.
# A default grid goes on until no score exceeds this share of a standard error. The second is for
# data with as many columns as rows, where smaller penalties only interpolate the noise.
_LAST_SCORE = (0.1, 0.45)


class _Walk(NamedTuple):
    """The last fits, and enough of the Lasso before them to extrapolate."""

    fits: Fits
    penalty: Scalar
    theta_before: PerCoefficient
    tau_before: Scalar
    penalty_before: Scalar

    @staticmethod
    def begin(start: Calibrated) -> "_Walk":
        far = jnp.full_like(start.tau, jnp.inf)
        return _Walk(Fits(start, start), far, start.progress.theta, start.working_tau, far)

    def to(self, lasso: Lasso, penalty: Scalar, is_wanted: Flag | bool = True) -> "_Walk":
        """Fit at the next penalty. Between kinks the path is a line, so start on that line."""
        last = self.fits.lasso
        theta, tau = last.progress.theta, last.working_tau
        lead = (penalty - self.penalty) / (self.penalty - self.penalty_before)
        lead = jnp.where(jnp.abs(lead) <= _LONGEST_LEAD, lead, 0)
        ahead = theta + lead * (theta - self.theta_before)
        ahead = jnp.where(jnp.sign(ahead) == jnp.sign(theta), ahead, 0).at[0].set(ahead[0])
        start = last._replace(
            progress=last.progress._replace(theta=ahead),
            working_tau=jnp.maximum(tau + lead * (tau - self.tau_before), tau / 2),
        )
        return _Walk(lasso.solve(penalty, start, is_wanted), penalty, theta, tau, self.penalty)


class _Searching(NamedTuple):
    walk: _Walk
    search: Search
    selection: Selection | None  # Only for a concave penalty.


def solve_automatic(lasso: Lasso) -> Solution:
    """The Lasso that predicts best, or the concave fit that selects best."""
    start, basis = lasso.cold_start(), whitening(lasso)
    is_uneven = has_uneven_rows(lasso, basis) if lasso.penalty.taper is None else None

    def step(state: _Searching) -> _Searching:
        power, strength = state.search.power, state.search.penalty_to_fit(state.search.power)
        walk = state.walk.to(lasso, strength)
        now = Candidate.of(lasso, walk.fits.lasso, power, is_uneven)
        search = state.search.after(lasso, now, basis, for_grid=False)
        if state.selection is None:
            return _Searching(walk, search, None)
        concave = Scored.of(lasso, Candidate.of(lasso, walk.fits.final, power), strength)
        selection = state.selection.after(lasso, concave)
        return _Searching(walk, selection.steered(lasso, search, now), selection)

    search = Search.begin(lasso, start)
    blank = Scored(search.empty, search.top, search.top, search.top)
    selection = None if lasso.penalty.taper is None else Selection(blank, blank)
    first = _Searching(_Walk.begin(start), search, selection)
    _, search, selection = lax.while_loop(lambda state: ~state.search.finished, step, first)
    fit, _, power = (search if selection is None else selection).choice(lasso)
    fit = fit._replace(status=jnp.where(search.failed, jnp.int32(Status.MAX_ITER), fit.status))
    solution = lasso.solution(fit, search.penalty(power))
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
        # A concave fit overfits at penalties where the Lasso does not yet.
        length = step + jnp.minimum(more, 0 if lasso.penalty.taper else _FEWEST_GRID_STEPS)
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
        walk = walk.to(lasso, search.penalty_to_fit(power), is_wanted=on_grid)

        def record() -> _Pathing:
            solution = lasso.solution(walk.fits.final, search.penalty(power))
            filled = jax.tree.map(lambda a, b: a.at[state.done].set(b), state.solutions, solution)
            return state._replace(walk=walk, solutions=filled, done=state.done + 1)

        def go_on() -> _Pathing:
            now = Candidate.of(lasso, walk.fits.lasso, power)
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
    path = _default_path(lasso) if lasso.problem.penalties is None else _given_path(lasso)
    return path._replace(
        deviation=jnp.broadcast_to(lasso.deviation[None], path.first.theta[:, 1:].shape)
    )


def _given_path(lasso: Lasso) -> Solution:
    def step(walk: _Walk, penalty: Scalar) -> tuple[_Walk, Solution]:
        walk = walk.to(lasso, penalty)
        return walk, lasso.solution(walk.fits.final, penalty)

    return lax.scan(step, _Walk.begin(lasso.cold_start()), lasso.problem.penalties)[1]
