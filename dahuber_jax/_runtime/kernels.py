"""Compiling a whole solver, loops and all, into one CPU function.

XLA otherwise schedules each operation apart, which costs more than a small fit's arithmetic. A
kernel cannot hold library calls, and XLA hands products and plain reductions to a library. So the
solver is traced as it is written, and those operations are then replaced by plain loops.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import jacobi, unstable
from .branches import in_branch
from .folds import Operation, fold
from .policy import Policy
from .precision import is_traced

T = TypeVar("T")

# Parts of the names of operations that call out of a kernel.
_BARRED = ["scatter", "sort", "top_k", "dot_general", "conv_general", "fft", "ffi", "callback"]
_BARRED += ["cholesky", "eig", "svd", "triangular", "debug", "lu", "qr"]
_REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
_UNROLLED = 32  # A sum of this few vectors is faster written out than as a loop.


def fits(n: int, d: int = 0) -> bool:
    """Whether n rows of d columns were measured to be faster in a kernel. They fit the L2 cache."""
    return n <= 33_000 and d <= 24 and n * d <= 530_000


def _product(a: Array, b: Array) -> Array:
    """a @ b, for vectors and matrices."""
    if a.ndim == b.ndim == 1:
        return fold((lax.add, a * b))[0]
    if b.ndim == 1:

        def by_rows() -> Array:
            return fold((lax.add, a * b[None, :]))[0]

        # Outside a branch, XLA would work out a long b again for each row of a.
        result = jax.ShapeDtypeStruct(a.shape[:1], a.dtype)
        return in_branch(by_rows, result, b) if len(b) > _UNROLLED and len(a) > 1 else by_rows()
    if a.ndim == 2:
        return lax.map(lambda column: _product(column, a.T), b.T).T
    if len(a) > _UNROLLED:
        return _product(b.T, a)
    return sum((a[k] * b[k] for k in range(len(a))), jnp.zeros(b.shape[1], b.dtype))


@functools.cache
def _contraction(left: int, right: int) -> Callable[[Array, Array], Array]:
    return lambda a, b: _product(jnp.moveaxis(a, left, -1), jnp.moveaxis(b, right, 0))


@functools.cache
def _reduction(operation: Operation, axes: tuple[int, ...]) -> Callable[[Array], Array]:
    def reduce(values: Array) -> Array:
        moved = jnp.moveaxis(values, axes, range(-len(axes), 0))
        return fold((operation, lax.collapse(moved, values.ndim - len(axes))))[0]

    return reduce


def _outer(a: Array, b: Array) -> Array:
    return a.reshape(a.shape + (1,) * b.ndim) * b.reshape((1,) * a.ndim + b.shape)


def _with_row(array: Array, index: Array, row: Array) -> Array:
    is_chosen = lax.broadcasted_iota(index.dtype, array.shape, 0) == index[0]
    return jnp.where(is_chosen, row[None], array)


def _plus_row(array: Array, index: Array, row: Array) -> Array:
    return _with_row(array, index, array[index[0]] + row)


_ROW_UPDATES = {"scatter": _with_row, "scatter-add": _plus_row}


def _in_plain_loops(equation: unstable.Equation) -> Callable[..., Any] | None:
    """A form of the operation that needs no library, if it needs one and has such a form."""
    name, operands = equation.primitive.name, [variable.aval for variable in equation.invars]
    if name in _REDUCTIONS and operands[0].size > _UNROLLED and equation.params["axes"]:
        return _reduction(_REDUCTIONS[name], tuple(equation.params["axes"]))
    if name == "dot_general" and max(operand.ndim for operand in operands) <= 2:
        (left, right), (batch, _) = equation.params["dimension_numbers"]
        if len(left) == 1 and not batch:
            return _contraction(left[0], right[0])
        if not left and not batch:
            return _outer
    if name in _ROW_UPDATES and operands[1].shape == (1,):
        numbers = equation.params["dimension_numbers"]
        is_row = numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims == (0,)
        if is_row and operands[2].shape == operands[0].shape[1:]:
            return _ROW_UPDATES[name]
    if name == "eigh" and operands[0].ndim == 2:
        return jacobi.eigh
    return None


def _is_barred(equation: unstable.Equation) -> bool:
    name = equation.primitive.name
    return any(name.startswith(part) or f"_{part}" in name for part in _BARRED)


def in_kernel(function: Callable[[Policy], T], policy: Policy, only_if: bool) -> T:
    """`function(policy)` as one kernel, if it can be one. Never batch or differentiate this."""
    if not (only_if and policy.allows_kernels):
        return function(policy)
    inside = policy._replace(allows_kernels=False, in_kernel=True)
    traced, shapes = jax.make_jaxpr(lambda: function(inside), return_shape=True)()
    traced = unstable.rewritten(traced, _in_plain_loops)
    if any(map(_is_barred, unstable.equations_of(traced))):
        return function(policy.without_kernels())
    if unstable.KERNELS_NEED_MARKED_LOOPS:
        traced = unstable.with_marked_loops(traced)
    leaves, structure = jax.tree.flatten(shapes)

    def kernel(inputs: dict[int, Any]) -> list[Array]:
        constants = [
            inputs.get(i, value if value.size else np.empty(value.shape, value.dtype))
            for i, value in enumerate(traced.consts)
        ]
        return in_branch(lambda: unstable.evaluate(traced, constants), leaves, *inputs.values())

    inputs = {i: value for i, value in enumerate(traced.consts) if is_traced(value) and value.size}
    # jaxlib 0.10 aborts on a kernel that ignores an input. So the branch reads every one, and the
    # barrier keeps XLA from replacing one with a constant.
    return jax.tree.unflatten(
        structure, unstable.call_as_kernel(kernel, lax.optimization_barrier(inputs))
    )


def long_code_in_kernel(function: Callable[[Policy], T], policy: Policy, n: int, d: int = 0) -> T:
    """`in_kernel`, for hundreds of operations on n rows, such as those of the search for τ."""
    return in_kernel(function, policy, unstable.LONG_CODE_NEEDS_MARKS and fits(n, d))
