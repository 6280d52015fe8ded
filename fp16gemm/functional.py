"""The transformer as plain functions of its weights, for a model that keeps those itself."""

from .kernels.specs import Activation
from .layers.block import Tokens, run_block
from .layers.spec import BlockSpec, BlockWeights, Linear, Norm
from .layers.stack import run_stack
from .numerics.dropout import dropout
from .precision import widen

__all__ = [
    "Activation",
    "BlockSpec",
    "BlockWeights",
    "Linear",
    "Norm",
    "Tokens",
    "dropout",
    "run_block",
    "run_stack",
    "widen",
]
