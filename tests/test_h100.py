"""The structure of the programs that an H100 would run. `pytest -m h100` needs no GPU."""

import re

import jax
import pytest

import dahuber_jax as dh

pytestmark = pytest.mark.h100


@pytest.fixture(scope="module")
def h100():
    from benchmarks import h100_programs  # It keeps JAX on the CPU, which other tests must not.

    return h100_programs


def everything(X, y):
    fit = dh.huber_regression(X, y, method="two_step")
    gradient = jax.grad(lambda y: dh.huber_regression(X, y).coef.sum())(y)
    return dh.inference(fit, X, y).lower, fit.predict(X), gradient


def means(y):
    return dh.huber_mean(y, axis=-1).mean


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (everything, [(1000, 500, 40), (1000, 500)]),
        (lambda X, y: dh.huber_lasso(X, y).coef, [(64, 100, 150), (64, 100)]),
        (lambda X: dh.huber_cov(X).cov, [(64, 100, 40)]),
    ],
    ids=["regression", "lasso", "covariance"],
)
def test_one_gpu(h100, function, shapes):
    with h100.as_on_gpus():
        lowered = jax.jit(function).lower(*h100.placed(shapes))
    products = re.findall(r"stablehlo\.dot_general.*", lowered.as_text())
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)

    text = lowered.compile().as_text()
    assert "xla_cpu_small_call" not in text
    assert not re.search(r" (outfeed|infeed|send|recv)\(|callback|MoveToHost", text)
    # Of cuSOLVER's routines, jaxlib batches these two at any size.
    routines = set(re.findall(r'custom_call_target="(?:cu)?solver_(\w+?)(?:_ffi)?"', text))
    assert routines <= {"potrf", "syevd"}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (means, [(80_000_000, 100)]),
        (
            jax.vmap(lambda X, y: dh.huber_regression(X, y).coef),
            [(4_000_000, 500, 5), (4_000_000, 500)],
        ),
    ],
    ids=["means", "vmap of regressions"],
)
def test_eight_gpus_exchange_nothing(h100, function, shapes):
    assert not h100.exchanges(h100.compiled(function, shapes, gpus=8).as_text())


def test_eight_gpus_gather_nothing_for_a_gradient(h100):
    program = h100.compiled(jax.grad(lambda y: means(y).sum()), [(8_000_000, 100)], gpus=8)
    # Devices may agree on whether to take a branch, which is one number.
    assert all(exchange.size <= 8 for exchange in h100.exchanges(program.as_text()))


def test_means_need_less_scratch_than_half_their_data(h100):
    program = h100.compiled(means, [(1_000_000, 100)])
    assert program.memory_analysis().temp_size_in_bytes <= 4 * 1_000_000 * 100 / 2
