"""Errors on corrupted images and renditions, as in the ReLIC appendix's section E.5."""

from ssl_framework.evaluation.robustness.errors import ALEXNET, Errors, summarize

__all__ = ["ALEXNET", "Errors", "summarize"]
