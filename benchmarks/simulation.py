"""Monte Carlo throughput with the sampling counted, its scaling over cores, and its memory.

python -m benchmarks.simulation
python -m benchmarks.simulation studies [CHECKOUT]

The second times whole studies in new processes; and the main job of another checkout, if given.
"""

import functools
import pathlib
import re
import subprocess
import sys
import tempfile

import jax
import numpy as np

import dahuber_jax as dh

from .timing import (
    Table,
    best_time,
    describe_machine,
    duration,
    in_fresh_process,
    loop,
    optional,
    seconds,
)

ROOT = pathlib.Path(__file__).parent.parent


def mean(key):
    return dh.huber_mean(dh.distributions.student_t(key, (100,), 2.5)).mean


def regression(key):
    design_key, noise_key = jax.random.split(key)
    X = dh.distributions.normal(design_key, (500, 5))
    return dh.huber_regression(
        X, X @ np.ones(5) + dh.distributions.student_t(noise_key, (500,), 2.5)
    ).coef


def peer_time(tfhuber, name, count=300):
    """The time per replication of NumPy, drawing all the data at once, with tfhuber."""

    def study(grad):
        rng = np.random.default_rng(0)
        if name == "mean":
            return loop(lambda x: tfhuber.mean(x, grad=grad), rng.standard_t(2.5, (count, 100)))
        X = rng.standard_normal((count, 500, 5))
        y = X @ np.ones(5) + rng.standard_t(2.5, (count, 500))
        return loop(lambda A, b: tfhuber.one_step_reg(A, b, grad=grad), X, y)

    return min(best_time(lambda grad=grad: study(grad), 0.4) for grad in (True, False)) / count


def main():
    describe_machine()
    tfhuber = optional("tfHuber")
    table = Table(
        "per replication",
        "float32",
        "float64",
        "NumPy, tfhuber",
        "over float64",
        "1 core over 2",
        first=16,
    )
    for replicate, count in ((mean, 400_000), (regression, 20_000)):
        name, times = replicate.__name__, []
        for wide in (False, True):
            with jax.enable_x64(wide):
                dh.simulate(replicate, jax.random.key(0), 1, progress=False)
                run = functools.partial(
                    dh.simulate, replicate, jax.random.key(0), count, progress=False
                )
                times.append(best_time(run, 0, 2) / count)
        peer = ["absent", ""]
        if tfhuber:
            elapsed = peer_time(tfhuber, name)
            peer = [duration(elapsed), f"{elapsed / times[1]:.1f}"]
        statement = f"dh.simulate({name}, jax.random.key(0), {3 * count}, progress=False)"
        one, two = (
            in_fresh_process(statement, f"from benchmarks.simulation import {name}", cores)
            for cores in (1, 2)
        )
        table.row(name, *map(duration, times), *peer, f"{one.warm / two.warm:.2f}")

    statement = "dh.simulate(mean, jax.random.key(0), 10_000_000, progress=False)"
    run = in_fresh_process(statement, "from benchmarks.simulation import mean")
    print(f"\nTen million means: {duration(run.warm)}, peak {run.memory_after / 2**20:.0f} MiB")


def process_time(*arguments, folder=ROOT):
    command = [sys.executable, *arguments]
    return seconds(
        lambda: subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    )


def studies(other=None):
    describe_machine()
    manual = (ROOT / "docs" / "simulation.md").read_text()
    first, *later = re.findall(r"```py(?:thon)?\n(.*?)```", manual, re.DOTALL)
    table = Table("in a new process", "time")
    table.row("the manual's first study", duration(process_time("-c", first)))
    with tempfile.TemporaryDirectory() as cache:
        settings = next(code for code in later if "jax-cache" in code)
        script = "import jax\n" + settings.replace('"jax-cache"', repr(cache)) + first
        process_time("-c", script)
        table.row("the same, from JAX's persistent cache", duration(process_time("-c", script)))
    table.row("the main job", duration(process_time("-m", "dahuber_jax")))
    if other:
        table.row(f"that of {other}", duration(process_time("-m", "dahuber_jax", folder=other)))


if __name__ == "__main__":
    studies(*sys.argv[2:]) if sys.argv[1:2] == ["studies"] else main()
