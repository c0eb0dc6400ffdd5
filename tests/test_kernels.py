"""Small fits compile to single CPU kernels, whatever surrounds them, and read NumPy in place."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dahuber_jax as dh
from benchmarks import certificate
from dahuber_jax._model.problem import Settings
from dahuber_jax._runtime import chunks, jacobi, plans, staging
from dahuber_jax._runtime.policy import Policy
from dahuber_jax._runtime.tasks import Job
from dahuber_jax._solvers import catalog

from .helpers import ESTIMATORS, assert_close, assert_same_fit, data, design_of, values


def kernel_loops(function, *arguments):
    """How many loops the compiled program runs inside kernels, and how many in all."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    )
    marked = [
        line for line in text.splitlines() if "xla_cpu_small_call" in line and " call(" in line
    ]
    inside, waiting = set(), [re.search(r"to_apply=%([\w.-]+)", line)[1] for line in marked]
    while waiting:
        inside.add(name := waiting.pop())
        waiting += set(re.findall(r"%([\w.-]+)", bodies[name])) & bodies.keys() - inside
    return sum(bodies[name].count(" while(") for name in inside), text.count(" while(")


@pytest.mark.parametrize(
    ("task", "method"),
    [(catalog.MEAN, "one_step"), (catalog.REGRESSION, "two_step")],
    ids=["mean", "two_step"],
)
def test_every_loop_of_a_quick_solver_is_in_a_kernel(task, method):
    """If this fails on a new series of JAX, see how to admit it in docs/architecture.md."""
    X, y = data(n=5000, d=20)
    fields = {"y": y, "weights": y * y} | ({} if task is catalog.MEAN else {"X": X})
    job = Job(task, Settings(method=method), Policy.on_one_device("cpu"))
    inside, loops = kernel_loops(lambda fields: chunks.sweep(job, fields), fields)
    assert inside == loops > 0


def test_a_gradient_runs_in_a_kernel():
    X, y = data(batch=(3,))

    def total(y):
        return dh.huber_regression(X, y).coef.sum()

    assert kernel_loops(jax.grad(total), y)[0] > kernel_loops(total, y)[0]


@pytest.mark.parametrize("size", [1, 2, 7, 50])
def test_jacobi_rotations_find_graded_eigenvalues(rng, size):
    root = rng.normal(size=(size, size)) * np.logspace(0, -9, size)
    matrix = root @ root.T
    with jax.enable_x64(True):
        vectors, values = map(np.asarray, jax.jit(jacobi.eigh)(matrix))
    assert_close(values, np.linalg.eigvalsh(matrix), 1e-12)
    assert_close(vectors * values @ vectors.T, matrix, 1e-12)
    assert_close(vectors.T @ vectors, np.eye(size), 1e-12)


def test_a_large_design_is_certified_from_a_rough_basis(rng):
    X, noise = rng.normal(size=(20_000, 30)), rng.standard_t(2, 20_000)
    for design in (X + 1e9, X[:, :1] + 1e-3 * X, 1e-30 * X):
        y = X.sum(axis=1) + noise
        assert certificate.certified(dh.huber_regression(design, y), design, y).all()


def test_constant_and_unused_inputs():
    y = np.float32(data()[1])
    fit = jax.jit(lambda: dh.huber_mean(jnp.asarray(y), z=3.0, tau=jnp.float32(2), max_iter=50))()
    assert_same_fit(fit, dh.huber_mean(y, tau=2.0), 1e-4)


def test_a_loss_that_no_kernel_can_hold():
    def score(u):
        return jnp.sort(jnp.stack([u, jnp.ones_like(u), -jnp.ones_like(u)]), axis=0)[1]

    X, y = data()
    loss = dh.Loss(lambda u: dh.huber(u, 1.0), score, lambda u: jnp.abs(u) <= 1)
    assert_same_fit(dh.huber_regression(X, y, loss=loss), dh.huber_regression(X, y))


@pytest.mark.parametrize(("name", "n", "d"), [("mean", 2**15, 1), ("two_step", 4099, 24)])
def test_the_largest_kernels_hold_float32_accuracy(name, n, d):
    X, y = map(np.float32, data(n=n, d=d))
    weights = np.full(n, 0.7, np.float32)
    expected = ESTIMATORS[name](np.float64(X), np.float64(y), weights=np.float64(weights))
    assert_same_fit(ESTIMATORS[name](X, y, weights=weights), expected, 5e-4)


def test_fits_are_the_same_without_kernels(monkeypatch):
    X, y = data(batch=(20,))
    y[3, 0] = 1e15
    expected = ESTIMATORS["two_step"](X, y)
    monkeypatch.setattr(Policy, "on_one_device", lambda platform: Policy(platform, False))
    monkeypatch.setattr(plans, "_plan", plans._plan.__wrapped__)
    assert_same_fit(ESTIMATORS["two_step"](X, y), expected)


@pytest.mark.parametrize("offset", [0, 1, 7])
@pytest.mark.parametrize(("name", "n", "d"), [("mean", 101, 1), ("one_step", 61, 26)])
def test_a_batch_of_many_blocks_at_any_alignment(name, n, d, offset):
    def placed(array):
        flat = staging.aligned_empty((offset + array.size,), array.dtype)[offset:]
        flat[:] = array.ravel()
        flat.flags.writeable = False
        return flat.reshape(array.shape)

    X, y = data(batch=(900_000 // (n * d),), n=n, d=d)
    z = np.linspace(3, 9, len(y))
    fit = ESTIMATORS[name](placed(X), placed(y), z=placed(z))
    assert_close(fit.z, z)
    assert certificate.certified(fit, design_of(fit, X), y, z=z).all()
    assert_close(values(ESTIMATORS[name](X[::-1], y[::-1], z=z[::-1]))[::-1], values(fit), 1e-12)
