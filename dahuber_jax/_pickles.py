"""Pickles name only public paths, and those of earlier releases still load.

A field that is added to a result needs a default, which older pickles then take.
"""

import sys
import types
from typing import Any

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


def install(public: dict[str, Any]) -> None:
    """Called once, with the package's namespace."""
    package = public["__name__"]
    exported = {name: public[name] for name in public["__all__"]}
    for value in exported.values():
        if getattr(value, "__module__", "").startswith(f"{package}._"):
            value.__module__ = package
    for folder, files in _RELEASED_MODULES.items():
        for name in (folder, *(f"{folder}.{file}" for file in files)):
            alias = types.ModuleType(f"{package}.{name}")
            vars(alias).update(exported)
            sys.modules.setdefault(alias.__name__, alias)
