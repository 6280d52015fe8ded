"""The model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from . import bert, deberta, distilbert, electra, modernbert, mpnet, roberta
from .family import Family

# By transformers' `model_type`.
FAMILIES: dict[str, Family] = {
    family.config.model_type: family
    for family in (
        bert.BERT,
        distilbert.DISTILBERT,
        roberta.ROBERTA,
        roberta.XLM_ROBERTA,
        roberta.CAMEMBERT,
        modernbert.MODERNBERT,
        mpnet.MPNET,
        electra.ELECTRA,
        deberta.DEBERTA,
    )
}
