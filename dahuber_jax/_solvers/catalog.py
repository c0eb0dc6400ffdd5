"""Each estimator's solvers and derivative rule, as tasks for the runtime."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from .._model.design import Design
from .._model.problem import AXES, REAL_FIELDS, UNCERTIFIED, Problem, Settings, Solution
from .._runtime.policy import Policy
from .._runtime.tasks import Fields, Task
from .derivatives import (
    automatic_tangent,
    fit_tangent,
    normalized_tangent,
    path_tangent,
    shortfall_tangent,
    truncation_tangent,
)
from .lasso import Lasso, solve_lasso, standardize
from .path import solve_automatic, solve_path
from .quick import factor_design, quick_mean, quick_regression
from .safe import reveal_rank, safe_mean, safe_regression
from .shortfall import solve_shortfall
from .truncation import solve_truncation

Tangent = Callable[[Problem, Settings, Solution, Fields], Solution]

_SEARCH_EFFORT = 64  # A search for τ, or a walk down a path, makes about this many fits' passes.


def _task(
    solve: Callable[..., Solution],
    prepare: Callable[[Problem, Settings], Any] | None = None,
    tangent: Tangent | None = None,
    **tuning: Any,
) -> Task:
    """`solve(problem, settings)`, which also takes the result of any `prepare`.

    That is the work which depends on X and the weights alone.
    """

    def run(settings: Settings, policy: Policy, fields: Fields, prepared: Any) -> Solution:
        more = [prepared] if prepare else []
        return solve(Problem.of(fields).normalized(), settings._replace(policy=policy), *more)

    def run_prepare(settings: Settings, policy: Policy, fields: Fields) -> Any:
        assert prepare is not None
        return prepare(Problem.of(fields).normalized(), settings._replace(policy=policy))

    def run_tangent(
        settings: Settings, policy: Policy, fields: Fields, solution: Solution, dots: Fields
    ) -> Solution:
        assert tangent is not None
        problem, dots = normalized_tangent(Problem.of(fields), dots)
        return tangent(problem, settings._replace(policy=policy), solution, dots)

    return Task(
        run,
        AXES,
        REAL_FIELDS,
        prepare and run_prepare,
        prepared_from=frozenset({"X", "counts", "weights", "n_rows"}),
        gave_up=lambda solution: jnp.any(solution.status == UNCERTIFIED),
        tangent=tangent and run_tangent,
        **tuning,
    )


TRUNCATION = _task(solve_truncation, None, truncation_tangent, chunk_bytes=2**16, kernel="all")
MEAN = _task(
    lambda problem, settings: Solution(quick_mean(problem, settings)),
    tangent=fit_tangent,
    chunk_bytes=2**16,
    kernel="all",
    interleaves=True,
    rescue=_task(
        lambda problem, settings: Solution(safe_mean(problem, settings)),
        kernel="run",
        effort=_SEARCH_EFFORT,
    ),
)


@functools.cache
def linear_task(has_predictors: bool, is_shortfall: bool) -> Task:
    """A regression at any level, or a shortfall. With no predictors there is nothing to share."""

    def task(solve: Any, prepare: Any, design_of: Any, **rest: Any) -> Task:
        if is_shortfall:
            solve = functools.partial(solve_shortfall, solve, design_of)
        if has_predictors:
            return _task(solve, prepare, **rest)
        return _task(lambda *posed: solve(*posed, prepare(*posed)), **rest)

    return task(
        quick_regression,
        factor_design,
        lambda problem, settings, factored: factored.design,
        tangent=shortfall_tangent if is_shortfall else fit_tangent,
        chunk_bytes=2**18,
        kernel="all",
        masked_in_kernel=frozenset({"X"}),
        shares_products=True,
        rescue=task(
            safe_regression,
            reveal_rank,
            lambda problem, settings, _: Design.for_many_passes(problem, settings),
            kernel="run",
            effort=_SEARCH_EFFORT,
        ),
    )


REGRESSION = linear_task(True, False)


def _penalized(solve: Callable[[Lasso], Solution], tangent: Tangent, effort: int) -> Task:
    def solving(thorough: bool) -> Task:
        def solve_prepared(problem: Problem, settings: Settings, prepared: Any) -> Solution:
            return solve(Lasso.of(problem, settings, prepared, thorough))

        return _task(solve_prepared, standardize, tangent, chunk_bytes=2**12, effort=effort)

    # No rank is decided here, so float64 cannot mistake the data's rounding for a direction.
    thorough = dataclasses.replace(solving(True), effort=_SEARCH_EFFORT, widens=True)
    return dataclasses.replace(solving(False), rescue=thorough, rescue_is_quick=True)


LASSO = _penalized(solve_lasso, fit_tangent, 1)
AUTOMATIC_LASSO = _penalized(solve_automatic, automatic_tangent, _SEARCH_EFFORT // 4)
LASSO_PATH = _penalized(solve_path, path_tangent, _SEARCH_EFFORT)
