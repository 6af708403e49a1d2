"""Measures `diagnose` and the audit's findings. Run it as `python -m benchmarks.diagnosis`."""
