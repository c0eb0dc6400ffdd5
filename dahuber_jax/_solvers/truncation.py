"""τ from the data itself, and the mean of the data clipped to ±τ."""

import jax.numpy as jnp
from jax import Array

from .._model.equations import right_side
from .._model.losses import clip
from .._model.problem import Problem, Settings, Solution, Stage, Status
from .._model.tau import find_tau
from .._numerics.rows import reduce_rows, total, weigh
from .._runtime.policy import PORTABLE, Policy


def clipped_mean(x: Array, tau: Array, problem: Problem, policy: Policy = PORTABLE) -> Array:
    x = weigh(x, problem.weights)
    return (
        reduce_rows(lambda x, w: total(clip(x, tau), w), x, problem.counts, policy=policy)
        / problem.n
    )


def solve_truncation(problem: Problem, settings: Settings) -> Solution:
    x = problem.observed(problem.y)
    one = jnp.ones((), x.dtype)
    z = right_side(problem, settings, one)
    tau, passes = find_tau(
        weigh(x, problem.weights), z, problem.counts, settings.method, settings.policy
    )
    # One observation has z = log 1 = 0, the limit in which nothing is clipped.
    tau = jnp.where(z == 0, jnp.inf, tau)
    status = jnp.where(tau == 0, jnp.int32(Status.ZERO_SCALE), jnp.int32(Status.CONVERGED))
    stage = Stage(
        clipped_mean(x, tau, problem, settings.policy)[None], tau, tau, z, one, status, passes
    )
    return Solution(stage.voided_unless(problem.is_valid()))
