"""Time the fits against every installed peer, on the same float64 data.

    python -m benchmarks

Peers run in a loop, at their defaults and in their faster mode. The error is the largest relative
error of the estimating equations, by `certificate.py`, at the right side that each package uses.
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np

import dahuber_jax as dh

from . import certificate
from .timing import (
    Table,
    describe_machine,
    duration,
    in_fresh_process,
    interleaved,
    least_squares,
    loop,
    optional,
    regressions,
    warm_time,
)


class Work(NamedTuple):
    kind: str
    count: int
    n: int
    d: int = 0
    looped: bool = False

    def __str__(self):
        shape = f"{self.n:,} × {self.d}" if self.d else f"n = {self.n:,}"
        return f"{self.count:,} {self.kind}, {shape}" + ", in a loop" * self.looped

    def fit(self, X, y):
        if self.kind == "mean":
            return dh.huber_mean(y, axis=-1)
        return dh.huber_regression(X, y, method=self.kind)

    def run(self, function, X, y):
        return loop(function, X, y) if self.looped else function(X, y)


WORK = [
    Work("mean", 20_000, 100),
    Work("mean", 23_000, 87),
    Work("mean", 17_000, 130),
    Work("mean", 4_000, 1_000),
    Work("one_step", 2_000, 500, 5),
    Work("one_step", 2_300, 430, 7),
    Work("one_step", 200, 2_000, 20),
    Work("two_step", 2_000, 500, 5),
    Work("two_step", 1_700, 611, 4),
    Work("one_step", 1, 100_000, 50),
    Work("one_step", 200, 500, 5, looped=True),
]


def tfhuber_modes(module, kind):
    def fit(X, y, grad):
        if kind == "mean":
            mean, tau, _ = module.mean(y, grad=grad)
            return [mean], tau, {"z": np.log(len(y))}
        theta, tau, _ = getattr(module, f"{kind}_reg")(X, y, grad=grad)
        return theta, tau, {"z": X.shape[1] + np.log(len(y))} if kind == "one_step" else None

    return [lambda X, y: fit(X, y, True), lambda X, y: fit(X, y, False)]


def quantes_modes(module, kind):
    def fit(X, y):
        result = module.low_dim(X, y).adaHuber()
        return result["beta"], result["robust"], {"z": X.shape[1] + 1 + np.log(len(y))}

    return [fit] * (kind == "one_step")


def sklearn_modes(module, kind):
    def fit(X, y):
        model = module.HuberRegressor(alpha=0).fit(X, y)
        return np.r_[model.intercept_, model.coef_], model.epsilon * model.scale_, {}

    return [fit] * (kind == "two_step")


def statsmodels_modes(module, kind):
    def fit(X, y):
        result = module.RLM(y, np.c_[np.ones(len(y)), X]).fit()
        return result.params, 1.345 * result.scale, {}

    return [fit] * (kind == "two_step")


PEERS = {
    "tfhuber": ("tfHuber", tfhuber_modes),
    "quantes": ("quantes.linear", quantes_modes),
    "scikit-learn": ("sklearn.linear_model", sklearn_modes),
    "statsmodels": ("statsmodels.api", statsmodels_modes),
}


def peer_error(results, X, y):
    theta, tau = (np.array([result[i] for result in results]) for i in (0, 1))
    rule = results[0][2]
    if rule is None:
        # This peer does not report its first step's intercept: take the one that suits its slopes.
        r = y - np.einsum("bnd,bd->bn", X, theta[:, 1:])
        theta[:, 0], rule = dh.huber_mean(r, axis=1, tau=tau, tol=1e-12).mean, {"by_mad": True}
    return certificate.equation_errors(
        X, y, np.ones_like(y), theta[:, 0], theta[:, 1:], tau, **rule
    ).largest()


def time_on_one_core(work):
    setup = f"from benchmarks.__main__ import Work\nwork = {work!r}\n"
    setup += "X, y = regressions(work.count, work.n, work.d)"
    return in_fresh_process("work.run(work.fit, X, y)", setup, cores=1, budget=0.5).warm


def against(work, X, y, modes, part):
    """Our time per fit; and the peer's time per fit and its error, in its faster mode."""
    calls = [partial(loop, fit, X[part], y[part]) for fit in modes]
    pause = 0.1 * (work.d > 10)  # Only large products wake BLAS's threads.
    ours, *times = interleaved(partial(work.run, work.fit, X, y), *calls, budget=1.5, pause=pause)
    results = list(map(modes[np.argmin(times)], X[part], y[part]))
    return ours / work.count, min(times) / len(results), peer_error(results, X[part], y[part])


def compare(work, table):
    """Add a row for each peer to the table, and give the work's row of floors."""
    X, y = regressions(work.count, work.n, work.d)
    few = slice(0, max(1, 25_000 // work.n))
    error = certificate.fit_errors(work.fit(X[few], y[few]), X[few], y[few])[0].largest()
    for name, (path, modes_of) in PEERS.items():
        module = optional(path)
        modes = modes_of(module, work.kind)
        if modes and module is None:
            table.row(work, "", "", name, "absent")
        elif modes:
            part = few if name == "tfhuber" else slice(0, min(10, few.stop))
            ours, theirs, their_error = against(work, X, y, modes, part)
            peer = (name, duration(theirs), f"{their_error:.0e}", f"{theirs / ours:.1f}")
            table.row(work, duration(ours), f"{error:.0e}", *peer)

    def floor(function):
        return duration(warm_time(partial(work.run, function, X, y), 0.2) / work.count)

    read = floor(lambda X, y: (X.max(initial=0), y.max()))
    one_core = duration(time_on_one_core(work) / work.count)
    return work, one_core, read, floor(least_squares) if work.d else ""


def main():
    describe_machine()
    table = Table("time per fit", "ours", "error", "peer", "time", "error", "ratio", first=38)
    with warnings.catch_warnings(action="ignore"):
        floors = [compare(work, table) for work in WORK]
    table = Table("time per fit", "ours on one core", "read once", "least squares", first=38)
    for row in floors:
        table.row(*row)


if __name__ == "__main__":
    main()
