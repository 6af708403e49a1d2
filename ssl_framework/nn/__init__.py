"""Parts that a method owns."""

from ssl_framework.nn.adaptation import Adaptation
from ssl_framework.nn.batch_norms import GlobalBatchNorm, SplitBatchNorm, split_batch_norms, synchronise_batch_norms
from ssl_framework.nn.frozen import Frozen
from ssl_framework.nn.heads import MLP, JigsawHead, MapHead, MaskedContext
from ssl_framework.nn.memory import MemoryBank, Queue
from ssl_framework.nn.pixels import PixelDecoder
from ssl_framework.nn.prototypes import Centring, DINOHead, Prototypes
from ssl_framework.nn.target import Snapshot, Target, Teacher
from ssl_framework.nn.tokens import PatchDecoder, fix_positions, patchify, unpatchify

__all__ = [
    "MLP",
    "Adaptation",
    "Centring",
    "DINOHead",
    "Frozen",
    "GlobalBatchNorm",
    "JigsawHead",
    "MapHead",
    "MaskedContext",
    "MemoryBank",
    "PatchDecoder",
    "PixelDecoder",
    "Prototypes",
    "Queue",
    "Snapshot",
    "SplitBatchNorm",
    "Target",
    "Teacher",
    "fix_positions",
    "patchify",
    "split_batch_norms",
    "synchronise_batch_norms",
    "unpatchify",
]
