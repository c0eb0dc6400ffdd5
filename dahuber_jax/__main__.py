"""A Monte Carlo study of the classical estimators against the tuning-free Huber ones."""

import argparse
import functools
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


class Section(NamedTuple):
    title: str
    n: int
    slopes: np.ndarray | None
    n_reps: int
    estimators: dict[str, Callable[[Any, Array], Any]]


@jax.jit  # As one operation, it leaves the draws the same program as the other estimators'.
def _least_squares(X: Array, y: Array) -> Array:
    return jnp.linalg.lstsq(X - X.mean(axis=0, keepdims=True), y)[0]


def _sections(options: argparse.Namespace) -> list[Section]:
    sparse = np.zeros(options.lasso_d)
    sparse[:5] = 3
    return [
        Section(
            f"Mean of {options.mean_n} values",
            options.mean_n,
            None,
            options.mean_reps,
            {
                "sample mean": lambda _, y: y.mean(),
                "huber_mean": lambda _, y: dh.huber_mean(y),
            },
        ),
        Section(
            f"Slopes of a regression, {options.regression_n} × {options.regression_d}",
            options.regression_n,
            np.resize([1.0, -1.0], options.regression_d),
            options.regression_reps,
            {
                "least squares": _least_squares,
                "one step": dh.huber_regression,
                "two steps": functools.partial(dh.huber_regression, method="two_step"),
            },
        ),
        Section(
            f"Slopes of a Lasso, {options.lasso_n} × {options.lasso_d} "
            f"with {np.count_nonzero(sparse)} nonzero, at the automatic penalty",
            options.lasso_n,
            sparse,
            options.lasso_reps,
            {
                "plain Lasso": functools.partial(dh.huber_lasso, tau=np.inf),
                "huber_lasso": dh.huber_lasso,
            },
        ),
    ]


def _report(section: Section, key: Array) -> None:
    def replicate(key: Array, noise: str, estimator: str) -> Any:
        design_key, noise_key = jax.random.split(key)
        X, y = None, NOISES[noise](noise_key, section.n)
        if section.slopes is not None:
            X = dh.distributions.normal(design_key, (section.n, len(section.slopes)))
            y = y + 1 + jnp.sum(X * section.slopes[None, :], axis=1)
        return section.estimators[estimator](X, y)

    print(f"\n{section.title}; {section.n_reps:,} replications", flush=True)
    factors = {"noise": NOISES, "estimator": section.estimators}
    study = dh.study(replicate, key, section.n_reps, factors)
    table, step = (
        study.summary(0 if section.slopes is None else section.slopes),
        len(section.estimators),
    )
    print(f"{'':14}" + "".join(f"{name:>17}" for name in NOISES) + f"{'failed':>8}{'fits/s':>12}")
    for first, name in enumerate(section.estimators):
        rows, seconds = table[first::step], np.median(study.seconds[first::step])
        cells = "".join(f"{row['rmse']:.3f} ± {row['rmse_se']:.3f}".rjust(17) for row in rows)
        failed = sum(row["n_failed"] for row in rows)
        print(f"{name:14}{cells}{failed:8}{section.n_reps / seconds:12,.0f}")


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
        for section in _sections(options):
            _report(section, jax.random.key(options.seed))


if __name__ == "__main__":
    main()
