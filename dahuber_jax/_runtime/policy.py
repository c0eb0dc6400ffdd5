"""Where a program will run. Code that is tuned to a machine takes this as an argument."""

from typing import NamedTuple


class Policy(NamedTuple):
    """The default suits any machine, and is tuned to none.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
    """

    platform: str = "any"


PORTABLE = Policy()
