"""What the benchmarks share: timers, data, optional peers and a table."""

import importlib
import os
import pathlib
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np


class Run(NamedTuple):
    first: float
    warm: float
    memory_before: float
    memory_after: float


def timed(function, *arguments):
    """The result and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - start


def seconds(function):
    return timed(function)[1]


def loop(function, *columns):
    """Call `function` on each row of arguments, as a user's Python loop would."""
    for arguments in zip(*columns, strict=True):
        function(*arguments)


def best_time(function, budget=1.0, least=3):
    """The fastest of the runs that fit in `budget` seconds. Warm the function up first."""
    time.sleep(0.1)  # BLAS threads spin for a while after whatever ran before.
    times = [seconds(function) for _ in range(least)]
    while sum(times) < budget:
        times.append(seconds(function))
    return min(times)


def warm_time(function, budget=0.3):
    seconds(function)
    return best_time(function, budget, 2)


def interleaved(*functions, budget=2.0, least=5, pause=0.0):
    """Each function's median warm time. They take turns, so a drifting machine slows all alike.

    Give a `pause` if one uses BLAS, whose threads spin for 0.1 s and would slow the next.
    """

    def turn(function):
        if pause:
            time.sleep(pause)
            seconds(function)
        return seconds(function)

    rounds = [list(map(seconds, functions))]  # This round warms them up.
    while len(rounds) <= least or np.sum(rounds[1:]) + pause * np.size(rounds) < budget:
        rounds.append(list(map(turn, functions)))
    return np.median(rounds[1:], axis=0)


def least_squares(X, y):
    """A floor for any regression: NumPy on the normal equations, with no intercept or checks."""
    transposed = X.swapaxes(-1, -2)
    return np.linalg.solve(transposed @ X, transposed @ y[..., None])


def peak_memory():
    """The most bytes that this process has held. It needs Linux."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def optional(name):
    """A peer's module, or `None` if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def skewed_noise(rng, shape):
    return rng.lognormal(0, 1.5, shape) - np.exp(1.5**2 / 2)


NOISES = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "t(3)": lambda rng, shape: rng.standard_t(3, shape),
    "lognormal": skewed_noise,
    "Pareto(2)": lambda rng, shape: rng.pareto(2, shape) - 1,
}


def true_values(X):
    return 1 + X @ np.resize([1.0, -1.0], X.shape[-1])


def regressions(count, n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((count, n, d))
    return X, true_values(X) + skewed_noise(rng, (count, n))


def sparse_regressions(count, n, d, nonzero, correlation=0.0, noise=skewed_noise, seed=0):
    """X, y and the true slopes. Neighbouring columns have the given correlation."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((count, n, d))
    for j in range(1, d if correlation else 0):
        X[..., j] = correlation * X[..., j - 1] + np.sqrt(1 - correlation**2) * X[..., j]
    slopes = np.zeros(d)
    slopes[rng.choice(d, nonzero, replace=False)] = np.resize([3.0, -3.0], nonzero)
    return X, 1 + X @ slopes + noise(rng, (count, n)), slopes


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= size:
            return f"{value / size:.3g} {unit}"
    return f"{value / 1e-9:.3g} ns"


def describe_machine():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {cores} CPU cores\n")


class Table:
    """A Markdown table, printed a row at a time."""

    def __init__(self, *columns, first=44, width=12):
        self.widths = [first, *(max(width, len(name)) for name in columns[1:])]
        print()
        self.row(*columns)
        self.row(*("-" * width for width in self.widths))

    def row(self, *cells):
        padded = (f"{cell!s:{width}}" for cell, width in zip(cells, self.widths, strict=False))
        print("| " + " | ".join(padded) + " |", flush=True)


def in_fresh_process(statement, setup="", cores=None, budget=0):
    """Time `statement` cold and then warm in a new Python, on `cores` cores, with its memory."""
    pin = (
        f"import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])\n"
        if cores
        else ""
    )
    script = f"""{pin}
import jax, numpy as np, dahuber_jax as dh
from benchmarks.timing import *
jax.numpy.ones(1).block_until_ready()
{setup}
before = peak_memory()
run = lambda: {statement}
first, after = seconds(run), peak_memory()
print(first, best_time(run, {budget}, 1), before, after)
"""
    output = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True
    )
    return Run(*map(float, output.stdout.split()[-4:]))
