"""Checks of a fit against its estimating equations, in plain NumPy and with no library code.

Every function takes a batch: X is (B, n, d), y and w are (B, n). The rows' weights w are counts
unless `relative`, and then they sum to Kish's n.
"""

import statistics
from typing import NamedTuple

import numpy as np

ROOT2 = np.sqrt(2)
SCORES = {
    "huber": lambda u: np.clip(u, -1, 1),
    "pseudo_huber_1": lambda u: u / np.hypot(1, u),
    "pseudo_huber_2": np.tanh,
    "smoothed_huber_1": lambda u: (c := np.clip(u, -1, 1)) - np.sign(c) * c**2 / 2,
    "smoothed_huber_2": lambda u: (c := np.clip(u, -ROOT2, ROOT2)) - c**3 / 6,
}
# The share of the Lasso's slope that each penalty has at t = s|β|/(λf).
SLOPES = {
    "l1": np.ones_like,
    "scad": lambda t: np.clip((3.7 - t) / 2.7, 0, 1),
    "mcp": lambda t: np.maximum(1 - t / 3, 0),
}
MAD_TO_TAU = 1.345 / statistics.NormalDist().inv_cdf(0.75)
CONVERGED, RANK_DEFICIENT, ZERO_SCALE, MAX_ITER, NONFINITE = range(5)


def weighted_median(x, w):
    """The mean of the quantile function over the middle unit of weight."""
    order = np.argsort(x, axis=-1)
    x, w = np.take_along_axis(x, order, -1), np.take_along_axis(w, order, -1)
    upper = np.cumsum(w, axis=-1)
    half = upper[..., -1:] / 2
    share = np.clip(upper, half - 0.5, half + 0.5) - np.clip(upper - w, half - 0.5, half + 0.5)
    return np.sum(share * x, axis=-1)


def mad(r, w):
    return weighted_median(np.abs(r - weighted_median(r, w)[:, None]), w)


def _norm(values, w):
    return np.sqrt(np.sum(w * values**2, axis=-1))


def _standardized(X, w, intercept):
    """The columns at mean square 1, centred under an intercept; their scales; their deviations."""
    share = (w / w.sum(-1, keepdims=True))[..., None]
    row = np.take_along_axis(X, np.argmax(w, axis=-1)[:, None, None], 1)
    centered = X - row
    centered = centered - np.sum(share * centered, axis=1, keepdims=True)
    deviation = np.sqrt(np.sum(share * centered**2, axis=1))
    scale = deviation if intercept else np.sqrt(np.sum(share * X**2, axis=1))
    columns = (centered if intercept else X) / np.where(scale > 0, scale, np.inf)[:, None, :]
    ones = np.full((*X.shape[:2], 1), float(intercept))
    return np.concatenate([ones, columns], axis=-1), scale, deviation


def _basis(X, w, intercept, eps):
    """Q with QᵀWQ = I over the directions that stand clear of rounding; and their condition."""
    design, scale, _ = _standardized(X, w, intercept)
    offset = np.max(np.abs(X) * (w > 0)[..., None], axis=1) / np.where(scale > 0, scale, np.inf)
    blur = np.minimum(eps * np.max(offset, axis=-1, initial=1), max(1e-3, eps))
    _, singular, directions = np.linalg.svd(np.sqrt(w)[..., None] * design, full_matrices=False)
    kept = singular > 64 * blur[:, None] * singular[:, :1]
    singular = np.where(kept, singular, np.inf)
    Q = design @ (directions.transpose(0, 2, 1) / singular[:, None, :])
    return Q, np.nan_to_num(singular[:, 0] / singular.min(-1), nan=1)


class Errors(NamedTuple):
    """Relative errors of the two equations, and the rounding floor under each."""

    score: np.ndarray
    tau: np.ndarray
    score_floor: np.ndarray
    tau_floor: np.ndarray

    def within(self, tol):
        return (self.score <= np.maximum(tol, self.score_floor)) & (
            self.tau <= np.maximum(tol, self.tau_floor)
        )

    def largest(self):
        return max(self.score.max(), self.tau.max())


