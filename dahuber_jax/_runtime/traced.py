"""Solving inside a JAX program: under the caller's `jit`, `vmap` and `grad`, or on a device."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.problem import AXES, Problem, Settings, Solution
from .._numerics import control
from .._solvers.catalog import Solver
from .._solvers.derivatives import normalized_tangent
from .chunks import Packed, batch_shapes, batched_fields, chunk_size, chunk_solver, sweep
from .host import is_off_host, solve_on_host

_ACCELERATOR_RESCUES = 4096


def _rescue(solver: Solver, settings: Settings, problem: Problem, packed: Packed) -> Packed:
    """Solve again, safely, the replications that the first pass left uncertified."""
    assert solver.rescue is not None
    rescue, fields = solver.rescue, batched_fields(problem)
    pending = packed.uncertified()

    def in_groups() -> Array:
        solve = chunk_solver(rescue, settings, problem)
        if not fields:
            return solve({}).rows
        size = len(pending)
        group = min(
            size, chunk_size(rescue, problem, problem.y.dtype.itemsize), _ACCELERATOR_RESCUES
        )
        order = jnp.nonzero(pending, size=size + group, fill_value=jnp.argmax(pending))[0]

        def solve_group(i: Array, rows: Array) -> Array:
            chosen = lax.dynamic_slice_in_dim(order, i * group, group)
            return rows.at[chosen].set(solve({k: v[chosen] for k, v in fields.items()}).rows)

        return lax.fori_loop(0, -(-jnp.sum(pending) // group), solve_group, packed.rows)

    return Packed(lax.cond(jnp.any(pending), in_groups, lambda: packed.rows), packed.layout)


def _over_batch_axes(solve_flat: Any, problem: Problem) -> Packed:
    """Apply `solve_flat`, which takes at most one batch axis, to any that broadcast."""
    shapes = batch_shapes(problem)
    batch = jnp.broadcast_shapes(*shapes.values())
    if not batch:
        return solve_flat(problem)
    size = math.prod(batch)
    if size == 0:
        raise ValueError(f"There is nothing to fit: the batch has shape {batch}.")

    def core(name: str) -> tuple[int, ...]:
        return getattr(problem, name).shape[len(shapes[name]) :]

    if "X" in shapes and 1 < math.prod(shapes["X"]) < size:
        # Broadcasting X would copy it, so loop over the first axis instead.
        looped, constant = {}, {}
        for name, shape in shapes.items():
            if len(shape) == len(batch):
                value = getattr(problem, name)
                if shape[0] == batch[0]:
                    looped[name] = value
                else:
                    constant[name] = value[0]
        rest = problem._replace(**constant)
        return lax.map(lambda part: _over_batch_axes(solve_flat, rest._replace(**part)), looped)

    flat = {}
    for name, shape in shapes.items():
        value = getattr(problem, name)
        if math.prod(shape) == 1 and size != 1:
            flat[name] = value.reshape(core(name))
        else:
            flat[name] = jnp.broadcast_to(value, batch + core(name)).reshape(size, *core(name))
    packed = solve_flat(problem._replace(**flat))
    return Packed(packed.rows.reshape(*batch, packed.rows.shape[-1]), packed.layout)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve_flat(solver: Solver, settings: Settings, problem: Problem) -> Packed:
    """The values alone. A caller's `vmap` joins the batch, so that it runs in chunks too."""

    @jax.custom_batching.custom_vmap
    def solve(problem: Problem) -> Packed:
        if solver.rescue and solver.rescue_is_quick:
            return sweep(solver.rescue, settings, problem)
        packed = sweep(solver.first, settings, problem)
        return _rescue(solver, settings, problem, packed) if solver.rescue else packed

    @solve.def_vmap
    def solve_mapped(size: int, mapped: Any, problem: Problem) -> tuple[Packed, Packed]:
        inner = max(
            value.ndim - core - is_mapped
            for value, core, is_mapped in zip(
                problem, map(len, AXES.values()), mapped[0], strict=True
            )
            if value is not None
        )
        aligned = [
            value[:, None] if is_mapped and value.ndim - core <= inner else value
            for value, core, is_mapped in zip(
                problem, map(len, AXES.values()), mapped[0], strict=True
            )
        ]
        packed = _over_batch_axes(
            functools.partial(_solve_flat, solver, settings), Problem(*aligned)
        )
        return packed, Packed(True, packed.layout)

    return solve(problem)


def _tangent_chunk(solver: Solver, problem: Problem, size: int) -> int:
    """A chunk size near the first pass's. One that divides the batch halves the compilation."""
    chunk = chunk_size(solver.first, problem, problem.y.dtype.itemsize)
    divisors = (c for c in range(min(size, 2 * chunk), chunk // 2, -1) if size % c == 0)
    return size if size <= chunk else next(divisors, chunk) if control.on_cpu() else chunk


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(solver: Solver, settings: Settings, problem: Problem) -> Packed:
    if any(map(is_off_host, problem)):
        return _solve_flat(solver, settings, problem)
    # Outside `jit`, derivatives start from concrete values, which the host solves sooner.
    return jax.tree.map(jnp.asarray, solve_on_host(solver, settings, problem, problem.y.dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tangents(
    solver: Solver, settings: Settings, problem: Problem, packed: Packed, dots: dict[str, Array]
) -> Array:
    fields = batched_fields(problem)

    def tangent(part: Any) -> Array:
        own, own_dots, row = part
        solution = Packed(row, packed.layout).unpack()
        one, one_dots = normalized_tangent(problem._replace(**own), dots | own_dots)
        moved = solver.tangent(one, settings, solution, one_dots)
        return Packed.of(moved, row.dtype).rows

    parts = (fields, {name: dots[name] for name in fields if name in dots}, packed.rows)
    if not fields:
        return tangent(parts)
    # Recomputing each chunk in the backward pass is faster than storing the whole batch's.
    chunk = _tangent_chunk(solver, problem, len(packed.rows))
    return lax.map(jax.checkpoint(tangent), parts, batch_size=chunk if chunk > 1 else None)


def _differentiable_jvp(solver: Solver, settings: Settings, primals: Any, tangents: Any) -> Any:
    (problem,), (problem_dot,) = primals, tangents
    packed = _differentiable(solver, settings, problem)
    dots = {
        name: value
        for name, value in problem_dot._replace(tol=None, max_iter=None)._asdict().items()
        if value is not None and not isinstance(value, jax.custom_derivatives.SymbolicZero)
    }
    rows = (
        _tangents(solver, settings, problem, packed, dots) if dots else jnp.zeros_like(packed.rows)
    )
    return packed, Packed(rows, packed.layout)


_differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)


_unpack = jax.jit(Packed.unpack)


def solve_traced(solver: Solver, settings: Settings, problem: Problem) -> Solution:
    return _unpack(_over_batch_axes(functools.partial(_differentiable, solver, settings), problem))
