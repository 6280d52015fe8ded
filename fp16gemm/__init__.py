"""JAX transformer layers whose matmul precision is a setting, true fp16 included."""

from . import interleaved, linen, nnx
from .attention import dot_product_attention, packed_attention
from .backends import use_backend
from .blocks import add_layer_norm, dense, feed_forward
from .contraction import einsum, matmul
from .dot import dot_general
from .loss_scale import LossScale
from .precision import Mode, Policy, use_precision
from .remat import dots_saveable
from .retarget import with_precision
from .tools.audit import audit
from .tools.explain import explain

__all__ = [
    "LossScale",
    "Mode",
    "Policy",
    "add_layer_norm",
    "audit",
    "dense",
    "dot_general",
    "dot_product_attention",
    "dots_saveable",
    "einsum",
    "explain",
    "feed_forward",
    "interleaved",
    "linen",
    "matmul",
    "nnx",
    "packed_attention",
    "use_backend",
    "use_precision",
    "with_precision",
]
