"""Losses: plain functions of tensors that return scalar means, computed in float32.

Losses with negatives from the batch gather them from every rank, so under DDP all ranks must call them together.
"""

from ssl_framework.losses.contrastive import (
    amdim_loss,
    amdim_terms,
    cpc_loss,
    curl_loss,
    info_nce_loss,
    moco_loss,
    nt_xent_loss,
)
from ssl_framework.losses.distillation import direction_loss, patch_loss, similarity_loss
from ssl_framework.losses.non_contrastive import byol_loss, discriminator_loss, encoder_generator_loss
from ssl_framework.losses.relic import euclidean_penalty, relic_loss, relic_terms

__all__ = [
    "amdim_loss",
    "amdim_terms",
    "byol_loss",
    "cpc_loss",
    "curl_loss",
    "direction_loss",
    "discriminator_loss",
    "encoder_generator_loss",
    "euclidean_penalty",
    "info_nce_loss",
    "moco_loss",
    "nt_xent_loss",
    "patch_loss",
    "relic_loss",
    "relic_terms",
    "similarity_loss",
]
