"""The model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from . import bert, distilbert, modernbert, roberta
from .family import Family

# By transformers' `model_type`.
FAMILIES: dict[str, Family] = {
    family.config.model_type: family
    for family in (
        bert.BERT,
        distilbert.DISTILBERT,
        roberta.ROBERTA,
        roberta.XLM_ROBERTA,
        modernbert.MODERNBERT,
    )
}
