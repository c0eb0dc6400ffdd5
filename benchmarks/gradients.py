"""What a gradient costs beside the value.

python -m benchmarks.gradients
"""

import functools

import jax
import jax.numpy as jnp

import dahuber_jax as dh

from .timing import Table, describe_machine, duration, interleaved, regressions, sparse_regressions

CASES = {
    "20,000 means of 100": (
        lambda X, y: dh.huber_mean(y, axis=-1).mean,
        lambda: regressions(20_000, 100, 0),
    ),
    "2,000 one-step, 500 × 5": (
        lambda X, y: dh.huber_regression(X, y).coef,
        lambda: regressions(2000, 500, 5),
    ),
    "1,000 two-step, 500 × 5": (
        lambda X, y: dh.huber_regression(X, y, method="two_step").intercept,
        lambda: regressions(1000, 500, 5),
    ),
    "one regression, 100,000 × 50": (
        lambda X, y: dh.huber_regression(X, y).coef,
        lambda: regressions(1, 100_000, 50),
    ),
    "20 Lasso fits, 250 × 1,000": (
        lambda X, y: dh.huber_lasso(X, y, 1.0).coef,
        lambda: sparse_regressions(20, 250, 1000, 15)[:2],
    ),
}


def ratios(estimate, data):
    """The value's time; and over it, that with the gradient in y, and in X and y."""

    def objective(X, y):
        return jnp.sum(estimate(X, y) ** 2)

    functions = [objective, *(jax.value_and_grad(objective, of) for of in (1, (0, 1)))]
    value, *others = interleaved(
        *(functools.partial(jax.jit(f), *data) for f in functions), budget=1
    )
    return duration(value), *(f"{time / value:.1f}" for time in others)


def main():
    describe_machine()
    table = Table("under jit", "precision", "value", "with ∂/∂y", "with ∂/∂X, ∂/∂y", first=30)
    for name, (estimate, draw) in CASES.items():
        for dtype in ("float32", "float64"):
            with jax.enable_x64(dtype == "float64"):
                table.row(name, dtype, *ratios(estimate, [jnp.asarray(v, dtype) for v in draw()]))


if __name__ == "__main__":
    main()
