import gc
import os
import socket
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats
from scipy.special import digamma

import dahuber_jax as dh
from dahuber_jax import __main__ as job
from dahuber_jax._runtime import programs

from .helpers import ROOT, assert_close, compilations, data, run_python


def replicate(key, df=3.0):
    x = dh.distributions.student_t(key, (20,), df)
    return {"fit": dh.huber_mean(x), "first": x[0], "key": key}


def test_replication_i_depends_on_the_key_and_i_alone():
    key = jax.random.key(1)
    whole = dh.simulate(replicate, key, 7001)
    expected = replicate(jax.random.fold_in(key, 7000))
    assert_close(whole["fit"].mean[-1], expected["fit"].mean)
    assert whole["key"][-1] == expected["key"]
    tail = dh.simulate(replicate, key, 3000, start=4001)
    assert np.array_equal(tail["fit"].mean, whole["fit"].mean[4001:])
    small = dh.simulate(replicate, key, 50, chunk_size=7)
    assert_close(small["fit"].mean, whole["fit"].mean[:50], 1e-4)

    first = next(dh.simulate_chunks(replicate, key, 7001))
    rest = dh.simulate_chunks(replicate, key, 7001 - first.stop, start=first.stop)
    pieces = [chunk.results["first"] for chunk in (first, *rest)]
    assert len(pieces) > 1
    assert np.array_equal(np.concatenate(pieces), whole["first"])


def draw(key, point):
    return point["shift"] + dh.distributions.student_t(key, (), point["df"])


def test_a_grid_compiles_once_and_shows_progress(capsys):
    key = jax.random.key(0)
    results = dh.simulate(
        draw, key, 10, grid={"df": [3.0, 3.0], "shift": [0.0, 5.0]}, progress="sweep"
    )
    assert_close(results[1] - results[0], 5)
    assert "sweep" in capsys.readouterr().err
    with compilations() as seen:
        assert dh.simulate(
            draw, key, 99, grid={"df": [2.0, 4.0, 9.0], "shift": np.zeros(3)}
        ).shape == (3, 99)
    assert not seen


