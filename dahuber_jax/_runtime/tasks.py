"""What the runtime runs, and the words that it uses.

A *task* computes the result of one *replication* from its *fields*, which are named arrays. In a
*batch* some fields have leading axes, and all replications share the others. A *chunk* is the
replications that run in lockstep, and a *block* is the chunks of one call to a program.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .policy import Policy
from .precision import AnyArray

Fields = dict[str, AnyArray]
Shape = tuple[int, ...]

N_ROWS = "n_rows"  # The integer field that says how many rows are data. The rest are filler.


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Its functions take the job's settings, a policy and the fields.

    Attributes:
        run: gives any pytree of arrays. It also takes what `prepare` gave, or `None`.
        axes: a letter for each trailing axis that belongs to one replication. "n" is the rows.
        real: the fields that are brought to floats even if they hold integers.
        prepare: work that reads only `prepared_from`, and is done once if those are shared.
        chunk_bytes: how much data a CPU should run in lockstep; little, if the steps taken vary.
        kernel: how much of a small replication should be one CPU kernel: "all", or just "run".
        interleaves: whether a kernel can hold several replications in lockstep.
        masked_in_kernel: fields whose filler may hold anything in a kernel, which spares a copy.
        shares_products: whether one product with a shared matrix serves a whole chunk.
        effort: the work for each value of the data, over that of a mean.
        gave_up: whether a result must be found again, by `rescue`.
        rescue_is_quick: then a program that must hold the rescue needs nothing else.
        widens: whether concrete data is brought to float64 for this task.
        gives_rows: whether the result has a value for each row, and so would grow with filler.
        tangent: takes a result and the tangents of some fields too, and gives the result's.
            Without it, JAX differentiates `run`.
    """

    run: Callable[[Any, Policy, Fields, Any], Any]
    axes: Mapping[str, str]
    real: frozenset[str]
    prepare: Callable[[Any, Policy, Fields], Any] | None = None
    prepared_from: frozenset[str] = frozenset()
    chunk_bytes: int = 0
    kernel: Literal["all", "run"] | None = None
    interleaves: bool = False
    masked_in_kernel: frozenset[str] = frozenset()
    shares_products: bool = False
    effort: int = 1
    gave_up: Callable[[Any], Array] | None = None
    rescue: "Task | None" = None
    rescue_is_quick: bool = False
    widens: bool = False
    gives_rows: bool = False
    tangent: Callable[[Any, Policy, Fields, Any, Fields], Any] | None = None

    def batch_shapes(self, fields: Fields) -> dict[str, Shape]:
        """For each field that has batch axes, their sizes."""
        axes = self.axes
        return {
            name: value.shape[: value.ndim - len(axes[name])]
            for name, value in fields.items()
            if value.ndim > len(axes[name])
        }

    def core_shape(self, name: str, value: AnyArray) -> Shape:
        return value.shape[value.ndim - len(self.axes[name]) :]

    def dtype_of(self, name: str, value: AnyArray, floats: np.dtype) -> np.dtype:
        """The type that a field takes, in a computation whose floats have this type."""
        if name in self.real or value.dtype.kind not in "iub":
            return floats
        return np.dtype(bool if value.dtype.kind == "b" else np.int32)

    def has_rows(self, name: str) -> bool:
        return self.axes[name].startswith("n")

    def size(self, fields: Fields) -> tuple[int, int]:
        """One replication's rows, and the most values that a field holds in each."""
        cores = [self.core_shape(k, v) for k, v in fields.items() if self.has_rows(k)]
        return cores[0][0], max(math.prod(core[1:]) for core in cores)

    def footprint(self, fields: Fields) -> tuple[int, int]:
        """The values that each replication works on by itself, and those whose work is shared."""
        batched = self.batch_shapes(fields)
        sizes = {name: math.prod(self.core_shape(name, value)) for name, value in fields.items()}
        if not self.prepare or not self.prepared_from.isdisjoint(batched):
            return sum(sizes.values()), 0
        shared = sum(size for name, size in sizes.items() if name in self.prepared_from)
        return max(sum(sizes.values()) - shared, 1), shared


class Job(NamedTuple):
    """All that decides a program, but for the shapes of its fields."""

    task: Task
    settings: Hashable
    policy: Policy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Packed:
    """Results as the rows of one float array, which is far cheaper to move than many arrays."""

    rows: AnyArray
    layout: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(result: Any, gave_up: Array | bool = False) -> "Packed":
        leaves, structure = jax.tree.flatten(result)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        floats = [leaf.dtype for leaf in leaves if leaf.dtype.kind == "f"]
        dtype = max(floats, key=lambda dtype: dtype.itemsize, default=jnp.float32)
        parts, start = [], 0
        for leaf in leaves:
            exact = None if leaf.dtype.kind == "f" else leaf.dtype
            parts.append((start, start + leaf.size, leaf.shape, exact))
            start += leaf.size
        row = [leaf.astype(dtype).ravel() for leaf in (*leaves, jnp.asarray(gave_up))]
        return Packed(jnp.concatenate(row), (structure, tuple(parts)))

    def pending(self) -> AnyArray:
        """For each row, whether it awaits the rescue."""
        return self.rows[..., -1] > 0

    def unpack(self) -> Any:
        structure, parts = self.layout
        leaves, rows = [], self.rows
        for start, stop, shape, exact in parts:
            leaf = rows[..., start:stop] if shape else rows[..., start]
            leaf = leaf.reshape(rows.shape[:-1] + shape) if len(shape) > 1 else leaf
            leaves.append(leaf if exact is None else leaf.astype(exact))
        return structure.unflatten(leaves)
