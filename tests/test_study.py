import concurrent.futures
import os
import pickle
import signal
import socket
import threading

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import dahuber_jax as dh
from dahuber_jax import plots
from dahuber_jax._simulation import studies

from .helpers import assert_close, compilations, run_python

FACTORS = {"noise": ["normal", "pareto"], "shift": [0.0, 0.5]}


def replicate(key, noise, shift):
    x = shift + getattr(dh.distributions, noise)(key, 500)
    half = 1.96 * x.std(ddof=1) / len(x) ** 0.5
    plain = {"estimate": x.mean(), "lower": x.mean() - half, "upper": x.mean() + half}
    return {"plain": plain, "huber": dh.huber_mean(x), "key": key}


def run(n_reps=1000, replicate=replicate, seed=0, factors=FACTORS, **options):
    return dh.study(replicate, jax.random.key(seed), n_reps, factors, **options)


@pytest.fixture(scope="module")
def study():
    return run()


def assert_same_bits(actual, expected, n_reps=1000):
    for a, b in zip(*(jax.tree.leaves(s.results) for s in (actual, expected)), strict=True):
        assert len(a) == n_reps
        assert (a == b[:n_reps]).all()


def test_each_cell_is_a_simulation_on_the_same_keys(study):
    assert study.cells[1] == {"noise": "normal", "shift": 0.5}
    cell = study.at(noise="pareto", shift=0.5)
    expected = dh.simulate(lambda key: replicate(key, "pareto", 0.5), jax.random.key(0), 1000)
    assert_close(cell["huber"].mean, expected["huber"].mean, 1e-4)
    assert (cell["key"] == expected["key"]).all()
    assert_close(cell["plain"]["estimate"] - study.results[2]["plain"]["estimate"], 0.5)
    with pytest.raises(ValueError, match="2 cells"):
        study.at(noise="pareto")


def test_the_summary_matches_theory(study):
    table = study.summary(lambda shift: shift)
    frame = table.to_frame()
    assert list(frame)[:5] == ["noise", "shift", "estimator", "n_reps", "n_failed"]
    assert frame.estimator.tolist() == ["plain", "huber"] * 4
    assert frame[frame.estimator == "huber"].coverage.isna().all()
    null, moved = (row for row in table[:4] if row["estimator"] == "plain")
    exact = {"bias": 0, "rmse": 500**-0.5, "coverage": 0.95, "length": 3.92 * 500**-0.5}
    for name, value in (exact | {"rejection": 0.05}).items():
        assert abs(null[name] - value) < 3.5 * null[f"{name}_se"]
    assert (moved["rejection"], moved["coverage"]) == (1, null["coverage"])
    assert null["coverage_se"] == pytest.approx((0.95 * 0.05 / 1000) ** 0.5, rel=0.2)
    assert "pareto" in str(table)
    assert b"dahuber_jax._" not in pickle.dumps((study, table))
    assert str(pickle.loads(pickle.dumps(study)).summary(lambda **c: c["shift"])) == str(table)


def test_cells_share_their_programs(study, capsys):
    with compilations() as seen:
        run(10, factors={"noise": ["normal"], "shift": np.linspace(1, 2, 5)})
    assert not seen
    with compilations() as seen:
        run(10, factors={"noise": ["lognormal"], "shift": 0.0}, progress="one bar")
    assert len(seen) == 1  # The draws, and not the estimators.
    assert "one bar" in capsys.readouterr().err


def test_a_later_cell_compiles_while_one_runs(monkeypatch):
    monkeypatch.setattr("dahuber_jax._simulation.scheduling.core_count", lambda: 2)
    has_compiled, finish = threading.Event(), studies._finish

    def compile(self, replication, wanted):
        if replication.shapes[0].shape == (2,):
            has_compiled.set()

    def finish_later(*arguments):
        assert has_compiled.wait(60)
        finish(*arguments)

    monkeypatch.setattr(studies.ThisHost, "compile", compile)
    monkeypatch.setattr(studies, "_finish", finish_later)
    results = run(3, lambda key, n: jnp.ones(n), factors={"n": [1, 2]}).results
    assert [result.shape for result in results] == [(3, 1), (3, 2)]


def test_fixed_designs_late_draws_and_unnamed_results(x64):
    X = np.random.default_rng(0).normal(size=(20, 2))

    def fits(key, estimator):
        first, second = jax.random.split(key)
        slopes = jnp.linalg.lstsq(2 * jnp.asarray(X), dh.distributions.normal(first, 20))[0]
        return (slopes, jax.random.uniform(second) + slopes, 1.5) if estimator else slopes

    study = run(5, fits, factors={"estimator": ["", "three"]})
    expected = fits(jax.random.fold_in(jax.random.key(0), 4), "three")
    for actual, value in zip(study.results[1], expected, strict=True):
        assert actual.dtype == np.float64
        assert_close(actual[4], value, 1e-12)
    assert [row["estimator"] for row in study.summary()] == ["", "three/0", "three/1", "three/2"]


def test_a_cell_reads_an_array_as_it_was_then():
    effects = np.zeros(2, np.float32)

    def effect(key, size):
        effects[0] = size
        return effects + 0 * jax.random.uniform(key)

    assert [r[0, 0] for r in run(1, effect, factors={"size": [1, 2, 3]}).results] == [1, 2, 3]


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ([1, 2], "dict"),
        ({"n": []}, "one or more"),
        ({"n": [1, 1]}, "different"),
        ({"n": {1, 2}}, "order"),
        ({"noise": [np.sin]}, "Pass a name"),
        ({"length": [1]}, "no measure"),
    ],
)
def test_bad_factors(factors, message):
    with pytest.raises(ValueError, match=message):
        run(factors=factors)


