"""Estimate the time of each kind of work on H100s, from programs compiled without a GPU.

    python -m benchmarks.h100 [--only WORD] [--gpus 1 8] [--share 0.05] [--profile]

These are estimates and not measurements. Each is the bytes that XLA's kernels move, at 2.5 TB/s,
plus 4 µs for each launch and 15 µs for each trip that blocks the host. Trips are counted by running
the same layout on the CPU, for a `share` of the batch. Arithmetic and cuSOLVER's own passes are
not counted. Data is float32 and on the device. With several GPUs the estimate is of one's share of
the batch, and the last column is read from the program for all of them.
"""

import argparse
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dahuber_jax as dh

from . import trips
from .h100_programs import BYTES_PER_SECOND, Cost, as_on_gpus, compiled, costs, exchanges
from .timing import Table, duration

HARD_SHARE = 0.05


def harden(y, members):
    """y, where every twentieth member is 97% tied or has one wild value."""
    if members == "clean":
        return y
    xp, (count, n) = y.__array_namespace__(), y.shape
    is_hard, row = (xp.arange(count) % round(1 / HARD_SHARE) == 0)[:, None], xp.arange(n)
    if members == "tied":
        return xp.where(is_hard & (row % 33 > 0), 0, y)
    return xp.where(is_hard & (row == 7), 1e12, y)


class Work(NamedTuple):
    name: str
    function: object
    count: int
    n: int
    d: int = 0
    shares_X: bool = False
    members: tuple[str, ...] = ("clean",)

    def shapes(self, count):
        X = (self.n, self.d) if self.shares_X else (count, self.n, self.d)
        return [X, (count, self.n)] if self.d else [(count, self.n)]

    def draw(self, count, members):
        rng = np.random.default_rng(0)
        *X, y = (rng.standard_normal(shape, np.float32) for shape in self.shapes(count))
        y = np.float32(rng.standard_t(3, y.shape)) + (3 * X[0][..., :15].sum(-1) if X else 0)
        return [*X, harden(y, members)]


class Simulation(Work):
    """Its one argument says which kind of members to draw. Its length is the replications."""

    def shapes(self, count):
        return [(count, 1)]

    def draw(self, count, members):
        return [np.full((count, 1), ALL.index(members), np.float32)]


def simulated_means(kinds):
    def replicate(key):
        sample_key, hard_key = jax.random.split(key)
        y = dh.distributions.student_t(sample_key, (1, 100), 3.0)
        kind = jnp.where(jax.random.bernoulli(hard_key, HARD_SHARE), kinds[0, 0], 0)
        for index, members in enumerate(ALL):
            y = jnp.where(kind == index, harden(y, members), y)
        return dh.huber_mean(y).mean

    return dh.simulate(replicate, jax.random.key(0), len(kinds))


def mean(y):
    return dh.huber_mean(y, axis=-1)


def gradient(estimate):
    return lambda *data: jax.grad(lambda y: estimate(*data[:-1], y).estimates.sum())(data[-1])


def intervals(*data):
    if len(data) == 1:
        return dh.inference(mean(*data), *data, axis=-1).lower
    return dh.inference(dh.huber_regression(*data), *data).lower


one_step, two_steps = dh.huber_regression, functools.partial(dh.huber_regression, method="two_step")
lasso = functools.partial(dh.huber_lasso, penalty=0.35)
ALL = ("clean", "tied", "wild")

