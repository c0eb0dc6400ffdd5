"""A Monte Carlo study of the classical estimators against the tuning-free Huber ones."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import dahuber_jax as dh

NOISES: dict[str, Callable[[Array, int], Array]] = {
    "normal": dh.distributions.normal,
    "t(2.1)": functools.partial(dh.distributions.student_t, df=2.1),
    "lognormal(1.5)": functools.partial(dh.distributions.lognormal, sigma=1.5),
    "Pareto(2)": functools.partial(dh.distributions.pareto, alpha=2.0),
}


class Study(NamedTuple):
    title: str
    n: int
    slopes: np.ndarray | None
    n_reps: int
    estimators: dict[str, Callable[[Any, Array], Array]]


def _result(fit: Any) -> Array:
    return jnp.where(fit.converged, fit.mean if isinstance(fit, dh.MeanFit) else fit.coef, jnp.nan)


def _studies(options: argparse.Namespace) -> list[Study]:
    sparse = np.zeros(options.lasso_d)
    sparse[:5] = 3
    return [
        Study(
            f"Mean of {options.mean_n} values",
            options.mean_n,
            None,
            options.mean_reps,
            {
                "sample mean": lambda _, y: y.mean(),
                "huber_mean": lambda _, y: _result(dh.huber_mean(y)),
            },
        ),
        Study(
            f"Slopes of a regression, {options.regression_n} × {options.regression_d}",
            options.regression_n,
            np.resize([1.0, -1.0], options.regression_d),
            options.regression_reps,
            {
                "least squares": lambda X, y: _result(dh.huber_regression(X, y, tau=np.inf)),
                "one step": lambda X, y: _result(dh.huber_regression(X, y)),
                "two steps": lambda X, y: _result(dh.huber_regression(X, y, method="two_step")),
            },
        ),
        Study(
            f"Slopes of a Lasso, {options.lasso_n} × {options.lasso_d} "
            f"with {np.count_nonzero(sparse)} nonzero, at the automatic penalty",
            options.lasso_n,
            sparse,
            options.lasso_reps,
            {
                "plain Lasso": lambda X, y: _result(dh.huber_lasso(X, y, tau=np.inf)),
                "huber_lasso": lambda X, y: _result(dh.huber_lasso(X, y)),
            },
        ),
    ]


def _errors(study: Study, name: str, key: Array) -> tuple[list[dict[str, Any]], float]:
    """One estimator's errors under each noise, and its fits per second."""

    def replicate(key: Array, noise: Array) -> Array:
        design_key, noise_key = jax.random.split(key)
        draws = [functools.partial(draw, noise_key, study.n) for draw in NOISES.values()]
        X, y = None, jax.lax.switch(noise, draws)
        if study.slopes is not None:
            X = dh.distributions.normal(design_key, (study.n, len(study.slopes)))
            y = y + 1 + jnp.sum(X * study.slopes[None, :], axis=1)
        return study.estimators[name](X, y)

    run = functools.partial(dh.simulate, replicate, key, grid=np.arange(len(NOISES)))
    run(1, progress=f"{name}: compiling")
    start = time.perf_counter()
    estimates = jax.block_until_ready(run(study.n_reps, progress=name))
    rate = len(NOISES) * study.n_reps / (time.perf_counter() - start)
    return dh.summarize_errors(estimates, 0 if study.slopes is None else study.slopes, axis=1), rate


def _report(study: Study, key: Array) -> None:
    print(f"\n{study.title}; {study.n_reps:,} replications")
    print(f"{'':14}" + "".join(f"{name:>17}" for name in NOISES) + f"{'failed':>8}{'fits/s':>12}")
    for name in study.estimators:
        rows, rate = _errors(study, name, key)
        cells = "".join(f"{row['rmse']:.3f} ± {row['rmse_se']:.3f}".rjust(17) for row in rows)
        print(f"{name:14}{cells}{sum(row['n_failed'] for row in rows):8}{rate:12,.0f}", flush=True)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m dahuber_jax",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    sizes = {"mean": (10_000, 100), "regression": (2_000, 500, 5), "lasso": (100, 150, 300)}
    meanings = {"reps": "replications", "n": "observations", "d": "predictors"}
    for study, defaults in sizes.items():
        for (name, meaning), default in zip(meanings.items(), defaults, strict=False):
            parser.add_argument(
                f"--{study}-{name}",
                type=int,
                default=default,
                metavar="N",
                help=f"{meaning} in the {study} study",
            )
    parser.add_argument("--seed", type=int, default=0, help="of all the draws")
    parser.add_argument(
        "--precision",
        choices=["float32", "float64"],
        default="float32",
        help="of the data and fits",
    )
    options = parser.parse_args(arguments)
    for name, value in vars(options).items():
        least = 1 if name.endswith("_d") else 2
        if name not in ("seed", "precision") and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if options.regression_n <= options.regression_d + 1:
        parser.error("--regression-n must exceed --regression-d by at least 2")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    print(
        f"Root mean squared error ± its Monte Carlo standard error, in {options.precision}", end=""
    )
    print(f" on {jax.devices()[0].device_kind}.\nFits per second include drawing the data.")
    with jax.enable_x64(options.precision == "float64"):
        for study in _studies(options):
            _report(study, jax.random.key(options.seed))


if __name__ == "__main__":
    main()
