"""What a model can be trained to do. A new task is a file here and an entry in `TASKS`."""

from .classification import Classification
from .masked_lm import MaskFilling
from .multi_label import MultiLabel
from .regression import Regression
from .tagging import Tagging
from .task import Task

TASKS: dict[str, Task] = {
    task.name: task
    for task in (MaskFilling(), Classification(), MultiLabel(), Regression(), Tagging())
}
