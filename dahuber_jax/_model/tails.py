"""What a level does to the equations of an expectile, a quantile and an expected shortfall."""

from .._numerics.rows import PerRow, Scalar
from .._runtime.precision import AnyArray, namespace
from .losses import smoothed_huber_1

# Its score runs from −½ to ½. Adding level − ½ gives the check loss's, under a triangular kernel.
CHECK_LOSS = smoothed_huber_1
# The `method` of each shortfall, and the sign of the residuals in its tail.
SHORTFALL_SIGNS = {"lower_shortfall": -1, "upper_shortfall": 1}

# At 1, slopes on heaped data were up to 0.6 standard errors from the exact ones; at ¼, a fit takes
# a third more steps.
_BAND = 0.5


def side_scales(r: AnyArray, level: AnyArray) -> AnyArray:
    """An expectile's 2|level − 1(r < 0)|, which is 1 at level ½."""
    return 2 * namespace(r, level).where(r < 0, 1 - level, level)


def tail_rows(n: AnyArray, level: AnyArray) -> AnyArray:
    """How many of n rows the level leaves on its shorter side."""
    return n * namespace(n, level).minimum(level, 1 - level)


def leaves_enough(n: AnyArray, level: AnyArray, p: int, method: str) -> AnyArray:
    """Whether the tail has a row more than p. If not, the fit is an envelope at any such level."""
    enough = tail_rows(n, level) >= 0.9995 * (p + 1)  # So 20 rows leave 2 at 0.9, after rounding.
    return enough | (level == 0.5) if method == "expectile" else enough


def band_rows(n: Scalar, level: Scalar, p: Scalar) -> Scalar:
    """The default z of a quantile, whose bandwidth τ solves Σ max(1 − r²/τ², 0) = z.

    The rate is that of He, Pan, Tan and Zhou's conquer, with n·level(1 − level) for n. Counting
    rows makes the band follow the density at the quantile, which in a tail is far from the MAD's.
    Any fit can put p rows in the band, so those are added.
    """
    xp = namespace(n, level, p)
    rows = xp.maximum(n * level * (1 - level), 0.5)
    wanted = _BAND * rows**0.6 * (p + xp.log(n)) ** 0.4
    # No band, however wide, need count more than twice the tail's rows. Uneven weights get there.
    return xp.minimum(p + xp.minimum(wanted, rows), 1.5 * tail_rows(n, level))


def tail_share(level: AnyArray, sign: int) -> AnyArray:
    return level if sign < 0 else 1 - level


def excesses(r: PerRow, level: Scalar, sign: int, tie: PerRow | Scalar | float = 0) -> PerRow:
    """From a quantile's residuals, a response whose mean is the shortfall less that quantile.

    Residuals up to `tie` count as 0.
    """
    return namespace(r, level).where(sign * r <= tie, 0, r) / tail_share(level, sign)
