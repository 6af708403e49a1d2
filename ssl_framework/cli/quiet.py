import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ssl_framework.console import announce

_IDLE_WARNINGS = (
    "The number of training batches",  # `RunRecord` lowers the interval
    "[GT]PU available but not used",  # the CPU recipes ask for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # between Lightning and torch
    r"(?s).*(``instantiate_classes`` was deprecated|JsonargparseDeprecationWarning)",  # and jsonargparse
    "(?s).*skip_none parameter",  # whose successor its older releases lack
)


@contextmanager
def quiet_console() -> Iterator[None]:
    """No banners or advertisements from Lightning, and each warning on one line."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for pattern in _IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
