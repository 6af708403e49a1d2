"""Measures of frozen features."""

from ssl_framework.evaluation.features import Features, encode
from ssl_framework.evaluation.knn import knn_accuracy, knn_predict
from ssl_framework.evaluation.ridge import ridge_accuracy, ridge_scores
from ssl_framework.evaluation.spectrum import rankme, spread

__all__ = ["Features", "encode", "knn_accuracy", "knn_predict", "rankme", "ridge_accuracy", "ridge_scores", "spread"]
