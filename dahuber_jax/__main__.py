"""A Monte Carlo study of the classical estimators against the tuning-free Huber ones."""

import argparse
import functools
import math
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
    default_z = math.log(options.lasso_n * options.lasso_d)
    default_z = default_z if default_z < options.lasso_n else options.lasso_n / 2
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
                # A z below 1 clips no row. With both given, the two fits are one program.
                "plain Lasso": functools.partial(dh.huber_lasso, z=0.5),
                "huber_lasso": functools.partial(dh.huber_lasso, z=default_z),
            },
        ),
    ]


@functools.partial(jax.jit, static_argnums=1)
def _draw(key: Array, n: int, slopes: Array | None, is_chosen: Array) -> tuple[Array | None, Array]:
    """X and y. The noise is chosen by an array, so that all four share one program."""
    design_key, noise_key = jax.random.split(key)
    draws = [functools.partial(draw, noise_key, n) for draw in NOISES.values()]
    noise = jax.lax.switch(is_chosen.argmax(), draws)
    if slopes is None:
        return None, noise
    X = dh.distributions.normal(design_key, (n, len(slopes)))
    return X, noise + 1 + jnp.sum(X * slopes[None, :], axis=1)


def _replicate(sections: list[Section], key: Array, noise: str, estimator: str) -> Any:
    section = next(section for section in sections if estimator in section.estimators)
    X, y = _draw(key, section.n, section.slopes, np.equal(list(NOISES), noise))
    return section.estimators[estimator](X, y)


def _report(section: Section, study: dh.Study) -> None:
    print(f"\n{section.title}; {section.n_reps:,} replications")
    print(f"{'':14}" + "".join(f"{name:>17}" for name in NOISES) + f"{'failed':>8}{'fits/s':>12}")
    table = study.summary(0 if section.slopes is None else section.slopes)
    for name, seconds in zip(
        section.estimators, np.reshape(study.seconds, (-1, len(NOISES))), strict=True
    ):
        rows = [row for row in table if row["estimator"] == name]
        cells = "".join(f"{row['rmse']:.3f} ± {row['rmse_se']:.3f}".rjust(17) for row in rows)
        failed, rate = sum(row["n_failed"] for row in rows), section.n_reps / seconds.mean()
        print(f"{name:14}{cells}{failed:8}{rate:12,.0f}", flush=True)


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
    sections = _sections(options)
    with jax.enable_x64(options.precision == "float64"):
        replicate, key = functools.partial(_replicate, sections), jax.random.key(options.seed)
        # All compile side by side, the slowest first, and before anything is timed.
        names = [name for section in sections for name in section.estimators][::-1]
        dh.study(replicate, key, 1, {"estimator": names, "noise": "normal"})
        for section in sections:
            factors = {"estimator": section.estimators, "noise": NOISES}
            _report(section, dh.study(replicate, key, section.n_reps, factors))


if __name__ == "__main__":
    main()