def residuals(X, y, intercept, coef, eps):
    """The residuals, from extended precision; and the rounding of each in precision `eps`."""
    wide = np.longdouble
    r = y.astype(wide) - intercept.astype(wide)[:, None]
    r = r - np.einsum("bnd,bd->bn", X.astype(wide), coef.astype(wide))
    terms = np.einsum("bnd,bd->bn", np.abs(X), np.abs(coef))
    terms = terms + np.median(terms, axis=-1, keepdims=True)  # The intercept is rounded from these.
    return r.astype(float), eps * (np.abs(y) + np.abs(intercept)[:, None] + terms)


def penalty_slopes(kind, penalty, factor, s, coef):
    """The slope of the penalty in each s|β|."""
    level = np.reshape(penalty, (-1, 1)) * factor
    return level * SLOPES[kind](s * np.abs(coef) / np.where(level > 0, level, np.inf))


def _triangular_cdf(u):
    u = np.clip(u, -1, 1)
    return np.where(u < 0, (1 + u) ** 2 / 2, 1 - (1 - u) ** 2 / 2)


def equation_errors(
    X, y, w, intercept, coef, tau, *, z=None, by_mad=False, score=SCORES["huber"],
    fit_intercept=True, penalty=None, penalty_factor=1.0, ridge=0.0, standardize=True,
    kind="l1", relative=False, eps=2.0**-52, expectile=None, quantile=None, added_noise=0.0,
):  # fmt: skip
    """How far a fit is from its equations. With neither `z` nor `by_mad`, τ is fixed.

    `expectile` or `quantile` is the level of such a fit.
    """
    r, noise = residuals(X, y, intercept, coef, eps)
    noise = noise + added_noise
    if expectile is not None:
        # Within rounding of 0, a residual may lie on either side.
        a, most = (
            2 * np.abs(expectile[:, None] - side) for side in (r < 0, expectile[:, None] < 0.5)
        )
        r, noise = a * r, np.where(np.abs(r) <= noise, most, a) * noise
    c = 1.0 * (w > 0) if relative else w
    r, noise = (w * r, w * noise) if relative else (r, noise)
    u, n = r / tau[:, None], w.sum(-1)
    psi = score(u) if quantile is None else quantile[:, None] - _triangular_cdf(-u)
    length = np.maximum(_norm(psi, c), 1e-300)
    blur = np.where(np.abs(r) <= 2 * tau[:, None] + 4 * noise, noise / tau[:, None], 0)
    floor = 4 * _norm(np.minimum(blur, 1), c) / length
    if penalty is None:
        Q, condition = _basis(X, w, fit_intercept, eps)
        score_error = np.linalg.norm(np.einsum("bnp,bn->bp", Q, c * psi), axis=-1) / length
        score_floor = floor + 4 * eps * condition
    else:
        design, scale, deviation = _standardized(X, w, fit_intercept)
        pull = np.einsum("bnp,bn->bp", design, c * psi) / n[:, None] * tau[:, None]
        s = deviation if standardize else np.ones_like(scale)
        per_unit = s / np.where(scale > 0, scale, np.inf)
        bound = penalty_slopes(kind, penalty, penalty_factor, s, coef) * per_unit
        pushed = pull[:, 1:] - ridge * s * coef * per_unit
        gaps = np.where(coef == 0, np.abs(pushed) - bound, np.abs(pushed - np.sign(coef) * bound))
        worst = np.maximum(gaps.max(-1), np.abs(pull[:, 0]))
        score_error, score_floor = worst / (tau * length / np.sqrt(n)), floor

    tau_error = np.zeros_like(score_error)
    if by_mad:
        tau_error = np.abs(MAD_TO_TAU * mad(r, w) / tau - 1)
        floor = np.maximum(floor, 8 * blur.max(-1))
    elif z is not None and quantile is not None:
        tau_error = np.abs((np.sum(c * np.maximum(1 - u**2, 0), axis=-1) + 1) / (z + 1) - 1)
        floor = np.maximum(floor, np.sum(c * np.minimum(blur, 1), axis=-1) / z / 2)
    elif z is not None:
        tau_error = np.abs(np.sum(c * np.minimum(np.abs(u), 1) ** 2, axis=-1) / z - 1)
        if np.any(added_noise):  # A shortfall's τ may lie below the rounding of y itself.
            floor = np.maximum(floor, np.sum(c * np.minimum(blur, 1) ** 2, axis=-1) / z / 4)
    return Errors(score_error, tau_error, score_floor, 4 * floor)


