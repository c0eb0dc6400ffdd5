"""An expected shortfall, as two calls to one regression solver on one prepared design."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp

from .._model.design import Design
from .._model.equations import excess_step, quantile_step
from .._model.problem import Problem, Settings, Solution

Prepared = TypeVar("Prepared")


def solve_shortfall(
    solve: Callable[[Problem, Settings, Prepared], Solution],
    design_of: Callable[[Problem, Settings, Prepared], Design],
    problem: Problem,
    settings: Settings,
    prepared: Prepared,
) -> Solution:
    """He, Tan and Zhou's two steps: the quantile, and then the mean of the excesses beyond it."""
    quantile = solve(*quantile_step(problem, settings), prepared).first
    # The level comes off y first, so that an offset in y costs no digits.
    level, slopes = quantile.theta[0], quantile.shifted(-quantile.theta[0]).theta
    r = problem.observed(problem.y) - level - design_of(problem, settings, prepared).fitted(slopes)
    if problem.n_rows is not None:  # Filler must repeat the first row, but a design may zero it.
        r = jnp.where(problem.counts > 0, r, r[0])
    solution = solve(excess_step(problem, settings, quantile, r), settings, prepared)
    first = solution.first._replace(theta=solution.first.theta + quantile.theta)
    return solution._replace(first=first, quantile=quantile)
