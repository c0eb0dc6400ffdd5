"""Reading linear combinations of a fit's coefficients: as numbers, by name, or as new rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._inputs.arrays import for_reading, nan_filled
from .._inputs.frames import column_names, has_index, is_table, row_labels
from .._inputs.narrowing import offsets
from .._inputs.pairing import new_rows
from .._runtime.precision import AnyArray, is_traced, namespace
from .pairing import Pair, line_of
from .results import Labels


class Contrasts(NamedTuple):
    """They act on the level at the fit's centre, and then the slopes, so an offset costs no digits.

    Attributes:
        matrix: has the fit's batch axes.
    """

    matrix: Float[Array | np.ndarray, "*batch k p"]
    names: Labels

    @staticmethod
    def of(pair: Pair, given: Any) -> "Contrasts":
        """From rows that act on the fit's `estimates`, in any form that `inference` takes."""
        rows, names = _rows(pair, given)
        p = len(pair.names)
        if rows.ndim < 2 or rows.shape[-1] != p or not rows.shape[-2]:
            raise ValueError(
                f"`contrasts` must have rows of {p} entries, one for each of {_listed(pair.names)}"
                f", but its shape is {rows.shape}."
            )
        if not is_traced(rows) and not np.isfinite(np.asarray(rows)).all():
            raise ValueError("`contrasts` must be finite.")
        if pair.model.intercept:
            center = line_of(pair.fit).center
            xp = namespace(rows, center)
            rows = xp.asarray(rows, np.float64 if xp is np else center.dtype)
            rows = pair.for_each(rows, 2, "contrasts")
            slopes = rows[..., 1:] - rows[..., :1] * xp.asarray(center, rows.dtype)[..., None, :]
            rows = xp.concatenate([rows[..., :1], slopes], axis=-1)
        return Contrasts(pair.for_each(rows, 2, "contrasts"), names or _numbered(rows))

    @staticmethod
    def at(pair: Pair, X: Any) -> "Contrasts":
        """The fitted means at new rows."""
        if pair.is_mean:
            raise ValueError("`at` takes rows of predictors, which a mean does not have.")
        X = X if pair.formula is None else pair.formula.predictors(X)
        center = line_of(pair.fit).center
        rows, d = for_reading(new_rows(X, pair.fit.feature_names)), center.shape[-1]  # type: ignore[union-attr]
        labels = row_labels(X) if is_table(X) or d == 1 else None
        if rows.ndim == 1:  # As in `predict`: one predictor, or else one row.
            rows = rows[:, None] if d == 1 else rows[None]
        if rows.ndim < 2 or rows.shape[-1] != d or not rows.shape[-2]:
            raise ValueError(
                f"`at` must have the fit's {d} columns, but its shape is {rows.shape}."
            )
        rows = offsets(pair.for_each(rows, 2, "at"), center)
        if pair.model.intercept:
            xp = namespace(rows)
            rows = xp.concatenate([xp.ones_like(rows[..., :1]), rows], axis=-1)
        is_labelled = labels is not None and len(labels) == rows.shape[-2]
        return Contrasts(rows, tuple(labels) if is_labelled else _numbered(rows))  # type: ignore[arg-type]

    def padded(self) -> Float[Array | np.ndarray, "*batch more p"]:
        """With rows of zeros up to a power of two, so that any number shares a few programs."""
        count = len(self.names)
        widths = [(0, 0)] * self.matrix.ndim
        widths[-2] = (0, max(4, 1 << (count - 1).bit_length()) - count)
        return namespace(self.matrix).pad(self.matrix, widths)


def _numbered(rows: AnyArray) -> Labels:
    return tuple(range(rows.shape[-2]))


def _listed(names: Labels) -> str:
    return ", ".join(map(repr, names[:8])) + ", …" * (len(names) > 8)


def _rows(pair: Pair, given: Any) -> tuple[AnyArray, Labels | None]:
    """The contrasts as numbers, and their names if they have any."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple) and given and all(isinstance(v, str) for v in given):
        # A formula's term, such as a category, stands for each of its columns.
        terms = {} if pair.formula is None else pair.formula.columns_of_terms
        given = {name: {name: 1} for item in given for name in terms.get(item, [item])}
    elif has_index(given) and not is_table(given):
        given = {given.name or 0: given.to_dict()}

    if isinstance(given, Mapping):
        if not all(isinstance(row, Mapping) or np.ndim(row) for row in given.values()):
            given = {0: given}
        rows = [
            _by_name(pair, tuple(row), np.array([list(row.values())], float))[0]
            if isinstance(row, Mapping)
            else row
            for row in given.values()
        ]
        return for_reading(nan_filled(rows, "contrasts")), tuple(given)
    values = for_reading(nan_filled(given, "contrasts"))
    if not is_table(given):
        return values[None] if values.ndim == 1 else values, None
    labels = row_labels(given)
    return _by_name(pair, column_names(given), values), None if labels is None else tuple(labels)


def _by_name(pair: Pair, names: Any, values: np.ndarray) -> np.ndarray:
    """Rows whose entries have these names. The other coefficients get 0."""
    known = pair.names
    rows = np.zeros((len(values), len(known)))
    for name, column in zip(names, values.T, strict=True):
        if known.count(name) != 1:
            raise ValueError(
                f"`contrasts` names {name!r}, which is not one coefficient of the fit. Those are "
                f"{_listed(known)}."
            )
        rows[:, known.index(name)] += column
    return rows
