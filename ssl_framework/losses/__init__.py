"""Losses: plain functions of tensors that return scalar means, computed in float32.

Losses with negatives from the batch gather them from every rank, so under DDP all ranks must call them together.
"""

from ssl_framework.losses.assignment import cross_view_loss, entropies, masked_patch_loss, sinkhorn
from ssl_framework.losses.contrastive import (
    amdim_loss,
    amdim_terms,
    cpc_loss,
    curl_loss,
    info_nce_loss,
    moco_loss,
    nnclr_loss,
    nt_xent_loss,
)
from ssl_framework.losses.distillation import direction_loss, patch_loss, similarity_loss
from ssl_framework.losses.masked import gram_loss, ijepa_loss, mae_loss
from ssl_framework.losses.non_contrastive import (
    byol_loss,
    centre_loss,
    discriminator_loss,
    encoder_generator_loss,
    simsiam_loss,
)
from ssl_framework.losses.pixels import colorization_loss, restoration_terms
from ssl_framework.losses.relic import euclidean_penalty, relic_loss, relic_terms
from ssl_framework.losses.statistical import (
    barlow_twins_loss,
    barlow_twins_terms,
    embedding_spread,
    koleo_loss,
    sigreg_loss,
    vicreg_loss,
    vicreg_terms,
)

__all__ = [
    "amdim_loss",
    "amdim_terms",
    "barlow_twins_loss",
    "barlow_twins_terms",
    "byol_loss",
    "centre_loss",
    "colorization_loss",
    "cpc_loss",
    "cross_view_loss",
    "curl_loss",
    "direction_loss",
    "discriminator_loss",
    "embedding_spread",
    "encoder_generator_loss",
    "entropies",
    "euclidean_penalty",
    "gram_loss",
    "ijepa_loss",
    "info_nce_loss",
    "koleo_loss",
    "mae_loss",
    "masked_patch_loss",
    "moco_loss",
    "nnclr_loss",
    "nt_xent_loss",
    "patch_loss",
    "relic_loss",
    "relic_terms",
    "restoration_terms",
    "sigreg_loss",
    "similarity_loss",
    "simsiam_loss",
    "sinkhorn",
    "vicreg_loss",
    "vicreg_terms",
]
