"""Loads trained encoders from our checkpoints and exports, timm and other projects, and exports them."""

from ssl_framework.encoders.export import export_encoder
from ssl_framework.encoders.load import load_encoder, training_views

__all__ = ["export_encoder", "load_encoder", "training_views"]
