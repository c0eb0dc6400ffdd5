"""SCAD and MCP: what they select with nothing tuned, and their speed against skglm.

python -m benchmarks.selection [--only recovery null prediction speed] [--shape 200 500]
"""

import argparse
import functools
import itertools

import numpy as np

import dahuber_jax as dh

from . import certificate
from .penalty import TABLES, read_table, splits
from .timing import NOISES, Table, duration, interleaved, optional, sparse_regressions

KINDS = ("l1", "scad", "mcp")
LAWS = {
    "normal": NOISES["normal"],
    "t(3)": NOISES["t(3)"],
    "lognormal": lambda rng, shape: rng.lognormal(0, 1, shape) - np.exp(0.5),
}


def draw(count, shape, nonzero, correlation, law, largest=2.0):
    """X, y and slopes that are new in each replication, of sizes from 1 to `largest`."""
    X, noise, _ = sparse_regressions(count, *shape, 0, correlation, LAWS[law], seed=nonzero + 100)
    rng = np.random.default_rng(nonzero)
    slopes = np.zeros((count, shape[1]))
    slopes[:, :nonzero] = rng.uniform(1, largest, (count, nonzero))
    slopes = rng.permuted(slopes * rng.choice([-1, 1], slopes.shape), axis=1)
    return X, noise + np.einsum("bnd,bd->bn", X, slopes), slopes


def oracle_error(X, y, slopes):
    """The mean ℓ2 error of `huber_regression` on the true columns."""
    support = np.array([np.flatnonzero(row) for row in slopes])
    fit = dh.huber_regression(np.take_along_axis(X, support[:, None], 2), y)
    return np.linalg.norm(fit.coef - np.take_along_axis(slopes, support, 1), axis=1).mean()


def summarize(coef, slopes, oracle):
    selected, true = coef != 0, slopes != 0
    error = np.linalg.norm(coef - slopes, axis=1).mean() / oracle
    false = np.mean((selected & ~true).sum(1) / np.maximum(selected.sum(1), 1))
    return f"{error:.2f} / {selected[true].mean():.0%} / {false:.0%}"


def recovery(count, shape, largest):
    print("ℓ2 error over the oracle's / true slopes found / selected slopes that are false")
    table = Table(
        "true slopes, correlation, noise", *KINDS, "mcp, cross-validated", first=31, width=18
    )
    for cell in itertools.product((3, 10, 20), (0, 0.7), LAWS):
        X, y, slopes = draw(count, shape, *cell, largest)
        oracle = oracle_error(X, y, slopes)
        fits = [dh.huber_lasso(X, y, kind=kind) for kind in KINDS]
        fits.append(dh.huber_lasso_cv(X, y, kind="mcp", n_penalties=20).fit)
        table.row(", ".join(map(str, cell)), *(summarize(f.coef, slopes, oracle) for f in fits))


def null(count, shape):
    table = Table("no signal: fits that select nothing", *KINDS, first=35)
    for correlation, law in itertools.product((0, 0.7), LAWS):
        X, y, _ = draw(count, shape, 0, correlation, law)
        shares = (np.mean(~dh.huber_lasso(X, y, kind=kind).coef.any(1)) for kind in KINDS)
        table.row(f"{correlation}, {law}", *(f"{share:.0%}" for share in shares))


def prediction(n_splits=10):
    print("Held-out RMSE over the Lasso's, and slopes selected: medians over the splits")
    table = Table("table, response", "shape", *KINDS, first=34)
    for source in TABLES:
        X, y = read_table(*source)
        train, test = splits(len(y), n_splits)
        fits = [dh.huber_lasso(X[train], y[train], kind=kind) for kind in KINDS]
        errors = [np.linalg.norm(fit.predict(X[test]) - y[test], axis=1) for fit in fits]
        cells = (
            f"{np.median(error / errors[0]):.2f}, {np.median(np.count_nonzero(fit.coef, 1)):.0f}"
            for fit, error in zip(fits, errors, strict=True)
        )
        table.row(", ".join(source[1:3]), "{} × {}".format(*X.shape), *cells)


def skglm_solver(kind, penalty, tau):
    from skglm.datafits import Huber
    from skglm.penalties import SCAD, MCPenalty
    from skglm.solvers import AndersonCD

    term = SCAD(penalty, 3.7) if kind == "scad" else MCPenalty(penalty, 3.0)
    return lambda X, y: AndersonCD(tol=1e-6, max_iter=200).solve(X, y, Huber(tau), term)[0]


def mean_objective(X, y, intercept, coef, kind, penalty, tau):
    r = y - intercept[:, None] - np.einsum("bnd,bd->bn", X, coef)
    # The penalty is the integral of its slope, by the midpoint rule.
    t = np.abs(coef[coef != 0])[:, None] / penalty * (np.arange(4000) + 0.5) / 4000
    terms = penalty * np.abs(coef[coef != 0]) * certificate.SLOPES[kind](t).mean(axis=1)
    return dh.huber(r, tau).mean() + terms.sum() / len(y)


def speed(count, shape, tau=4.0):
    """skglm gets standardised column-major data, prepared outside the clock."""
    columns = "ours", "skglm", "over ours", "objective over its", "automatic over l1's"
    table = Table("kind, true slopes, correlation, penalty", *columns, first=39, width=9)
    for kind, (nonzero, correlation, penalty) in itertools.product(
        KINDS[1:], [(3, 0, 0.35), (10, 0, 0.25), (20, 0.7, 0.3)]
    ):
        X, y, _ = draw(count, shape, nonzero, correlation, "t(3)")
        X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
        # skglm's tolerance is absolute, and ours is relative to rms(ψ).
        given = {"penalty": penalty, "kind": kind, "tau": tau}
        calls = [{**given, "tol": 1e-6 / (tau / 2)}, {"kind": kind}, {}]
        solvers = [functools.partial(dh.huber_lasso, X, y, **options) for options in calls]
        if optional("skglm"):
            solve, data = skglm_solver(kind, penalty, tau), list(map(np.asfortranarray, X))
            solvers.append(lambda solve=solve, data=data, y=y: np.array(list(map(solve, data, y))))
        (ours, automatic, lasso, *others), peer = interleaved(*solvers, least=3), ["absent", "", ""]
        for elapsed in others:
            fit, w = solvers[0](), solvers[-1]()
            ratio = mean_objective(X, y, fit.intercept, fit.coef, **given)
            ratio /= mean_objective(X, y, w[:, -1], w[:, :-1], **given)
            peer = [duration(elapsed / count), f"{elapsed / ours:.1f}", f"{ratio:.4f}"]
        label = f"{kind}, {nonzero}, {correlation}, {penalty}"
        table.row(label, duration(ours / count), *peer, f"{automatic / lasso:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["recovery", "null", "prediction", "speed"])
    parser.add_argument("--replications", type=int, default=50)
    parser.add_argument("--shape", type=int, nargs=2, default=[200, 500])
    parser.add_argument("--largest-slope", type=float, default=2.0)
    arguments = parser.parse_args()
    count, shape = arguments.replications, arguments.shape
    if "recovery" in arguments.only:
        recovery(count, shape, arguments.largest_slope)
    if "null" in arguments.only:
        null(4 * count, shape)
    if "prediction" in arguments.only:
        prediction()
    if "speed" in arguments.only:
        speed(count, shape)


if __name__ == "__main__":
    main()
