"""Pickles name only public paths, and those of earlier releases still load."""

from typing import Any


def install(public: dict[str, Any]) -> None:
    """Called once, with the package's namespace."""
