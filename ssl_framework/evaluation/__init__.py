"""Measures of frozen features."""

from ssl_framework.evaluation.features import Features, encode
from ssl_framework.evaluation.geometry import lidar, rankme, spread
from ssl_framework.evaluation.knn import knn_accuracy, knn_predict
from ssl_framework.evaluation.logistic import Logistic, fit_logistic
from ssl_framework.evaluation.ridge import Ridge, ridge_accuracy
from ssl_framework.evaluation.rrm import Audit, Gaps, rrm_audit, rrm_audit_procedure, rrm_gaps
from ssl_framework.evaluation.tasks import Evaluation
from ssl_framework.evaluation.tasks.classify import evaluate_features

__all__ = [
    "Audit",
    "Evaluation",
    "Features",
    "Gaps",
    "Logistic",
    "Ridge",
    "encode",
    "evaluate_features",
    "fit_logistic",
    "knn_accuracy",
    "knn_predict",
    "lidar",
    "rankme",
    "ridge_accuracy",
    "rrm_audit",
    "rrm_audit_procedure",
    "rrm_gaps",
    "spread",
]
