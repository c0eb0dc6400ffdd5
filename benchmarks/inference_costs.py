"""The time and memory that intervals, summaries and influence take.

python -m benchmarks.inference_costs [batches] [calls] [memory]
"""

import ctypes
import gc
import pathlib
import sys
from functools import partial

import numpy as np

import dahuber_jax as dh

from .timing import (
    Table,
    duration,
    interleaved,
    peak_memory,
    regressions,
    timed,
    warm_time,
)


def batches():
    X, y = regressions(2000, 500, 5)
    table = Table("in a batch of 2,000", "fit", "inference", "in fits", first=20)
    for name, estimator, data, options in [
        ("mean of 500", dh.huber_mean, (y,), {"axis": 1}),
        ("500 × 5", dh.huber_regression, (X, y), {}),
    ]:
        fit = partial(estimator, *data, **options)
        times = interleaved(fit, partial(dh.inference, fit(), *data, **options))
        table.row(name, *(f"{500 * t:.1f} µs" for t in times), f"{times[1] / times[0]:.1f}")


def calls():
    table = Table("one call", "first", "warm", first=44)
    for n in (500, 1_000_000):
        (X,), (y,) = regressions(1, n, 5)
        fit, cases = dh.huber_regression(X, y), {"": {}, ", 4 lags": {"lags": 4}}
        cases[", clusters of 10"] = {"cluster": np.arange(n) // 10}
        if n == 500:
            cases |= {", at 500 new rows": {"at": X}, ", bootstrap": {"method": "bootstrap"}}
        for name, options in cases.items():
            call = partial(dh.inference, fit, X, y, **options)
            first, warm = timed(call)[1], warm_time(call, 0.1)
            table.row(f"inference, {n:,} × 5{name}", duration(first), duration(warm))


def memory():
    """Each call is measured the second time, so that the compiler's own memory is left out."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4_000_000, 5)), rng.standard_t(3, 4_000_000)
    values, wide, few = y[:500_000], rng.normal(size=(200, 10_000)), y[:200]
    calls = {
        "inference, 4e6 × 5": partial(dh.inference, dh.huber_regression(X, y), X, y),
        "bootstrap of 500,000 values": partial(
            dh.inference, dh.huber_mean(values), values, method="bootstrap", n_boot=199
        ),
        "influence, 200 × 10,000 Lasso": partial(
            dh.influence, dh.huber_lasso(wide, few, 0.3), wide, few
        ),
    }
    table = Table("call", "input and result", "rise in peak memory", first=36)
    for name, call in calls.items():
        size = sum(array.nbytes for array in (*call.args[1:], *call()))
        table.row(name, f"{size / 2**20:.0f} MiB", f"{memory_rise(call) / 2**20:.0f} MiB")


def memory_rise(call):
    """It needs Linux and glibc, to hand freed memory back and to reset the process's peak."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    call()
    return peak_memory() - before


if __name__ == "__main__":
    for study in sys.argv[1:] or ["batches", "calls", "memory"]:
        globals()[study]()
