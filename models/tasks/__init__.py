"""What a model can be trained to do. A new task is a file here and an entry in `TASKS`."""

from .answering import Answering
from .classification import Classification
from .embedding import Embed
from .masked_lm import MaskFilling
from .multi_label import MultiLabel
from .regression import Regression
from .reranking import Reranking
from .tagging import Tagging
from .task import Task

# A trained model that does not say what it is for has the first task that fits its head.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        MaskFilling(),
        Classification(),
        MultiLabel(),
        Regression(),
        Tagging(),
        Embed(),
        Reranking(),
        Answering(),
    )
}
