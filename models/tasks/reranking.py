"""How well a passage answers a query, from one output of a cross-encoder."""

import dataclasses
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..data.table import Row, Value
from ..encoders.config import EncoderConfig
from ..encoders.modules import Model, SequenceClassifier
from ..errors import InputError
from .labelled import ClassNumbers, LabelledFile, LabelledFiles, LabelledTable, at_row
from .regression import Regression, grade_in
from .task import DataOptions, Scores, Tally, shown, split_groups, with_start

log = logging.getLogger(__name__)

_DEPTH = 10  # of nDCG


class _Judgements(LabelledTable):
    """A row's label becomes its relevance, from 0 to 1, and the number of its query."""

    def __init__(self, path: str, options: DataOptions) -> None:
        if not options.pair_column:
            raise InputError("--task rerank needs --pair-column, the column with the passages")
        super().__init__(path, options)
        self._queries: dict[Value, int] = {}
        places: list[str] = []
        best: list[float] = []
        for row in super().rows():
            query = self._queries.setdefault(row.values[0], len(self._queries))
            if query == len(places):
                places.append(row.place)
                best.append(0.0)
            best[query] = max(best[query], at_row(self, row, _relevance))
        if not any(best):
            raise InputError(f"{self}: every relevance is 0, so no passage is relevant")
        if unanswered := [place for place, x in zip(places, best, strict=True) if not x]:
            log.warning(
                "%s: %d of %d queries have no relevant passage (the first: %s); their rows count "
                "in the loss, and in no ranking score",
                *(self, len(unanswered), len(places), unanswered[0]),
            )
        self._top_grade = max(*best, 1)

    def rows(self) -> Iterator[Row]:
        for row in super().rows():
            query, passage, label = row.values
            target = str(_relevance(label) / self._top_grade), str(self._queries[query])
            yield row._replace(values=(query, passage, target))


def _relevance(label: Value) -> float:
    relevance = grade_in(str(label))
    if relevance < 0:
        raise InputError(
            f"the relevance {label} is below 0; give 0 to a passage that is not relevant, leave "
            "such rows out with --ignore-label, or learn any number with --task regress"
        )
    return relevance


class _RankedFiles(LabelledFiles):
    def __init__(self, task: "Reranking", options: DataOptions) -> None:
        super().__init__(task, options)
        if len({label[0] for label in self.row_labels[: self.in_training_file]}) < 2:
            raise InputError(
                f"{self}: every passage is equally relevant, so there is no order to learn; add "
                "passages with a relevance of 0, or learn from matches alone with --task embed"
            )

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        if self.options.eval_data:
            return super().split()
        queries = np.array([int(label[1]) for label in self.row_labels])
        return split_groups(queries, self.options.held_out, "query")


class Reranking(Regression):
    """A target is two numbers: the relevance, and the query's number for the ranking scores."""

    name = "rerank"
    problem_type = None
    main_scores = (f"ndcg@{_DEPTH}",)
    refines = True

    def fits(self, model: Model) -> bool:
        return isinstance(model, SequenceClassifier) and model.num_labels == 1

    def exported(self, config: EncoderConfig, options: DataOptions) -> EncoderConfig:
        """`CrossEncoder` would add a sigmoid to the logit, unless the config says otherwise."""
        fields = json.loads(config.other_fields)
        if not fields.keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}:
            fields["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        config = dataclasses.replace(config, other_fields=json.dumps(fields))
        return super().exported(config, options)

    def open(self, path: str, options: DataOptions) -> LabelledFile:
        return _Judgements(path, options)

    def read(self, options: DataOptions) -> LabelledFiles:
        return _RankedFiles(self, options)

    def classes_in(self, label: Value) -> Iterable[str]:
        return ()

    def target(self, label: Value, classes: ClassNumbers) -> Any:
        return float(label[0]), float(label[1])

    def baseline(self, targets: Any, train: np.ndarray, held_out: np.ndarray) -> dict[str, float]:
        return {}

    def describe_labels(self, names: Sequence[str]) -> str:
        return "each a query, a passage and its relevance"

    def has_label(self, labels: jax.Array) -> jax.Array:
        return ~jnp.isnan(labels[..., 0])

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        terms = optax.sigmoid_binary_cross_entropy(logits[..., 0], jnp.nan_to_num(labels[..., 0]))
        return jnp.where(self.has_label(labels), terms, 0)

    def metrics(self, tally: Tally, names: Sequence[str]) -> Scores:
        """Means over the queries whose passages differ in relevance: any order suits the others."""
        labels = tally["labels"].reshape(-1, 2).astype(float)
        kept = ~np.isnan(labels[:, 0])
        (relevance, queries), logits = labels[kept].T, tally["guesses"][kept]
        # On a tie the less relevant passage comes first, so the file's order never helps.
        order = np.lexsort((relevance, -logits, queries))
        ndcgs, reciprocal_ranks = [], []
        for gains in np.split(relevance[order], np.flatnonzero(np.diff(queries[order])) + 1):
            if np.ptp(gains):
                discounts = 1 / np.log2(2 + np.arange(min(len(gains), _DEPTH)))
                ideal = np.sort(gains)[::-1]
                ndcgs.append(gains[:_DEPTH] @ discounts / (ideal[:_DEPTH] @ discounts))
                # Where even the worst passage scores above 0, that score marks the irrelevant.
                reciprocal_ranks.append(1 / (1 + np.argmax(gains > gains.min())))
        return {
            f"ndcg@{_DEPTH}": float(np.mean(ndcgs)) if ndcgs else None,
            "mrr": float(np.mean(reciprocal_ranks)) if ndcgs else None,
            "queries": len(ndcgs),
        }

    def describe(self, summary: Mapping[str, Any]) -> str:
        return (
            f"nDCG@{_DEPTH} {with_start(summary, f'ndcg@{_DEPTH}')}, "
            f"MRR {with_start(summary, 'mrr')} over {summary['queries']:,} queries, "
            f"held-out loss {shown(summary['eval_loss'])}"
        )
