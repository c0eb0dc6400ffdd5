"""Check and time the fits on whatever device JAX has. It needs the core dependencies alone.

    python -m benchmarks.accelerator

Data is float32 and already on the device. On a CPU the batches are a hundredth of the size.
The bandwidth floor is the time that the device takes to sum the data.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import dahuber_jax as dh

from . import certificate, stress
from .timing import Table, best_time, describe_machine, duration, seconds

two_steps = functools.partial(dh.huber_regression, method="two_step")
lasso = functools.partial(dh.huber_lasso, penalty=0.35)

# A name, the fit, the shape of the batch, and the time that we aim for on an H100.
WORK = [
    ("means of 100", lambda X, y: dh.huber_mean(y, axis=-1), (1_000_000, 100, 0), "1.2 ms"),
    ("one-step regressions, 500 × 5", dh.huber_regression, (100_000, 500, 5), "8 ms"),
    ("two-step regressions, 500 × 5", two_steps, (100_000, 500, 5), ""),
    ("Lasso fits, 250 × 1,000", lasso, (1_000, 250, 1000), "12 ms"),
]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(count, n, d):
    design_key, noise_key = jax.random.split(jax.random.key(0))
    X = dh.distributions.normal(design_key, (count, n, d))
    return X, 3 * X[..., :15].sum(-1) + dh.distributions.student_t(noise_key, (count, n), 3.0)


def time_and_certify():
    table = Table("work", "first call", "time", "bandwidth floor", "H100 target", "certified")
    for name, fit, (count, n, d), target in WORK:
        if jax.default_backend() == "cpu":
            count, target = count // 100, ""
        X, y = draw(count, n, d)
        call = functools.partial(jax.jit(fit), X, y)
        first, best = seconds(call), best_time(call)
        read = best_time(functools.partial(jax.jit(lambda X, y: X.sum() + y.sum()), X, y), 0.5)
        result = call()
        few, X, y = jax.tree.map(lambda leaf: np.asarray(leaf[:50]), (result, X, y))
        holds = bool(result.converged.all()) and certificate.certified(few, X, y).all()
        table.row(f"{count:,} {name}", *map(duration, (first, best, read)), target, holds)
        yield holds


def check_hard_data():
    table = Table("hard data", "problems", "false claims", "NaN", "MAX_ITER")
    for estimator, shape in zip(
        stress.ESTIMATORS[:4], [(30, 0), (40, 3), (40, 3), (60, 8)], strict=True
    ):
        cell = stress.run_cell(
            np.random.default_rng(0), estimator, "huber", np.float32, shape, None, 1024
        )
        counts = stress.tally(*cell[:2])
        table.row(
            estimator, *(counts[key] for key in ("problems", "false claims", "NaN", "MAX_ITER"))
        )
        yield counts["false claims"] + counts["NaN"] == 0


def check_gradient():
    """Shifting y shifts the intercept by as much."""
    X, y = draw(64, 500, 5)
    gradient = jax.jit(jax.grad(lambda y: dh.huber_regression(X, y).intercept.sum()))(y)
    holds = bool(jnp.allclose(gradient.sum(axis=1), 1, atol=1e-3))
    print(f"\nGradients hold: {holds}")
    return holds


def main():
    describe_machine()
    with warnings.catch_warnings(action="ignore", category=dh.FitWarning):
        results = [*time_and_certify(), *check_hard_data(), check_gradient()]
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    raise SystemExit(int(not all(results)))


if __name__ == "__main__":
    main()
