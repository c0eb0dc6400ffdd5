import jax
import numpy as np
import pytest
import scipy.stats

from dahuber_jax._inference.skewness import hall_inverse, hall_transform
from dahuber_jax._inference.student import critical_value, two_sided_pvalue

DF = np.r_[1, 1.3, 2, 2.5, 4, 7.7, 20, 100, 1e4, 1e7, np.inf]


@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 0.999, 1 - 1e-9])
def test_critical_values_are_students(level):
    expected = scipy.stats.t.isf((1 - level) / 2, DF)
    np.testing.assert_allclose(critical_value(level)(DF), expected, 5e-6)
    traced = jax.jit(lambda critical, df: critical(df))(critical_value(level), DF)
    np.testing.assert_allclose(traced, expected, 1e-5)


def test_tails_keep_their_digits_in_float32():
    t, df = np.meshgrid(np.r_[0, np.geomspace(1e-8, 11, 40)], DF)
    expected = 2 * scipy.stats.t.sf(t, df)
    many = two_sided_pvalue(np.stack([t, -t, t]), np.stack([df] * 3))
    np.testing.assert_allclose(many[1], expected, 1e-12)
    expected[0] = 2 / np.pi * np.arctan2(1, t[0])  # SciPy's Cauchy tail has 8 digits near 0.
    np.testing.assert_allclose(two_sided_pvalue(-t, df), expected, 1e-12)
    np.testing.assert_allclose(jax.jit(two_sided_pvalue)(-t, df), expected, 2e-5)


def test_halls_transformation_is_inverted():
    t, skewness = np.meshgrid(np.linspace(-9, 9, 20), np.linspace(-1, 1, 11))
    np.testing.assert_allclose(hall_inverse(hall_transform(t, skewness), skewness), t, 1e-8)
