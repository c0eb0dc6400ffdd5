"""The default fits against the plain ones, on rare events and under relative weights.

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


def rare_events(rng, n=1000, expected=(2, 3, 5, 8, 12, 20, 40, 80)):
    table = Table(f"RMSE over the sample mean's; events in {n:,}", *map(str, expected), width=5)
    for name, sizes in SIZES.items():
        ratios = []
        for rate in np.divide(expected, n):
            x = (rng.random((REPLICATIONS, n)) < rate) * sizes(rng, (REPLICATIONS, n))
            ratios.append(rmse(dh.huber_mean(x, axis=1).mean - rate) / rmse(x.mean(axis=1) - rate))
        table.row(name, *(f"{ratio:.2f}" for ratio in ratios))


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
        rare_events(rng)
        weighted(rng)


if __name__ == "__main__":
    main()
