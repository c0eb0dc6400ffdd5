"""Compiling a whole solver, loops and all, into one CPU function.

XLA otherwise schedules each operation apart, which costs more than a small fit's arithmetic. A
kernel cannot hold library calls, and XLA hands large products and plain reductions to a library. So
in a kernel they go through `rows.py`, which builds them from `fold`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics import control
from .precision import is_traced

T = TypeVar("T")
Operation = Callable[[Array, Array], Array]

# Parts of the names of operations that call out of a kernel.
_BARRED = ["scatter", "sort", "top_k", "dot_general", "conv_general", "fft", "ffi", "callback"]
_BARRED += ["cholesky", "eig", "svd", "triangular"]
_INNER_PROGRAMS = {"while": "body_jaxpr", "scan": "jaxpr", "cond": "branches", "jit": "jaxpr"}
_is_open = contextvars.ContextVar("is_open", default=False)
_are_allowed = contextvars.ContextVar("are_allowed", default=True)


def suit(n: int, d: int = 0) -> bool:
    """Whether a problem of n rows and d columns is faster in a kernel."""
    is_small = n <= 2**15 and d <= 24 and n * d <= 2**19
    return is_small and _are_allowed.get() and control.on_one_tested_cpu()


def suit_long_code(n: int, d: int = 0) -> bool:
    """The same for a safe solver, in which JAX 0.12 finds kernels as good and sooner."""
    return suit(n, d) and jax.__version_info__ < (0, 12)


@contextlib.contextmanager
def _setting(flag: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def in_lockstep() -> contextlib.AbstractContextManager[None]:
    """A scope for `vmap`, under which no problem suits a kernel."""
    return _setting(_are_allowed, False)


def is_inside() -> bool:
    return _is_open.get()


def _is_barred(equation: Any) -> bool:
    name = equation.primitive.name
    if name in ("reduce_sum", "reduce_max", "reduce_min"):
        return equation.invars[0].aval.size > 1024
    return any(part in name for part in _BARRED)


def _call_as_kernel(function: Callable[..., T], *inputs: Any) -> T:
    from jax.experimental.xla_metadata import set_xla_metadata  # An untested JAX may lack it.

    results = jax.jit(function)(*inputs)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


def _nested(program: Any, is_body: bool) -> Any:
    """The traced program, with the body of each loop and branch as a kernel of its own.

    Without this, JAX 0.12 breaks a kernel up in the hope of sharing those bodies among threads.
    """

    def rewritten(equation: Any) -> Any:
        name, params = equation.primitive.name, equation.params
        if name not in _INNER_PROGRAMS:
            return equation
        key = _INNER_PROGRAMS[name]
        inner = jax.tree.map(lambda inner: _nested(inner, name != "jit"), params[key])
        return equation.replace(params=params | {key: inner})

    jaxpr = program.jaxpr.replace(eqns=[rewritten(equation) for equation in program.eqns])
    evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr, program.consts)
    if is_body:
        evaluate = functools.partial(_call_as_kernel, evaluate)
    return jax.make_jaxpr(evaluate)(*program.in_avals)


def run(function: Callable[[], T], only_if: bool = True) -> T:
    """`function()` as one kernel, if it can be one. Never batch or differentiate this."""
    if not only_if or is_inside():
        return function()
    with _setting(_is_open, True):
        traced, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    if any(map(_is_barred, control.equations_of(traced.jaxpr))):
        return function()
    if jax.__version_info__ >= (0, 12):
        traced = _nested(traced, is_body=True)
    leaves, structure = jax.tree.flatten(shapes)

    def kernel(inputs: dict[int, Array]) -> list[Array]:
        constants = [
            inputs.get(i, value if value.size else np.empty(value.shape, value.dtype))
            for i, value in enumerate(traced.consts)
        ]
        compute = functools.partial(jax.core.eval_jaxpr, traced.jaxpr, constants)
        return control.in_branch(compute, leaves, *inputs.values())

    inputs = {i: value for i, value in enumerate(traced.consts) if is_traced(value) and value.size}
    # jaxlib 0.10 aborts on a kernel that ignores an input. So the branch reads every one, and the
    # barrier keeps XLA from replacing one with a constant.
    return jax.tree.unflatten(structure, _call_as_kernel(kernel, lax.optimization_barrier(inputs)))


def _ordered(bits: Array) -> Array:
    """Turns the bits of floats into integers that sort as they do, and back again."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _start(operation: Operation, dtype: np.dtype) -> Any:
    if operation is lax.add:
        return dtype.type(0)
    return dtype.type(np.iinfo(dtype).min if operation is lax.max else np.iinfo(dtype).max)


def fold(*jobs: tuple[Operation, Array]) -> list[Array]:
    """Reduce the last axis of each array by its `lax.add`, `lax.max` or `lax.min`, in one pass.

    XLA vectorises this only if at most one job is a sum of floats. An extreme may ignore a NaN.
    """

    def operand(operation: Operation, values: Array) -> Array:
        if operation is lax.add or values.dtype.kind != "f":
            return values
        return _ordered(values.view(f"int{8 * values.itemsize}"))  # Extremes of floats are slow.

    operations, operands = [job[0] for job in jobs], [operand(*job) for job in jobs]
    # A reduction with two results in use stays the plain loop that it is, so add one.
    operations.append(lax.add)
    operands.append(lax.full_like(operands[0], 0, np.int32))
    *folded, zero = lax.reduce(
        operands,
        [_start(op, values.dtype) for op, values in zip(operations, operands, strict=True)],
        lambda a, b: [op(x, y) for op, x, y in zip(operations, a, b, strict=True)],
        [operands[0].ndim - 1],
    )
    folded[0] += zero.astype(folded[0].dtype)
    return [
        result if result.dtype == values.dtype else _ordered(result).view(values.dtype)
        for result, (_, values) in zip(folded, jobs, strict=True)
    ]
