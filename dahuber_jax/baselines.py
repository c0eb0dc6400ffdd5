"""Other robust estimators of a mean, for studies to compare with.

Each takes `x`, `axis` and `nan_policy` as `huber_mean` does, and gives an array of estimates: NaN
for a sample that holds NaN or infinity. The defaults all aim at an error bound that fails with a
probability of order 1/n, as `huber_mean`'s z = log n does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ._inputs.arrays import nan_filled, rearranged
from ._inputs.data import Axis, sample_problem
from ._inputs.kinds import Data, Numbers
from ._runtime.precision import AnyArray, host_dtype, is_traced, jax_dtype, namespace
from ._runtime.programs import program

__all__ = ["catoni_mean", "median_of_means", "trimmed_mean"]

_MOST_STEPS = 200  # Enough for bisection to cross the range of float32, and then for Newton.


class _Sample(NamedTuple):
    """Values that are 0 where not observed, and how many are, with a last axis of length 1."""

    x: AnyArray
    observed: AnyArray | None
    n: AnyArray

    def filled(self, values: AnyArray, filler: float) -> AnyArray:
        if self.observed is None:
            return values
        return namespace(values).where(self.observed, values, filler)

    def total(self, values: AnyArray) -> AnyArray:
        return self.filled(values, 0).sum(axis=-1, keepdims=True)


def _estimate(
    method: tuple[Callable[..., AnyArray], Any], x: AnyArray, observed: Any, *options: AnyArray
) -> AnyArray:
    """`method` is a function of a sample, and the one option of it that sets shapes."""
    xp = namespace(x, observed, *options)
    x = xp.asarray(x, host_dtype(x) if xp is np else jax_dtype(x))
    if observed is None:
        n = xp.full((*x.shape[:-1], 1), x.shape[-1], x.dtype)
    else:
        x, n = xp.where(observed, x, 0), observed.sum(axis=-1, keepdims=True, dtype=x.dtype)
    is_sound = xp.isfinite(x).all(axis=-1, keepdims=True) & (n > 0)
    sample = _Sample(xp.where(is_sound, x, 0), observed, xp.maximum(n, 1))
    options = tuple(xp.broadcast_to(xp.asarray(v, x.dtype), x.shape[:-1]) for v in options)
    with np.errstate(invalid="ignore"):
        estimate = method[0](sample, method[1], *(option[..., None] for option in options))
    return xp.where(is_sound, estimate, np.nan)[..., 0][()]


_estimate_in_jax = program(_estimate)


def _run(method: Any, x: Any, axis: Axis, nan_policy: str, *options: AnyArray) -> AnyArray:
    problem = sample_problem(x, axis, nan_policy=nan_policy)
    masks = [] if problem.counts is None else [problem.counts]

    def estimate(x: AnyArray, *rest: AnyArray) -> AnyArray:
        run = _estimate if namespace(x, *rest) is np else _estimate_in_jax
        return run(method, x, *([] if masks else [None]), *rest)

    return rearranged(estimate, problem.y, *masks, *options)


def _take(values: AnyArray, places: AnyArray) -> AnyArray:
    places = namespace(places).clip(places.astype(np.int32), 0, values.shape[-1] - 1)
    return namespace(values, places).take_along_axis(values, places, axis=-1)


def _median_of_means(sample: _Sample, n_blocks: int | None) -> AnyArray:
    xp, x, size = namespace(sample.x), sample.x, sample.x.shape[-1]
    if n_blocks and n_blocks > size:
        raise ValueError(f"`n_blocks` must be at most the sample size, {size}, not {n_blocks}.")
    if sample.observed is None:  # Every sample has the same blocks, which are known in advance.
        ip, n = np, np.full((1,) * x.ndim, size)
    else:
        ip, n = xp, sample.n.astype(np.int32)
        x = _take(x, xp.argsort(~sample.observed, axis=-1, stable=True))
    wanted = n_blocks or ip.ceil(ip.log(n.astype(x.dtype))).astype(n.dtype)
    k, room = ip.clip(wanted, 1, n), n_blocks or max(math.log(size), 1)
    block = ip.arange(math.ceil(room), dtype=n.dtype).reshape(*(1,) * (x.ndim - 1), -1)
    step = ip.arange(math.ceil(size / room) + 1, dtype=n.dtype).reshape(*(1,) * x.ndim, -1)
    # As in numpy.array_split, the first blocks take one value more.
    starts, sizes = (
        block * (n // k) + ip.minimum(block, n % k),
        n // k + ip.where(block < n % k, 1, 0),
    )
    places = starts[..., None] + step
    values = _take(x, places.reshape(*n.shape[:-1], -1)).reshape(*x.shape[:-1], *places.shape[-2:])
    sums = xp.where(step < sizes[..., None], values, 0).sum(axis=-1)
    means = xp.sort(xp.where(block < k, sums / sizes.astype(x.dtype), np.inf), axis=-1)
    return _take(means, (k - 1) // 2) / 2 + _take(means, k // 2) / 2


def median_of_means(
    x: Data, n_blocks: int | None = None, *, axis: Axis = None, nan_policy: str = "propagate"
) -> AnyArray:
    """The median of the means of `n_blocks` runs of consecutive values; by default ⌈log n⌉.

    >>> from dahuber_jax import baselines
    >>> print(baselines.median_of_means([0, 1, 2, 3, 4, 100], 3))
    2.5
    """
    if n_blocks is not None and not (isinstance(n_blocks, int | np.integer) and n_blocks >= 1):
        raise ValueError(f"`n_blocks` must be a whole number, 1 or more, not {n_blocks!r}.")
    return _run((_median_of_means, n_blocks and int(n_blocks)), x, axis, nan_policy)


def _trimmed_mean(sample: _Sample, trim: float | None) -> AnyArray:
    xp, x, size = namespace(sample.x), sample.x, sample.x.shape[-1]
    # How many to cut at each sample size, in float64 so that the precision cannot change it.
    sizes = np.arange(1, size + 1)
    cuts = np.minimum(np.log(sizes) if trim is None else trim * sizes, (sizes - 1) / 2).astype(int)
    cut = xp.asarray(cuts, x.dtype)[sample.n.astype(np.int32) - 1]

    def highest_kept(values: AnyArray) -> AnyArray:
        values = sample.filled(values, -np.inf)
        # On a CPU, XLA picks a few values far faster than it sorts.
        falling = np.sort(values)[..., ::-1] if xp is np else lax.top_k(values, cuts[-1] + 1)[0]
        return _take(falling, cut)

    low, high = -highest_kept(-x), highest_kept(x)
    excess = sample.total(xp.clip(x, low, high) - low) - cut * (high - low)
    return low + excess / (sample.n - 2 * cut)


def trimmed_mean(
    x: Data, trim: float | None = None, *, axis: Axis = None, nan_policy: str = "propagate"
) -> AnyArray:
    """The mean without the ⌊`trim`·n⌋ values at each end; by default, without ⌊log n⌋.

    >>> from dahuber_jax import baselines
    >>> print(baselines.trimmed_mean([0, 1, 2, 3, 100], 0.2))
    2.0
    """
    if trim is not None and (is_traced(trim) or np.ndim(trim) or not 0 <= trim < 0.5):
        raise ValueError(f"`trim` must be a plain number, from 0 to below 0.5, not {trim!r}.")
    return _run((_trimmed_mean, trim if trim is None else float(trim)), x, axis, nan_policy)


class _Search(NamedTuple):
    """Newton's method, with bisection where it would leave the root's bracket."""

    center: AnyArray
    low: AnyArray
    high: AnyArray
    is_open: AnyArray
    n_steps: AnyArray


def _newton_step(sample: _Sample, alpha: AnyArray, center: AnyArray) -> AnyArray:
    xp = namespace(sample.x)
    u = xp.clip(alpha * (sample.x - center), -1e18, 1e18)  # Its square fits in float32.
    sign = xp.where(u < 0, -1, 1).astype(u.dtype)
    growth = sign * u + u * u / 2
    return (
        sample.total(sign * xp.log1p(growth)) / sample.total((1 + sign * u) / (1 + growth)) / alpha
    )


def _catoni_root(sample: _Sample, alpha: AnyArray, start: AnyArray) -> AnyArray:
    xp, eps = namespace(sample.x), float(np.finfo(start.dtype).eps)

    def advance(old: _Search) -> _Search:
        step = _newton_step(sample, alpha, old.center)
        low, high = (
            xp.where(step > 0, old.center, old.low),
            xp.where(step > 0, old.high, old.center),
        )
        # After a step of √eps, the caller's one more reaches rounding.
        is_far = abs(step) > xp.maximum(eps**0.5 / alpha, 2 * eps * abs(old.center))
        center = old.center + step
        center = xp.where(is_far & ((center <= low) | (center >= high)), low / 2 + high / 2, center)
        center = xp.where(old.is_open, center, old.center)
        return _Search(center, low, high, old.is_open & is_far, old.n_steps + 1)

    def goes_on(search: _Search) -> AnyArray:
        return search.is_open.any() & (search.n_steps < _MOST_STEPS)

    low = sample.filled(sample.x, np.inf).min(axis=-1, keepdims=True)
    high = sample.filled(sample.x, -np.inf).max(axis=-1, keepdims=True)
    search = _Search(start, low, high, low < high, np.int32(0))
    if xp is not np:
        search = lax.while_loop(goes_on, advance, search)
    while xp is np and goes_on(search):
        search = advance(search)
    return xp.where(search.is_open, np.nan, search.center)


def _catoni_mean(sample: _Sample, given: tuple[str, ...], *values: AnyArray) -> AnyArray:
    xp, n, options = namespace(sample.x), sample.n, dict(zip(given, values, strict=True))
    mean = sample.total(sample.x / n)
    if "sigma" in options:
        sigma = xp.where(options["sigma"] > 0, options["sigma"], np.nan)
    else:
        deviations = sample.filled(sample.x - mean, 0)
        unit = abs(deviations).max(axis=-1, keepdims=True)  # So that no square leaves the range.
        squares = sample.total((deviations / xp.where(unit > 0, unit, 1)) ** 2)
        sigma = xp.where(unit > 0, unit * xp.sqrt(xp.maximum(squares, 1) / xp.maximum(n - 1, 1)), 1)
    z = options["z"] if "z" in options else xp.where(n > 1, xp.log(n), 0.25)
    if not is_traced(z, n) and (z >= n / 2).all():
        raise ValueError(f"`z` must be below half the sample size, {n.max():g}, not {z.min():g}.")
    alpha = xp.sqrt(xp.where((z > 0) & (z < n / 2), 2 * z * (n - 2 * z), np.nan)) / n / sigma
    inputs = (sample, alpha, mean)
    root = _catoni_root(*(inputs if xp is np else lax.stop_gradient(inputs)))
    return root + _newton_step(sample, alpha, root)  # This step carries the derivatives.


def catoni_mean(
    x: Data,
    *,
    sigma: Numbers | None = None,
    z: Numbers | None = None,
    axis: Axis = None,
    nan_policy: str = "propagate",
) -> AnyArray:
    """Catoni's (2012) estimator: Σ ψ(α(x − μ)) = 0, where ψ(u) = sign(u)·log(1 + |u| + u²/2).

    Args:
        sigma: the standard deviation, if it is known. The default is the sample's.
        z: log(1/δ), for an error bound that fails with probability 2δ. The default is log n.
            Then α = √(2z(n − 2z))/(nσ).

    >>> from dahuber_jax import baselines
    >>> print(baselines.catoni_mean([0, 1, 2, 3, 100], sigma=2).round(2))
    8.46
    """
    given = {k: nan_filled(v, k) for k, v in {"sigma": sigma, "z": z}.items() if v is not None}
    for name, value in given.items():
        if not is_traced(value) and not np.all((np.asarray(value) > 0) & np.isfinite(value)):
            raise ValueError(f"`{name}` must be positive and finite, not {value}.")
    return _run((_catoni_mean, tuple(given)), x, axis, nan_policy, *given.values())
