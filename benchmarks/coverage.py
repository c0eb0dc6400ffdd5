"""Coverage and mean length of 95% intervals, against the t interval and least squares with HC3.

python -m benchmarks.coverage
"""

import itertools

import numpy as np
import scipy.stats

import dahuber_jax as dh

from .timing import NOISES, Table

REPLICATIONS = 4000


def classical_interval(X, y):
    """The ends of the HC3 intervals of least squares, intercept first."""
    design = np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)
    pulls = np.linalg.pinv(design)
    estimate = np.einsum("...pn,...n->...p", pulls, y)
    r = y - np.einsum("...np,...p->...n", design, estimate)
    inflated = r / (1 - np.einsum("...np,...pn->...n", design, pulls))
    stderr = np.sqrt(np.einsum("...pn,...n->...p", pulls**2, inflated**2))
    reach = scipy.stats.t(design.shape[-2] - design.shape[-1]).ppf(0.975) * stderr
    return estimate - reach, estimate + reach


def score(lower, upper):
    """Coverage of 0 in percent, and mean length."""
    return 100 * np.mean((lower <= 0) & (upper >= 0), axis=0), np.mean(upper - lower, axis=0)


def mean_scores(y):
    ours = dh.inference(dh.huber_mean(y, axis=1), y, axis=1)
    return score(*scipy.stats.ttest_1samp(y, 0, axis=1).confidence_interval()), score(
        ours.lower, ours.upper
    )


def regression_scores(X, y, method):
    ours = dh.inference(dh.huber_regression(X, y, method=method), X, y)
    return score(ours.lower, ours.upper)


def main():
    rng, shortfall = np.random.default_rng(0), 0
    columns = ["t", "mean", "HC3", "one step", "two steps", "HC3, x₁-scaled", "one step, x₁-scaled"]
    print("Each cell is coverage in % / mean length. Regressions have 3 columns; shown is slope 1.")
    table = Table("noise, n", *columns, first=16)
    for (name, noise), n in itertools.product(NOISES.items(), (50, 200, 2000)):
        X, y = rng.normal(size=(REPLICATIONS, n, 3)), noise(rng, (REPLICATIONS, n))
        scaled = y * np.exp(0.7 * X[..., 0])
        means = mean_scores(y)
        plain = [score(*classical_interval(X, y)), regression_scores(X, y, "one_step")]
        uneven = [score(*classical_interval(X, scaled)), regression_scores(X, scaled, "one_step")]
        for classical, ours in (means, mean_scores(scaled), plain, uneven):
            shortfall = max(shortfall, np.max(classical[0] - ours[0]))
        slopes = [
            (c[1], size[1]) for c, size in (*plain, regression_scores(X, y, "two_step"), *uneven)
        ]
        table.row(f"{name}, {n}", *(f"{c:.1f} / {size:.3g}" for c, size in (*means, *slopes)))
    print(f"\nLargest shortfall of the mean or any one-step coefficient: {shortfall:.1f} points")


if __name__ == "__main__":
    main()
