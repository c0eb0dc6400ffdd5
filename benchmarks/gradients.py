"""What a gradient costs beside the value.

python -m benchmarks.gradients
"""

import functools

import jax
import jax.numpy as jnp

import dahuber_jax as dh

from .timing import Table, describe_machine, duration, regressions, sparse_regressions, warm_time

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


def jitted_time(function, *arguments):
    return warm_time(functools.partial(jax.jit(function), *arguments), 0.7)


def main():
    describe_machine()
    table = Table("float64, under jit", "value", "with ∂/∂y", "with ∂/∂X, ∂/∂y", first=30)
    with jax.enable_x64(True):
        for name, (estimate, draw) in CASES.items():

            def objective(X, y, estimate=estimate):
                return jnp.sum(estimate(X, y) ** 2)

            data = tuple(map(jnp.asarray, draw()))
            value = jitted_time(objective, *data)
            ratios = [
                jitted_time(jax.value_and_grad(objective, of), *data) / value for of in (1, (0, 1))
            ]
            table.row(name, duration(value), *(f"{ratio:.2f} times" for ratio in ratios))


if __name__ == "__main__":
    main()
