"""Callbacks. They read what a method's steps return, and never patch the method."""

from ssl_framework.callbacks.before_after import BeforeAfter
from ssl_framework.callbacks.checkpoints import LastCheckpoint, SafeCheckpoints, Stopped
from ssl_framework.callbacks.ema import EMAUpdate
from ssl_framework.callbacks.graphs import CudaGraphs
from ssl_framework.callbacks.guards import DivergenceGuard, OverflowRepair
from ssl_framework.callbacks.keep_best import DriftWarning, KeepBest
from ssl_framework.callbacks.memory_reuse import MemoryReuse
from ssl_framework.callbacks.monitors import CollapseWarning, FeatureMonitor, HealthMonitor, KNNMonitor
from ssl_framework.callbacks.pictures import Pictures
from ssl_framework.callbacks.probe import OnlineProbe
from ssl_framework.callbacks.progress import Throughput
from ssl_framework.callbacks.rrm import RRMGaps
from ssl_framework.callbacks.statistics import DataStatistics
from ssl_framework.callbacks.verdict import VerdictCheck

__all__ = [
    "BeforeAfter",
    "CollapseWarning",
    "CudaGraphs",
    "DataStatistics",
    "DivergenceGuard",
    "DriftWarning",
    "EMAUpdate",
    "FeatureMonitor",
    "HealthMonitor",
    "KNNMonitor",
    "KeepBest",
    "LastCheckpoint",
    "MemoryReuse",
    "OnlineProbe",
    "OverflowRepair",
    "Pictures",
    "RRMGaps",
    "SafeCheckpoints",
    "Stopped",
    "Throughput",
    "VerdictCheck",
]
