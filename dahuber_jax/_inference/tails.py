"""What a level changes in the rows' terms: a shortfall's residuals, and a quantile's density.

A shortfall needs no term for its first step, since an error in the quantile moves the second step
only to second order: X. He, K. M. Tan and W.-X. Zhou, JRSS B 85 (2023).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._model.problem import PerRow, Scalar
from .._model.tails import band_rows, excesses
from .._numerics.factorizations import inverse_cholesky
from .._numerics.rows import dot, total
from .._runtime.precision import namespace

Design = Float[Array, "p n"]

_TIE = 64  # A residual within this many units in the last place of the fitted values is a tie.
_WIDER = 1.5  # Rows beyond the fit's band, over its z. That is about Hall and Sheather's window.
_PEERS = 4  # A row of leverage 1/m has a window that should hold this many of m such rows.


class Tail(NamedTuple):
    """A fit's level; and for a shortfall, its quantile less itself, at the centre and in slopes."""

    level: Scalar
    gap: Scalar | None = None
    gap_coef: Float[Array, " d"] | None = None

    def excess_residuals(self, r: PerRow, columns: Float[Array, "d n"], sign: int) -> PerRow:
        """Those of a shortfall's second step, from y less the fitted shortfall."""
        assert self.gap is not None and self.gap_coef is not None
        gap = self.gap + dot(self.gap_coef, columns)
        return gap + excesses(r - gap, self.level, sign)


class Window(NamedTuple):
    """The kernel estimate of the density at a quantile, as in Powell's sandwich.

    The fit's own band is too narrow for it, and is 0 on ties.

    Attributes:
        band: the fit's τ, or the rounding of its ties.
        within_band: the mass of the rows there.
        share: the kernel's mean over the rows.
        whitening: takes a row of the design to a vector whose squared length is how many times
            `width` that row needs. A rare category would else have no row in the window.
    """

    band: Scalar
    within_band: Scalar
    width: Scalar
    share: Scalar
    whitening: Float[Array, "p p"]

    @staticmethod
    def of(
        design: Design,
        r: PerRow,
        mass: PerRow,
        sizes: PerRow,
        tau: Scalar,
        level: Scalar,
        eps: float,
    ) -> "Window":
        """`sizes` bound the terms of each fitted value, whose precision is `eps`."""
        xp, n, p = namespace(r), total(mass), len(design)
        order = xp.argsort(abs(r))
        distances = abs(r)[order]
        # The solver worked about a value of y, so a typical residual's rounding counts too.
        typical = distances[xp.argmax(xp.cumsum(mass[order]) >= n / 2)]
        band = xp.where(tau > 0, tau, _TIE * eps * (total(sizes, mass / n) + typical))
        beyond = xp.cumsum(xp.where(distances > band, mass[order], 0))
        wanted = xp.minimum(_WIDER * band_rows(n, level, xp.asarray(p, n.dtype)), beyond[-1] / 2)
        width = xp.maximum(distances[xp.argmax(beyond >= wanted)], band)
        width = xp.maximum(width, np.finfo(r.dtype).tiny ** 0.5 * (width == 0).astype(r.dtype))

        largest = abs(design).max(axis=1)
        inverse = 1 / xp.where(largest > 0, largest, 1)
        scaled = design * inverse[:, None]
        gram = dot(scaled * mass[None, :], scaled.T)
        ridge = np.finfo(r.dtype).eps ** 0.5 * (xp.diagonal(gram) + 1)  # Columns may be dependent.
        share = total(xp.maximum(1 - abs(r) / width, 0), mass) / n
        root = inverse_cholesky(gram + xp.diag(ridge))
        return Window(
            band, n - beyond[-1], width, share, root * inverse[None, :] * xp.sqrt(_PEERS / share)
        )

    def scores(self, r: PerRow, tau: Scalar, level: Scalar) -> PerRow:
        """The check loss's, in the units of `densities`. A tie counts as half on each side."""
        xp = namespace(r)
        u = xp.clip(r / xp.where(tau > 0, tau, 1), -1, 1)
        u = xp.where(tau > 0, u, xp.where(abs(r) > self.band, xp.sign(r), 0))
        return self.width * (u * (1 - abs(u) / 2) + (level - 0.5))

    def densities(self, r: PerRow, design: Design) -> PerRow:
        """Each row's triangular kernel, times `width`."""
        xp, whitened = namespace(r), dot(self.whitening, design)
        stretch = xp.maximum(xp.sum(whitened * whitened, axis=0), 1)
        return xp.maximum(1 - abs(r) / self.width / stretch, 0) / stretch
