"""Parts that a method owns."""

from ssl_framework.nn.batch_norms import GlobalBatchNorm, SplitBatchNorm, split_batch_norms, synchronise_batch_norms
from ssl_framework.nn.frozen import Frozen
from ssl_framework.nn.heads import MLP, JigsawHead, MapHead, MaskedContext
from ssl_framework.nn.memory import MemoryBank, Queue
from ssl_framework.nn.target import Target

__all__ = [
    "MLP",
    "Frozen",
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
