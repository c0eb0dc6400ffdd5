"""Time the fits through each way of calling them, and from tiny sizes to large ones.

    python -m benchmarks.interfaces [ways] [sizes]

Data is float64 NumPy with lognormal noise, unless a row says otherwise.
"""

import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import dahuber_jax as dh

from .timing import (
    Table,
    describe_machine,
    duration,
    least_squares,
    optional,
    regressions,
    true_values,
    warm_time,
)

SMOOTH = ["pseudo_huber_1", "pseudo_huber_2", "smoothed_huber_1", "smoothed_huber_2"]


def mean(X, y, **options):
    return dh.huber_mean(y, axis=-1, **options)


one_step, two_steps = dh.huber_regression, partial(dh.huber_regression, method="two_step")
lasso = partial(dh.huber_lasso, penalty=3.0)

# The fit, the shape of a batch, and the options of the matching scikit-learn estimator.
ESTIMATORS = {
    "mean, 100": (mean, (20_000, 100, 0), None),
    "one step, 500 × 5": (one_step, (2000, 500, 5), {}),
    "two steps, 500 × 5": (two_steps, (2000, 500, 5), {"method": "two_step"}),
    "Lasso, 150 × 300": (lasso, (100, 150, 300), {"penalty": 3.0}),
}


def ways(fit, X, y, sklearn_options):
    """For each way of calling: its name, the call or `None`, and how many fits that makes."""
    (count, n, d), in_jax = X.shape, (jnp.asarray(X), jnp.asarray(y))
    weights = np.random.default_rng(0).integers(1, 3, y.shape) * 1.0

    def replicate(key):
        design_key, noise_key = jax.random.split(key)
        X = dh.distributions.normal(design_key, (n, d))
        return fit(X, true_values(X) + dh.distributions.lognormal(noise_key, (n,), 1.5)).tau

    yield "a batch", partial(fit, X, y), count
    yield "float32", partial(fit, np.float32(X), np.float32(y)), count
    yield "JAX arrays", partial(fit, *in_jax), count
    yield "weighted", partial(fit, X, y, weights=weights), count
    yield "one X, many y", d and partial(fit, X[0], y - true_values(X) + true_values(X[0])), count
    for loss in SMOOTH:
        yield loss, partial(fit, X, y, loss=loss), count
    yield "jit(vmap)", partial(jax.jit(jax.vmap(fit)), *in_jax), count
    gradient = jax.jit(jax.grad(lambda X, y: fit(X, y).tau.sum(), 1))
    yield "jit(grad), in y", partial(gradient, *in_jax), count
    study = partial(dh.simulate, replicate, jax.random.key(0), 5 * count, progress=False)
    yield "simulate, with the draws", study, 5 * count
    yield "one call", partial(fit, X[0], y[0]), 1
    yield "one call, JAX arrays", partial(fit, in_jax[0][0], in_jax[1][0]), 1
    yield "one call, jit", partial(jax.jit(fit), in_jax[0][0], in_jax[1][0]), 1
    if pandas := optional("pandas"):
        yield "one call, pandas", partial(fit, pandas.DataFrame(X[0]), pandas.Series(y[0])), 1
    if models := optional("dahuber_jax.sklearn"):
        model = models.DAHuberLasso if fit is lasso else models.DAHuberRegressor
        call = d and partial(model(**sklearn_options).fit, X[0], y[0])
        yield "one call, scikit-learn", call, 1


def time_ways():
    rows = {}
    for fit, shape, sklearn_options in ESTIMATORS.values():
        for name, call, count in ways(fit, *regressions(*shape), sklearn_options):
            rows.setdefault(name, []).append(duration(warm_time(call) / count) if call else "")
    table = Table("time per fit", *ESTIMATORS, first=24)
    for name, cells in rows.items():
        table.row(name, *cells)


def time_sizes():
    table = Table("time per fit in a batch", "mean", "one step", "two steps", "least squares")
    shapes = [(12, 1), (47, 3), (333, 9), (1500, 17), (900, 60), (5000, 50), (20_000, 200)]
    for n, d in shapes:
        count = max(2, 4_000_000 // (n * (d + 1)))
        X, y = regressions(count, n, d)
        samples = regressions(4_000_000 // n, n, 0)[1]
        times = [warm_time(partial(mean, None, samples)) / len(samples)]
        times += [warm_time(partial(f, X, y)) / count for f in (one_step, two_steps, least_squares)]
        table.row(f"{n:,} × {d}", *map(duration, times))


TABLES = {"ways": time_ways, "sizes": time_sizes}


def main():
    describe_machine()
    jax.config.update("jax_enable_x64", True)
    with warnings.catch_warnings(action="ignore", category=dh.FitWarning):
        for name in sys.argv[1:] or TABLES:
            TABLES[name]()


if __name__ == "__main__":
    main()
