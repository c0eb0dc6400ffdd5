"""Each estimator's parts, in the one form that batching and differentiation need."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._model.problem import Problem, Settings, Solution
from .derivatives import automatic_tangent, fit_tangent, path_tangent, truncation_tangent
from .lasso import Lasso, solve_lasso, standardize
from .path import solve_automatic, solve_path
from .quick import factor_design, quick_mean, quick_regression
from .safe import safe_mean, safe_regression
from .truncation import solve_truncation


@dataclasses.dataclass(frozen=True)
class Pass:
    """One way to solve a problem.

    Attributes:
        solve: takes the problem, the settings and, if there is a `prepare`, its result.
        prepare: the work that depends on X and the weights alone.
        chunk_bytes: how much data a CPU should solve in lockstep. It is small where replications
            take very different numbers of steps. At 0 each is alone, and may use kernels.
        is_kernel: whether a small problem should instead be solved in one kernel.
        shares_products: whether one product with a shared X serves a whole chunk.
    """

    solve: Callable[..., Solution]
    prepare: Callable[[Problem, Settings], Any] | None = None
    chunk_bytes: int = 0
    is_kernel: bool = False
    shares_products: bool = False


@dataclasses.dataclass(frozen=True)
class Solver:
    first: Pass
    tangent: Callable[..., Solution]
    rescue: Pass | None = None  # Takes over whatever the first pass leaves uncertified.
    rescue_is_quick: bool = False  # Then a program that must hold the rescue needs nothing else.
    rescue_may_widen: bool = False  # To float64. Not where the data's rounding decides a rank.


def _alone(solve: Callable[..., Any]) -> Callable[..., Solution]:
    return lambda problem, settings: Solution(solve(problem, settings))


TRUNCATION = Solver(Pass(solve_truncation, chunk_bytes=2**16, is_kernel=True), truncation_tangent)
MEAN = Solver(
    Pass(_alone(quick_mean), chunk_bytes=2**16, is_kernel=True),
    fit_tangent,
    rescue=Pass(_alone(safe_mean)),
)
REGRESSION = Solver(
    Pass(quick_regression, factor_design, chunk_bytes=2**18, is_kernel=True, shares_products=True),
    fit_tangent,
    rescue=Pass(safe_regression),
)


def _penalized(solve: Callable[[Lasso], Solution], tangent: Callable[..., Solution]) -> Solver:
    def solving(thorough: bool) -> Pass:
        def solve_prepared(problem: Problem, settings: Settings, prepared: Any) -> Solution:
            return solve(Lasso.of(problem, settings, prepared, thorough))

        return Pass(solve_prepared, standardize, chunk_bytes=2**12)

    return Solver(
        solving(False), tangent, solving(True), rescue_is_quick=True, rescue_may_widen=True
    )


LASSO = _penalized(solve_lasso, fit_tangent)
AUTOMATIC_LASSO = _penalized(solve_automatic, automatic_tangent)
LASSO_PATH = _penalized(solve_path, path_tangent)
