"""The time of first calls, each in a new process: tracing, compiling and running.

    python -m benchmarks.first_calls [CHECKOUT]

With another checkout, its times are taken in turn with ours.
"""

import pathlib
import subprocess
import sys

from .timing import Table, describe_machine, duration

SCRIPT = """
import time, jax, numpy as np, dahuber_jax as dh
jax.numpy.ones(1).block_until_ready()
rng = np.random.default_rng(0)
X = rng.normal(size={shape})
y = X[:, :3].sum(axis=1) + rng.standard_t(3, len(X))
start = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - start)
"""
TALL, WIDE = (500, 5), (200, 500)
CALLS = {
    "a mean": (TALL, "dh.huber_mean(y)"),
    "a regression and its summary": (TALL, "dh.summary(dh.huber_regression(X, y), X, y)"),
    "two steps": (TALL, "dh.huber_regression(X, y, method='two_step')"),
    "the automatic Lasso": (WIDE, "dh.huber_lasso(X, y)"),
    "cross-validation": (WIDE, "dh.huber_lasso_cv(X, y)"),
    "jit of a mean": (TALL, "jax.jit(dh.huber_mean)(y)"),
    "jit of a regression": (TALL, "jax.jit(dh.huber_regression)(X, y)"),
    "jit(grad) of a regression": (
        TALL,
        "jax.jit(jax.grad(lambda y, X: dh.huber_regression(X, y).coef[0]))(y, X)",
    ),
    "jit(grad) of a Lasso": (
        WIDE,
        "jax.jit(jax.grad(lambda y, X: dh.huber_lasso(X, y, 0.3).coef[0]))(y, X)",
    ),
}


def first_call(shape, call, folder):
    command = [sys.executable, "-c", SCRIPT.format(shape=shape, call=call)]
    return float(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def main(*others):
    describe_machine()
    table = Table("first call", "shape", "time", *others, first=30)
    for name, (shape, call) in CALLS.items():
        times = [
            first_call(shape, call, f) for f in (pathlib.Path(__file__).parent.parent, *others)
        ]
        table.row(name, "{} × {}".format(*shape), *map(duration, times))


if __name__ == "__main__":
    main(*sys.argv[1:])
