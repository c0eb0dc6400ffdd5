"""The accuracy, portfolio risk, speed and memory of `huber_cov`.

python -m benchmarks.covariance [errors] [portfolios] [speed]
"""

import functools
import importlib.util
import pathlib
import sys

import numpy as np

import dahuber_jax as dh

from .timing import (
    NOISES,
    Table,
    describe_machine,
    duration,
    in_fresh_process,
    interleaved,
    optional,
)


def errors():
    rng = np.random.default_rng(0)
    print("The error over the sample covariance's, averaged over 30 draws of 150 × 60.")
    table = Table("data, norm", "centered", "pairwise", "pairwise, psd=False", first=22)
    norms = {"largest entry": lambda e: np.abs(e).max(axis=(1, 2))}
    norms |= {"operator": lambda e: np.linalg.matrix_norm(e, ord=2)}
    norms |= {"Frobenius": np.linalg.matrix_norm}
    for name, variance in (("t(3)", 3), ("normal", 1)):
        X = NOISES[name](rng, (30, 150, 60))
        estimates = [np.array([np.cov(A.T) for A in X]), dh.huber_cov(X).cov]
        estimates += [dh.huber_cov(X, method="pairwise", psd=psd).cov for psd in (True, False)]
        for label, norm in norms.items():
            plain, *ours = (norm(cov - variance * np.eye(60)).mean() for cov in estimates)
            table.row(f"{name}, {label}", *(f"{error / plain:.2f}" for error in ours))


def daily_returns():
    """Of the 20 stocks that skfolio ships, from 2000 on. The package itself is not imported."""
    import pandas as pd

    folder = pathlib.Path(importlib.util.find_spec("skfolio").origin).parent
    prices = pd.read_csv(folder / "datasets/data/sp500_dataset.csv.gz", index_col=0)
    return prices["2000":].pct_change().dropna().to_numpy()


def portfolios():
    from sklearn.covariance import ledoit_wolf

    returns, month = daily_returns(), 21
    print("\nYearly volatility of minimum-variance portfolios, each held for the next month.")
    estimators = {
        "sample": lambda X: np.array([np.cov(A.T) for A in X]),
        "centered": lambda X: dh.huber_cov(X).cov,
        "pairwise": lambda X: dh.huber_cov(X, method="pairwise").cov,
        "Ledoit–Wolf": lambda X: np.array([ledoit_wolf(A)[0] for A in X]),
        'shrinkage="auto"': lambda X: dh.huber_cov(X, shrinkage="auto").cov,
    }
    table = Table("days of data", *estimators, first=12)
    for days in (40, 60, 126, 252, 504):
        starts = np.arange(days, len(returns) - month, month)[:, None]
        past, future = returns[starts + np.arange(-days, 0)], returns[starts + np.arange(month)]
        risks = []
        for name, estimator in estimators.items():
            if name == "pairwise" and days > 126:
                risks.append("")
                continue
            holdings = np.linalg.solve(estimator(past), np.ones(returns.shape[1]))
            gains = np.vecdot(future, (holdings / holdings.sum(axis=1, keepdims=True))[:, None])
            risks.append(f"{gains.std() * 252**0.5:.2%}")
        table.row(days, *risks)


def speed():
    rng = np.random.default_rng(0)
    table = Table("t(3) data", "huber_cov", "peer", "ratio", first=36)
    cases = [(shape, "centered", "np.cov") for shape in [(500, 5), (100_000, 20), (1000, 1000)]]
    peers = {"np.cov": functools.partial(np.cov, rowvar=False)}
    if tfhuber := optional("tfHuber"):
        cases.append(((100, 50), "pairwise", "tfhuber.cov"))
        peers["tfhuber.cov"] = tfhuber.cov
    for (n, d), method, peer in cases:
        X = NOISES["t(3)"](rng, (n, d))
        calls = functools.partial(dh.huber_cov, X, method=method), functools.partial(peers[peer], X)
        times = interleaved(*calls, budget=1)
        label = f"{method}, {n:,} × {d:,}; {peer}"
        table.row(label, *map(duration, times), f"{times[0] / times[1]:.2g}")
    run = in_fresh_process(
        "dh.huber_cov(X)", "X = np.random.default_rng(0).standard_t(3, (1000, 1000))"
    )
    added = (run.memory_after - run.memory_before) / 2**20
    print(f"\nThe first call at 1,000 × 1,000: {duration(run.first)}, and {added:.0f} MiB.")


if __name__ == "__main__":
    describe_machine()
    for part in (errors, portfolios, speed):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
