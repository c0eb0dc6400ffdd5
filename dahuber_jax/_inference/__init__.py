"""What takes a fit and its data: intervals, tests, influence and summaries."""

from .influences import Influence, influence
from .intervals import inference
from .joint import JointTest, joint_test
from .results import Inference
from .summaries import Summary, summary

__all__ = [
    "Inference",
    "Influence",
    "JointTest",
    "Summary",
    "inference",
    "influence",
    "joint_test",
    "summary",
]
