"""Running a solver on a few chosen columns, when array shapes must be known in advance."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._model.design import Design
from .._model.penalty import Positions
from .._numerics.rows import LARGE
from .._runtime.branches import batch_max

T = TypeVar("T")
Indices = Int[Array, " chosen"] | None  # Of columns. `None` stands for all.

SMALLEST_SET = 63  # With the intercept, 64 columns.


def _sizes(n: int, d: int, reach: int) -> list[int]:
    """Each size is compiled, so they triple. A copy may take a quarter of a large X's memory."""
    sizes, size = [], SMALLEST_SET
    while size < d and n * size <= max(LARGE, n * d // 4):
        if size >= (reach if n * size <= LARGE else 2) * n + SMALLEST_SET:
            break
        sizes.append(size)
        size = 3 * size + 2
    if n * d <= LARGE and d <= 2 * n:
        # The last resort is then a set too, so one of nearly its size would gain nothing.
        return [size for size in sizes if 1.5 * size < d]
    return sizes


def on_working_set(
    design: Design,
    priority: Float[Array, " d"],
    needed: Int[Array, ""],
    solve: Callable[[Indices], T],
    reach: int = 2,
) -> T:
    """`solve(indices)` on at least `needed` columns of highest priority.

    A few sizes are compiled, and the smallest that suffices runs. The last resort works on X in
    place, which makes any support possible. Sets stop at about `reach` columns for each row, or
    at 2 if they are large.
    """

    def on_top(size: int) -> T:
        # Only in float32 does top_k avoid a full sort.
        return solve(jnp.sort(lax.top_k(priority.astype(jnp.float32), size)[1]))

    n, d = design.X.shape
    sizes = _sizes(n, d, reach)
    if not sizes:
        return solve(None)
    branches = [functools.partial(on_top, size) for size in sizes]
    level = jnp.sum(needed > jnp.asarray(sizes, jnp.int32), dtype=jnp.int32)
    return lax.switch(batch_max(level), [*branches, functools.partial(solve, None)])


def with_intercept(indices: Indices) -> Positions:
    """Positions in θ, from indices of columns."""
    return slice(None) if indices is None else jnp.pad(indices + 1, (1, 0))
