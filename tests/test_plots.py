import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import dahuber_jax as dh
from dahuber_jax import plots

from .helpers import assert_close, data


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_losses(ax):
    u, scores = plots.losses(part="score", ax=ax).lines[0].get_data()
    assert_close(scores, np.clip(u, -1, 1))
    assert len(labels(ax)) == 6


def test_residuals(ax):
    X, y = data()
    fit = dh.huber_regression(X, y)
    inside, clipped = (
        points.get_offsets()[:, 1] for points in plots.residuals(fit, X, y, ax=ax).collections
    )
    assert np.abs(inside).max() <= fit.tau < np.abs(clipped).min()
    assert len(inside) + len(clipped) == 100
    assert [line.get_ydata()[0] for line in ax.lines] == [-fit.tau, fit.tau]


def test_path_shows_names_as_typed(ax):
    X, y = data()
    path = dh.huber_lasso_path(pd.DataFrame(X, columns=["_id", r"$\oops$"]), y)
    assert_close(
        plots.lasso_path(path, ax=ax).lines[0].get_ydata(), path.coef[:, 0] * X[:, 0].std()
    )
    assert labels(ax) == ["_id", r"$\oops$"]


def test_cv_curve(ax):
    cv = dh.huber_lasso_cv(*data())
    curve, chosen = plots.cv_curve(cv, ax=ax).lines
    assert_close(curve.get_ydata(), cv.scores)
    assert chosen.get_xdata()[0] == cv.fit.penalty


def test_a_legend_covers_no_data_and_stays_in_the_figure():
    ax = plots.lasso_path(dh.huber_lasso_path(*data()))
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert ax.get_window_extent().x1 <= legend.x0 < legend.x1 <= ax.figure.bbox.x1
    plt.close(ax.figure)


def test_error_quantiles(ax):
    levels, errors = (
        plots.error_quantiles({"even": np.linspace(2, 3, 1001)}, 2, ax=ax).lines[0].get_data()
    )
    assert_close(errors, levels)
