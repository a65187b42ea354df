"""Training graphs: schedules, teachers and stages, checkpoints, and what a finished run gives."""

from .api import distill, train
from .classifier import Classifier
from .comparison import Comparison, compare
from .events import Callback, Epoch, Step
from .results import TrainResult
from .settings import Settings

__all__ = [
    "Callback",
    "Classifier",
    "Comparison",
    "Epoch",
    "Settings",
    "Step",
    "TrainResult",
    "compare",
    "distill",
    "train",
]
