import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dahuber_jax as dh
from benchmarks.certificate import weighted_median
from dahuber_jax._numerics.median import median

from .helpers import assert_close, silence

magnitudes = st.one_of(st.integers(-2, 2).map(float), st.floats(1e-100, 1e100), st.floats(-9, -1))
each_method = pytest.mark.parametrize("method", ["newton", "bisection"])


@given(arrays(float, 12, elements=magnitudes), st.floats(0.1, 11.9))
def test_both_methods_solve_the_equation(r, z):
    with silence():
        newton, bisection = (dh.solve_tau(r, z, method=m) for m in ("newton", "bisection"))
    if np.count_nonzero(r) <= z:
        assert newton == bisection == 0
        return
    for tau in (newton, bisection):
        assert np.sum(np.minimum(np.abs(r / tau), 1) ** 2) == pytest.approx(z, rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_methods_agree_to_rounding(rng, dtype):
    r = rng.standard_cauchy((200, 100)).astype(dtype)
    taus = [dh.solve_tau(r, axis=1, method=method) for method in ("newton", "bisection")]
    np.testing.assert_allclose(*taus, rtol=16 * np.finfo(dtype).eps)


@each_method
def test_exact_hit(method):
    assert_close(dh.solve_tau([-1, 1] * 50, method=method), 4.659906, 1e-6)


@each_method
@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_float32_range(rng, method, scale):
    r = rng.standard_t(2, 100)
    assert_close(dh.solve_tau(np.float32(r * scale), method=method) / scale, dh.solve_tau(r))


def test_truncated_mean_clips_at_its_tau(rng):
    x = rng.lognormal(0, 2, (200, 100))
    fit = dh.truncated_mean(x, axis=1)
    assert_close(np.minimum((x / fit.tau[:, None]) ** 2, 1).sum(1), np.log(100), 1e-12)
    assert_close(fit.mean, np.minimum(x, fit.tau[:, None]).mean(1), 1e-12)
    assert dh.truncated_mean([5]).mean == 5
    assert_close(jax.jit(jax.vmap(dh.solve_tau))(jnp.asarray(x)), fit.tau)


jit_median = jax.jit(median)


@given(
    arrays(float, 12, elements=magnitudes),
    arrays(float, 12, elements=st.sampled_from([0, 1, 1, 2, 5, 0.25, 0.75])),
    magnitudes,
)
def test_median_matches_a_sort(x, weights, guess):
    weights[0] += 2
    with jax.enable_x64(True):
        assert float(jit_median(x, None, guess, 1.0)) == pytest.approx(np.median(x))
        assert float(jit_median(x[1:], None, guess, 1.0)) == np.median(x[1:])
        expected = weighted_median(x, weights)
        assert float(jit_median(x, weights, guess, 1.0)) == pytest.approx(expected)
        whole = np.ceil(weights)
        assert float(jit_median(x, whole, guess, 1.0)) == pytest.approx(
            np.median(np.repeat(x, whole.astype(int)))
        )
