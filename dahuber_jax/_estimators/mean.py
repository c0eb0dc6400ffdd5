"""The tuning-free mean, the truncated mean, and τ by itself."""

import dataclasses
from dataclasses import field
from typing import Any, Self

import jax

from .._inputs.data import Axis, sample_problem, with_groups, with_options
from .._inputs.kinds import Data, Numbers, RowLabels
from .._inputs.narrowing import offsets
from .._inputs.options import as_loss, check_choice
from .._model.losses import Loss, huber
from .._model.problem import Problem, Settings, Solution
from .._model.tau import TAU_METHODS
from .._runtime.precision import AnyArray
from .._solvers.catalog import MEAN, TRUNCATION
from .dispatch import solve
from .fits import STATIC, Fit
from .reporting import reported


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeanFit(Fit):
    """A tuning-free or a truncated mean.

    Attributes:
        mean: the estimate.
        loss: the loss; `None` for a truncated mean.
    """

    mean: AnyArray
    loss: Loss | None = field(metadata=STATIC, repr=False)

    @classmethod
    def of(cls, solution: Solution, problem: Problem, loss: Loss | None) -> Self:
        mean = solution.first.theta[..., 0]
        return cls(mean=mean, loss=loss, **cls.shared_fields(solution, problem))

    @property
    def estimates(self) -> AnyArray:
        return self.mean[..., None]

    @property
    def settings(self) -> Settings:
        return Settings(self.loss or huber)

    def residuals(self, problem: Problem) -> AnyArray:
        if self.loss is None:
            return problem.y  # A truncated mean clips about 0.
        return offsets(problem.y[..., None], self.mean[..., None])[..., 0]

    def refit(self, problem: Problem) -> "MeanFit":
        problem = self.posed(problem)
        return fit_truncation(problem) if self.loss is None else fit_mean(problem, self.settings)


def fit_mean(problem: Problem, settings: Settings) -> MeanFit:
    return solve(MEAN, settings, problem, lambda s: MeanFit.of(s, problem, settings.loss))


def fit_truncation(problem: Problem, method: str = "newton") -> MeanFit:
    return solve(
        TRUNCATION, Settings(method=method), problem, lambda s: MeanFit.of(s, problem, None)
    )


def solve_tau(
    r: Data,
    z: Numbers | None = None,
    *,
    axis: Axis = None,
    method: str = "newton",
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
) -> Any:
    """The τ at which Σ min(r²/τ², 1) = z; 0 if no more than z residuals are nonzero.

    Args:
        r: the residuals.
        z: the right side, between 0 and n. The default is that of `huber_mean`.
        axis: the axes that hold one sample, as in `jnp.mean`.
        method: "newton", which is exact in a few passes, or "bisection".
        weights, counts, nan_policy: as in `huber_mean`.

    >>> import dahuber_jax as dh
    >>> print(round(dh.solve_tau([-1, 1] * 50), 6))
    4.659906
    """
    check_choice("method", method, TAU_METHODS)
    problem = with_options(sample_problem(r, axis, weights, counts, nan_policy, name="r"), z=z)
    return reported(fit_truncation(problem, method)).tau


def truncated_mean(
    x: Data,
    *,
    axis: Axis = None,
    z: Numbers | None = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
) -> MeanFit:
    """The mean of x clipped to ±τ, where τ is `solve_tau(x, z)`.

    It shrinks toward 0, so it suits data whose mean is small beside its spread. Otherwise use
    `huber_mean`, whose arguments these are.

    >>> import dahuber_jax as dh
    >>> print(round(dh.truncated_mean([0, 1, 2, 3, 100]).mean, 4))
    2.1586
    """
    problem = with_options(sample_problem(x, axis, weights, counts, nan_policy), z=z)
    return reported(fit_truncation(problem))


def huber_mean(
    x: Data,
    *,
    axis: Axis = None,
    z: Numbers | None = None,
    tau: Numbers | None = None,
    loss: Loss | str = huber,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    nan_policy: str = "propagate",
    tol: Numbers | None = None,
    max_iter: Numbers | None = None,
) -> MeanFit:
    """The tuning-free mean: Σ ψ_τ(x − μ) = 0 and Σ min((x − μ)²/τ², 1) = z.

    Numeric options may be arrays, which broadcast over the batch.

    Args:
        x: the data.
        axis: the axes that hold one sample, as in `jnp.mean`. The others are a batch.
        z: about how many observations may be clipped. The default is log n. Where over half of
            x is one value, it is at most a quarter of the number that differ.
        tau: a fixed threshold, in place of the τ equation.
        loss: a `Loss` or its name.
        weights: sampling, precision or decay weights, of which any multiple gives the same fit.
            They broadcast against x, or lie along the one `axis`.
        counts: instead of `weights`, how many times each observation counts: 2 is the row twice.
        groups: a label for each observation. Each group is fitted apart, and they make a last batch
            axis, in the sorted order that `fit.groups` gives.
        nan_policy: "propagate" gives a NaN fit, "omit" drops the observation, "raise" raises.
        tol: the relative error allowed in the equations; 1e-7 in float64, 1e-4 in float32.
        max_iter: the most iterations to take.

    >>> import dahuber_jax as dh
    >>> fit = dh.huber_mean([0, 1, 2, 3, 100])
    >>> print(round(fit.mean, 6), round(fit.tau, 6))
    2.432423 3.729693
    """
    settings, problem = (
        Settings(as_loss(loss)),
        sample_problem(x, axis, weights, counts, nan_policy),
    )
    problem = with_options(problem, z=z, tau=tau, tol=tol, max_iter=max_iter)
    return reported(fit_mean(with_groups(problem, groups, x), settings))
