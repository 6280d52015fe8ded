"""`--keep-best`: the weights of the best evaluation so far."""

import dataclasses

from ..encoders.tensor_names import Params
from ..tasks.task import Scores, Task


@dataclasses.dataclass(frozen=True)
class Best:
    step: int
    scores: Scores
    params: Params  # on the host
    misses: int = 0  # the evaluations since, which `--patience` counts


def is_better(task: Task, scores: Scores, best: Best | None) -> bool:
    """Whether `scores` beat the best by the task's main scores or, on a tie, by the loss."""
    rank = _rank(task, scores)
    return rank is not None and (best is None or rank > (_rank(task, best.scores) or ()))


def _rank(task: Task, scores: Scores) -> tuple[float, ...] | None:
    if (loss := scores["eval_loss"]) is None:
        return None
    main = (scores.get(name) for name in task.main_scores)
    return (*(float("-inf") if score is None else score for score in main), -loss)
