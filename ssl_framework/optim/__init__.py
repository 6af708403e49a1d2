"""Optimisers, schedules, and the settings that choose them."""

from ssl_framework.optim.optimization import DINO_OPTIMIZATION, DINOV2_OPTIMIZATION, PYCONTRAST, Optimization
from ssl_framework.optim.optimizers import LARS, Muon

__all__ = ["DINOV2_OPTIMIZATION", "DINO_OPTIMIZATION", "LARS", "PYCONTRAST", "Muon", "Optimization"]
