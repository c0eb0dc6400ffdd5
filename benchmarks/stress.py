"""Draw hard problems, fit them, and check every claim with the NumPy certificate.

python -m benchmarks.stress [--problems 1000000] [--seed 0]
"""

import argparse
import collections
import itertools
import warnings

import numpy as np

import dahuber_jax as dh

from . import certificate

# The options of the penalised estimators.
PENALIZED = {
    "lasso_one_step": {},
    "lasso_two_step": {"method": "two_step"},
    "scad_two_step": {"kind": "scad", "method": "two_step"},
    "mcp_one_step": {"kind": "mcp"},
}
TAILS = {
    "expectile": dh.expectile_regression,
    "quantile": dh.quantile_regression,
    "shortfall": dh.shortfall_regression,
}
ESTIMATORS = ("mean", "one_step", "two_step", *PENALIZED, *TAILS)
TAIL_SHAPES = [(12, 0), (12, 1), (40, 3), (150, 0), (150, 6)]
LASSO_SHAPES = [(2, 2), (12, 3), (20, 30), (60, 8), (40, 120)]
# The share of the problems that each gets, and its shapes, (n, d).
PLAN = {
    "mean": (0.25, [(2, 0), (3, 0), (7, 0), (30, 0), (200, 0)]),
    "one_step": (0.245, [(3, 1), (8, 2), (20, 9), (40, 3), (150, 6)]),
    "two_step": (0.245, [(3, 1), (8, 2), (20, 9), (40, 3), (150, 6)]),
    "lasso_one_step": (0.075, LASSO_SHAPES),
    "lasso_two_step": (0.075, LASSO_SHAPES),
    "scad_two_step": (0.01, LASSO_SHAPES),
    "mcp_one_step": (0.01, LASSO_SHAPES),
    **dict.fromkeys(TAILS, (0.03, TAIL_SHAPES)),
}


def _pick(rng, kinds):
    """One of several stacked draws for each problem."""
    kinds = np.stack(np.broadcast_arrays(*kinds))
    return kinds[rng.integers(len(kinds), size=kinds.shape[1]), np.arange(kinds.shape[1])]


def draw_noise(rng, count, n):
    shape = (count, n)
    normal, often = rng.normal(size=shape), rng.random(shape) < rng.random((count, 1))
    rarely = rng.random(shape) < 0.05
    return _pick(
        rng,
        [
            normal,
            rng.standard_cauchy(shape),
            rng.lognormal(0, 2, shape),
            rng.poisson(rng.uniform(0.1, 3, (count, 1)), shape),
            rng.choice([-1, 1], shape),
            often * rng.lognormal(0, 1.5, shape),
            normal + rarely * 10 ** rng.uniform(1, 12, (count, 1)),
            rarely * rng.choice([1, 1, 7], shape),
            4 * rng.integers(3, size=shape) + 0.01 * normal,
        ],
    )


def draw_design(rng, count, n, d):
    shape = (count, n, d)
    normal, common = rng.normal(size=shape), rng.normal(size=(count, n, 1))
    repeated = normal.copy()
    repeated[..., -1:] = normal[..., :1]
    return _pick(
        rng,
        [
            normal,
            common + 10 ** rng.uniform(-6, 0, (count, 1, 1)) * normal,
            repeated,
            rng.random(shape) < rng.uniform(0.02, 0.5, (count, 1, 1)),
            rng.integers(max(d, 1), size=(count, n, 1)) == np.arange(d),
            rng.standard_cauchy(shape),
            rng.lognormal(0, 2, shape),
        ],
    )


def draw_counts(rng, count, n, least):
    shape = (count, n)
    length = rng.integers(least, n + 1, (count, 1))
    weights = _pick(
        rng, [np.arange(n) < length, rng.poisson(1.5, shape), rng.exponential(2, shape)]
    )
    return np.where(weights.sum(-1, keepdims=True) >= least, weights, 1)


def draw_relative_weights(rng, count, n, least):
    """Survey, precision and decaying weights, at any scale, with some rows left out."""
    shape = (count, n)
    kinds = [
        rng.choice([1, 10], shape),
        rng.lognormal(0, 1.5, shape),
        rng.uniform(0.8, 1, (count, 1)) ** np.arange(n)[::-1],
    ]
    kept = draw_counts(rng, count, n, least) > 0
    kept |= kept.sum(-1, keepdims=True) < least
    return _pick(rng, kinds) * kept * 10 ** rng.uniform(-10, 10, (count, 1))


WEIGHTINGS = {"counts": draw_counts, "weights": draw_relative_weights}


