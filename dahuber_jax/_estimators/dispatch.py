"""The route from checked input to a result: where it is found, in what precision, and as what."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.narrowing import narrowed
from .._model.problem import AXES, REAL_FIELDS, Problem, Settings, Solution
from .._runtime.groups import by_group
from .._runtime.host import run_on_host
from .._runtime.policy import Policy, is_off_host
from .._runtime.precision import AnyArray, host_dtype, jax_dtype
from .._runtime.programs import program
from .._runtime.tasks import Fields, Shape, Task
from .._runtime.traced import run_traced
from .._solvers.catalog import TRUNCATION
from .fits import Fit

T = TypeVar("T")

_all_at_once = program(lambda _, tree: tree)  # Five times faster than `device_put` on many leaves.


class _Route:
    """Concrete data in the host's memory is solved from there; all else inside a JAX program.

    Attributes:
        dtype: that of the computation.
        like: a JAX array among the data, whose device and precision the result must have.
    """

    def __init__(self, problem: Problem, fields: Fields) -> None:
        data = [value for value in (problem.y, problem.X) if value is not None]
        self.like, self.is_traced, self.groups = None, False, problem.groups
        self.dtype = self.result_dtype = host_dtype(*data)
        if set(map(type, fields.values())) == {
            np.ndarray
        }:  # The usual case, at a third of the cost.
            return
        rows = (*data, problem.counts, problem.weights)
        self.like = next((value for value in rows if isinstance(value, jax.Array)), None)
        self.is_traced = any(map(is_off_host, fields.values()))
        if self.is_traced:
            self.dtype = self.result_dtype = jax_dtype(*data)
        elif self.like is not None:
            self.result_dtype = jax_dtype(*data)
            self.dtype = np.promote_types(self.dtype, self.result_dtype)

    def run(self, task: Task, settings: Hashable, fields: Fields) -> Any:
        def run(fields: Fields) -> Any:
            if not self.is_traced:
                return run_on_host(task, settings, fields, self.dtype).unpack()
            cast = {k: jnp.asarray(v, task.dtype_of(k, v, self.dtype)) for k, v in fields.items()}
            return run_traced(task, settings, cast)

        if self.groups is None:
            return run(fields)
        if not self.is_traced:
            fields = {name: np.asarray(value) for name, value in fields.items()}
        return by_group(run, task, fields, self.groups)

    def delivered(self, result: T) -> T:
        """A result from `run`, as the kind of array that the caller gave."""
        if self.is_traced:
            return result
        if self.like is None:
            leaves, structure = jax.tree.flatten(result)
            # A batch's leaves are strided views, of which each would keep all the others alive.
            return jax.tree.unflatten(
                structure, [(v if v.flags.carray else v.copy())[()] for v in leaves]
            )
        result = jax.tree.map(
            lambda leaf: np.asarray(leaf, self.result_dtype if leaf.dtype.kind == "f" else None),
            result,
        )
        if self.like.committed:
            return jax.device_put(result, *self.like.devices())
        # Batches are left out, since each size would compile.
        is_single = any(leaf.ndim == 0 for leaf in jax.tree.leaves(result))
        return _all_at_once(None, result) if is_single else jax.device_put(result)


def solve(task: Task, settings: Settings, problem: Problem, build: Callable[[Solution], T]) -> T:
    """Solve `problem`, and let `build` make the result from its solution."""
    fields = problem.fields()
    route = _Route(problem, fields)
    if not route.is_traced:
        solution = route.run(task, settings, fields)
        return route.delivered(build(_centered_for(solution, route.result_dtype)))
    origins = {}
    if settings.fit_intercept and task is not TRUNCATION:
        for name in fields.keys() & {"X", "y"}:
            fields[name], origins[name] = narrowed(fields[name], -len(AXES[name]), route.dtype)
    # Each penalty of a path, and each group, has its own fit to the one data set.
    has_own_axis = settings.grid_size > 0 or problem.groups is not None
    solution = route.run(task, settings, fields)
    return build(_moved_back(solution, origins.get("X"), origins.get("y"), has_own_axis))


def _moved_back(
    solution: Solution, X_origin: AnyArray | None, y_origin: AnyArray | None, has_own_axis: bool
) -> Solution:
    """The fit to the data, from the fit to the data less these origins."""
    if X_origin is None and y_origin is None:
        return solution
    if solution.quantile is not None:
        alone = Solution(solution.quantile, center=solution.center)
        moved = _moved_back(alone, X_origin, y_origin, has_own_axis).first
        solution = solution._replace(quantile=moved)
    theta, center = solution.first.theta, solution.center
    shift: Any = 0
    if y_origin is not None:
        shift = jnp.broadcast_to(
            y_origin[..., None] if has_own_axis else y_origin, theta.shape[:-1]
        )
    if X_origin is not None and center is not None:
        # The origin becomes the centre: their sum would be rounded.
        shift = shift - jnp.sum(center * theta[..., 1:], axis=-1)
        center = jnp.broadcast_to(
            X_origin[..., None, :] if has_own_axis else X_origin, center.shape
        )
    first, second = (
        stage and stage._replace(theta=stage.theta.at[..., 0].add(shift))
        for stage in (solution.first, solution.second)
    )
    assert first is not None
    return solution._replace(first=first, second=second, center=center)


def _centered_for(solution: Solution, dtype: np.dtype) -> Solution:
    """The same fit about a centre that `dtype` holds exactly, so that it predicts as well there."""
    if solution.center is None or solution.center.dtype == dtype:
        return solution
    if solution.quantile is not None:
        _centered_for(Solution(solution.quantile, center=solution.center), dtype)
    center = solution.center.astype(dtype).astype(solution.center.dtype)
    shift = np.sum((center - solution.center) * solution.first.theta[..., 1:], axis=-1)
    for stage in filter(None, (solution.first, solution.second)):
        np.asarray(stage.theta)[..., 0] += shift
    return solution._replace(center=center)


@functools.lru_cache(256)
def _task_of(
    function: Callable[..., Any], quick: Callable[..., Any] | None, structure: Any, cores: Shape
) -> Task:
    """The leaves of the further arguments become the fields "0", "1" and so on."""

    def call(
        function: Callable[..., Any], static: Any, policy: Policy, fields: Fields, _: None
    ) -> Any:
        further = structure.unflatten([fields[str(i)] for i in range(len(cores))])
        problem = Problem.of({name: fields[name] for name in fields.keys() & AXES.keys()})
        static = static._replace(policy=policy) if hasattr(static, "policy") else static
        return function(static, problem.normalized(), *further)

    axes = AXES | {str(i): "k" * core for i, core in enumerate(cores)}
    plain = Task(functools.partial(call, function), axes, REAL_FIELDS, chunk_bytes=2**18)
    if quick is None:
        return plain
    return dataclasses.replace(
        plain,
        run=functools.partial(call, quick),
        kernel="all",
        masked_in_kernel=frozenset({"X", "y"}),
        gave_up=lambda pair: pair[1],
        rescue=dataclasses.replace(plain, run=lambda *arguments: (plain.run(*arguments), False)),
        tangent=lambda static, policy, fields, pair, dots: jax.tree.map(jnp.zeros_like, pair),
    )


def for_each_replication(
    function: Callable[..., T],
    static: Hashable,
    problem: Problem,
    extras: Any = None,
    shared: Any = None,
    quick: Callable[..., tuple[T, Any]] | None = None,
) -> T:
    """`function(static, problem, extras)` for each replication of a batch, stacked.

    `function` gets a normalised problem, to which rows of count 0 may have been appended.

    Args:
        static: any hashable. If it is a named tuple with a `policy`, that is filled in.
        extras: a pytree, such as a fit. Its leaves start with the batch axes, and the leaf of
            least rank has no others.
        shared: a pytree whose leaves have no batch axes. If given, it is a fourth argument.
        quick: a form of `function` that fits a kernel, and also says whether it gave up. Then
            `function` runs only there, and the result is a constant under `jax.grad`.
            It must ignore whatever X and y hold in rows of count 0.
    """
    extras = jax.tree.map(
        lambda node: node.unlabelled() if isinstance(node, Fit) else node,
        extras,
        is_leaf=lambda node: isinstance(node, Fit),
    )
    ranks = [np.ndim(leaf) for leaf in jax.tree.leaves(extras)]
    cores = [rank - min(ranks) for rank in ranks] + list(map(np.ndim, jax.tree.leaves(shared)))
    leaves, structure = jax.tree.flatten((extras,) if shared is None else (extras, shared))
    fields = problem.fields() | {
        str(i): leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        for i, leaf in enumerate(leaves)
    }
    route = _Route(problem, fields)
    result = route.run(_task_of(function, quick, structure, tuple(cores)), static, fields)
    return route.delivered(result if quick is None else result[0])


def in_numpy(function: Callable[..., T], static: Any, problem: Problem, *arguments: Any) -> T:
    """`for_each_replication` for one concrete replication, with nothing compiled."""
    route = _Route(problem, problem.fields())

    def cast(leaf: AnyArray) -> np.ndarray:
        return np.asarray(leaf, route.dtype)

    fields = {k: cast(v) if k in REAL_FIELDS else v for k, v in problem.fields().items()}
    with np.errstate(all="ignore"):  # As in a program, `where` drops what is not finite.
        result = function(static, Problem.of(fields).normalized(), *jax.tree.map(cast, arguments))
        floats = jax.tree.map(lambda v: cast(v) if v.dtype.kind == "f" else v, result)
    return route.delivered(floats)
