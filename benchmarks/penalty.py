"""The automatic penalty against cross-validation: error in the slopes, and time.

python -m benchmarks.penalty [--replications 16]
"""

import argparse
import itertools

import numpy as np

import dahuber_jax as dh

from .timing import NOISES, Table, sparse_regressions, timed

SHAPES = [(250, 1000), (400, 150)]
NOISE_NAMES = ["normal", "t(3)", "lognormal"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=16)
    count = parser.parse_args().replications
    print("Mean ℓ2 error of the automatic penalty, over that of cross-validation.")
    table = Table("shape, correlation, true slopes", *NOISE_NAMES, "share of time")
    for (n, d), correlation, nonzero in itertools.product(SHAPES, (0, 0.7), (3, 10, 20, 40)):
        ratios, times = [], np.zeros(2)
        for name in NOISE_NAMES:
            X, y, truth = sparse_regressions(
                count, n, d, nonzero, correlation, NOISES[name], nonzero
            )
            if not ratios and not correlation and nonzero == 3:
                dh.huber_lasso(X, y), dh.huber_lasso_cv(X, y)
            (automatic, first), (cv, second) = (
                timed(dh.huber_lasso, X, y),
                timed(dh.huber_lasso_cv, X, y),
            )
            errors = [
                np.linalg.norm(fit.coef - truth, axis=1).mean() for fit in (automatic, cv.fit)
            ]
            ratios.append(f"{errors[0] / errors[1]:.2f}")
            times += first, second
        table.row(f"{n} × {d}, {correlation}, {nonzero}", *ratios, f"{times[0] / times[1]:.2f}")

    table = Table("no signal: slopes selected, on average", *NOISE_NAMES)
    for n, d in SHAPES:
        draws = (sparse_regressions(100, n, d, 0, noise=NOISES[name])[:2] for name in NOISE_NAMES)
        table.row(
            f"{n} × {d}", *(np.count_nonzero(dh.huber_lasso(*data).coef) / 100 for data in draws)
        )


if __name__ == "__main__":
    main()
