"""Counting, on a CPU, how often each loop and branch of a traced program runs.

`with_sites` names them, and the names survive into the program that XLA compiles for a GPU.
"""

import collections
import contextlib
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from dahuber_jax._runtime import chunks, stragglers
from dahuber_jax._simulation import replication

_CONTROL = ("while", "cond")


def with_sites(closed, numbers=None):
    """The program, with a scope "site0", "site1" and so on around each loop and branch."""
    numbers = numbers or itertools.count()

    def inner(value):
        if isinstance(value, tuple) and any(hasattr(v, "eqns") for v in value):
            return jax.tree.map(inner, value)
        return with_sites(value, numbers) if hasattr(value, "eqns") else value

    def named(equation):
        info = equation.source_info
        if equation.primitive.name in _CONTROL:
            info = info.replace(name_stack=info.name_stack.extend(f"site{next(numbers)}"))
        return equation.replace(
            params={k: inner(v) for k, v in equation.params.items()}, source_info=info
        )

    body = getattr(closed, "jaxpr", closed)
    changed = body.replace(eqns=[named(equation) for equation in body.eqns])
    return changed if body is closed else closed.replace(jaxpr=changed)


def _has_control(value):
    inner = [v for v in jax.tree.leaves(value) if hasattr(v, "eqns")]
    return any(
        e.primitive.name in _CONTROL or _has_control(e.params) for v in inner for e in v.eqns
    )


def _run(closed, count, *arguments):
    """Evaluate the program, calling `count(site, part)` wherever a part of it starts."""
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(variable):
        return variable.val if hasattr(variable, "val") else values[variable]

    for equation in jaxpr.eqns:
        results = _run_equation(equation, count, [read(v) for v in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _run_equation(equation, count, operands):
    name, params = equation.primitive.name, equation.params
    site = str(equation.source_info.name_stack).rpartition("/")[2].strip("()")
    site = site[site.rfind("site") :]

    def counted(part, program, *arguments):
        count(site, part)
        return _run(program, count, *arguments)

    if name in _CONTROL:
        count(site, "entry")
    if name == "cond":
        branches = [functools.partial(counted, *pair) for pair in enumerate(params["branches"])]
        return lax.switch(operands[0], branches, *operands[1:])
    if name == "while":
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def active(state):
            return _run(params["cond_jaxpr"], count, *operands[:a], *state)[0]

        def step(state):
            moved, mask = (
                counted("body", params["body_jaxpr"], *operands[a:b], *state),
                active(state),
            )
            masks = [lax.broadcast_in_dim(mask, jnp.shape(v), range(mask.ndim)) for v in state]
            return list(map(lax.select, masks, moved, state))

        return lax.while_loop(lambda state: jnp.any(active(state)), step, operands[b:])
    if not _has_control(params):
        arguments = equation.primitive.get_bind_params(params)
        results = equation.primitive.bind(*operands, **arguments)
        return results if equation.primitive.multiple_results else [results]
    if name == "scan":
        a, b = params["num_consts"], params["num_consts"] + params["num_carry"]

        def scanned(carry, xs):
            results = _run(params["jaxpr"], count, *operands[:a], *carry, *xs)
            return results[: b - a], results[b - a :]

        carry, ys = lax.scan(
            scanned, operands[a:b], operands[b:], params["length"], params["reverse"]
        )
        return [*carry, *ys]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        constants = operands[first : first + lengths.solve]
        return _run(params["jaxprs"].solve, count, *constants, *operands[sum(lengths) :])
    (called,) = [value for value in params.values() if hasattr(value, "eqns")]
    return _run(called, count, *operands)


@contextlib.contextmanager
def scaled_down(share):
    """A scope where this share of a batch is laid out as the whole of it would be."""
    room = replication.Room(*(int(share * size) for size in replication.ACCELERATOR_ROOM))
    with (
        mock.patch.object(replication, "ACCELERATOR_ROOM", room),
        mock.patch.object(stragglers, "FEW_BYTES", int(share * stragglers.FEW_BYTES)),
        mock.patch.object(
            chunks, "ACCELERATOR_CHUNK_BYTES", int(share * chunks.ACCELERATOR_CHUNK_BYTES)
        ),
    ):
        yield


def visits(closed, *arguments):
    """How often each (site, part) ran: "entry", a loop's "body", or the index of a branch."""
    seen = collections.Counter()

    def count(*key):
        jax.debug.callback(lambda: seen.update([key]))

    jax.block_until_ready(jax.jit(functools.partial(_run, closed, count))(*arguments))
    jax.effects_barrier()
    return seen
