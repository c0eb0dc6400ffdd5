"""The search for τ that the safe solver and the Lasso share.

At a fixed τ the fit is a convex problem, which a descent method solves from any point. The τ
equation is then a continuous function of one variable, which a bracket solves. If it still asks
for a smaller τ at the rounding error of the residuals, the scale is zero.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.equations import Equations, finite_tau
from .._model.problem import Status
from .._model.response import Response
from .._numerics.bracket import Bracket
from .._numerics.rows import norm
from .._runtime.branches import choose
from .._runtime.kernels import long_code_in_kernel

_PATIENCE = 3  # Tries that fail to halve an error, before it is put down to rounding.
_STUCK = 16  # After this many, the search makes do with a rough fit.
_ROUGH = 1e-3  # The relative error of such a fit, which still tells which way τ must go.
_NEAR = 0.2  # Above this error a descent may be slow for other reasons, so it gets more patience.
_RESERVE = 1.75  # The tolerance is half of `tol`. This leaves an eighth for rounding the result.
_APPROACH = 8  # A fixed τ is approached by this factor, so that each fit starts near the last.
_BRIEF = 64  # Steps for a descent whose error may be only rounding.


class Progress(NamedTuple):
    """Where some descent at a fixed τ ended."""

    theta: Array
    r: Array
    noise: Array
    error: Array  # The relative error of the score equation.
    steps: Array
    memory: Any = None  # Whatever the next descent wants to know.


class Calibrated(NamedTuple):
    progress: Progress
    tau: Array
    working_tau: Array
    status: Array
    theta_at_zero: Array  # Where θ heads as τ → 0, if the last two fits are on its final line.
    rounding_passed_tau: Array  # Whether the fit grew so large that its rounding passed τ.


class _Record(NamedTuple):
    """The best error so far, and how many tries have failed to halve it."""

    best: Array
    stalls: Array

    def after(self, error: Array) -> "_Record":
        return choose(
            error < self.best / 2,
            _Record(error, jnp.int32(0)),
            self._replace(stalls=self.stalls + 1),
        )


class _Reading(NamedTuple):
    """How the equations stand after a descent."""

    implied: Array  # The τ that the residuals call for.
    tau_error: Array
    middle: Array
    least: Array  # The smallest τ that rounding allows.
    floor: Array  # The relative error that the residuals' rounding gives the equations.


class _Search(NamedTuple):
    progress: Progress
    tau: Array
    status: Array
    reading: _Reading
    bracket: Bracket
    last_theta: Array  # The fit at the τ before.
    low_theta: Array  # The fits at the ends of the bracket.
    high_theta: Array
    descent_record: _Record
    tau_record: _Record
    slack: Array
    is_mixing: Array
    was_lifted: Array


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Solves both equations.

    Attributes:
        descend: improves the fit at a τ, until it reaches a given error or count of steps.
        limit: on that count.
        slack: τ may move once the score's error is this share of the τ equation's.
        score_floor: the relative rounding error of the score equation, apart from the residuals'.
    """

    descend: Callable[[Progress, Array, Array, Array], Progress]
    equations: Equations
    response: Response
    tolerance: Array
    limit: Array
    slack: float = 0.0
    score_floor: Any = 0.0

    def run(self, start: Progress, first_tau: Array) -> Calibrated:
        least = self.response.least_tau(self.equations, start.noise)
        tau, zero, no = jnp.maximum(first_tau, least), jnp.zeros_like(least), jnp.asarray(False)
        first = _Search(
            progress=start,
            tau=tau,
            status=jnp.int32(Status.MAX_ITER),
            reading=_Reading(tau, zero + int(self._fixed is None), zero, least, zero),
            bracket=self._opened_at(tau),
            last_theta=start.theta,
            low_theta=start.theta,
            high_theta=start.theta,
            descent_record=self._fresh,
            tau_record=self._fresh,
            slack=zero + self.slack,
            is_mixing=no,
            was_lifted=no,
        )
        end = lax.while_loop(self._continues, self._step, first)
        reported = self.equations.fixed_tau
        if reported is None:
            reported = jnp.where(end.status == Status.ZERO_SCALE, 0, end.tau)
        at_zero = self._extrapolated(end, zero)
        return Calibrated(end.progress, reported, end.tau, end.status, at_zero, end.was_lifted)

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self.tolerance.dtype).eps)

    @property
    def _max_stride(self) -> float:
        """The largest factor between two values of τ. Three such steps span a float's digits."""
        return self._eps ** (-1 / 3)

    @property
    def _fresh(self) -> _Record:
        return _Record(jnp.full_like(self.tolerance, jnp.inf), jnp.int32(0))

    @property
    def _fixed(self) -> Array | None:
        given = self.equations.fixed_tau
        return None if given is None else finite_tau(given, self.response.largest)

    def _opened_at(self, tau: Array) -> Bracket:
        # A far point gives the first secant a slope of 1, so it moves to the implied τ.
        return Bracket.open(tau / self._eps**0.5, tau / self._eps**0.5)

    def _continues(self, s: _Search) -> Array:
        has_steps = (s.progress.steps < self.limit) & ~jnp.isnan(s.progress.error)
        return has_steps & (s.status == Status.MAX_ITER)

    def _step(self, s: _Search) -> _Search:
        # Mixtures of two fits may use the tolerance's reserve, or descent would undo the mixing.
        enough = jnp.where(
            s.is_mixing, jnp.maximum(_RESERVE * self.tolerance, self.score_floor), self.tolerance
        )
        now = self._descend(s, enough)
        policy = self.equations.policy
        return long_code_in_kernel(lambda _: self._judged(s, now, enough), policy, len(now.r))

    def _judged(self, s: _Search, now: Progress, enough: Array) -> _Search:
        """The search after a descent: finished, or ready for the next."""
        reading = self._read(now, s.tau, s.reading.middle)
        record = s.descent_record.after(now.error)
        s = s._replace(progress=now, reading=reading, descent_record=record)

        patience = jnp.where(now.error < _NEAR, _PATIENCE, 3 * _PATIENCE)
        stalled = (now.error <= reading.floor + self.score_floor) & (record.stalls >= patience)
        may_lift = ~s.was_lifted & (self._fixed is None)
        # A stall far from a solution proves nothing if rounding has reached the first τ tried.
        is_blind = stalled & (now.error > _NEAR) & (s.tau <= 2 * reading.least) & may_lift
        is_blind &= s.tau_record.best == jnp.inf
        stuck, verdict = record.stalls >= _STUCK, self._verdict(s)
        # At the last τ of a collapse, a step that would finish the fit can be too small to take.
        solved = (
            (now.error <= enough)
            | (stalled & ~is_blind)
            | (stuck & (now.error <= _ROUGH) & (verdict == Status.ZERO_SCALE))
        )
        s = s._replace(status=jnp.where(solved, verdict, s.status))
        # A fit need not be exact to tell which way τ must go.
        share = jnp.where(stuck, _ROUGH, s.slack)
        moves = solved | (_is_far(s) & (now.error <= share * reading.tau_error))
        is_unresolved = is_blind | ((s.tau < reading.least / 4) & may_lift)
        following = choose(is_unresolved, self._lifted(s), choose(moves, self._moved(s), s))
        return choose(self._continues(s), following, s)

    def _descend(self, s: _Search, enough: Array) -> Progress:
        reading, steps = s.reading, s.progress.steps
        loose = jnp.where(_is_far(s), s.slack * reading.tau_error / 8, 0)
        # An exact descent goes on below the floor, where it can still follow a nearly flat ridge.
        blur = jnp.minimum(reading.floor, reading.least / s.tau) / 16 if self.slack else 0
        target = jnp.maximum(loose, blur)
        stop = jnp.where(s.progress.error <= reading.floor, steps + _BRIEF, self.limit)
        return self.descend(
            s.progress, s.tau, jnp.maximum(enough, target), jnp.minimum(stop, self.limit)
        )

    def _read(self, now: Progress, tau: Array, middle: Array) -> _Reading:
        equations = self.equations
        least = self.response.least_tau(equations, now.noise)
        implied, middle = equations.implied_tau(now.r, tau, middle)
        if self._fixed is not None:
            implied = jnp.maximum(self._fixed, least)
        r, noise = equations.scaled(now.r), equations.scaled(now.noise, now.r)
        blur = jnp.where(jnp.abs(r) <= 2 * tau + noise, jnp.minimum(noise / tau, 1), 0)
        floor = 2 * norm(blur, equations.counts) / equations.scores(now.r * (1 / tau))[1]
        tau_error = jnp.minimum(equations.tau_error(implied, tau), 1)
        return _Reading(implied, tau_error, middle, least, floor + 4 * self._eps)

    def _verdict(self, s: _Search) -> Array:
        """The status if the score equation holds. `MAX_ITER` means that τ is not yet right."""
        tau, (implied, tau_error, _, least, floor) = s.tau, s.reading
        converged, unfinished = jnp.int32(Status.CONVERGED), jnp.int32(Status.MAX_ITER)
        if self._fixed is not None:
            arrived = (tau == self._fixed) | ((self._fixed <= tau) & (tau <= 2 * least))
            return jnp.where(arrived, converged, unfinished)
        is_pinned = (s.bracket.high - s.bracket.low <= floor * tau) & (
            s.tau_record.stalls >= _PATIENCE
        )
        is_pinned &= implied > least / 4  # Vanishing residuals make the floor infinite.
        balanced = (tau_error <= self.tolerance) | (is_pinned & (tau_error <= 4 * floor))
        # Rounding may hide the sign here, which is harmless if a τ not far above was too large.
        doubt = jnp.where(
            s.bracket.high <= 2 * self._max_stride * least, jnp.minimum(floor, 0.125), 0
        )
        collapsed = (tau <= 2 * least) & (implied <= tau * (1 + doubt))
        return jnp.where(
            collapsed, jnp.int32(Status.ZERO_SCALE), jnp.where(balanced, converged, unfinished)
        )

    def _extrapolated(self, s: _Search, tau: Array) -> Array:
        """The fit at another τ. It is close to linear in τ, and exactly so as τ collapses."""
        theta, share = s.progress.theta, (tau - s.tau) / (s.tau - s.bracket.last_x)
        usable = (jnp.abs(share) <= 2) & (s.tau_record.best < jnp.inf) & (theta != 0)
        return theta + jnp.where(usable, share * (theta - s.last_theta), 0)

    def _moved(self, s: _Search) -> _Search:
        tau, theta, (implied, tau_error, _, least, _) = s.tau, s.progress.theta, s.reading
        bracket, proposal = s.bracket.advance(tau, tau - implied, self._max_stride)
        width = (bracket.high - bracket.low) / tau
        narrow = width <= jnp.maximum(self.tolerance / 8, 4 * self._eps)
        # A bracket that closes on no root was misled by a loose descent: start it again.
        misled = (narrow | (width <= _ROUGH * tau_error)) & (s.slack > 0)
        proposal = jnp.where(misled, implied, proposal)
        if self._fixed is not None:
            proposal = jnp.maximum(self._fixed, tau / _APPROACH)
        proposal = jnp.maximum(proposal, least)

        # Where the fit jumps at one τ, every mixture of its two sides is a fit: bisect those.
        mixing = narrow & ~misled & (self._fixed is None)
        low, high = choose(tau < implied, (theta, s.high_theta), (s.low_theta, theta))
        ahead = jnp.where(mixing, (low + high) / 2, self._extrapolated(s, proposal))
        return s._replace(
            progress=s.progress._replace(theta=ahead),
            tau=jnp.where(mixing, tau, proposal),
            bracket=choose(misled, Bracket.open(tau, tau - implied), bracket),
            last_theta=theta,
            low_theta=low,
            high_theta=high,
            descent_record=self._fresh,
            tau_record=s.tau_record.after(tau_error),
            slack=jnp.where(misled, 0, s.slack),
            is_mixing=mixing,
        )

    def _lifted(self, s: _Search) -> _Search:
        """A wild value that drags the fit can lift its rounding above τ. Start again from above."""
        tau = s.reading.least * self._max_stride
        return s._replace(
            tau=tau,
            reading=s.reading._replace(floor=jnp.zeros_like(tau)),
            bracket=self._opened_at(tau),
            descent_record=self._fresh,
            tau_record=self._fresh,
            was_lifted=jnp.asarray(True),
        )


def _is_far(s: _Search) -> Array:
    """Whether τ is wrong by more than rounding."""
    return (s.tau > 2 * s.reading.least) & (s.reading.tau_error > s.reading.floor)
