"""The time per fit through each way of calling, and the time of a first call in a new process.

python -m benchmarks.interfaces
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import dahuber_jax as dh

from .timing import (
    Table,
    best_time,
    describe_machine,
    duration,
    in_fresh_process,
    optional,
    regressions,
)

ESTIMATORS = {
    "mean, 100": ((20_000, 100, 0), lambda X, y, **options: dh.huber_mean(y, axis=-1, **options)),
    "one step, 500 × 5": ((2000, 500, 5), dh.huber_regression),
    "two steps, 500 × 5": (
        (1000, 500, 5),
        functools.partial(dh.huber_regression, method="two_step"),
    ),
    "Lasso, 150 × 300": ((100, 150, 300), functools.partial(dh.huber_lasso, penalty=3.0)),
}
SMOOTH = ["pseudo_huber_1", "pseudo_huber_2", "smoothed_huber_1", "smoothed_huber_2"]


def ways(fit, X, y):
    """For each way of calling: its name, the call, and how many fits that makes."""
    count, partial = len(y), functools.partial
    on_device, narrow = (jnp.asarray(X), jnp.asarray(y)), (np.float32(X), np.float32(y))
    yield "NumPy batch", partial(fit, X, y), count
    yield "NumPy batch, float32", partial(fit, *narrow), count
    yield "JAX batch", partial(fit, *on_device), count
    yield "caller's jit(vmap)", partial(jax.jit(jax.vmap(fit)), *on_device), count
    yield (
        "weighted",
        partial(fit, X, y, weights=np.random.default_rng(0).integers(1, 3, y.shape) * 1.0),
        count,
    )
    yield (
        "one X, many y",
        partial(fit, X[0], y - (X - X[0]) @ np.resize([1.0, -1.0], X.shape[-1])),
        count,
    )
    for loss in SMOOTH:
        yield loss, partial(fit, X, y, loss=loss), count
    yield "one call, NumPy", partial(fit, X[0], y[0]), 1
    yield "one call, JAX", partial(fit, on_device[0][0], on_device[1][0]), 1
    if pandas := optional("pandas"):
        yield "one call, pandas", partial(fit, pandas.DataFrame(X[0]), pandas.Series(y[0])), 1


def main():
    describe_machine()
    columns = {}
    with jax.enable_x64(True):
        for shape, fit in ESTIMATORS.values():
            for name, call, count in ways(fit, *regressions(*shape)):
                jax.block_until_ready(call())
                columns.setdefault(name, []).append(duration(best_time(call, 0.3) / count))
    table = Table("time per fit", *ESTIMATORS, first=22)
    for name, cells in columns.items():
        table.row(name, *cells)

    table = Table("first call, with compilation", "one", "a batch")
    for call, shape in [
        ("dh.huber_mean(y, axis=-1)", (100, 0)),
        ("dh.huber_regression(X, y)", (500, 5)),
        ("dh.huber_regression(X, y, method='two_step')", (500, 5)),
        ("dh.huber_lasso(X, y, 3.0)", (250, 1000)),
        ("dh.huber_lasso(X, y)", (250, 1000)),
    ]:
        runs = [
            in_fresh_process(call, f"X, y = regressions({count}, *{shape})") for count in (1, 8)
        ]
        table.row(call, *(duration(run.first) for run in runs))


if __name__ == "__main__":
    main()
