"""Parts that a method owns."""

from ssl_framework.nn.context import MaskedContext
from ssl_framework.nn.global_batch_norm import GlobalBatchNorm, synchronise_batch_norms
from ssl_framework.nn.map_head import MapHead
from ssl_framework.nn.memory import MemoryBank, Queue
from ssl_framework.nn.mlp import MLP, JigsawHead
from ssl_framework.nn.split_batch_norm import SplitBatchNorm, split_batch_norms
from ssl_framework.nn.target import Target

__all__ = [
    "MLP",
    "GlobalBatchNorm",
    "JigsawHead",
    "MapHead",
    "MaskedContext",
    "MemoryBank",
    "Queue",
    "SplitBatchNorm",
    "Target",
    "split_batch_norms",
    "synchronise_batch_norms",
]