def zero_scale_holds(
    X, y, w, intercept, coef, *, z, by_mad, is_huber, fit_intercept, eps, quantile=None,
    added_noise=0.0,
):  # fmt: skip
    """Whether the fit minimises Σ|r| and leaves too few nonzero residuals for a positive τ.

    A quantile's must minimise the check loss, with z or more ties.
    """
    from scipy.optimize import linprog

    r, noise = residuals(X, y, intercept, coef, eps)
    n, noise = w.sum(-1), noise + added_noise
    lean = 0 * n[:, None] if quantile is None else 2 * quantile[:, None] - 1
    finest = np.min(np.where((y != 0) & (w > 0), np.abs(y), np.inf), axis=-1, keepdims=True)
    typical = np.sum(w * noise, axis=-1, keepdims=True) / n[:, None]
    blur = noise + typical + eps * np.nan_to_num(finest, posinf=0)
    blur = (
        64
        * blur
        * (1 if by_mad or quantile is not None else np.sqrt(np.maximum(n / z, 1))[:, None])
    )
    signs = np.where(np.abs(r) > blur, np.sign(r), 0)
    untied = np.sum(w * signs**2, axis=-1)
    holds = mad(r, w) <= blur.max(-1) if by_mad else untied <= z
    if quantile is not None:
        holds = n - untied >= z * (1 - 1e-3)

    # The fit is optimal if scores in [−1, 1] on the tied rows can balance the others' signs.
    Q = _basis(X, w, fit_intercept, eps)[0]
    tied = (np.sqrt(w) * (signs == 0))[..., None] * Q
    pull = np.einsum("bnp,bn->bp", Q, w * (signs + lean))
    least = np.einsum("bpn,bp->bn", np.linalg.pinv(tied, rcond=1e-9), -pull)
    if is_huber and not by_mad:
        holds &= untied + np.sum(least**2, axis=-1) <= z * 1.15
    balanced = np.linalg.norm(np.einsum("bnp,bn->bp", tied, least) + pull, axis=-1) < 1e-6
    for i in np.flatnonzero(holds & ~(balanced & np.all(least**2 <= w + 1e-9, axis=-1))):
        size = np.abs(r[i]).max()
        program = {"A_eq": Q[i].T, "b_eq": np.zeros(Q.shape[-1])}
        program["bounds"] = w[i, :, None] * (lean[i] + [-1, 1])
        dual = linprog(-r[i] / size, **program)
        if not dual.success:  # The simplex method can fail on tiny entries.
            dual = linprog(-r[i] / size, **program, method="highs-ipm", options={"presolve": False})
        gap = np.sum(w[i] * (np.abs(r[i]) + lean[i] * r[i])) + size * dual.fun
        holds[i] = gap <= np.sum(w[i] * blur[i]) + 1e-7 * size
    return holds


def _as_batch(fit, X, y, weights):
    batch = np.shape(fit.status)
    y = np.broadcast_to(np.asarray(y, float), (*batch, np.shape(y)[-1])).reshape(
        -1, np.shape(y)[-1]
    )
    X = np.zeros((y.shape[1], 0)) if X is None else np.asarray(X, float)
    X = np.broadcast_to(X, batch + X.shape[-2:]).reshape(len(y), *X.shape[-2:])
    w = np.broadcast_to(1.0 if weights is None else weights, (*batch, y.shape[1])).reshape(y.shape)
    w = w.astype(float)
    if fit.weighting == "weights":
        w = w / w.max(-1, keepdims=True)
        w = w * w.sum(-1, keepdims=True) / np.sum(w**2, axis=-1, keepdims=True)
    return np.where(w[..., None] > 0, X, 0), np.where(w > 0, y, 0), w


def rare_event_cap(y, counts):
    """A quarter of the rows that differ from a value which over half share; else infinity."""
    order = np.argsort(y, axis=-1)
    upper = np.cumsum(np.take_along_axis(counts, order, -1), axis=-1)
    middle = np.take_along_axis(order, np.argmax(upper >= upper[:, -1:] / 2, -1)[:, None], -1)
    others = np.sum(counts * (y != np.take_along_axis(y, middle, -1)), axis=-1)
    return np.where((others > 0) & (others < upper[:, -1] / 2), others / 4, np.inf)


