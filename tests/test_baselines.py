import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

from dahuber_jax import baselines

from .helpers import assert_close, compilations


def median_of_means(x, n_blocks=None):
    blocks = np.array_split(x, min(len(x), n_blocks or max(1, int(np.ceil(np.log(len(x)))))))
    return np.median([block.mean() for block in blocks])


def trimmed_mean(x, trim=None):
    if trim is not None:
        return scipy.stats.trim_mean(x, trim)
    cut = int(np.log(len(x)))
    return np.sort(x)[cut : len(x) - cut].mean()


def catoni_mean(x, sigma=None, z=None):
    if np.ptp(x) == 0:
        return x[0]
    n, z, variance = len(x), z or np.log(len(x)), sigma**2 if sigma else x.var(ddof=1)
    alpha = np.sqrt(2 * z / (n * variance * (1 + 2 * z / (n - 2 * z))))

    def equation(mean):
        u = alpha * (x - mean)
        return np.sum(np.sign(u) * np.log1p(abs(u) + u * u / 2))

    return scipy.optimize.brentq(equation, x.min(), x.max(), maxiter=500)


CASES = [
    (median_of_means, {}),
    (median_of_means, {"n_blocks": 6}),
    (trimmed_mean, {}),
    (trimmed_mean, {"trim": 0.1}),
    (catoni_mean, {}),
    (catoni_mean, {"sigma": 0.5, "z": 0.4}),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].__name__}{list(case[1])}")
def pair(request):
    plain, options = request.param
    return [functools.partial(f, **options) for f in (getattr(baselines, plain.__name__), plain)]


def test_equal_to_the_definitions(pair, rng):
    ours, plain = pair
    x = rng.lognormal(0, 1.5, (40, 40))
    x[-1], x[-2, 3], x[-3] = 7, 1e15, x[-3].round()
    holes = np.where(rng.permuted(np.tri(40), axis=1), x, np.nan)  # Samples of 1 to 40.
    for given, policy in ((x, "propagate"), (holes, "omit")):
        run = functools.partial(ours, nan_policy=policy)
        expected = [plain(row[~np.isnan(row)]) for row in given]
        assert_close(run(given, axis=1), expected, 1e-9)
        assert_close(run(pd.DataFrame(given.T), axis=0), expected, 1e-9)
        assert_close(jax.jit(jax.vmap(run))(given), expected, 1e-4)


def test_precision_units_and_failures(pair, rng):
    ours, x = pair[0], np.float32(rng.standard_t(2, (3, 40)))
    expected = ours(x, axis=1)
    assert (type(expected), expected.dtype) == (np.ndarray, np.float32)
    assert type(ours(x[0].tolist())) is np.float64
    with compilations() as seen:
        assert isinstance(ours(jax.device_put(x), axis=1), jax.Array)
    assert not seen
    for unit in (1e-25, 1e20):
        scaled = {"sigma": 0.5 * unit} if "sigma" in ours.keywords else {}
        assert_close(ours(x * np.float32(unit), axis=1, **scaled) / unit, expected, 1e-4)
    x[0, 0], x[1, 0] = np.nan, np.inf
    np.testing.assert_allclose(ours(x, axis=1), [np.nan, np.nan, expected[2]], rtol=1e-6)


def test_gradients(pair, rng, x64):
    ours, (x, direction) = pair[0], rng.standard_t(2, (2, 40))
    difference = (ours(x + 1e-6 * direction) - ours(x - 1e-6 * direction)) / 2e-6
    assert_close(jax.jit(jax.grad(ours))(x) @ direction, difference)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("median_of_means", {"n_blocks": 0}),
        ("median_of_means", {"n_blocks": 5}),
        ("trimmed_mean", {"trim": 0.5}),
        ("catoni_mean", {"sigma": 0}),
        ("catoni_mean", {"z": 2}),
    ],
)
def test_bad_options(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        getattr(baselines, name)([1, 2, 3, 4], **option)
