"""A few hundred rows that give the same one-step Huber equations as tall data does.

Let h be a row's leverage in (1, X, y), among a set of rows. For any coefficients its residual has
r² ≤ hΣr². So if every h is below 1/z, none of the set is clipped where C(τ) = z, and only its
first two moments enter the equations. Rows are set aside until that holds, and the rest are
replaced by Julier and Uhlmann's sigma points. This runs in NumPy, on concrete data.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._model.equations import EVENT_SHARE
from .._model.losses import huber
from .._model.problem import Problem, Settings, Solution
from .._runtime.policy import core_count, is_off_host
from .._runtime.pool import in_threads
from .._runtime.precision import AnyArray, host_dtype, jax_dtype, namespace

Table = Float[np.ndarray, "n columns"]

_FEWEST_ROWS = 4096  # With fewer, or with more columns, a walk on all the rows is as fast.
_MOST_COLUMNS = 128
_HEADROOM = 4  # The mean leverage must be this many times below the limit.
_ROUNDS = 16  # Wild values mask smaller ones, so each round uncovers more.
_SHORTEST = 256  # Rows, so that most data sets share one program.
_BLOCK = 256  # Rows that are factored in the cache, and without BLAS's threads.
_ROUNDING = 1e-12  # A singular value this small is that of dependent columns.


class Condensed(NamedTuple):
    """The short problem, and the point in (X, y) that its rows are measured from."""

    problem: Problem
    origin: Float[np.ndarray, "*batch columns"]

    def restored(self, solution: Solution) -> Solution:
        """The solution for the tall data."""
        theta: AnyArray = np.array(solution.first.theta)
        origin = self.origin[..., None, :] if solution.deviation is not None else self.origin
        theta[..., 0] += origin[..., -1] - np.sum(solution.center * theta[..., 1:], axis=-1)
        center: AnyArray = np.broadcast_to(
            origin[..., :-1].astype(theta.dtype), theta[..., 1:].shape
        )
        return solution._replace(first=solution.first._replace(theta=theta), center=center)


def _triangle(blocks: Float[np.ndarray, "m block p"]) -> Float[np.ndarray, "p p"]:
    """R of the QR factorisation of all the blocks' rows."""
    while len(blocks) > 1:
        p, triangles = blocks.shape[-1], np.linalg.qr(blocks, mode="r")
        together = min(len(blocks), blocks.shape[1] // p)
        blocks = np.pad(triangles, ((0, -len(blocks) % together), (0, 0), (0, 0)))
        blocks = blocks.reshape(-1, together * p, p)
    return np.asarray(np.linalg.qr(blocks[0], mode="r"))


def _leverages(blocks: Float[np.ndarray, "m block p"], R: Float[np.ndarray, "p p"]) -> np.ndarray:
    sizes = np.abs(R).max(axis=0)
    sizes[sizes == 0] = 1
    _, singular, directions = np.linalg.svd(R / sizes)
    whitened = blocks @ (directions.T / np.maximum(singular, _ROUNDING) / sizes[:, None])
    return np.einsum("mbp,mbp->mb", whitened, whitened).ravel()


def _sigma_points(R: Float[np.ndarray, "p p"], count: float) -> Table:
    """Rows of (count, x, y) with the same total count, means and covariances."""
    mean, each = R[0, 1:] / R[0, 0], count // (2 * (len(R) - 1))
    spread = R[1:, 1:] / math.sqrt(2 * each)
    counts = np.full(2 * len(spread), each)
    points = np.vstack([mean + spread, mean - spread, mean])
    return np.c_[np.r_[counts, count - counts.sum()], points]


def _condense(
    X: np.ndarray, y: np.ndarray, counts: np.ndarray, z: float | None, eps: float
) -> tuple[Table, np.ndarray] | None:
    """One data set's rows of (count, x, y), less an origin; and that origin."""
    observed = np.flatnonzero(counts)
    n, p, count = len(observed), X.shape[1] + 2, float(counts.sum(dtype=float))
    if n < len(y):
        X, y, counts = X.take(observed, axis=0), y[observed], counts[observed]
    # Rare events cap z, and at this limit they are all set aside.
    limit = EVENT_SHARE / max(z or math.log(max(count, 1) * p), 1)
    if min(n, count) * limit < _HEADROOM * p:
        return None
    sample = np.sort(np.c_[X[:: n // 101 + 1], y[:: n // 101 + 1]], axis=0)
    origin = sample[len(sample) // 2].astype(float)  # Data values, so a constant column is 0.

    block = max(_BLOCK, 4 * p)
    rows = np.zeros((n + -n % block, p))
    rows[:n, 0], rows[:n, -1] = 1, y - origin[-1]
    np.subtract(X, origin[:-1], out=rows[:n, 1:-1])
    roots = None if (counts == 1).all() else np.sqrt(np.pad(counts.astype(float), (0, -n % block)))
    blocks, aside = rows.reshape(-1, block, p), np.zeros((0, p))
    for _ in range(_ROUNDS):
        R = _triangle(blocks if roots is None else blocks * roots.reshape(-1, block, 1))
        if not np.isfinite(R).all():
            return None
        leverages = _leverages(blocks, R)
        if leverages.max() <= limit:
            # Sigma points would blur an exact fit. A y that is constant but for rare events is one.
            if abs(R[-1, -1]) <= eps**0.4 * np.abs(R[1:, -1]).max():
                return None
            return np.vstack([_sigma_points(R, count - aside[:, 0].sum()), aside]), origin
        high = np.flatnonzero(leverages > limit / 2)
        aside = np.vstack([aside, np.c_[counts[high], rows[high, 1:]]])
        rows[high] = 0
        if aside[:, 0].sum() > count / 4:
            break
    return None


def _suits(problem: Problem, settings: Settings) -> bool:
    n, d = problem.size
    if n < _FEWEST_ROWS or d > _MOST_COLUMNS or any(map(is_off_host, problem.fields().values())):
        return False
    data = problem.X, problem.y
    if namespace(*data, problem.counts) is not np and host_dtype(*data) != jax_dtype(*data):
        return False  # The result's precision could not hold the origin.
    is_plain = problem.tau is None and problem.weights is None and problem.groups is None
    return is_plain and settings.loss == huber and not settings.two_step


def condensed(problem: Problem, settings: Settings) -> Condensed | None:
    """The short form of a penalised problem, or `None` unless every replication has one."""
    if not _suits(problem, settings):
        return None
    (n, d), dtype = problem.size, host_dtype(problem.X, problem.y)
    X, y = np.asarray(problem.X, dtype), np.asarray(problem.y, dtype)
    counts = np.ones(n) if problem.counts is None else np.asarray(problem.counts)
    z = None if problem.z is None else float(np.max(np.asarray(problem.z)))
    batch = np.broadcast_shapes(X.shape[:-2], y.shape[:-1], counts.shape[:-1])
    X = np.broadcast_to(X, (*batch, n, d))
    y, counts = (np.broadcast_to(values, (*batch, n)) for values in (y, counts))

    def of_one(at: tuple[int, ...]) -> tuple[Table, np.ndarray] | None:
        with np.errstate(all="ignore"):
            return _condense(X[at], y[at], counts[at], z, float(np.finfo(dtype).eps))

    tables, origins = [], []
    for part in in_threads(of_one, np.ndindex(batch), min(core_count(), math.prod(batch))):
        if part is None:
            return None
        tables.append(part[0])
        origins.append(part[1])
    length = max(_SHORTEST, 1 << (max(map(len, tables)) - 1).bit_length())
    table = np.array([np.pad(rows, ((0, length - len(rows)), (0, 0))) for rows in tables])
    table, origin = table.reshape(*batch, length, -1), np.reshape(origins, (*batch, -1))
    if not settings.fit_intercept:
        table[..., 1:] += origin[..., None, :]
        origin = np.zeros_like(origin)
    xp = namespace(problem.X, problem.y, problem.counts)  # A JAX array in, JAX arrays out.
    X, y = table[..., 1:-1].astype(dtype), table[..., -1].astype(dtype)
    return Condensed(problem._replace(X=X, y=y, counts=xp.asarray(table[..., 0])), origin)