def _band_rows(n, level, rank):
    m = np.maximum(n * level * (1 - level), 0.5)
    most = 1.5 * n * np.minimum(level, 1 - level)
    return np.minimum(rank + np.minimum(m**0.6 * (rank + np.log(n)) ** 0.4 / 2, m), most)


def _shortfall_response(fit, X, y, counts, eps):
    """q + min(y − q, 0)/level, or its mirror image; the cap on z; and the rounding that q adds."""
    intercept, level, z = (
        np.asarray(v, float).reshape(-1) for v in (fit.quantile.intercept, fit.tail_level, fit.z)
    )
    coef = np.asarray(fit.quantile.coef, float).reshape(len(y), X.shape[-1])
    r, noise = residuals(X, y, intercept, coef, eps)
    sign, share = (-1, level[:, None]) if fit.tail == "lower" else (1, 1 - level[:, None])
    # A row within rounding of the quantile may count as beyond it or not.
    doubt = 64 * (noise + np.average(noise, -1, counts, keepdims=True))
    least, most = (np.sum(counts * (sign * r > bound), axis=-1) / 4 for bound in (doubt, -doubt))
    cap = np.where((least == 0) | (z <= most * (1 + 1e-5)) & (z >= least * (1 - 1e-5)), z, most)
    response = y.astype(np.longdouble) - r + np.where(sign * r > 0, r, 0) / share
    return response, cap, noise * (1 + (sign * r > -doubt) / share)


def _stages(fit, X, y, w, z, options):
    """The arguments of `equation_errors` for each step of a fit."""

    def field(name, *tail):
        return np.asarray(getattr(fit, name), float).reshape(len(y), *tail)

    n, eps = w.sum(-1), float(np.finfo(fit.tau.dtype).eps)
    common = {"score": options.pop("score", None) or SCORES[fit.loss.name], "eps": eps}
    relative = fit.weighting == "weights"
    counts = 1.0 * (w > 0) if relative else w
    rows, cap = counts.sum(-1), rare_event_cap(y, counts)
    tail = getattr(fit, "method", "").rpartition("_")[2]
    if tail == "expectile":
        level = field("tail_level")
        cap = np.where(level == 0.5, cap, np.minimum(cap, rows * np.minimum(level, 1 - level) / 4))
    elif tail == "shortfall":
        y, cap, common["added_noise"] = _shortfall_response(fit, X, y, counts, eps)
    log_n = np.minimum(np.log(n), cap) if z is None else np.broadcast_to(z, n.shape)
    of_mean = {"z": log_n, "relative": relative}
    if not hasattr(fit, "coef"):
        rule = {} if fit.tau_is_fixed else of_mean
        return [((X, y, w, field("mean"), X[:, 0], field("tau")), common | rule)]

    coef, first = (
        field("coef", X.shape[-1]),
        common | options | {"fit_intercept": fit.fit_intercept},
    )
    if hasattr(fit, "penalty"):
        first |= {"penalty": field("penalty"), "kind": fit.kind}
    if tail in ("expectile", "quantile"):
        first[tail] = field("tail_level")
    if fit.tau_is_fixed:
        pass
    elif fit.method == "two_step":
        first["by_mad"] = True
    elif z is not None or not (X.shape[-1] or tail == "quantile"):
        first["z"] = log_n
    elif "penalty" in first:
        log_nd = np.log(n * np.maximum((_standardized(X, w, True)[2] > 0).sum(-1), 1))
        first["z"] = np.minimum(np.where(log_nd < rows, log_nd, rows / 2), cap)
    else:
        # A direction at the edge of rounding may count toward the rank or not.
        least = (np.abs(_basis(X, w, fit.fit_intercept, eps)[0]).max(1) > 0).sum(-1)
        most = (np.abs(_basis(X, w, fit.fit_intercept, 2.0**-62)[0]).max(1) > 0).sum(-1)
        ranks = np.clip(np.arange(X.shape[-1] + 2), least[:, None], most[:, None])
        choices = np.minimum(ranks + np.log(n)[:, None], (rows[:, None] - ranks) / 2)
        choices = np.minimum(choices, cap[:, None])
        if tail == "quantile":
            choices = _band_rows(n[:, None], field("tail_level", 1), ranks)
        nearest = np.argmin(np.abs(choices - field("z", 1)), axis=-1)
        first["z"] = choices[np.arange(len(n)), nearest]
    first["relative"] = relative and "z" in first and tail != "quantile"
    stages = [((X, y, w, field("first_intercept"), coef, field("tau")), first)]
    if fit.method == "two_step":
        stages.append(
            ((X, y, w, field("intercept"), coef, field("intercept_tau")), common | of_mean)
        )
    return stages


