"""JAX transformer layers whose matmul precision is a setting, true fp16 included."""

from . import functional, interleaved, linen, nnx, toolkit
from .core.dot import dot_general
from .core.einsum import einsum, matmul
from .core.remat import dots_saveable
from .dispatch.request import use_backend
from .layers.parallel import partition_specs
from .loss_scale import LossScale, scale_loss, with_loss_scale
from .ops.attention import dot_product_attention, packed_attention
from .ops.cross_entropy import linear_cross_entropy
from .ops.dense import dense
from .ops.mlp import feed_forward, mlp
from .ops.norm import add_layer_norm, add_norm
from .ops.rope import rope
from .precision import Mode, Policy, use_precision
from .runtime.card import use_card
from .tools.audit.report import audit
from .tools.explain import explain
from .transform.retarget import with_precision

__all__ = [
    "LossScale",
    "Mode",
    "Policy",
    "add_layer_norm",
    "add_norm",
    "audit",
    "dense",
    "dot_general",
    "dot_product_attention",
    "dots_saveable",
    "einsum",
    "explain",
    "feed_forward",
    "functional",
    "interleaved",
    "linear_cross_entropy",
    "linen",
    "matmul",
    "mlp",
    "nnx",
    "packed_attention",
    "partition_specs",
    "rope",
    "scale_loss",
    "toolkit",
    "use_backend",
    "use_card",
    "use_precision",
    "with_loss_scale",
    "with_precision",
]
