"""The robustness, rationality and memorization gaps of Bansal, Kaplun and Barak (2021)."""

from ssl_framework.evaluation.rrm.audit import Audit, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.rrm.gaps import Gaps, rrm_gaps

__all__ = ["Audit", "Gaps", "rrm_audit", "rrm_audit_procedure", "rrm_gaps"]
