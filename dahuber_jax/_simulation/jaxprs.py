"""Reading and rewriting traced programs. JAX does not promise to keep their form."""

import hashlib
import math
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# Operations that jaxlib hands to LAPACK on a CPU. The last two axes of the largest operand are a
# matrix, and every operand and result starts with the same batch axes.
_LAPACK = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
_LAPACK |= {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
# Each trace makes new objects for these operations' rules. The inner program gives their values.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


def _is_program(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def _open(program: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return getattr(program, "jaxpr", program)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_free(array: Array) -> Array:
    """An array that NumPy can hold: for keys, their data."""
    return jax.random.key_data(array) if is_key(array) else array


def array_digest(value: Any) -> str:
    with jax.core.eval_context():
        array = np.asarray(key_free(value) if isinstance(value, Array) else value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


class Fingerprint(NamedTuple):
    """Two programs with one fingerprint compute the same values.

    Attributes:
        digest: of the operations, shapes and numbers. It is the same in every process.
        callbacks: the Python functions that the program calls.
    """

    digest: str
    callbacks: tuple[Callable[..., Any], ...]


# The estimators are large inner programs, which JAX traces once for each shape.
_fingerprints: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(program: Jaxpr | ClosedJaxpr) -> Fingerprint:
    if program not in _fingerprints:
        callbacks: list[Callable[..., Any]] = []
        text = re.sub(r" at 0x\w+", "", "\n".join(_lines(program, callbacks)))
        digest = hashlib.sha256(text.encode()).hexdigest()
        _fingerprints[program] = Fingerprint(digest, tuple(callbacks))
    return _fingerprints[program]


def _lines(program: Jaxpr | ClosedJaxpr, callbacks: list[Callable[..., Any]]) -> Iterator[str]:
    """The program as text. Its own printout omits inner constants, and takes far longer."""
    jaxpr = _open(program)
    numbers: dict[Any, int] = {}

    def described(value: Any) -> str:
        if _is_program(value):
            callbacks.extend(fingerprint(value).callbacks)
            return fingerprint(value).digest
        return array_digest(value) if isinstance(value, np.ndarray | Array) else repr(value)

    def name(atom: Any) -> str:
        if isinstance(atom, Literal):
            return f"{atom.aval}={array_digest(atom.val)}"
        return f"{atom.aval}#{numbers.setdefault(atom, len(numbers))}"

    yield from map(array_digest, getattr(program, "consts", ()))
    yield " ".join(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    for equation in jaxpr.eqns:
        operation = equation.primitive.name
        yield " ".join([operation, *map(name, (*equation.invars, *equation.outvars))])
        if "callback" in equation.params:
            callbacks.append(equation.params["callback"])
        for key, parameter in sorted(equation.params.items()):
            values = jax.tree.leaves(parameter, is_leaf=_holds_no_program)
            kept = filter(_is_program, values) if operation in _WITH_RULES else values
            yield " ".join([key, *map(described, kept)])
    yield " ".join(map(name, jaxpr.outvars))


def _holds_no_program(value: Any) -> bool:
    return not any(map(_is_program, jax.tree.leaves(value)))


def one_matrix_at_a_time(function: Callable[..., list[Array]], *arguments: Any) -> list[Array]:
    """`function(*arguments)`, with a loop in place of each batched call of LAPACK.

    jaxlib spreads such a batch over the thread pool that it is running on and then waits, which
    deadlocks when as many run at once as the pool has threads.
    """
    traced = jax.make_jaxpr(function)(*arguments)
    return jax.core.eval_jaxpr(_looped(traced.jaxpr), traced.consts, *jax.tree.leaves(arguments))


def _looped(program: Any) -> Any:
    """A program with no batched call of LAPACK: the same object, if it had none."""
    if not _is_program(program):
        return program
    old = _open(program).eqns
    new = [_looped_equation(equation) for equation in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return program
    jaxpr = _open(program).replace(eqns=new)
    return jaxpr if isinstance(program, Jaxpr) else program.replace(jaxpr=jaxpr)


def _looped_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in _LAPACK:
        old, structure = jax.tree.flatten(equation.params)
        new = list(map(_looped, old))
        is_same = all(a is b for a, b in zip(old, new, strict=True))
        return equation if is_same else equation.replace(params=structure.unflatten(new))
    operands = [atom.aval for atom in equation.invars]
    batch = max((operand.shape for operand in operands), key=len)[:-2]
    if math.prod(batch) <= 1:
        return equation

    def in_turn(*arrays: Array) -> Any:
        flat = [array.reshape(math.prod(batch), *array.shape[len(batch) :]) for array in arrays]
        results = lax.map(lambda one: equation.primitive.bind(*one, **equation.params), flat)
        return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)

    (call,) = jax.make_jaxpr(jax.jit(in_turn))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
