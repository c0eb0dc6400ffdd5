"""Pickles name only public paths, and those of earlier releases still load.

A field that is added to a result needs a default, which older pickles then take.
"""

import sys
import types
from typing import Any

import numpy as np

# Where release 0.1.0 defined its public names, which is what its pickles record.
_RELEASED_MODULES = {
    "_front": ("estimators", "fits", "penalized", "reporting"),
    "_math": ("losses",),
    "_solvers": ("problem",),
    "_tools": (
        *("covariance", "cross_validation", "errors", "inference", "influence", "simulation"),
        *("summary", "training"),
    ),
}


def _restore_fit(fit: Any, state: dict[str, Any]) -> None:
    """Release 0.1.0 did not record `tol`, so checks of its fits must allow for a loose one."""
    loose = {} if "tol" in state else {"tol": np.full_like(state["tau"], 0.05)[()]}
    vars(fit).update(loose | state)


def install(public: dict[str, Any]) -> None:
    """Called once, with the package's namespace."""
    package = public["__name__"]
    exported = {name: public[name] for name in public["__all__"]}
    for value in exported.values():
        if getattr(value, "__module__", "").startswith(f"{package}._"):
            value.__module__ = package
    for name in ("MeanFit", "RegressionFit"):
        public[name].__setstate__ = _restore_fit
    for folder, files in _RELEASED_MODULES.items():
        for name in (folder, *(f"{folder}.{file}" for file in files)):
            alias = types.ModuleType(f"{package}.{name}")
            vars(alias).update(exported)
            sys.modules.setdefault(alias.__name__, alias)
