"""Any size is cheap, programs are bounded, and nothing hangs."""

import gc
import os
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dahuber_jax as dh
from benchmarks import certificate
from dahuber_jax._runtime import policy, programs
from dahuber_jax._runtime.ladder import rung
from dahuber_jax._runtime.pool import in_threads

from .helpers import ESTIMATORS, assert_close, compilations, data, design_of, run_python

ON_CPU = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}}


@given(st.integers(1, 10**7), st.integers(1, 1000), st.integers(1, 10**5))
def test_filler_is_free_or_at_most_an_eighth(n, width, batch):
    filler = rung(n, width, batch) - n
    assert filler >= 0
    assert filler * width * batch <= 2**15 or filler <= max(n / 8, 7)


@pytest.mark.parametrize("name", ["mean", "two_step", "lasso"])
def test_sizes_share_a_program_and_filler_counts_nowhere(name):
    X, y = data(n=128)
    with compilations() as seen:
        for n in range(40, 129, 11):
            fit = ESTIMATORS[name](X[:n], y[:n])
            assert certificate.certified(fit, design_of(fit, X[:n]), y[:n]).all()
    assert len(seen) <= 2  # The quick solver, and perhaps the safe one.


def test_losses_share_a_program():
    r = data(n=128)[1]
    with compilations() as seen:
        for n in range(1, 129, 9):
            assert_close(dh.huber.score(r[:n], 1.5), np.clip(r[:n], -1.5, 1.5))
    assert len(seen) <= 1


def test_a_neighbour_is_never_read_as_filler():
    x = data(batch=(3000,), n=97)[1]
    expected = dh.huber_mean(x, axis=1).mean
    x[1::2, 0] = np.nan
    with pytest.warns(dh.FitWarning, match="1500 of 3000"):
        assert np.array_equal(dh.huber_mean(x, axis=1).mean[::2], expected[::2])


def test_live_programs_are_bounded(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(programs._programs, "owners", [])
    doubled, client = programs.program(lambda _, x: 2 * x), jax.devices()[0].client
    gc.collect()
    before = len(client.live_executables())
    for n in range(1, 20):
        assert_close(doubled(None, np.ones(n)), 2)
    gc.collect()
    assert len(client.live_executables()) <= before + 4


def test_the_pool_keeps_order_and_stops_at_an_error():
    assert list(in_threads(lambda i: i * i, range(100), 3)) == [i * i for i in range(100)]
    started, threads = [], threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(in_threads(lambda i: started.append(i) or 1 / (i - 2), range(1000), 3))
    assert len(started) < 20
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert policy._cpu_quota(tmp_path) == quota


def test_omp_num_threads_limits_the_threads(monkeypatch):
    x = data(batch=(3000,), n=97)[1]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(threading, "Thread", None)
    assert dh.huber_mean(x, axis=1).converged.all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_after_a_fork_and_at_exit():
    result = run_python("-m", "tests.scripts", "late_calls", **ON_CPU)
    fork, refusal, *late = result.stdout.splitlines()
    assert (fork, late) == ("fork", ["thread", "exit"]), result.stderr
    assert "spawn" in refusal


@pytest.mark.exhaustive
def test_meshes():
    result = run_python("-m", "tests.scripts", "meshes", **ON_CPU)
    assert result.returncode == 0, result.stderr
