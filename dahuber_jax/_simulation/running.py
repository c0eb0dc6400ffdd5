"""Monte Carlo studies: one replication as a function of a key, run any number of times."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime import unstable
from .._runtime.precision import is_traced
from .._runtime.programs import program
from .._runtime.staging import aligned_empty
from .replication import Stage, as_stored, restored, trace_whole
from .scheduling import Block, progress_bar, scheduler


class Chunk(NamedTuple):
    """The `results` of replications `start` to `stop` − 1. Resume a run with `start=stop`."""

    start: int
    stop: int
    results: Any


def check_run(key: Any, n_reps: int, start: int = 0, chunk_size: int | None = None) -> None:
    for name, value, least in (
        ("n_reps", n_reps, 1),
        ("start", start, 0),
        ("chunk_size", 1 if chunk_size is None else chunk_size, 1),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    if int(start) + int(n_reps) > 2**32:
        raise ValueError("One key gives 2³² replications. Use a second key for more.")
    if not isinstance(key, jax.Array):
        raise ValueError(f"`key` must be a JAX key, such as jax.random.key(0), not {key!r}.")


def _as_arrays(grid: Any) -> Any:
    def as_array(values: Any) -> Any:
        return (jnp if is_traced(*jax.tree.leaves(values)) else np).asarray(values)

    grid = jax.tree.map(as_array, grid, is_leaf=lambda node: isinstance(node, list))
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(grid)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "Every array of `grid` must have one entry for each point, on its first axis, but "
            f"the shapes are {[leaf.shape for leaf in jax.tree.leaves(grid)]}."
        )
    return grid


class _Run:
    """Checked arguments, and the traced replication."""

    def __init__(
        self,
        replicate: Callable[..., Any],
        key: Any,
        n_reps: int,
        start: int,
        grid: Any,
        chunk_size: int | None,
    ) -> None:
        check_run(key, n_reps, start, chunk_size)
        self.replicate, self.n_reps, self.start = replicate, int(n_reps), int(start)
        self.grid = None if grid is None else _as_arrays(grid)
        self.n_points = 1 if grid is None else len(jax.tree.leaves(self.grid)[0])
        self.replication = trace_whole(replicate, key, self._point(0), chunk_size)

    def _point(self, index: int) -> tuple[Any, ...]:
        return () if self.grid is None else (jax.tree.map(lambda leaf: leaf[index], self.grid),)

    def is_traced(self) -> bool:
        return is_traced(*jax.tree.leaves((self.replication.shared, self.grid)))

    def inside_trace(self) -> Any:
        (stage,), (shared,), structure, _ = self.replication
        # A fingerprint does not cover rules for derivatives, so the function is part of the key.
        static = (stage, self.n_reps, weakref.ref(self.replicate))
        return structure.unflatten(_run_traced(static, shared, self.grid, np.uint32(self.start)))

    def blocks(self, progress: bool | str | None) -> Iterator[Block]:
        points, stop = list(map(self._point, range(self.n_points))), self.start + self.n_reps
        with progress_bar(self.n_reps, progress) as bar:
            for block in scheduler().blocks(self.replication, points, self.start, stop):
                bar.update(block.stop - block.start)
                yield block

    def gathered(self, blocks: Iterable[Block], first: int, last: int) -> Any:
        """The blocks as one pytree, written in place so that the results are held only once."""
        shapes = self.replication.shapes
        stored = [as_stored(shape, self.n_points, last - first) for shape in shapes]
        wholes = [aligned_empty(shape.shape, shape.dtype) for shape in stored]
        for start, stop, results in blocks:
            for index, leaves in enumerate(results):
                for whole, leaf in zip(wholes, leaves, strict=True):
                    whole[index, start - first : stop - first] = leaf
        with unstable.outside_traces():
            arrays = [jax.device_put(whole[0] if self.grid is None else whole) for whole in wholes]
            return self.replication.structure.unflatten(map(restored, arrays, shapes))


@program
def _run_traced(static: tuple[Stage, int, Any], shared: list[Any], grid: Any, start: Array) -> Any:
    stage, n_reps, _ = static
    n_chunks = -(-n_reps // stage.chunk)
    chunk = -(-n_reps // n_chunks)
    steps = jnp.minimum(jnp.arange(n_chunks * chunk, dtype=jnp.uint32), jnp.uint32(n_reps - 1))

    def at(point: Any) -> list[Array]:
        # Recomputing each chunk in the backward pass keeps memory flat.
        run = jax.checkpoint(lambda i: stage.in_lockstep(shared + jax.tree.leaves(point), [i]))
        parts = lax.map(run, (start + steps).reshape(n_chunks, chunk))
        return [part.reshape(len(steps), *part.shape[2:])[:n_reps] for part in parts]

    return stage.safely(lambda: at(()) if grid is None else lax.map(at, grid))


def simulate(
    replicate: Callable[..., Any],
    key: Array,
    n_reps: int,
    *,
    start: int = 0,
    grid: Any = None,
    progress: bool | str | None = None,
    chunk_size: int | None = None,
) -> Any:
    """Stack `replicate(jax.random.fold_in(key, i))` for `n_reps` values of i from `start`.

    It uses every core and device, and every host after `jax.distributed.initialize`. Data is drawn
    chunk by chunk, so only the results take memory. Under `jit`, `vmap` or `grad` it runs as part
    of the caller's program instead.

    Args:
        replicate: a JAX function of a key, and of a point if there is a grid. It gives any pytree.
        key: replication i depends on this and on i alone.
        grid: an array, or a dict or tuple of arrays, with one entry for each point. All points
            share one compilation and the same keys, and results start with (points, n_reps).
        progress: whether to show a bar, or its label. The default shows one in a terminal or a
            notebook.
        chunk_size: how many replications run in lockstep. The default suits the device.

    >>> import jax, dahuber_jax as dh
    >>> def replicate(key, df):
    ...     return dh.huber_mean(dh.distributions.student_t(key, (100,), df)).mean
    >>> dh.simulate(replicate, jax.random.key(0), 1000, grid=[2.0, 5.0]).shape
    (2, 1000)
    """
    run = _Run(replicate, key, n_reps, start, grid, chunk_size)
    if run.is_traced():
        return run.inside_trace()
    return run.gathered(run.blocks(progress), run.start, run.start + run.n_reps)


def simulate_chunks(
    replicate: Callable[..., Any],
    key: Array,
    n_reps: int,
    *,
    start: int = 0,
    grid: Any = None,
    progress: bool | str | None = None,
    chunk_size: int | None = None,
) -> Iterator[Chunk]:
    """`simulate`, handing over each `Chunk` in order as it finishes.

    >>> import jax, dahuber_jax as dh
    >>> chunks = dh.simulate_chunks(jax.random.normal, jax.random.key(0), 500, start=100)
    >>> [chunk.stop for chunk in chunks][-1]
    600
    """
    run = _Run(replicate, key, n_reps, start, grid, chunk_size)
    if run.is_traced():
        raise ValueError("`simulate_chunks` cannot run under jit, vmap or grad. Use `simulate`.")
    return (
        Chunk(block.start, block.stop, run.gathered([block], block.start, block.stop))
        for block in run.blocks(progress)
    )