def _mean_of_residuals(X, y, w, intercept, coef, tau, *, eps, **options):
    """The second step is a mean, but its residuals carry the rounding of the regression."""
    r, noise = residuals(X, y, intercept, coef, eps)
    blur = np.max(np.where(np.abs(r) <= 2 * tau[:, None] + 64 * noise, noise, 0) * (w > 0), axis=-1)
    level = blur / eps  # An offset with that rounding.
    shifted = r.astype(np.longdouble) + level[:, None]
    return (X[..., :0], shifted, w, level, coef[:, :0], tau), options | {"eps": eps}


def fit_errors(fit, X, y, weights=None, z=None, **options):
    """The `Errors` of each step of a fit whose τ is positive. X is `None` for a mean."""
    stages = _stages(fit, *_as_batch(fit, X, y, weights), z, options)
    stages[1:] = [_mean_of_residuals(*args, **kwargs) for args, kwargs in stages[1:]]
    return [equation_errors(*args, **kwargs) for args, kwargs in stages]


def certified(fit, X, y, weights=None, z=None, tol=None, **options):
    """For each replication, whether the status that it claims is true."""
    tol = tol or (1e-7 if fit.tau.dtype == np.float64 else 1e-4)
    status = np.reshape(fit.status, -1)
    stages = _stages(fit, *_as_batch(fit, X, y, weights), z, options)
    holds, any_zero = status < MAX_ITER, np.zeros(len(status), bool)
    if hasattr(fit, "quantile"):
        holds &= certified(fit.quantile, X, y, weights, tol=tol)
    with np.errstate(all="ignore"):
        stages[1:] = [_mean_of_residuals(*args, **kwargs) for args, kwargs in stages[1:]]
        for args, kwargs in stages:
            zero = args[-1] == 0
            any_zero |= zero
            holds &= zero | equation_errors(*args, **kwargs).within(tol)
            if zero.any():
                holds[zero] &= _zero_scale_stage([a[zero] for a in args[:-1]], kwargs, zero)
    if getattr(fit, "method", None) == "quantile":  # Its zero scale yields to a deficient rank.
        any_zero &= status != RANK_DEFICIENT
    return holds & (any_zero == (status == ZERO_SCALE))


def _zero_scale_stage(args, kwargs, rows):
    X, y, w, intercept, coef = args
    if "penalty" in kwargs:
        # As τ falls the loss vanishes beside the penalty, so only unpenalised slopes are left.
        s = _standardized(X, w, True)[2] if kwargs.get("standardize", True) else 1
        penalty, factor = kwargs["penalty"][rows], kwargs.get("penalty_factor", 1)
        free = penalty_slopes(kwargs["kind"], penalty, factor, s, coef) == 0
        y = y - np.einsum("bnd,bd->bn", X, np.where(free, 0, coef))
        X, coef = X * free[:, None, :], coef * free
    if kwargs.get("relative"):
        if {"added_noise", "expectile"} & kwargs.keys():
            # A tail may hold only rows whose weighted residual is lost in rounding.
            y = y - np.maximum(1 - w, 0) * residuals(X, y, intercept, coef, 0)[0]
        w = 1.0 * (w > 0)  # Far from 0, a weight does not change the score.
    z = np.maximum(kwargs["z"][rows], 1e-9) if "z" in kwargs else None
    return zero_scale_holds(
        X, y.astype(float), w, intercept, coef, z=z, by_mad=kwargs.get("by_mad", False),
        is_huber=kwargs["score"] is SCORES["huber"],
        **{name: kwargs[name][rows] for name in ("quantile", "added_noise") if name in kwargs},
        fit_intercept=kwargs.get("fit_intercept", True), eps=kwargs["eps"],
    )  # fmt: skip
