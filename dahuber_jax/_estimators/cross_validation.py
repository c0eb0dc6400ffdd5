"""Choosing the Lasso's penalty by cross-validation."""

import dataclasses
import inspect
from typing import Any

import jax

from .._inputs.arrays import for_reading, rearranged
from .._inputs.data import with_options
from .._inputs.folds import Folds, read_folds
from .._inputs.frames import column_names
from .._inputs.kinds import Data, Numbers
from .._inputs.narrowing import offsets
from .._inputs.options import check_choice
from .._model.problem import AXES, Problem, Settings, Status
from .._runtime.precision import is_traced, namespace
from .._runtime.tasks import Fields
from .dispatch import for_each_replication
from .held_out import FoldFits, held_out_scores
from .lasso import LassoFit, LassoPath, fit_path, huber_lasso_path, read_path
from .pieces import in_pieces
from .reporting import reported

_PIECE_VALUES = 2**23  # The folds' counts and slopes in one piece of a batch: 64 MB.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoCV:
    """A cross-validated Lasso.

    Attributes:
        fit: the fit to all rows at the chosen penalty.
        penalties: the falling grid, of shape (..., k).
        scores: the mean loss on held-out rows at each penalty.
        stderr: the standard error of each score, over the folds.
    """

    fit: LassoFit
    penalties: Any
    scores: Any
    stderr: Any

    @property
    def status(self) -> Any:
        return self.fit.status

    @property
    def converged(self) -> Any:
        return self.fit.converged

    @property
    def n_iter(self) -> Any:
        return self.fit.n_iter

    def predict(self, X: Data) -> Any:
        return self.fit.predict(X)


def _fit_folds(problem: Problem, settings: Settings, folds: Folds, grid: Any) -> FoldFits:
    """Each fold's path on this grid. The folds are one more batch axis."""
    grid = for_reading(grid)
    grid = namespace(grid).nan_to_num(grid)  # A failed data set fails alone.
    fields = {}
    for name, value in problem._replace(penalties=grid).fields().items():
        value, core = for_reading(value), len(AXES[name])
        is_shared = value.ndim == core
        fields[name] = value if is_shared else namespace(value).expand_dims(value, -1 - core)
    counts = folds.training
    if "counts" in fields:
        xp = namespace(counts, fields["counts"])
        factors = (xp.asarray(v, xp.result_type(float)) for v in (counts, fields["counts"]))
        counts = xp.multiply(*xp.broadcast_arrays(*factors))
    training = with_options(Problem(**fields | {"counts": counts}), z=fields.get("z"))
    fits = fit_path(training, settings)
    # Two steps are judged on their slopes, by the residuals that those were fitted to.
    worst = fits.status.max(axis=(-2, -1))
    return FoldFits(worst, fits.center[..., 0, :], fits.first_level, fits.coef)


def _held_out(problem: Problem, folds: Folds) -> Problem:
    def rows(name: str) -> Any:
        value, at = getattr(problem, name), (..., folds.held_out, slice(None))[: 2 + (name == "X")]
        if value is None or folds.held_out is None:
            return value
        return rearranged(lambda array: array[at], value)

    data = {name: rows(name) for name in ("y", "X", "counts", "weights")}
    return Problem(**data, cluster=folds.scored_by)


def _cross_validate(problem: Problem, settings: Settings, folds: Folds, rule: str) -> LassoCV:
    path: LassoPath = fit_path(problem, settings)
    fits, held_out = _fit_folds(problem, settings, folds, path.penalty), _held_out(problem, folds)
    if is_traced(fits.coef) and not is_traced(problem.X):
        # A trace may round X to float32, so any offset comes off first.
        origin = jax.lax.stop_gradient(fits.center[..., 0, :])
        held_out = held_out._replace(X=offsets(held_out.X, origin))
        fits = fits._replace(center=fits.center - origin[..., None, :])
    scores = for_each_replication(held_out_scores, (settings, rule), held_out, fits)
    fit = path.at(scores.chosen)
    xp = namespace(fit.status)
    status = xp.maximum(fit.status, xp.where(fits.status >= Status.MAX_ITER, fits.status, 0))
    fit = dataclasses.replace(fit, status=status)
    return LassoCV(fit, path.penalty, scores.mean, scores.stderr)


def huber_lasso_cv(
    X: Data,
    y: Data,
    penalties: Numbers | None = None,
    *,
    folds: Any = 5,
    rule: str = "min",
    seed: int = 0,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
    **options: Any,
) -> LassoCV:
    """The Lasso at the penalty that predicts held-out rows best, by a robust score.

    Each fold is standardised, and finds its τ, from its training rows alone.

    Args:
        X, y, penalties, weights, counts, nan_policy, options: as in `huber_lasso_path`.
        folds: a number of shuffled folds, a fold label for each row, or a list of (train, test)
            row indices such as a scikit-learn splitter gives. A repeated index counts again.
        rule: "min" takes the lowest score; "1se" takes the largest penalty whose score is within
            one standard error of it.
        seed: of the shuffle.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 50))
    >>> cv = dh.huber_lasso_cv(X, 5 * X[:, 7] + rng.standard_t(3, 100), rule="1se")
    >>> print(np.flatnonzero(cv.fit.coef))
    [7]
    """
    check_choice("rule", rule, ("min", "1se"))
    if unknown := options.keys() - inspect.signature(huber_lasso_path).parameters.keys():
        raise TypeError(f"huber_lasso_cv() got an unexpected keyword argument {min(unknown)!r}")
    problem, settings = read_path(
        X, y, penalties, weights=weights, counts=counts, nan_policy=nan_policy, **options
    )
    split = read_folds(folds, problem, seed, X, y)

    def on_piece(fields: Fields) -> LassoCV:
        own = Folds(fields["training"], split.held_out, fields["cluster"])
        piece = Problem.of({name: fields[name] for name in problem.fields()})
        return _cross_validate(piece, settings, own, rule)

    (n, d), n_folds = problem.size, split.training.shape[-2]
    result = in_pieces(
        on_piece,
        problem.fields() | {"training": split.training, "cluster": split.scored_by},
        AXES | {"training": "fn"},
        length=max(1, _PIECE_VALUES // (n_folds * (n + d * settings.grid_size))),
    )
    fit = dataclasses.replace(result.fit, feature_names=column_names(X))
    return dataclasses.replace(result, fit=reported(fit))
