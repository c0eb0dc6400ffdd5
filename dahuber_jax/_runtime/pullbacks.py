"""Reverse-mode derivatives as tasks. JAX's own transpose of a tangent could not be a kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .policy import Policy
from .tasks import Fields, Packed, Task


def pair_name(task: Task) -> str:
    return f"pair {len(task.axes)}"  # A pullback has pullbacks of its own.


@functools.cache
def pullback_of(task: Task) -> Task:
    """The task that gives the cotangents of some fields, from that of this task's result.

    Its fields are this task's, and one that holds the packed result above its cotangent.
    """
    pair = pair_name(task)

    def run(static: Any, policy: Policy, fields: Fields, _: None) -> Fields:
        (settings, layout, names), (rows, cotangent) = static, fields[pair]
        one, result = {k: v for k, v in fields.items() if k != pair}, Packed(rows, layout).unpack()

        def moved(dots: Fields) -> Array:
            assert task.tangent is not None
            return Packed.of(task.tangent(settings, policy, one, result, dots)).rows

        zeros = {name: jnp.zeros_like(one[name]) for name in names}
        return jax.vjp(moved, zeros)[1](cotangent)[0]

    def tangent(static: Any, policy: Policy, fields: Fields, _: Any, dots: Fields) -> Fields:
        def of_varying(varying: Fields) -> Fields:
            return run(static, policy, fields | varying, None)

        return jax.jvp(of_varying, [{name: fields[name] for name in dots}], [dots])[1]

    axes = {**task.axes, pair: "kk"}
    return Task(
        run,
        axes,
        task.real,
        chunk_bytes=task.chunk_bytes,
        kernel="all",
        gives_rows=True,
        tangent=tangent,
    )
