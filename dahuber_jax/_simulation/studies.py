"""A factorial Monte Carlo study: every cell of a design, on the same keys."""

import collections
import dataclasses
import functools
import inspect
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from .._runtime import unstable
from .._runtime.pool import in_threads
from .._runtime.precision import is_traced
from .checkpoints import Checkpoint, identity
from .errors import QUANTILES, error_rows, is_measure
from .replication import Replication, Stage, as_stored, restored, trace_split
from .running import check_run
from .scheduling import AllHosts, ThisHost, progress_bar, scheduler
from .tables import ErrorTable

Cell = dict[str, Any]

_SAVE_SECONDS = 2.0  # The most work that a kill loses, beyond the blocks that are running.


def _level(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, tuple):
        return tuple(_level(name, part) for part in value)
    if not isinstance(value, str | int | float | None):
        raise ValueError(
            f"The levels of {name!r} must be numbers, names or tuples of them, not {value!r}. "
            "Pass a name, and look the object up in `replicate`."
        )
    return value


def _design(factors: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(factors, Mapping):
        raise ValueError(f"`factors` must be a dict of each factor's levels, not {factors!r}.")
    design = {}
    for name, given in factors.items():
        if not isinstance(name, str) or is_measure(name):
            raise ValueError(f"A factor needs a name that no measure has, not {name!r}.")
        if isinstance(given, set | frozenset):
            raise ValueError(f"The levels of {name!r} need an order. Pass a list, and not a set.")
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        design[name] = levels = [_level(name, value) for value in (given if is_list else [given])]
        if not levels or len(set(levels)) < len(levels):
            raise ValueError(f"{name!r} must have one or more different levels, not {levels}.")
    return design


def _truth_in(cell: Cell, truth: Any) -> Any:
    if isinstance(truth, Mapping):
        return {name: _truth_in(cell, part) for name, part in truth.items()}
    if not callable(truth):
        return truth
    parameters = inspect.signature(truth).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return truth(**{name: level for name, level in cell.items() if takes_all or name in parameters})


@dataclasses.dataclass(frozen=True)
class Study:
    """What `study` gives.

    Attributes:
        factors: each factor's levels.
        cells: each combination of them, as a dict. The last factor changes fastest.
        results: for each cell, what `replicate` gave, stacked in NumPy arrays.
        seconds: how long each cell ran in this call, without its own compilation.
    """

    factors: dict[str, list[Any]]
    n_reps: int
    cells: list[Cell] = dataclasses.field(repr=False)
    results: list[Any] = dataclasses.field(repr=False)
    seconds: list[float] = dataclasses.field(repr=False)

    def at(self, **levels: Any) -> Any:
        """The results of the one cell that has these levels."""
        found = [i for i, cell in enumerate(self.cells) if levels.items() <= cell.items()]
        if len(found) != 1:
            raise ValueError(f"{len(found)} cells have {levels}. The factors are {self.factors}.")
        return self.results[found[0]]

    def summary(self, truth: Any = 0.0, *, quantiles: Sequence[float] = QUANTILES) -> ErrorTable:
        """A row for each cell and estimator, with the factors and `summarize_errors`' measures.

        `truth` may be a function of any of the factors, such as `lambda d: np.ones(d)`.
        """
        rows = []
        for cell, results in zip(self.cells, self.results, strict=True):
            for row in error_rows(results, _truth_in(cell, truth), 0, quantiles, is_stacked=True):
                names = [n for n in (cell.get("estimator"), row.get("estimator")) if n is not None]
                name = names[0] if len(names) == 1 else "/".join(map(str, names)) or "estimate"
                row.pop("estimator", None)
                rows.append(cell | {"estimator": name} | row)
        return ErrorTable(rows)


class _Job(NamedTuple):
    """A cell, its results so far, and those of its stages that no earlier cell has compiled."""

    number: int
    replication: Replication
    leaves: list[np.ndarray]
    done: int
    new_stages: set[Stage]


def _with_dicts(tree: Any, kind: type[dict[Any, Any]]) -> Any:
    if not isinstance(tree, dict):
        return tree
    return kind((name, _with_dicts(part, kind)) for name, part in tree.items())


def _traced_cell(replicate: Callable[..., Any], key: Array, cell: Cell) -> Replication:
    # JAX would sort a plain dict, and a table should list the estimators in the caller's order.
    replication = trace_split(
        lambda key: _with_dicts(replicate(key, **cell), collections.OrderedDict), key
    )
    if is_traced(*jax.tree.leaves(replication.shared)):
        raise ValueError("`study` cannot run under jit, vmap or grad. Use `simulate`.")
    if not replication.shapes:
        raise ValueError(f"`replicate` gave no result for {cell}.")
    return replication


def _jobs(
    replications: Iterable[Replication], n_reps: int, store: Checkpoint | None
) -> Iterator[_Job]:
    compiled: set[Stage] = set()
    for number, replication in enumerate(replications):
        shapes = [as_stored(shape, n_reps) for shape in replication.shapes]
        leaves = [np.empty(shape.shape, shape.dtype) for shape in shapes]
        done = store.load(number, leaves) if store else 0
        new_stages = set(replication.stages) - compiled if done < n_reps else set()
        compiled |= new_stages
        yield _Job(number, replication, leaves, done, new_stages)


def _finish(job: _Job, machine: ThisHost | AllHosts, store: Checkpoint | None, bar: tqdm) -> None:
    """Fill in the job's remaining results."""
    n_reps, saved, saved_at = len(job.leaves[0]), job.done, time.monotonic()
    # Chunks start where they would in one whole run, so that every bit is the same.
    first = n_reps if job.done == n_reps else job.done - job.done % job.replication.chunk
    bar.update(first)
    if first == n_reps:
        return
    fingerprint = identity(job.replication) if store else ""
    for start, stop, (parts,) in machine.blocks(job.replication, [()], first, n_reps):
        for leaf, part in zip(job.leaves, parts, strict=True):
            leaf[start:stop] = part
        if store and (stop == n_reps or time.monotonic() - saved_at >= _SAVE_SECONDS):
            store.save(job.number, fingerprint, job.leaves, range(saved, stop))
            saved, saved_at = stop, time.monotonic()
        bar.update(stop - start)


def study(
    replicate: Callable[..., Any],
    key: Array,
    n_reps: int,
    factors: Mapping[str, Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | str | None = None,
) -> Study:
    """`simulate` for every combination of the factors' levels.

    Replication i has the same key in every cell, which makes differences between cells precise.
    Later cells compile while one runs, and cells share what they have in common.

    Args:
        replicate: a JAX function of a key and of each factor, by name, as a plain Python value.
            It gives an estimate, a fit or an interval, or a dict of them by estimator.
        factors: each factor's levels: sizes, names or numbers.
        checkpoint: a folder that keeps the finished replications. A call with the same key,
            factors and `replicate` goes on from them, to this or to a larger `n_reps`.
        key, n_reps, progress: as in `simulate`.

    >>> import jax, dahuber_jax as dh
    >>> def replicate(key, n, df):
    ...     x = dh.distributions.student_t(key, n, df)
    ...     return {"sample mean": x.mean(), "tuning-free": dh.huber_mean(x)}
    >>> rows = dh.study(replicate, jax.random.key(0), 1000, {"n": [100], "df": [2, 5]}).summary()
    >>> [(row["df"], row["estimator"]) for row in rows if row["rmse"] > 0.3]
    [(2, 'sample mean')]
    """
    check_run(key, n_reps)
    design = _design(factors)
    cells = [dict(zip(design, v, strict=True)) for v in itertools.product(*design.values())]
    trace, machine = functools.partial(_traced_cell, replicate, key), scheduler()
    store = None if checkpoint is None else Checkpoint(checkpoint, key, design)
    stored = {i: trace(cell) for i, cell in enumerate(cells) if store and i in store.spans}
    if store:
        for number, replication in stored.items():
            store.check(number, replication)
        store.open()

    def compiled(job: _Job) -> _Job:
        machine.compile(job.replication, job.new_stages)
        return job

    replications = (stored.pop(i) if i in stored else trace(cell) for i, cell in enumerate(cells))
    jobs = _jobs(replications, int(n_reps), store)
    results, seconds = [], []
    with progress_bar(len(cells) * n_reps, progress) as bar:
        for job in in_threads(compiled, jobs, machine.compilers):
            bar.set_postfix_str(", ".join(f"{k}={v}" for k, v in cells[job.number].items()))
            start = time.perf_counter()
            _finish(job, machine, store, bar)
            seconds.append(time.perf_counter() - start)
            with unstable.outside_traces():
                leaves = list(map(restored, job.leaves, job.replication.shapes))
            results.append(_with_dicts(job.replication.structure.unflatten(leaves), dict))
    return Study(design, int(n_reps), cells, results, seconds)
