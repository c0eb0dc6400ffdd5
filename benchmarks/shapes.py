"""What new shapes cost: a loop over sizes, the memory that it keeps, and unequal groups.

python -m benchmarks.shapes
"""

import pathlib

import numpy as np

import dahuber_jax as dh

from .timing import (
    Table,
    describe_machine,
    duration,
    in_fresh_process,
    interleaved,
    optional,
    seconds,
    skewed_noise,
)

SIZES = np.linspace(30, 1500, 500).astype(int)


def over_sizes(sizes, with_regression):
    rng = np.random.default_rng(0)
    for n in sizes:
        X = rng.normal(size=(n, 3))
        y = X[:, 0] + skewed_noise(rng, n)
        dh.huber_mean(y)
        if with_regression:
            dh.summary(dh.huber_regression(X, y), X, y)


def held():
    """The memory maps and the MiB that this process holds. It needs Linux."""
    status = pathlib.Path("/proc/self/status").read_text()
    maps = pathlib.Path("/proc/self/maps").read_text().count("\n")
    return f"{maps:,}", f"{int(status.split('VmRSS:')[1].split()[0]) / 1024:.0f}"


def groups(pandas):
    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 2, 20_000)
    labels = np.r_[
        np.arange(20_000).repeat(2), rng.choice(20_000, 960_000, p=shares / shares.sum())
    ]
    labels, x = rng.permutation(labels), skewed_noise(rng, 1_000_000)
    calls = [
        lambda: dh.huber_mean(x, groups=labels).mean,
        lambda: pandas.Series(x).groupby(labels).median().to_numpy(),
    ]
    first = seconds(calls[0])
    ours, peer = interleaved(*calls)
    print(
        f"\nA million rows in 20,000 groups of 2 to {np.bincount(labels).max():,}: "
        f"{duration(first)} at first, then {duration(ours)}; "
        f"pandas' median {duration(peer)}; ratio {ours / peer:.2f}"
    )


def main():
    describe_machine()
    table = Table("500 sizes from 30 to 1,500, in a new process", "first loop", "second loop")
    for name, with_regression in (("mean", False), ("mean, regression and summary", True)):
        run = in_fresh_process(
            f"over_sizes(SIZES, {with_regression})", "from benchmarks.shapes import *"
        )
        table.row(name, duration(run.first), duration(run.warm))
    table = Table("mean, regression and summary of shuffled sizes", "memory maps", "MiB")
    for count, part in enumerate(
        np.random.default_rng(0).permutation(np.arange(30, 5030)).reshape(5, -1), 1
    ):
        over_sizes(part, True)
        table.row(f"after {1000 * count:,}", *held())
    if pandas := optional("pandas"):
        groups(pandas)


if __name__ == "__main__":
    main()
