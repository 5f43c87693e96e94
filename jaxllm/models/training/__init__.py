"""Runs a model on whole sequences, for a trainer."""
