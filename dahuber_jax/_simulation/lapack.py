"""Keeping a caller's batched factorisations from deadlocking a CPU.

jaxlib spreads a batch of matrices over the thread pool that it is running on and then waits. That
never ends when as many run at once as the pool has threads.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from .._runtime import unstable

# In each, the last two axes of the largest operand are a matrix, and every operand and result
# starts with the same batch axes.
LAPACK = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
LAPACK |= {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}


def _as_loop(equation: unstable.Equation) -> Callable[..., Any] | None:
    if equation.primitive.name not in LAPACK:
        return None
    batch = max((atom.aval.shape for atom in equation.invars), key=len)[:-2]

    def in_turn(*arrays: Array) -> Any:
        flat = [array.reshape(math.prod(batch), *array.shape[len(batch) :]) for array in arrays]
        results = lax.map(lambda one: equation.primitive.bind(*one, **equation.params), flat)
        return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)

    return in_turn if math.prod(batch) > 1 else None


def one_matrix_at_a_time(function: Callable[[], list[Array]]) -> list[Array]:
    """`function()`, with a loop in place of each batched call of LAPACK."""
    traced = jax.make_jaxpr(function)()
    return unstable.evaluate(unstable.rewritten(traced, _as_loop), traced.consts)
