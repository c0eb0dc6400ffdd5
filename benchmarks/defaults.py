"""The default fits against the plain ones: on common noises, on rare events and under weights.

python -m benchmarks.defaults
"""

import warnings

import numpy as np

import dahuber_jax as dh

from .timing import NOISES, Table

REPLICATIONS = 10_000
SIZES = {  # Of the events, each of mean 1.
    "binary": lambda rng, shape: np.ones(shape),
    "lognormal(0, 1)": lambda rng, shape: rng.lognormal(-0.5, 1, shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape),
}
WEIGHTS = {
    "survey": lambda rng, n: np.where(np.arange(n) < n // 10, 10.0, 1.0),
    "exposure": lambda rng, n: rng.uniform(0.02, 1, n),
    "precision": lambda rng, n: rng.lognormal(0, 1, n),
    "decay": lambda rng, n: 0.97 ** np.arange(n),
}


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def mostly_zero(rng, shape):
    return (rng.random(shape) < 0.02) * rng.lognormal(-0.5, 1, shape) - 0.02


def means(rng, sizes=(20, 200, 2000)):
    """The bias is in standard deviations of the estimate."""
    table = Table("RMSE over the sample mean's / bias", *(f"n = {n:,}" for n in sizes))
    for name, noise in (NOISES | {"98% zeros": mostly_zero}).items():
        cells = []
        for n in sizes:
            x = noise(rng, (REPLICATIONS, n))
            estimates = dh.huber_mean(x, axis=1).mean
            bias = estimates.mean() / estimates.std()
            cells.append(f"{rmse(estimates) / rmse(x.mean(axis=1)):.2f} / {bias:.1f}")
        table.row(name, *cells)


def slopes(rng, n=200):
    """x₁-scaled noise is multiplied by exp(0.7 x₁), which leaves the conditional mean as it is."""
    columns = ("one step", "two steps", "one step, x₁-scaled", "two steps, x₁-scaled")
    table = Table("the slopes' RMSE over least squares'", *columns)
    X = rng.normal(size=(n, 3))
    solution = np.linalg.pinv(np.c_[np.ones(n), X])[1:]
    for name, noise in NOISES.items():
        cells = []
        for spread in (1, np.exp(0.7 * X[:, 0])):
            y = spread * noise(rng, (REPLICATIONS, n))
            for method in ("one_step", "two_step"):
                errors = dh.huber_regression(X, y, method=method).coef
                cells.append(f"{rmse(errors) / rmse(y @ solution.T):.2f}")
        table.row(name, *cells)


def rare_events(rng, n=1000, expected=(2, 3, 5, 8, 12, 20, 40, 80)):
    table = Table(f"RMSE over the sample mean's; events in {n:,}", *map(str, expected), width=5)
    for name, sizes in SIZES.items():
        ratios = []
        for rate in np.divide(expected, n):
            x = (rng.random((REPLICATIONS, n)) < rate) * sizes(rng, (REPLICATIONS, n))
            ratios.append(rmse(dh.huber_mean(x, axis=1).mean - rate) / rmse(x.mean(axis=1) - rate))
        table.row(name, *(f"{ratio:.2f}" for ratio in ratios))


def rare_events_among_many(rng, sizes=(200, 10_000, 1_000_000), most=128):
    """The worst ratio, for exponential events. One row stands for all the zeros."""
    table = Table("the same, at the worst number of events", *(f"n = {n:,}" for n in sizes))
    cells = []
    for n in sizes:
        ratios = []
        for expected in range(10, 81, 10):
            counts = np.arange(most) < rng.binomial(n, expected / n, (REPLICATIONS, 1))
            counts = np.c_[n - counts.sum(axis=1), counts]
            x = np.c_[np.zeros(REPLICATIONS), rng.exponential(size=(REPLICATIONS, most))]
            ours, plain = dh.huber_mean(x, axis=1, counts=counts).mean, np.average(x, 1, counts)
            ratios.append(rmse(ours - expected / n) / rmse(plain - expected / n))
        cells.append(f"{max(ratios):.2f}")
    table.row("exponential", *cells)


def weighted(rng, n=200):
    """Exposure and precision weights are inverse variances. The others say nothing of the noise."""
    table = Table("RMSE over weighted least squares': mean / slopes", *NOISES, "wild row's pull")
    X = rng.normal(size=(n, 3))
    for name, draw in WEIGHTS.items():
        weights, cells = draw(rng, n), []
        spread = weights**-0.5 if name in ("exposure", "precision") else 1
        root = np.sqrt(weights)
        solution = np.linalg.pinv(root[:, None] * np.c_[np.ones(n), X]) * root
        for noise in NOISES.values():
            y = spread * noise(rng, (REPLICATIONS, n))
            mean = rmse(dh.huber_mean(y, axis=1, weights=weights).mean) / rmse(
                y @ weights / weights.sum()
            )
            slopes = rmse(dh.huber_regression(X, y, weights=weights).coef) / rmse(
                y @ solution[1:].T
            )
            cells.append(f"{mean:.2f} / {slopes:.2f}")
        y = spread * rng.normal(size=(1000, n))
        wild = np.where(np.arange(n) == weights.argmax(), 1e9, y)
        clean, pulled = (dh.huber_mean(v, axis=1, weights=weights).mean for v in (y, wild))
        table.row(name, *cells, f"{rmse(pulled - clean) / rmse(clean):.2f} errors")


def main():
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore", category=dh.FitWarning):
        means(rng)
        slopes(rng)
        rare_events(rng)
        rare_events_among_many(np.random.default_rng(1))
        weighted(rng)


if __name__ == "__main__":
    main()
