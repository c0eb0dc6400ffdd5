"""The route from checked input to a fit: where it is solved, in what precision, and as what."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.narrowing import narrowed
from .._model.problem import AXES, Problem, Settings, Solution
from .._runtime.host import is_off_host, solve_on_host
from .._runtime.pieces import over_batch, piece_length
from .._runtime.precision import call_in_input_precision, host_dtype, jax_dtype
from .._runtime.traced import solve_traced
from .._solvers.catalog import TRUNCATION, Solver

T = TypeVar("T")

_all_at_once = jax.jit(lambda tree: tree)  # Five times faster than `device_put` on many leaves.


def _solve_in_jax(solver: Solver, settings: Settings, problem: Problem, dtype: Any) -> Solution:
    X_origin = y_origin = None
    if settings.fit_intercept and solver is not TRUNCATION:
        y, y_origin = narrowed(problem.y, -1, dtype)
        X, X_origin = (None, None) if problem.X is None else narrowed(problem.X, -2, dtype)
        problem = problem._replace(y=y, X=X)
    problem = jax.tree.map(lambda value: jnp.asarray(value, dtype), problem)
    solution = solve_traced(solver, settings, problem)
    return _moved_back(solution, X_origin, y_origin, is_path=settings.grid_size > 0)


def _moved_back(solution: Solution, X_origin: Any, y_origin: Any, is_path: bool) -> Solution:
    if X_origin is None and y_origin is None:
        return solution
    theta, center = solution.first.theta, solution.center
    shift: Any = 0
    if y_origin is not None:
        shift = jnp.broadcast_to(y_origin[..., None] if is_path else y_origin, theta.shape[:-1])
    if X_origin is not None and center is not None:
        # The origin becomes the centre: their sum would be rounded.
        shift = shift - jnp.sum(center * theta[..., 1:], axis=-1)
        center = jnp.broadcast_to(X_origin[..., None, :] if is_path else X_origin, center.shape)
    first, second = (
        stage and stage._replace(theta=stage.theta.at[..., 0].add(shift))
        for stage in (solution.first, solution.second)
    )
    assert first is not None
    return solution._replace(first=first, second=second, center=center)


def solve(
    solver: Solver, settings: Settings, problem: Problem, build: Callable[[Solution], T]
) -> T:
    """Solve `problem`, and let `build` make the result from its solution."""
    given = [value for value in problem if value is not None]
    data = [value for value in (problem.y, problem.X) if value is not None]
    if any(map(is_off_host, given)):
        solution = _solve_in_jax(solver, settings, problem, jax_dtype(*data))
        return build(solution)

    in_jax = [
        value for value in (*data, problem.counts, problem.weights) if isinstance(value, jax.Array)
    ]
    dtype = result_dtype = host_dtype(*data)
    if in_jax:
        result_dtype = jax_dtype(*data)
        dtype = np.promote_types(dtype, result_dtype)
    solution = solve_on_host(solver, settings, problem, dtype).unpack()
    if not in_jax:
        return jax.tree.map(
            lambda leaf: leaf[()] if leaf.ndim == 0 else leaf.copy(), build(solution)
        )
    result = jax.tree.map(
        lambda leaf: np.asarray(leaf, result_dtype if leaf.dtype.kind == "f" else None),
        build(_centered_for(solution, result_dtype)),
    )
    if in_jax[0].committed:
        return jax.device_put(result, in_jax[0].sharding)
    # Batches are left out, since each size would compile.
    return jax.device_put(result) if np.size(solution.status) > 1 else _all_at_once(result)


def _centered_for(solution: Solution, dtype: np.dtype) -> Solution:
    """The same fit about a centre that `dtype` holds exactly, so that it predicts as well there."""
    if solution.center is None or solution.center.dtype == dtype:
        return solution
    center = solution.center.astype(dtype).astype(solution.center.dtype)
    shift = np.sum((center - solution.center) * solution.first.theta[..., 1:], axis=-1)
    for stage in filter(None, (solution.first, solution.second)):
        np.asarray(stage.theta)[..., 0] += shift
    return solution._replace(center=center)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _each(function: Any, static: Any, structure: Any, cores: Any, *leaves: Any) -> Any:
    def one(*leaves: Any) -> Any:
        problem, extras = structure.unflatten(leaves)
        return function(static, problem.normalized(), extras)

    def piece(*leaves: Any) -> Any:
        axes = [0 if v.ndim > core else None for v, core in zip(leaves, cores, strict=True)]
        return (jax.vmap(one, axes) if 0 in axes else one)(*leaves)

    size = sum(int(np.prod(v.shape[v.ndim - c :])) for v, c in zip(leaves, cores, strict=True))
    return over_batch(
        piece, list(zip(leaves, cores, strict=True)), piece_length(8 * size, 2**18), jnp
    )


def for_each_replication(
    function: Callable[[Any, Problem, Any], T], static: Any, problem: Problem, extras: Any = None
) -> T:
    """`function(static, problem, extras)` for each replication of a batch, stacked.

    The leaves of `extras` start with the batch axes, of which its leaf of least rank has no more.
    `function` gets a normalised problem, to which rows of count 0 may have been appended.
    """
    own = jax.tree.leaves(extras)
    batch_ndim = min((np.ndim(leaf) for leaf in own), default=0)
    cores = [len(AXES[name]) for name, value in problem._asdict().items() if value is not None]
    cores += [np.ndim(leaf) - batch_ndim for leaf in own]
    leaves, structure = jax.tree.flatten((problem, extras))
    n_data = (problem.y is not None) + (problem.X is not None)
    run = functools.partial(_each, function, static, structure, tuple(cores))
    return call_in_input_precision(run, *leaves[:n_data], options=leaves[n_data:])