def draw(rng, count, n, d, dtype):
    """X, y and the scale of y, in units from 1e-15 to 1e15."""
    X = draw_design(rng, count, n, d)
    slopes = rng.normal(size=(count, d)) * (rng.random((count, d)) < min(0.7, 5 / max(d, 1)))
    y = np.einsum("bnd,bd->bn", X, slopes * (rng.random((count, 1)) < 0.8))
    y = y + draw_noise(rng, count, n) + rng.choice([0, 0, 1, 1e3], (count, 1))
    X = X + rng.choice([0, 0, 0, 100], (count, 1, d))
    scale = 10 ** rng.uniform(-15, 15, (count, 1))
    units = 10 ** rng.uniform(-15, 15, (count, 1, d))
    if dtype == np.float32:
        units = np.maximum(units, 1e-15 * scale[..., None])  # Or the true slopes would overflow.
    return (X * units).astype(dtype), (y * scale).astype(dtype), scale


def fit_tail(rng, estimator, X, y, options):
    """At levels from the most extreme that each problem allows to ½, in either tail."""
    counts = options.get("counts", options.get("weights", np.ones_like(y)) > 0)
    least = (2 if X is None else X.shape[-1] + 2) / counts.sum(-1, dtype=float)
    share = least * (0.5 / least) ** np.clip(rng.uniform(-0.1, 1.1, len(y)), 0, 1)
    is_upper = rng.random(() if estimator == "shortfall" else len(y)) < 0.5
    if estimator == "shortfall":
        options = options | {"tail": "upper" if is_upper else "lower"}
    if estimator == "quantile":
        options = {name: value for name, value in options.items() if name != "loss"}
    return TAILS[estimator](X, y, np.where(is_upper, 1 - share, share), **options)


def run_cell(rng, estimator, loss, dtype, shape, weighting, count):
    """Fit `count` problems. Gives the fit, whether each claim holds, and the inputs."""
    n, d = shape
    X, y, scale = draw(rng, count, n, d, dtype)
    is_lasso = estimator in PENALIZED
    options, weights = {"loss": loss}, None
    if weighting:
        least = 2 if is_lasso else (d + 2) * (1 + (estimator in TAILS))
        weights = WEIGHTINGS[weighting](rng, count, n, least).astype(dtype)
        options[weighting] = weights
    with warnings.catch_warnings(action="ignore", category=dh.FitWarning):
        if estimator == "mean":
            X, fit = None, dh.huber_mean(y, axis=-1, **options)
        elif estimator in TAILS:
            X = X if d else None
            fit = fit_tail(rng, estimator, X, y, options)
        elif is_lasso:
            penalty = scale[:, 0] * 10 ** rng.uniform(-2, 0.5, count)
            fit = dh.huber_lasso(X, y, penalty, **PENALIZED[estimator], **options)
        else:
            fit = dh.huber_regression(X, y, method=estimator, **options)
    return fit, certificate.certified(fit, X, y, weights), (X, y, weights)


def tally(fit, holds):
    estimate = fit.mean if isinstance(fit, dh.MeanFit) else fit.intercept
    counts = collections.Counter(dh.Status(code).name for code in fit.status)
    counts["problems"] = len(holds)
    counts["false claims"] = int(np.sum(fit.converged & ~holds))
    counts["NaN"] = int(np.sum(~np.isfinite(estimate)))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    arguments = parser.parse_args()

    columns = ["problems", *(status.name for status in dh.Status), "false claims", "NaN"]
    print(f"{'':16}" + "".join(f"{name:>16}" for name in columns))

    everything = collections.Counter()
    for estimator in arguments.estimators:
        rng = np.random.default_rng([arguments.seed, ESTIMATORS.index(estimator)])
        share, shapes = PLAN[estimator]
        cells = list(itertools.product(certificate.SCORES, (np.float64, np.float32)))
        counts = collections.Counter()
        # Each cell compiles, so shapes and weights rotate over the losses and precisions.
        for index, (loss, dtype) in enumerate(cells):
            shape = shapes[(index // 2 + 2 * (index % 2) + arguments.seed) % len(shapes)]
            weighting = (None, *WEIGHTINGS)[(index + index // 2 + arguments.seed) % 3]
            wanted = int(np.ceil(arguments.problems * share / len(cells)))
            for start in range(0, wanted, 2000):
                size = min(2000, wanted - start)
                counts.update(
                    tally(*run_cell(rng, estimator, loss, dtype, shape, weighting, size)[:2])
                )
        everything.update(counts)
        print(f"{estimator:16}" + "".join(f"{counts[name]:16}" for name in columns), flush=True)
    print(f"{'all':16}" + "".join(f"{everything[name]:16}" for name in columns))
    missed = everything["MAX_ITER"] * 10_000 >= everything["problems"]
    raise SystemExit(int(missed or everything["false claims"] + everything["NaN"] > 0))


if __name__ == "__main__":
    main()
