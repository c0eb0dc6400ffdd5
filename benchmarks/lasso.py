"""The Lasso's speed: against skglm at the same τ and accuracy, scikit-learn and tfHuber.

    python -m benchmarks.lasso [--only fits squares tfhuber calls] [--baseline CHECKOUT]

The peers get standardised column-major data, prepared outside the clock. We get the raw data.
"""

import argparse
import contextlib
import functools
import pathlib

import jax
import numpy as np

import dahuber_jax as dh

from . import certificate
from .timing import (
    NOISES,
    Table,
    best_time,
    describe_machine,
    duration,
    in_fresh_process,
    interleaved,
    optional,
    sparse_regressions,
    timed,
)

RAT_EYE = pathlib.Path(__file__).parents[2] / "shared" / "data" / "rat_eye.csv"


def problems():
    """A label, X, y, τ and the penalties."""
    X, y, _ = sparse_regressions(60, 250, 1000, 15, noise=NOISES["t(3)"])
    yield "batch, 250 × 1,000", X, y, 4.0, [0.35]
    yield "batch, 250 × 1,000", X, y, 4.0, [0.075]
    yield "paths of 50, 250 × 1,000", X[:12], y[:12], 4.0, np.geomspace(3, 0.05, 50)
    yield (
        "batch, correlation 0.9",
        *sparse_regressions(40, 250, 1000, 15, 0.9, NOISES["t(3)"])[:2],
        4.0,
        [0.2],
    )
    X, y, _ = sparse_regressions(1, 1000, 10_000, 5, noise=NOISES["t(3)"])
    yield "one fit, 1,000 × 10,000", X, y, 4.0, [0.3]
    with jax.enable_x64(True):
        yield "the same, X a JAX array", jax.numpy.asarray(X), y, 4.0, [0.3]
    if RAT_EYE.exists():
        table = np.loadtxt(RAT_EYE, delimiter=",", skiprows=1)[None]
        for penalty in (0.02, 0.003):
            yield "rat eye, 120 × 200", table[..., 1:], table[..., 0], 0.25, [penalty]


def skglm_fits(X, y, tau, penalties):
    """A function that fits each data set, and its error at the last penalty."""
    from skglm.datafits import Huber
    from skglm.penalties import L1
    from skglm.solvers import AndersonCD

    columns = [np.asfortranarray((A - A.mean(0)) / A.std(0)) for A in X]

    def solve(A, b):
        w, fitted = np.zeros(A.shape[1] + 1), np.zeros(len(b))
        for penalty in penalties:
            solver = AndersonCD(tol=1e-6, max_iter=200)
            w = solver.solve(A, b, Huber(tau), L1(penalty), w, fitted)[0]
        return w

    def solve_all():
        return np.array(list(map(solve, columns, np.ascontiguousarray(y))))

    w = solve_all()
    errors = certificate.equation_errors(
        np.array(columns),
        y,
        np.ones_like(y),
        w[:, -1],
        w[:, :-1],
        np.full(len(y), tau),
        penalty=penalties[-1],
    )
    return solve_all, errors.largest()


def compare_fits():
    table = Table(
        "work",
        "nonzero",
        "ours",
        "error",
        "skglm",
        "error",
        "over ours",
        "adaptive τ",
        first=26,
        width=9,
    )
    for label, X, y, tau, penalties in problems():
        few = slice(0, 8 if len(penalties) == 1 else 2)
        # skglm's tolerance is absolute, and ours is relative to rms(ψ).
        tol = 1e-6 / max(1, tau / 2)

        def fit(X=X, y=y, penalties=penalties, **options):
            if len(penalties) > 1:
                return dh.huber_lasso_path(X, y, penalties, **options).at(len(penalties) - 1)
            return dh.huber_lasso(X, y, penalties[0], **options)

        def fixed(tau=tau, tol=tol, fit=fit):
            return fit(tau=tau, tol=tol)

        result, design = jax.tree.map(lambda leaf, few=few: np.asarray(leaf)[few], (fixed(), X))
        error = certificate.fit_errors(result, design, y[few])[0].largest()
        solvers, peer = [fixed, fit], ["absent", "", ""]
        if optional("skglm"):
            solve_all, peer_error = skglm_fits(design, y[few], tau, penalties)
            solvers.append(solve_all)
        times = interleaved(*solvers, budget=1.0)
        ours, adaptive = times[:2] / len(y)
        for elapsed in times[2:] / len(design):
            peer = [duration(elapsed), f"{peer_error:.0e}", f"{elapsed / ours:.1f}"]
        nonzero = round(np.count_nonzero(result.coef) / len(result.coef))
        table.row(label, nonzero, duration(ours), f"{error:.0e}", *peer, duration(adaptive))


