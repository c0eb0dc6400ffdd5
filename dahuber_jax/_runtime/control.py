"""Loops and branches that are JAX's inside a program, and Python's on NumPy arrays.

With these and the array namespace, the code of intervals and tests runs either way. One small fit
takes NumPy a millisecond, where compiling would take a second.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from . import stragglers
from .policy import Policy
from .precision import namespace
from .stragglers import Flag

T = TypeVar("T")


def _is_numpy(tree: Any) -> bool:
    return namespace(*jax.tree.leaves(tree)) is np


def constant(tree: T) -> T:
    """`lax.stop_gradient`."""
    return tree if _is_numpy(tree) else lax.stop_gradient(tree)


def each(function: Callable[[Any], T], items: Any) -> T:
    """`lax.map`."""
    if not _is_numpy(items):
        return lax.map(function, items)
    leaves, structure = jax.tree.flatten(items)
    results = [function(jax.tree.unflatten(structure, item)) for item in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def loop_while(continues: Callable[[T], Flag], step: Callable[[T], T], state: T) -> T:
    if not _is_numpy(state):
        return lax.while_loop(continues, step, state)
    while continues(state):
        state = step(state)
    return state


def rarely(condition: Flag, compute: Callable[[], T], otherwise: T, policy: Policy) -> T:
    """`compute()` where `condition` holds, which few members of a batch should need."""
    if not _is_numpy(condition):
        return stragglers.rarely(condition, compute, otherwise, policy)
    return compute() if condition else otherwise
