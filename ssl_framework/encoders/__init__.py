"""Trained encoders, in and out: from our checkpoints, exports, timm and other projects, and to plain libraries."""

from ssl_framework.encoders.export import export_encoder
from ssl_framework.encoders.load import load_encoder, training_views

__all__ = ["export_encoder", "load_encoder", "training_views"]
