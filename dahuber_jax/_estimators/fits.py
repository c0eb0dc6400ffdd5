"""What every fit has. Fits are small pytrees, which do not hold the data."""

import dataclasses
from dataclasses import field
from typing import Any, Self

import numpy as np

from .._model.problem import Problem, Settings, Solution, Status
from .._runtime.precision import AnyArray, namespace

STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Fit:
    """Each array starts with the batch axes.

    Attributes:
        tau: the threshold; with two steps, that of the slopes.
        z: the right side of the τ equation.
        status: a `Status` for each replication.
        n_iter: the iterations of the solver that gave the result.
        tol: the caller's `tol`, or `None`.
        tau_is_fixed: whether the caller gave τ.
        group_labels: if the call gave `groups`, the label of each fit on the last batch axis.
        weighting: "weights" if the call gave relative weights, else "counts".
    """

    tau: AnyArray
    z: AnyArray = field(repr=False)
    status: AnyArray
    n_iter: AnyArray
    tol: AnyArray | None = field(default=None, repr=False, kw_only=True)
    tau_is_fixed: bool = field(metadata=STATIC, repr=False, kw_only=True)
    weighting: str = field(default="counts", metadata=STATIC, repr=False, kw_only=True)
    group_labels: tuple[Any, ...] | None = field(
        default=None, metadata=STATIC, repr=False, kw_only=True
    )

    @staticmethod
    def shared_fields(
        solution: Solution, problem: Problem, is_path: bool = False
    ) -> dict[str, Any]:
        tau, tol = solution.first.tau, problem.tol
        if tol is not None:
            xp = namespace(tau)
            # A path has one more batch axis than its options.
            tol = xp.asarray(tol, tau.dtype)[(..., *[None] * is_path)]
            tol = xp.broadcast_to(tol, tau.shape)
        return {
            "tol": tol,
            "tau": tau,
            "z": (solution.second or solution.first).z,
            "status": solution.status,
            "n_iter": solution.first.n_iter,
            "tau_is_fixed": problem.tau is not None,
            "weighting": "counts" if problem.weights is None else "weights",
            "group_labels": problem.groups and tuple(problem.groups.labels),
        }

    @property
    def converged(self) -> AnyArray:
        """Whether the result solves the problem: any status but `MAX_ITER` and `NONFINITE`."""
        return self.status < int(Status.MAX_ITER)

    @property
    def groups(self) -> np.ndarray | None:
        """`group_labels` as an array, in sorted order."""
        return self.group_labels and np.array(self.group_labels)  # type: ignore[return-value]

    def unlabelled(self) -> Self:
        """The same fit without names, which would each compile a program of their own."""
        return dataclasses.replace(self, group_labels=None)

    @property
    def estimates(self) -> AnyArray:
        """What is estimated, on the last axis: the mean, or any intercept and then the slopes."""
        raise NotImplementedError

    @property
    def settings(self) -> Settings:
        raise NotImplementedError

    def residuals(self, problem: Problem) -> AnyArray:
        """The residuals that ±τ clips: with two steps, those of the first."""
        raise NotImplementedError

    def posed(self, problem: Problem) -> Problem:
        """The problem's data, with the numeric options of this fit."""
        # A z of 0 comes from one observation, and any z below 1 gives that fit again.
        z = namespace(self.z).where(self.z > 0, self.z, 0.5)
        return problem._replace(z=z, tau=self.tau if self.tau_is_fixed else None)

    def refit(self, problem: Problem) -> Self:
        """This model, at this z, fitted to other data. Its batch axes end with the fit's."""
        raise NotImplementedError