def test_under_grad(x64):
    def risk(df):
        return dh.simulate(
            lambda key: replicate(key, df)["fit"].mean ** 2, jax.random.key(0), 30, chunk_size=8
        ).mean()

    assert_close(jax.grad(risk)(3.0), (risk(3 + 1e-4) - risk(3 - 1e-4)) / 2e-4, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_reps": 0}, "n_reps"),
        ({"start": -1}, "start"),
        ({"key": 0}, "key"),
        ({"grid": ([1], [1, 2])}, "grid"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        dh.simulate(**{"replicate": replicate, "key": jax.random.key(0), "n_reps": 5} | changes)


def skewed_t_cdf(df, skew, power):
    x = np.sinh(np.linspace(-12, 12, 200_001))
    density = (1 + np.abs(x / (1 + skew * np.sign(x))) ** power / df) ** (-(df + 1) / power)
    mass = scipy.integrate.cumulative_trapezoid(density, x, initial=0)
    mean = scipy.integrate.trapezoid(x * density, x) / mass[-1]
    return lambda values: np.interp(values + mean, x, mass / mass[-1])


@pytest.mark.parametrize(
    ("name", "parameters", "cdf"),
    [
        ("normal", (2.0,), scipy.stats.norm(0, 2).cdf),
        ("student_t", (1.0,), scipy.stats.t(1).cdf),
        ("student_t", (2.5,), scipy.stats.t(2.5).cdf),
        ("student_t", (np.inf,), scipy.stats.norm.cdf),
        ("lognormal", (1.5,), scipy.stats.lognorm(1.5, loc=-np.exp(1.125)).cdf),
        ("pareto", (2.0,), scipy.stats.pareto(2, loc=-2).cdf),
        ("skewed_t", (5.0, 0.75), skewed_t_cdf(5, 0.75, 2)),
        ("skewed_t", (4.0, -0.3, 1.5), skewed_t_cdf(4, -0.3, 1.5)),
    ],
)
@pytest.mark.parametrize("wide", [False, True])
def test_draws_follow_their_distribution(name, parameters, cdf, wide):
    sampler = getattr(dh.distributions, name)
    with jax.enable_x64(wide):
        draws = np.asarray(
            jax.jit(lambda key: sampler(key, (100_000,), *parameters))(jax.random.key(0))
        )
    assert draws.dtype == (np.float64 if wide else np.float32)
    assert scipy.stats.kstest(draws, cdf).pvalue > 1e-3


@pytest.mark.parametrize(("df", "power"), [(1.5, 8.0), (30.0, 0.7)])
def test_skewed_t_at_small_and_large_gamma_concentrations(df, power):
    def size(df, power):
        draws = dh.distributions.skewed_t(jax.random.key(0), 50_000, df, 0.0, power)
        return jnp.log(abs(draws)).mean(), draws

    def exact(df, power):
        return (np.log(df) + digamma(1 / power) - digamma(df / power)) / power

    gradient, draws = jax.jit(jax.grad(size, (0, 1), has_aux=True))(df, power)
    law = scipy.stats.betaprime(1 / power, df / power)
    assert scipy.stats.kstest(abs(np.float64(draws)) ** power / df, law.cdf).pvalue > 1e-3
    differences = [exact(df + 1e-6, power), exact(df, power + 1e-6)] - exact(df, power)
    np.testing.assert_allclose(gradient, differences / 1e-6, rtol=0.05, atol=1e-3)


LAGS = abs(np.subtract.outer(np.arange(4), np.arange(4)))


@pytest.mark.parametrize(
    ("name", "parameters", "scale", "law"),
    [
        ("ar1", (-0.6,), (-0.6) ** LAGS, scipy.stats.chi2(4)),
        ("equicorrelated", (-0.2,), np.where(LAGS, -0.2, 1), scipy.stats.chi2(4)),
        ("multivariate_t", (3.0, 2 * 0.5**LAGS), 2 * 0.5**LAGS, scipy.stats.f(4, 3, scale=4)),
        ("multivariate_t", (np.inf,), np.eye(4), scipy.stats.chi2(4)),
    ],
)
@pytest.mark.parametrize("wide", [False, True])
def test_designs_follow_their_distribution(name, parameters, scale, law, wide):
    sampler = getattr(dh.distributions, name)
    with jax.enable_x64(wide):
        X = np.asarray(jax.jit(lambda k: sampler(k, (50_000, 4), *parameters))(jax.random.key(0)))
    assert X.dtype == (np.float64 if wide else np.float32)
    white = np.linalg.solve(np.linalg.cholesky(scale), X.T)
    squares = np.sum(white**2, axis=0)
    assert scipy.stats.kstest(squares, law.cdf).pvalue > 1e-3
    assert_close(np.cov(white / np.sqrt(squares / 4)), np.eye(4), 0.02)


def test_parameters_out_of_range():
    with pytest.raises(ValueError, match="`rho`"):
        dh.distributions.equicorrelated(jax.random.key(0), (3, 3), -0.6)
    with pytest.raises(ValueError, match="positive definite"):
        dh.distributions.multivariate_t(jax.random.key(0), (3, 2), 3, [[1, 2], [2, 1]])
    with pytest.raises(ValueError, match="`alpha`"):
        dh.distributions.pareto(jax.random.key(0), 3, 1.0)
    assert jnp.isnan(jax.jit(lambda a: dh.distributions.pareto(jax.random.key(0), 3, a))(1.0)).all()


def test_monte_carlo_errors_match_the_spread_between_studies(rng):
    estimates = 1.2 + rng.normal(size=(400, 1000))
    estimates[:, 0] = np.nan
    table = pd.DataFrame(dh.summarize_errors({"noisy": estimates}, 1.0, axis=1, quantiles=[0.9]))
    assert (table.n_failed == 1).all()
    assert_close(table[["bias", "rmse"]].mean(), [0.2, np.sqrt(1.04)], 0.01)
    for name in ("bias", "mean_error", "rmse", "q90"):
        assert table[f"{name}_se"].mean() == pytest.approx(table[name].std(), rel=0.15)


@pytest.mark.parametrize("bias", [0.0, 0.1, 0.5])
def test_the_bias_of_a_vector(rng, bias):
    estimates = bias / 4 + rng.normal(size=(200, 500, 16))
    table = pd.DataFrame(dh.summarize_errors(estimates, axis=1, quantiles=[]))
    assert np.mean(abs(table.bias - bias) < 2 * table.bias_se) > 0.93
    assert table.bias_se.mean() == pytest.approx(
        np.sqrt(np.mean((table.bias - bias) ** 2)), rel=0.3
    )


def test_summaries_of_intervals_selections_and_nested_results():
    X, y = data(batch=(40,))
    interval = dh.inference(dh.huber_regression(X, y), X, y)
    lasso = dh.huber_lasso(X, y, 0.9)
    results = {"a": {"interval": interval, "lasso": lasso}, "b": {"interval": lasso.coef}}
    truths = {"a": {"interval": [2, -1], "lasso": [2, 0]}, "b": [2, 0]}
    first, second, third = dh.summarize_errors(results, truths)
    assert [row["estimator"] for row in (first, third)] == ["a/interval", "b/interval"]
    lower, upper = interval.lower[:, 1:], interval.upper[:, 1:]
    assert first["n_reps"] == 40
    assert_close(first["coverage"], np.mean((lower < [[2, -1]]) & (upper > [[2, -1]])))
    assert_close(first["length"], np.mean(upper - lower))
    assert_close(first["rejection"], np.mean(lower * upper > 0))
    chosen = lasso.coef != 0
    assert 0 < second["fdr"] < 0.5
    assert_close(second["fdr"], np.mean(chosen[:, 1] / np.maximum(chosen.sum(axis=1), 1)))
    assert_close(second["tpr"], chosen[:, 0].mean())
    assert second["rmse"] == third["rmse"]
    with pytest.raises(ValueError, match="tuple"):
        dh.summarize_errors((lower, upper))


def test_masked_and_failed_replications_are_left_out():
    (row,) = dh.summarize_errors(np.ma.masked_greater([1.0, 3.0, 1e6], 10))
    assert (row["bias"], row["n_failed"]) == (2, 1)
    (empty,) = dh.summarize_errors([np.nan, np.inf])
    assert empty.keys() == row.keys()
    assert np.isnan(empty["rmse"])


def test_a_changed_global_gives_the_new_study():
    settings = {}

    def total(key):
        shifted = jax.jit(lambda x: x + settings["shift"].astype(np.float32))
        return shifted(jnp.full(settings["n"], settings["value"]).sum()).sum()

    for n, value, shift in [(3, 1.0, 0), (4, 1.0, 0), (4, 2.0, 0), (4, 2.0, 1)]:
        settings |= {"n": n, "value": value, "shift": np.full(2, shift)}
        assert dh.simulate(total, jax.random.key(0), 2)[0] == 2 * (n * value + shift)


def test_equal_programs_compile_once_and_few_are_kept(monkeypatch):
    def live():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    def run(value):
        return dh.simulate(lambda key: jnp.float32(value), jax.random.key(0), 1, chunk_size=1)

    run(0)
    with compilations() as seen:
        run(0)
    assert not seen
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(programs._programs, "owners", [])
    before = live()
    for value in range(1, 13):
        assert run(value).item() == value
    assert live() <= before + 4


def test_lapack_does_not_deadlock():
    script = """
import jax, jax.numpy as jnp, numpy as np, dahuber_jax as dh
def replicate(key):
    X = dh.distributions.normal(key, (500, 5))
    y, G, R = X.sum(axis=1), X.T @ X, jnp.linalg.qr(X)[1]
    many = jnp.linalg.eigvalsh(jnp.stack([G] * 8))
    return jnp.stack([
        jnp.linalg.lstsq(X, y)[0], jnp.linalg.solve(G, X.T @ y), jnp.diag(jnp.linalg.inv(G) @ G),
        jnp.diag(R.T @ R) / jnp.diag(G), jnp.linalg.eigvalsh(G) / many[-1],
    ])
assert np.allclose(dh.simulate(replicate, jax.random.key(0), 4000), 1, atol=1e-4)
traced = jax.jit(lambda key: dh.simulate(replicate, key, 4000))
assert np.allclose(traced(jax.random.key(0)), 1, atol=1e-4)
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_the_gradient_in_df_where_a_uniform_rounds_to_one():
    def size(df):
        return jnp.abs(dh.distributions.student_t(jax.random.key(14), 10**6, df)).mean()

    exact = (scipy.stats.t(5.01).expect(abs) - scipy.stats.t(4.99).expect(abs)) / 0.02
    assert jax.jit(jax.grad(size))(5.0) == pytest.approx(exact, rel=0.02)


def test_several_devices():
    result = run_python("-m", "tests.scripts", "devices", env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("fate", ["lives", "dies"])
@pytest.mark.exhaustive
def test_two_processes(fate):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [
        [sys.executable, "-m", "tests.scripts", "host", address, str(rank), fate] for rank in (0, 1)
    ]
    options = {"cwd": ROOT, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "text": True}
    hosts = [
        subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        for c in commands
    ]
    try:
        outputs = [host.communicate(timeout=180)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert "first chunk" in outputs[0], outputs
    assert [host.returncode == 0 for host in hosts] == [fate == "lives"] * 2, outputs


@pytest.mark.exhaustive
def test_the_main_jobs_lassos_are_the_plain_and_the_default_one():
    X, y = data()
    plain, ours = job._sections(job._parse(["--lasso-n=100", "--lasso-d=2"]))[2].estimators.values()
    assert_close(plain(X, y).coef, dh.huber_lasso(X, y, tau=np.inf).coef)
    assert_close(ours(X, y).coef, dh.huber_lasso(X, y).coef)


@pytest.mark.exhaustive
def test_the_main_job_prints_its_table():
    sizes = [
        "--mean-reps=200",
        "--regression-reps=20",
        "--regression-n=50",
        "--lasso-reps=4",
        "--lasso-n=30",
        "--lasso-d=10",
    ]
    result = run_python("-m", "dahuber_jax", *sizes)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.count("±") == 4]
    assert len(rows) == 7
    assert all(row[-2] == "0" for row in rows)
    assert float(rows[0][2]) == pytest.approx(0.1, rel=0.2)  # The mean of 100 standard normals.
