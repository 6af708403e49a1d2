"""Where a run's numbers and pictures go: its folder, and W&B."""

from ssl_framework.loggers.dashboard import DashboardLogger
from ssl_framework.loggers.folder import FolderLogger
from ssl_framework.loggers.pictures import publish, publish_film

__all__ = ["DashboardLogger", "FolderLogger", "publish", "publish_film"]
