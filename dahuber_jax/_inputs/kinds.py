"""What the public functions accept."""

from typing import Protocol, TypeAlias

from narwhals.typing import IntoDataFrame, IntoSeries
from numpy.typing import ArrayLike


class Sparse(Protocol):
    def todense(self) -> ArrayLike: ...


Numbers: TypeAlias = ArrayLike | IntoSeries  # One number, or an array or a column of them.
Data: TypeAlias = Numbers | IntoDataFrame | Sparse
RowLabels: TypeAlias = ArrayLike | IntoSeries  # Text, dates, categories or numbers.
