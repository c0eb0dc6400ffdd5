"""Running a task on each group of rows. The groups become the last batch axis."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, Shaped

from .precision import AnyArray, namespace
from .tasks import N_ROWS, Fields, Task

_SHORTEST = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """The distinct labels in sorted order, and each row's position among them."""

    labels: Shaped[np.ndarray, " groups"]
    codes: Int[np.ndarray, " n"]

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Groups within a factor of two in size: their codes, their sizes, and their rows.

        So memory follows the number of rows, however unequal the groups.
        """
        # NumPy sorts codes of 16 bits in linear time.
        codes = self.codes.astype(np.min_scalar_type(len(self.labels)))
        order, sizes = np.argsort(codes, kind="stable"), np.bincount(self.codes)
        starts = np.cumsum(sizes) - sizes
        lengths = np.maximum(1 << np.frexp(sizes - 1)[1], _SHORTEST)
        for length in np.unique(lengths):
            members, steps = np.flatnonzero(lengths == length), np.arange(length)
            places = steps * (steps < sizes[members, None])  # Filler repeats the first row.
            places += starts[members, None]
            yield members, sizes[members].astype(np.int32), order[places]


def by_group(run: Callable[[Fields], Any], task: Task, fields: Fields, groups: Groups) -> Any:
    """The results of `run` for every group. Fields without rows broadcast against the groups."""
    shapes, count = task.batch_shapes(fields), len(groups.labels)
    for name, shape in shapes.items():
        if not task.has_rows(name) and shape[-1] not in (1, count):
            raise ValueError(f"There are {count} groups, but a batch of shape {shape} for them.")

    def part(name: str, value: AnyArray, members: np.ndarray, rows: np.ndarray) -> AnyArray:
        if task.has_rows(name):
            return value.take(rows, axis=-len(task.axes[name]))
        is_per_group = shapes.get(name, (1,))[-1] > 1
        return value.take(members, axis=len(shapes[name]) - 1) if is_per_group else value

    codes, results = [], []
    for members, sizes, rows in groups.batches():
        own = {name: part(name, value, members, rows) for name, value in fields.items()}
        codes.append(members)
        results.append(run(own | {N_ROWS: sizes}))
    axis = len(np.broadcast_shapes(*task.batch_shapes(own | {N_ROWS: sizes}).values())) - 1
    places = np.argsort(np.concatenate(codes))
    return jax.tree.map(
        lambda *parts: namespace(*parts).concatenate(parts, axis).take(places, axis), *results
    )
