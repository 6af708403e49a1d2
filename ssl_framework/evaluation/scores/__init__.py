"""The scores of `ssl-framework evaluate`."""

from ssl_framework.evaluation.scores.measure import Evaluation, evaluate_features

__all__ = ["Evaluation", "evaluate_features"]
