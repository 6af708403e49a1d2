"""Callbacks. They read what a method's steps return, and never patch the method."""

from ssl_framework.callbacks.before_after import BeforeAfter
from ssl_framework.callbacks.divergence import DivergenceGuard
from ssl_framework.callbacks.ema import EMAUpdate
from ssl_framework.callbacks.health import CollapseWarning, HealthMonitor
from ssl_framework.callbacks.knn import KNNMonitor
from ssl_framework.callbacks.last_checkpoint import LastCheckpoint, Stopped
from ssl_framework.callbacks.memory_reuse import MemoryReuse
from ssl_framework.callbacks.monitor import FeatureMonitor
from ssl_framework.callbacks.overflow import OverflowRepair
from ssl_framework.callbacks.pictures import Pictures
from ssl_framework.callbacks.probe import OnlineProbe
from ssl_framework.callbacks.rrm import RRMGaps
from ssl_framework.callbacks.safe_checkpoints import SafeCheckpoints
from ssl_framework.callbacks.statistics import DataStatistics
from ssl_framework.callbacks.throughput import Throughput

__all__ = [
    "BeforeAfter",
    "CollapseWarning",
    "DataStatistics",
    "DivergenceGuard",
    "EMAUpdate",
    "FeatureMonitor",
    "HealthMonitor",
    "KNNMonitor",
    "LastCheckpoint",
    "MemoryReuse",
    "OnlineProbe",
    "OverflowRepair",
    "Pictures",
    "RRMGaps",
    "SafeCheckpoints",
    "Stopped",
    "Throughput",
]