def test_a_study_refuses_a_trace():
    with pytest.raises(ValueError, match="Use `simulate`"):
        jax.grad(lambda scale: run(2, lambda key: scale * jax.random.normal(key), factors={}))(1.0)


def test_a_checkpoint_is_extended_shortened_and_mended(study, tmp_path, monkeypatch):
    monkeypatch.setattr(studies, "_SAVE_SECONDS", 0)
    assert_same_bits(run(301, checkpoint=tmp_path), study, 301)
    assert_same_bits(run(checkpoint=tmp_path), study)
    damaged = sorted(tmp_path.glob("cell-1-*"))[1]
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert_same_bits(run(checkpoint=tmp_path), study)
    monkeypatch.delattr(studies.ThisHost, "blocks")  # Nothing is left to run.
    assert_same_bits(run(77, checkpoint=str(tmp_path)), study, 77)


def test_another_study_is_refused_and_leaves_the_folder_untouched(tmp_path):
    def contents():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}

    def in_last_cell(key, noise, shift):
        return replicate(key, noise, shift + 1e-3 * (shift > 0 and noise == "pareto"))

    run(10, checkpoint=tmp_path)
    before = contents()
    for changes, message in [
        ({"seed": 1}, "other `key`"),
        ({"factors": FACTORS | {"shift": [0.0]}}, "other `factors`"),
        ({"replicate": in_last_cell}, "another `replicate`"),
        ({"replicate": lambda key, **cell: replicate(key, **cell)["plain"]}, "another `replicate`"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(20, checkpoint=tmp_path, **changes)
        assert contents() == before
    manifest = tmp_path / "study.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="other `format`"):
        run(20, checkpoint=tmp_path)
    manifest.unlink()
    with pytest.raises(ValueError, match="holds other files"):
        run(20, checkpoint=tmp_path)


def killed_in_mid_write(folder):
    """Half of the second cell's second file reaches the disk."""
    synchronize, studies._SAVE_SECONDS = os.fsync, 0

    def die(descriptor):
        if any(name.startswith("cell-1") for name in os.listdir(folder)):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        synchronize(descriptor)

    os.fsync = die
    run(checkpoint=folder)


def test_a_killed_study_resumes_to_the_same_bits(study, tmp_path):
    script = (
        f"import tests.conftest, tests.test_study as t; t.killed_in_mid_write({str(tmp_path)!r})"
    )
    result = run_python("-c", script)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert len(list(tmp_path.glob("*.partial"))) == len(list(tmp_path.glob("cell-1-*"))) == 1
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cell-*")}
    assert_same_bits(run(checkpoint=tmp_path), study)
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())


def on_one_of_two_hosts(address, rank, folder):
    """Each host has two devices. The second has lost a file of its own checkpoint."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank)
    options = {"factors": {"noise": ["pareto"], "shift": [0.0, 0.5]}, "checkpoint": folder}
    run(301, **options)
    if rank == 1:
        os.remove(f"{folder}/cell-1-from-0-to-301.npz")
    with open(f"{folder}.pickle", "wb") as file:
        pickle.dump([cell["huber"].mean for cell in run(**options).results], file)


@pytest.mark.exhaustive
def test_two_hosts_resume_together(study, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def host(rank):
        call = f"on_one_of_two_hosts({address!r}, {rank}, {str(tmp_path / str(rank))!r})"
        script = f"from tests.test_study import *; {call}"
        return run_python("-c", script, env=os.environ | {"JAX_PLATFORMS": "cpu"})

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for rank, result in enumerate(pool.map(host, (0, 1))):
            assert result.returncode == 0, result.stderr
            means = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
            assert_close(means, [cell["huber"].mean for cell in study.results[2:]], 1e-4)
    assert len({np.load(p)["fingerprint"].item() for p in tmp_path.glob("*/cell-0-*")}) == 1


@pytest.mark.exhaustive
def test_four_devices():
    script = """
from tests.test_study import *
jax.config.update("jax_num_cpu_devices", 4)
(cell,) = run(3000, factors={"noise": "pareto", "shift": 0.0}).results
for i in range(0, 3000, 299):
    expected = replicate(jax.random.fold_in(jax.random.key(0), i), "pareto", 0.0)
    assert_close(cell["huber"].mean[i], expected["huber"].mean, 1e-4)
"""
    result = run_python("-c", script, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr


def test_plots(study):
    table = study.summary(lambda shift: shift)
    left, right = table.plot("rmse", "shift")
    assert (left.get_title(), right.get_title()) == ("normal", "pareto")
    expected = [row["rmse"] for row in table[4:] if row["estimator"] == "huber"]
    assert right.containers[1].lines[0].get_ydata().tolist() == expected
    rows = [row | {"noise": f"${row['noise']}^$"} for row in table]
    ax = plots.study_measure(rows, "coverage", "noise", ax=plt.subplots()[1])
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "shift = 0.0",
        "shift = 0.5",
    ]
    with pytest.raises(ValueError, match="measures are"):
        table.plot("tpr", "shift")
    plt.close("all")