def least_squares_twins():
    """A label, our call and scikit-learn's."""
    from sklearn.linear_model import LassoCV, lasso_path

    def data(n, d, nonzero):
        (X,), (y,), _ = sparse_regressions(1, n, d, nonzero, noise=NOISES["t(3)"])
        return (X, y), (np.asfortranarray((X - X.mean(0)) / X.std(0)), y - y.mean())

    raw, standard = data(250, 1000, 15)
    grid = np.geomspace(3, 0.05, 50)
    ours = functools.partial(dh.huber_lasso_path, *raw, grid)
    peer = functools.partial(lasso_path, *standard, alphas=grid)
    yield "path of 50, 250 × 1,000", ours, peer
    # Its default tolerance leaves errors of 0.015 in the equations that we solve to 5e-8.
    yield "the same, at our accuracy", ours, functools.partial(peer, tol=1e-8, max_iter=10**5)
    for n, d, nonzero in [(250, 1000, 15), (50_000, 10, 5), (500_000, 10, 5)]:
        raw, standard = data(n, d, nonzero)
        ours = functools.partial(dh.huber_lasso_cv, *raw)
        yield f"cross-validation, {n:,} × {d:,}", ours, functools.partial(LassoCV().fit, *standard)


def compare_least_squares():
    if optional("sklearn"):
        table = Table("work", "ours", "scikit-learn", "ours over it", first=34)
        for label, *calls in least_squares_twins():
            ours, peer = interleaved(*calls, budget=1.0, least=3)
            table.row(label, duration(ours), duration(peer), f"{ours / peer:.2f}")


CALLS = {
    "a penalty": "dh.huber_lasso(X[0], y[0], 0.3)",
    "automatic": "dh.huber_lasso(X[0], y[0])",
    "cross-validation": "dh.huber_lasso_cv(X[0], y[0])",
    "jit(grad)": "gradient(y[0], X[0])",
    "a batch of 100": "dh.huber_lasso(X, y, 0.3)",
}
SETUP = """X, y, _ = sparse_regressions(100, 200, 500, 5, noise=NOISES["t(3)"])
gradient = jax.jit(jax.grad(lambda y, X: dh.huber_lasso(X, y, 0.3).coef.sum()))"""


def compare_calls(checkouts):
    """First and later calls in a new process, for the package in each of these folders."""
    table = Table("200 × 500: first call / later calls", *checkouts, first=35, width=18)
    for label, statement in CALLS.items():
        cells = []
        for checkout in checkouts:
            with contextlib.chdir(checkout):
                run = in_fresh_process(statement, SETUP, budget=0.3)
            cells.append(f"{duration(run.first)} / {duration(run.warm)}")
        table.row(label, *cells)


def compare_cross_validation():
    (X,), (y,), truth = sparse_regressions(1, 250, 1000, 15, noise=NOISES["t(3)"])
    table = Table("3 folds, 30 penalties, 250 × 1,000", "time", "over ours", "ℓ2 error", first=34)

    def ours():
        return dh.huber_lasso_cv(X, y, folds=3, n_penalties=30)

    error, elapsed = np.linalg.norm(ours().fit.coef - truth), best_time(ours)
    table.row("dahuber_jax", duration(elapsed), "", f"{error:.2f}")
    if (tfhuber := optional("tfHuber")) is None:
        return table.row("tfhuber", "absent", "", "")
    result, peer = timed(lambda: tfhuber.cvlasso(X, y, nlambda=30, nfolds=3))
    table.row(
        "tfhuber",
        duration(peer),
        f"{peer / elapsed:.0f}",
        f"{np.linalg.norm(result[0][1:] - truth):.2f}",
    )


def compare():
    compare_fits()
    compare_cross_validation()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["fits", "squares", "tfhuber", "calls"])
    parser.add_argument("--baseline", nargs="*", default=[], help="checkouts of other versions")
    arguments = parser.parse_args()
    parts = {
        "fits": compare_fits,
        "squares": compare_least_squares,
        "tfhuber": compare_cross_validation,
        "calls": lambda: compare_calls([".", *arguments.baseline]),
    }
    describe_machine()
    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