WORK = [
    Work("means", mean, 1_000_000, 100, members=ALL),
    Work("one step", one_step, 100_000, 500, 5, members=ALL),
    Work("Lasso", lasso, 1000, 250, 1000, members=ALL),
    Simulation("simulate: means", simulated_means, 10_000_000, 100, members=ALL),
    Work("two steps", two_steps, 100_000, 500, 5, members=ALL),
    Work("one step, shared X", one_step, 100_000, 500, 5, shares_X=True),
    Work("one step", one_step, 10_000, 500, 50, members=ALL),
    Work("truncated means", lambda y: dh.truncated_mean(y, axis=-1), 1_000_000, 100),
    Work("automatic Lasso", dh.huber_lasso, 1000, 250, 1000),
    Work("expectiles", functools.partial(dh.expectile_regression, level=0.1), 100_000, 500, 5),
    Work("shortfalls", functools.partial(dh.shortfall_regression, level=0.1), 100_000, 500, 5),
    Work("covariance", lambda X, y: dh.huber_cov(X), 10_000, 500, 50),
    Work("gradient of means", gradient(mean), 1_000_000, 100),
    Work("gradient of one step", gradient(one_step), 100_000, 500, 5),
    Work("gradient of two steps", gradient(two_steps), 100_000, 500, 5),
    Work("gradient of one step", gradient(one_step), 10_000, 500, 50),
    Work("gradient of Lasso", gradient(lasso), 1000, 250, 1000),
    Work("means and inference", intervals, 1_000_000, 100),
    Work("one step and inference", intervals, 100_000, 500, 5),
    Work("one step and inference", intervals, 10_000, 500, 50),
]


def _traced(function, shapes):
    arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    with as_on_gpus():
        return trips.with_sites(jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments))


def estimate(work, gpus, share):
    """For each kind of members: the costs of the instructions, and the scratch memory."""
    shapes = work.shapes(work.count // gpus)
    program = _traced(work.function, shapes)
    run = functools.partial(jax.core.eval_jaxpr, program.jaxpr, program.consts)
    executable, few = compiled(run, shapes), math.ceil(share * work.count / gpus)
    with trips.scaled_down(share):
        small = _traced(work.function, work.shapes(few))
    for members in work.members:
        visits = trips.visits(small, *work.draw(few, members))
        yield (
            members,
            costs(executable.as_text(), visits),
            executable.memory_analysis().temp_size_in_bytes,
        )


def exchanged(work, gpus):
    """The bytes of the largest exchange in the program for the whole batch, sharded."""
    if gpus == 1 or isinstance(work, Simulation):  # `simulate` runs a program on each device.
        return 0
    program = compiled(work.function, work.shapes(work.count), gpus, [0] * work.shares_X)
    return max((exchange.size for exchange in exchanges(program.as_text())), default=0)


def profile(parts):
    for instruction, cost in sorted(parts, key=lambda part: -part[1].seconds)[:25]:
        source = (instruction.attribute(r'op_name="(.*?)"') or "")[-40:]
        runs = cost["kernels"] + cost["trips"]
        shown = f"{instruction.name:34} {instruction.text[:50]:50} {source}"
        print(f"{duration(cost.seconds):>9} {runs:4.0f} {shown}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="work whose label starts with this")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--profile", action="store_true", help="list the costliest instructions")
    options = parser.parse_args()
    columns = ("members", "GPUs", "kernels", "moved", "scratch", "trips", "estimate", "read once")
    table = Table("work", *columns, "exchanged", first=48, width=9)
    for work in WORK:
        label = f"{work.name}, {work.count:,} of {work.n}" + f" × {work.d}" * (work.d > 0)
        if not label.startswith(options.only):
            continue
        for gpus in options.gpus:
            data = 4 * sum(map(math.prod, Work.shapes(work, work.count // gpus)))
            largest = f"{exchanged(work, gpus):,} B"
            for members, parts, scratch in estimate(work, gpus, options.share):
                cost = Cost(sum((part[1] for part in parts), Cost()))
                sizes = (f"{size / 1e9:.2f} GB" for size in (cost["bytes"], scratch))
                times = map(duration, (cost.seconds, data / BYTES_PER_SECOND))
                counts = (round(cost["kernels"]), *sizes, round(cost["trips"]))
                table.row(label, members, gpus, *counts, *times, largest)
                if options.profile and members == "clean":
                    profile(parts)


if __name__ == "__main__":
    main()
