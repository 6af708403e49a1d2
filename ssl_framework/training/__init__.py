"""The training step, and what a method needs before its first one. `step.py` is the place to start reading."""
