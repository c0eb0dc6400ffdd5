"""Compiled programs, of which only so many are kept alive."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from . import unstable

# Each holds up to 300 memory maps, of which Linux allows a process 65,530.
MOST_PROGRAMS = 128


class _Programs:
    """What has been compiled in this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.owners: list[Any] = []  # The jitted function behind each live program.
        self.has_compiled = self.was_forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self.was_forked = self.has_compiled or unstable.backend_has_started()

    def add(self, jitted: Any) -> None:
        with self.lock:
            if len(self.owners) >= MOST_PROGRAMS:
                # JAX can drop only all of a function's programs, so the fullest goes.
                fullest = max(self.owners, key=self.owners.count)
                fullest.clear_cache()
                self.owners = [owner for owner in self.owners if owner is not fullest]
            self.owners.append(jitted)
            self.has_compiled = True


_programs = _Programs()


def refuse_if_forked() -> None:
    """Call this before anything that needs JAX's threads, which a fork does not copy."""
    if _programs.was_forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start workers "
            "with multiprocessing.get_context('spawn'), or with joblib."
        )


def program(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, for a function whose first argument is static, within the bound on programs."""

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        refuse_if_forked()
        _programs.add(jitted)
        return function(*arguments)

    jitted = jax.jit(traced, static_argnums=0, **options)
    return jitted
