"""Checks of a dataset: copies, shift, wrong labels and too few labels."""

from ssl_framework.evaluation.diagnosis.checks import Part, check_a_sample
from ssl_framework.evaluation.diagnosis.findings import findings_of, names_of, verdict_of

__all__ = ["Part", "check_a_sample", "findings_of", "names_of", "verdict_of"]
