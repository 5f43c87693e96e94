"""Runs requests on a model. `core.py` is the step, and `handle.py` is what callers may ask."""
