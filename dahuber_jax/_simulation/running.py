"""Monte Carlo studies: one replication as a function of a key, run any number of times."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from .._runtime.pieces import in_pieces
from .._runtime.precision import is_traced
from .._runtime.staging import aligned_empty
from .jaxprs import is_key
from .replication import Replication
from .scheduling import MOST_PROGRAMS, Block, on_all_hosts, on_this_host


class Chunk(NamedTuple):
    """The `results` of replications `start` to `stop` − 1. Resume a run with `start=stop`."""

    start: int
    stop: int
    results: Any


class _Study:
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
        for name, value, least in (
            ("n_reps", n_reps, 1),
            ("start", start, 0),
            ("chunk_size", 1 if chunk_size is None else chunk_size, 1),
        ):
            if not isinstance(value, int | np.integer) or value < least:
                raise ValueError(
                    f"`{name}` must be a whole number, {least} or more, not {value!r}."
                )
        if start + n_reps > 2**32:
            raise ValueError("One key gives 2³² replications. Use a second key for more.")
        if not isinstance(key, jax.Array):
            raise ValueError(f"`key` must be a JAX key, such as jax.random.key(0), not {key!r}.")
        self.replicate = replicate
        self.key, self.n_reps, self.start = key, int(n_reps), int(start)
        self.grid = None if grid is None else self._as_arrays(grid)
        self.program, self.constants, shapes = Replication.trace(
            replicate, key, self._point(0), chunk_size
        )
        self.outputs, self.structure = jax.tree.flatten(shapes)

    @staticmethod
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

    @property
    def n_points(self) -> int:
        return 1 if self.grid is None else len(jax.tree.leaves(self.grid)[0])

    def _point(self, index: int) -> tuple[Any, ...]:
        return () if self.grid is None else (jax.tree.map(lambda leaf: leaf[index], self.grid),)

    def is_traced(self) -> bool:
        return is_traced(*jax.tree.leaves((self.constants, self.key, self.grid)))

    def inside_trace(self) -> Any:
        grid = None if self.grid is None else (self.grid,)
        run = _traced_runner(self.program, self.n_reps, weakref.ref(self.replicate))
        leaves = run(self.constants, self.key, grid, np.uint32(self.start))
        return jax.tree.unflatten(self.structure, leaves)

    def blocks(self, progress: bool | str | None) -> Iterator[Block]:
        if progress is None:
            progress = sys.stderr.isatty() or "ipykernel" in sys.modules
        run = on_all_hosts if jax.process_count() > 1 else on_this_host
        points = [self._point(index) for index in range(self.n_points)]
        with tqdm(
            total=self.n_reps,
            desc=progress if isinstance(progress, str) else None,
            unit=" reps",
            leave=False,
            disable=not progress or jax.process_index() > 0,
        ) as bar:
            for block in run(
                self.program, self.constants, self.key, points, self.start, self.n_reps
            ):
                bar.update(block[1])
                yield block

    def gathered(self, blocks: Any, first: int, count: int) -> Any:
        """The blocks as one pytree, written in place so that the results are held only once."""
        wholes: list[np.ndarray] = []
        for start, size, results in blocks:
            wholes = wholes or [
                aligned_empty((self.n_points, count, *leaf.shape[1:]), leaf.dtype)
                for leaf in results[0]
            ]
            for index, leaves in enumerate(results):
                for whole, leaf in zip(wholes, leaves, strict=True):
                    whole[index, start - first : start - first + size] = leaf

        def in_jax(whole: np.ndarray, output: Any) -> Array:
            array = jax.device_put(whole[0] if self.grid is None else whole)
            return jax.random.wrap_key_data(array, dtype=output.dtype) if is_key(output) else array

        with jax.core.eval_context():
            return jax.tree.unflatten(self.structure, map(in_jax, wholes, self.outputs))


@functools.lru_cache(MOST_PROGRAMS)
def _traced_runner(program: Replication, n_reps: int, replicate: weakref.ref[Any]) -> Any:
    """`replicate` is part of the key because a fingerprint does not cover rules for derivatives."""

    def run(constants: Any, key: Array, grid: Any, start: Array) -> Any:
        def at(point: Any) -> Any:
            several = functools.partial(program.several, constants, key, point)
            return in_pieces(
                lambda i: several(start + i.astype(jnp.uint32)), n_reps, program.chunk, jnp
            )

        return at(()) if grid is None else lax.map(at, grid)

    return jax.jit(run)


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
    study = _Study(replicate, key, n_reps, start, grid, chunk_size)
    if study.is_traced():
        return study.inside_trace()
    return study.gathered(study.blocks(progress), study.start, study.n_reps)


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
    study = _Study(replicate, key, n_reps, start, grid, chunk_size)
    if study.is_traced():
        raise ValueError("`simulate_chunks` cannot run under jit, vmap or grad. Use `simulate`.")
    return (
        Chunk(block[0], block[0] + block[1], study.gathered([block], *block[:2]))
        for block in study.blocks(progress)
    )
