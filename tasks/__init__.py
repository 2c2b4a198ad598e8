"""Reading a model's outputs as answers, and measuring how many of them a changed copy loses."""

from .custom import Scorer, UserTask, task
from .judge import Limits, Tasks, revised
from .recognition import NAMES, recognise, require_task
from .shipping import decode, decoder_source

__all__ = [
    "NAMES",
    "Limits",
    "Scorer",
    "Tasks",
    "UserTask",
    "decode",
    "decoder_source",
    "recognise",
    "require_task",
    "revised",
    "task",
]
