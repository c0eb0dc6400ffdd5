"""A caller's replication as traced programs, which run a block of replications in chunks."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime import unstable
from .._runtime.policy import policy_for
from .fingerprints import Fingerprint, fingerprint, is_key, key_free
from .lapack import one_matrix_at_a_time
from .splitting import Part, split, whole


class Room(NamedTuple):
    """Bytes of the largest array: in a chunk, in a block, and in a block of split programs."""

    chunk: int
    block: int
    split_block: int


# A chunk fits the cache, and a block hides the call. Split programs hold their data in memory.
CPU_ROOM = Room(2**18, 2**24, 2**22)
# A block is one chunk, of which the device holds several at once.
ACCELERATOR_ROOM = Room(2**29, 0, 2**27)


def _room() -> Room:
    return CPU_ROOM if policy_for().on_cpu else ACCELERATOR_ROOM


def _bytes(shapes: Iterable[Any]) -> list[int]:
    """The size of each array; one of 64 bytes costs as much as any smaller."""
    return [64, *(math.prod(s.shape) * s.dtype.itemsize for s in shapes if hasattr(s, "dtype"))]


def _largest_bytes(program: unstable.Jaxpr) -> int:
    return max(_bytes(v.aval for e in unstable.equations_of(program) for v in e.outvars))


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def as_stored(shape: Any, *leading: int) -> jax.ShapeDtypeStruct:
    """The shape and type of several such values in NumPy, which holds the data of keys."""
    stacked = jax.ShapeDtypeStruct((*leading, *shape.shape), shape.dtype)
    return jax.eval_shape(key_free, stacked) if is_key(shape) else stacked


def restored(array: Any, shape: Any) -> Any:
    return jax.random.wrap_key_data(array, dtype=shape.dtype) if is_key(shape) else array


@dataclasses.dataclass(frozen=True)
class Stage:
    """A program of some shared values and then of one replication's. Equal ones compile once."""

    program: unstable.Jaxpr = dataclasses.field(compare=False)
    fingerprint: Fingerprint
    n_own: int  # How many of its inputs belong to one replication.
    chunk: int  # Replications that run in lockstep. Results do not depend on it beyond rounding.
    capacity: int  # The most that one call runs.
    on_cpu: bool

    @property
    def own_shapes(self) -> list[Any]:
        return list(self.program.in_avals)[-self.n_own :]

    def in_lockstep(self, shared: list[Any], own: list[Array]) -> list[Array]:
        """Results for the replications on the first axis of `own`."""

        def one(*values: Array) -> list[Array]:
            values = tuple(map(restored, values, self.own_shapes))
            return unstable.evaluate(self.program, [], *shared, *values)

        if len(own[0]) == 1:  # Alone, a replication's branches are real branches.
            return [leaf[None] for leaf in one(*(values[0] for values in own))]
        return jax.vmap(one)(*own)

    def safely(self, function: Callable[[], list[Array]]) -> list[Array]:
        return one_matrix_at_a_time(function) if self.on_cpu else function()

    def block(self, shared: list[Any], own: list[Array], count: Array) -> list[Array]:
        """Results for `capacity` replications, of which the first `count` are computed."""

        def fill(i: Array, results: list[Array]) -> list[Array]:
            start = i * jnp.uint32(self.chunk)
            rows = [lax.dynamic_slice_in_dim(values, start, self.chunk) for values in own]
            parts = map(key_free, self.safely(lambda: self.in_lockstep(shared, rows)))
            pairs = zip(results, parts, strict=True)
            return [lax.dynamic_update_slice_in_dim(old, new, start, 0) for old, new in pairs]

        empty = [jnp.zeros_like(as_stored(s, self.capacity)) for s in self.program.out_avals]
        return lax.fori_loop(jnp.uint32(0), (count + (self.chunk - 1)) // self.chunk, fill, empty)


class Replication(NamedTuple):
    """Stages, of which the first takes a replication's index and each feeds the next.

    Attributes:
        shared: each stage's shared values. A point of a grid follows those of the first.
        structure: that of one result.
        is_split: whether it is laid out to compile soon, rather than to run fastest.
    """

    stages: tuple[Stage, ...]
    shared: list[list[Any]]
    structure: Any
    is_split: bool

    @property
    def chunk(self) -> int:
        return max(stage.chunk for stage in self.stages)

    @property
    def shapes(self) -> list[Any]:
        """Those of one result's leaves."""
        return list(self.stages[-1].program.out_avals)


def _traced(replicate: Callable[..., Any], key: Array, point: Any) -> tuple[unstable.Jaxpr, Any]:
    # JAX would reuse its trace of `replicate` itself, even if it reads a changed global.
    def anew(key: Array, point: Any, index: Array) -> Any:
        return replicate(jax.random.fold_in(key, index), *point)

    closed, shapes = jax.make_jaxpr(anew, return_shape=True)(key, point, np.uint32(0))
    return closed, jax.tree.structure(shapes)


def _stage(part: Part, n_own: int, chunk: int, capacity: int) -> Stage:
    on_cpu = policy_for().on_cpu
    return Stage(part.program, fingerprint(part.program), n_own, chunk, capacity, on_cpu)


def _chunk(program: unstable.Jaxpr) -> int:
    return max(1, _room().chunk // _largest_bytes(program))


def trace_whole(
    replicate: Callable[..., Any], key: Array, point: tuple[Any, ...], chunk: int | None
) -> Replication:
    """`replicate(key, *point)` as one stage."""
    closed, structure = _traced(replicate, key, point)
    (part,), chunk = whole(closed, [key]), chunk or _chunk(closed)
    capacity = chunk * max(1, _room().block // (_largest_bytes(closed) * chunk))
    return Replication((_stage(part, 1, chunk, capacity),), [part.shared], structure, False)


def trace_split(replicate: Callable[[Array], Any], key: Array) -> Replication:
    """`replicate(key)` as its draws and then its estimators. Chunks divide each other."""
    closed, structure = _traced(replicate, key, ())
    parts = split(closed, [key])
    # The last stage alone sets the capacity, so that other draws leave that stage as it is.
    last = parts[-1].program
    held = max(*_bytes([*last.in_avals[len(parts[-1].shared) :], *last.out_avals]))
    capacity = _power_of_two(_room().split_block // max(held, _largest_bytes(last) // 4))
    stages = tuple(
        _stage(
            part,
            len(part.program.in_avals) - len(part.shared),
            min(_power_of_two(_chunk(part.program)), capacity),
            capacity,
        )
        for part in parts
    )
    # The next cell is traced before this one runs, and may write to an array that both read.
    shared = [[np.array(v) if isinstance(v, np.ndarray) else v for v in p.shared] for p in parts]
    return Replication(stages, shared, structure, True)
