"""Hall's cubic transformation, which takes the skewness out of a t statistic.

P. Hall, "On the removal of skewness by transformation", JRSS B 54 (1992). With t = (estimate −
truth)/stderr, `skewness` is that of the estimate: Σ e³/(Σ e²)^(3/2), for its independent terms e.
For a mean that is the sample's skewness over √n. Both functions take NumPy or JAX arrays.
"""

from .._runtime.precision import namespace
from .student import Values

RESTORED = 5.0  # Intervals count a residual up to this many τ, so that a wild value stays bounded.


def hall_transform(t: Values, skewness: Values) -> Values:
    """A rising function of t, whose distribution is symmetric to order 1/√n."""
    bend = skewness * t / 3
    return t * (1 + bend * (1 + bend / 3)) + skewness / 6


def hall_inverse(x: Values, skewness: Values) -> Values:
    """The t that transforms to x. An interval's ends are estimate − stderr · this, at ±quantile."""
    shifted = x - skewness / 6
    root = namespace(x, skewness).cbrt(1 + skewness * shifted)
    return 3 * shifted / (1 + root * (1 + root))  # 3(root − 1)/skewness, without the 0/0.
