"""The rows of a study's summary."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]


class ErrorTable(list[Row]):
    """A list of dicts with the same keys: labels, `n_reps`, `n_failed` and then the measures.

    A measure that an estimator lacks is NaN. Printing the table shows the main measures.
    """

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        rows = list(rows)
        blank = dict.fromkeys((name for row in rows for name in row), np.nan)
        super().__init__(blank | row for row in rows)

    @property
    def labels(self) -> list[str]:
        """The columns that say which row is which: the factors and `estimator`."""
        names = list(self[0]) if self else ["n_reps"]
        return names[: names.index("n_reps")]

    def to_frame(self) -> "pandas.DataFrame":
        """The rows in pandas. `polars.DataFrame(table)` works too."""
        import pandas

        return pandas.DataFrame(list(self))

    def plot(self, measure: str, against: str, **options: Any) -> Any:
        """`dahuber_jax.plots.study_measure` of this table."""
        from ..plots import study_measure

        return study_measure(self, measure, against, **options)

    def __str__(self) -> str:
        if not self:
            return "[]"
        columns = [[name, *(str(row[name]) for row in self)] for name in (*self.labels, "n_failed")]
        for name in ("bias", "rmse", "coverage", "length", "rejection", "tpr", "fdr"):
            if name in self[0]:
                columns.append([name, *(_with_error(r[name], r[f"{name}_se"]) for r in self)])
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _with_error(value: float, error: float) -> str:
    """The value, to the second digit of its Monte Carlo error."""
    if not 0 < error < np.inf:
        return "" if np.isnan(value) else f"{value:.4g}"
    digits = 1 - int(np.floor(np.log10(error)))
    if not 0 <= digits <= 6:
        return f"{value:.3e} ± {error:.1e}"
    return f"{value:.{digits}f} ± {error:.{digits}f}"
