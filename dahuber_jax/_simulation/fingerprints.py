"""Telling whether two traced programs compute the same thing."""

import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._runtime import unstable
from .._runtime.unstable import Jaxpr

# Each trace makes new objects for these operations' rules. The inner program gives their values.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_free(array: Array) -> Array:
    """An array that NumPy can hold: for keys, their data."""
    return jax.random.key_data(array) if is_key(array) else array


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def array_digest(value: Any) -> str:
    with unstable.outside_traces():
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
_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(program: Jaxpr) -> Fingerprint:
    if program not in _fingerprints:
        callbacks: list[Callable[..., Any]] = []
        text = re.sub(r" at 0x\w+", "", "\n".join(_lines(program, callbacks)))
        _fingerprints[program] = Fingerprint(digest(text), tuple(callbacks))
    return _fingerprints[program]


def _is_program(value: Any) -> bool:
    return hasattr(value, "eqns")


def _holds_no_program(value: Any) -> bool:
    return not any(map(_is_program, jax.tree.leaves(value)))


def _lines(program: Jaxpr, callbacks: list[Callable[..., Any]]) -> Iterator[str]:
    """The program as text. Its own printout omits inner constants, and takes far longer."""
    body = unstable.body_of(program)
    numbers: dict[Any, int] = {}

    def described(value: Any) -> str:
        if _is_program(value):
            callbacks.extend(fingerprint(value).callbacks)
            return fingerprint(value).digest
        return array_digest(value) if isinstance(value, np.ndarray | Array) else repr(value)

    def name(atom: Any) -> str:
        if unstable.is_literal(atom):
            return f"{atom.aval}={np.asarray(atom.val).tobytes().hex()}"
        return f"{atom.aval}#{numbers.setdefault(atom, len(numbers))}"

    yield from map(array_digest, getattr(program, "consts", ()))
    yield " ".join(map(name, (*body.constvars, *body.invars)))
    for equation in body.eqns:
        operation = equation.primitive.name
        yield " ".join([operation, *map(name, (*equation.invars, *equation.outvars))])
        if "callback" in equation.params:
            callbacks.append(equation.params["callback"])
        for key, parameter in sorted(equation.params.items()):
            values = jax.tree.leaves(parameter, is_leaf=_holds_no_program)
            kept = filter(_is_program, values) if operation in _WITH_RULES else values
            yield " ".join([key, *map(described, kept)])
    yield " ".join(map(name, body.outvars))
